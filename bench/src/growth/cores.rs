//! How a node's work spreads over cores and threads.

use std::time::Instant;

use anyhow::Result;

use crate::{
    Settings,
    driver::{self, Operation},
    peers::kruh::{Cluster, TABLE},
};

const PUTS: (Operation, usize) = (Operation::Put, 256);
const GETS: (Operation, usize) = (Operation::Get, 256);

pub async fn used(settings: &Settings) -> Result<()> {
    let cluster = Cluster::start(settings, 1).await?;
    let (table, spent) = (cluster.table(0)?, || anyhow::Ok(cluster.servers.cpu_seconds()?[0]));
    let report = |what, before: f64, started: Instant| {
        let cores = (spent()? - before) / started.elapsed().as_secs_f64();
        settings.report(&format!("one node under {what} uses"), cores, "cores");
        anyhow::Ok(())
    };
    let (before, started) = (spent()?, Instant::now());
    driver::load(&table, 10 * settings.keys).await?;
    report("load", before, started)?;
    for (name, workload) in [("put-256", PUTS), ("scan-64", (Operation::Scan, 64))] {
        let (before, started) = (spent()?, Instant::now());
        driver::run(&table, workload, 10 * settings.keys, settings.duration).await?;
        report(name, before, started)?;
    }
    // Here the client only waits.
    let client = cluster.client(0)?;
    let (before, started) = (spent()?, Instant::now());
    while started.elapsed() < settings.duration {
        client.query(format!("SELECT max(length(_value)) FROM \"{TABLE}\"")).collect().await?;
    }
    report("one SQL scan at a time", before, started)
}

pub async fn busiest_thread(settings: &Settings) -> Result<()> {
    for flags in [&[][..], &["--threads=4"]] {
        let cluster = Cluster::start_with(settings, 3, &[], flags).await?;
        let table = cluster.table(0)?;
        driver::load(&table, settings.keys).await?;
        for (name, workload) in [("put-256", PUTS), ("get-256", GETS)] {
            let before = cluster.servers.thread_ticks()?;
            let speed = driver::run(&table, workload, settings.keys, settings.duration).await?;
            let mut share = 0.0_f64;
            for (before, after) in before.iter().zip(cluster.servers.thread_ticks()?) {
                let spent = after.iter().map(|(id, ticks)| ticks - before.get(id).unwrap_or(&0));
                let (most, all) = (spent.clone().max().unwrap_or(0), spent.sum::<u64>());
                share = share.max(most as f64 / all as f64);
            }
            let measure = format!("{name} with {}", flags.first().unwrap_or(&"the defaults"));
            settings.report(&measure, speed.per_second, "requests/s");
            settings.report(&format!("{measure}: a node's busiest thread has"), 100.0 * share, "%");
        }
    }
    Ok(())
}

//! Three nodes with the given number of keys, and with ten times as many.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kruh_client::Range;

use crate::{
    Settings,
    driver::{self, Operation, SCAN_KEYS, key, median},
    peers::kruh::Cluster,
};

const PAGES: u64 = 201;
/// Long enough for an audit of every shard.
const REST: Duration = Duration::from_secs(130);
/// For the store to finish its merges.
const BEFORE_REST: Duration = Duration::from_secs(10);

pub async fn measure(settings: &Settings) -> Result<()> {
    for keys in [settings.keys, 10 * settings.keys] {
        let report =
            |what: &str, value, unit| settings.report(&format!("{keys} keys: {what}"), value, unit);
        let mut cluster = Cluster::start(settings, 3).await?;
        let table = cluster.table(0)?;
        report("load", driver::load(&table, keys).await?.per_second, "keys/s");
        cluster.settle().await?;
        for (name, workload, is_warmed) in [
            ("put-256", (Operation::Put, 256), false),
            ("get-256", (Operation::Get, 256), false),
            ("get-256, files cached", (Operation::Get, 256), true),
            ("scan-64", (Operation::Scan, 64), false),
        ] {
            if is_warmed {
                cluster.servers.warm_files()?;
            }
            let before = cluster.servers.bytes_from_disk()?;
            let speed = driver::run(&table, workload, keys, 2 * settings.duration).await?;
            report(name, speed.per_second, "requests/s");
            let from_disk = cluster.servers.bytes_from_disk()? - before;
            report(&format!("{name}: read from the disk"), from_disk / f64::from(1 << 20), "MiB");
        }
        report("a node's peak memory", cluster.servers.peak_memory_mib()?, "MiB");

        let stretch = PAGES.min(keys / SCAN_KEYS / 3) * SCAN_KEYS;
        for (place, first) in [("start", 0), ("middle", keys / 2), ("end", keys - stretch)] {
            let mut times = Vec::new();
            for first in (first..first + stretch).step_by(SCAN_KEYS as usize) {
                let (page, started) =
                    (Range::all().start(key(first)).limit(SCAN_KEYS), Instant::now());
                ensure!(
                    table.range(page).collect().await?.len() as u64 == SCAN_KEYS,
                    "a short page"
                );
                times.push(1000.0 * started.elapsed().as_secs_f64());
            }
            report(&format!("a page of 100 with an open end, at the {place}"), median(times), "ms");
        }

        if keys > settings.keys {
            let (cores, bytes) = rest(&cluster).await?;
            report("a node at rest, with an audit", 100.0 * cores / 3.0, "% of a core");
            report("a node at rest reads from files", bytes / 3.0 / 1024.0, "KiB");
        }
        report("from kill -9 of all nodes to serving", restart(&mut cluster, keys).await?, "s");
    }
    Ok(())
}

async fn rest(cluster: &Cluster) -> Result<(f64, f64)> {
    let spent = || {
        anyhow::Ok((
            cluster.servers.cpu_seconds()?.iter().sum::<f64>(),
            cluster.servers.bytes_read()?,
        ))
    };
    tokio::time::sleep(BEFORE_REST).await;
    let before = spent()?;
    tokio::time::sleep(REST).await;
    let after = spent()?;
    Ok(((after.0 - before.0) / REST.as_secs_f64(), after.1 - before.1))
}

/// A scan needs every shard.
async fn restart(cluster: &mut Cluster, keys: u64) -> Result<f64> {
    let (table, servers) = (cluster.table(0)?, &mut cluster.servers);
    (0..3).try_for_each(|node| servers.kill(node))?;
    let started = Instant::now();
    (0..3).try_for_each(|node| servers.start_again(node))?;
    servers.until(async || driver::request(&table, Operation::Scan, keys / 2).await).await?;
    Ok(started.elapsed().as_secs_f64())
}

//! What more nodes and slower disks do.

use std::{cell::Cell, process::Command, time::Instant};

use anyhow::{Result, ensure};

use crate::{
    Settings,
    driver::{self, Operation, VALUE_BYTES, key, median, value},
    peers::kruh::Cluster,
};

const CLI_RUNS: u64 = 101;

pub async fn cpu_time(settings: &Settings) -> Result<()> {
    for nodes in [3, 9] {
        let cluster = Cluster::start(settings, nodes).await?;
        let table = cluster.table(0)?;
        driver::load(&table, settings.keys).await?;
        let spent = || anyhow::Ok(cluster.servers.cpu_seconds()?.iter().sum::<f64>());
        for (name, operation) in [("put", Operation::Put), ("get", Operation::Get)] {
            // The load grows with the cluster, as its capacity should.
            for in_flight in [256, 256 * nodes / 3].into_iter().take(1 + usize::from(nodes > 3)) {
                let request = async || {
                    driver::request(&table, operation, rand::random_range(0..settings.keys)).await
                };
                driver::drive_for(settings.duration / 10, in_flight, &request).await?;
                let before = spent()?;
                let speed = driver::drive_for(settings.duration, in_flight, &request).await?;
                settings.report(
                    &format!("{nodes} nodes: their CPU time for a {name}, {in_flight} in flight"),
                    1e6 * (spent()? - before) / speed.operations as f64,
                    "µs",
                );
            }
        }
    }
    Ok(())
}

pub async fn join(settings: &Settings) -> Result<()> {
    let (keys, mut cluster) = (10 * settings.keys, Cluster::start(settings, 3).await?);
    let table = cluster.table(0)?;
    driver::load(&table, keys).await?;
    cluster.settle().await?;
    let request = async || {
        let operation = if rand::random() { Operation::Put } else { Operation::Get };
        driver::request(&table, operation, rand::random_range(0..keys)).await
    };
    // The store is still merging the load at first, which would flatter the join.
    driver::drive_for(4 * settings.duration, 256, &request).await?;
    let before = driver::drive_for(3 * settings.duration, 256, &request).await?;

    let (started, is_filled) = (Instant::now(), Cell::new(false));
    let fill = async {
        cluster.add().await?;
        cluster.settle().await?;
        is_filled.set(true);
        Ok(())
    };
    let (during, ()) = tokio::try_join!(driver::drive(256, || !is_filled.get(), &request), fill)?;
    let report = |what, value, unit| settings.report(&format!("{keys} keys: {what}"), value, unit);
    report("a fourth node is filled in", started.elapsed().as_secs_f64(), "s");
    report("puts and gets before", before.per_second, "requests/s");
    report("puts and gets meanwhile", during.per_second, "requests/s");
    report("their p99 before", before.p99_ms, "ms");
    report("their p99 meanwhile", during.p99_ms, "ms");
    Ok(())
}

pub async fn slow_disk(settings: &Settings) -> Result<()> {
    let cluster = start_slowed(settings, &["fsync,fdatasync:delay_exit=5ms"], &[]).await?;
    for in_flight in [1, 256] {
        let workload = (Operation::Put, in_flight);
        let speed =
            driver::run(&cluster.table(0)?, workload, settings.keys, settings.duration).await?;
        let measure = format!("5 ms added to each sync: put-{in_flight}");
        settings.report(&measure, speed.per_second, "requests/s");
    }
    drop(cluster);

    // A node first asks for bytes that the system has cached, so that must find none.
    let faults = ["preadv2:error=EAGAIN", "pread64:delay_exit=1ms"];
    let cluster = start_slowed(settings, &faults, &["--cache-size=4MiB"]).await?;
    let table = cluster.table(0)?;
    driver::load(&table, settings.keys).await?;
    let speed =
        driver::run(&table, (Operation::Get, 256), settings.keys, settings.duration).await?;
    let measure = "1 ms added to each read of a file, a cache of 4 MiB: get-256";
    settings.report(measure, speed.per_second, "requests/s");
    Ok(())
}

/// Each fault is some system calls, a colon, and what strace injects into them.
async fn start_slowed(settings: &Settings, faults: &[&str], flags: &[&str]) -> Result<Cluster> {
    let calls: Vec<_> = faults.iter().filter_map(|fault| fault.split(':').next()).collect();
    // With -D the daemon keeps the process, and the filter stops it at no other call.
    let strace = format!(
        "strace -D -f --seccomp-bpf -o /dev/null -e trace={} -e inject={}",
        calls.join(","),
        faults.join(" -e inject=")
    );
    Cluster::start_with(settings, 3, &strace.split(' ').collect::<Vec<_>>(), flags).await
}

pub async fn cli(settings: &Settings) -> Result<()> {
    let (cluster, kruh) = (Cluster::start(settings, 3).await?, settings.binary("kruh")?);
    let mut times = Vec::new();
    for number in 0..CLI_RUNS {
        let value = value(number, VALUE_BYTES);
        cluster.table(0)?.put(key(number), value.clone()).await?;
        let (mut get, started) = (Command::new(&kruh), Instant::now());
        let output = get
            .env_clear()
            .args(["--node", &cluster.addresses[0], "get", &key(number)])
            .output()?;
        times.push(1000.0 * started.elapsed().as_secs_f64());
        ensure!(
            output.stdout == value,
            "`kruh get` failed: {}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
    settings.report("one `kruh get` process", median(times), "ms");
    Ok(())
}

//! What snapshots cost those who do not read them.

use std::{
    cell::Cell,
    io::Read,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tokio::time::{interval, sleep};

use crate::{
    Settings,
    driver::{self, Operation, VALUE_BYTES, median},
    peers::kruh::Cluster,
};

const IN_FLIGHT: usize = 256;
const SNAPSHOT_INTERVAL: Duration = Duration::from_millis(100);
/// Runs with and without snapshots take turns, since the machine's speed drifts.
const PAIRS: usize = 9;
/// With this pause between rounds of puts, a store's buffer fills about once a minute.
const WRITE_PAUSE: Duration = Duration::from_millis(50);
const WRITERS: usize = 64;
const PERIODS: u32 = 6;

pub async fn cost(settings: &Settings) -> Result<()> {
    let cluster = Cluster::start(settings, 3).await?;
    let (table, reader) = (cluster.table(0)?, cluster.client(1)?);
    driver::load(&table, settings.keys).await?;
    for (name, operation) in [("gets", Operation::Get), ("puts", Operation::Put)] {
        let run =
            || driver::run(&table, (operation, IN_FLIGHT), settings.keys, settings.duration / 2);
        let take_snapshots = async || {
            let mut ticks = interval(SNAPSHOT_INTERVAL);
            loop {
                ticks.tick().await;
                if let Err(error) = reader.snapshot().await {
                    return error;
                }
            }
        };
        let mut shares = Vec::new();
        for _ in 0..PAIRS {
            let without = run().await?;
            let with = tokio::select! {
                speed = run() => speed?,
                error = take_snapshots() => return Err(error.into()),
            };
            shares.push(with.per_second / without.per_second);
        }
        settings.report(
            &format!("{name} beside ten snapshots a second"),
            100.0 * median(shares),
            "% of their speed",
        );
    }
    Ok(())
}

/// The backup is read so slowly that it takes the whole duration.
pub async fn long_backup(settings: &Settings) -> Result<()> {
    let cluster = Cluster::start(settings, 3).await?;
    let table = cluster.table(0)?;
    driver::load(&table, settings.keys).await?;
    let mut command = Command::new(settings.binary("kruh")?);
    command.env_clear().args(["--node", &cluster.addresses[0], "backup", "-"]);
    let mut backup = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut output = backup.stdout.take().context("the backup has no output")?;
    let (started, duration, bytes) =
        (Instant::now(), settings.duration, settings.keys * VALUE_BYTES as u64);
    let reader = std::thread::spawn(move || {
        let mut read = 0;
        let mut chunk = [0; 16 << 10];
        while let length @ 1.. = output.read(&mut chunk)? {
            read += length as u64;
            let due = duration.mul_f64((read as f64 / bytes as f64).min(1.0));
            std::thread::sleep(due.saturating_sub(started.elapsed()));
        }
        std::io::Result::Ok(read)
    });

    for period in 1..=PERIODS {
        let highest = Cell::new(0.0_f64);
        let write = async || {
            sleep(WRITE_PAUSE).await;
            driver::request(&table, Operation::Put, rand::random_range(0..settings.keys)).await
        };
        let watch = async || {
            sleep(Duration::from_millis(200)).await;
            highest.set(highest.get().max(cluster.servers.heap_mib()?));
            Ok(())
        };
        let length = duration / PERIODS;
        let (speed, _) = tokio::try_join!(
            driver::drive_for(length, WRITERS, write),
            driver::drive_for(length, 1, watch)
        )?;
        let measure = format!(
            "part {period} of {PERIODS} of a backup, {} puts: the largest heap",
            speed.operations
        );
        settings.report(&measure, highest.get(), "MiB");
    }
    let read = reader.join().ok().context("the backup's reader failed")??;
    ensure!(backup.wait()?.success() && read > bytes, "the backup failed");
    Ok(())
}

//! Transactions on three nodes. Any conflict that reaches a caller ends the benchmark.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use kruh_client::{Add, Error, Range, Transaction};

use crate::{
    Settings,
    driver::{self, key},
    peers::kruh::Cluster,
};

const CLIENTS: usize = 64;

pub async fn measure(settings: &Settings) -> Result<()> {
    let cluster = Cluster::start(settings, 3).await?;
    let client = cluster.client(0)?;

    let counters = client.table("counters")?;
    let plain = async || Ok(counters.add("plain", Add::new(1)).await.map(drop)?);
    let with_id = async || {
        let once = counters.with_id(rand::random::<u128>().to_be_bytes())?;
        Ok(once.add("with ids", Add::new(1)).await.map(drop)?)
    };
    let counts = [
        ("plain", share_out(settings, "adds to one key", plain).await?),
        ("with ids", share_out(settings, "adds to one key, each with an id", with_id).await?),
    ];
    for (name, count) in counts {
        let sum = counters.add(name, Add::new(0)).await?.number;
        ensure!(sum == count.into(), "{count} adds came to {sum}");
    }

    for accounts in [10, settings.keys] {
        let table = client.table(&format!("accounts{accounts}"))?;
        let account = || key(rand::random_range(0..accounts));
        let transfer = async || {
            let transfer = Transaction::new().add(&table, account(), Add::new(-1));
            Ok(client.commit(transfer.add(&table, account(), Add::new(1))).await.map(drop)?)
        };
        share_out(settings, &format!("transfers among {accounts} accounts"), transfer).await?;
        let update = async || {
            let (payer, payee) = (account(), account());
            let keys = [(&table, &payer), (&table, &payee)];
            let transfer = Transaction::new().add(&table, &payer, Add::new(-1)).add(
                &table,
                &payee,
                Add::new(1),
            );
            Ok(client.update(&keys, |_| Ok::<_, Error>(transfer.clone())).await.map(drop)?)
        };
        share_out(settings, &format!("the same by `update`, among {accounts}"), update).await?;
        let mut total = 0;
        for record in table.range(Range::all()).collect().await? {
            total += str::from_utf8(&record.value)?.parse::<i64>()?;
        }
        ensure!(total == 0, "the balances add up to {total}");
    }
    Ok(())
}

/// Has each client repeat `request`, reports the speed and the fairness, and returns the count.
async fn share_out(
    settings: &Settings,
    what: &str,
    request: impl AsyncFn() -> Result<()>,
) -> Result<u64> {
    let (started, slowest) = (Instant::now(), Cell::new(Duration::ZERO));
    let client = async || {
        let timed = async || {
            let sent = Instant::now();
            request().await?;
            slowest.set(slowest.get().max(sent.elapsed()));
            Ok(())
        };
        driver::drive_for(settings.duration, 1, timed).await.map(|speed| speed.operations)
    };
    let counts = tokio::task::unconstrained(try_join_all((0..CLIENTS).map(|_| client()))).await?;
    let total: u64 = counts.iter().sum();
    let least = counts.iter().min().copied().unwrap_or(0) as f64 * CLIENTS as f64 / total as f64;
    settings.report(what, total as f64 / started.elapsed().as_secs_f64(), "requests/s");
    settings.report(&format!("{what}: the slowest client's share"), 100.0 * least, "% of the mean");
    settings.report(&format!("{what}: the longest"), 1e3 * slowest.get().as_secs_f64(), "ms");
    Ok(total)
}

//! What indexes cost to build, and to keep up.

use std::{ops::Range, time::Instant};

use anyhow::Result;
use kruh_client::Table;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::{Settings, peers::kruh::Cluster};

const COLUMNS: [&str; 3] = ["a", "near", "any"];
const MORE_ROWS: u64 = 50_000;

/// Two tables get the same rows, and only one has indexes.
pub async fn measure(settings: &Settings) -> Result<()> {
    let cluster = Cluster::start(settings, 3).await?;
    let client = cluster.client(0)?;
    let (plain, indexed) = (client.table("plain")?, client.table("indexed")?);
    let rows = settings.keys;
    write(&plain, 0..rows, rows).await?;
    write(&indexed, 0..rows, rows).await?;
    for column in COLUMNS {
        let started = Instant::now();
        indexed.create_index(column, |_| {}).await?;
        settings.report(
            &format!("building an index on {column}, {rows} rows"),
            started.elapsed().as_secs_f64(),
            "s",
        );
    }
    let more = rows..rows + MORE_ROWS;
    let without = write(&plain, more.clone(), rows).await?;
    let with = write(&indexed, more, rows).await?;
    settings.report(&format!("{MORE_ROWS} more rows without indexes"), without, "s");
    settings.report(&format!("{MORE_ROWS} more rows with three indexes"), with, "s");
    settings.report("a row with three indexes", with / without, "plain writes");
    Ok(())
}

/// Gives the seconds that it took. `a` numbers the first `rows` in a scattered order, `near` follows it to
/// within a thousandth of its range, and `any` is independent of both.
async fn write(table: &Table, ids: Range<u64>, rows: u64) -> Result<f64> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(ids.start);
    let row = |id: u64| {
        let a = id * 7919 % rows;
        let (near, any) = (a + rng.random_range(0..rows / 1000), rng.random_range(0..rows));
        let value = format!(
            r#"{{"a":{a},"near":{near},"any":{any},"grp":{},"name":"the item numbered {id}"}}"#,
            id % 10_000
        );
        (format!("item{id:07}"), value)
    };
    let records: Vec<_> = ids.map(row).collect();
    let started = Instant::now();
    table.put_many(records).await?;
    Ok(started.elapsed().as_secs_f64())
}

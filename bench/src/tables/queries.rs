//! An import, and queries without indexes beside SQLite on a local file. The answers must agree.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Result, ensure};
use kruh_client::{Client, Select};
use rusqlite::{Connection, params_from_iter, types::Value};
use tempfile::TempDir;

use super::flights::{self, COLUMNS, ROWS};
use crate::{
    Settings,
    driver::{self, median},
    peers::kruh::Cluster,
};

const RUNS: usize = 7;

/// Each has one order, so that the answers can be compared.
const QUERIES: [(&str, &str); 3] = [
    (
        "filter",
        "SELECT carrier, flight, dep_delay FROM flights WHERE dep_delay > 300 AND origin = 'JFK' ORDER BY 1, 2, 3",
    ),
    ("top 10", "SELECT arr_delay, carrier, flight FROM flights ORDER BY 1 DESC, 2, 3 LIMIT 10"),
    (
        "group by",
        "SELECT carrier, count(*), round(avg(arr_delay), 4) FROM flights GROUP BY carrier ORDER BY 1",
    ),
];

pub async fn measure(settings: &Settings) -> Result<()> {
    let folder = TempDir::with_prefix("kruh-bench-")?;
    let sqlite = fill_sqlite(&folder.path().join("flights.db"))?;
    let loading = Cluster::start(settings, 3).await?;
    let load = driver::load(&loading.table(0)?, ROWS as u64).await?.per_second;
    drop(loading);
    let cluster = Cluster::start(settings, 3).await?;
    let imported = ROWS as f64 / import(settings, &cluster, &folder.path().join("flights.csv"))?;
    settings.report("import", imported, "rows/s");
    settings.report("import, over a load of as many keys", imported / load, "times");

    let client = cluster.client(0)?;
    let mut product = 1.0;
    for (name, sql) in QUERIES {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..RUNS {
            let started = Instant::now();
            let answer = ask_kruh(&client, sql).await?;
            ours.push(started.elapsed().as_secs_f64() * 1000.0);
            let started = Instant::now();
            let reference = ask_sqlite(&sqlite, sql)?;
            theirs.push(started.elapsed().as_secs_f64() * 1000.0);
            ensure!(answer == reference && !answer.is_empty(), "the answers differ for {sql}");
        }
        let (ours, theirs) = (median(ours), median(theirs));
        settings.report(&format!("{name}: Kruh"), ours, "ms");
        settings.report(&format!("{name}: SQLite"), theirs, "ms");
        product *= ours / theirs;
    }
    settings.report(
        "Kruh's time over SQLite's, geometric mean",
        product.powf(1.0 / QUERIES.len() as f64),
        "times",
    );
    Ok(())
}

fn fill_sqlite(path: &Path) -> Result<Connection> {
    let mut sqlite = Connection::open(path)?;
    let transaction = sqlite.transaction()?;
    transaction.execute(&format!("CREATE TABLE flights ({})", COLUMNS.join(", ")), [])?;
    let insert = format!("INSERT INTO flights VALUES ({})", COLUMNS.map(|_| "?").join(", "));
    for row in flights::rows() {
        transaction.prepare_cached(&insert)?.execute(params_from_iter(row))?;
    }
    transaction.commit()?;
    Ok(sqlite)
}

/// The seconds that `kruh import` takes.
fn import(settings: &Settings, cluster: &Cluster, path: &Path) -> Result<f64> {
    let cell = |value| match value {
        Value::Integer(number) => number.to_string(),
        Value::Text(text) => text,
        _ => String::new(),
    };
    let lines = flights::rows().map(|row| row.map(cell).join(",") + "\n");
    fs::write(path, COLUMNS.join(",") + "\n" + &lines.collect::<String>())?;
    let mut command = Command::new(settings.binary("kruh")?);
    command.args(["--node", &cluster.addresses[0], "-t", "flights", "import"]).arg(path);
    let started = Instant::now();
    let output = command.stdin(Stdio::null()).output()?;
    ensure!(
        output.status.success(),
        "the import failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(started.elapsed().as_secs_f64())
}

pub async fn ask_kruh(client: &Client, sql: &str) -> Result<Vec<Vec<Value>>> {
    let value = |value: &kruh_client::Value| match value {
        kruh_client::Value::Integer(number) => Value::Integer(*number),
        kruh_client::Value::Real(number) => Value::Real(*number),
        kruh_client::Value::Text(text) => Value::Text(String::from_utf8_lossy(text).into()),
        _ => Value::Null,
    };
    let rows = client.query(Select::new(sql)).collect().await?;
    Ok(rows.iter().map(|row| row.values().iter().map(value).collect()).collect())
}

pub fn ask_sqlite(sqlite: &Connection, sql: &str) -> Result<Vec<Vec<Value>>> {
    let mut statement = sqlite.prepare(sql)?;
    let columns = statement.column_count();
    let rows =
        statement.query_map([], |row| (0..columns).map(|column| row.get(column)).collect())?;
    Ok(rows.collect::<Result<_, _>>()?)
}

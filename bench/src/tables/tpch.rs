//! `tpch`: a folder of TPC-H's queries on three nodes, beside SQLite with the primary keys. The answers must agree.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use regex::Regex;
use rusqlite::{Connection, params_from_iter, types::Value};
use tempfile::TempDir;

use super::queries::{ask_kruh, ask_sqlite};
use crate::{Settings, driver::median, peers::kruh::Cluster};

const ENGINES: [&str; 3] = ["Kruh", "SQLite", "DuckDB"];
const PRIMARY_KEYS: [(&str, &str); 8] = [
    ("region", "r_regionkey"),
    ("nation", "n_nationkey"),
    ("supplier", "s_suppkey"),
    ("customer", "c_custkey"),
    ("part", "p_partkey"),
    ("partsupp", "ps_partkey,ps_suppkey"),
    ("orders", "o_orderkey"),
    ("lineitem", "l_orderkey,l_linenumber"),
];

/// What SQLite lacks, and how it says the same.
const FOR_SQLITE: [(&str, &str); 5] = [
    (r"CAST\(('[^']*') AS date\)", "$1"),
    (r"\bdate ('[^']*')", "$1"),
    (r"extract\(year FROM (\w+)\)", "CAST(strftime('%Y', $1) AS INTEGER)"),
    (r"substring\((\w+) FROM (\d+) FOR (\d+)\)", "substr($1, $2, $3)"),
    (r"(?s)FROM \((.*)\) AS (\w+) (\([\w\s,]+\))", "FROM (WITH $2 $3 AS ($1) SELECT * FROM $2)"),
];

#[derive(clap::Args)]
pub struct Tpch {
    #[command(flatten)]
    settings: Settings,
    /// The folder with each table as CSV, as `tpchgen-cli csv` writes them
    data: PathBuf,
    /// The folder with each query in a file NAME.sql
    queries: PathBuf,
    /// How often each query runs; a reference that takes over a second runs once
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Leave out SQLite, which takes very long for some queries at a large scale
    #[arg(long)]
    no_sqlite: bool,
    /// DuckDB's command line, to report its times too
    #[arg(long, value_name = "PROGRAM")]
    duckdb: Option<PathBuf>,
}

impl Tpch {
    pub async fn run(self) -> Result<()> {
        let folder = TempDir::with_prefix("kruh-bench-")?;
        let sqlite = (!self.no_sqlite)
            .then(|| self.fill_sqlite(&folder.path().join("sqlite")))
            .transpose()?;
        let duckdb = folder.path().join("tpch.duckdb");
        let cluster = Cluster::start(&self.settings, 3).await?;
        for (table, key) in PRIMARY_KEYS {
            let mut import = Command::new(self.settings.binary("kruh")?);
            import.args(["--node", &cluster.addresses[0], "-t", table, "import", "--key", key]);
            output_of(import.arg(self.csv(table)))?;
            let path = self.csv(table).display().to_string().replace('\'', "''");
            self.time_duckdb(&duckdb, &format!("CREATE TABLE {table} AS FROM '{path}';"))?;
        }
        let mut paths = fs::read_dir(&self.queries)?
            .map(|entry| Ok(entry?.path()))
            .collect::<Result<Vec<_>>>()?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "sql"));
        paths.sort();
        let client = cluster.client(0)?;
        let mut medians = [Vec::new(), Vec::new(), Vec::new()];
        for path in &paths {
            let sql = fs::read_to_string(path)?;
            let name = path.file_stem().unwrap_or_default().display();
            let mut times = [Vec::new(), Vec::new(), Vec::new()];
            for _ in 0..self.runs {
                let started = Instant::now();
                let answer = ask_kruh(&client, &sql).await.with_context(|| name.to_string())?;
                times[0].push(started.elapsed().as_secs_f64() * 1000.0);
                if let Some(sqlite) =
                    sqlite.as_ref().filter(|_| times[1].iter().all(|&ms| ms < 1000.0))
                {
                    let (adapted, started) = (for_sqlite(&sql)?, Instant::now());
                    let reference = ask_sqlite(sqlite, &adapted)?;
                    times[1].push(started.elapsed().as_secs_f64() * 1000.0);
                    ensure!(agree(&answer, &reference), "the answers differ for {name}");
                }
                times[2].extend(self.time_duckdb(&duckdb, &sql)?);
            }
            for ((engine, times), medians) in ENGINES
                .iter()
                .zip(times)
                .zip(&mut medians)
                .filter(|((_, times), _)| !times.is_empty())
            {
                let ms = median(times);
                self.settings.report(&format!("{name}: {engine}"), ms, "ms");
                medians.push(ms);
            }
        }
        for (engine, times) in ENGINES.iter().zip(medians).filter(|(_, times)| !times.is_empty()) {
            let mean = (times.iter().map(|ms| ms.ln()).sum::<f64>() / times.len() as f64).exp();
            self.settings.report(&format!("geometric mean: {engine}"), mean, "ms");
        }
        Ok(())
    }

    fn csv(&self, table: &str) -> PathBuf {
        self.data.join(format!("{table}.csv"))
    }

    fn fill_sqlite(&self, path: &Path) -> Result<Connection> {
        let mut sqlite = Connection::open(path)?;
        let transaction = sqlite.transaction()?;
        for (table, key) in PRIMARY_KEYS {
            let mut rows =
                csv::Reader::from_path(self.csv(table)).with_context(|| format!("{table}.csv"))?;
            let names = rows.headers()?.clone();
            // A number that is inserted as text becomes a number again in such a column.
            let typed = |name: &str| {
                format!("{name} {}", if name.ends_with("key") { "INTEGER" } else { "NUMERIC" })
            };
            let columns = Vec::from_iter(names.iter().map(typed)).join(", ");
            transaction
                .execute(&format!("CREATE TABLE {table} ({columns}, PRIMARY KEY ({key}))"), [])?;
            let mut insert = transaction.prepare(&format!(
                "INSERT INTO {table} VALUES ({})",
                vec!["?"; names.len()].join(", ")
            ))?;
            for row in rows.records() {
                insert.execute(params_from_iter(&row?))?;
            }
        }
        transaction.execute("ANALYZE", [])?;
        transaction.commit()?;
        Ok(sqlite)
    }

    /// The milliseconds that DuckDB's own timer gives for a second run, or a first one of what creates a table.
    fn time_duckdb(&self, database: &Path, sql: &str) -> Result<Option<f64>> {
        let Some(program) = &self.duckdb else { return Ok(None) };
        let script = database.with_extension("sql");
        let runs = if sql.starts_with("CREATE") { 1 } else { 2 };
        fs::write(&script, format!(".timer on\n{}", format!("{sql}\n").repeat(runs)))?;
        let output = output_of(Command::new(program).arg(database).arg("-f").arg(&script))?;
        let timer = Regex::new(r"real ([\d.]+)")?
            .captures_iter(&output)
            .last()
            .context("DuckDB printed no time")?;
        Ok(Some(timer[1].parse::<f64>()?.max(0.001) * 1000.0))
    }
}

fn output_of(command: &mut Command) -> Result<String> {
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn for_sqlite(sql: &str) -> Result<String> {
    let mut sql = sql.to_owned();
    for (pattern, replacement) in FOR_SQLITE {
        sql = Regex::new(&format!("(?i){pattern}"))?.replace_all(&sql, replacement).into_owned();
    }
    Ok(sql)
}

/// Reals are summed in another order, so they agree to nine digits.
fn agree(ours: &[Vec<Value>], theirs: &[Vec<Value>]) -> bool {
    let real = |value: &Value| match *value {
        Value::Integer(integer) => Some(integer as f64),
        Value::Real(real) => Some(real),
        _ => None,
    };
    let is_close = |(own, other): (&Value, &Value)| match real(own).zip(real(other)) {
        Some((own, other)) => (own - other).abs() <= 1e-9 * other.abs(),
        None => own == other,
    };
    ours.iter().map(Vec::len).eq(theirs.iter().map(Vec::len))
        && ours.iter().flatten().zip(theirs.iter().flatten()).all(is_close)
}

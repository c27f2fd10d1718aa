//! `query`.

use std::time::Duration;

use clap::ValueEnum;
use kruh_client::{Bytes, Client, Selection, Value};
use kruh_proto::{Scalar, limits};
use kruh_types::text::{parse_duration, parse_size, row_json, sql_text};

use crate::{
    failure::Failure,
    input::read_stdin,
    output::{Format, Output, note},
    queries::note_explain,
};

const EXAMPLES: &str = "\
Examples:
  kruh query 'SELECT name, metres FROM summits ORDER BY metres DESC LIMIT 3'
  kruh query 'SELECT range, count(*), avg(metres) FROM summits GROUP BY range' -o csv
  kruh query - --explain < report.sql";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Select {
    /// The statement; `-` reads it from stdin
    sql: String,
    /// After the results, tell on stderr how the statement ran
    #[arg(long)]
    explain: bool,
    /// Print what can be reached even if shards are missing; the exit code is still 4
    #[arg(long)]
    allow_partial: bool,
    /// Read each record as it is at its turn, and not one snapshot; a scan then goes on through crashes
    #[arg(long)]
    no_snapshot: bool,
    /// How to join tables
    #[arg(long, value_enum, default_value_t = Join::Auto)]
    join: Join,
    /// The most memory to hold at any one node [default and most: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// Fail after waiting this long for rows, in all [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    deadline: Option<Duration>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Join {
    /// By the tables' sizes and indexes
    Auto,
    /// Send all tables but one to every keeper
    Broadcast,
    /// Spread both sides over the nodes
    Rehash,
}

pub async fn run(client: &Client, args: Select, output: &mut Output) -> Result<(), Failure> {
    let sql = if args.sql == "-" {
        sql_text(&read_stdin(limits::SQL_BYTES)?)?.to_owned()
    } else {
        args.sql
    };
    let mut select = kruh_client::Select::new(sql).join(match args.join {
        Join::Auto => kruh_client::Join::Auto,
        Join::Broadcast => kruh_client::Join::Broadcast,
        Join::Rehash => kruh_client::Join::Rehash,
    });
    if let Some(bytes) = args.memory {
        select = select.memory_bytes(bytes);
    }
    if let Some(deadline) = args.deadline {
        select = select.deadline(deadline);
    }
    if args.no_snapshot {
        select = select.no_snapshot();
    }
    if args.allow_partial {
        select = select.allow_partial();
    }
    let mut selection = client.query(select);
    let rows = match print(&mut selection, output).await {
        Ok(rows) => rows,
        Err(failure) => {
            selection.close().await;
            return Err(failure);
        }
    };
    output.flush()?;
    if rows == 0 && output.format == Format::Table && !args.explain {
        note("no rows");
    }
    note_explain(selection.explain(), args.explain);
    Failure::if_incomplete(selection.missing())
}

/// Returns the number of rows.
async fn print(selection: &mut Selection, output: &mut Output) -> Result<u64, Failure> {
    let columns = selection.columns().await?.to_vec();
    let mut rows = 0;
    if output.format == Format::Json {
        while let Some(row) = selection.next().await? {
            output.json_text(row_json(&columns, row.values().iter().map(scalar)))?;
            rows += 1;
        }
        return Ok(rows);
    }
    let null = if output.format == Format::Table { "NULL" } else { "" };
    let mut grid = output.grid(&columns);
    while let Some(row) = selection.next().await? {
        grid.push(&row.values().iter().map(|value| cell(value, null)).collect::<Vec<_>>())?;
        rows += 1;
    }
    grid.finish()?;
    Ok(rows)
}

fn scalar(value: &Value) -> Scalar {
    match value {
        Value::Null => Scalar::Null,
        Value::Integer(integer) => Scalar::Integer(*integer),
        Value::BigInteger(digits) => Scalar::number_or_text(digits.clone().into()),
        Value::Real(real) => Scalar::Real(*real),
        Value::Text(text) => Scalar::Text(text.clone()),
        other => unreachable!("the client is built with this command, and has no {other:?}"),
    }
}

fn cell(value: &Value, null: &'static str) -> Bytes {
    match scalar(value) {
        Scalar::Text(text) => text,
        other => other.number_text().map_or(null.into(), Bytes::from),
    }
}

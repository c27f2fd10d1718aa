//! `query`.

use std::time::Duration;

use clap::ValueEnum;
use kruh_client::{Client, Parameter, Selection};
use kruh_proto::limits;
use kruh_types::text::{parse_duration, parse_size, sql_text};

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
  kruh query 'UPDATE summits SET metres = ? WHERE name = ?' --param 4806 --param 'Mont Blanc'
  kruh query - --explain < report.sql";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Select {
    /// The statement; `-` reads it from stdin
    sql: String,
    /// The value of the next `?`, or NAME=VALUE for `:NAME`; it is JSON if it reads as such, and else text
    #[arg(long = "param", value_name = "VALUE", allow_hyphen_values = true)]
    parameters: Vec<String>,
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
    let mut select = kruh_client::Select::new(&sql).join(match args.join {
        Join::Auto => kruh_client::Join::Auto,
        Join::Broadcast => kruh_client::Join::Broadcast,
        Join::Rehash => kruh_client::Join::Rehash,
    });
    for given in &args.parameters {
        let value = |text: &str| Parameter::json(text).unwrap_or_else(|_| text.into());
        select = match given
            .split_once('=')
            .filter(|(name, _)| has_parameter(&sql, name) || !sql.contains(['?', '$']))
        {
            Some((name, text)) => select.named_parameter(name, value(text)),
            None => select.parameter(value(given)),
        };
    }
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
    let rows = match print_rows(&mut selection, output).await {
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

/// Whether the statement has a parameter of this name. Otherwise an `=` is a part of a value.
fn has_parameter(sql: &str, name: &str) -> bool {
    let is_in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let name = name.trim_start_matches([':', '@', '$']);
    let mut names = sql
        .split([':', '@', '$'])
        .skip(1)
        .filter_map(|rest| rest.split(|letter| !is_in_name(letter)).next());
    !name.is_empty() && names.any(|own| own == name)
}

/// Returns the number of rows.
pub async fn print_rows(selection: &mut Selection, output: &mut Output) -> Result<u64, Failure> {
    let columns = selection.columns().await?.to_vec();
    let mut rows = 0;
    if output.format == Format::Json {
        while let Some(row) = selection.next().await? {
            output.json_text(row.to_json())?;
            rows += 1;
        }
        return Ok(rows);
    }
    let null = if output.format == Format::Table { "NULL" } else { "" };
    let mut grid = output.grid(&columns);
    while let Some(row) = selection.next().await? {
        grid.push(
            &row.to_cells().into_iter().map(|cell| cell.unwrap_or(null.into())).collect::<Vec<_>>(),
        )?;
        rows += 1;
    }
    grid.finish()?;
    Ok(rows)
}

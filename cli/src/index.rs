//! `index create`, `index drop` and `index list`.

use clap::Subcommand;
use indicatif::ProgressBar;
use kruh_client::{Client, IndexStatus, Table};
use serde_json::Map;

use crate::{
    failure::Failure,
    output::{Format, Output, note, progress_bar},
    queries::has_records,
};

#[derive(Debug, Subcommand)]
pub enum Index {
    /// Index a column of the table, and wait until queries use it
    ///
    /// Writes go on meanwhile. If this command is interrupted, the cluster still builds the index.
    Create {
        /// A column's exact name, `_key` or `_value`
        column: String,
        /// Even if none of the table's rows has that column yet
        #[arg(long)]
        force: bool,
    },

    /// Remove the index on a column of the table
    Drop { column: String },

    /// List the table's indexes
    List {
        /// Those of all tables
        #[arg(long)]
        all: bool,
    },
}

pub async fn run(
    client: &Client,
    table: &Table,
    command: Index,
    output: &mut Output,
) -> Result<(), Failure> {
    match command {
        Index::Create { column, force } => {
            let mut bar: Option<ProgressBar> = None;
            let progress = |index: &IndexStatus| {
                let bar = bar.get_or_insert_with(|| progress_bar(100, "% indexed"));
                bar.set_position((100.0 * index.progress) as u64);
            };
            let index = if force {
                table.force_create_index(&column, progress).await?
            } else {
                table.create_index(&column, progress).await?
            };
            drop(bar);
            if !force && has_records(table).await.is_ok_and(|has_records| !has_records) {
                note(format_args!("the table {} has no rows yet", index.table));
            }
            report(&index.column, &index.state, output)
        }
        Index::Drop { column } => {
            table.drop_index(&column).await?;
            report(&column, "dropped", output)
        }
        Index::List { all: true } => list(&client.indexes().await?, "no indexes", output),
        Index::List { all: false } => list(
            &table.indexes().await?,
            "no indexes on this table; --all lists those of all tables",
            output,
        ),
    }
}

fn report(column: &str, state: &str, output: &mut Output) -> Result<(), Failure> {
    let object =
        Map::from_iter([("column".to_owned(), column.into()), ("state".to_owned(), state.into())]);
    output.object(object, &[format!("the index on {column} is {state}")])
}

fn list(indexes: &[IndexStatus], if_none: &str, output: &mut Output) -> Result<(), Failure> {
    if output.format == Format::Json {
        return output.json_lines(indexes);
    }
    if indexes.is_empty() {
        note(if_none);
    }
    let mut grid = output.grid(["table", "column", "state", "progress"]);
    for IndexStatus { table, column, state, progress, .. } in indexes {
        grid.push(&[
            table.clone(),
            column.clone(),
            state.clone(),
            format!("{}%", (100.0 * progress).floor()),
        ])?;
    }
    grid.finish()
}

//! `delete --prefix` and `drop`.

use std::io::{self, IsTerminal};

use kruh_client::{Client, Range, Table};
use serde_json::Map;

use crate::{
    failure::Failure,
    input::confirm,
    output::{Output, count, note, printable, progress_count},
    queries::has_records,
};

/// The question names this many keys, so that a wrong prefix or table shows.
const KEYS_SHOWN: usize = 5;

pub async fn delete_prefix(
    table: &Table,
    name: &str,
    prefix: &[u8],
    yes: bool,
    output: &mut Output,
) -> Result<(), Failure> {
    if prefix.is_empty() {
        // An empty prefix is what an unset variable in a script gives.
        return Err(Failure::input("the prefix is empty; `kruh drop` removes a whole table"));
    }
    if !yes {
        show_first_keys(table, prefix).await?;
        let prefix = printable(prefix);
        confirm(
            &format!("Delete every key of table {name} that starts with \"{prefix}\"?"),
            "yes",
        )?;
    }
    let progress = progress_count("keys deleted");
    let deleted = table.delete_prefix(prefix, |keys| progress.set_position(keys)).await?;
    drop(progress);
    report(deleted, format!("deleted {}", keys(deleted)), output)
}

pub async fn drop_table(
    client: &Client,
    name: &str,
    yes: bool,
    output: &mut Output,
) -> Result<(), Failure> {
    let table = &client.table(name)?;
    if !yes {
        show_first_keys(table, b"").await?;
        confirm(&format!("Drop table {name}, with all its records and indexes?"), "yes")?;
    }
    let exists = has_records(table).await?
        || !table.indexes().await?.is_empty()
        || client.tables().await?.iter().any(|size| size.table.eq_ignore_ascii_case(name));
    let progress = progress_count("keys deleted");
    let deleted = table.drop_table(|keys| progress.set_position(keys)).await?;
    drop(progress);
    let line = match deleted {
        0 if !exists => format!("there is no table {name}"),
        _ => format!("dropped table {name} with {}", keys(deleted)),
    };
    report(deleted, line, output)
}

async fn show_first_keys(table: &Table, prefix: &[u8]) -> Result<(), Failure> {
    if !io::stdin().is_terminal() {
        return Ok(());
    }
    let first =
        table.range(Range::all().prefix(prefix).limit(KEYS_SHOWN as u64 + 1)).collect().await?;
    for record in first.iter().take(KEYS_SHOWN) {
        note(format_args!("  {}", printable(&record.key)));
    }
    match first.len() {
        0 => note("  (no keys)"),
        1..=KEYS_SHOWN => {}
        _ => note("  and more"),
    }
    Ok(())
}

fn keys(number: u64) -> String {
    count(number, "key", "keys")
}

fn report(deleted: u64, line: String, output: &mut Output) -> Result<(), Failure> {
    output.object(Map::from_iter([("rows".to_owned(), deleted.into())]), &[line])
}

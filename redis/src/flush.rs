//! `FLUSHDB` and `FLUSHALL`.
//!
//! A flush deletes the keys of one snapshot, each at the version that it has there. So one that its client has given up
//! on, and has repeated at any node, never deletes what is written after the second's answer.

use bytes::Bytes;
use kruh_proto::{
    Error, TableName,
    client::{Answer, Operation},
    query::Isolation,
    report::TableSize,
    select,
};

use crate::{
    commands::is,
    draft::Access,
    keyspace::{ask_patiently, table_of_database, tables},
    misfit,
    reply::{Fault, Outcome, Reply},
};

/// Empties a table, or without one all that are numbered databases. The keys go one by one, and indexes stay.
pub(crate) async fn flush(
    access: &Access,
    table: Option<&TableName>,
    options: &[Bytes],
) -> Outcome {
    match options {
        [] => {}
        [mode] if is(mode, "sync") || is(mode, "async") => {}
        _ => return Err(Fault::syntax()),
    }
    let Answer::Snapshot(snapshot) = ask_patiently(access, Operation::OpenSnapshot).await? else {
        return Err(misfit().into());
    };
    let emptied = empty(access, table, Isolation::Within(snapshot.session)).await;
    access.tell(Operation::Select(select::Request::Close(snapshot)));
    emptied?;
    Ok(Reply::OK)
}

async fn empty(
    access: &Access,
    table: Option<&TableName>,
    isolation: Isolation,
) -> Result<(), Error> {
    let emptied = match table {
        Some(table) => vec![table.clone()],
        None => databases(access, isolation).await?,
    };
    let mut has_begun = false;
    for table in emptied {
        let mut cursor = None;
        loop {
            let (table, prefix) = (table.clone(), Bytes::new());
            let delete = Operation::DeletePrefix { table, prefix, cursor, isolation };
            cursor = match ask_patiently(access, delete).await {
                Ok(Answer::Deleted { cursor, .. }) => cursor,
                Ok(_) => return Err(Error::outcome_unknown(misfit())),
                Err(error) if has_begun => return Err(error.after_some_writes()),
                Err(error) => return Err(error),
            };
            has_begun = true;
            if cursor.is_none() {
                break;
            }
        }
    }
    Ok(())
}

/// Database 0 is always among them, so that a client that may not write is always told.
async fn databases(access: &Access, isolation: Isolation) -> Result<Vec<TableName>, Error> {
    let mut databases = vec![table_of_database(0)];
    for TableSize { table, .. } in tables(access, isolation).await? {
        if table != "default" && is_database(&table) {
            databases.push(table.try_into()?);
        }
    }
    Ok(databases)
}

fn is_database(table: &str) -> bool {
    let number = table.strip_prefix("db").and_then(|number| number.parse().ok()).unwrap_or(0);
    table_of_database(number).as_str() == table
}

#[test]
fn only_the_tables_of_numbered_databases_are_flushed_with_all() {
    assert!(["default", "db1", "db15", "db4000000000"].into_iter().all(is_database));
    assert!(!["db0", "db01", "db", "db1x", "db-1", "users"].into_iter().any(is_database));
}

//! `FLUSHDB` and `FLUSHALL`.
//!
//! A flush deletes each key at some moment between its start and its answer. It can outlast its client's patience, and
//! the client then sends it again, perhaps to another node. So its connection ends a long flush whose client has left,
//! or that would delete what is written after the second one's answer.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use kruh_proto::{
    Error, TableName,
    access::Role,
    client::{Answer, Operation},
    report::TableSize,
};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::{
    commands::is,
    draft::Access,
    keyspace::{ask_patiently, table_of_database, tables},
    misfit,
    reply::{Fault, Outcome, Reply},
    request::Request,
};

/// A table's flushes at one node take turns, so that a repeated one is not answered while the first still deletes keys.
#[derive(Default)]
pub(crate) struct Flushes(parking_lot::Mutex<BTreeMap<TableName, Weak<Mutex<()>>>>);

impl Flushes {
    async fn take_turn(&self, table: &TableName) -> OwnedMutexGuard<()> {
        let queue = {
            let mut queues = self.0.lock();
            queues.retain(|_, queue| queue.strong_count() > 0);
            let queue = queues.get(table).and_then(Weak::upgrade).unwrap_or_default();
            queues.insert(table.clone(), Arc::downgrade(&queue));
            queue
        };
        queue.lock_owned().await
    }
}

pub(crate) fn is_flush(request: &Request) -> bool {
    is(&request[0], "flushdb") || is(&request[0], "flushall")
}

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
    access.backend.check_role(Role::Write, access.time_left()).await?;
    let emptied = match table {
        Some(table) => vec![table.clone()],
        None => databases(access).await?,
    };
    let mut has_begun = false;
    for table in emptied {
        let _turn = access.server.flushes.take_turn(&table).await;
        let mut cursor = None;
        loop {
            // A busy counter is always being changed, and must go too.
            let (table, prefix) = (table.clone(), Bytes::new());
            let delete = Operation::DeletePrefix { table, prefix, cursor, even_if_changed: true };
            cursor = match ask_patiently(access, delete).await {
                Ok(Answer::Deleted { cursor, .. }) => cursor,
                Ok(_) => return Err(Error::outcome_unknown(misfit()).into()),
                Err(error) if has_begun => return Err(error.after_some_writes().into()),
                Err(error) => return Err(error.into()),
            };
            has_begun = true;
            if cursor.is_none() {
                break;
            }
        }
    }
    Ok(Reply::OK)
}

async fn databases(access: &Access) -> Result<Vec<TableName>, Error> {
    let mut databases = Vec::new();
    for TableSize { table, .. } in tables(access).await? {
        if is_database(&table) {
            databases.push(table.try_into()?);
        }
    }
    Ok(databases)
}

fn is_database(table: &str) -> bool {
    let number = table.strip_prefix("db").and_then(|number| number.parse().ok()).unwrap_or(0);
    table_of_database(number).as_str() == table
}

#[cfg(test)]
mod tests;

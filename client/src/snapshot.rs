//! A snapshot that several queries share.

use std::sync::Arc;

use kruh_proto::{
    client::{Answer, Operation},
    query::{Isolation, Query},
};

use crate::{
    Client, Error, Range, Rows, Table, TableSize, server_cursor::ServerCursor,
    session::unexpected_answer,
};

/// All tables as they were at one moment.
///
/// The nodes keep the files of that moment, so drop a snapshot when you are done. One that is not read for
/// 10 minutes is given up. A query fails with [`Unavailable`](crate::ErrorKind::Unavailable) then, and also
/// if a node that holds a part of the snapshot has crashed.
#[derive(Debug, Clone)]
pub struct Snapshot {
    client: Client,
    isolation: Isolation,
    pub(crate) held: Arc<ServerCursor>,
}

impl Client {
    /// Takes a snapshot for several queries. A single query takes its own.
    pub async fn snapshot(&self) -> Result<Snapshot, Error> {
        let (answer, node) = self.session.request_at(None, Operation::OpenSnapshot).await?;
        let Answer::Snapshot(cursor) = answer else { return Err(unexpected_answer()) };
        let mut held = ServerCursor::new(self.session.clone());
        held.update(node, Some(cursor));
        Ok(Snapshot {
            client: self.clone(),
            isolation: Isolation::Within(cursor.session),
            held: held.into(),
        })
    }
}

impl Snapshot {
    /// The tables that had records, by name.
    pub async fn tables(&self) -> Result<Vec<TableSize>, Error> {
        self.client.list_tables(self.held.node(), self.isolation).await
    }

    /// The records that a range of `table` had.
    pub fn range(&self, table: &Table, range: Range) -> Rows {
        let within = |query| Query { isolation: self.isolation, allow_partial: false, ..query };
        Rows::new(table, range.into_query(&table.name).map(within)).within(self.clone())
    }

    /// Waits briefly until the node has heard that the snapshot is no longer wanted, unless a clone or a
    /// query still has it. Dropping does the same in the background, which may not finish if the program is
    /// about to exit.
    pub async fn close(self) {
        if let Some(mut held) = Arc::into_inner(self.held) {
            held.close().await;
        }
    }
}

//! Indexes: their answers, what they cost, and what they survive.

mod answers;
mod auditor;
mod moves;
mod stories;

use kruh_proto::{
    Error,
    client::{Answer, IndexOperation, Operation},
    query::{Query, QueryKind, Range},
    report::IndexStatus,
};

pub use self::auditor::Auditor;
use crate::{
    client::{query, table},
    world::World,
};

/// The whole table, by a column.
pub fn by(column: &str) -> Query {
    query(QueryKind::Range(Range { by: Some(column.to_owned()), ..Range::default() }))
}

fn creation(column: &str) -> IndexOperation {
    IndexOperation::Create { table: table(), column: column.to_owned(), force: true }
}

impl World {
    async fn index(&self, operation: IndexOperation) -> Result<Vec<IndexStatus>, Error> {
        match self.ask(self.chosen(self.random(0..u64::MAX)), Operation::Index(operation)).await? {
            Answer::Indexes(indexes) => Ok(indexes.0),
            other => panic!("{other:?}"),
        }
    }

    /// Returns when the index is ready.
    pub async fn create_index(&self, column: &str) {
        self.until(async || {
            let indexes = self.index(creation(column)).await.map_err(|error| error.to_string())?;
            indexes.iter().all(IndexStatus::is_ready).then_some(()).ok_or(format!("{indexes:?}"))
        })
        .await;
    }

    async fn drop_index(&self, column: &str) -> Result<(), Error> {
        self.index(IndexOperation::Drop { table: table(), column: column.to_owned() })
            .await
            .map(drop)
    }
}

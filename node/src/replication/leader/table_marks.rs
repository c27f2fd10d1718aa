//! Lets a table outlast its rows. Before a keeper deletes a row, it stamps a mark with the table's name, once in
//! each term. A table exists while some shard has a row or a mark of it.

use std::{collections::BTreeSet, sync::Arc};

use bytes::Bytes;
use kruh_messages::Write;
use kruh_proto::{Content, OwnRecord, Prefix, RecordKey, TableName};
use parking_lot::Mutex;

use super::{Keeper, Versions, term::Deposed};
use crate::platform::Failure;

/// The tables that a keeper has marked in its term, each by the start of its keys.
#[derive(Default)]
pub(crate) struct TableMarks(Mutex<BTreeSet<RecordKey>>);

/// A mark lies at the start of its shard, which is also the start of that shard's first half.
pub(crate) fn mark_key(shard: Prefix, table: &TableName) -> RecordKey {
    let position = shard.span().start().to_be_bytes();
    RecordKey::own(OwnRecord::TableMark, &[&position, table.as_str().as_bytes()].concat())
}

/// The table that `key` marks, if it is a mark's.
pub(crate) fn marked_table(key: &RecordKey) -> Option<TableName> {
    let name = key.bytes().get(1 + size_of::<u64>()..).filter(|_| key.is(OwnRecord::TableMark))?;
    std::str::from_utf8(name).ok()?.parse().ok()
}

impl TableMarks {
    /// Marks the tables from which `writes` delete a row. A delete in a misspelt table finds none, and makes no table.
    pub async fn before_deleting(
        &self,
        keeper: &Arc<Keeper>,
        writes: &[Write],
    ) -> Result<(), Failure> {
        let deleted = writes
            .iter()
            .filter(|write| write.content == Content::Tombstone)
            .map(|write| &write.key);
        let unmarked: Vec<_> = deleted.filter(|key| self.is_unmarked(key)).cloned().collect();
        if unmarked.is_empty() {
            return Ok(());
        }
        let latest = keeper.latest(&unmarked)?;
        let find_rows = move || {
            let mut rows = Vec::new();
            for key in unmarked {
                if latest.value(&key)?.is_some() {
                    rows.push(key);
                }
            }
            Ok::<_, Failure>(rows)
        };
        let rows = keeper.term.env.blocking(find_rows).await?;
        Ok(self.mark(keeper, &rows)?)
    }

    /// Marks the tables of these rows. On a full disk it does not, since the deletes would wait behind the marks.
    pub fn mark(&self, keeper: &Arc<Keeper>, rows: &[RecordKey]) -> Result<(), Deposed> {
        for row in rows {
            if self.is_unmarked(row)
                && keeper.check_room(0).is_ok()
                && let Some((table, _)) = row.split()
            {
                self.0.lock().insert(RecordKey::start_of(&table));
                stamp(keeper, &table, Content::Value(Bytes::new()))?;
            }
        }
        Ok(())
    }

    /// Marks a table that may have no rows, and returns once that is chosen.
    pub async fn add(&self, keeper: &Arc<Keeper>, table: &TableName) -> Result<(), Failure> {
        keeper.check_room(0)?;
        stamp(keeper, table, Content::Value(Bytes::new()))?;
        Ok(keeper.until_chosen().await?)
    }

    /// Deletes the table's mark, if the shard has one, and returns once that is chosen.
    pub async fn remove(&self, keeper: &Arc<Keeper>, table: &TableName) -> Result<(), Failure> {
        let key = mark_key(keeper.shard().id.prefix, table);
        let latest = keeper.latest(std::slice::from_ref(&key))?;
        if keeper.term.env.blocking(move || latest.value(&key)).await?.is_some() {
            self.0.lock().remove(&RecordKey::start_of(table));
            stamp(keeper, table, Content::Tombstone)?;
        }
        keeper.until_chosen().await?;
        Ok(keeper.confirm().await?)
    }

    fn is_unmarked(&self, row: &RecordKey) -> bool {
        row.table_start().is_some_and(|start| !self.0.lock().contains(&start))
    }
}

fn stamp(keeper: &Arc<Keeper>, table: &TableName, content: Content) -> Result<(), Deposed> {
    let write = Write::new(mark_key(keeper.shard().id.prefix, table), content);
    keeper.issue(vec![write], &Versions::default()).map(drop)
}

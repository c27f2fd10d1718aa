//! The way in for writes at their keeper. A batch is admitted, gets its index entries, waits for any
//! transaction that has locked one of its keys, and is stamped.
//! Whatever else must happen around the stamping of a client's write belongs here.

use std::{sync::Arc, time::Duration};

use kruh_messages::{
    Refusal, Write,
    replication::{WriteBatch, WriteOutcome},
};
use kruh_proto::{Content, Error, Id, OwnRecord, RecordKey, TableName};

use crate::{
    index::IndexWriter,
    platform::{Env, Failure},
    replication::{Keeper, MAX_LOCK_WAIT, Replicas, Versions},
};

pub(crate) struct WritePath {
    env: Env,
    replicas: Arc<Replicas>,
    indexes: Arc<IndexWriter>,
}

impl WritePath {
    pub fn new(env: Env, replicas: Arc<Replicas>, indexes: Arc<IndexWriter>) -> Self {
        Self { env, replicas, indexes }
    }

    /// The outcome of each write. After an error, none was stamped.
    pub async fn write(
        &self,
        WriteBatch { writes, timeout_ms }: WriteBatch,
    ) -> Result<Vec<WriteOutcome>, Failure> {
        for write in &writes {
            write.content.check_size()?;
            if !is_open_to_all(&write.key) {
                return Err(Error::invalid("only its keeper writes such a record").into());
            }
        }
        let position = writes.first().map_or(Id::ZERO, |write| write.key.position());
        let keeper =
            self.replicas.keeper_at(position).ok_or_else(|| self.replicas.not_keeper(position))?;
        if writes.iter().any(|write| write.key.is_users() && write.content != Content::Tombstone) {
            keeper.check_room(writes.iter().map(|write| write.content.size()).sum())?;
        }
        let deadline = self.env.after(Duration::from_millis(timeout_ms));
        match self.stamp(&keeper, writes, deadline).await {
            Err(Failure::Refused(Refusal::NotKeeper(_))) => Err(self.replicas.not_keeper(position)),
            outcomes => outcomes,
        }
    }

    /// Takes and stamps writes to one table, unless something would have them wait or fail. Their keys must be
    /// free of locks, and they must have no conditions.
    pub fn stamp_at_once(
        &self,
        keeper: &Arc<Keeper>,
        table: &TableName,
        writes: &mut Vec<Write>,
    ) -> Option<impl Future<Output = Vec<WriteOutcome>> + use<>> {
        if writes.iter().any(|write| write.content.check_size().is_err())
            || self.indexes.may_index(keeper, table)
        {
            return None;
        }
        keeper.check_room(writes.iter().map(|write| write.content.size()).sum()).ok()?;
        keeper.issue_from(writes, &Versions::default()).ok()
    }

    async fn stamp(
        &self,
        keeper: &Arc<Keeper>,
        writes: Vec<Write>,
        deadline: Duration,
    ) -> Result<Vec<WriteOutcome>, Failure> {
        keeper.table_marks.before_deleting(keeper, &writes).await?;
        let versions = Versions::read(keeper, &writes).await?;
        let mut guard = None;
        let outcomes = loop {
            let mut entered = self.indexes.enter(keeper, &writes, deadline).await?;
            let keys = writes.iter().map(|write| &write.key);
            if guard.is_none() && !keys.clone().all(|key| keeper.locks.is_free(key)) {
                let deadline = deadline.min(self.env.after(MAX_LOCK_WAIT));
                guard = Some(Box::pin(keeper.lock_keys(keys, deadline)).await?);
            }
            if entered.is_current() {
                entered.note_stamped(&writes);
                break keeper.issue(writes, &versions)?;
            }
        };
        drop((versions, guard));
        Ok(outcomes.await)
    }
}

/// Whether any node may ask for a write to this record.
fn is_open_to_all(key: &RecordKey) -> bool {
    key.is_users() || key.is(OwnRecord::Catalog) || key.is(OwnRecord::Grants)
}

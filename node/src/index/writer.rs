//! A write at its keeper: the new entries first, then the row. The old entries go afterwards.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use kruh_messages::{
    Write,
    index::{Edit, FencingToken},
};
use kruh_proto::{Error, RecordKey, TableName};

use super::{
    collector::Collector,
    entries::{Entries, entries_of, entries_of_new},
    shard::{IndexedShard, IndexedShards, Registration},
    tries::Tries,
};
use crate::{
    platform::Failure,
    replication::{Keeper, KeyPin},
    storage::Snapshot,
};

pub(crate) struct IndexWriter {
    shards: Arc<IndexedShards>,
    tries: Arc<Tries>,
    collector: Arc<Collector>,
}

impl IndexWriter {
    pub fn new(shards: Arc<IndexedShards>, tries: Arc<Tries>, collector: Arc<Collector>) -> Self {
        Self { shards, tries, collector }
    }

    /// Inserts the entries of `writes`. They may then be stamped for as long as the result
    /// [is current](Entered::is_current), which it is until the caller's next await.
    pub async fn enter(
        &self,
        keeper: &Arc<Keeper>,
        writes: &[Write],
        deadline: Duration,
    ) -> Result<Entered, Failure> {
        let shard = self.shards.of(keeper)?;
        loop {
            let rows = Rows::read(&shard, writes).await?;
            let Some((entered, missing)) = Entered::new(&self.collector, &shard, writes, rows)?
            else {
                continue;
            };
            if !missing.is_empty() {
                let inserted =
                    Box::pin(self.tries.edit(Edit::Insert, entered.token, missing, deadline));
                inserted.await.map_err(insertion_failed)?;
            }
            if entered.is_current() {
                return Ok(entered);
            }
        }
    }

    /// Whether a write to `table` must go through [`Self::enter`].
    pub fn may_index(&self, keeper: &Arc<Keeper>, table: &TableName) -> bool {
        let Ok(shard) = self.shards.of(keeper) else { return true };
        shard.registration().indexes.iter().any(|index| index.table == *table)
    }

    /// Fails if the table's indexes would refuse a row.
    pub fn check_row(
        &self,
        keeper: &Arc<Keeper>,
        key: &RecordKey,
        value: Option<&Bytes>,
    ) -> Result<(), Error> {
        let Ok(shard) = self.shards.of(keeper) else { return Ok(()) };
        entries_of_new(&shard.registration().indexes, key, value).map(drop)
    }
}

fn insertion_failed(cause: Error) -> Error {
    Error::new(cause.kind(), format!("an index of the table cannot take the row: {cause}"))
}

/// The entries that the rows of some writes have before them, as of one registration.
struct Rows {
    registration: Arc<Registration>,
    /// `None` if no write is to a table with an index.
    pin: Option<KeyPin>,
    stored: BTreeMap<RecordKey, Entries>,
}

impl Rows {
    async fn read(shard: &IndexedShard, writes: &[Write]) -> Result<Self, Failure> {
        let registration = shard.registration();
        let indexes = &registration.indexes;
        let is_indexed = |key: &&RecordKey| indexes.iter().any(|index| key.is_in(&index.table));
        let keys: Vec<_> =
            writes.iter().map(|write| &write.key).filter(is_indexed).cloned().collect();
        if keys.is_empty() {
            return Ok(Self { registration, pin: None, stored: BTreeMap::new() });
        }
        let pin = shard.keeper.pin(keys)?;
        let own_registration = registration.clone();
        let read = move |snapshot: &Snapshot, key: &RecordKey| {
            let value = snapshot.live(key)?.map(|live| live.value);
            Ok(entries_of(&own_registration.indexes, key, value.as_ref()))
        };
        let stored = Box::pin(pin.read(read)).await?;
        Ok(Self { registration, pin: Some(pin), stored })
    }

    /// The entries of the row as it is now. `None` if its table has no index.
    fn entries(&self, key: &RecordKey) -> Option<Entries> {
        let stored = self.stored.get(key)?;
        Some(match self.pin.as_ref()?.written(key) {
            Some(record) => entries_of(&self.registration.indexes, key, record.content.value()),
            None => stored.clone(),
        })
    }
}

/// Writes whose entries are on their way, or in place. While this exists, the collector removes none
/// of those entries.
pub(crate) struct Entered {
    collector: Arc<Collector>,
    shard: Arc<IndexedShard>,
    rows: Rows,
    token: FencingToken,
    /// The entries of each write, in order.
    entries: Arc<[Entries]>,
    /// The entries that the writes replace, once they are about to be stamped. Dropping this hands
    /// them to the collector, or the writes' own entries if the writes never got that far.
    garbage: Option<Entries>,
}

impl Entered {
    /// Marks the entries of `writes` as intended. Also returns those that the indexes may lack.
    /// `None` means that the indexes have changed since `rows` were read.
    fn new(
        collector: &Arc<Collector>,
        shard: &Arc<IndexedShard>,
        writes: &[Write],
        rows: Rows,
    ) -> Result<Option<(Self, Entries)>, Failure> {
        let mut state = shard.state.lock();
        let registration = state.registration.clone();
        if registration.revision != rows.registration.revision {
            return Ok(None);
        }
        let prefix = shard.keeper.shard().id.prefix;
        let mut entries = Vec::new();
        let mut missing = Vec::new();
        if !registration.indexes.is_empty() {
            for Write { key, content, .. } in writes {
                // A write outside the shard will not be stamped, so it gets no entries.
                let value = content.value().filter(|_| prefix.contains(key.coarse_position()));
                let new = entries_of_new(&registration.indexes, key, value)?;
                if !new.is_empty() {
                    let mut present = rows.entries(key).unwrap_or_default();
                    present.retain(|(index, _)| !registration.unbuilt.contains_key(index));
                    missing.extend(new.difference(&present).cloned());
                }
                entries.push(new);
            }
        }
        let token = shard.token(&mut state);
        let entries = Arc::<[_]>::from(entries);
        if !entries.is_empty() {
            state.intended.insert(token, entries.clone());
        }
        let (collector, shard) = (collector.clone(), shard.clone());
        Ok(Some((
            Self { collector, shard, rows, token, entries, garbage: None },
            Entries::from_iter(missing),
        )))
    }

    /// An index that was registered meanwhile may have taken its snapshot already, so the writes must
    /// then start again, and get their entries in it.
    pub fn is_current(&self) -> bool {
        self.shard.state.lock().registration.revision == self.rows.registration.revision
    }

    /// The writes are about to be stamped.
    pub fn note_stamped(&mut self, writes: &[Write]) {
        self.garbage = Some(self.replaced(writes, |write| write.condition.is_some()));
    }

    /// The writes are about to become a transaction's drafts, which may yet be dropped.
    pub fn note_drafted(&mut self, writes: &[Write]) {
        self.garbage = Some(self.replaced(writes, |_| true));
    }

    /// The entries that stamping `writes` now may leave without a row.
    fn replaced(&self, writes: &[Write], may_fail: impl Fn(&Write) -> bool) -> Entries {
        let mut garbage = Entries::new();
        // A key may be written more than once in a batch.
        let mut earlier = BTreeMap::new();
        for (write, new) in writes.iter().zip(self.entries.iter()) {
            let key = &write.key;
            let Some(before_batch) = self.rows.entries(key) else { continue };
            let old = earlier.insert(key, new).unwrap_or(&before_batch);
            garbage.extend(old.difference(new).cloned());
            // If the write fails, the new entries are the ones without a row.
            if may_fail(write) {
                garbage.extend(new.difference(old).cloned());
            }
        }
        garbage
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.shard.state.lock().intended.remove(&self.token);
        let own_entries = || self.entries.iter().flatten().cloned().collect();
        let garbage = self.garbage.take().unwrap_or_else(own_entries);
        self.collector.nominate(&self.shard, garbage);
    }
}

//! A write at its keeper: the new entries first, then the row. The old entries go afterwards.

use std::{
    collections::{BTreeMap, btree_map},
    sync::Arc,
    time::Duration,
};

use kruh_messages::{
    Write,
    index::{Edit, FencingToken},
    replication::WriteOutcome,
};
use kruh_proto::Error;

use super::{
    collector::Collector,
    entries::{Entries, check_spellings, entries_of},
    shard::{IndexedShard, IndexedShards, Registration},
    tries::Tries,
};
use crate::{platform::Failure, replication::Keeper};

pub(crate) struct IndexWriter {
    shards: Arc<IndexedShards>,
    tries: Arc<Tries>,
    collector: Arc<Collector>,
}

impl IndexWriter {
    pub fn new(shards: Arc<IndexedShards>, tries: Arc<Tries>, collector: Arc<Collector>) -> Self {
        Self { shards, tries, collector }
    }

    /// Inserts the entries of `writes`, and then stamps the writes.
    pub async fn write(
        &self,
        keeper: &Arc<Keeper>,
        writes: Vec<Write>,
        deadline: Duration,
    ) -> Result<Vec<WriteOutcome>, Failure> {
        let shard = self.shards.of(keeper)?;
        let outcomes = loop {
            let (mut intent, missing) = Intent::new(&self.collector, &shard, &writes)?;
            if !missing.is_empty() {
                let inserted =
                    Box::pin(self.tries.edit(Edit::Insert, intent.token, missing, deadline));
                inserted.await.map_err(insertion_failed)?;
            }
            let state = shard.state.lock();
            // An index that was registered meanwhile may have taken its snapshot already, so the
            // writes must start again and get their entries in it.
            if state.registration.revision == intent.registration.revision {
                intent.garbage = Some(intent.replaced(&writes)?);
                break shard.keeper.issue(writes)?;
            }
        };
        Ok(outcomes.await)
    }
}

fn insertion_failed(cause: Error) -> Error {
    Error::new(cause.kind(), format!("an index of the table cannot take the row: {cause}"))
}

/// Writes whose entries are on their way. While the intent exists, the collector removes none of
/// those entries.
struct Intent<'a> {
    collector: &'a Arc<Collector>,
    shard: &'a Arc<IndexedShard>,
    registration: Arc<Registration>,
    token: FencingToken,
    /// The entries of each write, in order.
    entries: Vec<Entries>,
    /// The entries that the writes replace, once they are about to be stamped. Dropping the intent
    /// hands these to the collector, or the writes' own entries if the writes never got that far.
    garbage: Option<Entries>,
}

impl<'a> Intent<'a> {
    /// Marks the entries of `writes` as intended. Also returns those that the indexes may lack.
    fn new(
        collector: &'a Arc<Collector>,
        shard: &'a Arc<IndexedShard>,
        writes: &[Write],
    ) -> Result<(Self, Entries), Failure> {
        let mut state = shard.state.lock();
        let registration = state.registration.clone();
        let prefix = shard.keeper.shard().id.prefix;
        let mut entries = Vec::new();
        let mut missing = Entries::new();
        if !registration.indexes.is_empty() {
            let latest = shard.keeper.latest(writes.iter().map(|write| &write.key))?;

            for Write { key, content, .. } in writes {
                // A write outside the shard will not be stamped, so it gets no entries.
                let value = content.value().filter(|_| prefix.contains(key.position()));
                check_spellings(&registration.indexes, key, value)?;
                let new = entries_of(&registration.indexes, key, value);
                if !new.is_empty() {
                    let present =
                        entries_of(registration.built(), key, latest.value(key)?.as_ref());
                    missing.extend(new.difference(&present).cloned());
                }
                entries.push(new);
            }
        }
        for entry in entries.iter().flatten() {
            *state.intended.entry(entry.clone()).or_default() += 1;
        }
        let token = shard.token(&mut state);
        Ok((Self { collector, shard, registration, token, entries, garbage: None }, missing))
    }

    /// The entries that stamping `writes` now may leave without a row.
    fn replaced(&self, writes: &[Write]) -> Result<Entries, Failure> {
        let mut garbage = Entries::new();
        let indexes = &self.registration.indexes;
        if indexes.is_empty() {
            return Ok(garbage);
        }
        let mut indexed = Vec::new();
        for (write, entries) in writes.iter().zip(&self.entries) {
            if let Some((table, _)) = write.key.split()
                && indexes.iter().any(|index| index.table == table)
            {
                indexed.push((write, entries));
            }
        }
        if indexed.is_empty() {
            return Ok(garbage);
        }
        let latest = self.shard.keeper.latest(indexed.iter().map(|(write, _)| &write.key))?;
        // A key may be written more than once in a batch.
        let mut earlier = BTreeMap::new();
        for (Write { key, condition, .. }, new) in indexed {
            let old = match earlier.insert(key, new) {
                Some(old) => old.clone(),
                None => entries_of(indexes, key, latest.value(key)?.as_ref()),
            };
            garbage.extend(old.difference(new).cloned());
            // If the condition fails, the new entries are the ones without a row.
            if condition.is_some() {
                garbage.extend(new.difference(&old).cloned());
            }
        }
        Ok(garbage)
    }
}

impl Drop for Intent<'_> {
    fn drop(&mut self) {
        let own_entries = || self.entries.iter().flatten().cloned();
        let mut state = self.shard.state.lock();
        for entry in own_entries() {
            if let btree_map::Entry::Occupied(mut count) = state.intended.entry(entry) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
        drop(state);
        let garbage = self.garbage.take().unwrap_or_else(|| own_entries().collect());
        self.collector.nominate(self.shard, garbage);
    }
}

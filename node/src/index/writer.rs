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
                inserted.await.map_err(|error| {
                    Error::new(
                        error.kind(),
                        format!("an index of the table cannot take the row: {error}"),
                    )
                })?;
            }
            let state = shard.state.lock();
            // An index that was registered meanwhile may have taken its snapshot already.
            if state.registration.revision == intent.registration.revision {
                intent.garbage = Some(intent.replaced(&writes)?);
                break shard.keeper.issue(writes)?;
            }
        };
        Ok(outcomes.await)
    }
}

/// Writes whose entries are on their way. While the intent exists, none of those is removed.
struct Intent<'a> {
    collector: &'a Arc<Collector>,
    shard: &'a Arc<IndexedShard>,
    registration: Arc<Registration>,
    token: FencingToken,
    /// The entries of each write, in order.
    entries: Vec<Entries>,
    /// What is handed to the collector in the end.
    garbage: Option<Entries>,
}

impl<'a> Intent<'a> {
    /// Also gives the entries that the indexes may lack.
    fn new(
        collector: &'a Arc<Collector>,
        shard: &'a Arc<IndexedShard>,
        writes: &[Write],
    ) -> Result<(Self, Entries), Failure> {
        let mut state = shard.state.lock();
        let (registration, prefix) = (state.registration.clone(), shard.keeper.shard().id.prefix);
        let (mut entries, mut missing) = (Vec::new(), Entries::new());
        if !registration.indexes.is_empty() {
            let latest = shard.keeper.latest(writes.iter().map(|write| &write.key))?;
            let built = || {
                registration
                    .indexes
                    .iter()
                    .filter(|index| !registration.unbuilt.contains_key(&index.id))
            };
            for Write { key, content, .. } in writes {
                let value = content.value().filter(|_| prefix.contains(key.position()));
                check_spellings(&registration.indexes, key, value)?;
                let new = entries_of(&registration.indexes, key, value);
                if !new.is_empty() {
                    let present = entries_of(built(), key, latest.value(key)?.as_ref());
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
        let (mut garbage, indexes) = (Entries::new(), &self.registration.indexes);
        if indexes.is_empty() {
            return Ok(garbage);
        }
        let is_indexed = |(write, _): &(&Write, _)| {
            write
                .key
                .split()
                .is_some_and(|(table, _)| indexes.iter().any(|index| index.table == table))
        };
        let indexed: Vec<_> = writes.iter().zip(&self.entries).filter(is_indexed).collect();
        if indexed.is_empty() {
            return Ok(garbage);
        }
        let latest = self.shard.keeper.latest(indexed.iter().map(|(write, _)| &write.key))?;
        let mut earlier = BTreeMap::new();
        for (Write { key, condition, .. }, new) in indexed {
            let old = match earlier.insert(key, new) {
                Some(old) => old.clone(),
                None => entries_of(indexes, key, latest.value(key)?.as_ref()),
            };
            garbage.extend(old.difference(new).cloned());
            garbage.extend(new.difference(&old).filter(|_| condition.is_some()).cloned());
        }
        Ok(garbage)
    }
}

impl Drop for Intent<'_> {
    fn drop(&mut self) {
        let own = || self.entries.iter().flatten().cloned();
        let mut state = self.shard.state.lock();
        for entry in own() {
            if let btree_map::Entry::Occupied(mut count) = state.intended.entry(entry) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
        drop(state);
        self.collector.nominate(self.shard, self.garbage.take().unwrap_or_else(|| own().collect()));
    }
}

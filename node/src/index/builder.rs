//! Adds a node's rows to a new index. The shards' registrations say what is left to do, so a
//! shard's next keeper takes the work up.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::join_all;
use kruh_messages::index::{Catalog, Edit, FencingToken, Index, IndexId, Registered};
use kruh_proto::{Key, KeyRange, Prefix};
use kruh_sql::order::Entry;
use parking_lot::Mutex;

use super::{
    carver::carve,
    catalog::check_size,
    entries::{entries_of, push_entries},
    shard::{IndexedShard, IndexedShards},
    trie::{Trie, TrieError},
    tries::Tries,
};
use crate::{
    background::Job,
    platform::{Env, Failure},
    replication::Replicas,
    storage::{Snapshot, damaged},
    sync::Signal,
};

/// The table is read in stretches of about this size, by which progress is told.
const STRETCH_BYTES: u64 = 2 << 20;
/// Stretches are added together until their entries take this much. The more at once, the fewer times
/// each leaf is rewritten.
const CHUNK_BYTES: usize = 24 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 48;
/// A pass reads the whole table for some shards, and starts again if it fails. A table has a pass for so many
/// stretches, so that a failure loses little, up to a limit that keeps the reading cheaper than the adding.
const STRETCHES_A_PASS: usize = 64;
const MAX_PASSES: usize = 16;
/// The share of a shard that has all its rows in the index. No progress within a pass reaches it.
const ALL_ADDED: f64 = 1.0;
const NEARLY_ALL_ADDED: f64 = 0.99;
/// How much of a stretch's progress the reading of its rows counts for.
const READING_SHARE: f64 = 0.2;
const CHUNK_TIMEOUT: Duration = Duration::from_secs(600);
const INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Builder {
    env: Env,
    replicas: Arc<Replicas>,
    shards: Arc<IndexedShards>,
    tries: Arc<Tries>,
    /// The share of each shard's rows that this node has added to an index that is being built.
    added: Mutex<BTreeMap<(IndexId, Prefix), f64>>,
    /// How often a shard of this node has heard that an index was added or dropped.
    registrations: Mutex<u64>,
    registered: Signal,
}

impl Builder {
    pub fn new(
        env: Env,
        replicas: Arc<Replicas>,
        shards: Arc<IndexedShards>,
        tries: Arc<Tries>,
    ) -> Self {
        Self {
            env,
            replicas,
            shards,
            tries,
            added: Mutex::default(),
            registrations: Mutex::default(),
            registered: Signal::default(),
        }
    }

    /// Registers the catalog with the shards that this node keeps.
    pub async fn register(
        &self,
        within: &[Prefix],
        catalog: &Catalog,
    ) -> Result<Registered, Failure> {
        check_size(catalog)?;
        let mut shards = Vec::new();
        for (keeper, part) in self.replicas.keepers_within(within) {
            let Ok(shard) = self.shards.of(&keeper) else { continue };
            let Ok(is_news) = shard.register(catalog) else { continue };
            if is_news {
                *self.registrations.lock() += 1;
            }
            shards.push((shard.registration(), keeper, part));
        }
        self.registered.notify();
        let confirms: Vec<_> = shards.iter().map(|(_, keeper, _)| keeper.confirm()).collect();
        let mut covered = Vec::new();
        let mut unbuilt = BTreeMap::new();
        for ((registration, _, part), confirmed) in shards.iter().zip(join_all(confirms).await) {
            if confirmed.is_ok() {
                covered.push(*part);
                for &index in registration.unbuilt.keys() {
                    *unbuilt.entry(index).or_default() +=
                        part.share() * (1.0 - self.share_added(index, *part));
                }
            }
        }
        Ok(Registered { covered, unbuilt: unbuilt.into_iter().collect() })
    }

    pub async fn run(self: Arc<Self>, job: Job) {
        loop {
            let registrations = *self.registrations.lock();
            job.record(&self.build_all().await);
            tokio::select! {
                biased;
                () = self.registered.until(|| *self.registrations.lock() != registrations) => {}
                () = self.env.tick(INTERVAL) => {}
            }
        }
    }

    async fn build_all(&self) -> Result<(), Failure> {
        let mut unbuilt = BTreeMap::new();
        for registration in self.shards.all().iter().map(|shard| shard.registration()) {
            for &id in registration.unbuilt.keys() {
                if let Some(index) = registration.find(id) {
                    unbuilt.insert(id, index.clone());
                }
            }
        }
        self.added.lock().retain(|(index, _), _| unbuilt.contains_key(index));
        // One index that cannot be built must not hold up the others.
        let mut outcome = Ok(());
        for index in unbuilt.values() {
            if let Err(failure) = self.build(index).await {
                outcome = Err(failure);
            }
        }
        outcome
    }

    async fn build(&self, index: &Index) -> Result<(), Failure> {
        // A shard may have changed its term since its rows were added.
        self.mark_built(index.id);
        let mut due = self.shards.all();
        due.retain(|shard| self.is_due(shard, index.id));
        if !due.is_empty() {
            let stretches = stretches_of(&self.replicas.own_snapshot(), index);
            let passes = stretches.len().div_ceil(STRETCHES_A_PASS).min(MAX_PASSES);
            for shards in due.chunks(due.len().div_ceil(passes)) {
                self.pass(index, shards, &stretches).await?;
                self.mark_built(index.id);
            }
        }
        Ok(())
    }

    /// Adds the rows of some shards. One that this node stops keeping meanwhile is left for another pass.
    async fn pass(
        &self,
        index: &Index,
        shards: &[Arc<IndexedShard>],
        stretches: &[KeyRange],
    ) -> Result<(), Failure> {
        let (mut parts, mut entries) = begin_pass(index, shards).await;
        let mut done = 0;
        while done < stretches.len() && !parts.is_empty() {
            // A row that is not in the snapshot is written later, together with its entries.
            let snapshot;
            (snapshot, parts) =
                self.replicas.current_snapshot(self.replicas.keepers_within(&parts)).await;
            let note = |more_stretches: f64| {
                let share = (done as f64 + more_stretches) / stretches.len() as f64;
                self.note_share(index.id, &parts, NEARLY_ALL_ADDED * share);
            };
            let note_read = |read| note(READING_SHARE * read as f64);
            let read = self
                .read_chunk(snapshot, index, &stretches[done..], &parts, &mut entries, note_read)
                .await?;
            let note_inserted =
                |share| note((READING_SHARE + (1.0 - READING_SHARE) * share) * read as f64);
            self.insert(index.id, std::mem::take(&mut entries), &parts, note_inserted).await?;
            done += read;
        }
        self.note_share(index.id, &parts, ALL_ADDED);
        Ok(())
    }

    /// Adds the entries of the first stretches to `entries`, and tells how many stretches those were.
    async fn read_chunk(
        &self,
        snapshot: Snapshot,
        index: &Index,
        stretches: &[KeyRange],
        parts: &[Prefix],
        entries: &mut Vec<Entry>,
        progress: impl Fn(usize),
    ) -> io::Result<usize> {
        let mut read = 0;
        let mut bytes = 0;
        while bytes < CHUNK_BYTES
            && let Some(keys) = stretches.get(read).cloned()
        {
            let (snapshot, index, parts) = (snapshot.clone(), index.clone(), parts.to_vec());
            let more =
                self.env.blocking(move || read_entries(&snapshot, &index, &keys, &parts)).await?;
            bytes +=
                more.iter().map(|entry| ENTRY_OVERHEAD_BYTES + entry.bytes().len()).sum::<usize>();
            entries.extend(more);
            read += 1;
            progress(read);
        }
        Ok(read)
    }

    fn mark_built(&self, index: IndexId) {
        // The shards may have split meanwhile, or be in another term.
        for shard in self.shards.all() {
            if self.share_added(index, shard.keeper.shard().id.prefix) == ALL_ADDED {
                let _ = shard.mark_built(index);
            }
        }
    }

    fn is_due(&self, shard: &IndexedShard, index: IndexId) -> bool {
        let keeper = &shard.keeper;
        let Some(&registered_in) = shard.registration().unbuilt.get(&index) else { return false };
        if self.share_added(index, keeper.shard().id.prefix) == ALL_ADDED {
            return false;
        }
        // A write in doubt from before the index has no entry, so it must never be chosen.
        if registered_in == keeper.shard().id.generation && !keeper.has_settled_doubts() {
            keeper.settle_doubts();
            return false;
        }
        true
    }

    /// Tells `progress` the share of the entries, which come from `parts`, that are in the index.
    async fn insert(
        &self,
        index: IndexId,
        mut entries: Vec<Entry>,
        parts: &[Prefix],
        progress: impl Fn(f64),
    ) -> Result<(), Failure> {
        let sort = move || {
            entries.sort_unstable();
            entries.dedup();
            // A write that brings one of these entries back has a token of its own.
            entries.into_iter().map(|entry| (entry, FencingToken::ZERO)).collect::<Vec<_>>()
        };
        let entries = self.env.blocking(sort).await;
        let trie = || Trie::new(&*self.tries, index, self.env.after(CHUNK_TIMEOUT));
        match carve(trie(), &entries, parts.iter().map(|part| part.share()).sum()).await {
            Ok(()) | Err(TrieError::Dropped) => {}
            Err(TrieError::Failed(error)) => return Err(error.into()),
        }
        let total = entries.len() as f64;
        Ok(trie().edit(Edit::Insert, entries, |done| progress(done as f64 / total)).await?)
    }

    fn note_share(&self, index: IndexId, parts: &[Prefix], share: f64) {
        self.added.lock().extend(parts.iter().map(|&part| ((index, part), share)));
    }

    fn share_added(&self, index: IndexId, part: Prefix) -> f64 {
        let added = self.added.lock();
        let shares = part.ancestors().chain([part]).filter_map(|shard| added.get(&(index, shard)));
        shares.copied().fold(0.0, f64::max)
    }
}

/// Those of the shards that this node still keeps, and the entries of their drafts. A draft that becomes a
/// row after a snapshot may be from before the index.
async fn begin_pass(index: &Index, shards: &[Arc<IndexedShard>]) -> (Vec<Prefix>, Vec<Entry>) {
    let mut entries = Vec::new();
    for (key, draft) in shards.iter().flat_map(|shard| shard.keeper.drafts.all()) {
        let of_draft = entries_of([index], &key, draft.record.content.value());
        entries.extend(of_draft.into_iter().map(|(_, entry)| entry));
    }
    // The writes that were stamped before the registration must be in the snapshots.
    let confirms: Vec<_> = shards.iter().map(|shard| shard.keeper.confirm()).collect();
    let mut parts = Vec::new();
    for (shard, confirmed) in shards.iter().zip(join_all(confirms).await) {
        if confirmed.is_ok() {
            parts.push(shard.keeper.shard().id.prefix);
        }
    }
    (parts, entries)
}

/// Ranges that together have every key of the index's table.
fn stretches_of(snapshot: &Snapshot, index: &Index) -> Vec<KeyRange> {
    let mut stretches = Vec::new();
    let mut start = Bytes::new();
    for cut in snapshot.cuts(&index.table, &KeyRange::default(), STRETCH_BYTES) {
        stretches.push(KeyRange { start, end: Some(cut.clone()) });
        start = cut;
    }
    stretches.push(KeyRange { start, end: None });
    stretches
}

fn read_entries(
    snapshot: &Snapshot,
    index: &Index,
    keys: &KeyRange,
    covered: &[Prefix],
) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let mut scan = snapshot.scan(&index.table, keys, false, covered);
    while let Some((key, row)) = scan.step()? {
        let Some(row) = row else { continue };
        let key = Key::new(key).map_err(damaged)?;
        push_entries(index, &key, &Bytes::copy_from_slice(row.value), &mut entries);
    }
    Ok(entries)
}

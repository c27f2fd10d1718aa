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
    catalog::check_size,
    entries::{entries_of, push_entries},
    shard::{IndexedShard, IndexedShards},
    trie::Trie,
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

    /// Adds the rows of all the shards that are due, in one pass over the table. A shard that loses its keeper
    /// meanwhile is left for the next pass.
    async fn build(&self, index: &Index) -> Result<(), Failure> {
        let (mut parts, mut entries) = self.begin(index).await;
        let stretches = stretches_of(&self.replicas.own_snapshot(), index);
        let share_of = |count: f64| count / (stretches.len() + 1) as f64;
        let mut done = 0;
        while done < stretches.len() && !parts.is_empty() {
            // A row that is not in the snapshot is written later, together with its entries.
            let snapshot;
            (snapshot, parts) =
                self.replicas.current_snapshot(self.replicas.keepers_within(&parts)).await;
            let mut read = 0;
            let mut bytes = 0;
            while bytes < CHUNK_BYTES
                && let Some(keys) = stretches.get(done + read).cloned()
            {
                let (snapshot, covered, own_index) =
                    (snapshot.clone(), parts.clone(), index.clone());
                let more = self
                    .env
                    .blocking(move || read_entries(&snapshot, &own_index, &keys, &covered))
                    .await?;
                bytes += more
                    .iter()
                    .map(|entry| ENTRY_OVERHEAD_BYTES + entry.bytes().len())
                    .sum::<usize>();
                entries.extend(more);
                read += 1;
                self.note_share(
                    index.id,
                    &parts,
                    share_of(done as f64 + READING_SHARE * read as f64),
                );
            }
            drop(snapshot);
            let progress = |inserted: f64| {
                let of_chunk = READING_SHARE + (1.0 - READING_SHARE) * inserted;
                self.note_share(index.id, &parts, share_of(done as f64 + of_chunk * read as f64));
            };
            self.insert(index.id, std::mem::take(&mut entries), progress).await?;
            done += read;
        }
        self.note_share(index.id, &parts, 1.0);
        // The shards may have split meanwhile, or be in another term.
        for shard in self.shards.all() {
            if self.share_added(index.id, shard.keeper.shard().id.prefix) == 1.0 {
                let _ = shard.mark_built(index.id);
            }
        }
        Ok(())
    }

    /// The shards whose rows are to be added now, and the entries of their drafts. A draft that becomes a
    /// row after a snapshot may be from before the index.
    async fn begin(&self, index: &Index) -> (Vec<Prefix>, Vec<Entry>) {
        let mut due = self.shards.all();
        due.retain(|shard| self.is_due(shard, index.id));
        let mut entries = Vec::new();
        for (key, draft) in due.iter().flat_map(|shard| shard.keeper.drafts.all()) {
            let of_draft = entries_of([index], &key, draft.record.content.value());
            entries.extend(of_draft.into_iter().map(|(_, entry)| entry));
        }
        // The writes that were stamped before the registration must be in the snapshots.
        let confirms: Vec<_> = due.iter().map(|shard| shard.keeper.confirm()).collect();
        let mut parts = Vec::new();
        for (shard, confirmed) in due.iter().zip(join_all(confirms).await) {
            if confirmed.is_ok() {
                parts.push(shard.keeper.shard().id.prefix);
            }
        }
        (parts, entries)
    }

    fn is_due(&self, shard: &IndexedShard, index: IndexId) -> bool {
        let keeper = &shard.keeper;
        let Some(&registered_in) = shard.registration().unbuilt.get(&index) else { return false };
        if self.share_added(index, keeper.shard().id.prefix) == 1.0 {
            return false;
        }
        // A write in doubt from before the index has no entry, so it must never be chosen.
        if registered_in == keeper.shard().id.generation && !keeper.has_settled_doubts() {
            keeper.settle_doubts();
            return false;
        }
        true
    }

    /// Tells `progress` the share of the entries that are in the index.
    async fn insert(
        &self,
        index: IndexId,
        mut entries: Vec<Entry>,
        progress: impl Fn(f64),
    ) -> Result<(), Failure> {
        let sort = move || {
            entries.sort_unstable();
            // A write that brings one of these entries back has a token of its own.
            entries.into_iter().map(|entry| (entry, FencingToken::ZERO)).collect::<Vec<_>>()
        };
        let entries = self.env.blocking(sort).await;
        let trie = Trie::new(&*self.tries, index, self.env.after(CHUNK_TIMEOUT));
        let total = entries.len() as f64;
        Ok(trie.edit(Edit::Insert, entries, |done| progress(done as f64 / total)).await?)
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

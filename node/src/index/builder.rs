//! Adds a node's rows to a new index. The shards' registrations say what is left to do, so a
//! shard's next keeper resumes the work.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_messages::index::{Catalog, Edit, FencingToken, Index, IndexId, Registered};
use kruh_proto::{Prefix, RecordKey};
use kruh_sql::order::Entry;
use parking_lot::Mutex;

use super::{
    catalog::check_size,
    entries::entries_of,
    shard::{IndexedShard, IndexedShards},
    trie::Trie,
    tries::Tries,
};
use crate::{
    background::Job,
    platform::{Env, Failure},
    replication::{Draft, Replicas},
    storage::Snapshot,
    sync::Signal,
};

/// Shards are added together until their entries take this much. The more at once, the fewer times
/// each leaf is rewritten.
const CHUNK_BYTES: usize = 24 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 48;
/// How much of a shard's progress the reading of its rows counts for.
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
        let mut shards = Vec::new();
        let mut entries = Vec::new();
        let mut bytes = 0;
        for shard in self.shards.all() {
            let prefix = shard.keeper.shard().id.prefix;
            // A draft that becomes a row after the snapshot may be from before the index.
            let drafts = shard.keeper.drafts.all();
            let Some(snapshot) = self.rows_to_add(&shard, index.id).await else { continue };
            let own_index = index.clone();
            let shard_entries = self
                .env
                .blocking(move || read_entries(&snapshot, &drafts, prefix, &own_index))
                .await?;
            bytes += shard_entries
                .iter()
                .map(|entry| ENTRY_OVERHEAD_BYTES + entry.bytes().len())
                .sum::<usize>();
            self.added.lock().insert((index.id, prefix), READING_SHARE);
            shards.push(prefix);
            entries.extend(shard_entries);
            if bytes >= CHUNK_BYTES {
                self.add(index.id, &shards, std::mem::take(&mut entries)).await?;
                shards.clear();
                bytes = 0;
            }
        }
        self.add(index.id, &shards, entries).await
    }

    /// A snapshot with the shard's rows, if they are due to be added now. A row that is not in the
    /// snapshot is written later, together with its entries.
    async fn rows_to_add(&self, shard: &IndexedShard, index: IndexId) -> Option<Snapshot> {
        let keeper = &shard.keeper;
        let registered_in = *shard.registration().unbuilt.get(&index)?;
        if self.share_added(index, keeper.shard().id.prefix) == 1.0 {
            return None;
        }
        // A write in doubt from before the index has no entry, so it must never be chosen.
        if registered_in == keeper.shard().id.generation && !keeper.has_settled_doubts() {
            keeper.settle_doubts();
            return None;
        }
        // The writes that were stamped before the registration must be in the snapshot.
        keeper.confirm().await.ok()?;
        keeper.chosen_snapshot().await.ok()
    }

    async fn add(
        &self,
        index: IndexId,
        shards: &[Prefix],
        mut entries: Vec<Entry>,
    ) -> Result<(), Failure> {
        let sort = move || {
            entries.sort_unstable();
            // A write that brings one of these entries back has a token of its own.
            entries.into_iter().map(|entry| (entry, FencingToken::ZERO)).collect::<Vec<_>>()
        };
        let entries = self.env.blocking(sort).await;
        let note_share = |share| {
            let mut added = self.added.lock();
            for &shard in shards {
                added.insert((index, shard), share);
            }
        };
        let trie = Trie::new(&*self.tries, index, self.env.after(CHUNK_TIMEOUT));
        let total = entries.len() + 1;
        let progress =
            |done| note_share(READING_SHARE + (1.0 - READING_SHARE) * done as f64 / total as f64);
        trie.edit(Edit::Insert, entries, progress).await?;
        note_share(1.0);
        // The shards may have split meanwhile, or be in another term.
        for shard in self.shards.all() {
            if self.share_added(index, shard.keeper.shard().id.prefix) == 1.0 {
                let _ = shard.mark_built(index);
            }
        }
        Ok(())
    }

    fn share_added(&self, index: IndexId, part: Prefix) -> f64 {
        let added = self.added.lock();
        let shares = part.ancestors().chain([part]).filter_map(|shard| added.get(&(index, shard)));
        shares.copied().fold(0.0, f64::max)
    }
}

fn read_entries(
    snapshot: &Snapshot,
    drafts: &[(RecordKey, Draft)],
    shard: Prefix,
    index: &Index,
) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for (key, draft) in drafts {
        let of_draft = entries_of([index], key, draft.record.content.value());
        entries.extend(of_draft.into_iter().map(|(_, entry)| entry));
    }
    let table = index.table.qualify(b"");
    for stamped in snapshot.stamps(shard.span(), None) {
        let (_, key, stamp) = stamped?;
        if stamp.value_bytes.is_none() || !key.bytes().starts_with(&table) {
            continue;
        }
        let Some(record) = snapshot.record(&key)? else { continue };
        for (_, entry) in entries_of([index], &key, record.content.value()) {
            entries.push(entry);
        }
    }
    Ok(entries)
}

//! What keepers do when the catalog changes: add their rows to a new index, and delete the nodes of
//! a dropped one. Both go by the shards' registrations, so whoever keeps a shard next goes on.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_proto::{
    Content, Prefix, RecordKey, Write,
    index::{Catalog, Edit, Entry, Index, IndexId, Ticket},
    limits,
    peer::Response,
};

use super::{
    Indexes,
    catalog::check_size,
    entries::entries_of,
    trie::Trie,
    ward::{Registration, Ward},
};
use crate::{seam::Failure, storage::Snapshot};

const CHORE_INTERVAL: Duration = Duration::from_secs(1);
/// Shards are added together until their entries take this much. The more at once, the fewer times
/// each leaf is rewritten.
const CHUNK_BYTES: usize = 24 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 48;
/// How much of a shard's progress the reading of its rows counts for.
const GATHERED_SHARE: f64 = 0.2;
const CHUNK_PATIENCE: Duration = Duration::from_secs(600);

impl Indexes {
    pub(super) async fn register(
        &self,
        within: &[Prefix],
        catalog: &Catalog,
    ) -> Result<Response, Failure> {
        check_size(catalog)?;
        let mut wards = Vec::new();
        for (keeper, part) in within.iter().flat_map(|&part| self.replication.keepers_within(part))
        {
            let Ok(ward) = self.ward(&keeper) else { continue };
            let Ok(is_news) = ward.register(catalog) else { continue };
            *self.registrations.lock() += u64::from(is_news);
            wards.push((ward.registration(), keeper, part));
        }
        self.registered.notify();
        let confirms: Vec<_> = wards.iter().map(|(_, keeper, _)| keeper.confirm()).collect();
        let (mut covered, mut unbuilt) = (Vec::new(), BTreeMap::new());
        for ((registration, _, part), confirmed) in wards.iter().zip(join_all(confirms).await) {
            if confirmed.is_ok() {
                covered.push(*part);
                for &index in registration.unbuilt.keys() {
                    *unbuilt.entry(index).or_default() +=
                        part.share() * (1.0 - self.share_added(index, *part));
                }
            }
        }
        Ok(Response::Registered { covered, unbuilt: unbuilt.into_iter().collect() })
    }

    pub(super) async fn follow_registrations(self: Arc<Self>) {
        loop {
            let registrations = *self.registrations.lock();
            self.wards.lock().retain(|_, ward| !ward.keeper.is_over());
            let wards = self.all_wards();
            let mut unbuilt = BTreeMap::new();
            for registration in wards.iter().map(|ward| ward.registration()) {
                let indexes = registration.unbuilt.keys().filter_map(|&id| registration.find(id));
                unbuilt.extend(indexes.map(|index| (index.id, index.clone())));
            }
            self.added.lock().retain(|(index, _), _| unbuilt.contains_key(index));
            for index in unbuilt.values() {
                if let Err(failure) = self.build(index).await {
                    tracing::debug!("building the index on {:?} pauses: {failure}", index.column);
                }
            }
            for ward in wards {
                if let Err(failure) = self.clear(&ward).await {
                    tracing::debug!("nodes of a dropped index stay for now: {failure}");
                }
            }
            tokio::select! {
                biased;
                () = self.registered.until(|| *self.registrations.lock() != registrations) => {}
                () = self.env.tick(CHORE_INTERVAL) => {}
            }
        }
    }

    fn all_wards(&self) -> Vec<Arc<Ward>> {
        let keepers = self.replication.keepers_within(Prefix::RING);
        keepers.iter().filter_map(|(keeper, _)| self.ward(keeper).ok()).collect()
    }

    async fn build(&self, index: &Index) -> Result<(), Failure> {
        let (mut shards, mut entries, mut bytes) = (Vec::new(), Vec::new(), 0);
        for ward in self.all_wards() {
            let prefix = ward.keeper.shard().id.prefix;
            let Some(snapshot) = self.rows_to_add(&ward, index.id).await else { continue };
            let own = index.clone();
            let more = self.env.blocking(move || gather(&snapshot, prefix, &own)).await?;
            bytes +=
                more.iter().map(|entry| ENTRY_OVERHEAD_BYTES + entry.bytes().len()).sum::<usize>();
            self.added.lock().insert((index.id, prefix), GATHERED_SHARE);
            shards.push(prefix);
            entries.extend(more);
            if bytes >= CHUNK_BYTES {
                self.add(index.id, &std::mem::take(&mut shards), std::mem::take(&mut entries))
                    .await?;
                bytes = 0;
            }
        }
        self.add(index.id, &shards, entries).await
    }

    /// Once this has returned a snapshot, any row that is not in it comes with its own entries.
    async fn rows_to_add(&self, ward: &Ward, index: IndexId) -> Option<Snapshot> {
        let (keeper, since) = (&ward.keeper, *ward.registration().unbuilt.get(&index)?);
        if self.share_added(index, keeper.shard().id.prefix) == 1.0 {
            return None;
        }
        // A write in doubt from before the index has no entry, so it must never be chosen.
        if since == keeper.shard().id.generation && !keeper.has_settled_doubts() {
            keeper.settle_doubts();
            return None;
        }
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
            entries
        };
        let entries = self.env.blocking(sort).await;
        let note =
            |share| self.added.lock().extend(shards.iter().map(|&shard| ((index, shard), share)));
        let (trie, total) =
            (Trie::new(self, index, self.env.after(CHUNK_PATIENCE)), entries.len() + 1);
        let progress =
            |done| note(GATHERED_SHARE + (1.0 - GATHERED_SHARE) * done as f64 / total as f64);
        // A write that brings one of these entries back has a ticket of its own.
        trie.edit(Edit::Insert(Ticket::ZERO), entries, progress).await?;
        note(1.0);
        // The shards may have split meanwhile, or be in another term.
        for ward in self.all_wards() {
            if self.share_added(index, ward.keeper.shard().id.prefix) == 1.0 {
                let _ = ward.mark_built(index);
            }
        }
        Ok(())
    }

    fn share_added(&self, index: IndexId, part: Prefix) -> f64 {
        let added = self.added.lock();
        let shares = part.ancestors().chain([part]).filter_map(|shard| added.get(&(index, shard)));
        shares.copied().fold(0.0, f64::max)
    }

    async fn clear(&self, ward: &Ward) -> Result<(), Failure> {
        let (keeper, registration) = (&ward.keeper, ward.registration());
        if ward.state.lock().cleared == registration.revision || !keeper.has_settled_doubts() {
            return Ok(());
        }
        keeper.confirm().await?;
        let (snapshot, prefix) = (keeper.chosen_snapshot().await?, keeper.shard().id.prefix);
        let revision = registration.revision;
        let keys =
            self.env.blocking(move || dropped_nodes(&snapshot, prefix, &registration)).await?;
        for keys in keys.chunks(limits::KEYS_IN_REQUEST) {
            let delete = |key: &RecordKey| Write {
                key: key.clone(),
                content: Content::Tombstone,
                condition: None,
            };
            keeper.issue(keys.iter().map(delete).collect())?.await;
        }
        ward.state.lock().cleared = revision;
        Ok(())
    }
}

fn gather(snapshot: &Snapshot, shard: Prefix, index: &Index) -> io::Result<Vec<Entry>> {
    let (mut entries, table) = (Vec::new(), index.table.qualify(b""));
    for stamped in snapshot.stamps(shard.span(), None) {
        let (_, key, _) = stamped?;
        let Some(record) =
            key.bytes().starts_with(&table).then(|| snapshot.record(&key)).transpose()?.flatten()
        else {
            continue;
        };
        match entries_of([index], &key, record.content.value()) {
            Ok(own) => entries.extend(own.into_iter().map(|(_, entry)| entry)),
            Err(error) => tracing::warn!("{key:?} is left out of an index: {error}"),
        }
    }
    Ok(entries)
}

fn dropped_nodes(
    snapshot: &Snapshot,
    shard: Prefix,
    registration: &Registration,
) -> io::Result<Vec<RecordKey>> {
    let mut live: Vec<_> = registration.indexes.iter().map(|index| index.id).collect();
    live.sort();
    let (mut keys, mut first) = (Vec::new(), 0);
    for end in live.into_iter().chain([registration.revision.saturating_add(1)]) {
        for node in snapshot.live_keys(&RecordKey::trie(first), &RecordKey::trie(end)) {
            let (position, key) = node?;
            keys.extend(shard.contains(position).then_some(key));
        }
        first = end.saturating_add(1);
    }
    Ok(keys)
}

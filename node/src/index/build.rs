//! Adds a node's rows to a new index. It goes by the shards' registrations, so whoever keeps a shard
//! next goes on.

use std::{collections::BTreeMap, io, time::Duration};

use kruh_proto::{
    Prefix,
    index::{Edit, Entry, Index, IndexId, Ticket},
};

use super::{Indexes, entries::entries_of, trie::Trie, ward::Ward};
use crate::{seam::Failure, storage::Snapshot};

/// Shards are added together until their entries take this much. The more at once, the fewer times
/// each leaf is rewritten.
const CHUNK_BYTES: usize = 24 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 48;
/// How much of a shard's progress the reading of its rows counts for.
const GATHERED_SHARE: f64 = 0.2;
const CHUNK_PATIENCE: Duration = Duration::from_secs(600);

impl Indexes {
    pub(super) async fn build_all(&self) {
        let mut unbuilt = BTreeMap::new();
        for registration in self.all_wards().iter().map(|ward| ward.registration()) {
            let indexes = registration.unbuilt.keys().filter_map(|&id| registration.find(id));
            unbuilt.extend(indexes.map(|index| (index.id, index.clone())));
        }
        self.added.lock().retain(|(index, _), _| unbuilt.contains_key(index));
        for index in unbuilt.values() {
            if let Err(failure) = self.build(index).await {
                tracing::debug!("building the index on {:?} pauses: {failure}", index.column);
            }
        }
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
            // A write that brings one of these entries back has a ticket of its own.
            entries.into_iter().map(|entry| (entry, Ticket::ZERO)).collect::<Vec<_>>()
        };
        let entries = self.env.blocking(sort).await;
        let note =
            |share| self.added.lock().extend(shards.iter().map(|&shard| ((index, shard), share)));
        let (trie, total) =
            (Trie::new(self, index, self.env.after(CHUNK_PATIENCE)), entries.len() + 1);
        let progress =
            |done| note(GATHERED_SHARE + (1.0 - GATHERED_SHARE) * done as f64 / total as f64);
        trie.edit(Edit::Insert, entries, progress).await?;
        note(1.0);
        // The shards may have split meanwhile, or be in another term.
        for ward in self.all_wards() {
            if self.share_added(index, ward.keeper.shard().id.prefix) == 1.0 {
                let _ = ward.mark_built(index);
            }
        }
        Ok(())
    }

    pub(super) fn share_added(&self, index: IndexId, part: Prefix) -> f64 {
        let added = self.added.lock();
        let shares = part.ancestors().chain([part]).filter_map(|shard| added.get(&(index, shard)));
        shares.copied().fold(0.0, f64::max)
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
        entries.extend(
            entries_of([index], &key, record.content.value()).into_iter().map(|(_, entry)| entry),
        );
    }
    Ok(entries)
}

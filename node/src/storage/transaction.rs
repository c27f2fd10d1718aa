//! Changes to a snapshot that reach the disk together or not at all.

use std::io;

use kruh_messages::{Record, Shard, ShardId, Stamp};
use kruh_proto::{Id, Prefix, RecordKey, codec};
use kruh_store::Staged;
use smallvec::SmallVec;

use super::{
    Changes, Digests, RecordWriter, Replica, Snapshot, StampCache, Stored, Sums, layout,
    trail::{TrailEntry, Unwritten},
};
use crate::platform::Disk;

/// A record that may replace the one that its key has.
#[derive(Clone, Copy)]
pub(crate) struct Offered<'a> {
    pub position: Id,
    pub key: &'a RecordKey,
    pub record: &'a Record,
    /// What [`Transaction::may_be_stored`] has told of the key, or `true`.
    pub may_be_stored: bool,
}

/// A transaction reads its own changes.
pub(crate) struct Transaction {
    /// The replicas and marks of its base are up to date, but the view lacks the changes.
    records: RecordWriter,
    state: Changes,
    trail_entry: TrailEntry,
    /// The trail must not outlast a replica that it has changes for.
    has_removed_replica: bool,
    is_reshaped: bool,
    value_bytes: usize,
    stamps: Option<StampCache>,
}

impl Transaction {
    pub fn new(base: Snapshot) -> Self {
        Self {
            records: RecordWriter::new(base),
            state: Changes::default(),
            trail_entry: TrailEntry::default(),
            has_removed_replica: false,
            is_reshaped: false,
            value_bytes: 0,
            stamps: None,
        }
    }

    /// Has `change` make its changes through `cache`, which must have seen all those of the base.
    pub fn through<T>(&mut self, cache: &mut StampCache, change: impl FnOnce(&mut Self) -> T) -> T {
        self.stamps = Some(std::mem::take(cache));
        let result = change(self);
        // After staged changes there is no cache, and an empty one takes its place.
        *cache = self.stamps.take().unwrap_or_default();
        result
    }

    /// Returns once the changes, and `more` beside them, are durable.
    pub fn commit(mut self, disk: &dyn Disk, more: Changes) -> io::Result<Snapshot> {
        let RecordWriter { base, batch, .. } = &mut self.records;
        if !self.has_removed_replica && base.trail.has_room_for(&self.trail_entry) {
            base.trail.append(&self.trail_entry, batch);
        } else {
            self.write_checkpoint();
        }
        self.state.extend(more);
        let RecordWriter { base: mut snapshot, mut batch, .. } = self.records;
        self.state.add_to(&mut batch);
        if !batch.is_empty() {
            disk.commit(batch)?;
        }
        snapshot.refresh(disk);
        Ok(snapshot)
    }

    /// What the snapshot would be after a commit. It is for reading only.
    pub(super) fn preview(self, disk: &dyn Disk) -> io::Result<Snapshot> {
        let RecordWriter { base: mut snapshot, batch, .. } = self.records;
        snapshot.view = disk.store().overlay(&snapshot.view, &batch)?;
        Ok(snapshot)
    }

    /// Makes room for so many more records, whose keys and values have so many bytes.
    pub fn reserve(&mut self, records: usize, bytes: usize) {
        self.records.reserve(records, bytes);
    }

    pub fn is_empty(&self) -> bool {
        self.records.batch.is_empty() && self.state.is_empty()
    }

    /// The size of the values that it has been given.
    pub fn value_bytes(&self) -> usize {
        self.value_bytes
    }

    /// Whether a promise has risen, or a replica has come or gone.
    pub fn is_reshaped(&self) -> bool {
        self.is_reshaped
    }

    pub fn replica(&self, shard: ShardId) -> Option<&Replica> {
        self.records.base.replica(shard)
    }

    pub fn replica_at(&self, position: Id) -> Option<&Replica> {
        self.records.base.replica_at(position)
    }

    pub fn overlapping(&self, prefix: Prefix) -> impl Iterator<Item = &Replica> {
        self.records.base.overlapping(prefix)
    }

    pub fn mark(&self, prefix: Prefix) -> u64 {
        self.records.base.mark(prefix)
    }

    /// For each key, `false` if the base certainly has no record of it. This also makes the coming lookups quicker.
    pub fn may_be_stored<'a>(
        &self,
        keys: impl Iterator<Item = (Id, &'a RecordKey)> + Clone,
    ) -> Vec<bool> {
        if let Some(cache) = &self.stamps {
            cache.warm(keys.clone());
        }
        // A key that is overwritten again and again is quicker to find in the cache than in the filters.
        let mut found = Vec::new();
        let mut uncached = Vec::new();
        for (position, key) in keys {
            let is_cached = self.stamps.as_ref().is_some_and(|cache| cache.has(position, key));
            found.push(is_cached);
            if !is_cached {
                uncached.push(layout::stamp(position, key));
            }
        }
        let passes = self.records.base.view.may_have_all(layout::STAMPS, &uncached);
        for (found, passes) in found.iter_mut().filter(|is_cached| !**is_cached).zip(passes) {
            *found = passes;
        }
        found
    }

    pub fn stamp(&self, position: Id, key: &RecordKey) -> io::Result<Option<Stamp>> {
        match self.stamps.as_ref().and_then(|cache| cache.get(position, key)) {
            Some(cached) => Ok(Some(cached)),
            None => self.records.stamp(position, key),
        }
    }

    /// Purges are counted within a round, so this also resets the floor.
    pub fn set_promised_round(&mut self, prefix: Prefix, round: u64) {
        self.replica_mut(prefix).promised_round = round;
        self.set_purge_floor(prefix, 0);
        self.is_reshaped = true;
    }

    pub fn set_purge_floor(&mut self, prefix: Prefix, floor: u64) {
        let replica = self.replica_mut(prefix);
        replica.purge_floor = floor;
        let header = codec::encode(&(replica.shard.to_form(), replica.promised_round, floor));
        self.state.set(layout::replica(prefix), Some(header));
    }

    /// Replaces a key's record in the replica of `prefix`. `old` is what [`Self::stamp`] gave. After an
    /// error nothing has changed.
    pub fn replace(
        &mut self,
        prefix: Prefix,
        position: Id,
        key: &RecordKey,
        old: Option<Stamp>,
        new: Option<&Record>,
    ) -> io::Result<()> {
        let change = self.write(position, key, old, new)?;
        self.replica_mut(prefix).add_to_digests(&[(position, change)]);
        Ok(())
    }

    /// Writes each of some records to the replica of `prefix`, if it `replaces` its key's current stamp. After an error
    /// the earlier ones stay.
    pub fn replace_where<'a>(
        &mut self,
        prefix: Prefix,
        mut records: impl Iterator<Item = Offered<'a>>,
        replaces: impl Fn(&Record, Option<Stamp>) -> bool,
    ) -> io::Result<()> {
        let mut changes = SmallVec::<[_; 4]>::with_capacity(records.size_hint().0);
        let outcome = records.try_for_each(|Offered { position, key, record, may_be_stored }| {
            let old = if may_be_stored {
                self.stamp(position, key)?
            } else {
                self.records.written_stamp(position, key)?
            };
            if replaces(record, old) {
                changes.push((position, self.write(position, key, old, Some(record))?));
            }
            Ok(())
        });
        if !changes.is_empty() {
            self.replica_mut(prefix).add_to_digests(&changes);
        }
        outcome
    }

    /// Returns what the caller must add to the digests.
    fn write(
        &mut self,
        position: Id,
        key: &RecordKey,
        old: Option<Stamp>,
        new: Option<&Record>,
    ) -> io::Result<Sums> {
        self.records.write(position, key, old, new)?;
        self.value_bytes += new.map_or(0, |record| record.content.size());
        let new = new.map(Record::stamp);
        if let Some(cache) = &mut self.stamps {
            cache.replace(position, key, old, new);
        }
        let change = Sums::of_change(key, old, new);
        self.trail_entry.push(position, change);
        Ok(change)
    }

    /// Adds records that were staged ahead, but not their digests, which [`Self::create_replica`] must
    /// supply. The transaction cannot read them, so it must hold no other change of records.
    pub fn include(&mut self, records: Staged) {
        self.records.batch.include(records);
        // The cache has not seen these changes.
        self.stamps = None;
    }

    /// Makes the records in the shard's prefix a replica with no promise, and sets its mark.
    pub fn create_replica(&mut self, shard: Shard, digests: Digests) {
        let ShardId { prefix, generation } = shard.id;
        for (bucket, sums) in digests.buckets().filter(|(_, sums)| *sums != Sums::default()) {
            self.write_bucket(prefix, bucket, sums);
        }
        let replica = Replica {
            shard,
            promised_round: 0,
            purge_floor: 0,
            digests,
            unwritten: Unwritten::default(),
        };
        self.records.base.replicas.insert_mut(prefix, replica);
        self.set_promised_round(prefix, 0);
        self.set_mark(prefix, generation);
    }

    /// Removes the replica of `prefix`, but not its records. The mark stays.
    pub fn remove_replica(&mut self, prefix: Prefix) {
        let Replica { digests, unwritten, .. } = self.replica_mut(prefix).clone();
        for (bucket, sums) in digests.buckets() {
            if sums != Sums::default() || unwritten.contains(bucket) {
                self.write_bucket(prefix, bucket, Sums::default());
            }
        }
        self.has_removed_replica = true;
        self.records.base.replicas.remove_mut(&prefix);
        self.state.set(layout::replica(prefix), None);
        self.is_reshaped = true;
    }

    pub(super) fn set_mark(&mut self, prefix: Prefix, generation: u64) {
        self.records.base.marks.insert_mut(prefix, generation);
        self.state.set(layout::mark(prefix), Some(codec::encode(&generation)));
    }

    fn write_checkpoint(&mut self) {
        let replicas = self.records.base.replicas.clone();
        for (&prefix, Replica { digests, unwritten, .. }) in &replicas {
            if *unwritten == Unwritten::default() {
                continue;
            }
            for (bucket, sums) in
                digests.buckets().filter(|(bucket, _)| unwritten.contains(*bucket))
            {
                self.write_bucket(prefix, bucket, sums);
            }
            self.replica_mut(prefix).unwritten = Unwritten::default();
        }
        self.records.base.trail.delete(&mut self.records.batch);
    }

    fn write_bucket(&mut self, prefix: Prefix, bucket: u8, sums: Sums) {
        let stored = (sums != Sums::default()).then(|| codec::Short::of(&sums));
        let replaced_bytes = stored.as_ref().map_or(layout::TYPICAL_BYTES, |stored| stored.len());
        let key = layout::bucket(prefix, bucket);
        self.records.batch.set(layout::STATE, &key, stored.as_deref(), Some(replaced_bytes));
    }

    fn replica_mut(&mut self, prefix: Prefix) -> &mut Replica {
        self.records.base.replicas.get_mut(&prefix).expect("the caller has found this replica")
    }
}

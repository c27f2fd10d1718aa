//! Changes to a snapshot that reach the disk together or not at all.

use std::{io, ops::Range};

use kruh_messages::{Record, Shard, ShardId, Stamp};
use kruh_proto::{Id, Prefix, RecordKey, codec};

use super::{
    Digests, Replica, Snapshot, Stored,
    digest_log::{self, Step},
    digests::Sums,
    layout,
};
use crate::platform::{ByteView, Changes, Disk};

/// A transaction reads its own changes.
pub(crate) struct Transaction {
    /// The replicas and marks here are up to date, but the view lacks `changes`.
    state: Snapshot,
    changes: Changes,
    /// The buckets whose sums have changed, perhaps more than once each.
    touched: Vec<(ShardId, u8)>,
    is_reshaped: bool,
}

impl Transaction {
    pub fn new(base: Snapshot) -> Self {
        Self { state: base, changes: Changes::new(), touched: Vec::new(), is_reshaped: false }
    }

    /// Returns once the changes, and `more` beside them, are durable.
    pub fn commit(mut self, disk: &dyn Disk, more: Changes) -> io::Result<Snapshot> {
        self.changes.extend(more);
        self.extend_digest_log()?;
        if !self.changes.is_empty() {
            disk.commit(self.changes)?;
            self.state.view = disk.view();
        }
        Ok(self.state)
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// Whether a promise has risen, or a replica has come or gone.
    pub fn is_reshaped(&self) -> bool {
        self.is_reshaped
    }

    pub fn replica(&self, shard: ShardId) -> Option<&Replica> {
        self.state.replica(shard)
    }

    pub fn replica_covering(&self, prefix: Prefix) -> Option<&Replica> {
        self.state.replica_covering(prefix)
    }

    pub fn overlapping(&self, prefix: Prefix) -> impl Iterator<Item = &Replica> {
        self.state.overlapping(prefix)
    }

    pub fn mark(&self, prefix: Prefix) -> u64 {
        self.state.mark(prefix)
    }

    pub fn stamp(&self, position: Id, key: &RecordKey) -> io::Result<Option<Stamp>> {
        self.read(&layout::stamp(position, key), Stamp::from_stored)
    }

    pub fn set_promised_round(&mut self, prefix: Prefix, round: u64) {
        let replica = self.replica_mut(prefix);
        replica.promised_round = round;
        let header = codec::encode(&(replica.shard.to_form(), round));
        self.changes.insert(layout::replica(prefix), Some(header));
        self.is_reshaped = true;
    }

    /// Replaces a key's record in the replica of `prefix`. `old` is what [`Self::stamp`] gave.
    pub fn replace(
        &mut self,
        prefix: Prefix,
        position: Id,
        key: &RecordKey,
        old: Option<Stamp>,
        new: Option<&Record>,
    ) {
        let Replica { shard, digests, .. } = self.replica_mut(prefix);
        let shard = shard.id;
        let bucket = digests.replace(position, key, old, new.map(Record::stamp));
        self.touched.push((shard, bucket));
        self.write_record(position, key, new);
    }

    /// Changes a record but not the digests, which [`Self::create_replica`] must then supply.
    pub fn write_record(&mut self, position: Id, key: &RecordKey, record: Option<&Record>) {
        let stamp = record.map(|record| record.stamp().to_stored());
        self.changes.insert(layout::stamp(position, key), stamp);
        let stored = record.map(|record| layout::record_value(position, record));
        self.changes.insert(layout::record(key.bytes()), stored);
    }

    /// Makes the records in the shard's prefix a replica with no promise, and sets its mark.
    pub fn create_replica(&mut self, shard: Shard, digests: Digests) {
        let ShardId { prefix, generation } = shard.id;
        for (bucket, sums) in digests.buckets().filter(|(_, sums)| *sums != Sums::default()) {
            self.write_bucket(prefix, bucket, sums);
        }
        self.state.replicas.insert_mut(prefix, Replica { shard, promised_round: 0, digests });
        self.set_promised_round(prefix, 0);
        self.state.marks.insert_mut(prefix, generation);
        self.changes.insert(layout::mark(prefix), Some(codec::encode(&generation)));
    }

    /// Removes the replica of `prefix`, and its records outside `spared`. The mark stays.
    pub fn remove_replica(&mut self, prefix: Prefix, spared: &[Prefix]) -> io::Result<()> {
        for key in self.keys(layout::starting_with(&layout::buckets(prefix)))? {
            self.changes.insert(key.to_vec(), None);
        }
        self.state.replicas.remove_mut(&prefix);
        self.changes.insert(layout::replica(prefix), None);
        self.is_reshaped = true;

        for part in prefix.without(spared) {
            for key in self.keys(layout::stamps(*part.span().start(), *part.span().end()))? {
                let (position, key) = layout::parse_stamp(&key)?;
                self.write_record(position, &key, None);
            }
        }
        Ok(())
    }

    /// Logs the sums of the touched buckets. Sums that are still current in a step that is
    /// overwritten move to their buckets' own entries.
    fn extend_digest_log(&mut self) -> io::Result<()> {
        let mut touched = std::mem::take(&mut self.touched);
        touched.sort_unstable();
        touched.dedup();
        for touched in touched.chunks(digest_log::BUCKETS_IN_STEP) {
            let number = self.state.next_step;
            let key = digest_log::key(self.state.next_step);
            let overwritten = self.read(&key, layout::decode::<Step>)?;
            for (shard, bucket, sums) in overwritten.into_iter().flat_map(|step| step.buckets) {
                let shard = ShardId::from_form(shard)?;
                if self.sums(shard, bucket) == Some(sums) {
                    self.write_bucket(shard.prefix, bucket, sums);
                }
            }
            let mut step = Step { number, buckets: Vec::new() };
            for &(shard, bucket) in touched {
                if let Some(sums) = self.sums(shard, bucket) {
                    step.buckets.push((shard.to_form(), bucket, sums));
                }
            }
            self.changes.insert(key, Some(codec::encode(&step)));
            self.state.next_step += 1;
        }
        Ok(())
    }

    fn sums(&self, shard: ShardId, bucket: u8) -> Option<Sums> {
        self.replica(shard).map(|replica| replica.digests.bucket(bucket))
    }

    fn read<T>(&self, key: &[u8], decode: fn(&[u8]) -> io::Result<T>) -> io::Result<Option<T>> {
        match self.changes.get(key) {
            Some(changed) => changed.as_deref().map(decode).transpose(),
            None => self.state.view.get(key)?.as_deref().map(decode).transpose(),
        }
    }

    /// The keys in this range that are stored or changed. Some may come twice.
    fn keys(&self, keys: Range<Vec<u8>>) -> io::Result<Vec<ByteView>> {
        let changed = self.changes.range(keys.clone()).map(|(key, _)| Ok(ByteView::new(key)));
        let stored = self.state.view.range(keys).map(|entry| entry.map(|(key, _)| key));
        changed.chain(stored).collect()
    }

    fn write_bucket(&mut self, prefix: Prefix, bucket: u8, sums: Sums) {
        let stored = (sums != Sums::default()).then(|| codec::encode(&sums));
        self.changes.insert(layout::bucket(prefix, bucket), stored);
    }

    fn replica_mut(&mut self, prefix: Prefix) -> &mut Replica {
        self.state.replicas.get_mut(&prefix).expect("the caller has found this replica")
    }
}

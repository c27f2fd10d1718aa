//! Changes to a snapshot that reach the disk together or not at all.

use std::io;

use bytes::Bytes;
use kruh_proto::{Id, Prefix, Record, RecordKey, Shard, ShardId, Stamp, codec};

use super::{Replica, Snapshot, Tally, layout, tally::Sums};
use crate::seam::{Changes, Disk};

/// It reads its own changes.
pub(crate) struct Transaction {
    /// Its replicas and marks are up to date; its view lacks `changes`.
    state: Snapshot,
    changes: Changes,
    is_reshaped: bool,
}

impl Transaction {
    pub fn new(base: Snapshot) -> Self {
        Self { state: base, changes: Changes::new(), is_reshaped: false }
    }

    /// Returns once the changes, and `more` beside them, are durable.
    pub fn commit(mut self, disk: &dyn Disk, more: Changes) -> io::Result<Snapshot> {
        self.changes.extend(more);
        if !self.changes.is_empty() {
            disk.commit(self.changes)?;
            self.state.view = disk.view();
        }
        Ok(self.state)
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
        let key = layout::stamp(position, key);
        match self.changes.get(&key) {
            Some(changed) => changed.as_deref().map(layout::decode).transpose(),
            None => layout::read(&*self.state.view, &key),
        }
    }

    pub fn set_promised_round(&mut self, prefix: Prefix, round: u64) {
        let replica = self.replica_mut(prefix);
        replica.promised_round = round;
        let header = codec::encode(&(&replica.shard, round));
        self.changes.insert(layout::replica(prefix), Some(header));
        self.is_reshaped = true;
    }

    /// Replaces a key's record in the replica of `prefix`. `old` is what [`Self::stamp`] gave.
    pub fn replace(
        &mut self,
        prefix: Prefix,
        (position, key): (Id, &RecordKey),
        old: Option<Stamp>,
        new: Option<&Record>,
    ) {
        let tally = &mut self.replica_mut(prefix).tally;
        let (bucket, sums) = tally.replace(position, key, old, new.map(Record::stamp));
        self.write_bucket(prefix, bucket, sums);
        self.write_record(position, key, new);
    }

    /// Changes a record but no tally, which [`Self::create_replica`] must then supply.
    pub fn write_record(&mut self, position: Id, key: &RecordKey, record: Option<&Record>) {
        let stamp = record.map(|record| codec::encode(&record.stamp()));
        self.changes.insert(layout::stamp(position, key), stamp);
        let stored = record.map(|record| layout::record_value(position, record));
        self.changes.insert(layout::record(key.bytes()), stored);
    }

    /// Makes the records in the shard's prefix a replica with no promise, and sets its mark.
    pub fn create_replica(&mut self, shard: Shard, tally: Tally) {
        let ShardId { prefix, generation } = shard.id;
        for (bucket, sums) in tally.buckets().filter(|(_, sums)| *sums != Sums::default()) {
            self.write_bucket(prefix, bucket, sums);
        }
        self.state.replicas.insert_mut(prefix, Replica { shard, promised_round: 0, tally });
        self.set_promised_round(prefix, 0);
        self.state.marks.insert_mut(prefix, generation);
        self.changes.insert(layout::mark(prefix), Some(codec::encode(&generation)));
    }

    /// Removes the replica of `prefix`, and its records outside `spared`. Its mark stays.
    pub fn remove_replica(&mut self, prefix: Prefix, spared: &[Prefix]) -> io::Result<()> {
        let tally = self.replica_mut(prefix).tally.clone();
        for (bucket, _) in tally.buckets().filter(|(_, sums)| *sums != Sums::default()) {
            self.write_bucket(prefix, bucket, Sums::default());
        }
        self.state.replicas.remove_mut(&prefix);
        self.changes.insert(layout::replica(prefix), None);
        self.is_reshaped = true;

        for part in prefix.without(spared) {
            let keys = layout::stamps(*part.span().start(), *part.span().end());
            let changed = self.changes.range(keys.clone());
            let changed = changed.map(|(key, _)| Ok(Bytes::copy_from_slice(key)));
            let stored = self.state.view.range(keys).map(|entry| entry.map(|(key, _)| key));
            for key in changed.chain(stored).collect::<io::Result<Vec<_>>>()? {
                let (position, key) = layout::parse_stamp(&key)?;
                self.write_record(position, &key, None);
            }
        }
        Ok(())
    }

    fn write_bucket(&mut self, prefix: Prefix, bucket: u8, sums: Sums) {
        let stored = (sums != Sums::default()).then(|| codec::encode(&sums));
        self.changes.insert(layout::bucket(prefix, bucket), stored);
    }

    fn replica_mut(&mut self, prefix: Prefix) -> &mut Replica {
        self.state.replicas.get_mut(&prefix).expect("the caller has found this replica")
    }
}

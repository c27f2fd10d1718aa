//! A replica's digests and counts, kept up to date record by record.

use std::{ops::RangeInclusive, sync::Arc};

use kruh_messages::{Digest, Stamp};
use kruh_proto::{Id, Prefix, RecordKey, codec::Short};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::Stored;

/// The bits after a shard's prefix that choose a bucket. A full shard of small records has a few
/// hundred in each, which is what one difference costs to find.
const BUCKET_BITS: u32 = 8;
const BUCKETS: usize = 1 << BUCKET_BITS;
/// Snapshots share the buckets, so those are copied only after this many changes.
const MAX_RECENT_CHANGES: usize = 256;
/// What a record is taken to cost besides its key and value.
const RECORD_OVERHEAD_BYTES: u64 = 64;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sums {
    pub digest: Digest,
    /// Users' records, without tombstones.
    pub records: u64,
    pub tombstones: u64,
    pub bytes: u64,
    /// Records that have an expiry.
    pub expiring: u64,
}

impl Sums {
    /// What must be added when a key's record changes from `old` to `new`.
    pub(super) fn of_change(key: &RecordKey, old: Option<Stamp>, new: Option<Stamp>) -> Self {
        let mut change = new.map(|stamp| Self::of(key, stamp)).unwrap_or_default();
        change.add(old.map(|stamp| Self::of(key, stamp).negated()).unwrap_or_default());
        change
    }

    fn of(key: &RecordKey, stamp: Stamp) -> Self {
        // Digests are stored, so these bytes are part of the data format.
        let ranked = Short::of(&(key.bytes(), stamp.rank.to_form()));
        Self {
            digest: xxh3_128(&ranked),
            records: (stamp.value_bytes.is_some() && key.is_users()).into(),
            tombstones: stamp.value_bytes.is_none().into(),
            bytes: RECORD_OVERHEAD_BYTES
                + key.bytes().len() as u64
                + u64::from(stamp.value_bytes.unwrap_or(0)),
            expiring: stamp.expires_ms.is_some().into(),
        }
    }

    fn add(&mut self, other: Self) {
        self.digest = self.digest.wrapping_add(other.digest);
        self.records = self.records.wrapping_add(other.records);
        self.tombstones = self.tombstones.wrapping_add(other.tombstones);
        self.bytes = self.bytes.wrapping_add(other.bytes);
        self.expiring = self.expiring.wrapping_add(other.expiring);
    }

    fn negated(self) -> Self {
        Self {
            digest: self.digest.wrapping_neg(),
            records: self.records.wrapping_neg(),
            tombstones: self.tombstones.wrapping_neg(),
            bytes: self.bytes.wrapping_neg(),
            expiring: self.expiring.wrapping_neg(),
        }
    }
}

/// The sums of the records in one prefix, in total and by bucket. A copy is cheap.
#[derive(Debug, Clone)]
pub(crate) struct Digests {
    prefix: Prefix,
    total: Sums,
    /// The buckets without the recent changes.
    buckets: Arc<[Sums; BUCKETS]>,
    /// Copies share this list, which only grows. Each has its first `recent_changes`.
    changes: Arc<Mutex<Vec<Change>>>,
    recent_changes: usize,
}

/// A bucket, and what is added to it.
type Change = (u8, Sums);

impl PartialEq for Digests {
    fn eq(&self, other: &Self) -> bool {
        self.prefix == other.prefix && self.buckets().eq(other.buckets())
    }
}

impl Digests {
    pub fn new(prefix: Prefix) -> Self {
        let buckets = Arc::new([Sums::default(); BUCKETS]);
        Self { prefix, total: Sums::default(), buckets, changes: Arc::default(), recent_changes: 0 }
    }

    pub fn prefix(&self) -> Prefix {
        self.prefix
    }

    pub fn total(&self) -> Sums {
        self.total
    }

    pub fn buckets(&self) -> impl Iterator<Item = (u8, Sums)> + use<> {
        let mut buckets = self.buckets.to_vec();
        add_changes(&mut buckets, &self.changes.lock()[..self.recent_changes]);
        (0..=u8::MAX).zip(buckets)
    }

    /// The leading 64 bits of the positions in these buckets.
    pub fn span(&self, buckets: RangeInclusive<u8>) -> RangeInclusive<u64> {
        let start = *self.prefix.span().start();
        let shift = self.shift();
        let first = |bucket: &u8| start | u64::from(*bucket) << shift;
        first(buckets.start())..=first(buckets.end()) | ((1 << shift) - 1)
    }

    /// The spans of the buckets whose sums are `wanted`, with neighbours joined.
    pub fn spans_where(&self, wanted: impl Fn(Sums) -> bool) -> Vec<RangeInclusive<u64>> {
        let buckets: Vec<_> =
            self.buckets().filter(|(_, sums)| wanted(*sums)).map(|(bucket, _)| bucket).collect();
        let runs = buckets.chunk_by(|bucket, next| next - bucket == 1);
        runs.map(|run| self.span(run[0]..=run[run.len() - 1])).collect()
    }

    /// Accounts for a key's record changing from `old` to `new`.
    pub fn replace(
        &mut self,
        position: Id,
        key: &RecordKey,
        old: Option<Stamp>,
        new: Option<Stamp>,
    ) {
        self.add(self.bucket_at(position.top()), Sums::of_change(key, old, new));
    }

    /// The bucket of the positions with these leading bits.
    pub(super) fn bucket_at(&self, top: u64) -> u8 {
        (top >> self.shift()) as u8
    }

    pub(super) fn add(&mut self, bucket: u8, sums: Sums) {
        self.add_all(&[(bucket, sums)]);
    }

    pub(super) fn add_all(&mut self, more: &[Change]) {
        more.iter().for_each(|&(_, sums)| self.total.add(sums));
        if let Some(unshared) = Arc::get_mut(&mut self.buckets) {
            return add_changes(unshared, more);
        }
        let mut changes = self.changes.lock();
        // Another copy may have gone on from here with changes of its own.
        if changes.len() == self.recent_changes && changes.len() + more.len() <= MAX_RECENT_CHANGES
        {
            changes.extend_from_slice(more);
            self.recent_changes = changes.len();
            return;
        }
        let buckets: &mut [Sums; BUCKETS] = Arc::make_mut(&mut self.buckets);
        add_changes(buckets, &changes[..self.recent_changes]);
        add_changes(buckets, more);
        drop(changes);
        self.changes = Arc::default();
        self.recent_changes = 0;
    }

    fn shift(&self) -> u32 {
        u64::BITS - u32::from(self.prefix.depth()) - BUCKET_BITS
    }
}

fn add_changes(buckets: &mut [Sums], changes: &[Change]) {
    for &(bucket, sums) in changes {
        buckets[usize::from(bucket)].add(sums);
    }
}

#[test]
fn copies_that_go_different_ways_keep_their_own_buckets() {
    let one = Sums { records: 1, ..Sums::default() };
    let mut copies = vec![(Digests::new(Prefix::RING), vec![0; BUCKETS])];
    for step in 0..4 * MAX_RECENT_CHANGES {
        let from = if step % 200 == 199 { step / 2 } else { step };
        let (mut digests, mut expected) = copies[from].clone();
        digests.add(step as u8, one);
        expected[step % BUCKETS] += 1;
        copies.push((digests, expected));
    }
    for (digests, expected) in copies {
        assert_eq!(Vec::from_iter(digests.buckets().map(|(_, sums)| sums.records)), expected);
    }
}

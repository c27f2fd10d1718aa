//! A replica's digests and counts, kept up to date record by record.

use std::{ops::RangeInclusive, sync::Arc};

use kruh_messages::{Digest, Stamp};
use kruh_proto::{Id, Prefix, RecordKey};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::{Stored, layout};

/// The bits after a shard's prefix that choose a bucket. A full shard of small records has a few
/// hundred in each, which is what one difference costs to find.
const BUCKET_BITS: u32 = 8;
/// Buckets are copied on write in groups of this many, so that snapshots share the groups that a
/// commit leaves alone.
const GROUP_BUCKETS: usize = 1 << (BUCKET_BITS / 2);
const GROUPS: usize = (1 << BUCKET_BITS) / GROUP_BUCKETS;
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
    fn of(key: &RecordKey, stamp: Stamp) -> Self {
        // Digests are stored, so these bytes are part of the data format.
        let ranked = layout::encode_short(&(key.bytes(), stamp.rank.to_form()));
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

/// The sums of the records in one prefix, in total and by bucket.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Digests {
    prefix: Prefix,
    total: Sums,
    groups: [Arc<[Sums; GROUP_BUCKETS]>; GROUPS],
}

impl Digests {
    pub fn new(prefix: Prefix) -> Self {
        let empty = Arc::default();
        Self { prefix, total: Sums::default(), groups: std::array::from_fn(|_| Arc::clone(&empty)) }
    }

    pub fn prefix(&self) -> Prefix {
        self.prefix
    }

    pub fn total(&self) -> Sums {
        self.total
    }

    pub fn buckets(&self) -> impl Iterator<Item = (u8, Sums)> {
        (0..=u8::MAX).zip(self.groups.iter().flat_map(|group| group.iter()).copied())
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

    /// Accounts for a key's record changing from `old` to `new`. Returns the key's bucket.
    pub fn replace(
        &mut self,
        position: Id,
        key: &RecordKey,
        old: Option<Stamp>,
        new: Option<Stamp>,
    ) -> u8 {
        let bucket = (position.top() >> self.shift()) as u8;
        let mut change = new.map(|stamp| Sums::of(key, stamp)).unwrap_or_default();
        change.add(old.map(|stamp| Sums::of(key, stamp).negated()).unwrap_or_default());
        self.add(bucket, change);
        bucket
    }

    pub(super) fn bucket(&self, bucket: u8) -> Sums {
        self.groups[usize::from(bucket) / GROUP_BUCKETS][usize::from(bucket) % GROUP_BUCKETS]
    }

    pub(super) fn add(&mut self, bucket: u8, sums: Sums) {
        self.total.add(sums);
        let group = Arc::make_mut(&mut self.groups[usize::from(bucket) / GROUP_BUCKETS]);
        group[usize::from(bucket) % GROUP_BUCKETS].add(sums);
    }

    fn shift(&self) -> u32 {
        u64::BITS - u32::from(self.prefix.depth()) - BUCKET_BITS
    }
}

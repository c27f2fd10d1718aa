//! A replica's digests and counts, kept up to date record by record.

use std::ops::RangeInclusive;

use kruh_proto::{Id, Prefix, RecordKey, Stamp, peer::Digest};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

/// The bits after a shard's prefix that choose a bucket. A full shard of small records has a few
/// hundred in each, which is what one difference costs to find.
const BUCKET_BITS: u32 = 8;
/// What a record is taken to cost besides its key and value.
const RECORD_OVERHEAD_BYTES: u64 = 64;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sums {
    pub digest: Digest,
    /// Users' records, without tombstones.
    pub records: u64,
    pub tombstones: u64,
    pub bytes: u64,
}

impl Sums {
    fn of(key: &RecordKey, stamp: Stamp) -> Self {
        // Stored, and compared between releases: these bytes are part of both formats.
        let ranked = kruh_proto::codec::encode(&(key, stamp.rank));
        Self {
            digest: xxh3_128(&ranked),
            records: (stamp.value_bytes.is_some() && key.is_users()).into(),
            tombstones: stamp.value_bytes.is_none().into(),
            bytes: RECORD_OVERHEAD_BYTES
                + key.bytes().len() as u64
                + u64::from(stamp.value_bytes.unwrap_or(0)),
        }
    }

    fn add(&mut self, other: Self) {
        self.digest = self.digest.wrapping_add(other.digest);
        self.records = self.records.wrapping_add(other.records);
        self.tombstones = self.tombstones.wrapping_add(other.tombstones);
        self.bytes = self.bytes.wrapping_add(other.bytes);
    }

    fn negated(self) -> Self {
        Self {
            digest: self.digest.wrapping_neg(),
            records: self.records.wrapping_neg(),
            tombstones: self.tombstones.wrapping_neg(),
            bytes: self.bytes.wrapping_neg(),
        }
    }
}

/// The sums of the records in one prefix, in total and by bucket.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Tally {
    prefix: Prefix,
    total: Sums,
    buckets: Box<[Sums]>,
}

impl Tally {
    pub fn new(prefix: Prefix) -> Self {
        let buckets = vec![Sums::default(); 1 << BUCKET_BITS].into();
        Self { prefix, total: Sums::default(), buckets }
    }

    pub fn prefix(&self) -> Prefix {
        self.prefix
    }

    pub fn total(&self) -> Sums {
        self.total
    }

    pub fn buckets(&self) -> impl Iterator<Item = (u8, Sums)> {
        (0..=u8::MAX).zip(self.buckets.iter().copied())
    }

    /// The leading 64 bits of the positions in these buckets.
    pub fn span(&self, buckets: RangeInclusive<u8>) -> RangeInclusive<u64> {
        let (start, shift) = (*self.prefix.span().start(), self.shift());
        let first = |bucket: &u8| start | u64::from(*bucket) << shift;
        first(buckets.start())..=first(buckets.end()) | ((1 << shift) - 1)
    }

    /// Accounts for a key's record changing from `old` to `new`. Returns its bucket.
    pub fn replace(
        &mut self,
        position: Id,
        key: &RecordKey,
        old: Option<Stamp>,
        new: Option<Stamp>,
    ) -> (u8, Sums) {
        let bucket = (position.top() >> self.shift()) as u8;
        let mut change = new.map(|stamp| Sums::of(key, stamp)).unwrap_or_default();
        change.add(old.map(|stamp| Sums::of(key, stamp).negated()).unwrap_or_default());
        self.add(bucket, change);
        (bucket, self.buckets[usize::from(bucket)])
    }

    pub(super) fn add(&mut self, bucket: u8, sums: Sums) {
        self.total.add(sums);
        self.buckets[usize::from(bucket)].add(sums);
    }

    fn shift(&self) -> u32 {
        u64::BITS - u32::from(self.prefix.depth()) - BUCKET_BITS
    }
}

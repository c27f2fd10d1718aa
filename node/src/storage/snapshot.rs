//! A node's durable state at one moment.

use std::{io, ops::RangeInclusive, sync::Arc};

use bytes::BytesMut;
use kruh_messages::{Record, Shard, ShardId, Stamp};
use kruh_proto::{
    Id, KeyRange, Place, Prefix, RecordKey, Scalar, TableName, Version, limits, query::Row,
};
use rpds::RedBlackTreeMapSync as Map;

use super::{Digests, Stored, digest_log, layout};
use crate::platform::{ByteView, Disk, View};

/// A node's copy of one generation of a shard. Only a replica gives the node a vote.
#[derive(Debug, Clone)]
pub(crate) struct Replica {
    pub shard: Shard,
    pub promised_round: u64,
    pub digests: Digests,
}

/// A snapshot is cheap to clone, and later commits never change it.
#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(super) view: Arc<dyn View>,
    /// No two replicas overlap.
    pub(super) replicas: Map<Prefix, Replica>,
    pub(super) marks: Map<Prefix, u64>,
    /// The number of the digest log's next step.
    pub(super) next_step: u64,
}

/// A record met in a scan. The record is decoded, and copied out of the store, only as far as it is
/// needed.
pub(crate) struct Scanned {
    key: ByteView,
    /// Where the user's key begins in `key`.
    key_start: usize,
    stored: ByteView,
}

/// A record with a value, which is still borrowed from the store.
pub(crate) struct LiveInPlace<'a> {
    pub version: Version,
    pub value: &'a [u8],
    pub expires_ms: Option<u64>,
}

impl LiveInPlace<'_> {
    /// Copies the record out of the store, into `buffer`.
    pub fn to_row(&self, key: &[u8], buffer: &mut BytesMut) -> Row {
        buffer.reserve(key.len() + self.value.len());
        buffer.extend_from_slice(key);
        buffer.extend_from_slice(self.value);
        let mut value = buffer.split().freeze();
        let place = Place { value: Scalar::Null, key: value.split_to(key.len()) };
        Row { place, value, version: self.version, expires_ms: self.expires_ms }
    }
}

impl Scanned {
    pub fn key(&self) -> &[u8] {
        &self.key[self.key_start..]
    }

    pub fn stored_bytes(&self) -> usize {
        self.stored.len()
    }

    /// The value, unless it is a tombstone or outside `covered`, which is sorted.
    pub fn live(&self, covered: &[Prefix]) -> io::Result<Option<LiveInPlace<'_>>> {
        let (position, record) = layout::split_position(&self.stored)?;
        let before = covered.partition_point(|prefix| *prefix.span().start() <= position.top());
        if !covered[..before].last().is_some_and(|prefix| prefix.contains(position)) {
            return Ok(None);
        }
        let layout::InPlace { rank, value, expires_ms } = layout::parse_in_place(record)?;
        Ok(value.map(|value| LiveInPlace { version: rank.version, value, expires_ms }))
    }
}

impl Snapshot {
    pub fn load(disk: &dyn Disk) -> io::Result<Self> {
        let view = disk.view();
        let mut replicas = Map::new_sync();
        let mut marks = Map::new_sync();
        for entry in view.range(layout::starting_with(layout::REPLICAS)) {
            let (shard, promised_round): (Shard, u64) = Stored::from_stored(&entry?.1)?;
            let mut digests = Digests::new(shard.id.prefix);
            for entry in view.range(layout::starting_with(&layout::buckets(shard.id.prefix))) {
                let (key, sums) = entry?;
                digests.set(key[key.len() - 1], layout::decode(&sums)?);
            }
            replicas.insert_mut(shard.id.prefix, Replica { shard, promised_round, digests });
        }
        for entry in view.range(layout::starting_with(layout::MARKS)) {
            let (key, generation) = entry?;
            marks.insert_mut(layout::parse_mark(&key)?, layout::decode(&generation)?);
        }
        let mut next_step = 0;
        for step in digest_log::load(&*view)? {
            next_step = step.number + 1;
            for (shard, bucket, sums) in step.buckets {
                let shard = ShardId::from_form(shard)?;
                if let Some(replica) = replicas.get_mut(&shard.prefix)
                    && replica.shard.id == shard
                {
                    replica.digests.set(bucket, sums);
                }
            }
        }
        Ok(Self { view, replicas, marks, next_step })
    }

    pub fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.values()
    }

    /// Whether no replica has any record, not even a tombstone or one of the cluster's own.
    pub fn is_empty(&self) -> bool {
        self.replicas().all(|replica| replica.digests.total().bytes == 0)
    }

    /// The replica of this very generation.
    pub fn replica(&self, shard: ShardId) -> Option<&Replica> {
        self.replicas.get(&shard.prefix).filter(|replica| replica.shard.id == shard)
    }

    /// The replica, of any generation, that has all of `prefix`.
    pub fn replica_covering(&self, prefix: Prefix) -> Option<&Replica> {
        let (outer, replica) = self.replicas.range(..=prefix).next_back()?;
        outer.covers(prefix).then_some(replica)
    }

    /// The replicas that have any part of `prefix`.
    pub fn overlapping(&self, prefix: Prefix) -> impl Iterator<Item = &Replica> {
        let outer = self.replica_covering(prefix).filter(|outer| outer.shard.id.prefix != prefix);
        outer.into_iter().chain(self.replicas.range(prefix.subtree()).map(|(_, inner)| inner))
    }

    pub fn replica_at(&self, position: Id) -> Option<&Replica> {
        self.replica_covering(Prefix::around(position, Prefix::MAX_DEPTH))
    }

    /// The last generation installed for any prefix that overlaps this one, or zero.
    pub fn mark(&self, prefix: Prefix) -> u64 {
        let above = prefix.ancestors().filter_map(|ancestor| self.marks.get(&ancestor));
        let below = self.marks.range(prefix.subtree()).map(|(_, generation)| generation);
        above.chain(below).max().copied().unwrap_or(0)
    }

    pub fn record(&self, key: &RecordKey) -> io::Result<Option<Record>> {
        let Some(stored) = self.view.get(&layout::record(key.bytes()))? else { return Ok(None) };
        let (_, record) = layout::split_position(&stored)?;
        Record::from_stored(record).map(Some)
    }

    pub fn stamp(&self, key: &RecordKey) -> io::Result<Option<Stamp>> {
        layout::read(&*self.view, &layout::stamp(key.position(), key))
    }

    /// The stamps in a span of positions that come after that of `after`, by position and key.
    pub fn stamps<'a>(
        &'a self,
        span: RangeInclusive<u64>,
        after: Option<&RecordKey>,
    ) -> impl Iterator<Item = io::Result<(Id, RecordKey, Stamp)>> + use<'a> {
        let mut keys = layout::stamps(*span.start(), *span.end());
        if let Some(after) = after {
            keys.start = keys.start.max(successor(layout::stamp(after.position(), after)));
        }
        layout::entries(&*self.view, keys).map(|entry| {
            let (key, stamp) = entry?;
            let (position, key) = layout::parse_stamp(&key)?;
            Ok((position, key, Stamp::from_stored(&stamp)?))
        })
    }

    /// The digests of the records in `prefix`. Unless a replica has just that prefix, this takes a
    /// scan.
    pub fn digests(&self, prefix: Prefix) -> io::Result<Digests> {
        if let Some(replica) = self.replicas.get(&prefix) {
            return Ok(replica.digests.clone());
        }
        let mut digests = Digests::new(prefix);
        for entry in self.stamps(prefix.span(), None) {
            let (position, key, stamp) = entry?;
            digests.replace(position, &key, None, Some(stamp));
        }
        Ok(digests)
    }

    /// The keys of the records with values, in all replicas, from `start` up to `end`.
    pub fn live_keys<'a>(
        &'a self,
        start: &RecordKey,
        end: &RecordKey,
    ) -> impl Iterator<Item = io::Result<(Id, RecordKey)>> + use<'a> {
        let live = |entry: io::Result<(ByteView, ByteView)>| {
            let (key, stored) = entry?;
            let (position, record) = layout::split_position(&stored)?;
            let key = layout::parse_record(&key)?;
            Ok(layout::parse_in_place(record)?.value.map(|_| (position, key)))
        };
        let keys = layout::record(start.bytes())..layout::record(end.bytes());
        layout::entries(&*self.view, keys).filter_map(move |entry| live(entry).transpose())
    }

    /// A table's records in all replicas, in one pass by key.
    pub fn scan<'a>(
        &'a self,
        table: &TableName,
        keys: &KeyRange,
        reverse: bool,
    ) -> impl Iterator<Item = io::Result<Scanned>> + use<'a> {
        // The store panics on a bound far longer than any key. Cutting a bound just past the
        // longest key selects the same records.
        let stored_bound = |bound: &[u8]| {
            layout::record(&table.qualify(&bound[..bound.len().min(limits::KEY_BYTES + 1)]))
        };
        let mut stored_keys = layout::starting_with(&stored_bound(b""));
        let key_start = stored_keys.start.len();
        stored_keys.start = stored_bound(&keys.start);
        if let Some(end) = &keys.end {
            stored_keys.end = stored_bound(end);
        }
        let mut entries = layout::entries(&*self.view, stored_keys);
        std::iter::from_fn(move || if reverse { entries.next_back() } else { entries.next() })
            .map(move |entry| entry.map(|(key, stored)| Scanned { key, key_start, stored }))
    }
}

/// The first key after `key`.
fn successor(mut key: Vec<u8>) -> Vec<u8> {
    key.push(0);
    key
}

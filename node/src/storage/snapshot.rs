//! A node's durable state at one moment.

use std::{
    io,
    ops::{Range, RangeInclusive},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use kruh_messages::{Rank, Record, Shard, ShardId, Stamp};
use kruh_proto::{
    Content, Id, KeyRange, Live, Prefix, Progress, RecordKey, TableName, codec::SharedBuffer,
    limits,
};
use kruh_store::View;
use rpds::RedBlackTreeMapSync as Map;
use smallvec::SmallVec;

use super::{
    Digests, Form, Stored, Sums, Transaction,
    layout::{self, ROWS, STAMPS, ValueNumber},
    scan::Scan,
    trail::{Trail, Unwritten},
};
use crate::platform::Disk;

/// A node's copy of one generation of a shard. Only a replica gives the node a vote.
#[derive(Debug, Clone)]
pub(crate) struct Replica {
    pub shard: Shard,
    pub promised_round: u64,
    /// The number of the last purge in the promised round. Proposals from before it are refused.
    pub purge_floor: u64,
    pub digests: Digests,
    pub(super) unwritten: Unwritten,
}

impl Replica {
    pub(super) fn add_to_digests(&mut self, changes: &[(Id, Sums)]) {
        let in_bucket =
            |(position, sums): &(Id, Sums)| (self.digests.bucket_at(position.top()), *sums);
        let changes: SmallVec<[_; 4]> = changes.iter().map(in_bucket).collect();
        self.digests.add_all(&changes);
        changes.iter().for_each(|&(bucket, _)| self.unwritten.insert(bucket));
    }
}

/// A snapshot is cheap to clone, and later commits never change it. Reading its records may wait for
/// the disk, so the protocol's thread leaves that to the `ReadPool` or to a blocking job.
#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(super) view: View,
    /// No two replicas overlap.
    pub(super) replicas: Map<Prefix, Replica>,
    pub(super) marks: Map<Prefix, u64>,
    pub(super) trail: Trail,
    /// The first part of the numbers of this start's large values, and the counter for the second.
    value_numbers: Arc<(u64, AtomicU64)>,
}

impl Snapshot {
    /// Large values are numbered by the stored count of commits. So a store that has any must have
    /// [begun](super::History::begin) a new start before a new snapshot writes more.
    pub fn load(view: View) -> io::Result<Self> {
        let mut replicas = Map::new_sync();
        let mut headers = layout::state(&view, layout::REPLICAS);
        while let Some((_, header)) = headers.step()? {
            let (shard, promised_round, purge_floor): (Form<Shard>, u64, u64) =
                layout::decode(header)?;
            let shard = Shard::from_form(shard)?;
            let mut digests = Digests::new(shard.id.prefix);
            let mut buckets = layout::state(&view, &layout::buckets(shard.id.prefix));
            while let Some((key, sums)) = buckets.step()? {
                digests.add(key[key.len() - 1], layout::decode(sums)?);
            }
            replicas.insert_mut(
                shard.id.prefix,
                Replica {
                    shard,
                    promised_round,
                    purge_floor,
                    digests,
                    unwritten: Unwritten::default(),
                },
            );
        }
        let trail = Trail::load(&view, |position, change| {
            let before = replicas.range(..=Prefix::point(position)).next_back();
            let prefix =
                before.map(|(prefix, _)| *prefix).filter(|prefix| prefix.contains(position));
            let replica = prefix.and_then(|prefix| replicas.get_mut(&prefix));
            replica
                .ok_or_else(|| layout::damaged("a digest has no replica"))?
                .add_to_digests(&[(position, change)]);
            Ok(())
        })?;
        let mut marks = Map::new_sync();
        let mut stored_marks = layout::state(&view, layout::MARKS);
        while let Some((key, generation)) = stored_marks.step()? {
            marks.insert_mut(layout::parse_mark(key)?, layout::decode(generation)?);
        }
        let progress: Option<Progress> = layout::read(&view, layout::PROGRESS)?;
        let value_numbers = Arc::new((progress.map_or(0, |progress| progress.commits), 0.into()));
        Ok(Self { view, replicas, marks, trail, value_numbers })
    }

    /// Moves on to the store's present files. No commit but this snapshot's own may have changed records.
    pub fn refresh(&mut self, disk: &dyn Disk) {
        self.view = disk.view();
    }

    /// The same snapshot, in which a read that would wait for the disk fails with `WouldBlock`.
    pub fn without_waiting(&self) -> Self {
        Self { view: self.view.without_waiting(), ..self.clone() }
    }

    /// The same snapshot with these records in place of its own, for reading only. `None` removes a record.
    /// Those that lie in none of its replicas are left out.
    pub fn overlaid(
        &self,
        disk: &dyn Disk,
        records: &[(RecordKey, Option<Record>)],
    ) -> io::Result<Self> {
        let mut transaction = Transaction::new(self.clone());
        for (key, record) in records {
            let position = key.position();
            let old = transaction.stamp(position, key)?;
            if let Some(replica) = self.replica_at(position)
                && old != record.as_ref().map(Record::stamp)
            {
                transaction.replace(
                    replica.shard.id.prefix,
                    position,
                    key,
                    old,
                    record.as_ref(),
                )?;
            }
        }
        transaction.preview(disk)
    }

    /// The store's tables that this snapshot keeps in memory, each with its number and its size.
    pub fn memory_tables(&self) -> impl Iterator<Item = (u64, u64)> {
        self.view.memory_tables()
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
        self.replica_covering(Prefix::point(position))
    }

    /// The last generation installed for any prefix that overlaps this one, or zero.
    pub fn mark(&self, prefix: Prefix) -> u64 {
        let above = prefix.ancestors().filter_map(|ancestor| self.marks.get(&ancestor));
        let below = self.marks.range(prefix.subtree()).map(|(_, generation)| generation);
        above.chain(below).max().copied().unwrap_or(0)
    }

    /// The key's record, which may be a tombstone.
    pub fn record(&self, key: &RecordKey) -> io::Result<Option<Record>> {
        if let Some(record) = self.row(key)? {
            return Ok(Some(record));
        }
        let tombstone = |stamp: Stamp| Record {
            rank: stamp.rank,
            content: Content::Tombstone,
            expires_ms: stamp.expires_ms,
        };
        Ok(self.stamp(key)?.map(tombstone))
    }

    /// What a reader sees of the key.
    pub fn live(&self, key: &RecordKey) -> io::Result<Option<Live>> {
        Ok(self.row(key)?.and_then(Record::into_live))
    }

    /// [`Self::live`] for a dozen keys or so. A large value is read only when the iterator comes to it.
    pub fn all_live(&self, keys: &[&RecordKey]) -> impl Iterator<Item = io::Result<Option<Live>>> {
        let rows =
            self.view.get_all(ROWS, &Vec::from_iter(keys.iter().map(|key| &key.bytes()[..])));
        let mut values =
            SharedBuffer::with_capacity(rows.iter().flatten().flatten().map(Bytes::len).sum());
        rows.into_iter().map(move |row| {
            let Some(row) = row? else { return Ok(None) };
            Ok(self.record_in(&row, |value| values.copy(value))?.into_live())
        })
    }

    fn row(&self, key: &RecordKey) -> io::Result<Option<Record>> {
        let row = self.view.get(ROWS, key.bytes())?;
        row.map(|row| self.record_in(&row, Bytes::copy_from_slice)).transpose()
    }

    /// The value is copied, so that the record holds none of the store's memory.
    fn record_in(&self, row: &[u8], copy_small: impl FnOnce(&[u8]) -> Bytes) -> io::Result<Record> {
        let ((rank, expires_ms, number), small_value) = layout::parse_row(row)?;
        let value = match number {
            Some(number) => Bytes::copy_from_slice(&layout::read_value(&self.view, number)?),
            None => copy_small(small_value),
        };
        Ok(Record { rank: Rank::from_form(rank)?, content: Content::Value(value), expires_ms })
    }

    pub fn stamp(&self, key: &RecordKey) -> io::Result<Option<Stamp>> {
        let stored = self.view.get(STAMPS, &layout::stamp(key.position(), key))?;
        stored.map(|stamp| Stamp::from_stored(&stamp)).transpose()
    }

    /// The stamps in a span of positions that come after that of `after`, by position and key.
    pub fn stamps(
        &self,
        span: RangeInclusive<u64>,
        after: Option<&RecordKey>,
    ) -> impl Iterator<Item = io::Result<(Id, RecordKey, Stamp)>> + use<> {
        let mut keys = layout::stamps(*span.start(), *span.end());
        if let Some(after) = after {
            keys.start =
                keys.start.max(successor(layout::stamp(after.position(), after).into_vec()));
        }
        self.view.range(STAMPS, keys, false).parsed(|key, stamp| {
            let (position, key) = layout::parse_stamp(key)?;
            Ok((position, key, Stamp::from_stored(stamp)?))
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

    /// The keys of the records with values, in all replicas, each with its position.
    pub fn live_keys(
        &self,
        keys: Range<Vec<u8>>,
    ) -> impl Iterator<Item = io::Result<(Id, RecordKey)>> + use<> {
        self.view
            .range(ROWS, keys, false)
            .parsed(|key, row| Ok((layout::split_position(row)?.0, layout::parse_key(key)?)))
    }

    /// The keys of users' tombstones, in all replicas.
    pub fn deleted_keys(
        &self,
        keys: Range<Vec<u8>>,
    ) -> impl Iterator<Item = io::Result<RecordKey>> + use<> {
        let tombstones = layout::tombstone(&keys.start)..layout::tombstone(&keys.end);
        self.view
            .range(ROWS, tombstones, false)
            .parsed(|key, _| layout::parse_key(&key[layout::TOMBSTONES.len()..]))
    }

    /// A table's rows in all replicas, in one pass by key. `covered` must be sorted.
    pub fn scan<'a>(
        &'a self,
        table: &TableName,
        keys: &KeyRange,
        reverse: bool,
        covered: &'a [Prefix],
    ) -> Scan<'a> {
        let cursor = self.view.range(ROWS, Self::keys_of(table, keys), reverse);
        Scan::new(&self.view, cursor, table.qualify(b""), covered)
    }

    /// Keys that cut a table's `keys` into stretches of at least `step_bytes`, in order.
    pub fn cuts(&self, table: &TableName, keys: &KeyRange, step_bytes: u64) -> Vec<Bytes> {
        let cuts = self.view.cuts(ROWS, Self::keys_of(table, keys), step_bytes);
        let table_bytes = table.qualify(b"").len();
        cuts.into_iter().map(|cut| cut.slice(table_bytes..)).collect()
    }

    /// The records' keys for these keys of a table.
    pub fn keys_of(table: &TableName, keys: &KeyRange) -> Range<Vec<u8>> {
        // Cutting a bound just past the longest key selects the same records.
        let qualify =
            |bound: &[u8]| table.qualify(&bound[..bound.len().min(limits::KEY_BYTES + 1)]);
        let end = match &keys.end {
            Some(end) => qualify(end),
            None => layout::starting_with(&qualify(b"")).end,
        };
        qualify(&keys.start)..end
    }

    pub(super) fn next_value_number(&self) -> ValueNumber {
        let (start, counter) = &*self.value_numbers;
        (*start, counter.fetch_add(1, Relaxed))
    }
}

/// The key of each record in a store, tombstones too, whether or not a replica owns it. This also
/// checks that the spaces agree, and is for tests.
pub fn stored_keys(view: View) -> io::Result<Vec<RecordKey>> {
    let count = |space| {
        view.range(space, Vec::new()..vec![u8::MAX; 9], false).parsed(|_, _| Ok(())).count()
    };
    let counts = [count(ROWS), count(layout::VALUES)];
    let mut keys = Vec::new();
    let mut rows = 0;
    let mut large_values = 0;
    for entry in Snapshot::load(view)?.stamps(Prefix::RING.span(), None) {
        let (_, key, stamp) = entry?;
        large_values += usize::from(
            stamp.value_bytes.is_some_and(|bytes| bytes as usize > layout::SMALL_VALUE_BYTES),
        );
        rows += usize::from(stamp.value_bytes.is_some() || key.is_users());
        keys.push(key);
    }
    if counts != [rows, large_values] {
        return Err(layout::damaged("the rows or the large values differ from the stamps"));
    }
    Ok(keys)
}

/// The first key after `key`.
fn successor(mut key: Vec<u8>) -> Vec<u8> {
    key.push(0);
    key
}

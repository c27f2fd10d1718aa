//! Fjall as the platform's disk.
//!
//! Records have a keyspace of their own. The rest is small and changes with every write, so apart
//! from the values it stays in the cache, and merging it rewrites none of them.
//!
//! Fjall cuts its journal short at a damaged block without saying so, and a member that has forgotten
//! a write must not vote. So each commit leaves a marker with its number, and removes the one before.
//! A lost end then shows as a number that is too low, a gap as two markers, and a lost start as a
//! missing `FIRST_COMMIT`. Keyspaces are written out at different times, so each has its own markers.

use std::{io, ops::Range, path::Path, sync::Arc};

use fjall::{
    Database, Keyspace, KeyspaceCreateOptions, PersistMode, Readable,
    config::{HashRatioPolicy, PartitioningPolicy, PinningPolicy, RestartIntervalPolicy},
};
use kruh_node::{
    is_record,
    platform::{ByteView, Changes, Entries, View},
};

use crate::data_dir::FirstFailure;

/// The keys of the commit markers. None can clash with the node's keys, which start with a letter.
const MARKERS: Range<&[u8]> = b"#link".as_slice()..b"#linl".as_slice();
const FIRST_COMMIT: &[u8] = b"#first";
/// Markers reuse this many keys, which bounds their tombstones. A memtable holds fewer commits.
const MARKER_KEYS: u64 = 1 << 18;
/// Larger memtables are slower to search, and smaller ones are merged more often.
const RECORDS_MEMTABLE_BYTES: u64 = 16 << 20;
const REST_MEMTABLE_BYTES: u64 = 8 << 20;
/// The smallest journal that fjall allows, since a start reads the journals through.
const JOURNAL_BYTES: u64 = 64 << 20;
/// Fjall's first worker only writes memtables out, and spins while all others merge.
const WORKERS: usize = 4;

#[derive(Clone)]
pub struct Store {
    database: Database,
    records: Keyspace,
    rest: Keyspace,
}

impl Store {
    pub fn open(path: &Path, cache_bytes: u64) -> fjall::Result<Self> {
        let builder = Database::builder(path).cache_size(cache_bytes).worker_threads(WORKERS);
        let database = builder.max_journaling_size(JOURNAL_BYTES).open()?;
        let records = database.keyspace("records", || options(RECORDS_MEMTABLE_BYTES))?;
        let rest = database.keyspace("rest", || options(REST_MEMTABLE_BYTES))?;
        Ok(Self { database, records, rest })
    }

    /// The number of the last commit, or `None` if some are missing before it.
    pub fn last_commit(&self) -> fjall::Result<Option<u64>> {
        let has_start =
            self.records.contains_key(FIRST_COMMIT)? && self.rest.contains_key(FIRST_COMMIT)?;
        let in_records = marked_commits(&self.records)?;
        let in_rest = marked_commits(&self.rest)?;
        Ok(match (&in_records[..], &in_rest[..]) {
            ([], []) => Some(0),
            ([last], [same]) if last == same && has_start => Some(*last),
            _ => None,
        })
    }

    /// `number` is one above that of the last commit.
    pub fn commit(&self, changes: Changes, number: u64) -> fjall::Result<()> {
        // Fjall does not sync unless it is asked to.
        let mut batch = self.database.batch().durability(Some(PersistMode::SyncData));
        for (key, value) in changes {
            let keyspace = self.keyspace(&key);
            match value {
                Some(value) => batch.insert(keyspace, key, &*value),
                None => batch.remove(keyspace, key),
            }
        }
        for keyspace in [&self.records, &self.rest] {
            if number == 1 {
                batch.insert(keyspace, FIRST_COMMIT, []);
            } else {
                batch.remove(keyspace, marker_key(number - 1));
            }
            batch.insert(keyspace, marker_key(number), number.to_be_bytes());
        }
        batch.commit()
    }

    pub fn persist(&self, mode: PersistMode) -> fjall::Result<()> {
        self.database.persist(mode)
    }

    pub fn used_bytes(&self) -> u64 {
        self.database.disk_space().unwrap_or(0)
    }

    /// What the store may need on top of what it has, to write out and merge its files.
    pub fn working_bytes(&self) -> u64 {
        self.records.disk_space() + self.rest.disk_space() + 2 * self.database.write_buffer_size()
    }

    pub fn view(&self, failure: Arc<FirstFailure>) -> Arc<dyn View> {
        Arc::new(StoreView { snapshot: self.database.snapshot(), store: self.clone(), failure })
    }

    fn keyspace(&self, key: &[u8]) -> &Keyspace {
        if is_record(key) { &self.records } else { &self.rest }
    }
}

/// A keyspace's options are fixed when the store is created.
fn options(memtable_bytes: u64) -> KeyspaceCreateOptions {
    let only_at_top = [true, false];
    let below_top = [false, true];
    KeyspaceCreateOptions::default()
        .max_memtable_size(memtable_bytes)
        // Keys are stored whole, so that a lookup goes straight to its own.
        .data_block_restart_interval_policy(RestartIntervalPolicy::all(1))
        .data_block_hash_ratio_policy(HashRatioPolicy::all(1.33))
        // Below the newest tables, indexes and filters go through the cache in small parts, so that
        // memory does not grow with the data.
        .index_block_pinning_policy(PinningPolicy::new(only_at_top))
        .filter_block_pinning_policy(PinningPolicy::new(only_at_top))
        .index_block_partitioning_policy(PartitioningPolicy::new(below_top))
        .filter_block_partitioning_policy(PartitioningPolicy::new(below_top))
        // Most lookups find their key, so a filter at the last level would only be in their way.
        .expect_point_read_hits(true)
}

/// The numbers of the commits whose markers are in `keyspace`.
fn marked_commits(keyspace: &Keyspace) -> fjall::Result<Vec<u64>> {
    keyspace.range(MARKERS).map(|marker| Ok(commit_number(&marker.value()?))).collect()
}

fn marker_key(commit: u64) -> Vec<u8> {
    [MARKERS.start, &(commit % MARKER_KEYS).to_be_bytes()].concat()
}

/// Decodes a marker's value, or the file `commits`.
pub fn commit_number(bytes: &[u8]) -> u64 {
    bytes.first_chunk().map_or(0, |number| u64::from_be_bytes(*number))
}

struct StoreView {
    snapshot: fjall::Snapshot,
    store: Store,
    failure: Arc<FirstFailure>,
}

impl View for StoreView {
    fn get(&self, key: &[u8]) -> io::Result<Option<ByteView>> {
        let value = self.snapshot.get(self.store.keyspace(key), key);
        Ok(value.map_err(|error| self.failure.note_store(error))?.map(Into::into))
    }

    fn range(&self, keys: Range<Vec<u8>>) -> Entries<'_> {
        Box::new(self.snapshot.range(self.store.keyspace(&keys.start), keys).map(|entry| {
            let (key, value) =
                entry.into_inner().map_err(|error| self.failure.note_store(error))?;
            Ok((key.into(), value.into()))
        }))
    }
}

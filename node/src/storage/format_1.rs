//! Reads data format 1, which was a fjall database, and copies it into an empty store. Nothing else
//! knows of that format.
//!
//! | Keyspace | Key | Value |
//! |---|---|---|
//! | `rest` | `i`, `c`, `n`, `a`, `m` prefix | as in [format 2](super::layout) |
//! | | `s` prefix | a replica's shard and promised round |
//! | | `t`, `u` | the buckets' sums, which are worked out anew here |
//! | | `p` position key | the record's stamp |
//! | `records` | `r` key | its position, then its rank, value and expiry |
//! | both | `#first`, `#link` number | the proof that no commit is missing |
//!
//! Fjall cuts its journal short at a damaged block without saying so. So each commit left a link with
//! its number, and removed the one before. A lost end shows as a number that is too low, a gap as
//! two links, and a lost start as a missing `#first`.

use std::{io, path::Path};

use bytes::Bytes;
use fjall::{Database, Keyspace, KeyspaceCreateOptions};
use kruh_messages::{Rank, Record, Shard, Stamp};
use kruh_proto::{Content, Peer};

use super::{Changes, Digests, Form, Snapshot, Stored, Transaction, damaged, layout};
use crate::platform::Disk;

const UNCHANGED_KEYS: [&[u8]; 4] =
    [layout::IDENTITY, layout::MEMBERSHIP, layout::PEERS, layout::ATTENDED];
const STAMPS: &[u8] = b"p";
const RECORDS: &[u8] = b"r";

/// What a record takes in format 2, besides its value and two copies of its key.
const RECORD_OVERHEAD_BYTES: u64 = 96;
const COMMIT_BYTES: u64 = 1 << 20;

pub struct Reader {
    records: Keyspace,
    rest: Keyspace,
    _database: Database,
}

/// How much there is to copy, or has been copied.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Amount {
    pub records: u64,
    /// What they take in format 2, at most.
    pub bytes: u64,
}

impl Amount {
    fn add(&mut self, key_bytes: usize, stamp: Stamp) {
        self.records += 1;
        self.bytes += RECORD_OVERHEAD_BYTES
            + 2 * key_bytes as u64
            + u64::from(stamp.value_bytes.unwrap_or(0));
    }
}

impl Reader {
    /// Opening changes the database's files, so `path` should be a copy. It has had at least `commits`.
    pub fn open(path: &Path, commits: u64) -> io::Result<Self> {
        // Without this file, fjall would start a new database among the files of the old one.
        if !path.join("version").exists() {
            return Err(damaged("the file store/version is missing"));
        }
        // With no workers, fjall merges nothing, which could fill the disk.
        let database =
            Database::builder(path).worker_threads_unchecked(0).open().map_err(io_error)?;
        let keyspace =
            |name| database.keyspace(name, KeyspaceCreateOptions::default).map_err(io_error);
        let reader =
            Self { records: keyspace("records")?, rest: keyspace("rest")?, _database: database };
        match reader.last_commit().map_err(io_error)? {
            Some(last) if last >= commits => Ok(reader),
            Some(last) => {
                Err(damaged(format!("the store has {last} commits, and should have {commits}")))
            }
            None => Err(damaged("the store has lost some commits")),
        }
    }

    /// The peers that the node remembers, and the members of its shards.
    pub fn peers(&self) -> io::Result<Vec<Peer>> {
        let remembered = self.rest.get(layout::PEERS).map_err(io_error)?;
        let mut peers = remembered
            .map(|peers| Vec::<Peer>::from_stored(&peers))
            .transpose()?
            .unwrap_or_default();
        for entry in entries(&self.rest, layout::REPLICAS) {
            let (shard, _) = <(Shard, u64)>::from_stored(&entry?.1)?;
            peers.extend_from_slice(&shard.members);
        }
        Ok(peers)
    }

    pub fn amount(&self) -> io::Result<Amount> {
        let mut amount = Amount::default();
        for entry in entries(&self.rest, STAMPS) {
            let (key, stamp) = entry?;
            let (_, key) = layout::split_position(&key[STAMPS.len()..])?;
            amount.add(key.len(), Stamp::from_stored(&stamp)?);
        }
        Ok(amount)
    }

    /// Returns what it has copied, once all of that is durable.
    pub fn copy_to(&self, disk: &dyn Disk, mut progress: impl FnMut(Amount)) -> io::Result<Amount> {
        let mut transaction = Transaction::new(self.copy_state_to(disk)?);
        let mut copied = Amount::default();
        let mut committed_bytes = 0;
        for entry in entries(&self.records, RECORDS) {
            let (key, stored) = entry?;
            let key = layout::parse_key(&key[RECORDS.len()..])?;
            let (position, record) = layout::split_position(&stored)?;
            let record = parse_record(record)?;
            let replica = transaction
                .replica_at(position)
                .ok_or_else(|| damaged("a record has no replica"))?;
            transaction.replace(replica.shard.id.prefix, position, &key, None, Some(&record))?;
            copied.add(key.bytes().len(), record.stamp());
            if copied.bytes >= committed_bytes + COMMIT_BYTES {
                transaction = Transaction::new(transaction.commit(disk, Changes::default())?);
                committed_bytes = copied.bytes;
                progress(copied);
            }
        }
        transaction.commit(disk, Changes::default())?;
        Ok(copied)
    }

    /// Copies all but the records.
    fn copy_state_to(&self, disk: &dyn Disk) -> io::Result<Snapshot> {
        let mut transaction = Transaction::new(Snapshot::load(disk.view())?);
        for entry in entries(&self.rest, layout::REPLICAS) {
            let (shard, promised_round) = <(Shard, u64)>::from_stored(&entry?.1)?;
            let prefix = shard.id.prefix;
            transaction.create_replica(shard, Digests::new(prefix));
            transaction.set_promised_round(prefix, promised_round);
        }
        for entry in entries(&self.rest, layout::MARKS) {
            let (key, generation) = entry?;
            transaction.set_mark(layout::parse_mark(&key)?, layout::decode(&generation)?);
        }
        let mut profile = Changes::default();
        for key in UNCHANGED_KEYS {
            if let Some(value) = self.rest.get(key).map_err(io_error)? {
                profile.set(key.to_vec(), Some(Bytes::copy_from_slice(&value)));
            }
        }
        transaction.commit(disk, profile)
    }

    /// The number of the last commit, or `None` if some are missing before it.
    fn last_commit(&self) -> fjall::Result<Option<u64>> {
        let links = |keyspace: &Keyspace| -> fjall::Result<Vec<u64>> {
            keyspace.prefix("#link").map(|link| Ok(commit_number(&link.value()?))).collect()
        };
        let has_start = self.records.contains_key("#first")? && self.rest.contains_key("#first")?;
        Ok(match (&links(&self.records)?[..], &links(&self.rest)?[..]) {
            ([], []) => Some(0),
            ([last], [same]) if last == same && has_start => Some(*last),
            _ => None,
        })
    }
}

/// Decodes a link, or the file `commits` of a data directory.
pub fn commit_number(bytes: &[u8]) -> u64 {
    bytes.first_chunk().map_or(0, |number| u64::from_be_bytes(*number))
}

fn parse_record(stored: &[u8]) -> io::Result<Record> {
    let (rank, value, expires_ms): (Form<Rank>, Option<Bytes>, Option<u64>) =
        layout::decode(stored)?;
    Ok(Record {
        rank: Rank::from_form(rank)?,
        content: value.map_or(Content::Tombstone, Content::Value),
        expires_ms,
    })
}

fn entries(keyspace: &Keyspace, prefix: &[u8]) -> impl Iterator<Item = io::Result<fjall::KvPair>> {
    keyspace.prefix(prefix).map(|entry| entry.into_inner().map_err(io_error))
}

fn io_error(error: fjall::Error) -> io::Error {
    match error {
        fjall::Error::Io(error) | fjall::Error::Storage(fjall::LsmError::Io(error)) => {
            match error.kind() {
                io::ErrorKind::UnexpectedEof => damaged("a file is cut short"),
                io::ErrorKind::NotFound => damaged("a file is missing"),
                _ => error,
            }
        }
        fjall::Error::Storage(fjall::LsmError::ChecksumMismatch { .. }) => {
            damaged("a block fails its checksum")
        }
        other => damaged(other),
    }
}

//! The keys by which records are placed on the ring.

use std::fmt;

use bytes::{Bytes, BytesMut};
use kruh_types::is_name_byte;
use serde::{Deserialize, Serialize};

use crate::{Id, Key, TableName, limits};

/// The kinds of Kruh's own records. Each number is the first byte of their stored keys.
#[derive(Debug, Clone, Copy)]
pub enum OwnRecord {
    ShardPlan = 0,
    Registration = 1,
    TrieNode = 2,
    Catalog = 3,
    Grants = 4,
    Intent = 5,
    Decision = 6,
    Receipt = 7,
    TableLocks = 8,
    TableMark = 9,
}

impl OwnRecord {
    /// The kinds whose names begin with their position, so that each lies in a chosen shard.
    const PLACED: [Self; 7] = [
        Self::ShardPlan,
        Self::Registration,
        Self::Intent,
        Self::Decision,
        Self::Receipt,
        Self::TableLocks,
        Self::TableMark,
    ];
}

/// What replication knows a record by: its table, a zero byte, and its key.
///
/// Kruh's own records start with a byte that no table's name can, which tells their kind.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Bytes")]
pub struct RecordKey(Bytes);

impl RecordKey {
    /// Room for a user's longest table and key, and for internal keys that embed them.
    const MAX_BYTES: usize = 4 * limits::KEY_BYTES;

    pub fn new(table: &TableName, key: &Key) -> Self {
        Self(table.qualify(key.bytes()).into())
    }

    /// [`Self::new`] for many keys, which then share one allocation.
    pub fn all_in<'a>(table: &TableName, keys: impl Iterator<Item = &'a Key> + Clone) -> Vec<Self> {
        let start = table.qualify(b"");
        let size = keys.clone().map(|key| start.len() + key.bytes().len()).sum();
        let mut buffer = BytesMut::with_capacity(size);
        let qualify = |key: &Key| {
            buffer.extend_from_slice(&start);
            buffer.extend_from_slice(key.bytes());
            Self(buffer.split().freeze())
        };
        keys.map(qualify).collect()
    }

    /// A copy that shares no memory with the keys of its batch, and so may be kept for long.
    pub fn detached(&self) -> Self {
        Self(Bytes::copy_from_slice(&self.0))
    }

    /// What the keys of `table` start with. No record has this key.
    pub fn start_of(table: &TableName) -> Self {
        Self(table.qualify(b"").into())
    }

    /// The key of one of Kruh's own records.
    pub fn own(kind: OwnRecord, name: &[u8]) -> Self {
        Self([&[kind as u8], name].concat().into())
    }

    pub fn is(&self, kind: OwnRecord) -> bool {
        self.0[0] == kind as u8
    }

    pub fn is_users(&self) -> bool {
        is_name_byte(self.0[0])
    }

    pub fn is_in(&self, table: &TableName) -> bool {
        self.0.strip_prefix(table.as_str().as_bytes()).is_some_and(|rest| rest.starts_with(&[0]))
    }

    /// The key of a user's record within its table.
    pub fn users_key(&self) -> Option<Bytes> {
        Some(self.0.slice(self.table_end()?..))
    }

    /// The table and key of a user's record.
    pub fn split(&self) -> Option<(TableName, Bytes)> {
        let key = self.users_key()?;
        let table = &self.0[..self.0.len() - key.len() - 1];
        Some((std::str::from_utf8(table).ok()?.parse().ok()?, key))
    }

    /// What the keys of a user's table start with. Kruh's own records are in no table.
    pub fn table_start(&self) -> Option<Self> {
        Some(Self(self.0.slice(..self.table_end()?)))
    }

    /// The SHA-1 of the table and key, unless the key names its own position.
    pub fn position(&self) -> Id {
        let is_placed = OwnRecord::PLACED.into_iter().any(|kind| self.is(kind));
        match self.0[1..].first_chunk() {
            Some(start) if is_placed => Id::from_top(u64::from_be_bytes(*start)),
            _ => Id::hash(&self.0),
        }
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    /// Where the user's key begins.
    fn table_end(&self) -> Option<usize> {
        let zero = self.0.iter().position(|&byte| byte == 0).filter(|_| self.is_users())?;
        Some(zero + 1)
    }
}

impl TryFrom<Bytes> for RecordKey {
    type Error = &'static str;

    fn try_from(bytes: Bytes) -> Result<Self, Self::Error> {
        if !(1..=Self::MAX_BYTES).contains(&bytes.len()) {
            return Err("a record's key is empty or too long");
        }
        Ok(Self(bytes))
    }
}

impl fmt::Debug for RecordKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

//! The keys by which records are placed on the ring.

use std::{cmp::Ordering, fmt, num::NonZeroU64};

use bytes::{Bytes, BytesMut};
use kruh_types::{compare::compare, is_name_byte};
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
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "Bytes")]
pub struct RecordKey {
    bytes: Bytes,
    /// The leading bits of the position, if they were worked out ahead. They take no part in comparisons.
    #[serde(skip)]
    known_top: Option<NonZeroU64>,
}

impl RecordKey {
    /// Room for a user's longest table and key, and for internal keys that embed them.
    const MAX_BYTES: usize = 4 * limits::KEY_BYTES;

    fn of(bytes: Bytes) -> Self {
        Self { bytes, known_top: None }
    }

    pub fn new(table: &TableName, key: &Key) -> Self {
        Self::of(table.qualify(key.bytes()).into())
    }

    /// [`Self::new`] for many keys, which then share one allocation, and are hashed only once.
    pub fn all_in<'a>(table: &TableName, keys: impl Iterator<Item = &'a Key> + Clone) -> Vec<Self> {
        let start = table.qualify(b"");
        let size = keys.clone().map(|key| start.len() + key.bytes().len()).sum();
        let mut buffer = BytesMut::with_capacity(size);
        let qualify = |key: &Key| {
            buffer.extend_from_slice(&start);
            buffer.extend_from_slice(key.bytes());
            let mut key = Self::of(buffer.split().freeze());
            key.known_top = NonZeroU64::new(key.position().top());
            key
        };
        keys.map(qualify).collect()
    }

    /// The position of [`Self::new`], without making that.
    pub fn position_in(table: &TableName, key: &Key) -> Id {
        Id::hash_parts(&[table.as_str().as_bytes(), &[0], key.bytes()])
    }

    /// A copy that shares no memory with the keys of its batch, and so may be kept for long.
    pub fn detached(&self) -> Self {
        Self::of(Bytes::copy_from_slice(&self.bytes))
    }

    /// What the keys of `table` start with. No record has this key.
    pub fn start_of(table: &TableName) -> Self {
        Self::of(table.qualify(b"").into())
    }

    /// The key of one of Kruh's own records.
    pub fn own(kind: OwnRecord, name: &[u8]) -> Self {
        Self::of([&[kind as u8], name].concat().into())
    }

    pub fn is(&self, kind: OwnRecord) -> bool {
        self.bytes[0] == kind as u8
    }

    pub fn is_users(&self) -> bool {
        is_name_byte(self.bytes[0])
    }

    pub fn is_in(&self, table: &TableName) -> bool {
        self.bytes
            .strip_prefix(table.as_str().as_bytes())
            .is_some_and(|rest| rest.starts_with(&[0]))
    }

    /// The key of a user's record within its table.
    pub fn users_key(&self) -> Option<Bytes> {
        Some(self.bytes.slice(self.table_end()?..))
    }

    /// The table and key of a user's record.
    pub fn split(&self) -> Option<(TableName, Bytes)> {
        let key = self.users_key()?;
        let table = &self.bytes[..self.bytes.len() - key.len() - 1];
        Some((std::str::from_utf8(table).ok()?.parse().ok()?, key))
    }

    /// What the keys of a user's table start with. Kruh's own records are in no table.
    pub fn table_start(&self) -> Option<Self> {
        Some(Self::of(self.bytes.slice(..self.table_end()?)))
    }

    /// The SHA-1 of the table and key, unless the key names its own position.
    pub fn position(&self) -> Id {
        let is_placed = OwnRecord::PLACED.into_iter().any(|kind| self.is(kind));
        match self.bytes[1..].first_chunk() {
            Some(start) if is_placed => Id::from_top(u64::from_be_bytes(*start)),
            _ => Id::hash(&self.bytes),
        }
    }

    /// The position without its trailing bits, which decide no shard and are not stored.
    pub fn coarse_position(&self) -> Id {
        Id::from_top(self.known_top.map_or_else(|| self.position().top(), NonZeroU64::get))
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Where the user's key begins.
    fn table_end(&self) -> Option<usize> {
        let zero = self.bytes.iter().position(|&byte| byte == 0).filter(|_| self.is_users())?;
        Some(zero + 1)
    }
}

impl PartialEq for RecordKey {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl Eq for RecordKey {}

impl Ord for RecordKey {
    fn cmp(&self, other: &Self) -> Ordering {
        compare(&self.bytes, &other.bytes)
    }
}

impl PartialOrd for RecordKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl TryFrom<Bytes> for RecordKey {
    type Error = &'static str;

    fn try_from(bytes: Bytes) -> Result<Self, Self::Error> {
        if !(1..=Self::MAX_BYTES).contains(&bytes.len()) {
            return Err("a record's key is empty or too long");
        }
        Ok(Self::of(bytes))
    }
}

impl fmt::Debug for RecordKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.bytes.fmt(f)
    }
}

#[test]
fn a_key_that_was_hashed_ahead_is_the_same_key_in_the_same_place() {
    let (table, key) = ("t".parse().unwrap(), Key::new(b"k").unwrap());
    let alone = RecordKey::new(&table, &key);
    let ahead = RecordKey::all_in(&table, [&key].into_iter()).remove(0);
    assert_eq!((&ahead, ahead.cmp(&alone)), (&alone, Ordering::Equal));
    assert_eq!(crate::codec::encode(&ahead), crate::codec::encode(alone.bytes()));
    assert_eq!(RecordKey::position_in(&table, &key), alone.position());
    let place = Id::from_top(Id::hash(b"t\0k").top());
    assert_eq!([ahead.coarse_position(), alone.coarse_position()], [place; 2]);
}

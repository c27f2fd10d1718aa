//! The keys by which records are placed on the ring.

use std::fmt;

use bytes::Bytes;
use kruh_types::is_name_byte;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    Id, Key, Prefix, TableName, codec,
    index::{IndexId, Span},
    limits,
};

/// What replication knows a record by: its table, a zero byte, and its key.
///
/// Kruh's own records start with a byte that no table's name can, which tells their kind.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Bytes")]
pub struct RecordKey(Bytes);

impl RecordKey {
    /// Room for a user's longest table and key, and for internal keys that embed them.
    const MAX_BYTES: usize = 4 * limits::KEY_BYTES;

    const PLAN: u8 = 0;
    const REGISTRATION: u8 = 1;
    const TRIE_NODE: u8 = 2;
    const CATALOG: u8 = 3;
    const GRANTS: u8 = 4;

    pub fn new(table: &TableName, key: &Key) -> Self {
        Self(table.qualify(key.bytes()).into())
    }

    pub fn plan(prefix: Prefix) -> Self {
        Self([&[Self::PLAN][..], &prefix.to_bytes()].concat().into())
    }

    /// The record of the indexes that a shard maintains. Its first half has the same one.
    pub fn registration(prefix: Prefix) -> Self {
        Self([&[Self::REGISTRATION][..], &prefix.span().start().to_be_bytes()].concat().into())
    }

    /// Labels are long and follow from users' data, so their hash must resist collisions.
    pub fn trie_node(index: IndexId, label: &Span) -> Self {
        Self([&Self::trie(index).0, &Sha256::digest(codec::encode(label))[..]].concat().into())
    }

    /// What the keys of an index's nodes start with. They sort by the index.
    pub fn trie(index: IndexId) -> Self {
        Self([&[Self::TRIE_NODE][..], &index.to_be_bytes()].concat().into())
    }

    pub fn catalog() -> Self {
        Self(Bytes::from_static(&[Self::CATALOG]))
    }

    /// The record that lists the valid tokens.
    pub fn grants() -> Self {
        Self(Bytes::from_static(&[Self::GRANTS]))
    }

    /// Whether it is one of Kruh's own records that any node may change.
    pub fn is_shared(&self) -> bool {
        matches!(self.0[..], [Self::CATALOG | Self::GRANTS])
    }

    pub fn is_plan(&self) -> bool {
        self.0[0] == Self::PLAN
    }

    pub fn is_users(&self) -> bool {
        is_name_byte(self.0[0])
    }

    /// The table and key of a user's record.
    pub fn split(&self) -> Option<(TableName, Bytes)> {
        let end = self.0.iter().position(|&byte| byte == 0).filter(|_| self.is_users())?;
        Some((std::str::from_utf8(&self.0[..end]).ok()?.parse().ok()?, self.0.slice(end + 1..)))
    }

    /// The SHA-1 of the table and key. A plan or registration lies at the start of its own shard.
    pub fn position(&self) -> Id {
        match (self.0[0], self.0[1..].first_chunk()) {
            (Self::PLAN | Self::REGISTRATION, Some(start)) => {
                Id::from_top(u64::from_be_bytes(*start))
            }
            _ => Id::hash(&self.0),
        }
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }
}

impl TryFrom<Bytes> for RecordKey {
    type Error = &'static str;

    fn try_from(bytes: Bytes) -> Result<Self, Self::Error> {
        let fits = (1..=Self::MAX_BYTES).contains(&bytes.len());
        fits.then_some(Self(bytes)).ok_or("a record's key is empty or too long")
    }
}

impl fmt::Debug for RecordKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

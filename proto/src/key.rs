//! Names of tables and records, valid by construction.

use std::{fmt, str::FromStr};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, Id, Prefix, limits};

/// A table's name, in lower case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TableName(String);

pub(crate) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-'
}

impl TableName {
    /// What every [`RecordKey`] of this table starts with, followed by `key`.
    pub fn qualify(&self, key: &[u8]) -> Vec<u8> {
        [self.0.as_bytes(), &[0], key].concat()
    }
}

impl TryFrom<String> for TableName {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        if (1..=limits::NAME_CHARS).contains(&name.len()) && name.bytes().all(is_name_byte) {
            return Ok(Self(name.to_ascii_lowercase()));
        }
        Err(Error::invalid(format!(
            "a table's name is 1 to {} letters, digits, '_' or '-'",
            limits::NAME_CHARS
        )))
    }
}

impl FromStr for TableName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A user's key.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Bytes")]
pub struct Key(Bytes);

impl Key {
    pub fn new(key: &[u8]) -> Result<Self, Error> {
        Bytes::copy_from_slice(key).try_into()
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }
}

impl TryFrom<Bytes> for Key {
    type Error = Error;

    fn try_from(key: Bytes) -> Result<Self, Error> {
        match key.len() {
            1..=limits::KEY_BYTES => Ok(Self(key)),
            length => Err(Error::invalid(format!(
                "a key has 1 to {} bytes, and this one has {length}",
                limits::KEY_BYTES
            ))),
        }
    }
}

/// What replication knows a record by: its table, a zero byte, and its key.
///
/// Kruh's own records use names that no user's table can have. The table with the empty name holds
/// each shard's plan.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Bytes")]
pub struct RecordKey(Bytes);

impl RecordKey {
    /// Room for a user's longest table and key, and for internal keys that embed them.
    const MAX_BYTES: usize = 4 * limits::KEY_BYTES;

    pub fn new(table: &TableName, key: &Key) -> Self {
        Self(table.qualify(&key.0).into())
    }

    pub fn plan(prefix: Prefix) -> Self {
        Self([&[0][..], &prefix.to_bytes()].concat().into())
    }

    pub fn is_users(&self) -> bool {
        is_name_byte(self.0[0])
    }

    /// The table and key of a user's record.
    pub fn split(&self) -> Option<(TableName, Bytes)> {
        let end = self.0.iter().position(|&byte| byte == 0).filter(|_| self.is_users())?;
        Some((std::str::from_utf8(&self.0[..end]).ok()?.parse().ok()?, self.0.slice(end + 1..)))
    }

    /// The SHA-1 of the table and key. A plan lies at the start of its own shard.
    pub fn position(&self) -> Id {
        match self.0.strip_prefix(&[0]).and_then(Prefix::from_bytes) {
            Some(prefix) => prefix.start(),
            None => Id::hash(&self.0),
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

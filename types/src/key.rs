//! Names of tables and records, valid by construction.

use std::{fmt, str::FromStr, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Error, limits};

/// A table's name, in lower case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TableName(Arc<str>);

/// Whether `byte` may be part of the name of a table or a host.
pub fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-'
}

impl TableName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// What the stored keys of this table start with, followed by `key`.
    pub fn qualify(&self, key: &[u8]) -> Vec<u8> {
        [self.0.as_bytes(), &[0], key].concat()
    }
}

impl TryFrom<String> for TableName {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        if (1..=limits::NAME_CHARS).contains(&name.len()) && name.bytes().all(is_name_byte) {
            return Ok(Self(name.to_ascii_lowercase().into()));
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

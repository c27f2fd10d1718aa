//! Records, and the timestamps that order them.

use std::{fmt, str::FromStr, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Error, ErrorKind, limits};

/// One keeper's term in one generation of a shard.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Epoch {
    pub generation: u64,
    pub round: u64,
}

/// The timestamp of a write. A key's version only grows, also through deletes.
///
/// A version is printed and parsed as three dot-separated integers, which compare left to right.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    epoch: Epoch,
    counter: u64,
}

impl Version {
    /// Below the version of any write.
    #[doc(hidden)]
    pub const ZERO: Self = Self::new(Epoch { generation: 0, round: 0 }, 0);

    #[doc(hidden)]
    pub const fn new(epoch: Epoch, counter: u64) -> Self {
        Self { epoch, counter }
    }

    #[doc(hidden)]
    pub const fn parts(self) -> (Epoch, u64) {
        (self.epoch, self.counter)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}.{}", self.epoch.generation, self.epoch.round, self.counter)
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// In formats for people, such as JSON, a version is its printed form.
impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            (self.epoch, self.counter).serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
        } else {
            Deserialize::deserialize(deserializer).map(|(epoch, counter)| Self { epoch, counter })
        }
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parts: Result<Vec<u64>, _> = text.splitn(4, '.').map(str::parse).collect();
        match parts.as_deref() {
            Ok(&[generation, round, counter]) => {
                Ok(Self::new(Epoch { generation, round }, counter))
            }
            _ => Err(Error::invalid("a version is three numbers with dots between, such as 2.1.7")),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    Tombstone,
    Value(Bytes),
}

impl Content {
    pub fn value(&self) -> Option<&Bytes> {
        match self {
            Self::Tombstone => None,
            Self::Value(value) => Some(value),
        }
    }

    pub fn size(&self) -> usize {
        self.value().map_or(0, Bytes::len)
    }

    pub fn check_size(&self) -> Result<(), Error> {
        self.value().map_or(Ok(()), |value| Self::check_value(value))
    }

    pub fn check_value(value: &[u8]) -> Result<(), Error> {
        if value.len() <= limits::VALUE_BYTES {
            return Ok(());
        }
        Err(limits::value_too_large())
    }
}

/// What a reader sees of a key that has a value.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Live {
    pub version: Version,
    pub value: Bytes,
    pub expires_ms: Option<u64>,
}

/// What must hold of a key for a write to go ahead.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Condition {
    /// The key has no value.
    Absent,
    /// The key has a value.
    Present,
    /// The key has the value that was written with this version.
    Version(Version),
    /// The key has had no value since its keeper was at this version. Only a transaction that writes can tell that.
    #[doc(hidden)]
    AbsentSince(Version),
}

impl Condition {
    #[doc(hidden)]
    pub fn holds(self, current: Option<Version>) -> bool {
        match self {
            Self::Absent => current.is_none(),
            Self::Present => current.is_some(),
            Self::Version(version) => current == Some(version),
            Self::AbsentSince(_) => false,
        }
    }

    /// The error for a condition that does not hold of a key at this version.
    #[doc(hidden)]
    pub fn failure(current: Option<Version>) -> Error {
        let found = match current {
            Some(version) => format!("the key is at version {version}"),
            None => "the key is absent".to_owned(),
        };
        Error::new(ErrorKind::ConditionFailed, format!("condition not met: {found}"))
    }
}

/// When a value expires. The nodes' clocks decide, so the client's does not matter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expiry {
    AfterMs(u64),
    /// In Unix time.
    AtMs(u64),
}

impl Expiry {
    pub fn after(ttl: Duration) -> Result<Self, Error> {
        match u64::try_from(ttl.as_millis()).unwrap_or(u64::MAX) {
            0 => Err(Error::invalid("a time to live is at least 1ms")),
            ttl_ms => Ok(Self::AfterMs(ttl_ms)),
        }
    }
}

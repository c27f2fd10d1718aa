//! Records as the members of a shard exchange them.

use kruh_proto::{Condition, Content, Epoch, Expiry, Live, RecordKey, Version};
use serde::{Deserialize, Serialize};

/// Of two records of one key, the one with the higher rank wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rank {
    /// The epoch of the keeper that last had it accepted.
    pub accepted: Epoch,
    pub version: Version,
}

/// What a member stores for a key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub rank: Rank,
    pub content: Content,
    /// When its keeper is to delete it, in Unix time.
    pub expires_ms: Option<u64>,
}

impl Record {
    pub fn stamp(&self) -> Stamp {
        let value_bytes = self.content.value().map(|value| value.len() as u32);
        Stamp { rank: self.rank, value_bytes, expires_ms: self.expires_ms }
    }

    pub fn into_live(self) -> Option<Live> {
        let Content::Value(value) = self.content else { return None };
        Some(Live { version: self.rank.version, value, expires_ms: self.expires_ms })
    }

    /// The same write, as the keeper of `epoch` has it accepted again.
    pub fn accepted_in(mut self, epoch: Epoch) -> Self {
        self.rank.accepted = epoch;
        self
    }
}

/// A record without its value: all that members need to compare their replicas.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub rank: Rank,
    /// `None` for a tombstone.
    pub value_bytes: Option<u32>,
    pub expires_ms: Option<u64>,
}

impl Stamp {
    /// The version that a reader sees, to whom a tombstone is no record.
    pub fn live_version(self) -> Option<Version> {
        self.value_bytes.map(|_| self.rank.version)
    }

    /// What a reader sees of the record, with an empty value in place of its own.
    pub fn without_value(self) -> Option<Live> {
        let version = self.live_version()?;
        Some(Live { version, value: Default::default(), expires_ms: self.expires_ms })
    }
}

/// A put or delete on its way to a keeper.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Write {
    pub key: RecordKey,
    pub content: Content,
    pub condition: Option<Condition>,
    pub expiry: Option<Expiry>,
}

impl Write {
    /// A write without a condition or an expiry.
    pub fn new(key: RecordKey, content: Content) -> Self {
        Self { key, content, condition: None, expiry: None }
    }

    pub fn only_if(self, condition: Condition) -> Self {
        Self { condition: Some(condition), ..self }
    }
}

/// The sum of the hashes of some records' keys and ranks.
pub type Digest = u128;

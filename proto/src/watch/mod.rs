//! Watches. A watcher holds a cursor for each part of the ring, and polls any node with them. What
//! nodes keep for a watcher only saves work, so the watcher loses nothing when they crash or a
//! shard moves.

mod follower;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::follower::{Change, Follower};
use crate::{Error, Key, Prefix, TableName, Version, codec::list};

/// The keys that are watched.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Topic {
    pub table: TableName,
    /// `None` for the whole table.
    pub prefix: Option<Key>,
}

/// How far a watcher has got in one part of the ring.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    pub part: Prefix,
    /// The watcher has had all that this version's keeper had chosen by then. `None` until the
    /// first listing ends.
    pub known: Option<Version>,
    pub listing: Option<Listing>,
    /// A listing must include even the values that the watcher should have already.
    pub wants_values: bool,
    /// There is more to fetch, whether or not anything is written.
    pub is_behind: bool,
}

/// A pass over all keys of a part, by position.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// The shard's last version when the listing began.
    pub began: Version,
    /// The leading bits of the position at which the listing goes on.
    pub next: u64,
}

/// Waits until there may be news.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Poll {
    /// Random, and the same for all polls of one watch.
    pub watch: u64,
    pub topic: Topic,
    /// The cursors cover the ring, in order.
    #[serde(deserialize_with = "list")]
    pub cursors: Vec<Cursor>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct News {
    #[serde(deserialize_with = "list")]
    pub updates: Vec<Update>,
    /// Why some part could not be asked.
    pub obstacle: Option<Error>,
}

/// What a keeper has for one cursor, or for a piece of its part.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Update {
    pub next: Cursor,
    /// The first and last position of a page of a listing. No other key there has a value.
    pub listed: Option<(u64, u64)>,
    #[serde(deserialize_with = "list")]
    pub entries: Vec<Entry>,
}

/// A key's current record.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub key: Key,
    pub version: Version,
    pub state: State,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum State {
    Deleted,
    /// The key has a value that is no newer than the cursor.
    Known,
    Value {
        value: Bytes,
        expires_ms: Option<u64>,
    },
}

impl Topic {
    pub fn new(table: TableName, prefix: &[u8]) -> Result<Self, Error> {
        let prefix = if prefix.is_empty() { None } else { Some(Key::new(prefix)?) };
        Ok(Self { table, prefix })
    }

    /// What the [keys of its records](crate::RecordKey) start with.
    pub fn qualified(&self) -> Bytes {
        self.table.qualify(self.prefix.as_ref().map_or(&[], |prefix| prefix.bytes())).into()
    }
}

impl Poll {
    const MAX_CURSORS: usize = 1 << 16;

    /// Refuses cursors that are too many, overlap or are out of order.
    pub fn check(&self) -> Result<(), Error> {
        if self.cursors.len() > Self::MAX_CURSORS {
            return Err(Error::invalid(format!(
                "a watch follows at most {} shards",
                Self::MAX_CURSORS
            )));
        }
        let is_before =
            |left: &Cursor, right: &Cursor| left.part.span().end() < right.part.span().start();
        if !self.cursors.is_sorted_by(is_before) {
            return Err(Error::invalid("the cursors of a watch overlap"));
        }
        Ok(())
    }

    /// The cursor for `piece`, which is one of the parts or lies within one.
    pub fn cursor(&self, piece: Prefix) -> Option<Cursor> {
        let start = *piece.span().start();
        let before = self.cursors.partition_point(|cursor| *cursor.part.span().start() <= start);
        let cursor = self.cursors[..before].last().filter(|cursor| cursor.part.covers(piece))?;
        Some(Cursor { part: piece, ..*cursor })
    }
}

impl Entry {
    /// What an entry is taken to cost besides its key and value.
    const OVERHEAD_BYTES: usize = 64;

    pub fn size(&self) -> usize {
        let value = if let State::Value { value, .. } = &self.state { value.len() } else { 0 };
        Self::OVERHEAD_BYTES + self.key.bytes().len() + value
    }
}

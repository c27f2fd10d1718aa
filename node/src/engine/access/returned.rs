//! What a query through an index remembers of its earlier pages, so that no row comes twice.
//!
//! A row that has been returned can be rewritten so that it lies ahead of the query again. The first
//! rows are remembered by their keys. Keeping all keys would grow without bound, so for the later
//! rows the query keeps one mark a shard: how far its keeper had come when they were fetched. A row
//! has moved since then only if its version is above the mark and its index entry's token is too.
//! A row that keeps its indexed value keeps its entry's token, so it is never left out.
//!
//! A row that moved after the mark is left out, since it may have come. Only a snapshot could tell.

use std::collections::BTreeMap;

use bytes::Bytes;
use kruh_messages::{
    Rank,
    engine::{Fetched, Stability},
    index::FencingToken,
};
use kruh_proto::{Epoch, Error, Prefix, Version, codec::list};
use serde::{Deserialize, Serialize};

/// The cursor travels with every page, so marks take over once its keys have this size.
const FIRST_KEYS_BYTES: usize = 256 << 10;
/// The cursor also has the keys of the rows that no mark can stand for, up to this size.
const MAX_KEYS_BYTES: usize = 4 << 20;
const KEY_OVERHEAD_BYTES: usize = 16;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Returned {
    /// The keys are in order.
    #[serde(deserialize_with = "list")]
    keys: Vec<Bytes>,
    /// The marks stand for the rows that were returned and are not in `keys`.
    marks: BTreeMap<Prefix, Mark>,
}

/// How far a shard's keeper had come.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Mark {
    issued: Version,
    token: FencingToken,
    /// The first epoch in which a row was fetched that may have had a write in doubt.
    doubted_in: Option<Epoch>,
}

/// How things stood when a row was fetched.
#[derive(Clone, Copy)]
pub(crate) struct Sighting {
    shard: Prefix,
    rank: Rank,
    mark: Mark,
    pub may_move_unmarked: bool,
}

impl Mark {
    fn earliest(self, other: Self) -> Self {
        Self {
            issued: self.issued.min(other.issued),
            token: self.token.min(other.token),
            doubted_in: self.doubted_in.into_iter().chain(other.doubted_in).min(),
        }
    }
}

impl Sighting {
    pub fn new(fetched: &Fetched, rank: Rank) -> Self {
        let (epoch, _) = fetched.issued.parts();
        let doubted_in = (fetched.stability == Stability::InDoubt).then_some(epoch);
        Self {
            shard: fetched.shard,
            rank,
            mark: Mark { issued: fetched.issued, token: fetched.token, doubted_in },
            may_move_unmarked: fetched.stability == Stability::Movable,
        }
    }
}

impl Returned {
    pub fn has_key(&self, key: &Bytes) -> bool {
        self.keys.binary_search(key).is_ok()
    }

    /// The highest token that the row's entry can have if the row has stayed in its place. `None` if
    /// it is certain that the row has not been returned under a mark.
    pub fn token_to_check(&self, row: Sighting) -> Result<Option<FencingToken>, Error> {
        let shards = row.shard.ancestors().chain([row.shard]);
        let marks = shards.filter_map(|shard| self.marks.get(&shard).copied());
        let Some(mark) = marks.reduce(Mark::earliest) else { return Ok(None) };
        // A write in doubt has its entry from before the mark, and a later keeper may choose it.
        if mark.doubted_in.is_some_and(|epoch| row.rank.accepted > epoch) {
            return Err(Error::unavailable(
                "a shard changed its keeper half-way through the query; run it again",
            ));
        }
        Ok((row.rank.version > mark.issued).then_some(mark.token))
    }

    /// Remembers rows that come in the order of one index.
    pub fn add_rows(&mut self, rows: Vec<(Bytes, Sighting)>) -> Result<(), Error> {
        let mut keys = Vec::new();
        let mut bytes = self.keys_bytes();
        for (key, row) in rows {
            if bytes < FIRST_KEYS_BYTES || row.may_move_unmarked {
                bytes += key.len() + KEY_OVERHEAD_BYTES;
                keys.push(key);
            } else {
                let mark = self.marks.entry(row.shard).or_insert(row.mark);
                *mark = mark.earliest(row.mark);
            }
        }
        self.add_keys(keys)
    }

    pub fn add_keys(&mut self, keys: Vec<Bytes>) -> Result<(), Error> {
        self.keys.extend(keys);
        self.keys.sort();
        if self.keys_bytes() > MAX_KEYS_BYTES {
            return Err(Error::unavailable(format!(
                "the query would have to remember over {} MiB of keys to give no row twice; \
                 ask for fewer rows at a time",
                MAX_KEYS_BYTES >> 20
            )));
        }
        Ok(())
    }

    fn keys_bytes(&self) -> usize {
        self.keys.iter().map(|key| key.len() + KEY_OVERHEAD_BYTES).sum()
    }
}

//! The keys and values of data format 2. Values are the codec's encoding of their
//! [forms](super::forms).
//!
//! | Space | Key | Value |
//! |---|---|---|
//! | state | `i` | the seed of the identity key |
//! | | `f` | the id that this node has given up, if it had another |
//! | | `c` | the membership: a cluster, or the addresses through which to join one |
//! | | `n` | remembered peers, and this node with the address at which they know it |
//! | | `j` | the addresses that the node had for joining |
//! | | `h` | the progress: the last start, and the number of commits |
//! | | `e` | the progress at the end of each earlier start |
//! | | `w` | the progress that this node has witnessed at each peer |
//! | | `a` | the recoveries attended |
//! | | `s` prefix | a replica's shard, promised round and purge floor |
//! | | `t` prefix bucket | the bucket's sums at the last checkpoint; absent when it was empty |
//! | | `u` number | one commit's changes to the buckets since then, in the [trail](super::trail) |
//! | | `m` prefix | the mark: the last generation installed |
//! | stamps | position key | the record's stamp |
//! | rows | key | for a record with a value: its position (not encoded), a [`RowHeader`], and a small value as it is |
//! | | `ff` key | for the tombstone of a user's key: nothing |
//! | values | number | a large value as it is |
//!
//! A prefix takes 9 bytes. A position is its leading 8. Rows serve gets and ranges, which meet no
//! tombstone among them. Stamps let repair and moves read one shard without its values. Each large
//! value gets a higher number than the last, so the store need not merge it with others.

use std::{io, ops::Range};

use bytes::Bytes;
use kruh_messages::Rank;
use kruh_proto::{Id, Prefix, RecordKey, codec};
use kruh_store::{Batch, Cursor, Space, View};
use serde::de::DeserializeOwned;
use smallvec::SmallVec;

use super::{Form, Stored};

pub const STATE: Space = 0;
pub const STAMPS: Space = 1;
pub const ROWS: Space = 2;
pub const VALUES: Space = 3;

/// A value above this size lies apart from its row. Reading it takes a second search, which costs
/// little beside its bytes.
pub const SMALL_VALUE_BYTES: usize = 16 << 10;

pub const IDENTITY: &[u8] = b"i";
pub const FORMER_ID: &[u8] = b"f";
pub const MEMBERSHIP: &[u8] = b"c";
pub const PEERS: &[u8] = b"n";
pub const SPONSORS: &[u8] = b"j";
pub const PROGRESS: &[u8] = b"h";
pub const EARLIER_STARTS: &[u8] = b"e";
pub const WITNESSED: &[u8] = b"w";
pub const ATTENDED: &[u8] = b"a";
pub const REPLICAS: &[u8] = b"s";
const BUCKETS: &[u8] = b"t";
pub const TRAIL: &[u8] = b"u";
pub const MARKS: &[u8] = b"m";
/// No record's key starts with this byte.
pub const TOMBSTONES: &[u8] = b"\xff";

/// About the size of a value in the state, a stamp, or a row without its value.
pub const TYPICAL_BYTES: usize = 24;

/// A number that rises with each start of the node, and a counter within that start.
pub type ValueNumber = (u64, u64);

/// The rank, the expiry, and the number of the value if that is large.
pub type RowHeader = (Form<Rank>, Option<u64>, Option<ValueNumber>);

/// Changes to the node's state. `None` removes a key.
#[derive(Default)]
pub struct Changes(Vec<(Vec<u8>, Option<Bytes>)>);

impl Changes {
    pub(super) fn of(key: &[u8], value: Bytes) -> Self {
        Self(vec![(key.to_vec(), Some(value))])
    }

    pub(super) fn set(&mut self, key: Vec<u8>, value: Option<Bytes>) {
        self.0.push((key, value));
    }

    pub fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add_to(self, batch: &mut Batch) {
        for (key, value) in self.0 {
            // These are written without a look at the old value, so the store must assume one.
            let replaced_bytes = value.as_ref().map_or(TYPICAL_BYTES, Bytes::len);
            batch.set(STATE, &key, value.as_deref(), Some(replaced_bytes));
        }
    }
}

impl From<Changes> for Batch {
    fn from(changes: Changes) -> Self {
        let mut batch = Self::default();
        changes.add_to(&mut batch);
        batch
    }
}

pub fn replica(prefix: Prefix) -> Vec<u8> {
    [REPLICAS, &prefix.to_bytes()].concat()
}

pub fn buckets(prefix: Prefix) -> Vec<u8> {
    [BUCKETS, &prefix.to_bytes()].concat()
}

pub fn bucket(prefix: Prefix, index: u8) -> Vec<u8> {
    [BUCKETS, &prefix.to_bytes(), &[index]].concat()
}

pub fn trail(number: u64) -> Vec<u8> {
    [TRAIL, &number.to_be_bytes()].concat()
}

pub fn mark(prefix: Prefix) -> Vec<u8> {
    [MARKS, &prefix.to_bytes()].concat()
}

pub fn parse_mark(key: &[u8]) -> io::Result<Prefix> {
    Prefix::from_bytes(&key[MARKS.len()..]).ok_or_else(|| damaged("a mark's prefix"))
}

/// Each write makes two of these, so a short one takes no allocation.
pub fn stamp(position: Id, key: &RecordKey) -> SmallVec<[u8; 64]> {
    let mut bytes = SmallVec::from_slice(&position.top().to_be_bytes());
    bytes.extend_from_slice(key.bytes());
    bytes
}

/// The keys of the stamps whose leading bits of position are `first` to `last`.
pub fn stamps(first: u64, last: u64) -> Range<Vec<u8>> {
    first.to_be_bytes().to_vec()..[&last.to_be_bytes(), TOMBSTONES].concat()
}

pub fn parse_stamp(key: &[u8]) -> io::Result<(Id, RecordKey)> {
    let (position, key) = split_position(key)?;
    Ok((position, parse_key(key)?))
}

pub fn parse_key(key: &[u8]) -> io::Result<RecordKey> {
    Bytes::copy_from_slice(key).try_into().map_err(damaged)
}

/// `key` is a record's key, or a bound on such keys.
pub fn tombstone(key: &[u8]) -> Vec<u8> {
    [TOMBSTONES, key].concat()
}

/// Makes `buffer` hold the part of a row that comes before its small value.
pub fn write_row_start(buffer: &mut Vec<u8>, position: Id, header: &RowHeader) {
    buffer.clear();
    buffer.extend_from_slice(&position.top().to_be_bytes());
    buffer.extend_from_slice(&codec::Short::of(header));
}

/// Takes a position off the front. Only its leading 64 bits are kept, which decide the shard.
pub fn split_position(bytes: &[u8]) -> io::Result<(Id, &[u8])> {
    let (top, rest) = bytes.split_first_chunk().ok_or_else(|| damaged("a position"))?;
    Ok((Id::from_top(u64::from_be_bytes(*top)), rest))
}

/// The header of a row, and its value if that is small.
pub fn parse_row(row: &[u8]) -> io::Result<(RowHeader, &[u8])> {
    let (_, rest) = split_position(row)?;
    let (header, length) = codec::decode_front(rest).map_err(damaged)?;
    Ok((header, &rest[length..]))
}

pub fn value((start, counter): ValueNumber) -> Vec<u8> {
    [start.to_be_bytes(), counter.to_be_bytes()].concat()
}

pub fn read_value(view: &View, number: ValueNumber) -> io::Result<Bytes> {
    view.get(VALUES, &value(number))?.ok_or_else(|| damaged("a large value is missing"))
}

/// The keys that start with `prefix`, which has some byte below 0xff.
pub fn starting_with(prefix: &[u8]) -> Range<Vec<u8>> {
    let last = prefix.iter().rposition(|&byte| byte < u8::MAX).expect("a key starts with a letter");
    prefix.to_vec()..[&prefix[..last], &[prefix[last] + 1]].concat()
}

/// The entries of the node's state whose keys start with `prefix`.
pub fn state(view: &View, prefix: &[u8]) -> Cursor {
    view.range(STATE, starting_with(prefix), false)
}

/// Reads one value of the node's state.
pub fn read<T: Stored>(view: &View, key: &[u8]) -> io::Result<Option<T>> {
    view.get(STATE, key)?.map(|bytes| T::from_stored(&bytes)).transpose()
}

/// Decodes a value that is its own form.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    codec::decode(bytes).map_err(damaged)
}

pub fn damaged(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("damaged data: {what}"))
}

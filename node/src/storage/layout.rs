//! The keys and values of data format 2. Values are the codec's encoding of their
//! [forms](super::forms). Format 1 lacked the keys `h`, `e` and `w`, which may be absent.
//!
//! | Key | Value |
//! |---|---|
//! | `i` | the seed of the identity key |
//! | `c` | the membership: a cluster, or the addresses through which to join one |
//! | `n` | remembered peers, and this node with the address at which they know it |
//! | `h` | the progress: the last start, and the number of commits |
//! | `e` | the progress at the end of each earlier start |
//! | `w` | the progress that this node has witnessed at each peer |
//! | `a` | the recoveries attended |
//! | `s` prefix | a replica's shard and promised round |
//! | `t` prefix bucket | the bucket's sums, unless the digest log has later ones; absent when it is empty |
//! | `u` slot | a step of the [digest log](super::digest_log) |
//! | `m` prefix | the mark: the last generation installed |
//! | `p` position key | the record's stamp |
//! | `r` key | its position (not encoded), then the record |
//!
//! A prefix takes 9 bytes. A position is its leading 8. `r` serves ranges, and `p` lets repair and
//! moves read one shard without its values.

use std::{io, ops::Range};

use bytes::Bytes;
use kruh_messages::{Rank, Record};
use kruh_proto::{Id, Prefix, RecordKey, codec};
use serde::de::DeserializeOwned;

use super::Stored;
use crate::platform::{Entries, View};

pub const IDENTITY: &[u8] = b"i";
pub const MEMBERSHIP: &[u8] = b"c";
pub const PEERS: &[u8] = b"n";
pub const PROGRESS: &[u8] = b"h";
pub const EARLIER_STARTS: &[u8] = b"e";
pub const WITNESSED: &[u8] = b"w";
pub const ATTENDED: &[u8] = b"a";
pub const REPLICAS: &[u8] = b"s";
pub const BUCKETS: &[u8] = b"t";
pub const DIGEST_LOG: &[u8] = b"u";
pub const MARKS: &[u8] = b"m";
const STAMPS: &[u8] = b"p";
const RECORDS: &[u8] = b"r";

pub fn replica(prefix: Prefix) -> Vec<u8> {
    [REPLICAS, &prefix.to_bytes()].concat()
}

pub fn buckets(prefix: Prefix) -> Vec<u8> {
    [BUCKETS, &prefix.to_bytes()].concat()
}

pub fn bucket(prefix: Prefix, index: u8) -> Vec<u8> {
    [BUCKETS, &prefix.to_bytes(), &[index]].concat()
}

pub fn mark(prefix: Prefix) -> Vec<u8> {
    [MARKS, &prefix.to_bytes()].concat()
}

pub fn parse_mark(key: &[u8]) -> io::Result<Prefix> {
    Prefix::from_bytes(&key[MARKS.len()..]).ok_or_else(|| damaged("a mark's prefix"))
}

pub fn stamp(position: Id, key: &RecordKey) -> Vec<u8> {
    [STAMPS, &position.top().to_be_bytes(), key.bytes()].concat()
}

/// The keys of the stamps whose leading bits of position are `first` to `last`.
pub fn stamps(first: u64, last: u64) -> Range<Vec<u8>> {
    let key_at = |top: u64| [STAMPS, &top.to_be_bytes()].concat();
    key_at(first)..starting_with(&key_at(last)).end
}

pub fn parse_stamp(key: &[u8]) -> io::Result<(Id, RecordKey)> {
    let (position, key) = split_position(&key[STAMPS.len()..])?;
    Ok((position, Bytes::copy_from_slice(key).try_into().map_err(damaged)?))
}

/// `key` is a record's key, or a bound on such keys.
pub fn record(key: &[u8]) -> Vec<u8> {
    [RECORDS, key].concat()
}

/// Whether a key of the disk is that of a record. All others have small values.
pub fn is_record(key: &[u8]) -> bool {
    key.starts_with(RECORDS)
}

pub fn parse_record(key: &[u8]) -> io::Result<RecordKey> {
    Bytes::copy_from_slice(&key[RECORDS.len()..]).try_into().map_err(damaged)
}

pub fn record_value(position: Id, record: &Record) -> Bytes {
    codec::encode(&(position.top().to_be_bytes(), record.to_form()))
}

/// Takes a position off the front. Only its leading 64 bits are kept, which decide the shard.
pub fn split_position(bytes: &[u8]) -> io::Result<(Id, &[u8])> {
    let (top, rest) = bytes.split_first_chunk().ok_or_else(|| damaged("a position"))?;
    Ok((Id::from_top(u64::from_be_bytes(*top)), rest))
}

/// A stored record whose value is not copied.
pub struct InPlace<'a> {
    pub rank: Rank,
    pub value: Option<&'a [u8]>,
    pub expires_ms: Option<u64>,
}

pub fn parse_in_place(record: &[u8]) -> io::Result<InPlace<'_>> {
    let (rank, value, expires_ms) = codec::decode(record).map_err(damaged)?;
    Ok(InPlace { rank: Rank::from_form(rank)?, value, expires_ms })
}

/// The keys that start with `prefix`, which has some byte below 0xff.
pub fn starting_with(prefix: &[u8]) -> Range<Vec<u8>> {
    let last = prefix.iter().rposition(|&byte| byte < u8::MAX).expect("a key starts with a letter");
    prefix.to_vec()..[&prefix[..last], &[prefix[last] + 1]].concat()
}

pub fn entries(view: &dyn View, keys: Range<Vec<u8>>) -> Entries<'_> {
    if keys.is_empty() { Box::new(std::iter::empty()) } else { view.range(keys) }
}

pub fn read<T: Stored>(view: &dyn View, key: &[u8]) -> io::Result<Option<T>> {
    view.get(key)?.map(|bytes| T::from_stored(&bytes)).transpose()
}

/// Decodes a value that is its own form.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    codec::decode(bytes).map_err(damaged)
}

pub fn damaged(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("damaged data: {what}"))
}

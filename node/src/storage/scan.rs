//! A pass over a table's rows, which lends each from where the store has it.

use std::io;

use bytes::{Bytes, BytesMut};
use kruh_messages::Rank;
use kruh_proto::{Place, Prefix, Scalar, Version, query::Row};
use kruh_store::{Cursor, View, damaged_keys, describe_damage};

use super::{Stored, layout};

pub(crate) struct Scan<'a> {
    view: &'a View,
    cursor: Cursor,
    /// What comes before the user's key in a record's key.
    table: Vec<u8>,
    covered: &'a [Prefix],
    /// The current row's value, if that is large.
    large_value: Bytes,
}

/// A record with a value, which is still borrowed from the store.
pub(crate) struct LiveInPlace<'a> {
    pub version: Version,
    pub value: &'a [u8],
    pub expires_ms: Option<u64>,
}

impl<'a> Scan<'a> {
    pub(super) fn new(
        view: &'a View,
        cursor: Cursor,
        table: Vec<u8>,
        covered: &'a [Prefix],
    ) -> Self {
        Self { view, cursor, table, covered, large_value: Bytes::new() }
    }

    /// The next key, and its record unless that lies outside the covered parts of the ring.
    pub fn step(&mut self) -> io::Result<Option<(&[u8], Option<LiveInPlace<'_>>)>> {
        let step = self.cursor.step().map_err(|error| name_damaged_keys(error, &self.table))?;
        let Some((key, row)) = step else { return Ok(None) };
        let key = &key[self.table.len()..];
        let (position, _) = layout::split_position(row)?;
        let before =
            self.covered.partition_point(|prefix| *prefix.span().start() <= position.top());
        if !self.covered[..before].last().is_some_and(|prefix| prefix.contains(position)) {
            return Ok(Some((key, None)));
        }
        let ((rank, expires_ms, number), mut value) = layout::parse_row(row)?;
        if let Some(number) = number {
            self.large_value = layout::read_value(self.view, number).map_err(|error| {
                describe_damage(error, format_args!("in the value of {}", quoted(key)))
            })?;
            value = &self.large_value;
        }
        Ok(Some((
            key,
            Some(LiveInPlace { version: Rank::from_form(rank)?.version, value, expires_ms }),
        )))
    }
}

/// With these keys, a user can read what lies on both sides of the damage.
fn name_damaged_keys(error: io::Error, table: &[u8]) -> io::Error {
    let Some(keys) = damaged_keys(&error) else { return error };
    let first = keys.start().strip_prefix(table).map_or("the first".to_owned(), quoted);
    let last = keys.end().strip_prefix(table).map_or("the last".to_owned(), quoted);
    describe_damage(error, format_args!("among the keys from {first} to {last}"))
}

fn quoted(key: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(key))
}

impl LiveInPlace<'_> {
    /// Copies the record out of the store, into `buffer`.
    pub fn to_row(&self, key: &[u8], buffer: &mut BytesMut) -> Row {
        buffer.reserve(key.len() + self.value.len());
        buffer.extend_from_slice(key);
        buffer.extend_from_slice(self.value);
        let mut value = buffer.split().freeze();
        let place = Place { value: Scalar::Null, key: value.split_to(key.len()) };
        Row { place, value, version: self.version, expires_ms: self.expires_ms }
    }
}

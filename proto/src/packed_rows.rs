//! A page's rows as one run of bytes, which a node fills straight from its store and passes on as it is.
//!
//! Each row is a header, its key and its value. The header has what the row is sorted by, its version, its
//! expiry, and the two lengths.

use bytes::{Buf, Bytes};
use kruh_types::Place;
use serde::{Deserialize, Serialize};

use crate::{Error, Scalar, Version, codec, limits, query::Row};

/// About the size of a row's header.
const HEADER_BYTES: usize = 16;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PackedRows(Bytes);

pub struct RowPacker(Vec<u8>);

impl PackedRows {
    pub fn pack(rows: &[Row]) -> Self {
        let size = |row: &Row| HEADER_BYTES + row.place.key.len() + row.value.len();
        let mut packer = RowPacker::with_capacity(rows.iter().map(size).sum());
        for Row { place, value, version, expires_ms } in rows {
            packer.push(&place.value, &place.key, value, *version, *expires_ms);
        }
        packer.finish()
    }

    /// The rows share the page's memory.
    pub fn unpack(self) -> Result<Vec<Row>, Error> {
        let damaged = || Error::unavailable("the rows of a page are damaged");
        let Self(mut bytes) = self;
        let mut rows = Vec::new();
        while !bytes.is_empty() {
            let (header, header_bytes) = codec::decode_front(&bytes).map_err(|_| damaged())?;
            let (sorted_by, version, expires_ms, key_bytes, value_bytes): (_, _, _, usize, usize) =
                header;
            bytes.advance(header_bytes);
            if key_bytes.saturating_add(value_bytes) > bytes.len()
                || rows.len() == limits::LIST_ELEMENTS
            {
                return Err(damaged());
            }
            let place = Place { value: sorted_by, key: bytes.split_to(key_bytes) };
            rows.push(Row { place, value: bytes.split_to(value_bytes), version, expires_ms });
        }
        Ok(rows)
    }
}

impl RowPacker {
    pub fn with_capacity(bytes: usize) -> Self {
        Self(Vec::with_capacity(bytes))
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn push(
        &mut self,
        sorted_by: &Scalar,
        key: &[u8],
        value: &[u8],
        version: Version,
        expires_ms: Option<u64>,
    ) {
        codec::encode_into(&(sorted_by, version, expires_ms, key.len(), value.len()), &mut self.0);
        self.0.extend_from_slice(key);
        self.0.extend_from_slice(value);
    }

    pub fn finish(self) -> PackedRows {
        PackedRows(self.0.into())
    }
}

#[test]
fn rows_come_back_as_they_were_and_a_cut_row_is_an_error() {
    let row = |value, key: &'static str, expires_ms| Row {
        place: Place { value, key: key.into() },
        value: key.repeat(300).into(),
        version: Version::ZERO,
        expires_ms,
    };
    let rows = [row(Scalar::Null, "a", None), row(Scalar::Text("text".into()), "bc", Some(7))];
    let PackedRows(bytes) = PackedRows::pack(&rows);
    let first_bytes = PackedRows::pack(&rows[..1]).0.len();
    assert_eq!(PackedRows(bytes.clone()).unpack().unwrap(), rows);
    for length in (1..bytes.len()).filter(|length| *length != first_bytes) {
        assert!(PackedRows(bytes.slice(..length)).unpack().is_err());
    }
}

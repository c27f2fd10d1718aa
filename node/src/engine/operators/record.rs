//! Whole records as the rows of an answer. The value comes last, as it is, so a packed record is taken apart
//! without a copy, and one that was packed without its value can be given it later.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kruh_proto::{Error, Place, Scalar, Version, codec, query::Row};
use kruh_sql::plan::misfit;

use crate::storage::LiveInPlace;

pub(crate) fn pack(record: &Row, sorted_by: &Scalar, buffer: &mut BytesMut) -> Bytes {
    let live = LiveInPlace {
        version: record.version,
        value: &record.value,
        expires_ms: record.expires_ms,
    };
    pack_in_place(&record.place.key, &live, sorted_by, buffer)
}

/// Packs a record straight from the store's bytes.
pub(crate) fn pack_in_place(
    key: &[u8],
    live: &LiveInPlace,
    sorted_by: &Scalar,
    buffer: &mut BytesMut,
) -> Bytes {
    let header = (sorted_by, live.version, live.expires_ms, key.len());
    codec::encode_into(&header, &mut buffer.writer());
    buffer.extend_from_slice(key);
    buffer.extend_from_slice(live.value);
    buffer.split().freeze()
}

pub(crate) fn unpack(mut packed: Bytes) -> Result<Row, Error> {
    let (header, header_bytes) = codec::decode_front(&packed).map_err(|_| misfit())?;
    let (sorted_by, version, expires_ms, key_bytes): (Scalar, Version, Option<u64>, usize) = header;
    packed.advance(header_bytes);
    if key_bytes > packed.len() {
        return Err(misfit());
    }
    let key = packed.split_to(key_bytes);
    Ok(Row { place: Place { value: sorted_by, key }, value: packed, version, expires_ms })
}

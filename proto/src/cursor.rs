//! The cursor with which users resume a range by a column: a row's place, and a checksum.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use kruh_types::Place;
use sha2::{Digest, Sha256};

use crate::{Error, codec};

const CHECKSUM_BYTES: usize = 4;

/// The text is safe in a URL and in a shell. `by` is what the range is ordered by.
pub fn format_cursor(by: &str, place: &Place) -> String {
    let encoded = codec::encode(place);
    BASE64_URL_SAFE_NO_PAD.encode([&encoded[..], &checksum(by, &encoded)].concat())
}

pub fn parse_cursor(by: &str, text: &str) -> Result<Place, Error> {
    let damaged = || {
        Error::invalid(
            "the cursor is damaged, or is from a range by another column; give the \"cursor\" of \
             a record, unchanged",
        )
    };
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).map_err(|_| damaged())?;
    match bytes.split_last_chunk() {
        Some((encoded, sum)) if *sum == checksum(by, encoded) => {
            codec::decode(encoded).map_err(|_| damaged())
        }
        _ => Err(damaged()),
    }
}

/// The checksum covers `by`, since a place means nothing in another order.
fn checksum(by: &str, encoded: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let digest = Sha256::new().chain_update(by.to_ascii_lowercase()).chain_update(encoded);
    *digest.finalize().first_chunk().expect("a digest is longer than a checksum")
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::Scalar;

    #[test]
    fn a_cursor_gives_its_place_back_or_is_refused() {
        let binary = Bytes::from_static(b"\0\xff");
        for value in [Scalar::Integer(i64::MAX), Scalar::Real(0.1), Scalar::Text(binary.clone())] {
            let place = Place { value, key: binary.clone() };
            let cursor = format_cursor("n", &place);
            assert_eq!(parse_cursor("N", &cursor), Ok(place));
            assert!(parse_cursor("m", &cursor).is_err());
            for at in 0..cursor.len() {
                let other = if &cursor[at..=at] == "A" { "B" } else { "A" };
                let changed = [&cursor[..at], other, &cursor[at + 1..]].concat();
                assert!(parse_cursor("n", &changed).is_err(), "{changed}");
                assert!(parse_cursor("n", &cursor[..at]).is_err(), "{at}");
            }
        }
    }
}

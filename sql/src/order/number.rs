//! Numbers as bytes that sort as the numbers do. Equal numbers have equal bytes, whether they are
//! integers or reals, and no number's bytes start with another's.
//!
//! | Part | Bytes |
//! |---|---|
//! | floor | 8: the nearest real at or below the number, with its bits in order |
//! | rest, if below 65,535 | 2: how far an integer lies above its floor |
//! | any larger rest | `ff ff`, one byte for its length, and the rest itself |

use dashu_int::{IBig, UBig};
use kruh_types::Scalar;

const FLOOR_BYTES: usize = 8;
const LONG_REST: u16 = u16::MAX;
const SIGN_BIT: u64 = 1 << 63;

/// Appends the bytes of `number`, which must not be null or text.
pub fn push_number(number: &Scalar, bytes: &mut Vec<u8>) {
    let (floor, ceiling) = number.enclosure().expect("the value is a number");
    // Adding zero turns -0 into 0.
    let bits = (floor + 0.0).to_bits();
    let ordered = if bits & SIGN_BIT == 0 { bits | SIGN_BIT } else { !bits };
    bytes.extend(ordered.to_be_bytes());

    let rest = match number.exact_integer() {
        Some(integer) if floor != ceiling => {
            let floor = IBig::try_from(floor).expect("an integer's floor is finite");
            UBig::try_from(integer - floor).expect("a floor is not above its integer")
        }
        _ => UBig::ZERO,
    };
    match u16::try_from(&rest) {
        Ok(short) if short < LONG_REST => bytes.extend(short.to_be_bytes()),
        _ => {
            let long = rest.to_be_bytes();
            bytes.extend(LONG_REST.to_be_bytes());
            bytes.push(long.len().try_into().expect("no integer has more than 128 bytes"));
            bytes.extend(long);
        }
    }
}

/// The length of the number that `bytes` start with.
pub(super) fn length(bytes: &[u8]) -> Option<usize> {
    match bytes.get(FLOOR_BYTES..)? {
        [0xff, 0xff, rest_bytes, ..] => Some(FLOOR_BYTES + 3 + usize::from(*rest_bytes)),
        _ => Some(FLOOR_BYTES + 2),
    }
}

/// The reals that enclose the number that `bytes` start with.
pub(super) fn enclosure(bytes: &[u8]) -> Option<(f64, f64)> {
    let (ordered, rest) = bytes.split_first_chunk::<FLOOR_BYTES>()?;
    let ordered = u64::from_be_bytes(*ordered);
    let floor = f64::from_bits(if ordered & SIGN_BIT == 0 { !ordered } else { ordered ^ SIGN_BIT });
    let ceiling = if rest.starts_with(&[0, 0]) { floor } else { floor.next_up() };
    Some((floor, ceiling))
}

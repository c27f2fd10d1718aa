//! Values as bytes that compare as the values do. Rows are joined, grouped and sorted by these.
//!
//! No key is the start of another, so the keys of several values can simply follow each other.

use kruh_types::Scalar;

use super::number::push_number;
use crate::Direction;

const NULL_FIRST: u8 = 0;
const NUMBER: u8 = 1;
const TEXT: u8 = 2;
const NULL_LAST: u8 = 3;

pub fn of(values: &[Scalar]) -> Vec<u8> {
    let mut key = Vec::with_capacity(16 * values.len());
    values.iter().for_each(|value| push(&mut key, value));
    key
}

pub fn push(key: &mut Vec<u8>, value: &Scalar) {
    push_directed(key, value, Direction::default());
}

pub fn push_directed(key: &mut Vec<u8>, value: &Scalar, direction: Direction) {
    let start = key.len();
    match *value {
        Scalar::Null => key.push(if direction.nulls_are_largest { NULL_LAST } else { NULL_FIRST }),
        Scalar::Integer(_) | Scalar::BigInteger(_) | Scalar::Real(_) => {
            key.push(NUMBER);
            push_number(value, key);
        }
        Scalar::Boolean(truth) => {
            return push_directed(key, &Scalar::Integer(truth.into()), direction);
        }
        Scalar::Text(ref text) | Scalar::Json(ref text) => {
            key.push(TEXT);
            for part in text.split(|&byte| byte == 0) {
                key.extend(part);
                key.extend([0, 1]);
            }
            // The last part is followed by the end, which sorts before a zero byte.
            key.pop();
            key.push(0);
        }
    }
    if direction.descends {
        for byte in &mut key[start..] {
            *byte = !*byte;
        }
    }
}

/// Appends what tells a row from all others, so that [`identity`] finds it again.
pub fn push_identity<'a>(key: &mut Vec<u8>, values: impl IntoIterator<Item = &'a Scalar>) {
    let start = key.len();
    for value in values {
        push(key, value);
    }
    key.extend(((key.len() - start) as u32).to_be_bytes());
}

pub fn identity(key: &[u8]) -> &[u8] {
    let Some((front, length)) = key.split_last_chunk() else { return key };
    &front[front.len().saturating_sub(u32::from_be_bytes(*length) as usize)..]
}

#[cfg(test)]
mod tests {
    use kruh_types::Scalar::{Integer, Null, Real, Text};

    use super::*;

    #[test]
    fn keys_compare_as_their_values_do_whatever_follows_them() {
        let mut values = vec![Null, Real(-1e300), Real(-0.0), Real(0.5), Real(2_f64.powi(63))];
        for integer in [i64::MIN, i64::MIN + 1, -1, 0, 1 << 53, (1 << 53) + 1, i64::MAX] {
            values.extend([Integer(integer), Real(integer as f64)]);
        }
        for integer in [i128::MIN + 1, u64::MAX as i128 - 1, u64::MAX.into(), 1 << 100, i128::MAX] {
            values.extend([Scalar::integer(integer.into()), Real(integer as f64)]);
        }
        values.extend([Real(f64::NEG_INFINITY), Real(f64::INFINITY)]);
        values
            .extend(["", "\0", "\0\0", "\0\u{1}", "a", "a\0", "ab"].map(|text| Text(text.into())));
        for descends in [false, true] {
            let key = |value: &Scalar, follower: &[u8]| {
                let mut key = Vec::new();
                push_directed(&mut key, value, Direction { descends, nulls_are_largest: false });
                [&key, follower].concat()
            };
            for (left, right) in values.iter().flat_map(|a| values.iter().map(move |b| (a, b))) {
                let wanted = if descends { right.cmp(left) } else { left.cmp(right) };
                assert_eq!(key(left, &[]).cmp(&key(right, &[])), wanted, "{left:?} {right:?}");
                assert!(wanted.is_ge() || key(left, &[255]) < key(right, &[0]));
            }
        }
    }
}

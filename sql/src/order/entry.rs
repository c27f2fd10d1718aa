//! Index entries: a value and a row's key, as bytes that sort by the value and then by the key.
//!
//! | Part | Bytes |
//! |---|---|
//! | null | `10` |
//! | number | `20`, and the bytes that `number.rs` describes |
//! | text | `30`, its first 512 bytes escaped, and `00 01`, or `00 02` if there are more |
//! | key | its bytes escaped, and `00 01` |
//!
//! Escaping turns `00` into `00 ff`. So no entry starts with another, and none ends with a zero.

use std::cmp::Ordering;

use bytes::Bytes;
use kruh_types::{Key, Scalar, compare::compare, limits};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use smallvec::SmallVec;

use super::{Span, number};

const NULL: u8 = 0x10;
const NUMBER: u8 = 0x20;
const TEXT: u8 = 0x30;
/// Texts that agree on this many bytes are put in order by their readers.
const TEXT_BYTES: usize = 512;

const WHOLE: u8 = 1;
const CUT: u8 = 2;
const ZERO: u8 = 0xff;

/// Entries are copied and compared by the thousand, so a short one lies in place.
type EntryBytes = SmallVec<[u8; 32]>;

#[derive(Debug, PartialEq, Eq)]
pub struct Entry(EntryBytes);

impl Entry {
    pub fn new(value: &Scalar, key: &Key) -> Self {
        let mut bytes = encode(value);
        escape(key.bytes(), &mut bytes);
        bytes.extend([0, WHOLE]);
        Self(EntryBytes::from_slice(&bytes))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn key(&self) -> Key {
        let escaped = &self.0[self.value().len()..self.0.len() - 2];
        let is_escape = |at: usize| at > 0 && escaped[at - 1] == 0;
        let key: Bytes =
            (0..escaped.len()).filter(|&at| !is_escape(at)).map(|at| escaped[at]).collect();
        key.try_into().expect("an entry's key was checked")
    }

    /// The reals that enclose the entry's value, if that is a number.
    pub fn number(&self) -> Option<(f64, f64)> {
        number::enclosure(self.0.strip_prefix(&[NUMBER])?)
    }

    /// Whether the entry has only the start of its text.
    pub fn is_cut(&self) -> bool {
        self.0[0] == TEXT && self.value().ends_with(&[CUT])
    }

    /// The entries that have the same value, as far as entries tell.
    pub fn ties(&self) -> Span {
        Span::starting_with(self.value())
    }

    /// The first point after this entry.
    pub fn successor(&self) -> Bytes {
        Span::starting_with(&self.0).end
    }

    fn value(&self) -> &[u8] {
        &self.0[..value_length(&self.0).expect("an entry's value was checked")]
    }
}

/// The derived one would copy byte by byte.
impl Clone for Entry {
    fn clone(&self) -> Self {
        Self(EntryBytes::from_slice(&self.0))
    }
}

impl Ord for Entry {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        compare(&self.0, &other.0)
    }
}

impl PartialOrd for Entry {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer)?.try_into().map_err(de::Error::custom)
    }
}

impl TryFrom<&[u8]> for Entry {
    type Error = &'static str;

    fn try_from(bytes: &[u8]) -> Result<Self, Self::Error> {
        let key = value_length(bytes).and_then(|length| bytes.get(length..));
        let is_key = |key: &[u8]| {
            key.len() > 2
                && key.ends_with(&[WHOLE])
                && escaped_length(key, limits::KEY_BYTES) == Some(key.len())
        };
        if key.is_some_and(is_key) {
            Ok(Self(EntryBytes::from_slice(bytes)))
        } else {
            Err("not an index entry")
        }
    }
}

impl Span {
    pub fn nulls() -> Self {
        Self::starting_with(&[NULL])
    }

    pub fn numbers() -> Self {
        Self::starting_with(&[NUMBER])
    }

    /// The entries of texts that may start with `prefix`.
    pub fn texts(prefix: &[u8]) -> Self {
        let mut bytes = vec![TEXT];
        escape(&prefix[..prefix.len().min(TEXT_BYTES)], &mut bytes);
        Self::starting_with(&bytes)
    }

    /// The entries that are not null, and may lie within these inclusive bounds.
    pub fn between(from: Option<&Scalar>, to: Option<&Scalar>) -> Self {
        let all = Self { start: Self::numbers().start, end: Self::all().end };
        Self {
            start: from.map_or(all.start.clone(), |from| all.start.max(encode(from).into())),
            end: to.map_or(all.end, |to| Self::starting_with(&encode(to)).end),
        }
    }

    /// The entries that are not null and may lie below `value`, and those that may lie above it.
    pub fn around(value: &Scalar) -> [Self; 2] {
        let all = Self::between(None, None);
        let ties = Self::starting_with(&encode(value));
        if value.size() > TEXT_BYTES {
            // The entries of cut texts that tie with `value` may lie on either side of it.
            [Self { start: all.start, end: ties.end }, Self { start: ties.start, end: all.end }]
        } else {
            [Self { start: all.start, end: ties.start }, Self { start: ties.end, end: all.end }]
        }
    }
}

fn encode(value: &Scalar) -> Vec<u8> {
    // Most entries fit this, with their keys.
    let mut bytes = Vec::with_capacity(64);
    match *value {
        Scalar::Null => bytes.push(NULL),
        Scalar::Integer(_) | Scalar::BigInteger(_) | Scalar::Real(_) => {
            bytes.push(NUMBER);
            number::push_number(value, &mut bytes);
        }
        Scalar::Boolean(truth) => return encode(&Scalar::Integer(truth.into())),
        Scalar::Text(ref text) | Scalar::Json(ref text) => {
            bytes.push(TEXT);
            escape(&text[..text.len().min(TEXT_BYTES)], &mut bytes);
            bytes.extend([0, if text.len() > TEXT_BYTES { CUT } else { WHOLE }]);
        }
    }
    bytes
}

fn escape(text: &[u8], bytes: &mut Vec<u8>) {
    for &byte in text {
        bytes.push(byte);
        if byte == 0 {
            bytes.push(ZERO);
        }
    }
}

fn value_length(entry: &[u8]) -> Option<usize> {
    match entry.split_first()? {
        (&NULL, _) => Some(1),
        (&NUMBER, bytes) => Some(1 + number::length(bytes)?),
        (&TEXT, text) => Some(1 + escaped_length(text, TEXT_BYTES)?),
        _ => None,
    }
}

/// The length, with its end, of the escaped text of at most `max_bytes` that `bytes` start with.
fn escaped_length(bytes: &[u8], max_bytes: usize) -> Option<usize> {
    let mut at = 0;
    for _ in 0..=max_bytes {
        at += match bytes.get(at..at + 2)? {
            [0, WHOLE | CUT] => return Some(at + 2),
            [0, ZERO] => 2,
            [0, _] => return None,
            _ => 1,
        };
    }
    None
}

#[cfg(test)]
mod tests {
    use kruh_types::IBig;

    use super::{Scalar::*, *};

    fn values() -> Vec<Scalar> {
        let integer = Scalar::integer;
        let long = |tail: &str| Text(("x".repeat(TEXT_BYTES) + tail).into());
        vec![
            Null,
            Real(f64::NEG_INFINITY),
            integer(-(IBig::ONE << 1000) - 1),
            Real(-1e300),
            integer(IBig::from(i64::MIN) - 1),
            Integer(i64::MIN),
            Integer(i64::MIN + 1),
            Real(-0.5),
            Integer(0),
            Real(1e-300),
            Real(9_007_199_254_740_992.0),
            Integer(9_007_199_254_740_993),
            Integer(i64::MAX),
            Real(9_223_372_036_854_775_808.0),
            integer((IBig::ONE << 63) + 1),
            integer(u64::MAX.into()),
            integer(IBig::ONE << 100),
            integer((IBig::ONE << 100) + 0xfffe),
            integer((IBig::ONE << 100) + 0xffff),
            integer((IBig::ONE << 100) + 0x1_0000),
            integer((IBig::ONE << 100) + 0x1_0001),
            integer((IBig::ONE << 1000) - 1),
            Real(f64::INFINITY),
            Text("".into()),
            Text("\0".into()),
            Text("\0\u{1}".into()),
            Text("\u{1}".into()),
            long(""),
            long("a"),
            Text(vec![0xff; 3].into()),
        ]
    }

    #[test]
    fn entries_sort_by_value_and_key_and_give_the_key_back() {
        let keys: [&[u8]; 6] =
            [&[0], &[0, 0], &[0, 0xff], b"a", b"a\0", &[0xff; limits::KEY_BYTES]];
        let mut entries = Vec::new();
        for value in values() {
            for key in keys.map(|key| Key::new(key).unwrap()) {
                let entry = Entry::new(&value, &key);
                assert_eq!((entry.key(), entry.is_cut()), (key, value.size() > TEXT_BYTES));
                assert_eq!(Entry::try_from(entry.bytes()), Ok(entry.clone()));
                let encloses = |(floor, ceiling)| Real(floor) <= value && value <= Real(ceiling);
                assert_eq!(entry.number().is_some_and(encloses), value.is_number());
                entries.push(entry);
            }
        }
        assert!(entries.is_sorted_by(|entry, next| entry.successor() <= next.bytes()));
        let key = Key::new(b"k").unwrap();
        assert_eq!(Entry::new(&Real(-0.0), &key), Entry::new(&Integer(0), &key));
    }

    #[test]
    fn spans_have_the_values_within_their_bounds() {
        let key = Key::new(b"k").unwrap();
        for bound in &values()[1..] {
            for value in values() {
                let has = |span: &Span| span.contains(Entry::new(&value, &key).bytes());
                let [below, above] = Span::around(bound);
                let is_cut_alike = value == *bound && value.size() > TEXT_BYTES;
                assert_eq!(has(&below), (value != Null && value < *bound) || is_cut_alike);
                assert_eq!(has(&above), value > *bound || is_cut_alike);
                assert_eq!(has(&Span::between(Some(bound), Some(bound))), value == *bound);
            }
        }
    }

    #[test]
    fn other_bytes_are_refused() {
        let long_key = [&[NULL][..], &[1; limits::KEY_BYTES + 1], &[0, 1]].concat();
        let damaged: [&[u8]; 8] = [
            &[],
            &[NULL],
            &[NULL, 0, 1],
            &[NULL, 7, 0, 2],
            &[NUMBER, 7, 0, 1],
            &[NUMBER, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 9, 7, 0, 1],
            &[TEXT, 0, 1],
            &long_key,
        ];
        for bytes in damaged {
            assert!(Entry::try_from(bytes).is_err(), "{bytes:?}");
        }
    }
}

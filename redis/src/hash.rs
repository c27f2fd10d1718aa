//! A hash as a row: a JSON object whose members are its fields.
//!
//! A value that spells a number in its shortest form is stored as that number, and any other as a string. A byte that is
//! not UTF-8 is stored as the escape of a lone surrogate, `\udc80` to `\udcff`, as in Python's `surrogateescape`. So
//! every field comes back byte for byte, and the row is still JSON. Members that a command leaves alone keep their text.

use std::collections::BTreeSet;

use bytes::Bytes;
use indexmap::IndexMap;
use kruh_proto::Scalar;
use kruh_sql::{decode_string, written_members};
use kruh_types::text::json_string;

/// What a field takes in memory besides its text.
const FIELD_BYTES: usize = 128;
/// No number has a longer shortest form.
const NUMBER_BYTES: usize = 512;

#[derive(Clone, Default)]
pub(crate) struct Hash {
    /// By the fields' names.
    members: IndexMap<Bytes, Member>,
    footprint: usize,
}

/// As it is written in the row.
#[derive(Clone)]
struct Member {
    quoted_name: Bytes,
    json: Bytes,
}

impl Hash {
    /// `None` if the value is no JSON object.
    pub fn parse(row: &Bytes) -> Option<Self> {
        let mut hash = Self::default();
        for (name, json) in written_members(row)? {
            let member = Member { quoted_name: row.slice_ref(name), json: row.slice_ref(json) };
            hash.insert(unquote(&member.quoted_name), member);
        }
        Some(hash)
    }

    pub fn to_row(&self) -> Bytes {
        let mut row = vec![b'{'];
        for Member { quoted_name, json } in self.members.values() {
            if row.len() > 1 {
                row.push(b',');
            }
            row.extend_from_slice(quoted_name);
            row.push(b':');
            row.extend_from_slice(json);
        }
        row.push(b'}');
        row.into()
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn footprint(&self) -> usize {
        self.footprint
    }

    pub fn has(&self, field: &[u8]) -> bool {
        self.members.contains_key(field)
    }

    pub fn get(&self, field: &[u8]) -> Option<Bytes> {
        self.members.get(field).map(Member::value)
    }

    pub fn fields(&self) -> impl Iterator<Item = (Bytes, Bytes)> {
        self.members.iter().map(|(name, member)| (name.clone(), member.value()))
    }

    pub fn set(&mut self, field: &Bytes, value: &Bytes) {
        let json = if is_shortest_number(value) { value.clone() } else { quote(value) };
        self.insert(field.clone(), Member { quoted_name: quote(field), json });
    }

    /// `number` must be one in JSON. It stays a number, even with more digits than a real has.
    pub fn set_number(&mut self, field: &Bytes, number: Bytes) {
        self.insert(field.clone(), Member { quoted_name: quote(field), json: number });
    }

    pub fn remove(&mut self, fields: &[Bytes]) {
        let fields = BTreeSet::from_iter(fields);
        self.members.retain(|name, _| !fields.contains(name));
        self.footprint = self.members.values().map(Member::footprint).sum();
    }

    fn insert(&mut self, name: Bytes, member: Member) {
        self.footprint += member.footprint();
        if let Some(replaced) = self.members.insert(name, member) {
            self.footprint -= replaced.footprint();
        }
    }
}

impl Member {
    /// A string's bytes, or the JSON of anything else.
    fn value(&self) -> Bytes {
        if self.json.starts_with(b"\"") { unquote(&self.json) } else { self.json.clone() }
    }

    fn footprint(&self) -> usize {
        FIELD_BYTES + self.quoted_name.len() + self.json.len()
    }
}

/// Whether `text` is a number as Kruh writes it, or as languages do with fewer or more digits in their exponents.
fn is_shortest_number(text: &[u8]) -> bool {
    if text.len() > NUMBER_BYTES {
        return false;
    }
    let Some(number) = Scalar::number(text) else { return false };
    let Scalar::Real(real) = number else {
        return number.number_text().is_some_and(|shortest| shortest.as_bytes() == text);
    };
    let scientific = format!("{real:e}");
    let Some((digits, exponent)) = scientific.split_once('e') else { return false };
    let exponent: i32 = exponent.parse().expect("Rust has just written it");
    let spellings = [
        format!("{real}"),
        format!("{real:?}"),
        format!("{digits}e{exponent:+}"),
        format!("{digits}e{exponent:+03}"),
    ];
    spellings.iter().any(|spelling| spelling.as_bytes() == text)
}

fn quote(bytes: &[u8]) -> Bytes {
    json_string(bytes).into()
}

fn unquote(quoted: &Bytes) -> Bytes {
    if !quoted.contains(&b'\\') {
        return quoted.slice(1..quoted.len() - 1);
    }
    let decoded = decode_string(quoted);
    let mut bytes = Vec::with_capacity(decoded.len());
    let mut rest = &*decoded;
    loop {
        let (byte, after) = match rest {
            [] => return bytes.into(),
            // A lone surrogate is decoded to the three bytes that it would have in UTF-8.
            [0xed, high @ (0xb2 | 0xb3), low, after @ ..] => (high << 6 | low & 0x3f, after),
            [byte, after @ ..] => (*byte, after),
        };
        bytes.push(byte);
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn row_of(field: &[u8], value: &[u8]) -> Bytes {
        let mut hash = Hash::default();
        hash.set(&Bytes::copy_from_slice(field), &Bytes::copy_from_slice(value));
        hash.to_row()
    }

    #[test]
    fn only_a_shortest_form_is_a_number() {
        let long = "12345678901234567890123";
        for number in ["0", "-7", "1.5", "2.0", "0.000001", "1e-7", "1e-07", "1e+21", long] {
            assert_eq!(row_of(b"n", number.as_bytes()), format!(r#"{{"n":{number}}}"#));
        }
        for text in ["007", "+1", "1.50", ".5", "1.", " 1", "-0", "1e5", "9e999", "inf", "true", ""]
        {
            assert_eq!(row_of(b"n", text.as_bytes()), format!(r#"{{"n":"{text}"}}"#));
        }
    }

    #[test]
    fn another_writers_members_keep_their_text() {
        let row = r#"{ "a\u0041" : 1.10, "b": [1, {}], "c": "x\ny", "d": null, "b": true }"#;
        let mut hash = Hash::parse(&row.into()).unwrap();
        let fields = [("aA", "1.10"), ("b", "true"), ("c", "x\ny"), ("d", "null")];
        assert!(hash.fields().eq(fields.map(|(name, value)| (name.into(), value.into()))));
        hash.remove(&["c".into()]);
        assert_eq!(hash.to_row(), r#"{"a\u0041":1.10,"b":true,"d":null}"#);
    }

    fn odd_bytes() -> impl Strategy<Value = Vec<u8>> {
        let odd = prop::sample::select(&b"\xed\xb2\xb3\xa0\x80\xf0\x9f\\\"u\0\n1.e-"[..]);
        prop::collection::vec(prop_oneof![3 => odd, 1 => any::<u8>()], 0..8)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_come_back_from_a_row_that_is_json(field in odd_bytes(), value in odd_bytes()) {
            let row = row_of(&field, &value);
            let text = std::str::from_utf8(&row).unwrap();
            prop_assert!(serde_json::from_str::<&serde_json::value::RawValue>(text).is_ok());
            prop_assert_eq!(Hash::parse(&row).unwrap().get(&field), Some(value.into()));
        }
    }
}

//! Splits a JSON object into its members, and decodes one when it is needed.
//!
//! A JSON parser refuses the whole text for one odd member, such as the `NaN` that Python writes.
//! That would hide a row from every query. So only the object's frame is checked here: its braces,
//! the quotes of its strings, and the colons and commas between its members.

use std::borrow::Cow;

use bytes::Bytes;
use kruh_types::Scalar;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

const SHORT_STRING_BYTES: usize = 24;

pub(crate) struct Member<'a> {
    pub name: Cow<'a, str>,
    /// The value as it is written.
    pub json: &'a [u8],
}

pub(crate) fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text)
}

/// The members in their order, or `None` if `text` is not one whole object.
pub(crate) fn members(text: &[u8]) -> Option<Vec<Member<'_>>> {
    split(text, |name, json| Member { name: decode_name(name), json })
}

/// Each member's quoted name and its value as they are written, or `None` if `text` is not one whole object.
pub fn written_members(text: &[u8]) -> Option<Vec<(&[u8], &[u8])>> {
    split(text, |name, json| (name, json))
}

fn split<'a, T>(text: &'a [u8], member: impl Fn(&'a [u8], &'a [u8]) -> T) -> Option<Vec<T>> {
    let object = without_byte_order_mark(text).trim_ascii();
    let mut rest = object.strip_prefix(b"{")?.strip_suffix(b"}")?.trim_ascii_start();
    let mut members = Vec::new();
    while !rest.is_empty() {
        let (name, after_name) = rest.split_at(string_length(rest)?);
        let after_colon = after_name.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start();
        let (json, after_value) = after_colon.split_at(value_length(after_colon)?);
        members.push(member(name, json.trim_ascii_end()));
        rest = after_comma(after_value)?;
    }
    Some(members)
}

/// The elements as they are written, or `None` if `text` is not one whole array.
pub(crate) fn elements(text: &[u8]) -> Option<Vec<&[u8]>> {
    let mut rest = text.trim_ascii().strip_prefix(b"[")?.strip_suffix(b"]")?.trim_ascii_start();
    let mut elements = Vec::new();
    while !rest.is_empty() {
        let (json, after_value) = rest.split_at(value_length(rest)?);
        elements.push(json.trim_ascii_end());
        rest = after_comma(after_value)?;
    }
    Some(elements)
}

/// What follows a member or an element.
fn after_comma(text: &[u8]) -> Option<&[u8]> {
    match text.trim_ascii_start() {
        [] => Some(&[]),
        [b',', more @ ..] => Some(more.trim_ascii_start()),
        _ => None,
    }
}

/// The object with one more member. `has_members` tells whether it has any yet.
pub(crate) fn with_member(object: &[u8], has_members: bool, name: &str, json: &[u8]) -> Vec<u8> {
    let closing = object.trim_ascii_end().len() - 1;
    let (before, after) = object.split_at(object[..closing].trim_ascii_end().len());
    let comma = if has_members && !before.ends_with(b",") { "," } else { "" };
    let member = format!("{comma}{}:", serde_json::Value::from(name));
    [before, member.as_bytes(), json, after].concat()
}

/// The place of the last member of exactly this name, or else the last that differs only in ASCII case.
pub(crate) fn find<'a>(
    mut names: impl DoubleEndedIterator<Item = &'a str> + ExactSizeIterator + Clone,
    name: &str,
) -> Option<usize> {
    let exact = names.clone().rposition(|own| own == name);
    exact.or_else(|| names.rposition(|own| own.eq_ignore_ascii_case(name)))
}

impl Member<'_> {
    /// `object`, which the member must be from, with `json` as the member's value.
    pub fn replaced_in(&self, object: &[u8], json: &[u8]) -> Vec<u8> {
        let start = self.json.as_ptr().addr() - object.as_ptr().addr();
        [&object[..start], json, &object[start + self.json.len()..]].concat()
    }

    /// `keep` makes a text of a part of the object.
    pub fn value(&self, keep: impl Fn(&[u8]) -> Bytes) -> Scalar {
        match self.json.first() {
            None => Scalar::Null,
            Some(b'"') => match decode_string(self.json) {
                Cow::Borrowed(text) => Scalar::Text(keep(text)),
                Cow::Owned(text) => Scalar::Text(text.into()),
            },
            Some(b'[' | b'{') => Scalar::Json(keep(self.json)),
            Some(_) => decode_word(self.json).unwrap_or_else(|| Scalar::Text(keep(self.json))),
        }
    }
}

/// The length of the value that `text` starts with.
#[inline(always)]
pub(crate) fn value_length(text: &[u8]) -> Option<usize> {
    match text.first() {
        Some(b'"') => string_length(text),
        Some(b'[' | b'{') => nested_length(text),
        _ => {
            let ends_word = |byte: &u8| matches!(byte, b',' | b'"' | b'[' | b']' | b'{' | b'}');
            let digits = text.first_chunk().map_or(0, leading_digits);
            Some(text[digits..].iter().position(ends_word).map_or(text.len(), |rest| digits + rest))
        }
    }
}

/// How many of the first bytes are digits, `-`, `.` or `/`. All eight are tested at once, since a loop would
/// guess wrong at the end of most numbers.
#[inline]
fn leading_digits(bytes: &[u8; 8]) -> usize {
    const EACH: u64 = u64::from_le_bytes([1; 8]);
    let word = u64::from_le_bytes(*bytes);
    let below = word.wrapping_sub(EACH * u64::from(b'-'));
    let above = word.wrapping_add(EACH * u64::from(0x7f - b'9'));
    ((word | below | above) & (EACH * 0x80)).trailing_zeros() as usize / 8
}

/// The length, with both quotes, of the string that `text` starts with.
fn string_length(text: &[u8]) -> Option<usize> {
    if !text.starts_with(b"\"") {
        return None;
    }
    // Most strings end before a search with vectors would have begun.
    let mut at = 1 + text[1..]
        .iter()
        .take(SHORT_STRING_BYTES)
        .take_while(|byte| !matches!(byte, b'"' | b'\\'))
        .count();
    if text.get(at) == Some(&b'"') {
        return Some(at + 1);
    }
    loop {
        at += memchr::memchr2(b'"', b'\\', text.get(at..)?)?;
        if text[at] == b'"' {
            return Some(at + 1);
        }
        at += 2;
    }
}

/// The length of the array or object that `text` starts with. Brackets are only counted, so any
/// depth will do.
fn nested_length(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    let mut depth = 0_usize;
    loop {
        match text.get(at)? {
            b'"' => {
                at += string_length(&text[at..])?;
                continue;
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' if depth == 1 => return Some(at + 1),
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
}

fn decode_name(quoted: &[u8]) -> Cow<'_, str> {
    match decode_string(quoted) {
        Cow::Borrowed(name) => String::from_utf8_lossy(name),
        Cow::Owned(name) => String::from_utf8_lossy(&name).into_owned().into(),
    }
}

/// The text of a member's name or string, which comes with its quotes. One with an escape that JSON lacks, as
/// in `"C:\data"`, is taken as it is written.
pub fn decode_string(quoted: &[u8]) -> Cow<'_, [u8]> {
    let written = &quoted[1..quoted.len() - 1];
    if !written.contains(&b'\\') {
        return Cow::Borrowed(written);
    }
    // Read as bytes, a string may hold lone surrogates, control characters and invalid UTF-8.
    match serde_json::from_slice::<Bytes>(quoted) {
        Ok(text) => Cow::Owned(text.into()),
        Err(_) => Cow::Borrowed(written),
    }
}

/// A value without quotes or brackets. As in SQLite, `NaN` is null.
fn decode_word(word: &[u8]) -> Option<Scalar> {
    if word == b"null" {
        return Some(Scalar::Null);
    }
    if let Some(number) = Scalar::number(word) {
        return Some(number);
    }
    match &word.to_ascii_lowercase()[..] {
        b"true" => Some(Scalar::Boolean(true)),
        b"false" => Some(Scalar::Boolean(false)),
        b"null" | b"nan" | b"+nan" | b"-nan" => Some(Scalar::Null),
        b"infinity" | b"+infinity" | b"inf" | b"+inf" => Some(Scalar::Real(f64::INFINITY)),
        b"-infinity" | b"-inf" => Some(Scalar::Real(f64::NEG_INFINITY)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use kruh_types::Scalar::{Integer, Null, Real, Text};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn decoded(object: &[u8]) -> Option<Vec<(String, Scalar)>> {
        let object = Bytes::copy_from_slice(object);
        let decode =
            |member: &Member| (member.name.to_string(), member.value(Bytes::copy_from_slice));
        Some(members(&object)?.iter().map(decode).collect())
    }

    fn text(bytes: &[u8]) -> Scalar {
        Text(Bytes::copy_from_slice(bytes))
    }

    #[test]
    fn one_odd_member_hides_no_other() {
        let deep = format!("{}{}", "[{\"a\":".repeat(100_000), "}]".repeat(100_000));
        let long = "9".repeat(400);
        let cases: [(&[u8], Scalar); 21] = [
            (b"NaN", Null),
            (b"-nan", Null),
            (b"", Null),
            (b"Infinity", Real(f64::INFINITY)),
            (b"-Infinity", Real(f64::NEG_INFINITY)),
            (b"1e999", Real(f64::INFINITY)),
            (b"-1E+999", Real(f64::NEG_INFINITY)),
            (b"false", Integer(0)),
            (b"True", Integer(1)),
            (b"+.5", Real(0.5)),
            (b"undefined", text(b"undefined")),
            (b"2024-01-01 10:30", text(b"2024-01-01 10:30")),
            (long.as_bytes(), text(long.as_bytes())),
            (br#""\ud83d\ude00 \" \\""#, text("😀 \" \\".as_bytes())),
            (br#""cut \ud83d""#, text(b"cut \xed\xa0\xbd")),
            (br#""\udc00\n""#, text(b"\xed\xb0\x80\n")),
            (br#""C:\data""#, text(br"C:\data")),
            (b"\"caf\xe9\"", text(b"caf\xe9")),
            (b"\"two\nlines\\t\"", text(b"two\nlines\t")),
            (br#"[NaN, "]}", {}]"#, text(br#"[NaN, "]}", {}]"#)),
            (deep.as_bytes(), text(deep.as_bytes())),
        ];
        for (odd, wanted) in cases {
            let object = [br#"{"a": 1, "odd": "#, odd, br#" , "z": "last"}"#].concat();
            let wanted = [("a", Integer(1)), ("odd", wanted), ("z", text(b"last"))];
            let wanted = wanted.map(|(name, value)| (name.to_owned(), value)).to_vec();
            assert!(decoded(&object) == Some(wanted), "{:.40}", String::from_utf8_lossy(odd));
        }
    }

    #[test]
    fn a_mark_an_odd_name_or_a_last_comma_hides_nothing() {
        let objects: [&[u8]; 5] = [
            b"\xef\xbb\xbf{\"a\": 1}\r\n",
            br#"{"\ud800": 0, "\u0061": 1}"#,
            b"{\"caf\xe9\": 0, \"a\": 1}",
            br#"{"a": 0, "a": 1}"#,
            br#"{"a": 1, }"#,
        ];
        for object in objects {
            assert_eq!(decoded(object).unwrap().pop(), Some(("a".to_owned(), Integer(1))));
        }
    }

    #[test]
    fn text_that_is_not_one_whole_object_has_no_members() {
        for broken in [
            "",
            "{",
            "[1]",
            "{a: 1}",
            "{,}",
            r#"{"a"}"#,
            r#"{"a": 1"#,
            r#"{"a": "b}"#,
            r#"{"a": "b\}"#,
            r#"{"a": {"b": 1}"#,
            r#"{"a": 1 "b": 2}"#,
            r#"{"a": 1} {"a": 2}"#,
            r#"{"a": 1} and more"#,
        ] {
            assert_eq!(decoded(broken.as_bytes()), None, "{broken}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn valid_json_is_read_as_it_was_written(name: String, string: String, integer: u64) {
            let nested = serde_json::json!([{&name: &string}, []]);
            let object = serde_json::json!({format!("{name}!"): &string, "n": integer, "": &nested});
            let wanted = vec![
                (format!("{name}!"), text(string.as_bytes())),
                ("n".to_owned(), Scalar::integer(integer.into())),
                (String::new(), text(nested.to_string().as_bytes())),
            ];
            prop_assert_eq!(decoded(object.to_string().as_bytes()), Some(wanted));
        }

        #[test]
        fn no_text_makes_it_panic(inside in r#"("a":|[]\[{}",:\\ 1u]){0,12}"#) {
            let object = format!("{{{inside}}}");
            let is_json = serde_json::from_str::<serde_json::Value>(&object).is_ok();
            prop_assert!(decoded(object.as_bytes()).is_some() || !is_json);
        }
    }
}

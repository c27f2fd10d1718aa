//! Functions of text, which count characters as UTF-8 has them, and take any bytes.

use std::collections::BTreeSet;

use bytes::Bytes;
use kruh_types::{
    Scalar::{self, Text},
    limits,
};
use memchr::memmem;

fn starts_char(byte: &u8) -> bool {
    byte & 0xc0 != 0x80
}

/// The bytes of the first character, which are empty only if `text` is.
pub(crate) fn first_char(text: &[u8]) -> &[u8] {
    let rest = text.iter().skip(1).take(3).take_while(|byte| !starts_char(byte)).count();
    &text[..text.len().min(1 + rest)]
}

fn chars(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    text.chunk_by(|_, next| !starts_char(next))
}

pub(crate) fn length(text: &[u8]) -> i64 {
    chars(text).count() as i64
}

/// `parts` with `separator` between them. Joining stops once the text is longer than a value may be,
/// for which the row's meter then fails.
pub(crate) fn join(parts: impl Iterator<Item = impl AsRef<[u8]>>, separator: &[u8]) -> Scalar {
    let mut joined = Vec::new();
    for (at, part) in parts.enumerate() {
        if at > 0 {
            joined.extend(separator);
        }
        joined.extend(part.as_ref());
        if joined.len() > limits::VALUE_BYTES {
            break;
        }
    }
    Text(joined.into())
}

/// Counts from 1, or from the end if `start` is negative. A negative `count` goes backwards, and
/// `None` goes to the end.
pub(crate) fn substr(text: &Bytes, start: i64, count: Option<i64>) -> Bytes {
    let start = if start < 0 { length(text) + start } else { start - 1 };
    let end = count.map_or(i64::MAX, |count| start.saturating_add(count));
    let offset =
        |count: i64| chars(text).take(count.max(0) as usize).map(<[u8]>::len).sum::<usize>();
    text.slice(offset(start.min(end))..offset(start.max(end)))
}

/// The first characters. A negative `count` leaves out so many at the end.
pub(crate) fn left(text: &Bytes, count: i64) -> Bytes {
    substr(text, 1, Some(if count < 0 { (length(text) + count).max(0) } else { count }))
}

/// The last characters. A negative `count` leaves out so many at the start.
pub(crate) fn right(text: &Bytes, count: i64) -> Bytes {
    let skipped = if count < 0 { count.saturating_neg() } else { (length(text) - count).max(0) };
    substr(text, skipped.saturating_add(1), None)
}

/// Counts from 1, or from the end if `number` is negative. A part that is not there is empty.
pub(crate) fn split_part(text: &Bytes, separator: &[u8], number: i64) -> Bytes {
    let cuts = || memmem::find_iter(text, separator).filter(|_| !separator.is_empty());
    let place = if number < 0 { cuts().count() as i64 + 1 + number } else { number - 1 };
    let starts = std::iter::once(0).chain(cuts().map(|cut| cut + separator.len()));
    let mut parts = starts.zip(cuts().chain([text.len()]));
    let part = usize::try_from(place).ok().and_then(|place| parts.nth(place));
    part.map(|(start, end)| text.slice(start..end)).unwrap_or_default()
}

pub(crate) fn trim(text: &Bytes, set: &[u8], at_start: bool, at_end: bool) -> Bytes {
    let mut members = BTreeSet::new();
    members.extend(chars(set));
    let run = |chars: &mut dyn Iterator<Item = &[u8]>| -> usize {
        chars.take_while(|next| members.contains(next)).map(<[u8]>::len).sum()
    };
    let start = if at_start { run(&mut chars(text)) } else { 0 };
    let trailing = if at_end { run(&mut chars(&text[start..]).rev()) } else { 0 };
    text.slice(start..text.len() - trailing)
}

/// `old` must not be empty. Like [`join`], this stops once the text is longer than a value may be.
pub(crate) fn replace(text: &[u8], old: &[u8], new: &[u8]) -> Scalar {
    let mut replaced = Vec::new();
    let mut start = 0;
    for found in memmem::find_iter(text, old) {
        replaced.extend(&text[start..found]);
        if replaced.len() > limits::VALUE_BYTES {
            return Text(replaced.into());
        }
        replaced.extend(new);
        start = found + old.len();
    }
    replaced.extend(&text[start..]);
    Text(replaced.into())
}

/// Counts from 1, and is 0 if `part` is not there.
pub(crate) fn position(text: &[u8], part: &[u8]) -> i64 {
    memmem::find(text, part).map_or(0, |at| length(&text[..at]) + 1)
}

pub(crate) fn hex(text: &[u8]) -> Scalar {
    let digit = |half: u8| b"0123456789ABCDEF"[usize::from(half)];
    join(text.iter().map(|byte| [digit(byte >> 4), digit(byte & 15)]), b"")
}

pub(crate) fn code_point(text: &[u8]) -> Option<i64> {
    String::from_utf8_lossy(first_char(text)).chars().next().map(|first| u32::from(first).into())
}

pub(crate) fn from_code_point(code: i64) -> String {
    code.try_into().ok().and_then(char::from_u32).unwrap_or(char::REPLACEMENT_CHARACTER).into()
}

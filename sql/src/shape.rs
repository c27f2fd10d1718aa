//! What the rows of a table mostly have in common: the same names, in the same order, spaced alike.
//!
//! A row of a known shape is split by comparing what lies between its values, which is several times
//! quicker than parsing it. This is Mison's speculation (Li, Katsipoulakis, Chandramouli, Goldstein and
//! Kossmann, "Mison: a fast JSON parser for data analytics", 2017), without its bitmaps.

use std::ops::Range;

use smallvec::SmallVec;

use crate::object::{self, Member};

/// A larger row spends its time in its values, and its shape could be large too.
const MAX_ROW_BYTES: usize = 64 << 10;

/// Where each value lies in its row.
pub(crate) type Spans = SmallVec<[Range<u16>; 32]>;

/// The text of a JSON object without its values. The default fits no row.
#[derive(Default)]
pub struct Shape {
    names: Vec<String>,
    /// What comes before each value.
    leads: Vec<Box<[u8]>>,
    /// What follows the last value.
    ending: Box<[u8]>,
}

impl Shape {
    /// The shape of `row`.
    pub fn of(row: &[u8]) -> Self {
        let mut shape = Self::default();
        if row.len() >= MAX_ROW_BYTES {
            return shape;
        }
        let mut at = 0;
        for Member { name, json } in object::members(row).unwrap_or_default() {
            // Where a value is missing, its place is not certain.
            if json.is_empty() {
                return Self::default();
            }
            let start = json.as_ptr().addr() - row.as_ptr().addr();
            shape.names.push(name.into_owned());
            shape.leads.push(row[at..start].into());
            at = start + json.len();
        }
        shape.ending = row[at..].into();
        shape
    }

    pub(crate) fn names(&self) -> &[String] {
        &self.names
    }

    /// The values that [`object::members`] would find, if `row` has this shape.
    pub(crate) fn split(&self, row: &[u8]) -> Option<Spans> {
        if self.leads.is_empty() || row.len() >= MAX_ROW_BYTES {
            return None;
        }
        let body = row.len().checked_sub(self.ending.len()).map(|length| &row[..length])?;
        if !row[body.len()..].iter().eq(&self.ending) {
            return None;
        }
        let mut spans = Spans::new();
        let mut at = 0;
        for lead in &self.leads {
            let (start, rest) = body[at..].split_at_checked(lead.len())?;
            if !is_same(start, lead) {
                return None;
            }
            let json = &rest[..object::value_length(rest)?];
            if json.first()?.is_ascii_whitespace() {
                return None;
            }
            let start = at + lead.len();
            at = start + json.trim_ascii_end().len();
            spans.push(start as u16..at as u16);
        }
        (at == body.len()).then_some(spans)
    }
}

/// Compares two texts of one length. They are so short that a call to `memcmp` would take longer.
#[inline]
fn is_same(left: &[u8], right: &[u8]) -> bool {
    match left.len() {
        4..8 => {
            left.first_chunk::<4>() == right.first_chunk()
                && left.last_chunk::<4>() == right.last_chunk()
        }
        8..16 => {
            left.first_chunk::<8>() == right.first_chunk()
                && left.last_chunk::<8>() == right.last_chunk()
        }
        16..=32 => {
            left.first_chunk::<16>() == right.first_chunk()
                && left.last_chunk::<16>() == right.last_chunk()
        }
        _ => left == right,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const VALUE: &str = r#" ?([1-9a]|[]\[{}",:\\ ]|"x"|\[1,2\]){1,3}"#;

    #[test]
    fn a_row_of_another_shape_does_not_fit() {
        let shape = Shape::of(br#"{"a": 1, "b": "x"}"#);
        assert_eq!(shape.split(br#"{"a": "1,", "b": [2]}"#).unwrap()[..], [6..10, 17..20]);
        for other in [r#"{"a": 1, "c": 2}"#, r#"{"a": 1}"#, r#"{"a": 1, "b": 2, "c": 3}"#, "", "}"]
        {
            assert_eq!(shape.split(other.as_bytes()), None, "{other}");
        }
    }

    proptest! {
    #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_row_that_fits_has_the_members_that_parsing_finds(first in VALUE, second in VALUE, gap in " ?", ending in "[ ,]?") {
    let row = |first: &str, second: &str| format!(r#"{{"a":{first}{gap},"b": {second}{ending}}}"#);
    let (shape, row) = (Shape::of(row("1", "\"x\"").as_bytes()), row(&first, &second));
    if let Some(spans) = shape.split(row.as_bytes()) {
    let split = spans.iter().map(|span| &row.as_bytes()[span.start.into()..span.end.into()]);
    let parsed = object::members(row.as_bytes()).unwrap();
    prop_assert!(split.eq(parsed.iter().map(|member| member.json)), "{row}");
    }
    }
    }
}

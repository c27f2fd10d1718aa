//! Stretches of an index.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The entries from `start` up to, and without, `end`. A span is also the label of a trie node.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span {
    pub start: Bytes,
    pub end: Bytes,
}

impl Span {
    /// The root's label: every entry starts with a zero bit.
    pub fn all() -> Self {
        Self { start: Bytes::new(), end: Bytes::from_static(&[0x80]) }
    }

    pub(super) fn starting_with(bytes: &[u8]) -> Self {
        Self { start: Bytes::copy_from_slice(bytes), ..Self::prefix(bytes, 8 * bytes.len()) }
    }

    /// The entries that share their first `bits` bits with `point`. The span's ends have no trailing
    /// zero bytes, so neighbouring prefixes of different lengths meet exactly.
    pub fn prefix(point: &[u8], bits: usize) -> Self {
        let bits = bits.max(1);
        let mut start: Vec<u8> =
            point.iter().copied().chain(std::iter::repeat(0)).take(bits.div_ceil(8)).collect();
        let mut step = 1_u8 << (8 * start.len() - bits);
        start[(bits - 1) / 8] &= !(step - 1);
        let mut end = start.clone();
        for byte in end.iter_mut().rev() {
            let (sum, carries) = byte.overflowing_add(step);
            *byte = sum;
            step = carries.into();
        }
        let trim = |mut bytes: Vec<u8>| {
            bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
            Bytes::from(bytes)
        };
        Self { start: trim(start), end: trim(end) }
    }

    pub fn is_empty(&self) -> bool {
        self.start >= self.end
    }

    pub fn contains(&self, point: &[u8]) -> bool {
        (&self.start[..]..&self.end[..]).contains(&point)
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    pub fn size(&self) -> usize {
        self.start.len() + self.end.len()
    }

    /// The same entries, as spans that are in order, apart and not empty.
    pub fn unite(mut spans: Vec<Self>) -> Vec<Self> {
        spans.retain(|span| !span.is_empty());
        spans.sort();
        // A span that touches the one before it is merged into that one, in place.
        spans.dedup_by(|next, span| {
            let touches = next.start <= span.end;
            if touches && next.end > span.end {
                span.end = next.end.clone();
            }
            touches
        });
        spans
    }

    /// What two results of [`Self::unite`] have in common.
    pub fn intersect(mut left: &[Self], mut right: &[Self]) -> Vec<Self> {
        let mut common = Vec::new();
        while let ([one, more_left @ ..], [other, more_right @ ..]) = (left, right) {
            let start = (&one.start).max(&other.start);
            let end = (&one.end).min(&other.end);
            if start < end {
                common.push(Self { start: start.clone(), end: end.clone() });
            }
            if one.end <= other.end {
                left = more_left;
            } else {
                right = more_right;
            }
        }
        common
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(start: &'static [u8], end: &'static [u8]) -> Span {
        Span { start: start.into(), end: end.into() }
    }

    #[test]
    fn a_prefix_ends_where_the_next_starts() {
        assert_eq!(Span::prefix(&[0x37], 1), Span::all());
        assert_eq!(Span::prefix(&[0x37, 0xab], 12), span(&[0x37, 0xa0], &[0x37, 0xb0]));
        assert_eq!(Span::prefix(&[0x37, 0xff], 12), span(&[0x37, 0xf0], &[0x38]));
        assert_eq!(Span::prefix(&[0x37], 17), span(&[0x37], &[0x37, 0, 0x80]));
    }

    #[test]
    fn spans_unite_and_intersect() {
        let united = Span::unite(vec![
            span(b"e", b"g"),
            span(b"b", b"c"),
            span(b"z", b"a"),
            span(b"a", b"d"),
        ]);
        assert_eq!(united, [span(b"a", b"d"), span(b"e", b"g")]);
        let common = Span::intersect(&united, &[span(b"c", b"f"), span(b"g", b"h")]);
        assert_eq!(common, [span(b"c", b"d"), span(b"e", b"f")]);
    }
}

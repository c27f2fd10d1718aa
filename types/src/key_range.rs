//! A range of a table's keys.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The keys from `start` up to, and without, `end`. The default has all keys.
///
/// Each method narrows the range, so they can be applied in any order.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyRange {
    pub start: Bytes,
    pub end: Option<Bytes>,
}

impl KeyRange {
    pub fn contains(&self, key: &[u8]) -> bool {
        // Comparing with an empty vector is slow on some processors, which check its dangling address.
        (self.start.is_empty() || self.start <= *key)
            && self.end.as_ref().is_none_or(|end| *key < *end)
    }

    pub fn start_at(&mut self, key: &[u8]) {
        if self.start < *key {
            self.start = Bytes::copy_from_slice(key);
        }
    }

    pub fn start_after(&mut self, key: &[u8]) {
        self.start_at(&successor(key));
    }

    pub fn end_before(&mut self, key: &[u8]) {
        if self.end.as_ref().is_none_or(|end| *key < *end) {
            self.end = Some(Bytes::copy_from_slice(key));
        }
    }

    pub fn end_at(&mut self, key: &[u8]) {
        self.end_before(&successor(key));
    }

    /// Keeps only the keys that a scan in this direction meets after `key`.
    pub fn continue_after(&mut self, key: &[u8], is_reversed: bool) {
        if is_reversed { self.end_before(key) } else { self.start_after(key) }
    }

    /// Keeps only the keys that start with `prefix`.
    pub fn keep_prefix(&mut self, prefix: &[u8]) {
        self.start_at(prefix);
        if let Some(last) = prefix.iter().rposition(|&byte| byte < u8::MAX) {
            self.end_before(&[&prefix[..last], &[prefix[last] + 1]].concat());
        }
    }
}

/// The first key after `key`.
fn successor(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: [&[u8]; 8] =
        [b"a", b"a\0", b"a\xff", b"a\xff\xff", b"b", b"ba", b"\xff", b"\xff\0"];

    #[test]
    fn each_method_leaves_exactly_the_keys_that_it_names() {
        type Case = (fn(&mut KeyRange, &[u8]), fn(&[u8], &[u8]) -> bool);
        let cases: [Case; 5] = [
            (KeyRange::start_at, |key, bound| key >= bound),
            (KeyRange::start_after, |key, bound| key > bound),
            (KeyRange::end_at, |key, bound| key <= bound),
            (KeyRange::end_before, |key, bound| key < bound),
            (KeyRange::keep_prefix, |key, bound| key.starts_with(bound)),
        ];
        for (narrow, is_left) in cases {
            for bound in KEYS {
                let mut range = KeyRange::default();
                narrow(&mut range, bound);
                for key in KEYS {
                    assert_eq!(range.contains(key), is_left(key, bound), "{key:?} in {range:?}");
                }
            }
        }
    }
}

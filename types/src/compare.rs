//! Compares keys. Most are short, and a call to `memcmp` would take longer than comparing them does.

use std::cmp::Ordering;

/// The order of `left` and `right` as bytes.
#[inline]
pub fn compare(mut left: &[u8], mut right: &[u8]) -> Ordering {
    while let (Some((left_word, left_rest)), Some((right_word, right_rest))) =
        (left.split_first_chunk(), right.split_first_chunk())
    {
        if left_word != right_word {
            return u64::from_be_bytes(*left_word).cmp(&u64::from_be_bytes(*right_word));
        }
        (left, right) = (left_rest, right_rest);
    }
    match left.iter().zip(right).find(|(left, right)| left != right) {
        Some((left, right)) => left.cmp(right),
        None => left.len().cmp(&right.len()),
    }
}

/// The first bytes of `key`, as a number that never falls while the key rises.
#[inline]
pub fn leading_number(key: &[u8]) -> u64 {
    match key.first_chunk() {
        Some(start) => u64::from_be_bytes(*start),
        None => u64::from_be_bytes(std::array::from_fn(|at| key.get(at).copied().unwrap_or(0))),
    }
}

#[test]
fn keys_compare_as_bytes_do() {
    let key = |(length, at): (usize, usize)| {
        Vec::from_iter((0..length).map(|place| if place == at { 0xff } else { 0 }))
    };
    let keys: Vec<_> =
        (0..20).flat_map(|length| (0..=length).map(move |at| (length, at))).map(key).collect();
    for left in &keys {
        for right in &keys {
            assert_eq!(compare(left, right), left.cmp(right), "{left:?} and {right:?}");
        }
    }
}

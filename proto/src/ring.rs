//! The 160-bit ring, and the binary prefixes that cut it into shards.

use std::{fmt, ops::RangeInclusive};

use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};

/// A point on the ring: a node's id or a record's position.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Id(pub [u8; 20]);

/// The order of the bytes. Comparing two integers saves a call to `memcmp`.
impl Ord for Id {
    #[inline]
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.parts().cmp(&other.parts())
    }
}

impl PartialOrd for Id {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Id {
    pub const BITS: u32 = 160;
    pub const ZERO: Self = Self([0; 20]);

    pub fn hash(bytes: &[u8]) -> Self {
        Self(Sha1::digest(bytes).into())
    }

    /// [`Self::hash`] of the parts, one after another.
    pub fn hash_parts(parts: &[&[u8]]) -> Self {
        Self(parts.iter().fold(Sha1::new(), Sha1::chain_update).finalize().into())
    }

    /// The first point whose leading 64 bits are `top`.
    pub fn from_top(top: u64) -> Self {
        Self::from_parts(u128::from(top) << 64, 0)
    }

    /// The leading 64 bits, which are all that prefixes look at.
    pub fn top(self) -> u64 {
        (self.parts().0 >> 64) as u64
    }

    /// How far `other` lies clockwise from here.
    pub fn distance_to(self, other: Self) -> Self {
        let (from_high, from_low) = self.parts();
        let (to_high, to_low) = other.parts();
        let (low, borrow) = to_low.overflowing_sub(from_low);
        Self::from_parts(to_high.wrapping_sub(from_high).wrapping_sub(borrow.into()), low)
    }

    /// The point 2^`exponent` further clockwise.
    pub fn plus_power_of_two(self, exponent: u32) -> Self {
        let (high, low) = self.parts();
        if exponent >= u32::BITS {
            return Self::from_parts(high.wrapping_add(1 << (exponent - u32::BITS)), low);
        }
        let (low, carry) = low.overflowing_add(1 << exponent);
        Self::from_parts(high.wrapping_add(carry.into()), low)
    }

    /// The position of the highest bit that is set.
    pub fn log2(self) -> Option<u32> {
        let (high, low) = self.parts();
        high.checked_ilog2().map(|bit| bit + u32::BITS).or(low.checked_ilog2())
    }

    /// The hexadecimal digit at `index`, counted from the left.
    pub fn digit(self, index: usize) -> u8 {
        (self.0[index / 2] >> (4 * (1 - index % 2))) & 0xf
    }

    /// How many leading hexadecimal digits the two have in common.
    pub fn shared_digits(self, other: Self) -> usize {
        (0..40).take_while(|&index| self.digit(index) == other.digit(index)).count()
    }

    fn parts(self) -> (u128, u32) {
        let [high @ .., _, _, _, _] = self.0;
        let [.., first, second, third, fourth] = self.0;
        (u128::from_be_bytes(high), u32::from_be_bytes([first, second, third, fourth]))
    }

    fn from_parts(high: u128, low: u32) -> Self {
        let mut bytes = [0; 20];
        bytes[..16].copy_from_slice(&high.to_be_bytes());
        bytes[16..].copy_from_slice(&low.to_be_bytes());
        Self(bytes)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (high, low) = self.parts();
        f.pad(&format!("{high:032x}{low:08x}"))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self:.8}")
    }
}

/// The part of the ring whose points start with the same bits. Two prefixes are either disjoint,
/// or one contains the other. Prefixes sort by start, and a prefix before its descendants.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "(u64, u8)")]
pub struct Prefix {
    start: u64,
    depth: u8,
}

impl Prefix {
    pub const RING: Self = Self { start: 0, depth: 0 };
    /// Leaves bits below the deepest prefix for its digest's buckets.
    pub const MAX_DEPTH: u8 = 48;

    /// The smallest part that contains `position`. No shard ends within it.
    pub fn point(position: Id) -> Self {
        Self::around(position, Self::MAX_DEPTH)
    }

    /// The prefix of `depth` bits that contains `position`.
    pub fn around(position: Id, depth: u8) -> Self {
        let depth = depth.min(Self::MAX_DEPTH);
        Self { start: position.top() & !(u64::MAX >> depth), depth }
    }

    pub fn depth(self) -> u8 {
        self.depth
    }

    /// The leading 64 bits of the points in this prefix.
    pub fn span(self) -> RangeInclusive<u64> {
        self.start..=self.start | (u64::MAX >> self.depth)
    }

    pub fn start(self) -> Id {
        Id::from_top(self.start)
    }

    /// A shard's position on the ring.
    pub fn middle(self) -> Id {
        Id::from_top(self.start | self.next_bit())
    }

    /// This prefix's share of the ring, from 0 to 1.
    pub fn share(self) -> f64 {
        0.5_f64.powi(self.depth.into())
    }

    pub fn contains(self, position: Id) -> bool {
        self.span().contains(&position.top())
    }

    pub fn covers(self, other: Self) -> bool {
        self.depth <= other.depth && self.span().contains(&other.start)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.covers(other) || other.covers(self)
    }

    pub fn children(self) -> Option<[Self; 2]> {
        let depth = self.depth + 1;
        if depth > Self::MAX_DEPTH {
            return None;
        }
        let left = Self { start: self.start, depth };
        let right = Self { start: self.start | self.next_bit(), depth };
        Some([left, right])
    }

    pub fn parent(self) -> Option<Self> {
        Some(Self::around(self.start(), self.depth.checked_sub(1)?))
    }

    /// The prefixes that cover this one, apart from itself, nearest first.
    pub fn ancestors(self) -> impl Iterator<Item = Self> {
        std::iter::successors(self.parent(), |prefix| prefix.parent())
    }

    /// The range, in a sorted collection, of this prefix and those that it covers.
    pub fn subtree(self) -> RangeInclusive<Self> {
        self..=Self::around(Id::from_top(*self.span().end()), Self::MAX_DEPTH)
    }

    /// The pieces of `depth` bits that make up this prefix, or itself if it is as deep already.
    pub fn pieces(self, depth: u8) -> impl Iterator<Item = Self> {
        let depth = depth.clamp(self.depth, Self::MAX_DEPTH);
        (0..1_u64 << (depth - self.depth)).map(move |index| Self {
            start: self.start | index.unbounded_shl(64 - u32::from(depth)),
            depth,
        })
    }

    /// The parts of this prefix that none of `taken` covers, in order.
    pub fn without(self, taken: &[Self]) -> Vec<Self> {
        let near: Vec<_> = taken.iter().copied().filter(|other| other.overlaps(self)).collect();
        if near.is_empty() {
            return vec![self];
        }
        if near.iter().any(|other| other.covers(self)) {
            return Vec::new();
        }
        self.children().into_iter().flatten().flat_map(|child| child.without(&near)).collect()
    }

    /// A fixed-width form that sorts as prefixes do.
    pub fn to_bytes(self) -> [u8; 9] {
        let mut bytes = [self.depth; 9];
        bytes[..8].copy_from_slice(&self.start.to_be_bytes());
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let [start @ .., depth] = <[u8; 9]>::try_from(bytes).ok()?;
        Self::try_from((u64::from_be_bytes(start), depth)).ok()
    }

    fn next_bit(self) -> u64 {
        1 << (63 - self.depth)
    }
}

impl TryFrom<(u64, u8)> for Prefix {
    type Error = &'static str;

    fn try_from((start, depth): (u64, u8)) -> Result<Self, Self::Error> {
        let prefix = Self::around(Id::from_top(start), depth);
        if prefix.start != start || prefix.depth != depth {
            return Err("not a prefix of the ring");
        }
        Ok(prefix)
    }
}

/// Written like a network: the start in hexadecimal, then the number of bits, as in `a4/6`.
impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let digits = usize::from(self.depth.div_ceil(4).max(1));
        write!(f, "{:.digits$}/{}", self.start(), self.depth)
    }
}

impl fmt::Debug for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distances_wrap_around_the_ring() {
        let last = Id([0xff; 20]);
        assert_eq!(last.plus_power_of_two(0), Id::ZERO);
        assert_eq!(Id::ZERO.plus_power_of_two(0).distance_to(Id::ZERO), last);
        for exponent in 0..Id::BITS {
            let from = Id::hash(&exponent.to_be_bytes());
            let distance = from.distance_to(from.plus_power_of_two(exponent));
            assert_eq!(distance, Id::ZERO.plus_power_of_two(exponent));
            assert_eq!(distance.log2(), Some(exponent));
        }
    }

    #[test]
    fn what_is_taken_and_what_is_left_tile_the_ring() {
        let taken = [Prefix::around(Id::from_top(0), 2), Prefix::around(Id([0xff; 20]), 3)];
        let left: Vec<_> = Prefix::RING.without(&taken).iter().map(Prefix::to_string).collect();
        assert_eq!(left, ["4/2", "8/2", "c/3"]);
        assert_eq!(Prefix::RING.without(&Prefix::RING.pieces(6).collect::<Vec<_>>()), []);
        assert_eq!(Prefix::RING.pieces(0).collect::<Vec<_>>(), [Prefix::RING]);
    }

    #[test]
    fn a_prefix_with_stray_bits_is_refused() {
        assert!(Prefix::try_from((1, 6)).is_err());
        assert!(Prefix::try_from((0, 200)).is_err());
        let prefix = Prefix::around(Id::hash(b"x"), 13);
        assert_eq!(Prefix::from_bytes(&prefix.to_bytes()), Some(prefix));
    }
}

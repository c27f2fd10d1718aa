//! The values that queries compare and compute.

use std::cmp::Ordering;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// A SQL value. As in SQLite, nulls sort first, then numbers by their exact value, then text.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Scalar {
    Null,
    Integer(i64),
    Real(f64),
    /// Compared byte by byte. Keys and values are text even where they are not UTF-8.
    Text(Bytes),
}

impl Scalar {
    /// The number that `text` spells in decimal, if any. Space around it is ignored.
    pub fn number(text: &[u8]) -> Option<Self> {
        let text = std::str::from_utf8(text.trim_ascii()).ok()?;
        if let Ok(integer) = text.parse() {
            return Some(Self::Integer(integer));
        }
        // Rust also reads "inf" and "NaN", which are words here.
        text.parse().ok().filter(|real: &f64| real.is_finite()).map(Self::Real)
    }

    /// The number that `text` spells, or else the text itself.
    pub fn number_or_text(text: Bytes) -> Self {
        Self::number(&text).unwrap_or(Self::Text(text))
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Integer(_) | Self::Real(_))
    }

    /// The nearest reals at or below a number, and at or above it.
    pub fn enclosure(&self) -> Option<(f64, f64)> {
        let near = match *self {
            Self::Integer(integer) => integer as f64,
            Self::Real(real) => real,
            _ => return None,
        };
        Some(match self.cmp(&Self::Real(near)) {
            Ordering::Less => (near.next_down(), near),
            Ordering::Equal => (near, near),
            Ordering::Greater => (near, near.next_up()),
        })
    }

    /// The bytes that it holds beyond its fixed size.
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            _ => 0,
        }
    }

    fn class(&self) -> u8 {
        match self {
            Self::Null => 0,
            Self::Integer(_) | Self::Real(_) => 1,
            Self::Text(_) => 2,
        }
    }
}

/// A total order, in which the two zeros are equal.
fn compare_reals(left: f64, right: f64) -> Ordering {
    (left + 0.0).total_cmp(&(right + 0.0))
}

fn compare_mixed(integer: i64, real: f64) -> Ordering {
    // The conversion rounds above 2^53, but never past `real`, so only a tie needs a closer look.
    compare_reals(integer as f64, real).then_with(|| i128::from(integer).cmp(&(real as i128)))
}

impl Ord for Scalar {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Integer(left), Self::Integer(right)) => left.cmp(right),
            (Self::Real(left), Self::Real(right)) => compare_reals(*left, *right),
            (Self::Integer(left), Self::Real(right)) => compare_mixed(*left, *right),
            (Self::Real(left), Self::Integer(right)) => compare_mixed(*right, *left).reverse(),
            (Self::Text(left), Self::Text(right)) => left.cmp(right),
            _ => self.class().cmp(&other.class()),
        }
    }
}

impl PartialOrd for Scalar {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Scalar {}

#[cfg(test)]
mod tests {
    use super::{Scalar::*, *};

    #[test]
    fn nulls_then_exact_numbers_then_text() {
        let ascending = [
            Null,
            Real(-1e300),
            Integer(i64::MIN),
            Real(-0.5),
            Integer(0),
            Real(9_007_199_254_740_992.0),
            Integer(9_007_199_254_740_993),
            Integer(i64::MAX),
            Real(9_223_372_036_854_775_808.0),
            Text("".into()),
            Text("1".into()),
        ];
        for (at, left) in ascending.iter().enumerate() {
            for (other, right) in ascending.iter().enumerate() {
                assert_eq!(left.cmp(right), at.cmp(&other), "{left:?} against {right:?}");
            }
        }
        assert_eq!(Real(-0.0), Integer(0));
    }

    #[test]
    fn only_decimal_spellings_are_numbers() {
        assert!(matches!(Scalar::number(b" -12\n"), Some(Integer(-12))));
        assert_eq!(Scalar::number(b"1e3"), Some(Integer(1000)));
        for word in ["", "inf", "NaN", "1e999", "0x10", "1,5", "12 monkeys"] {
            assert_eq!(Scalar::number(word.as_bytes()), None, "{word}");
        }
    }
}

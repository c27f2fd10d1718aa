//! The values that queries compare and compute.

mod big_integer;

use std::cmp::Ordering;

use bytes::Bytes;
pub use dashu_int::IBig;
use serde::{Deserialize, Serialize};

pub use self::big_integer::BigInteger;

/// A SQL value. As in SQLite, nulls sort first, then numbers by their exact value, then text.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Scalar {
    Null,
    Integer(i64),
    /// A real may be infinite. NaN is null instead.
    Real(f64),
    /// Compared byte by byte. Keys and values are text even where they are not UTF-8.
    Text(Bytes),
    BigInteger(BigInteger),
    /// A field's `true` or `false` on its way to the output. Everywhere else it is 1 or 0.
    Boolean(bool),
    /// An array, an object or other JSON on its way to the output. Everywhere else it is text.
    Json(Bytes),
}

impl Scalar {
    /// The value as expressions see it: null, a number or text.
    #[inline]
    pub fn into_plain(self) -> Self {
        match self {
            Self::Boolean(truth) => Self::Integer(truth.into()),
            Self::Json(json) => Self::Text(json),
            plain => plain,
        }
    }

    /// An integer, or the nearest real if `value` has more than [`BigInteger::MAX_DIGITS`] digits.
    pub fn integer(value: IBig) -> Self {
        if let Ok(small) = i64::try_from(&value) {
            return Self::Integer(small);
        }
        match BigInteger::new(&value) {
            Some(big) => Self::BigInteger(big),
            None => Self::Real(value.to_f64().value()),
        }
    }

    /// The number that `text` spells in decimal, if any. Space around it is ignored. An integer is
    /// never rounded, so one with more than [`BigInteger::MAX_DIGITS`] digits is no number.
    pub fn number(text: &[u8]) -> Option<Self> {
        if let Some(integer) = short_integer(text) {
            return Some(Self::Integer(integer));
        }
        let text = std::str::from_utf8(text.trim_ascii()).ok()?;
        if let Ok(integer) = text.parse() {
            return Some(Self::Integer(integer));
        }
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        // Rust also reads "inf" and "NaN", which are words here.
        if !unsigned.starts_with(|first: char| first.is_ascii_digit() || first == '.') {
            return None;
        }
        if !unsigned.bytes().all(|byte| byte.is_ascii_digit()) {
            return text.parse().ok().map(Self::Real);
        }
        let digits = unsigned.trim_start_matches('0');
        if digits.len() > BigInteger::MAX_DIGITS {
            return None;
        }
        let magnitude: IBig = digits.parse().ok()?;
        Some(Self::integer(if text.starts_with('-') { -magnitude } else { magnitude }))
    }

    /// Like [`Self::number`], for text that need not be one. `12e4567` is more likely a hash than
    /// infinity, so only `9e999`, as Kruh writes it, is infinite.
    pub fn evident_number(text: &[u8]) -> Option<Self> {
        let number = Self::number(text)?;
        let overflows = matches!(number, Self::Real(real) if real.is_infinite());
        let spells_infinity = || matches!(text.trim_ascii(), b"9e999" | b"-9e999");
        if overflows && !spells_infinity() { None } else { Some(number) }
    }

    /// The evident number that `text` spells, or else the text itself.
    pub fn number_or_text(text: Bytes) -> Self {
        Self::evident_number(&text).unwrap_or(Self::Text(text))
    }

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Integer(_) | Self::BigInteger(_) | Self::Real(_))
    }

    /// The value of an integer of either size.
    pub fn exact_integer(&self) -> Option<IBig> {
        match self {
            Self::Integer(integer) => Some(IBig::from(*integer)),
            Self::BigInteger(integer) => Some(integer.value().clone()),
            _ => None,
        }
    }

    /// The real that is nearest to a number.
    pub fn nearest_real(&self) -> Option<f64> {
        match self {
            Self::Integer(integer) => Some(*integer as f64),
            Self::BigInteger(integer) => Some(integer.nearest_real()),
            Self::Real(real) => Some(*real),
            _ => None,
        }
    }

    /// A number as output shows it, which is valid in JSON and in SQL and reads back the same.
    pub fn number_text(&self) -> Option<String> {
        match self {
            Self::Integer(integer) => Some(integer.to_string()),
            Self::BigInteger(integer) => Some(integer.to_string()),
            // JSON has no word for infinity, so this is how SQLite writes it there.
            Self::Real(f64::INFINITY) => Some("9e999".to_owned()),
            Self::Real(f64::NEG_INFINITY) => Some("-9e999".to_owned()),
            Self::Real(real) => Some(serde_json::Value::from(*real).to_string()),
            _ => None,
        }
    }

    /// The nearest reals at or below a number, and at or above it.
    pub fn enclosure(&self) -> Option<(f64, f64)> {
        let near = self.nearest_real()?;
        Some(match self.cmp(&Self::Real(near)) {
            Ordering::Less => (near.next_down(), near),
            Ordering::Equal => (near, near),
            Ordering::Greater => (near, near.next_up()),
        })
    }

    /// The bytes that the value holds beyond its fixed size.
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) | Self::Json(text) => text.len(),
            Self::BigInteger(integer) => size_of_val(integer.value().as_sign_words().1),
            _ => 0,
        }
    }

    /// Orders values of different types.
    fn type_rank(&self) -> u8 {
        match self {
            Self::Null => 0,
            Self::Integer(_) | Self::BigInteger(_) | Self::Real(_) | Self::Boolean(_) => 1,
            Self::Text(_) | Self::Json(_) => 2,
        }
    }
}

/// Most numbers are a few digits, which need no check for their encoding or for overflow.
#[inline]
fn short_integer(text: &[u8]) -> Option<i64> {
    let (sign, digits) = text.strip_prefix(b"-").map_or((1, text), |digits| (-1, digits));
    if !(1..=18).contains(&digits.len()) {
        return None;
    }
    let mut magnitude = 0;
    for digit in digits {
        magnitude =
            10 * magnitude + i64::from(digit.checked_sub(b'0').filter(|digit| *digit < 10)?);
    }
    Some(sign * magnitude)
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
            (Self::BigInteger(left), Self::BigInteger(right)) => left.cmp(right),
            (Self::BigInteger(left), Self::Integer(right)) => left.value().cmp(&IBig::from(*right)),
            (Self::BigInteger(left), Self::Real(right)) => left.compare_with_real(*right),
            (Self::Integer(_) | Self::Real(_), Self::BigInteger(_)) => other.cmp(self).reverse(),
            (Self::Boolean(_) | Self::Json(_), _) | (_, Self::Boolean(_) | Self::Json(_)) => {
                self.clone().into_plain().cmp(&other.clone().into_plain())
            }
            _ => self.type_rank().cmp(&other.type_rank()),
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
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::{
        Scalar::{self, Integer, Null, Real, Text},
        *,
    };
    use crate::codec;

    fn number(text: &str) -> Scalar {
        Scalar::number(text.as_bytes()).unwrap()
    }

    #[test]
    fn nulls_then_exact_numbers_then_text() {
        let ascending = [
            Null,
            Real(f64::NEG_INFINITY),
            number(&format!("-{}", "9".repeat(308))),
            Real(-1e300),
            number("-9223372036854775809"),
            Integer(i64::MIN),
            Real(-0.5),
            Integer(0),
            Real(9_007_199_254_740_992.0),
            Integer(9_007_199_254_740_993),
            Integer(i64::MAX),
            Real(9_223_372_036_854_775_808.0),
            number("9223372036854775809"),
            number("18446744073709551614"),
            number("18446744073709551615"),
            Real(18_446_744_073_709_551_616.0),
            number("18446744073709551617"),
            number("340282366920938463463374607431768211457"),
            Real(f64::MAX),
            Real(f64::INFINITY),
            Text("".into()),
            Text("1".into()),
        ];
        for (at, left) in ascending.iter().enumerate() {
            for (other, right) in ascending.iter().enumerate() {
                assert_eq!(left.cmp(right), at.cmp(&other), "{left:?} against {right:?}");
            }
        }
        assert_eq!(Real(-0.0), Integer(0));
        assert_eq!(Real(18_446_744_073_709_551_616.0), number("+018446744073709551616"));
        for value in ascending.iter().filter(|value| value.is_number()) {
            assert_eq!(
                format!("{:?}", number(&value.number_text().unwrap())),
                format!("{value:?}")
            );
        }
    }

    #[test]
    fn only_decimal_spellings_are_numbers() {
        assert!(matches!(Scalar::number(b" -12\n"), Some(Integer(-12))));
        assert_eq!(Scalar::number(b"1e3"), Some(Integer(1000)));
        let too_long = "1".repeat(309);
        for word in ["", "-", "inf", "-NaN", "0x10", "1,5", "1_000", "12 monkeys", &too_long] {
            assert_eq!(Scalar::number(word.as_bytes()), None, "{word}");
        }
    }

    #[test]
    fn a_big_integer_out_of_its_range_does_not_decode() {
        for bytes in [vec![], vec![7], vec![7; 200]] {
            assert!(codec::decode::<BigInteger>(&codec::encode(&Bytes::from(bytes))).is_err());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// Rounding is hardest beside powers of two, and halfway between two reals.
        #[test]
        fn a_big_integer_keeps_its_digits_and_rounds_as_its_text_does(
            mantissa in prop_oneof![Just(1_i64 << 53), Just(-1 << 53), -1_i64 << 54..1 << 54],
            shift in prop_oneof![10_usize..80, 80_usize..960],
            offset in -1_i64..=1,
        ) {
            let digits = ((IBig::from(mantissa) << shift) + offset).to_string();
            let value = number(&digits);
            prop_assert_eq!(value.nearest_real(), digits.parse().ok());
            let sent: Scalar = codec::decode(&codec::encode(&value)).unwrap();
            prop_assert_eq!(sent.number_text(), Some(digits));
        }
    }
}

//! Conversions between numbers, text and truth.

use bytes::Bytes;
use kruh_types::{
    IBig,
    Scalar::{self, BigInteger, Boolean, Integer, Json, Null, Real, Text},
};

use crate::{Type, calendar};

/// The digits of a real that its text shows.
const SIGNIFICANT_DIGITS: usize = 15;
const DIGITS: &[u8] = b"0123456789";

pub(crate) fn truth(value: &Scalar) -> Option<bool> {
    real(value).map(|number| number != 0.0)
}

pub(crate) fn boolean(truth: Option<bool>) -> Scalar {
    truth.map_or(Null, |truth| Integer(truth.into()))
}

/// A result that is not a number, such as infinity minus infinity, is null.
pub fn from_real(value: f64) -> Scalar {
    if value.is_nan() { Null } else { Real(value) }
}

/// Text counts as the number that it starts with, or as zero.
pub(crate) fn number(value: &Scalar) -> Scalar {
    let Text(text) = value else { return value.clone() };
    let text = without_leading_space(text);
    if let Some(infinity) = infinity(text) {
        return infinity;
    }
    let whole_end = skip_signed_digits(text, 0);
    let mantissa_end = skip_all(text, skip_one(text, whole_end, b"."), DIGITS);
    let exponent_end = skip_signed_digits(text, skip_one(text, mantissa_end, b"eE"));
    parse_number(&text[..exponent_end])
        .or_else(|| parse_number(&text[..mantissa_end]))
        .unwrap_or(Integer(0))
}

/// The text of an infinite real reads back as one, as in SQLite 3.55.
fn infinity(text: &[u8]) -> Option<Scalar> {
    let (word, real) = match text.strip_prefix(b"-") {
        Some(word) => (word, f64::NEG_INFINITY),
        None => (text.strip_prefix(b"+").unwrap_or(text), f64::INFINITY),
    };
    word.eq_ignore_ascii_case(b"inf").then_some(Real(real))
}

/// Where a number is needed, even an integer that is too long to be exact is one.
fn parse_number(text: &[u8]) -> Option<Scalar> {
    Scalar::number(text).or_else(|| str::from_utf8(text).ok()?.parse().ok().map(Real))
}

/// A number, or text that is one as a whole. Anything else is null.
pub(crate) fn strict_number(value: &Scalar) -> Scalar {
    match value {
        Text(text) => {
            Scalar::number(text).or_else(|| infinity(without_leading_space(text))).unwrap_or(Null)
        }
        other => other.clone(),
    }
}

/// Unlike Rust, SQLite counts the vertical tab as space.
fn without_leading_space(text: &[u8]) -> &[u8] {
    &text[skip_all(text, 0, b" \t\n\x0b\x0c\r")..]
}

/// The offset behind the run of bytes of `set` that starts at `from`.
fn skip_all(text: &[u8], from: usize, set: &[u8]) -> usize {
    from + text[from..].iter().take_while(|byte| set.contains(byte)).count()
}

/// The offset behind the byte at `from` if that is in `set`, and else `from`.
fn skip_one(text: &[u8], from: usize, set: &[u8]) -> usize {
    if text.get(from).is_some_and(|byte| set.contains(byte)) { from + 1 } else { from }
}

fn skip_signed_digits(text: &[u8], from: usize) -> usize {
    skip_all(text, skip_one(text, from, b"+-"), DIGITS)
}

pub fn real(value: &Scalar) -> Option<f64> {
    number(value).nearest_real()
}

/// An integer or null. Reals go towards zero, and of text only the leading digits count.
pub(crate) fn whole(value: &Scalar) -> Scalar {
    match value {
        Null | Integer(_) | BigInteger(_) => value.clone(),
        Boolean(_) | Json(_) => whole(&value.clone().into_plain()),
        Real(real) => match IBig::try_from(real.trunc()).map(Scalar::integer) {
            Ok(integer @ (Integer(_) | BigInteger(_))) => integer,
            // No integer is that large. SQLite gives the nearest of 64 bits.
            _ => Integer(*real as i64),
        },
        Text(text) => {
            let text = without_leading_space(text);
            let end = skip_signed_digits(text, 0);
            whole(&parse_number(&text[..end]).unwrap_or(Integer(0)))
        }
    }
}

/// A count or a position, which goes no further than 64 bits reach.
pub(crate) fn integer(value: &Scalar) -> Option<i64> {
    match whole(value) {
        Integer(integer) => Some(integer),
        other => other.nearest_real().map(|real| real as i64),
    }
}

pub fn text(value: &Scalar) -> Option<Bytes> {
    match value {
        Null => None,
        Integer(integer) => Some(integer.to_string().into()),
        BigInteger(integer) => Some(integer.to_string().into()),
        Real(f64::INFINITY) => Some("Inf".into()),
        Real(f64::NEG_INFINITY) => Some("-Inf".into()),
        Real(real) => Some(real_text(*real).into()),
        Text(text) | Json(text) => Some(text.clone()),
        Boolean(truth) => Some(u8::from(*truth).to_string().into()),
    }
}

/// A real's text always has a point, so that it does not read as an integer.
fn real_text(real: f64) -> String {
    let scientific = format!("{:.*e}", SIGNIFICANT_DIGITS - 1, real + 0.0);
    let Some((mantissa, exponent)) = scientific.split_once('e') else { return scientific };
    let shortest = |text: &str| format!("{:?}", text.parse().unwrap_or(real));
    match exponent.parse().unwrap_or(0) {
        -4..15 => shortest(&scientific),
        exponent => format!("{}e{exponent:+03}", shortest(mantissa)),
    }
}

pub(crate) fn cast(value: &Scalar, to: Type) -> Scalar {
    /// Below this, a whole real that was read from text is taken for an integer.
    const SURELY_EXACT: f64 = (1_u64 << 51) as f64;
    match to {
        Type::Integer => whole(value),
        Type::Real => real(value).map_or(Null, Real),
        Type::Text => text(value).map_or(Null, Text),
        Type::Date | Type::Timestamp => calendar::cast(value, to).unwrap_or(Null),
        Type::Numeric => match (value, number(value)) {
            (Text(_), Real(real)) if real.fract() == 0.0 && real.abs() < SURELY_EXACT => {
                Integer(real as i64)
            }
            (_, number) => number,
        },
    }
}

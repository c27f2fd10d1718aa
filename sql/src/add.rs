//! Adds to the number that a query would find in a record. The rest of the record keeps its bytes.

use bytes::Bytes;
use kruh_types::{BigInteger, Error, Scalar};

use crate::{object, quote};

/// Up to here, a real can hold every integer.
const EXACT_REALS: f64 = (1_u64 << 53) as f64;

/// The record's next value, and the sum. A record or a field that is absent counts as 0, and so does
/// a field that is null. Without a `field`, the whole value is the number.
pub fn add_to(
    value: Option<&Bytes>,
    field: Option<&str>,
    by: &Scalar,
) -> Result<(Bytes, Scalar), Error> {
    let Some(field) = field else {
        let current = match value {
            Some(value) => Scalar::evident_number(object::without_byte_order_mark(value)),
            None => Some(Scalar::Integer(0)),
        };
        let current = current.ok_or_else(|| Error::invalid("the value is not a number"))?;
        let (sum, text) = exact_sum(&current, by)?;
        return Ok((text.into(), sum));
    };
    let empty = Bytes::from_static(b"{}");
    let row = value.unwrap_or(&empty);
    let members = object::members(row)
        .ok_or_else(|| Error::invalid("the value is not a JSON object, so it has no fields"))?;
    let place = object::find(members.iter().map(|member| &*member.name), field);
    let Some(member) = place.map(|place| &members[place]) else {
        let (sum, text) = exact_sum(&Scalar::Integer(0), by)?;
        return Ok((
            object::with_member(row, !members.is_empty(), field, text.as_bytes()).into(),
            sum,
        ));
    };
    let current = match member.value(|text| row.slice_ref(text)) {
        Scalar::Null => Scalar::Integer(0),
        number if number.is_number() => number,
        _ => return Err(Error::invalid(format!("the field {} is not a number", quote(field)))),
    };
    let (sum, text) = exact_sum(&current, by)?;
    Ok((member.replaced_in(row, text.as_bytes()).into(), sum))
}

/// Whether what [`add_to`] would find is absent, or is a 64-bit integer in its shortest form under exactly this name.
pub fn holds_plain_integer(value: Option<&Bytes>, field: Option<&str>) -> bool {
    let Some(value) = value else { return true };
    let Some(field) = field else { return plain_integer(value).is_some() };
    let Some(members) = object::members(value) else { return false };
    let place = object::find(members.iter().map(|member| &*member.name), field);
    place.is_none_or(|place| {
        members[place].name == field && plain_integer(members[place].json).is_some()
    })
}

/// The 64-bit integer of which `text` is the shortest form.
pub fn plain_integer(text: &[u8]) -> Option<i64> {
    let integer: i64 = std::str::from_utf8(text).ok()?.parse().ok()?;
    (integer.to_string().as_bytes() == text).then_some(integer)
}

/// The sum and its text. A sum of integers is never rounded.
fn exact_sum(left: &Scalar, right: &Scalar) -> Result<(Scalar, String), Error> {
    // Many languages write 1 as 1.0, and that must not round a large counter.
    let right = &match *right {
        Scalar::Real(real) if real.fract() == 0.0 && real.abs() <= EXACT_REALS => {
            Scalar::Integer(real as i64)
        }
        _ => right.clone(),
    };
    let sum = match (left.exact_integer(), right.exact_integer()) {
        (Some(left), Some(right)) => {
            Some(Scalar::integer(left + right)).filter(|sum| !matches!(sum, Scalar::Real(_)))
        }
        _ => {
            let sum =
                left.nearest_real().zip(right.nearest_real()).map(|(left, right)| left + right);
            sum.filter(|sum| sum.is_finite()).map(Scalar::Real)
        }
    };
    let text = sum.as_ref().and_then(Scalar::number_text);
    sum.zip(text).ok_or_else(|| {
        Error::invalid(format!("the sum would have over {} digits", BigInteger::MAX_DIGITS))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(value: Option<&str>, field: Option<&str>, by: &str) -> Result<String, Error> {
        let value = value.map(|value| Bytes::from(value.to_owned()));
        let (next, _) = add_to(value.as_ref(), field, &Scalar::number(by.as_bytes()).unwrap())?;
        Ok(String::from_utf8(next.into()).unwrap())
    }

    #[test]
    fn only_the_number_changes() {
        for (value, field, by, next) in [
            (None, None, "-3", "-3"),
            (Some("41\n"), None, "1", "42"),
            (Some("9223372036854775807"), None, "1", "9223372036854775808"),
            (Some("1"), None, "0.5", "1.5"),
            (Some("9007199254740993"), None, "2.0", "9007199254740995"),
            (None, Some("a\"b"), "2", r#"{"a\"b":2}"#),
            (
                Some(r#"{ "x": 1.10, "N" : 5 , "y": [] }"#),
                Some("n"),
                "2",
                r#"{ "x": 1.10, "N" : 7 , "y": [] }"#,
            ),
            (Some(r#"{"n":1,"N":2,"n":3}"#), Some("n"), "1", r#"{"n":1,"N":2,"n":4}"#),
            (Some(r#"{"n": null}"#), Some("n"), "1", r#"{"n": 1}"#),
            (Some(r#"{"n":}"#), Some("n"), "1", r#"{"n":1}"#),
            (Some("{\"a\": 1\n}\n"), Some("n"), "1", "{\"a\": 1,\"n\":1\n}\n"),
            (Some(r#"{"a": 1, }"#), Some("n"), "1", r#"{"a": 1,"n":1 }"#),
        ] {
            assert_eq!(add(value, field, by).unwrap(), next);
        }
    }

    #[test]
    fn what_is_no_number_is_never_overwritten() {
        let largest = "9".repeat(BigInteger::MAX_DIGITS);
        for (value, field) in [
            ("", None),
            ("12 monkeys", None),
            ("12e4567", None),
            (r#"{"n": 1}"#, None),
            (&largest, None),
            ("1", Some("n")),
            (r#"{"n": "1"}"#, Some("n")),
            (r#"{"n": true}"#, Some("n")),
            (r#"{"n": [1]}"#, Some("n")),
            (r#"{"n": 1e999}"#, Some("n")),
        ] {
            assert!(add(Some(value), field, "1").is_err(), "{value}");
        }
    }
}

//! The values that a statement is given beside its text.

use kruh_proto::Scalar;

use crate::{Bytes, Error, Value};

/// A value for a `?` or a `:name` in a statement. It is never read as SQL.
///
/// Numbers, booleans, text and a [`Value`] convert into one, and `None` is `NULL`.
#[derive(Debug, Clone, PartialEq)]
pub struct Parameter(pub(crate) Scalar);

impl Parameter {
    /// The value that this JSON spells. An object or an array is stored as such, and not as text.
    pub fn json(json: &str) -> Result<Self, Error> {
        kruh_types::text::parse_json_value(json).map(Self)
    }
}

macro_rules! from {
    ($($value:ident: $type:ty => $scalar:expr,)*) => {$(
        impl From<$type> for Parameter {
            fn from($value: $type) -> Self {
                Self($scalar)
            }
        }
    )*};
}

from! {
    truth: bool => Scalar::Boolean(truth),
    integer: i32 => Scalar::Integer(integer.into()),
    integer: u32 => Scalar::Integer(integer.into()),
    integer: i64 => Scalar::Integer(integer),
    integer: u64 => Scalar::integer(integer.into()),
    real: f64 => if real.is_nan() { Scalar::Null } else { Scalar::Real(real) },
    text: &str => Scalar::Text(Bytes::copy_from_slice(text.as_bytes())),
    text: String => Scalar::Text(text.into()),
    text: Bytes => Scalar::Text(text),
    value: Value => match value {
        Value::Null => Scalar::Null,
        Value::Integer(integer) => Scalar::Integer(integer),
        Value::BigInteger(digits) => Scalar::number_or_text(digits.into()),
        Value::Real(real) => Self::from(real).0,
        Value::Text(text) => Scalar::Text(text),
    },
}

impl<T: Into<Parameter>> From<Option<T>> for Parameter {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self(Scalar::Null), Into::into)
    }
}

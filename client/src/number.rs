//! The numbers that an add takes and gives.

use std::{fmt, str::FromStr};

use kruh_proto::Scalar;

use crate::Error;

/// An exact integer of up to 308 digits, or a real.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Number(pub(crate) Scalar);

impl Number {
    /// The number, if it is an integer that fits.
    pub fn to_i64(&self) -> Option<i64> {
        self.0.exact_integer()?.try_into().ok()
    }

    /// The nearest real.
    pub fn to_f64(&self) -> f64 {
        self.0.nearest_real().unwrap_or(f64::NAN)
    }
}

macro_rules! from_integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Number {
            fn from(integer: $integer) -> Self {
                Self(Scalar::integer(integer.into()))
            }
        }
    )*};
}

from_integers!(i32, u32, i64, u64, i128, u128, usize);

/// An add refuses a real that is not finite.
impl From<f64> for Number {
    fn from(real: f64) -> Self {
        Self(Scalar::Real(real))
    }
}

impl FromStr for Number {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let number = Scalar::number(text.as_bytes());
        number
            .map(Self)
            .ok_or_else(|| Error::invalid("a number is in decimal, such as 7, -2 or 0.5"))
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.number_text().unwrap_or_default().fmt(f)
    }
}

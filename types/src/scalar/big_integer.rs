//! Integers that do not fit an `i64`, such as unsigned 64-bit ids.

use std::{cmp::Ordering, fmt, sync::LazyLock};

use bytes::Bytes;
use dashu_int::{IBig, ops::Abs};
use serde::{Deserialize, Serialize};

/// The least integer with too many digits.
static TOO_LARGE: LazyLock<IBig> = LazyLock::new(|| IBig::from(10).pow(BigInteger::MAX_DIGITS));

/// An integer outside the range of `i64`, so that each integer has only one form as a `Scalar`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Bytes", into = "Bytes")]
pub struct BigInteger(IBig);

impl BigInteger {
    /// Every integer of this many digits lies between two finite reals, by which indexes and top-k
    /// place it. The limit also bounds the time that arithmetic takes.
    pub const MAX_DIGITS: usize = 308;

    /// `None` if `value` fits an `i64`, or has too many digits.
    pub(super) fn new(value: &IBig) -> Option<Self> {
        let is_big = i64::try_from(value).is_err() && value.abs() < *TOO_LARGE;
        is_big.then(|| Self(value.clone()))
    }

    pub fn value(&self) -> &IBig {
        &self.0
    }

    pub fn nearest_real(&self) -> f64 {
        self.0.to_f64().value()
    }

    pub(super) fn compare_with_real(&self, real: f64) -> Ordering {
        // Rounding never takes an integer past `real`, so only a tie needs a closer look.
        self.nearest_real().total_cmp(&real).then_with(|| {
            let whole = IBig::try_from(real).expect("a real that ties with an integer is finite");
            self.0.cmp(&whole)
        })
    }
}

impl From<BigInteger> for Bytes {
    fn from(integer: BigInteger) -> Self {
        integer.0.to_be_bytes().into()
    }
}

impl TryFrom<Bytes> for BigInteger {
    type Error = &'static str;

    fn try_from(bytes: Bytes) -> Result<Self, Self::Error> {
        Self::new(&IBig::from_be_bytes(&bytes)).ok_or("a big integer is out of its range")
    }
}

impl fmt::Display for BigInteger {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

/// `IBig` itself leaves out the middle digits.
impl fmt::Debug for BigInteger {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

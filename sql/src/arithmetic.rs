//! Arithmetic. Integers stay exact, also past 64 bits, so that distinct ids give distinct results.

use kruh_types::{
    IBig,
    Scalar::{self, Integer, Null, Real},
};

use crate::convert::{from_real, number, real, whole};

pub fn add(left: &Scalar, right: &Scalar) -> Scalar {
    compute(left, right, i64::checked_add, |a, b| Some(a + b), |a, b| a + b)
}

pub(crate) fn subtract(left: &Scalar, right: &Scalar) -> Scalar {
    compute(left, right, i64::checked_sub, |a, b| Some(a - b), |a, b| a - b)
}

pub(crate) fn multiply(left: &Scalar, right: &Scalar) -> Scalar {
    compute(left, right, i64::checked_mul, |a, b| Some(a * b), |a, b| a * b)
}

/// The quotient of two integers is an integer only if nothing remains.
pub(crate) fn divide(left: &Scalar, right: &Scalar) -> Scalar {
    if real(right) == Some(0.0) {
        return Null;
    }
    let small = |a: i64, b: i64| a.checked_div(b).filter(|_| a % b == 0);
    let big = |a: IBig, b: IBig| (&a % &b).is_zero().then(|| a / b);
    compute(left, right, small, big, |a, b| a / b)
}

/// As in SQLite, both sides are cut to integers first, and yet a real among them gives a real.
pub(crate) fn remainder(left: &Scalar, right: &Scalar) -> Scalar {
    let (dividend, divisor) = (whole(left).exact_integer(), whole(right).exact_integer());
    let (Some(dividend), Some(divisor)) = (dividend, divisor) else { return Null };
    if divisor.is_zero() {
        return Null;
    }
    let remainder = Scalar::integer(dividend % divisor);
    if matches!(number(left), Real(_)) || matches!(number(right), Real(_)) {
        real(&remainder).map_or(Null, Real)
    } else {
        remainder
    }
}

/// Tries each way in turn, from the fastest exact one to the one that rounds.
fn compute(
    left: &Scalar,
    right: &Scalar,
    on_small_integers: impl Fn(i64, i64) -> Option<i64>,
    on_big_integers: impl Fn(IBig, IBig) -> Option<IBig>,
    on_reals: impl Fn(f64, f64) -> f64,
) -> Scalar {
    let (left, right) = (number(left), number(right));
    if let (Integer(a), Integer(b)) = (&left, &right)
        && let Some(exact) = on_small_integers(*a, *b)
    {
        return Integer(exact);
    }
    if let (Some(a), Some(b)) = (left.exact_integer(), right.exact_integer())
        && let Some(exact) = on_big_integers(a, b)
    {
        return Scalar::integer(exact);
    }
    match (real(&left), real(&right)) {
        (Some(a), Some(b)) => from_real(on_reals(a, b)),
        _ => Null,
    }
}

/// Halves round away from zero. The point is moved in decimal, where 2.675 is exactly a half.
pub(crate) fn round(value: f64, digits: i64) -> f64 {
    let shift = |value: f64, places: i64| format!("{value}e{places}").parse().unwrap_or(value);
    match digits.min(30) {
        ..=0 => value.round(),
        digits => match shift(value, digits) {
            shifted if shifted.is_finite() => shift(shifted.round(), -digits),
            _ => value,
        },
    }
}

//! Arithmetic. Integers stay exact, also past 64 bits, so that distinct ids give distinct results.

use std::ops::{Add, Div, Mul, Sub};

use kruh_types::{
    IBig,
    Scalar::{self, Integer, Null, Real},
};

use crate::convert::{from_real, number, real, whole};

const MAX_ROUND_DIGITS: i64 = 30;

pub fn add(left: &Scalar, right: &Scalar) -> Scalar {
    compute(left, right, i64::checked_add, |left, right| Some(left + right), f64::add)
}

pub(crate) fn subtract(left: &Scalar, right: &Scalar) -> Scalar {
    compute(left, right, i64::checked_sub, |left, right| Some(left - right), f64::sub)
}

pub(crate) fn multiply(left: &Scalar, right: &Scalar) -> Scalar {
    compute(left, right, i64::checked_mul, |left, right| Some(left * right), f64::mul)
}

/// The quotient of two integers is an integer only if nothing remains.
pub(crate) fn divide(left: &Scalar, right: &Scalar) -> Scalar {
    if real(right) == Some(0.0) {
        return Null;
    }
    let small = |left: i64, right: i64| left.checked_div(right).filter(|_| left % right == 0);
    let big = |left: IBig, right: IBig| (&left % &right).is_zero().then(|| left / right);
    compute(left, right, small, big, f64::div)
}

/// As in SQLite, both sides are cut to integers first, and yet a real among them gives a real.
pub(crate) fn remainder(left: &Scalar, right: &Scalar) -> Scalar {
    let Some(dividend) = whole(left).exact_integer() else { return Null };
    let Some(divisor) = whole(right).exact_integer() else { return Null };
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
    let left = number(left);
    let right = number(right);
    if let (Integer(left), Integer(right)) = (&left, &right)
        && let Some(exact) = on_small_integers(*left, *right)
    {
        return Integer(exact);
    }
    if let (Some(left), Some(right)) = (left.exact_integer(), right.exact_integer())
        && let Some(exact) = on_big_integers(left, right)
    {
        return Scalar::integer(exact);
    }
    match (real(&left), real(&right)) {
        (Some(left), Some(right)) => from_real(on_reals(left, right)),
        _ => Null,
    }
}

/// Halves round away from zero. The point is moved in decimal, where 2.675 is exactly a half.
pub(crate) fn round(value: f64, digits: i64) -> f64 {
    let shift = |value: f64, places: i64| format!("{value}e{places}").parse().unwrap_or(value);
    let digits = digits.min(MAX_ROUND_DIGITS);
    if digits <= 0 {
        return value.round();
    }
    let shifted = shift(value, digits);
    if shifted.is_finite() { shift(shifted.round(), -digits) } else { value }
}

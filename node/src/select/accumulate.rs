//! The aggregate functions, as states that merge in any order.

use std::cmp::Ordering;

use kruh_proto::{
    Scalar::{
        BigInteger, Integer, Null, Real, Text, {self},
    },
    select::Accumulator::{
        Count, Empty, Greatest, Least, Sum, {self},
    },
};

use crate::sql::{
    Aggregate, from_real, real, {self},
};

/// The state after one value.
pub(super) fn single(function: Aggregate, value: Scalar) -> Accumulator {
    match function {
        _ if value == Null => Empty,
        Aggregate::Count | Aggregate::Concat => Count(1),
        Aggregate::Min => Least(value),
        Aggregate::Max => Greatest(value),
        Aggregate::Sum | Aggregate::Total | Aggregate::Avg => {
            let spelt = if let Text(text) = &value { Scalar::number(text) } else { None };
            match spelt.unwrap_or(value) {
                integer @ (Integer(_) | BigInteger(_)) => {
                    Sum { count: 1, integers: integer, reals: None }
                }
                other => {
                    let reals = real(&other).map(|real| (real, 0.0));
                    Sum { count: 1, integers: Integer(0), reals }
                }
            }
        }
    }
}

/// `Less` if `left` is the better of two minima or two maxima.
pub(super) fn rank(left: &Accumulator, right: &Accumulator) -> Ordering {
    match (left, right) {
        (Least(left), Least(right)) => left.cmp(right),
        (Greatest(left), Greatest(right)) => right.cmp(left),
        _ => (*left == Empty).cmp(&(*right == Empty)),
    }
}

pub(super) fn merge(total: &mut Accumulator, more: Accumulator) {
    match (total, more) {
        (Count(count), Count(more)) => *count = count.saturating_add(more),
        (Sum { count, integers, reals }, Sum { count: more, integers: whole, reals: other }) => {
            (*count, *integers) = (count.saturating_add(more), sql::add(integers, &whole));
            *reals = [*reals, other].into_iter().flatten().reduce(add);
        }
        (total, more) if rank(&more, total).is_lt() => *total = more,
        _ => {}
    }
}

/// Neumaier's sum, whose result hardly depends on the order in which the keepers answer.
fn add((left, left_error): (f64, f64), (right, right_error): (f64, f64)) -> (f64, f64) {
    let sum = left + right;
    if !sum.is_finite() {
        return (sum, 0.0);
    }
    let lost = if left.abs() >= right.abs() { (left - sum) + right } else { (right - sum) + left };
    (sum, left_error + right_error + lost)
}

pub(super) fn result(function: Aggregate, accumulator: Accumulator) -> Scalar {
    match (function, accumulator) {
        (Aggregate::Count, Empty) => Integer(0),
        (Aggregate::Total, Empty) => Real(0.0),
        (_, Empty) => Null,
        (_, Count(count)) => Integer(count as i64),
        (_, Least(value) | Greatest(value)) => value,
        (_, Sum { count, integers, reals }) => {
            if function == Aggregate::Sum && reals.is_none() {
                return integers;
            }
            let Some(integers) = real(&integers) else { return Null };
            let (sum, error) = add((integers, 0.0), reals.unwrap_or_default());
            let divisor = if function == Aggregate::Avg { count as f64 } else { 1.0 };
            from_real((sum + error) / divisor)
        }
    }
}

/// The bytes that it holds beyond its fixed size.
pub(super) fn size(accumulator: &Accumulator) -> usize {
    match accumulator {
        Least(value) | Greatest(value) | Sum { integers: value, .. } => value.size(),
        _ => 0,
    }
}

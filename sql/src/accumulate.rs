//! The aggregate functions, as states that merge in any order.

use std::cmp::Ordering;

use kruh_types::Scalar::{self, BigInteger, Integer, Null, Real, Text};
use serde::{Deserialize, Serialize};

use self::Accumulator::{Count, Empty, Greatest, Least, Sum};
use crate::{
    Aggregate, arithmetic,
    convert::{from_real, real},
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Accumulator {
    /// No value but null so far.
    Empty,
    Count(u64),
    Sum {
        count: u64,
        /// The exact sum of the values that are integers.
        integers: Scalar,
        /// The sum of the others, and what rounding has taken from it.
        reals: Option<(f64, f64)>,
    },
    Least(Scalar),
    Greatest(Scalar),
}

impl Accumulator {
    /// The state after one value.
    pub fn of(function: Aggregate, value: Scalar) -> Self {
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

    /// `Less` if this is the better of two minima or two maxima.
    pub fn rank(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Least(own), Least(other)) => own.cmp(other),
            (Greatest(own), Greatest(other)) => other.cmp(own),
            _ => (*self == Empty).cmp(&(*other == Empty)),
        }
    }

    pub fn merge(&mut self, more: Self) {
        match (self, more) {
            (Count(count), Count(more)) => *count = count.saturating_add(more),
            (
                Sum { count, integers, reals },
                Sum { count: more_count, integers: more_integers, reals: more_reals },
            ) => {
                *count = count.saturating_add(more_count);
                *integers = arithmetic::add(integers, &more_integers);
                *reals = match (*reals, more_reals) {
                    (Some(own), Some(more)) => Some(add_compensated(own, more)),
                    (own, more) => own.or(more),
                };
            }
            (total, more) if more.rank(total).is_lt() => *total = more,
            _ => {}
        }
    }

    pub fn result(self, function: Aggregate) -> Scalar {
        match (function, self) {
            (Aggregate::Count, Empty) => Integer(0),
            (Aggregate::Total, Empty) => Real(0.0),
            (_, Empty) => Null,
            (_, Count(count)) => Integer(count as i64),
            (_, Least(value) | Greatest(value)) => value,
            (Aggregate::Sum, Sum { integers, reals: None, .. }) => integers,
            (_, Sum { count, integers, reals }) => {
                let Some(integers) = real(&integers) else { return Null };
                let (sum, error) = add_compensated((integers, 0.0), reals.unwrap_or_default());
                let divisor = if function == Aggregate::Avg { count as f64 } else { 1.0 };
                from_real((sum + error) / divisor)
            }
        }
    }

    /// The bytes that the state holds beyond its fixed size.
    pub fn size(&self) -> usize {
        match self {
            Least(value) | Greatest(value) | Sum { integers: value, .. } => value.size(),
            _ => 0,
        }
    }
}

/// Neumaier's sum, whose result hardly depends on the order in which the keepers answer.
fn add_compensated((left, left_error): (f64, f64), (right, right_error): (f64, f64)) -> (f64, f64) {
    let sum = left + right;
    if !sum.is_finite() {
        return (sum, 0.0);
    }
    let lost = if left.abs() >= right.abs() { (left - sum) + right } else { (right - sum) + left };
    (sum, left_error + right_error + lost)
}

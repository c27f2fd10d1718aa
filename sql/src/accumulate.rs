//! The aggregate functions, as states that merge in any order.

use std::cmp::Ordering;

use kruh_types::{
    Error,
    Scalar::{self, BigInteger, Integer, Null, Real, Text},
    limits,
};
use serde::{Deserialize, Serialize};

use self::Accumulator::{Count, Empty, Greatest, Least, Moments, Sum};
use crate::{
    Aggregate, arithmetic,
    convert::{from_real, real, text},
    plan::AggregateCall,
    text_too_long,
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
    /// The sum of the squared distances from the mean, which Chan's formula merges without cancellation.
    Moments {
        count: u64,
        mean: f64,
        squares: f64,
    },
}

impl Accumulator {
    /// The state after one value.
    pub fn of(function: Aggregate, value: Scalar) -> Self {
        match function {
            _ if value == Null => Empty,
            Aggregate::Spread { .. } => {
                Moments { count: 1, mean: real(&value).unwrap_or(0.0), squares: 0.0 }
            }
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
            _ => Count(1),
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
            (
                Moments { count, mean, squares },
                Moments { count: more_count, mean: more_mean, squares: more_squares },
            ) => {
                let distance = more_mean - *mean;
                let share = more_count as f64 / (*count as f64 + more_count as f64);
                *squares += more_squares + distance * distance * *count as f64 * share;
                *mean += distance * share;
                *count = count.saturating_add(more_count);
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
            (Aggregate::Spread { is_of_sample, is_deviation }, Moments { count, squares, .. }) => {
                let variance = squares / (count as f64 - f64::from(u8::from(is_of_sample)));
                from_real(if is_deviation { variance.sqrt() } else { variance })
            }
            (_, Moments { .. }) => Null,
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

/// The state of an aggregate that must see each value. A quantile must get them in ascending order.
pub(crate) struct Collector<'a> {
    call: &'a AggregateCall,
    accumulator: Accumulator,
    joined: Option<Vec<u8>>,
    /// Where a quantile lies among the values, counted from 0, and the values on both sides of that.
    place: f64,
    around: [Scalar; 2],
    seen: u64,
}

impl<'a> Collector<'a> {
    /// `count` is how many values there will be.
    pub fn new(call: &'a AggregateCall, count: u64) -> Self {
        let fraction = call.fraction().unwrap_or(0.5);
        let place = match call.function {
            Aggregate::DiscreteQuantile => ((count as f64 * fraction).ceil() - 1.0).max(0.0),
            _ => count.saturating_sub(1) as f64 * fraction,
        };
        Self { call, accumulator: Empty, joined: None, place, around: [Null, Null], seen: 0 }
    }

    /// Takes a value that is not null, and that so many rows have.
    pub fn add(&mut self, value: Scalar, rows: u64) {
        let rows = if self.call.is_distinct { 1 } else { rows };
        let places = self.seen..self.seen.saturating_add(rows);
        self.seen = places.end;
        match self.call.function {
            Aggregate::Concat => self.concatenate(&value, rows),
            function if function.is_quantile() => {
                for (place, side) in
                    [self.place.floor(), self.place.ceil()].into_iter().zip(&mut self.around)
                {
                    if places.contains(&(place as u64)) {
                        *side = value.clone();
                    }
                }
            }
            function => self.accumulator.merge(Accumulator::of(function, value)),
        }
    }

    pub fn size(&self) -> usize {
        self.joined.as_ref().map_or(0, Vec::len)
    }

    pub fn finish(self) -> Result<Scalar, Error> {
        let [below, above] = self.around;
        Ok(match (self.call.function, self.joined) {
            (_, Some(joined)) if joined.len() > limits::VALUE_BYTES => return Err(text_too_long()),
            (_, Some(joined)) => Text(joined.into()),
            (Aggregate::DiscreteQuantile, _) => below,
            (function, _) if function.is_quantile() => {
                match (below.nearest_real(), above.nearest_real()) {
                    (Some(low), Some(high)) if low == high => Real(low),
                    (Some(low), Some(high)) => from_real(low + (high - low) * self.place.fract()),
                    // Nothing lies between two texts.
                    _ => below,
                }
            }
            (function, _) => self.accumulator.result(function),
        })
    }

    /// Appends `value` so many times, and stops once the text is longer than a value may be.
    fn concatenate(&mut self, value: &Scalar, times: u64) {
        let separator =
            self.call.argument.as_ref().map_or(Some(",".into()), text).unwrap_or_default();
        let value = text(value).unwrap_or_default();
        let is_first = self.joined.is_none();
        let joined = self.joined.get_or_insert_default();
        for time in 0..times.min(limits::VALUE_BYTES as u64 + 2) {
            if joined.len() > limits::VALUE_BYTES {
                break;
            }
            if !(is_first && time == 0) {
                joined.extend(&separator);
            }
            joined.extend(&value);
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

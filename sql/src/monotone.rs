//! Scores that only rise, or only fall, with each of their columns, and how high one can still be.
//!
//! The bound is computed in intervals, by the same operations in the same order as the score. So
//! rounding can never put a row's score above it.

use crate::{Expr, Function, Operator, bounds::constant};

/// From this magnitude on, an exact integer may lie between two reals.
const INEXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

#[derive(Clone, Copy)]
struct Interval {
    low: f64,
    high: f64,
}

impl Interval {
    const ALL: Self = Self { low: f64::NEG_INFINITY, high: f64::INFINITY };
    const ZERO: Self = Self { low: 0.0, high: 0.0 };
}

/// A score, turned so that higher is better.
pub struct Monotone {
    /// The sign of each column's weight tells whether the score rises with it.
    pub columns: Vec<(String, f64)>,
    /// The score is a constant plus its columns times their weights.
    pub is_linear: bool,
    root: Term,
}

enum Term {
    Constant(Interval),
    Column(String),
    /// Folded from the left.
    Chain(Box<Term>, Vec<(Operator, Term)>),
    Call(Function, Vec<Term>),
}

impl Expr {
    /// `None` unless this score is certain to be monotone in columns that hold numbers.
    pub fn monotone(&self, descends: bool) -> Option<Monotone> {
        let root = Term::new(self)?;
        let root = if descends { root } else { root.negated() };
        let mut is_linear = true;
        let mut columns: Vec<(String, f64)> = Vec::new();
        for (column, weight) in root.weights(&mut is_linear)? {
            match columns.iter_mut().find(|(other, _)| *other == column) {
                Some((_, sum)) if sum.is_sign_positive() == weight.is_sign_positive() => {
                    *sum += weight
                }
                Some(_) => return None,
                None => columns.push((column, weight)),
            }
        }
        let is_sound = !columns.is_empty() && columns.iter().all(|(_, weight)| weight.is_finite());
        is_sound.then_some(Monotone { columns, is_linear, root })
    }
}

impl Monotone {
    /// Whether nothing overflows while no column's magnitude is above `max`.
    pub fn is_finite_within(&self, max: f64) -> bool {
        let Interval { low, high } = self.root.interval(&|_| Interval { low: -max, high: max });
        // A factor of zero would hide an overflow before it.
        low.is_finite() && high.is_finite() && self.columns.iter().all(|(_, weight)| *weight != 0.0)
    }

    /// The highest score of a row whose columns are at best `values`. A value is negated if the
    /// score falls with its column.
    pub fn ceiling(&self, values: &[f64]) -> f64 {
        let interval = |wanted: &str| {
            for ((column, weight), &value) in self.columns.iter().zip(values) {
                if column == wanted {
                    return if weight.is_sign_positive() {
                        Interval { low: f64::NEG_INFINITY, high: value }
                    } else {
                        Interval { low: -value, high: f64::INFINITY }
                    };
                }
            }
            Interval::ALL
        };
        self.root.interval(&interval).high
    }
}

impl Term {
    fn new(expr: &Expr) -> Option<Self> {
        if let Some(value) = constant(expr) {
            let (low, high) = value.enclosure()?;
            return low.is_finite().then_some(Self::Constant(Interval { low, high }));
        }
        let all = |exprs: &[Expr]| exprs.iter().map(Self::new).collect::<Option<Vec<_>>>();
        match expr {
            Expr::Value | Expr::Column(_) => Some(Self::Column(expr.name()?.to_owned())),
            Expr::Chain(first, links) => {
                let links =
                    links.iter().map(|(operator, right)| Some((*operator, Self::new(right)?)));
                Some(Self::Chain(Self::new(first)?.into(), links.collect::<Option<_>>()?))
            }
            Expr::Call(Function::Plus, operands) => Self::new(operands.first()?),
            Expr::Call(Function::Negate, operands) => Some(Self::new(operands.first()?)?.negated()),
            Expr::Call(function @ (Function::Min | Function::Max | Function::Sqrt), operands) => {
                Some(Self::Call(*function, all(operands)?))
            }
            _ => None,
        }
    }

    fn negated(self) -> Self {
        Self::Chain(Self::Constant(Interval::ZERO).into(), vec![(Operator::Subtract, self)])
    }

    /// Each mention of a column, with the factor that it is multiplied by.
    fn weights(&self, is_linear: &mut bool) -> Option<Vec<(String, f64)>> {
        let (first, links) = match self {
            Self::Constant(_) => return Some(Vec::new()),
            Self::Column(name) => return Some(vec![(name.clone(), 1.0)]),
            Self::Call(_, operands) => {
                *is_linear = false;
                let weights: Option<Vec<_>> =
                    operands.iter().map(|operand| operand.weights(is_linear)).collect();
                return Some(weights?.concat());
            }
            Self::Chain(first, links) => (first, links),
        };
        let value = |term: &Self| term.interval(&|_| Interval::ZERO);
        let scaled = |weights: Vec<(String, f64)>, factor: f64| {
            weights
                .into_iter()
                .map(|(column, weight)| (column, weight * factor))
                .collect::<Vec<_>>()
        };
        let mut weights = first.weights(is_linear)?;
        // `so_far` means something only while there has been no column.
        let mut so_far = value(first);
        for (operator, right) in links {
            let more = right.weights(is_linear)?;
            let factor = value(right).low;
            match operator {
                Operator::Add => weights.extend(more),
                Operator::Subtract => weights.extend(scaled(more, -1.0)),
                Operator::Multiply if weights.is_empty() => weights = scaled(more, so_far.low),
                Operator::Multiply if more.is_empty() => weights = scaled(weights, factor),
                Operator::Divide if more.is_empty() && factor != 0.0 => {
                    weights = scaled(weights, 1.0 / factor)
                }
                _ => return None,
            }
            so_far = apply(*operator, so_far, value(right));
        }
        Some(weights)
    }

    fn interval(&self, column: &dyn Fn(&str) -> Interval) -> Interval {
        match self {
            Self::Constant(interval) => *interval,
            Self::Column(name) => column(name),
            Self::Chain(first, links) => {
                links.iter().fold(first.interval(column), |left, (operator, right)| {
                    apply(*operator, left, right.interval(column))
                })
            }
            Self::Call(function, operands) => {
                let pick = if *function == Function::Min { f64::min } else { f64::max };
                let intervals = operands.iter().map(|operand| operand.interval(column));
                let picked = intervals.reduce(|left, right| Interval {
                    low: pick(left.low, right.low),
                    high: pick(left.high, right.high),
                });
                let Interval { low, high } = picked.unwrap_or(Interval::ALL);
                if *function == Function::Sqrt {
                    Interval { low: low.max(0.0).sqrt(), high: high.max(0.0).sqrt() }
                } else {
                    Interval { low, high }
                }
            }
        }
    }
}

fn apply(operator: Operator, left: Interval, right: Interval) -> Interval {
    let operate = |left: f64, right: f64| match operator {
        Operator::Add => left + right,
        Operator::Subtract => left - right,
        Operator::Multiply if left == 0.0 || right == 0.0 => 0.0,
        Operator::Multiply => left * right,
        _ => left / right,
    };
    // Two infinities that cancel give NaN, which `min` and `max` pass over: another corner has each.
    let corners = [
        operate(left.low, right.low),
        operate(left.low, right.high),
        operate(left.high, right.low),
        operate(left.high, right.high),
    ];
    let low = corners.into_iter().fold(f64::NAN, f64::min);
    let high = corners.into_iter().fold(f64::NAN, f64::max);
    if low.is_nan() {
        return Interval::ALL;
    }
    Interval {
        low: if low.abs() >= INEXACT { low.next_down() } else { low },
        high: if high.abs() >= INEXACT { high.next_up() } else { high },
    }
}

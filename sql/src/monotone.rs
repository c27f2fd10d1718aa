//! Scores that only rise, or only fall, with each of their columns, and how high one can still be.
//!
//! The bound is computed in intervals, by the same operations in the same order as the score. So
//! rounding can never put a row's score above it.

use crate::{Expr, Function, Operator, bounds::constant};

/// From here on, an exact integer may lie between two reals.
const INEXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

type Interval = (f64, f64);

/// A score, turned so that higher is better.
pub struct Monotone {
    /// The sign of each column's weight tells whether the score rises with it.
    pub columns: Vec<(String, f64)>,
    /// It is a constant plus its columns times their weights.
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
    /// `None` unless it is certain to be monotone in columns that hold numbers.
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
    /// Whether nothing overflows while no column's magnitude is above `most`.
    pub fn is_finite_within(&self, most: f64) -> bool {
        let (low, high) = self.root.interval(&|_| (-most, most));
        // A factor of zero would hide an overflow before it.
        low.is_finite() && high.is_finite() && self.columns.iter().all(|(_, weight)| *weight != 0.0)
    }

    /// The highest score of a row whose columns are at best `values`. Each is negated where the
    /// score falls with it.
    pub fn ceiling(&self, values: &[f64]) -> f64 {
        let interval = |wanted: &str| {
            let mut columns = self.columns.iter().zip(values);
            match columns.find(|((column, _), _)| column == wanted) {
                Some(((_, weight), &value)) if weight.is_sign_positive() => {
                    (f64::NEG_INFINITY, value)
                }
                Some((_, &value)) => (-value, f64::INFINITY),
                None => (f64::NEG_INFINITY, f64::INFINITY),
            }
        };
        self.root.interval(&interval).1
    }
}

impl Term {
    fn new(expr: &Expr) -> Option<Self> {
        if let Some(value) = constant(expr) {
            return value.enclosure().filter(|(floor, _)| floor.is_finite()).map(Self::Constant);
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
        Self::Chain(Self::Constant((0.0, 0.0)).into(), vec![(Operator::Subtract, self)])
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
        let value = |term: &Self| term.interval(&|_| (0.0, 0.0));
        let scaled = |weights: Vec<(String, f64)>, factor: f64| {
            weights
                .into_iter()
                .map(|(column, weight)| (column, weight * factor))
                .collect::<Vec<_>>()
        };
        // `so_far` means something only while there has been no column.
        let (mut weights, mut so_far) = (first.weights(is_linear)?, value(first));
        for (operator, right) in links {
            let (more, (factor, _)) = (right.weights(is_linear)?, value(right));
            match operator {
                Operator::Add => weights.extend(more),
                Operator::Subtract => weights.extend(scaled(more, -1.0)),
                Operator::Multiply if weights.is_empty() => weights = scaled(more, so_far.0),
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
                let picked =
                    intervals.reduce(|left, right| (pick(left.0, right.0), pick(left.1, right.1)));
                let (low, high) = picked.unwrap_or((f64::NEG_INFINITY, f64::INFINITY));
                if *function == Function::Sqrt {
                    (low.max(0.0).sqrt(), high.max(0.0).sqrt())
                } else {
                    (low, high)
                }
            }
        }
    }
}

fn apply(operator: Operator, left: Interval, right: Interval) -> Interval {
    let operate = |a: f64, b: f64| match operator {
        Operator::Add => a + b,
        Operator::Subtract => a - b,
        Operator::Multiply if a == 0.0 || b == 0.0 => 0.0,
        Operator::Multiply => a * b,
        _ => a / b,
    };
    // Two infinities that cancel give NaN, which `min` and `max` pass over: another corner has each.
    let corners = [
        operate(left.0, right.0),
        operate(left.0, right.1),
        operate(left.1, right.0),
        operate(left.1, right.1),
    ];
    let (low, high) = (
        corners.into_iter().fold(f64::NAN, f64::min),
        corners.into_iter().fold(f64::NAN, f64::max),
    );
    if low.is_nan() {
        return (f64::NEG_INFINITY, f64::INFINITY);
    }
    (
        if low.abs() >= INEXACT { low.next_down() } else { low },
        if high.abs() >= INEXACT { high.next_up() } else { high },
    )
}

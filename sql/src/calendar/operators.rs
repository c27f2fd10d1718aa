//! Dates and times are text, so an operator is one of dates only where the statement shows that an operand is one.

use kruh_types::{Error, Scalar, limits};

use super::{DateFunction, Unit};
use crate::{Aggregate, Expr, Function, Operator, Type, expr::WindowFunction};

/// Each operator of dates puts a call around its left side.
const MAX_HEIGHT: usize = 4 * limits::SQL_DEPTH;

/// Tells which slots and subqueries are dates or times.
pub(crate) struct Times<'a>(pub &'a dyn Fn(&Expr) -> Option<Type>);

impl Times<'_> {
    /// Only what an expression itself shows.
    pub const AS_WRITTEN: Times<'static> = Times(&|_| None);

    pub fn type_of(&self, expr: &Expr) -> Option<Type> {
        use WindowFunction::{FirstValue, Lag, LastValue, Lead, NthValue};
        let is_within_day =
            |unit: &Expr| unit.literal().and_then(Unit::of).is_some_and(Unit::is_within_day);
        match expr {
            Expr::Aggregate { function: Aggregate::Min | Aggregate::Max, operands, .. } => {
                self.type_of(operands.first()?)
            }
            Expr::Window(window) => match window.function {
                FirstValue
                | Lag
                | LastValue
                | Lead
                | NthValue
                | WindowFunction::Aggregate { function: Aggregate::Min | Aggregate::Max, .. } => {
                    self.type_of(window.arguments.first()?)
                }
                _ => None,
            },
            Expr::Call(function, operands) => match (function, &operands[..]) {
                (Function::Cast(to @ (Type::Date | Type::Timestamp)), _) => Some(*to),
                (Function::Date(DateFunction::Now), _) => Some(Type::Timestamp),
                (Function::Date(DateFunction::Shift), [.., unit])
                | (Function::Date(DateFunction::Truncate), [unit, _])
                    if is_within_day(unit) =>
                {
                    Some(Type::Timestamp)
                }
                (
                    Function::Date(DateFunction::Shift)
                    | Function::Coalesce
                    | Function::Min
                    | Function::Max,
                    [time, ..],
                ) => self.type_of(time),
                (Function::Date(DateFunction::Truncate), _) => Some(Type::Date),
                _ => None,
            },
            other => self.0(other),
        }
    }

    /// Whether this operand makes the operator one of dates.
    pub fn makes_operation(&self, operand: &Expr, operator: Operator) -> bool {
        use Operator::*;
        match operator {
            Add | Subtract => is_interval(operand) || self.type_of(operand).is_some(),
            Equal | NotEqual | Less | LessOrEqual | Greater | GreaterOrEqual => {
                self.type_of(operand) == Some(Type::Timestamp)
            }
            _ => false,
        }
    }

    /// `left operator right`, where one of the two is a date, a time or an interval.
    pub fn operation(&self, left: Expr, operator: Operator, right: Expr) -> Expr {
        let is_minus = operator == Operator::Subtract;
        if !is_minus && operator != Operator::Add {
            let mut sides = [left, right];
            self.align(&mut sides);
            let [left, right] = sides;
            return Expr::binary(left, operator, right);
        }
        let is_reversed = !is_minus && (is_interval(&left) || self.type_of(&right).is_some());
        let (time, change) = if is_reversed { (right, left) } else { (left, right) };
        let mut operands = match change {
            Expr::Call(Function::Date(DateFunction::Interval), operands) => operands,
            other if is_minus && !other.literal().is_some_and(Scalar::is_number) => {
                return Expr::call(Function::Date(DateFunction::Minus), vec![time, other]);
            }
            days => vec![days, Expr::Literal(Scalar::Text("day".into()))],
        };
        if is_minus {
            operands[0] = Expr::call(Function::Negate, vec![operands[0].clone()]);
        }
        operands.insert(0, time);
        Expr::call(Function::Date(DateFunction::Shift), operands)
    }

    /// Times are spelt in several ways, which do not compare as text. So beside a timestamp, each operand becomes one.
    pub fn align(&self, operands: &mut [Expr]) {
        if operands.iter().any(|operand| self.type_of(operand) == Some(Type::Timestamp)) {
            for operand in operands {
                if !matches!(operand, Expr::Call(Function::Cast(Type::Timestamp), _)) {
                    *operand = Expr::call(Function::Cast(Type::Timestamp), vec![operand.clone()]);
                }
            }
        }
    }

    /// The same expression with operators of dates, where only its bound names show the need for them.
    pub fn apply_to(&self, expr: &Expr) -> Result<Expr, Error> {
        expr.rewrite(&mut |part| match part {
            Expr::Chain(first, links) => self.chain(first, links).map(Some),
            Expr::Call(Function::Between, operands) => {
                let mut operands: Vec<_> = operands
                    .iter()
                    .map(|operand| self.apply_to(operand))
                    .collect::<Result<_, _>>()?;
                self.align(&mut operands);
                Ok(Some(Expr::call(Function::Between, operands)))
            }
            _ => Ok(None),
        })
    }

    fn chain(&self, first: &Expr, links: &[(Operator, Expr)]) -> Result<Expr, Error> {
        let mut first = self.apply_to(first)?;
        let mut plain = Vec::new();
        for (operator, right) in links {
            let right = self.apply_to(right)?;
            if self.makes_operation(&right, *operator)
                || (plain.is_empty() && self.makes_operation(&first, *operator))
            {
                first = self.operation(
                    Expr::chain(first, std::mem::take(&mut plain)),
                    *operator,
                    right,
                );
                if first.height() > MAX_HEIGHT {
                    return Err(Error::invalid("the arithmetic of dates nests too deep"));
                }
            } else {
                plain.push((*operator, right));
            }
        }
        Ok(Expr::chain(first, plain))
    }
}

pub(crate) fn is_interval(expr: &Expr) -> bool {
    matches!(expr, Expr::Call(Function::Date(DateFunction::Interval), _))
}

//! Evaluates expressions. What has no value is null, and only a limit makes the row's meter fail.

use std::cmp::Ordering;

use kruh_types::Scalar::{self, BigInteger, Integer, Null, Real, Text};

use crate::{
    Expr, Function, Operator, arithmetic, calendar,
    convert::{boolean, cast, from_real, integer, real, strict_number, text, truth},
    functions::Math,
    json, pattern,
    printf::printf,
    row::Row,
    strings,
};

#[inline]
pub(crate) fn evaluate(expr: &Expr, row: &dyn Row) -> Scalar {
    output(expr, row).into_plain()
}

/// Once the row's allowance of work is spent, every value is null, and the row's meter fails.
pub(crate) fn output(expr: &Expr, row: &dyn Row) -> Scalar {
    let meter = row.meter();
    if !meter.spend(1) {
        return Null;
    }
    let value = match expr {
        Expr::Literal(value) => value.clone(),
        Expr::Boolean(truth) => boolean(Some(*truth)),
        Expr::Chain(first, links) => {
            let mut left = evaluate(first, row);
            for (operator, right) in links {
                let may_go_on = meter.spend_on(&left);
                left = left.into_plain();
                left = match operator {
                    _ if !may_go_on => Null,
                    Operator::And if truth(&left) == Some(false) => Integer(0),
                    Operator::Or if truth(&left) == Some(true) => Integer(1),
                    Operator::JsonAt | Operator::ValueAt => {
                        let gives_json = *operator == Operator::JsonAt;
                        json::arrow(&left, &evaluate(right, row), gives_json, meter).unwrap_or(Null)
                    }
                    _ => apply(*operator, &left, &evaluate(right, row)),
                };
            }
            left
        }
        Expr::Call(function, operands) => call(*function, operands, row).unwrap_or(Null),
        Expr::Case(branches, otherwise) => {
            let branch = branches
                .iter()
                .find(|(condition, _)| truth(&evaluate(condition, row)) == Some(true));
            output(branch.map_or(otherwise, |(_, result)| result), row)
        }
        Expr::Subplan(number, operands) => {
            row.subplan(*number, operands.iter().map(|operand| output(operand, row)).collect())
        }
        leaf => row.get(leaf),
    };
    meter.spend_on(&value);
    value
}

fn apply(operator: Operator, left: &Scalar, right: &Scalar) -> Scalar {
    let compare = |holds: fn(Ordering) -> bool| {
        boolean((*left != Null && *right != Null).then(|| holds(left.cmp(right))))
    };
    // `decisive` is the truth value that settles the matter, even beside a null.
    let connect = |decisive: bool| {
        let sides = [truth(left), truth(right)];
        if sides.contains(&Some(decisive)) {
            boolean(Some(decisive))
        } else if sides.contains(&None) {
            Null
        } else {
            boolean(Some(!decisive))
        }
    };
    match operator {
        Operator::Add => arithmetic::add(left, right),
        Operator::Subtract => arithmetic::subtract(left, right),
        Operator::Multiply => arithmetic::multiply(left, right),
        Operator::Divide => arithmetic::divide(left, right),
        Operator::Remainder => arithmetic::remainder(left, right),
        Operator::Concatenate => match (text(left), text(right)) {
            (Some(left), Some(right)) => strings::join([left, right].iter(), b""),
            _ => Null,
        },
        Operator::Equal => compare(Ordering::is_eq),
        Operator::NotEqual => compare(Ordering::is_ne),
        Operator::Less => compare(Ordering::is_lt),
        Operator::LessOrEqual => compare(Ordering::is_le),
        Operator::Greater => compare(Ordering::is_gt),
        Operator::GreaterOrEqual => compare(Ordering::is_ge),
        Operator::And => connect(false),
        Operator::Or => connect(true),
        Operator::JsonAt | Operator::ValueAt => Null,
    }
}

/// `None` is null. Operands are evaluated as they are needed, so a long list is never held whole.
fn call(function: Function, operands: &[Expr], row: &dyn Row) -> Option<Scalar> {
    let value = |at: usize| operands.get(at).map_or(Null, |operand| evaluate(operand, row));
    let rest = || (1..operands.len()).map(value);
    let passed = |at: usize| operands.get(at).map_or(Null, |operand| output(operand, row));
    match function {
        Function::Coalesce => return (0..operands.len()).map(passed).find(|value| *value != Null),
        Function::Json(function) => {
            return json::call(
                function,
                &Vec::from_iter((0..operands.len()).map(passed)),
                row.meter(),
            );
        }
        Function::Date(function) => {
            return calendar::call(function, &Vec::from_iter((0..operands.len()).map(value)));
        }
        _ => {}
    }
    let first = value(0);
    Some(match function {
        Function::Negate => arithmetic::subtract(&Integer(0), &first),
        Function::Plus => first,
        Function::Not => boolean(truth(&first).map(|truth| !truth)),
        Function::IsNull => boolean(Some(first == Null)),
        Function::Is => match operands.get(1)? {
            Expr::Boolean(wanted) => boolean(Some(truth(&first) == Some(*wanted))),
            _ => boolean(Some(first == value(1))),
        },
        Function::Between => {
            let above = apply(Operator::GreaterOrEqual, &first, &value(1));
            apply(Operator::And, &above, &apply(Operator::LessOrEqual, &first, &value(2)))
        }
        Function::In => membership(&first, operands.get(1..)?, row),
        Function::Switch => {
            let otherwise = operands.len() - 1;
            let branch = (1..otherwise).step_by(2).find(|&at| first != Null && value(at) == first);
            passed(branch.map_or(otherwise, |at| at + 1))
        }
        Function::If => passed(if truth(&first) == Some(true) { 1 } else { 2 }),
        Function::NullIf => {
            if first == value(1) {
                Null
            } else {
                first
            }
        }
        Function::Max => {
            rest().fold(
                first,
                |max, next| if max == Null || next == Null { Null } else { next.max(max) },
            )
        }
        // Null sorts first, so one null operand makes the minimum null.
        Function::Min => rest().fold(first, |min, next| next.min(min)),
        Function::Cast(to) => cast(&first, to),
        Function::TypeOf => Text(type_name(&first).into()),
        Function::Abs => match first {
            Integer(_) | BigInteger(_) if first >= Integer(0) => first,
            Integer(_) | BigInteger(_) => arithmetic::subtract(&Integer(0), &first),
            _ => Real(real(&first)?.abs()),
        },
        Function::Sign => match strict_number(&first) {
            Null => Null,
            number => Integer(number.cmp(&Integer(0)) as i64),
        },
        Function::Round => {
            let digits = rest().next().map_or(Some(0), |digits| integer(&digits))?;
            Real(arithmetic::round(real(&first)?, digits))
        }
        Function::Sqrt => from_real(real(&strict_number(&first))?.sqrt()),
        Function::Math(function) => math(function, &first, rest().next())?,
        Function::Char => {
            let codes = operands.first().map(|_| first).into_iter().chain(rest());
            strings::join(
                codes.map(|code| strings::from_code_point(integer(&code).unwrap_or(0))),
                b"",
            )
        }
        Function::Concat => {
            strings::join(std::iter::once(first).chain(rest()).filter_map(|part| text(&part)), b"")
        }
        Function::ConcatWith => {
            strings::join(rest().filter_map(|part| text(&part)), &text(&first)?)
        }
        Function::Printf => printf(&String::from_utf8_lossy(&text(&first)?), rest())?,
        Function::Quote => Text(Expr::Literal(first).to_string().into()),
        Function::Hex => strings::hex(&text(&first).unwrap_or_default()),
        _ => call_on_text(function, &first, &mut rest(), row)?,
    })
}

fn call_on_text(
    function: Function,
    first: &Scalar,
    rest: &mut dyn Iterator<Item = Scalar>,
    row: &dyn Row,
) -> Option<Scalar> {
    let first = text(first)?;
    let second = rest.next();
    let third = rest.next();
    let text_of = |operand: &Option<Scalar>| text(operand.as_ref()?);
    Some(match function {
        Function::Like => {
            let pattern = text_of(&second)?;
            let escape = text_of(&third);
            boolean(Some(pattern::is_like(&first, &pattern, escape.as_deref(), row.meter())))
        }
        Function::Glob => boolean(Some(pattern::is_glob(&first, &text_of(&second)?, row.meter()))),
        Function::Length => Integer(strings::length(&first)),
        Function::OctetLength => Integer(first.len() as i64),
        Function::Lower => Text(first.to_ascii_lowercase().into()),
        Function::Upper => Text(first.to_ascii_uppercase().into()),
        Function::Instr => Integer(strings::position(&first, &text_of(&second)?)),
        Function::Replace => match text_of(&second)? {
            old if old.is_empty() => Text(first),
            old => strings::replace(&first, &old, &text_of(&third)?),
        },
        Function::Substr => {
            let count = match third {
                Some(count) => Some(integer(&count)?),
                None => None,
            };
            Text(strings::substr(&first, integer(&second?)?, count))
        }
        Function::Trim | Function::TrimStart | Function::TrimEnd => {
            let set = second.as_ref().map_or(Some(" ".into()), text)?;
            let at_start = function != Function::TrimEnd;
            let at_end = function != Function::TrimStart;
            Text(strings::trim(&first, &set, at_start, at_end))
        }
        Function::Left => Text(strings::left(&first, integer(&second?)?)),
        Function::Right => Text(strings::right(&first, integer(&second?)?)),
        Function::SplitPart => {
            Text(strings::split_part(&first, &text_of(&second)?, integer(&third?)?))
        }
        Function::StartsWith => boolean(Some(first.starts_with(&text_of(&second)?))),
        Function::Unicode => Integer(strings::code_point(&first)?),
        _ => Null,
    })
}

/// `value IN (list)`. The list ends with its literals, in order, so only one of those is compared.
fn membership(value: &Scalar, list: &[Expr], row: &dyn Row) -> Scalar {
    let (computed, literals) = list.split_at(list.partition_point(|item| item.literal().is_none()));
    let equal = literals.binary_search_by_key(&Some(value), Expr::literal).ok();
    // A null among the literals is the first of them.
    let candidates = computed.iter().chain(literals.get(equal.unwrap_or(0)));
    let mut found = Integer(0);
    for item in candidates {
        let is_equal = apply(Operator::Equal, value, &evaluate(item, row));
        found = apply(Operator::Or, &found, &is_equal);
    }
    found
}

fn type_name(value: &Scalar) -> &'static str {
    match value {
        Null => "null",
        Integer(_) | BigInteger(_) | Scalar::Boolean(_) => "integer",
        Real(_) => "real",
        Text(_) | Scalar::Json(_) => "text",
    }
}

fn math(function: Math, first: &Scalar, second: Option<Scalar>) -> Option<Scalar> {
    let first = match (function, strict_number(first)) {
        (Math::Pi, _) => Real(std::f64::consts::PI),
        (Math::Ceil | Math::Floor | Math::Trunc, whole @ (Integer(_) | BigInteger(_))) => {
            return Some(whole);
        }
        // As a real, the dividend would lose the very digits that are asked for.
        (Math::Mod, dividend @ BigInteger(_)) => match strict_number(second.as_ref()?) {
            divisor @ (Integer(_) | BigInteger(_)) => {
                return real(&arithmetic::remainder(&dividend, &divisor)).map(Real);
            }
            _ => dividend,
        },
        (_, number) => number,
    };
    let x = real(&first)?;
    let y = || real(&strict_number(second.as_ref()?));
    Some(from_real(match function {
        Math::Ln | Math::Log | Math::Log2 if x <= 0.0 => return None,
        Math::Acos => x.acos(),
        Math::Acosh => x.acosh(),
        Math::Asinh => x.asinh(),
        Math::Atanh => x.atanh(),
        Math::Cosh => x.cosh(),
        Math::Sinh => x.sinh(),
        Math::Tanh => x.tanh(),
        Math::Asin => x.asin(),
        Math::Atan => x.atan(),
        Math::Atan2 => x.atan2(y()?),
        Math::Ceil => x.ceil(),
        Math::Cos => x.cos(),
        Math::Degrees => x.to_degrees(),
        Math::Exp => x.exp(),
        Math::Floor => x.floor(),
        Math::Ln => x.ln(),
        Math::Log if second.is_some() => {
            real(second.as_ref()?).filter(|y| x > 1.0 && *y > 0.0)?.log(x)
        }
        Math::Log => x.log10(),
        Math::Log2 => x.log2(),
        Math::Mod => x % y()?,
        Math::Pi => x,
        Math::Pow => x.powf(y()?),
        Math::Radians => x.to_radians(),
        Math::Sin => x.sin(),
        Math::Tan => x.tan(),
        Math::Trunc => x.trunc(),
    }))
}

//! Evaluates expressions. Nothing fails: what has no value is null.

use std::cmp::Ordering;

use kruh_proto::Scalar::{self, Integer, Null, Real, Text};

use super::{
    Function, Math, Node, Operator,
    convert::{boolean, cast, finite, integer, number, real, strict_number, text, truth},
    pattern,
    row::Row,
    strings,
};

/// Once the row's allowance of work is spent, all is null, and its meter fails.
pub(super) fn evaluate(node: &Node, row: &dyn Row) -> Scalar {
    let meter = row.meter();
    if !meter.spend(1) {
        return Null;
    }
    let value = match node {
        Node::Literal(value) => value.clone(),
        Node::Chain(first, links) => {
            links.iter().fold(evaluate(first, row), |left, (operator, right)| match operator {
                Operator::And if truth(&left) == Some(false) => Integer(0),
                Operator::Or if truth(&left) == Some(true) => Integer(1),
                _ if !meter.spend(left.size()) => Null,
                _ => apply(*operator, &left, &evaluate(right, row)),
            })
        }
        Node::Call(function, operands) => call(*function, operands, row).unwrap_or(Null),
        Node::Case(branches, otherwise) => {
            let branch = branches
                .iter()
                .find(|(condition, _)| truth(&evaluate(condition, row)) == Some(true));
            evaluate(branch.map_or(otherwise, |(_, result)| result), row)
        }
        leaf => row.get(leaf),
    };
    meter.spend(value.size());
    value
}

fn apply(operator: Operator, left: &Scalar, right: &Scalar) -> Scalar {
    let compare = |holds: fn(Ordering) -> bool| {
        boolean((*left != Null && *right != Null).then(|| holds(left.cmp(right))))
    };
    // `decisive` is the truth value that settles the matter, even beside a null.
    let connect = |decisive: bool| match [truth(left), truth(right)] {
        sides if sides.contains(&Some(decisive)) => boolean(Some(decisive)),
        sides => boolean((!sides.contains(&None)).then_some(!decisive)),
    };
    match operator {
        Operator::Add => arithmetic(left, right, i64::checked_add, |a, b| a + b),
        Operator::Subtract => arithmetic(left, right, i64::checked_sub, |a, b| a - b),
        Operator::Multiply => arithmetic(left, right, i64::checked_mul, |a, b| a * b),
        Operator::Divide => {
            let exactly = |a: i64, b: i64| a.checked_div(b).filter(|_| a % b == 0);
            arithmetic(left, right, exactly, |a, b| a / b)
        }
        Operator::Remainder => match (integer(left), integer(right)) {
            (None, _) | (_, None | Some(0)) => Null,
            (Some(a), Some(b)) => match (number(left), number(right)) {
                (Integer(_), Integer(_)) => Integer(a.wrapping_rem(b)),
                _ => Real(a.wrapping_rem(b) as f64),
            },
        },
        Operator::Concatenate => match (text(left), text(right)) {
            (Some(a), Some(b)) => strings::join([a, b].iter(), b""),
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
    }
}

/// `None` is null. Operands are evaluated as they are needed, so a long list is never held whole.
fn call(function: Function, operands: &[Node], row: &dyn Row) -> Option<Scalar> {
    let value = |at: usize| operands.get(at).map_or(Null, |operand| evaluate(operand, row));
    let rest = || (1..operands.len()).map(value);
    let first = value(0);
    Some(match function {
        Function::Negate => apply(Operator::Subtract, &Integer(0), &first),
        Function::Not => boolean(truth(&first).map(|truth| !truth)),
        Function::IsNull => boolean(Some(first == Null)),
        Function::Is => boolean(Some(first == value(1))),
        Function::Between => {
            let above = apply(Operator::GreaterOrEqual, &first, &value(1));
            apply(Operator::And, &above, &apply(Operator::LessOrEqual, &first, &value(2)))
        }
        Function::In => membership(&first, operands.get(1..)?, row),
        Function::Switch => {
            let otherwise = operands.len() - 1;
            let branch = (1..otherwise).step_by(2).find(|&at| first != Null && value(at) == first);
            value(branch.map_or(otherwise, |at| at + 1))
        }
        Function::If => value(if truth(&first) == Some(true) { 1 } else { 2 }),
        Function::NullIf => Some(first).filter(|first| *first != value(1))?,
        Function::Coalesce => std::iter::once(first).chain(rest()).find(|value| *value != Null)?,
        Function::Max => {
            rest().fold(first, |a, b| if a == Null || b == Null { Null } else { b.max(a) })
        }
        Function::Min => rest().fold(first, |a, b| b.min(a)),
        Function::Cast(to) => cast(&first, to),
        Function::TypeOf => Text(type_name(&first).into()),
        Function::Abs => match first {
            Integer(0..) => first,
            Integer(_) => apply(Operator::Subtract, &Integer(0), &first),
            _ => Real(real(&first)?.abs()),
        },
        Function::Sign => match strict_number(&first) {
            Null => Null,
            number => Integer(number.cmp(&Integer(0)) as i64),
        },
        Function::Round => {
            let digits = rest().next().map_or(Some(0), |digits| integer(&digits))?;
            Real(round(real(&first)?, digits))
        }
        Function::Sqrt => finite(real(&strict_number(&first))?.sqrt()),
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
    let (first, second, third) = (text(first)?, rest.next(), rest.next());
    let text_of = |operand: &Option<Scalar>| text(operand.as_ref()?);
    Some(match function {
        Function::Like => {
            let (pattern, escape) = (text_of(&second)?, text_of(&third));
            boolean(Some(pattern::is_like(&first, &pattern, escape.as_deref(), row.meter())))
        }
        Function::Glob => boolean(Some(pattern::is_glob(&first, &text_of(&second)?, row.meter()))),
        Function::Length => Integer(strings::length(&first)),
        Function::OctetLength => Integer(first.len() as i64),
        Function::Lower => Text(first.to_ascii_lowercase().into()),
        Function::Upper => Text(first.to_ascii_uppercase().into()),
        Function::Instr => Integer(strings::position(&first, &text_of(&second)?)),
        Function::Replace => strings::replace(&first, &text_of(&second)?, &text_of(&third)?),
        Function::Substr => {
            let count = third.as_ref().map_or(Some(i64::MAX), integer)?;
            Text(strings::substr(&first, integer(&second?)?, count))
        }
        Function::Trim | Function::TrimStart | Function::TrimEnd => {
            let set = second.as_ref().map_or(Some(" ".into()), text)?;
            let (at_start, at_end) =
                (function != Function::TrimEnd, function != Function::TrimStart);
            Text(strings::trim(&first, &set, at_start, at_end))
        }
        Function::Unicode => Integer(strings::code_point(&first)?),
        _ => Null,
    })
}

fn membership(value: &Scalar, list: &[Node], row: &dyn Row) -> Scalar {
    let (computed, literals) = list.split_at(list.partition_point(|item| item.literal().is_none()));
    let equal = literals.binary_search_by_key(&Some(value), Node::literal).ok();
    // A null among the literals is the first of them.
    let candidates = computed.iter().chain(literals.get(equal.unwrap_or(0)));
    candidates.fold(Integer(0), |found, item| {
        apply(Operator::Or, &found, &apply(Operator::Equal, value, &evaluate(item, row)))
    })
}

fn type_name(value: &Scalar) -> &'static str {
    match value {
        Null => "null",
        Integer(_) => "integer",
        Real(_) => "real",
        Text(_) => "text",
    }
}

fn math(function: Math, first: &Scalar, second: Option<Scalar>) -> Option<Scalar> {
    let first = match (function, strict_number(first)) {
        (Math::Pi, _) => Real(std::f64::consts::PI),
        (Math::Ceil | Math::Floor | Math::Trunc, whole @ Integer(_)) => return Some(whole),
        (_, number) => number,
    };
    let (x, y) = (real(&first)?, || real(&strict_number(second.as_ref()?)));
    Some(finite(match function {
        Math::Acos => x.acos(),
        Math::Asin => x.asin(),
        Math::Atan => x.atan(),
        Math::Atan2 => x.atan2(y()?),
        Math::Ceil => x.ceil(),
        Math::Cos => x.cos(),
        Math::Degrees => x.to_degrees(),
        Math::Exp => x.exp(),
        Math::Floor => x.floor(),
        Math::Ln => x.ln(),
        Math::Log if second.is_some() => y().filter(|_| x > 0.0)?.log(x),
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

/// Integers stay exact. Where they cannot, the result is a real.
fn arithmetic(
    left: &Scalar,
    right: &Scalar,
    on_integers: impl Fn(i64, i64) -> Option<i64>,
    on_reals: impl Fn(f64, f64) -> f64,
) -> Scalar {
    let (left, right) = (number(left), number(right));
    if let (Integer(a), Integer(b)) = (&left, &right)
        && let Some(exact) = on_integers(*a, *b)
    {
        return Integer(exact);
    }
    real(&left).zip(real(&right)).map_or(Null, |(a, b)| finite(on_reals(a, b)))
}

/// Halves round away from zero. The point is moved in decimal, where 2.675 is exactly a half.
fn round(value: f64, digits: i64) -> f64 {
    let shift = |value: f64, places: i64| format!("{value}e{places}").parse().unwrap_or(value);
    match digits.min(30) {
        ..=0 => value.round(),
        digits => match shift(value, digits) {
            shifted if shifted.is_finite() => shift(shifted.round(), -digits),
            _ => value,
        },
    }
}

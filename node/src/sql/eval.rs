//! Evaluates expressions. Nothing fails: what has no value is null.

use bytes::Bytes;
use kruh_proto::{
    Scalar::{self, Integer, Null, Real, Text},
    limits,
};

use super::{Fields, Function, Node, Operator};

/// Once the row's allowance of work is spent, all is null, and [`Fields::work`] fails.
pub(super) fn evaluate(node: &Node, row: &Fields) -> Scalar {
    if !row.spend(1) {
        return Null;
    }
    let value = match node {
        Node::Literal(value) => value.clone(),
        Node::Key => row.key(),
        Node::Value => row.value(),
        Node::Column(name) => row.column(name),
        Node::Chain(first, links) => {
            links.iter().fold(evaluate(first, row), |left, (operator, right)| {
                match (
                    operator,
                    matches!(operator, Operator::And | Operator::Or).then(|| truth(&left)),
                ) {
                    (Operator::And, Some(Some(false))) => Integer(0),
                    (Operator::Or, Some(Some(true))) => Integer(1),
                    _ if !row.spend(left.size()) => Null,
                    _ => apply(*operator, &left, &evaluate(right, row)),
                }
            })
        }
        Node::Call(function, operands) => {
            call(*function, &mut operands.iter().map(|operand| evaluate(operand, row)), row)
        }
        Node::Case(branches, otherwise) => {
            let branch = branches
                .iter()
                .find(|(condition, _)| truth(&evaluate(condition, row)) == Some(true));
            evaluate(branch.map_or(otherwise, |(_, result)| result), row)
        }
    };
    row.spend(value.size());
    value
}

pub(super) fn truth(value: &Scalar) -> Option<bool> {
    real(value).map(|number| number != 0.0)
}

fn boolean(truth: Option<bool>) -> Scalar {
    truth.map_or(Null, |truth| Integer(truth.into()))
}

fn apply(operator: Operator, left: &Scalar, right: &Scalar) -> Scalar {
    use std::cmp::Ordering;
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
        Operator::Remainder => {
            let remainder = |a: i64, b: i64| (b != 0).then(|| a.wrapping_rem(b));
            arithmetic(left, right, remainder, |a, b| a.trunc() % b.trunc())
        }
        Operator::Concatenate => match (text(left), text(right)) {
            (Some(a), Some(b)) if a.len() + b.len() <= limits::VALUE_BYTES => {
                Text([a, b].concat().into())
            }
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

/// Operands are evaluated as they are taken, so a long list is never held whole.
fn call(function: Function, operands: &mut dyn Iterator<Item = Scalar>, row: &Fields) -> Scalar {
    let mut next = || operands.next().unwrap_or(Null);
    let first = next();
    let map_text =
        |change: fn(&[u8]) -> Vec<u8>| text(&first).map_or(Null, |text| Text(change(&text).into()));
    match function {
        Function::Negate => apply(Operator::Subtract, &Integer(0), &first),
        Function::Not => boolean(truth(&first).map(|truth| !truth)),
        Function::IsNull => boolean(Some(first == Null)),
        Function::Between => {
            let above = apply(Operator::GreaterOrEqual, &first, &next());
            apply(Operator::And, &above, &apply(Operator::LessOrEqual, &first, &next()))
        }
        Function::In => operands.fold(Integer(0), |found, item| {
            apply(Operator::Or, &found, &apply(Operator::Equal, &first, &item))
        }),
        Function::Like => {
            let operands = text(&first).zip(text(&next()));
            boolean(operands.map(|(text, pattern)| is_like(&text, &pattern, row)))
        }
        Function::Abs => match number(&first) {
            negative if negative < Integer(0) => apply(Operator::Subtract, &Integer(0), &negative),
            other => other,
        },
        Function::Coalesce => {
            std::iter::once(first).chain(operands).find(|value| *value != Null).unwrap_or(Null)
        }
        Function::Length => text(&first).map_or(Null, |text| {
            Integer(text.iter().filter(|byte| starts_char(byte)).count() as i64)
        }),
        Function::Lower => map_text(<[u8]>::to_ascii_lowercase),
        Function::Upper => map_text(<[u8]>::to_ascii_uppercase),
        Function::Max => {
            operands.fold(first, |a, b| if a == Null || b == Null { Null } else { a.max(b) })
        }
        Function::Min => operands.fold(first, Ord::min),
        Function::Round => {
            match (real(&first), operands.next().map_or(Some(0.0), |digits| real(&digits))) {
                (Some(value), Some(digits)) => Real(round(value, digits as i32)),
                _ => Null,
            }
        }
        Function::Sqrt if matches!(&first, Text(text) if Scalar::number(text).is_none()) => Null,
        Function::Sqrt => real(&first).map_or(Null, |value| finite(value.sqrt())),
    }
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

fn finite(value: f64) -> Scalar {
    if value.is_finite() { Real(value) } else { Null }
}

/// Halves round away from zero.
fn round(value: f64, digits: i32) -> f64 {
    let scale = 10_f64.powi(digits.clamp(0, 30));
    Some((value * scale).round() / scale).filter(|rounded| rounded.is_finite()).unwrap_or(value)
}

/// Text counts as the number that it starts with, or as zero.
fn number(value: &Scalar) -> Scalar {
    let Text(text) = value else { return value.clone() };
    let text = text.trim_ascii_start();
    let skip = |from: usize, most: usize, set: &[u8]| {
        from + text[from..].iter().take(most).take_while(|byte| set.contains(byte)).count()
    };
    let digits = |from| skip(from, usize::MAX, b"0123456789");
    let mantissa = digits(skip(digits(skip(0, 1, b"+-")), 1, b"."));
    let exponent = digits(skip(skip(mantissa, 1, b"eE"), 1, b"+-"));
    Scalar::number(&text[..exponent])
        .or_else(|| Scalar::number(&text[..mantissa]))
        .unwrap_or(Integer(0))
}

fn real(value: &Scalar) -> Option<f64> {
    match number(value) {
        Integer(integer) => Some(integer as f64),
        Real(real) => Some(real),
        _ => None,
    }
}

fn text(value: &Scalar) -> Option<Bytes> {
    match value {
        Null => None,
        Integer(integer) => Some(integer.to_string().into()),
        Real(real) => Some(format!("{real:?}").into()),
        Text(text) => Some(text.clone()),
    }
}

fn starts_char(byte: &u8) -> bool {
    byte & 0xc0 != 0x80
}

/// On a mismatch only the last `%` takes one more character, which is all the backtracking needed.
fn is_like(text: &[u8], pattern: &[u8], row: &Fields) -> bool {
    let next_char =
        |at: usize| at + 1 + text[at + 1..].iter().take_while(|byte| !starts_char(byte)).count();
    let (mut at, mut place, mut retry) = (0, 0, None);
    while at < text.len() {
        (at, place) = match (pattern.get(place), retry) {
            (Some(b'%'), _) => *retry.insert((at, place + 1)),
            (Some(b'_'), _) => (next_char(at), place + 1),
            (Some(byte), _) if byte.eq_ignore_ascii_case(&text[at]) => (at + 1, place + 1),
            (_, Some((start, after_wildcard))) if row.spend(at - start) => {
                *retry.insert((next_char(start), after_wildcard))
            }
            _ => return false,
        };
    }
    pattern[place..].iter().all(|&byte| byte == b'%')
}

//! Which part of an index, or which keys, a condition leaves to look at. It may name too much, since
//! each row is tested again, but never too little.

use bytes::Bytes;
use kruh_types::{Key, Scalar};

use crate::{Expr, Fields, Function, Operator, order::Span};

/// A condition that names more is left to a scan.
const MAX_SPANS: usize = 4096;
/// `LIKE` ignores case, so each letter of its prefix doubles the spans.
const LIKE_LETTERS: u32 = 5;
const LIKE_BYTES: usize = 256;

impl Expr {
    /// Where the entries of the rows for which it holds lie, in an index on `column`.
    pub fn spans(&self, column: &str) -> Option<Vec<Span>> {
        let column = Self::named(column);
        let few = |spans: Vec<Span>| Some(spans).filter(|spans| spans.len() <= MAX_SPANS);
        let both = |left, right| Span::intersect(&Span::unite(left), &Span::unite(right));
        limit(self, &|test| test.spans(column.name()).and_then(few), &both).map(Span::unite)
    }

    /// The only keys for which it can hold.
    pub fn keys(&self) -> Option<Vec<Key>> {
        let key =
            |value| if let Scalar::Text(key) = value { Key::try_from(key).ok() } else { None };
        let on_key = |test: Test| {
            Some(test.values(Some("_key"))?.into_iter().filter_map(key).collect::<Vec<_>>())
        };
        limit(self, &on_key, &|left, _| left)
    }
}

pub(crate) fn constant(expr: &Expr) -> Option<Scalar> {
    // Planning is done on the protocol's thread, so nothing that can make text is evaluated.
    let is_cheap = |expr: &Expr| match expr {
        Expr::Chain(_, links) => {
            links.iter().all(|(operator, _)| *operator != Operator::Concatenate)
        }
        expr => matches!(
            expr,
            Expr::Literal(_)
                | Expr::Boolean(_)
                | Expr::Call(
                    Function::Negate
                        | Function::Plus
                        | Function::Abs
                        | Function::Sqrt
                        | Function::Math(_),
                    _
                )
        ),
    };
    let nothing = Bytes::new();
    expr.descendants().all(is_cheap).then(|| expr.evaluate(&Fields::new(&nothing, &nothing)))
}

/// A condition that has no `AND` or `OR` at its top.
enum Test<'a> {
    Compare(&'a Expr, Operator, &'a Expr),
    Call(Function, &'a [Expr]),
}

/// What the tests in `expr` allow, or `None` if that is everything.
fn limit<T>(
    expr: &Expr,
    test: &impl Fn(Test) -> Option<Vec<T>>,
    both: &impl Fn(Vec<T>, Vec<T>) -> Vec<T>,
) -> Option<Vec<T>> {
    let (first, links) = match expr {
        Expr::Chain(first, links) => (first, links),
        Expr::Call(function, operands) => return test(Test::Call(*function, operands)),
        _ => return None,
    };
    let (start, links) = match &links[..] {
        [(operator, right), rest @ ..] if !matches!(operator, Operator::And | Operator::Or) => {
            (test(Test::Compare(first, *operator, right)), rest)
        }
        links => (limit(first, test, both), links),
    };
    links.iter().fold(start, |left, (operator, right)| {
        match (operator, left, limit(right, test, both)) {
            (Operator::And, Some(left), Some(right)) => Some(both(left, right)),
            (Operator::And, left, right) => left.or(right),
            (Operator::Or, Some(mut left), Some(right))
                if left.len() + right.len() <= MAX_SPANS =>
            {
                left.extend(right);
                Some(left)
            }
            _ => None,
        }
    })
}

impl Test<'_> {
    /// The values that the column must be one of.
    fn values(&self, column: Option<&str>) -> Option<Vec<Scalar>> {
        match *self {
            Self::Compare(left, Operator::Equal, right) if left.name() == column => {
                Some(vec![constant(right)?])
            }
            Self::Compare(left, Operator::Equal, right) if right.name() == column => {
                Some(vec![constant(left)?])
            }
            Self::Call(Function::In, [first, list @ ..]) if first.name() == column => {
                list.iter().map(constant).collect()
            }
            _ => None,
        }
    }

    fn spans(&self, column: Option<&str>) -> Option<Vec<Span>> {
        let only = |value: &Scalar| Span::between(Some(value), Some(value));
        if let Some(values) = self.values(column) {
            return Some(values.iter().map(only).collect());
        }
        match *self {
            Self::Compare(left, operator, right)
                if left.name() == column || right.name() == column =>
            {
                let value = constant(if left.name() == column { right } else { left })?;
                let ([below, above], equal) = (Span::around(&value), only(&value));
                let (less, greater) =
                    if left.name() == column { (below, above) } else { (above, below) };
                match operator {
                    Operator::Less => Some(vec![less]),
                    Operator::LessOrEqual => Some(vec![less, equal]),
                    Operator::Greater => Some(vec![greater]),
                    Operator::GreaterOrEqual => Some(vec![greater, equal]),
                    _ => None,
                }
            }
            Self::Call(Function::Between, [first, from, to]) if first.name() == column => {
                Some(vec![Span::between(Some(&constant(from)?), Some(&constant(to)?))])
            }
            Self::Call(Function::IsNull, [first]) if first.name() == column => {
                Some(vec![Span::nulls()])
            }
            Self::Call(Function::Like, [first, Expr::Literal(Scalar::Text(pattern))])
                if first.name() == column =>
            {
                like(pattern)
            }
            _ => None,
        }
    }
}

fn like(pattern: &[u8]) -> Option<Vec<Span>> {
    let mut prefixes = vec![Vec::new()];
    for &byte in pattern.iter().take(LIKE_BYTES).take_while(|byte| !b"%_".contains(byte)) {
        let is_letter = byte.is_ascii_alphabetic();
        if is_letter && prefixes.len() == 1 << LIKE_LETTERS {
            break;
        }
        let uppers: Vec<_> = prefixes
            .iter()
            .filter(|_| is_letter)
            .map(|prefix| [&prefix[..], &[byte.to_ascii_uppercase()]].concat())
            .collect();
        prefixes.iter_mut().for_each(|prefix| prefix.push(byte.to_ascii_lowercase()));
        prefixes.extend(uppers);
    }
    // A number is compared as its text, which for infinity is `Inf`.
    let is_numeric = matches!(prefixes[0].first()?, b'-' | b'0'..=b'9');
    let numbers = (is_numeric || b"inf".starts_with(&prefixes[0])).then(Span::numbers);
    Some(prefixes.iter().map(|prefix| Span::texts(prefix)).chain(numbers).collect())
}

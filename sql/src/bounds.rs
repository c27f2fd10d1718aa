//! Which part of an index, or which keys, a condition leaves to look at. The result may cover too
//! much, since each row is tested again, but never too little.

use bytes::Bytes;
use kruh_types::{Key, Scalar};

use crate::{Expr, Fields, Function, Operator, order::Span, parse::Precedence};

/// A condition that names more is left to a scan.
const MAX_SPANS: usize = 4096;
/// `LIKE` ignores case, so each letter of its prefix doubles the spans.
const MAX_LIKE_LETTERS: u32 = 5;
const MAX_LIKE_BYTES: usize = 256;

impl Expr {
    /// Where the entries of the rows that meet this condition lie, in an index on `column`.
    pub fn spans(&self, column: &str) -> Option<Vec<Span>> {
        let column = Self::named(column);
        let spans_of = |predicate: Predicate| {
            predicate.spans(column.name()).filter(|spans| spans.len() <= MAX_SPANS)
        };
        let intersect = |left, right| Span::intersect(&Span::unite(left), &Span::unite(right));
        allowed_by(self, &spans_of, &intersect).map(Span::unite)
    }

    /// The only keys for which this condition can hold.
    pub fn keys(&self) -> Option<Vec<Key>> {
        let as_key = |value| match value {
            Scalar::Text(text) => Key::try_from(text).ok(),
            _ => None,
        };
        let keys_of = |predicate: Predicate| {
            let values = predicate.values(Some("_key"))?;
            Some(values.into_iter().filter_map(as_key).collect::<Vec<_>>())
        };
        // Either side of an `AND` has all the keys that the whole allows.
        allowed_by(self, &keys_of, &|left, _| left)
    }
}

/// The value of `expr`, if that is constant and cheap to compute.
pub(crate) fn constant(expr: &Expr) -> Option<Scalar> {
    // Planning is done on the protocol's thread, so nothing that can make text is evaluated.
    let is_cheap = |expr: &Expr| match expr {
        Expr::Chain(_, links) => {
            links.iter().all(|(operator, _)| operator.precedence() != Precedence::Concatenation)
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
    if !expr.descendants().all(is_cheap) {
        return None;
    }
    let nothing = Bytes::new();
    Some(expr.evaluate(&Fields::new(&nothing, &nothing)))
}

/// A condition that has no `AND` or `OR` at its top.
enum Predicate<'a> {
    Compare(&'a Expr, Operator, &'a Expr),
    Call(Function, &'a [Expr]),
}

/// What the predicates in `expr` allow, or `None` if that is everything.
fn allowed_by<T>(
    expr: &Expr,
    of_predicate: &impl Fn(Predicate) -> Option<Vec<T>>,
    intersect: &impl Fn(Vec<T>, Vec<T>) -> Vec<T>,
) -> Option<Vec<T>> {
    let (first, links) = match expr {
        Expr::Chain(first, links) => (first, links),
        Expr::Call(function, operands) => {
            return of_predicate(Predicate::Call(*function, operands));
        }
        _ => return None,
    };
    let (mut allowed, links) = match &links[..] {
        [(operator, right), rest @ ..] if !matches!(operator, Operator::And | Operator::Or) => {
            (of_predicate(Predicate::Compare(first, *operator, right)), rest)
        }
        links => (allowed_by(first, of_predicate, intersect), links),
    };
    for (operator, right) in links {
        allowed = match (operator, allowed, allowed_by(right, of_predicate, intersect)) {
            (Operator::And, Some(left), Some(right)) => Some(intersect(left, right)),
            (Operator::And, left, right) => left.or(right),
            (Operator::Or, Some(mut left), Some(right))
                if left.len() + right.len() <= MAX_SPANS =>
            {
                left.extend(right);
                Some(left)
            }
            _ => None,
        };
    }
    allowed
}

impl Predicate<'_> {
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
                let is_column_left = left.name() == column;
                let value = constant(if is_column_left { right } else { left })?;
                let [below, above] = Span::around(&value);
                let equal = only(&value);
                let (less, greater) = if is_column_left { (below, above) } else { (above, below) };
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
                like_spans(pattern)
            }
            _ => None,
        }
    }
}

/// The spans of every spelling of the pattern's fixed prefix, or `None` if it has no such prefix.
fn like_spans(pattern: &[u8]) -> Option<Vec<Span>> {
    let mut prefixes = vec![Vec::new()];
    for &byte in pattern.iter().take(MAX_LIKE_BYTES).take_while(|byte| !b"%_".contains(byte)) {
        let is_letter = byte.is_ascii_alphabetic();
        if is_letter && prefixes.len() == 1 << MAX_LIKE_LETTERS {
            break;
        }
        let mut uppers = Vec::new();
        for prefix in &mut prefixes {
            if is_letter {
                uppers.push([&prefix[..], &[byte.to_ascii_uppercase()]].concat());
            }
            prefix.push(byte.to_ascii_lowercase());
        }
        prefixes.extend(uppers);
    }
    // A number is compared as its text, which for infinity is `Inf`.
    let is_numeric = matches!(prefixes[0].first()?, b'-' | b'0'..=b'9');
    let mut spans: Vec<_> = prefixes.iter().map(|prefix| Span::texts(prefix)).collect();
    if is_numeric || b"inf".starts_with(&prefixes[0]) {
        spans.push(Span::numbers());
    }
    Some(spans)
}

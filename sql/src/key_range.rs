//! The range of keys to which a condition confines a scan.

use bytes::Bytes;
use kruh_types::{Key, KeyRange, Scalar};

use crate::{Expr, Function, Operator};

impl Expr {
    /// No record outside this range meets the condition.
    pub(crate) fn key_range(&self) -> KeyRange {
        let mut keys = KeyRange::default();
        for conjunct in self.clone().into_conjuncts() {
            let bounds = bounds_of(&conjunct);
            if let Some(from) = bounds.from {
                keys.start_at(&from);
            }
            if let Some(to) = bounds.to {
                keys.end_at(&to);
            }
            if let Some(prefix) = bounds.prefix {
                keys.keep_prefix(&prefix);
            }
        }
        keys
    }
}

/// Inclusive bounds on keys, and what they must start with.
#[derive(Default)]
struct Bounds {
    from: Option<Bytes>,
    to: Option<Bytes>,
    prefix: Option<Bytes>,
}

fn bounds_of(condition: &Expr) -> Bounds {
    use Operator::{Equal, Greater, GreaterOrEqual, Less, LessOrEqual};
    let mut bounds = Bounds::default();
    match condition {
        Expr::Chain(first, links) => match (&**first, &links[..]) {
            (Expr::Key, [(Equal, other)]) | (other, [(Equal, Expr::Key)]) => {
                bounds.from = as_key(other);
                bounds.to = as_key(other);
            }
            (Expr::Key, [(Greater | GreaterOrEqual, other)])
            | (other, [(Less | LessOrEqual, Expr::Key)]) => bounds.from = as_key(other),
            (Expr::Key, [(Less | LessOrEqual, other)])
            | (other, [(Greater | GreaterOrEqual, Expr::Key)]) => bounds.to = as_key(other),
            _ => {}
        },
        Expr::Call(function, operands) => match (function, &operands[..]) {
            (Function::Between, [Expr::Key, low, high]) => {
                bounds.from = as_key(low);
                bounds.to = as_key(high);
            }
            (Function::Glob, [Expr::Key, pattern]) => {
                let is_wildcard = |byte: &u8| b"*?[".contains(byte);
                bounds.prefix = as_key(pattern).map(|pattern| up_to(&pattern, is_wildcard));
            }
            // `LIKE` ignores case, so a letter ends what all matches start with.
            (Function::Like, [Expr::Key, pattern]) => {
                let is_open = |byte: &u8| b"%_".contains(byte) || byte.is_ascii_alphabetic();
                bounds.prefix = as_key(pattern).map(|pattern| up_to(&pattern, is_open));
            }
            _ => {}
        },
        _ => {}
    }
    bounds
}

fn as_key(expr: &Expr) -> Option<Bytes> {
    match expr.literal()? {
        Scalar::Text(text) => Key::new(text).is_ok().then(|| text.clone()),
        _ => None,
    }
}

fn up_to(pattern: &Bytes, is_end: impl Fn(&u8) -> bool) -> Bytes {
    pattern.slice(..pattern.iter().position(is_end).unwrap_or(pattern.len()))
}

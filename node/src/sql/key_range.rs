//! The range of keys to which a condition confines a scan.

use bytes::Bytes;
use kruh_proto::{Key, Scalar, query::Bounds};

use super::{Function, Node, Operator};

impl Node {
    /// No record outside these bounds meets the condition.
    pub fn key_bounds(&self) -> Bounds<Bytes> {
        let mut bounds = Bounds { from: None, to: None, prefix: None };
        for conjunct in self.clone().into_conjuncts() {
            let Bounds { from, to, prefix } = conjunct.own_key_bounds();
            bounds.from = bounds.from.max(from);
            bounds.to = [bounds.to, to].into_iter().flatten().min();
            bounds.prefix = bounds.prefix.or(prefix);
        }
        bounds
    }

    fn own_key_bounds(&self) -> Bounds<Bytes> {
        use Operator::{Equal, Greater, GreaterOrEqual, Less, LessOrEqual};
        let (mut from, mut to, mut prefix) = (None, None, None);
        match self {
            Self::Chain(first, links) => match (&**first, &links[..]) {
                (Self::Key, [(Equal, other)]) | (other, [(Equal, Self::Key)]) => {
                    (from, to) = (as_key(other), as_key(other));
                }
                (Self::Key, [(Greater | GreaterOrEqual, other)])
                | (other, [(Less | LessOrEqual, Self::Key)]) => from = as_key(other),
                (Self::Key, [(Less | LessOrEqual, other)])
                | (other, [(Greater | GreaterOrEqual, Self::Key)]) => to = as_key(other),
                _ => {}
            },
            Self::Call(function, operands) => match (function, &operands[..]) {
                (Function::Between, [Self::Key, low, high]) => {
                    (from, to) = (as_key(low), as_key(high))
                }
                (Function::Glob, [Self::Key, pattern]) => {
                    prefix = as_key(pattern).map(|it| up_to(&it, |byte| b"*?[".contains(byte)));
                }
                // `LIKE` ignores case, so a letter ends what all matches start with.
                (Function::Like, [Self::Key, pattern]) => {
                    let is_open = |byte: &u8| b"%_".contains(byte) || byte.is_ascii_alphabetic();
                    prefix = as_key(pattern).map(|it| up_to(&it, is_open));
                }
                _ => {}
            },
            _ => {}
        }
        Bounds { from, to, prefix }
    }
}

fn as_key(node: &Node) -> Option<Bytes> {
    match node.literal()? {
        Scalar::Text(text) => Key::new(text).is_ok().then(|| text.clone()),
        _ => None,
    }
}

fn up_to(pattern: &Bytes, is_end: impl Fn(&u8) -> bool) -> Bytes {
    pattern.slice(..pattern.iter().position(is_end).unwrap_or(pattern.len()))
}

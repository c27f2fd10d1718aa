//! Redis's patterns: `*`, `?`, `[a-z]`, `[^a]` and `\`.

use bytes::Bytes;
use kruh_proto::limits;

use crate::reply::Fault;

/// A match takes at most the pattern's length times the text's. This leaves room to escape each byte of a key.
const PATTERN_BYTES: usize = 2 * limits::KEY_BYTES;

const MAX_STEPS: usize = 1 << 29;

pub(crate) struct Glob {
    parts: Vec<Part>,
    pattern_bytes: usize,
}

enum Part {
    Byte(u8),
    /// One byte that is in one of the ranges, or with `is_negated` in none.
    Class {
        ranges: Vec<(u8, u8)>,
        is_negated: bool,
    },
    Star,
}

impl Glob {
    pub fn new(pattern: &Bytes) -> Result<Self, Fault> {
        if pattern.len() > PATTERN_BYTES {
            return Err(Fault::new(format_args!("a pattern has at most {PATTERN_BYTES} bytes")));
        }
        let mut parts = Vec::new();
        let mut rest = &pattern[..];
        loop {
            let (part, after) = match rest {
                [] => return Ok(Self { parts, pattern_bytes: pattern.len() }),
                [b'*', after @ ..] => (Part::Star, after),
                [b'?', after @ ..] => (Part::Class { ranges: Vec::new(), is_negated: true }, after),
                [b'[', b'^', after @ ..] => class(after, true),
                [b'[', after @ ..] => class(after, false),
                [b'\\', byte, after @ ..] | [byte, after @ ..] => (Part::Byte(*byte), after),
            };
            parts.push(part);
            rest = after;
        }
    }

    /// Refuses to match texts of so many bytes in all, if that could take more than about a second.
    pub fn check_work(&self, text_bytes: usize) -> Result<(), Fault> {
        let has_star = self.parts.iter().any(|part| matches!(part, Part::Star));
        if has_star && self.pattern_bytes.saturating_mul(text_bytes) > MAX_STEPS {
            return Err(Fault::new("the pattern is too long for so many names"));
        }
        Ok(())
    }

    /// What every match starts with.
    pub fn prefix(&self) -> Bytes {
        let literal = |part: &Part| if let Part::Byte(byte) = part { Some(*byte) } else { None };
        self.parts.iter().map_while(literal).collect()
    }

    pub fn matches(&self, text: &[u8]) -> bool {
        let (mut part, mut at) = (0, 0);
        // Only the last star ever needs to take more. This has the part after it, and where that was last tried.
        let mut last_star = None;
        while let Some(&byte) = text.get(at) {
            match self.parts.get(part) {
                Some(Part::Star) => {
                    part += 1;
                    last_star = Some((part, at));
                }
                Some(one) if one.takes(byte) => (part, at) = (part + 1, at + 1),
                _ => {
                    let Some((after_star, tried)) = last_star else { return false };
                    (part, at) = (after_star, tried + 1);
                    last_star = Some((part, at));
                }
            }
        }
        self.parts[part..].iter().all(|part| matches!(part, Part::Star))
    }
}

impl Part {
    fn takes(&self, byte: u8) -> bool {
        match self {
            Self::Byte(own) => *own == byte,
            Self::Class { ranges, is_negated } => {
                ranges.iter().any(|(low, high)| (low..=high).contains(&&byte)) != *is_negated
            }
            Self::Star => true,
        }
    }
}

/// The class that `rest` is the inside of, and what follows it. As in Redis, the pattern's end closes a class too.
fn class(mut rest: &[u8], is_negated: bool) -> (Part, &[u8]) {
    let mut ranges = Vec::new();
    loop {
        let (one, other, after) = match rest {
            [] => return (Part::Class { ranges, is_negated }, rest),
            [b']', after @ ..] => return (Part::Class { ranges, is_negated }, after),
            [b'\\', byte, after @ ..] => (byte, byte, after),
            [one, b'-', other, after @ ..] => (one, other, after),
            [byte, after @ ..] => (byte, byte, after),
        };
        ranges.push((*one.min(other), *one.max(other)));
        rest = after;
    }
}

#[test]
fn patterns_match_as_in_redis_and_without_backtracking_twice() {
    let glob = |pattern: &str| Glob::new(&Bytes::from(pattern.to_owned())).unwrap();
    for (pattern, prefix, matching, other) in [
        ("h?llo", "h", "hello", "hllo"),
        ("h*llo", "h", "hllollo", "hllol"),
        ("h[^e]llo", "h", "hallo", "hello"),
        ("[c-a]**", "", "b", "d"),
        (r"a\*[\]x", "a*", "a*]", "ab]"),
        ("", "", "", "a"),
    ] {
        assert_eq!(glob(pattern).prefix(), prefix);
        assert!(glob(pattern).matches(matching.as_bytes()), "{pattern}");
        assert!(!glob(pattern).matches(other.as_bytes()), "{pattern}");
    }
    assert!(!glob(&format!("{}b", "a*".repeat(500))).matches(&[b'a'; 1000]));
}

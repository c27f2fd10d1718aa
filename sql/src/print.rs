//! From the tree of an expression back to text that parses to the same.

use std::fmt::{self, Display, Formatter};

use kruh_types::Scalar;

use crate::{Expr, Function, Operator, parse::Rank, tokens::is_reserved};

/// A expr, in brackets if it binds less tightly than this.
struct Ranked<'a>(&'a Expr, Rank);

struct Name<'a>(&'a str);

struct List<'a>(&'a [Expr]);

impl Expr {
    fn rank(&self) -> Rank {
        use Function::*;
        match self {
            Self::Chain(_, links) => links.last().map_or(Rank::Or, |(last, _)| last.ranks().0),
            Self::Call(Not, _) => Rank::Not,
            Self::Call(IsNull | Is | Between | In | Like | Glob, _) => Rank::Equality,
            _ => Rank::Operand,
        }
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Literal(Scalar::Text(text)) => {
                write!(f, "'{}'", String::from_utf8_lossy(text).replace('\'', "''"))
            }
            Self::Literal(value) => f.write_str(value.number_text().as_deref().unwrap_or("NULL")),
            Self::Boolean(truth) => f.write_str(if *truth { "TRUE" } else { "FALSE" }),
            Self::Key => f.write_str("_key"),
            Self::Value => f.write_str("_value"),
            Self::Column(name) => Name(name).fmt(f),
            Self::Qualified(table, name) => write!(f, "{}.{}", Name(table), Name(name)),
            Self::Slot(slot) => write!(f, "#{slot}"),
            Self::Chain(first, links) => write_chain(f, first, links),
            Self::Call(function, operands) => write_call(f, *function, operands),
            Self::Case(branches, otherwise) => {
                f.write_str("CASE")?;
                for (condition, result) in branches {
                    write!(f, " WHEN {condition} THEN {result}")?;
                }
                write!(f, " ELSE {otherwise} END")
            }
            Self::Aggregate { function, is_distinct, operands } => {
                let prefix = match (is_distinct, operands.len()) {
                    (true, _) => "DISTINCT ",
                    (_, 0) => "*",
                    _ => "",
                };
                write!(f, "{}({prefix}{})", function.name(), List(operands))
            }
        }
    }
}

fn write_chain(f: &mut Formatter, first: &Expr, links: &[(Operator, Expr)]) -> fmt::Result {
    let rank = |at: usize| links.get(at).map_or(Rank::Or, |(operator, _)| operator.ranks().0);
    // An operator that binds more tightly than the one before needs all that in brackets.
    let closes = |at: usize| rank(at + 1) > rank(at);
    f.write_str(&"(".repeat((0..links.len()).filter(|&at| closes(at)).count()))?;
    Ranked(first, rank(0)).fmt(f)?;
    for (at, (operator, operand)) in links.iter().enumerate() {
        let close = if closes(at) { ")" } else { "" };
        write!(f, " {} {}{close}", symbol(*operator), Ranked(operand, operator.ranks().1))?;
    }
    Ok(())
}

fn write_call(f: &mut Formatter, function: Function, operands: &[Expr]) -> fmt::Result {
    let side = |operand| Ranked(operand, Rank::Comparison);
    match (function, operands) {
        (Function::Negate, [a]) => write!(f, "- {}", Ranked(a, Rank::Operand)),
        (Function::Plus, [a]) => write!(f, "+{}", Ranked(a, Rank::Operand)),
        (Function::Not, [a]) => write!(f, "NOT {}", Ranked(a, Rank::Not)),
        (Function::IsNull, [a]) => write!(f, "{} IS NULL", side(a)),
        (Function::Is, [a, b]) => write!(f, "{} IS {}", side(a), side(b)),
        (Function::Glob, [a, b]) => write!(f, "{} GLOB {}", side(a), side(b)),
        (Function::Like, [a, b]) => write!(f, "{} LIKE {}", side(a), side(b)),
        (Function::Like, [a, b, c]) => write!(f, "{} LIKE {} ESCAPE {c}", side(a), side(b)),
        (Function::Between, [a, b, c]) => {
            write!(f, "{} BETWEEN {} AND {}", side(a), side(b), side(c))
        }
        (Function::In, [a, list @ ..]) => write!(f, "{} IN ({})", side(a), List(list)),
        (Function::Cast(to), [a]) => write!(f, "CAST({a} AS {to:?})"),
        (Function::Switch, [subject, branches @ .., otherwise]) => {
            write!(f, "CASE {subject}")?;
            for [value, result] in branches.as_chunks().0 {
                write!(f, " WHEN {value} THEN {result}")?;
            }
            write!(f, " ELSE {otherwise} END")
        }
        _ => write!(f, "{}({})", function.name().unwrap_or_default(), List(operands)),
    }
}

fn symbol(operator: Operator) -> &'static str {
    match operator {
        Operator::Add => "+",
        Operator::Subtract => "-",
        Operator::Multiply => "*",
        Operator::Divide => "/",
        Operator::Remainder => "%",
        Operator::Concatenate => "||",
        Operator::Equal => "=",
        Operator::NotEqual => "<>",
        Operator::Less => "<",
        Operator::LessOrEqual => "<=",
        Operator::Greater => ">",
        Operator::GreaterOrEqual => ">=",
        Operator::And => "AND",
        Operator::Or => "OR",
    }
}

impl Display for Ranked<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        if self.0.rank() < self.1 { write!(f, "({})", self.0) } else { self.0.fmt(f) }
    }
}

impl Display for Name<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let is_plain = self.0.starts_with(|first: char| first.is_ascii_alphabetic())
            && self.0.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            && !is_reserved(self.0)
            && !["TRUE", "FALSE"].iter().any(|word| word.eq_ignore_ascii_case(self.0));
        if is_plain {
            f.write_str(self.0)
        } else {
            write!(f, "\"{}\"", self.0.replace('"', "\"\""))
        }
    }
}

impl Display for List<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for (at, expr) in self.0.iter().enumerate() {
            write!(f, "{}{expr}", if at == 0 { "" } else { ", " })?;
        }
        Ok(())
    }
}

//! From the tree of an expression back to text that parses to the same.

use std::fmt::{self, Display, Formatter};

use kruh_types::Scalar;

use crate::{
    Expr, Function, Operator,
    expr::SubqueryKind,
    parse::{Precedence, is_reserved},
};

/// An expression, printed in brackets if it binds less tightly than the given precedence.
struct Bracketed<'a>(&'a Expr, Precedence);

struct Name<'a>(&'a str);

struct List<'a>(&'a [Expr]);

impl Expr {
    fn precedence(&self) -> Precedence {
        use Function::*;
        match self {
            Self::Chain(_, links) => {
                links.last().map_or(Precedence::Or, |(last, _)| last.precedence())
            }
            Self::Call(Not, _) => Precedence::Not,
            Self::Call(IsNull | Is | Between | In | Like | Glob, _) => Precedence::Equality,
            _ => Precedence::Operand,
        }
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Literal(Scalar::Text(text)) => {
                write!(f, "'{}'", String::from_utf8_lossy(text).replace('\'', "''"))
            }
            Self::Literal(stored @ (Scalar::Boolean(_) | Scalar::Json(_))) => {
                Self::Literal(stored.clone().into_plain()).fmt(f)
            }
            Self::Literal(value) => f.write_str(value.number_text().as_deref().unwrap_or("NULL")),
            Self::Boolean(truth) => f.write_str(if *truth { "TRUE" } else { "FALSE" }),
            Self::Key => f.write_str("_key"),
            Self::Value => f.write_str("_value"),
            Self::Column(name) => Name(name).fmt(f),
            Self::Qualified(table, name) => write!(f, "{}.{}", Name(table), Name(name)),
            Self::Slot(slot) => write!(f, "#{slot}"),
            Self::Parameter(number) => write!(f, "?{}", number + 1),
            Self::Subquery(SubqueryKind::In, _, left) => write!(f, "{} IN (SELECT …)", List(left)),
            Self::Subquery(..) => f.write_str("(SELECT …)"),
            Self::Subplan(number, operands) => {
                write!(f, "subquery_{}({})", number + 1, List(operands))
            }
            Self::Window(window) => {
                write!(f, "{}({}) OVER (…)", window.function.name(), List(&window.arguments))
            }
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
    let precedence =
        |at: usize| links.get(at).map_or(Precedence::Or, |(operator, _)| operator.precedence());
    // An operator that binds more tightly than the one before needs all that in brackets.
    let closes = |at: usize| precedence(at + 1) > precedence(at);
    f.write_str(&"(".repeat((0..links.len()).filter(|&at| closes(at)).count()))?;
    Bracketed(first, precedence(0)).fmt(f)?;
    for (at, (operator, operand)) in links.iter().enumerate() {
        let close = if closes(at) { ")" } else { "" };
        write!(
            f,
            " {} {}{close}",
            symbol(*operator),
            Bracketed(operand, operator.right_precedence())
        )?;
    }
    Ok(())
}

fn write_call(f: &mut Formatter, function: Function, operands: &[Expr]) -> fmt::Result {
    let side = |operand| Bracketed(operand, Precedence::Comparison);
    match (function, operands) {
        (Function::Negate, [operand]) => write!(f, "- {}", Bracketed(operand, Precedence::Operand)),
        (Function::Plus, [operand]) => write!(f, "+{}", Bracketed(operand, Precedence::Operand)),
        (Function::Not, [operand]) => write!(f, "NOT {}", Bracketed(operand, Precedence::Not)),
        (Function::IsNull, [subject]) => write!(f, "{} IS NULL", side(subject)),
        (Function::Is, [left, right]) => write!(f, "{} IS {}", side(left), side(right)),
        (Function::Glob, [text, pattern]) => write!(f, "{} GLOB {}", side(text), side(pattern)),
        (Function::Like, [text, pattern]) => write!(f, "{} LIKE {}", side(text), side(pattern)),
        (Function::Like, [text, pattern, escape]) => {
            write!(f, "{} LIKE {} ESCAPE {escape}", side(text), side(pattern))
        }
        (Function::Between, [subject, low, high]) => {
            write!(f, "{} BETWEEN {} AND {}", side(subject), side(low), side(high))
        }
        (Function::In, [subject, list @ ..]) => write!(f, "{} IN ({})", side(subject), List(list)),
        (Function::Cast(to), [operand]) => write!(f, "CAST({operand} AS {to:?})"),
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
        Operator::JsonAt => "->",
        Operator::ValueAt => "->>",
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

impl Display for Bracketed<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self(expr, lowest) = *self;
        if expr.precedence() < lowest { write!(f, "({expr})") } else { expr.fmt(f) }
    }
}

impl Display for Name<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self(name) = *self;
        let is_plain = name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            && !is_reserved(name)
            && !["TRUE", "FALSE"].iter().any(|word| word.eq_ignore_ascii_case(name));
        if is_plain { f.write_str(name) } else { write!(f, "\"{}\"", name.replace('"', "\"\"")) }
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

//! The SQL language: statements and expressions as text, as trees, and their values for a row.
//! The semantics are SQLite's, and `docs/sql.md` lists the differences.

mod arithmetic;
mod bounds;
mod convert;
mod dates;
mod eval;
mod fields;
mod functions;
mod key_range;
mod monotone;
mod object;
mod parse;
mod pattern;
mod print;
mod row;
mod statement;
mod strings;
mod suggest;
#[cfg(test)]
mod tests;
mod tokens;
mod tree;

use kruh_proto::{Error, Scalar, limits};

pub(crate) use self::{
    arithmetic::add,
    convert::{from_real, real, text},
    fields::Fields,
    functions::Aggregate,
    monotone::Monotone,
    row::{Slots, text_too_long},
    statement::{Direction, Item, Link, Statement},
    suggest::{quote, suggestion},
    tokens::check_limits,
};
use self::{functions::Math, tokens::Tokens};

/// A parsed expression. It nests no deeper than the limit, so it is safe to walk recursively.
#[derive(Debug, Clone)]
pub(crate) struct Expression {
    root: Node,
    columns: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Node {
    Literal(Scalar),
    /// `TRUE` or `FALSE`. Unlike 1 and 0 it is no column's number, and `IS` tests truth by it.
    Boolean(bool),
    Key,
    Value,
    Column(String),
    /// `a + b - c` is one node, however long it grows. It is folded from the left.
    Chain(Box<Node>, Vec<(Operator, Node)>),
    Call(Function, Vec<Node>),
    /// The branches, and what to give if none applies.
    Case(Vec<(Node, Node)>, Box<Node>),
    /// A table's name and its column's. Planning replaces it.
    Qualified(String, String),
    /// Planning replaces it.
    Aggregate {
        function: Aggregate,
        is_distinct: bool,
        operands: Vec<Node>,
    },
    /// A value that an earlier step of a plan has computed.
    Slot(usize),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Concatenate,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    And,
    Or,
}

/// Functions, and the operators that do not chain.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Function {
    Negate,
    /// The unary `+`. It changes no value, but makes an expression of a name or of `TRUE`.
    Plus,
    Not,
    IsNull,
    Between,
    /// The list ends with its literals, in order. See [`Node::call`].
    In,
    /// The text, the pattern, and perhaps the escape.
    Like,
    Abs,
    Coalesce,
    Length,
    Lower,
    Upper,
    Max,
    Min,
    Round,
    Sqrt,
    Is,
    Glob,
    /// `CASE x WHEN …`: the operand, each value with its result, and what to give otherwise.
    Switch,
    Cast(Type),
    Math(Math),
    Char,
    Concat,
    ConcatWith,
    Hex,
    If,
    Instr,
    NullIf,
    OctetLength,
    Replace,
    Sign,
    Substr,
    Trim,
    TrimEnd,
    TrimStart,
    TypeOf,
    Unicode,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Type {
    Integer,
    Real,
    Numeric,
    Text,
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let mut tokens = Tokens::new(text)?;
        let root = tokens.expression()?;
        tokens.expect_end("an operator or the end (a name with spaces needs \"quotes\")", &[])?;
        let mut columns = Vec::new();
        for node in root.descendants() {
            match node {
                Node::Column(name) if !columns.contains(name) => columns.push(name.clone()),
                Node::Qualified(..) | Node::Aggregate { .. } => {
                    return Err(Error::invalid(format!("{} works only in a SELECT", quote(node))));
                }
                _ => {}
            }
            if columns.len() > limits::SQL_COLUMNS {
                let most = limits::SQL_COLUMNS;
                return Err(Error::invalid(format!("an expression names at most {most} columns")));
            }
        }
        Ok(Self { root, columns })
    }

    pub fn column(name: &str) -> Self {
        let root = Node::named(name);
        let columns = matches!(root, Node::Column(_)).then(|| name.to_owned());
        Self { root, columns: columns.into_iter().collect() }
    }

    pub fn root(&self) -> &Node {
        &self.root
    }

    /// The names of the fields that it reads.
    pub fn columns(&self) -> Vec<String> {
        self.columns.clone()
    }

    /// Whether it is the same for every row.
    pub fn is_constant(&self) -> bool {
        self.root.is_constant()
    }

    pub fn evaluate(&self, row: &Fields) -> Scalar {
        self.root.evaluate(row)
    }

    /// Whether it is true, and so neither false nor null.
    pub fn holds(&self, row: &Fields) -> bool {
        self.root.holds(row)
    }
}

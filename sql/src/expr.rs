//! The tree of an expression.

use kruh_types::Scalar;

use crate::functions::{Aggregate, Math};

/// A parsed expression nests no deeper than the limit, so it is safe to walk recursively.
#[derive(Debug, Clone, PartialEq)]
pub enum Expr {
    Literal(Scalar),
    /// `TRUE` or `FALSE`. Unlike 1 and 0, neither is the number of a column.
    Boolean(bool),
    Key,
    Value,
    Column(String),
    /// `a + b - c` is one chain, however long it grows, and is folded from the left.
    Chain(Box<Expr>, Vec<(Operator, Expr)>),
    Call(Function, Vec<Expr>),
    /// The branches, and what to give if none applies.
    Case(Vec<(Expr, Expr)>, Box<Expr>),
    /// A table's name and its column's. Binding turns it into a slot.
    Qualified(String, String),
    /// Binding turns an aggregate into a slot of a group's row.
    Aggregate {
        function: Aggregate,
        is_distinct: bool,
        operands: Vec<Expr>,
    },
    /// A value that an earlier step of a plan has computed.
    Slot(usize),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operator {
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
pub enum Function {
    Negate,
    /// The unary `+`. The sign changes no value, but makes an expression of a name or of `TRUE`.
    Plus,
    Not,
    IsNull,
    Between,
    /// The list ends with its literals, in order. See [`Expr::call`].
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
pub enum Type {
    Integer,
    Real,
    Numeric,
    Text,
}

//! The tree of an expression.

use std::sync::Arc;

use kruh_types::Scalar;

use crate::{
    Direction,
    calendar::DateFunction,
    functions::{Aggregate, Math},
    json::JsonFunction,
    statement::Query,
};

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
    /// A name with dots, cut at the first. That is a table's label, or else a column with nested fields.
    Qualified(String, String),
    /// Binding turns an aggregate into a slot of a group's row.
    Aggregate {
        function: Aggregate,
        is_distinct: bool,
        operands: Vec<Expr>,
    },
    /// A value that an earlier step of a plan has computed.
    Slot(usize),
    /// Binding puts its value in its place. Parameters are counted from 0.
    Parameter(usize),
    /// The only operand is the left side of an `IN`. Binding turns a subquery into a subplan.
    Subquery(SubqueryKind, Arc<Query>, Vec<Expr>),
    /// A subquery by its number. The operands are the left side of an `IN`, and then the values of outer queries
    /// that it reads.
    Subplan(usize, Vec<Expr>),
    /// Binding turns it into a slot.
    Window(Box<Window>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SubqueryKind {
    Value,
    Exists,
    In,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Window {
    pub(crate) function: WindowFunction,
    pub(crate) arguments: Vec<Expr>,
    pub(crate) clause: WindowClause,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum WindowFunction {
    Aggregate { function: Aggregate, is_distinct: bool },
    RowNumber,
    Rank,
    DenseRank,
    PercentRank,
    CumeDist,
    Ntile,
    Lag,
    Lead,
    FirstValue,
    LastValue,
    NthValue,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct WindowClause {
    /// The named window that this one adds to.
    pub base: Option<String>,
    pub partition: Vec<Expr>,
    pub order: Vec<(Expr, Direction)>,
    pub frame: Option<Frame>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Frame {
    pub unit: FrameUnit,
    pub start: Bound,
    pub end: Bound,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum FrameUnit {
    Rows,
    Range,
    Groups,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Bound {
    Unbounded,
    Preceding(Scalar),
    Current,
    Following(Scalar),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Concatenate,
    /// `->`
    JsonAt,
    /// `->>`
    ValueAt,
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
    Date(DateFunction),
    Json(JsonFunction),
    Char,
    Concat,
    ConcatWith,
    Hex,
    If,
    Instr,
    Left,
    NullIf,
    OctetLength,
    Printf,
    Quote,
    Replace,
    Right,
    Sign,
    SplitPart,
    StartsWith,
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
    Date,
    Timestamp,
}

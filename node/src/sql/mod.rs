//! SQL expressions over a record, with SQLite's semantics. `docs/queries.md` lists the differences.

mod eval;
mod fields;
mod parse;
#[cfg(test)]
mod tests;

use kruh_proto::{Error, Scalar};

pub(crate) use self::{fields::Fields, parse::check_limits};

/// A parsed expression. It nests no deeper than the limit, so it is safe to walk recursively.
#[derive(Debug, Clone)]
pub(crate) struct Expression {
    root: Node,
    columns: Vec<String>,
}

#[derive(Debug, Clone)]
enum Node {
    Literal(Scalar),
    Key,
    Value,
    Column(String),
    /// `a + b - c` is one node, however long it grows.
    Chain(Box<Node>, Vec<(Operator, Node)>),
    Call(Function, Vec<Node>),
    /// The branches, and what to give if none applies.
    Case(Vec<(Node, Node)>, Box<Node>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Operator {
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
enum Function {
    Negate,
    Not,
    IsNull,
    Between,
    In,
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
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self, Error> {
        parse::parse(text)
    }

    pub fn column(name: &str) -> Self {
        let mut columns = Vec::new();
        Self { root: Node::named(name, &mut columns), columns }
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
        eval::evaluate(&self.root, row)
    }

    /// Whether it is true, and so neither false nor null.
    pub fn holds(&self, row: &Fields) -> bool {
        eval::truth(&self.evaluate(row)) == Some(true)
    }
}

impl Node {
    fn is_constant(&self) -> bool {
        match self {
            Self::Literal(_) => true,
            Self::Key | Self::Value | Self::Column(_) => false,
            Self::Chain(first, links) => {
                first.is_constant() && links.iter().all(|(_, operand)| operand.is_constant())
            }
            Self::Call(_, operands) => operands.iter().all(Self::is_constant),
            Self::Case(branches, otherwise) => {
                let mut parts = branches.iter().flat_map(|(condition, result)| [condition, result]);
                parts.all(Self::is_constant) && otherwise.is_constant()
            }
        }
    }

    /// `_key` and `_value` win over fields of those names.
    fn named(name: &str, columns: &mut Vec<String>) -> Self {
        if name.eq_ignore_ascii_case("_key") {
            return Self::Key;
        }
        if name.eq_ignore_ascii_case("_value") {
            return Self::Value;
        }
        if !columns.iter().any(|column| column == name) {
            columns.push(name.to_owned());
        }
        Self::Column(name.to_owned())
    }
}

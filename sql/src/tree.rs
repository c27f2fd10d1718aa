//! Builds, walks and rewrites the tree of an expression.

use std::collections::BTreeSet;

use kruh_types::{Error, Scalar, limits};

use crate::{
    Expr, Function, Operator,
    calendar::DateFunction,
    convert::truth,
    eval,
    expr::{Window, WindowClause},
    parse::Tokens,
    row::Row,
    suggest::quote,
};

impl Expr {
    /// Parses an expression over one record, as `--by` and `--where` take it.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let mut tokens = Tokens::new(text)?;
        let root = tokens.expression()?;
        tokens.expect_end("an operator or the end (a name with spaces needs \"quotes\")", &[])?;
        let root = root.over_record(None)?;
        if root.columns().len() > limits::SQL_COLUMNS {
            let max = limits::SQL_COLUMNS;
            return Err(Error::invalid(format!("an expression names at most {max} columns")));
        }
        Ok(root)
    }

    /// The same expression over one record, whose table may have this `label`.
    pub(crate) fn over_record(&self, label: Option<&str>) -> Result<Self, Error> {
        self.rewrite(&mut |part| match part {
            Self::Qualified(first, rest)
                if label.is_some_and(|label| label.eq_ignore_ascii_case(first)) =>
            {
                Ok(Some(Self::named(rest)))
            }
            Self::Qualified(first, rest) => Ok(Some(Self::Column(format!("{first}.{rest}")))),
            Self::Aggregate { .. } | Self::Parameter(_) | Self::Subquery(..) | Self::Window(_) => {
                Err(Error::invalid(format!("{} works only in a SELECT", quote(part))))
            }
            Self::Call(Function::Date(DateFunction::Now), _) => {
                Err(Error::invalid("only a statement knows the present time; give a date"))
            }
            _ => Ok(None),
        })
    }

    /// The names of the fields that the expression reads, each once, in their written order.
    pub fn columns(&self) -> Vec<String> {
        let mut seen = BTreeSet::new();
        let mut columns = Vec::new();
        for part in self.descendants() {
            if let Self::Column(name) = part
                && seen.insert(name)
            {
                columns.push(name.clone());
            }
        }
        columns
    }

    /// `_key` and `_value` win over fields of those names.
    pub fn named(name: &str) -> Self {
        if name.eq_ignore_ascii_case("_key") {
            Self::Key
        } else if name.eq_ignore_ascii_case("_value") {
            Self::Value
        } else {
            Self::Column(name.to_owned())
        }
    }

    /// Sorts the literals of an `IN` list, so that a long one can be searched by halves.
    pub(crate) fn call(function: Function, mut operands: Vec<Expr>) -> Self {
        if let (Function::In, [_, list @ ..]) = (function, &mut operands[..]) {
            list.sort_by(|left, right| left.literal().cmp(&right.literal()));
        }
        Self::Call(function, operands)
    }

    /// The conditions joined by `AND`, or `None` if there are none.
    pub fn all(conditions: impl IntoIterator<Item = Expr>) -> Option<Self> {
        Self::join(Operator::And, conditions)
    }

    pub(crate) fn join(joint: Operator, parts: impl IntoIterator<Item = Expr>) -> Option<Self> {
        let mut parts = parts.into_iter();
        let first = parts.next()?;
        Some(Self::chain(first, parts.map(|part| (joint, part)).collect()))
    }

    pub fn equality(left: Expr, right: Expr) -> Self {
        Self::binary(left, Operator::Equal, right)
    }

    pub(crate) fn binary(left: Expr, operator: Operator, right: Expr) -> Self {
        Self::chain(left, vec![(operator, right)])
    }

    pub(crate) fn chain(first: Expr, links: Vec<(Operator, Expr)>) -> Self {
        if links.is_empty() { first } else { Self::Chain(first.into(), links) }
    }

    pub fn evaluate(&self, row: &impl Row) -> Scalar {
        eval::evaluate(self, row)
    }

    /// Like [`Self::evaluate`], but a boolean, an array or an object that is only passed on stays one.
    pub fn output(&self, row: &impl Row) -> Scalar {
        eval::output(self, row)
    }

    /// Whether the condition is true, and so neither false nor null.
    pub fn holds(&self, row: &impl Row) -> bool {
        truth(&self.evaluate(row)) == Some(true)
    }

    pub fn literal(&self) -> Option<&Scalar> {
        static BOOLEANS: [Scalar; 2] = [Scalar::Integer(0), Scalar::Integer(1)];
        match self {
            Self::Literal(value) => Some(value),
            Self::Boolean(truth) => Some(&BOOLEANS[usize::from(*truth)]),
            _ => None,
        }
    }

    /// The expression's value, if it is an integer literal with nothing but signs before it.
    pub fn signed_integer(&self) -> Option<i64> {
        match self {
            Self::Literal(Scalar::Integer(integer)) => Some(*integer),
            Self::Call(Function::Plus, operands) => operands.first()?.signed_integer(),
            Self::Call(Function::Negate, operands) => {
                operands.first()?.signed_integer()?.checked_neg()
            }
            _ => None,
        }
    }

    /// The name, if the expression is a column without a table.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Key => Some("_key"),
            Self::Value => Some("_value"),
            Self::Column(name) => Some(name),
            _ => None,
        }
    }

    pub fn is_constant(&self) -> bool {
        self.descendants().all(|expr| {
            expr.literal().is_some()
                || matches!(expr, Self::Chain(..) | Self::Call(..) | Self::Case(..))
        })
    }

    /// Unlike `==`, this tells `1` from `1.0`.
    pub fn is_same(&self, other: &Self) -> bool {
        let is_real = |expr: &Expr| matches!(expr, Self::Literal(Scalar::Real(_)));
        self == other && self.descendants().map(is_real).eq(other.descendants().map(is_real))
    }

    /// The conditions that must all hold for this one to.
    pub fn into_conjuncts(self) -> Vec<Expr> {
        self.split_at(Operator::And)
    }

    /// The operands that `AND` or `OR` joins at the top.
    pub(crate) fn split_at(self, joint: Operator) -> Vec<Expr> {
        match self {
            Self::Chain(first, mut links)
                if links.last().is_some_and(|(last, _)| *last == joint) =>
            {
                let last_other = links.iter().rposition(|(operator, _)| *operator != joint);
                let joined = links.split_off(last_other.map_or(0, |at| at + 1));
                let mut parts = Self::chain(*first, links).split_at(joint);
                for (_, operand) in joined {
                    parts.extend(operand.split_at(joint));
                }
                parts
            }
            other => vec![other],
        }
    }

    /// The two sides, if the expression is `a = b`.
    pub fn equated(&self) -> Option<[Expr; 2]> {
        let Self::Chain(first, links) = self else { return None };
        let ((Operator::Equal, right), left) = links.split_last()? else { return None };
        Some([Self::chain((**first).clone(), left.to_vec()), right.clone()])
    }

    /// The pairs of operands that this expression itself compares.
    pub fn compared(&self) -> Vec<[&Expr; 2]> {
        use Operator::{Equal, Greater, GreaterOrEqual, Less, LessOrEqual, NotEqual};
        match self {
            Self::Chain(left, links) => match links.first() {
                Some((Equal | NotEqual | Less | LessOrEqual | Greater | GreaterOrEqual, right)) => {
                    vec![[left, right]]
                }
                _ => Vec::new(),
            },
            Self::Call(Function::Between | Function::In | Function::Is, operands) => {
                operands.iter().skip(1).map(|other| [&operands[0], other]).collect()
            }
            Self::Call(Function::Switch, operands) => {
                let branches = operands[1..].chunks_exact(2);
                branches.map(|branch| [&operands[0], &branch[0]]).collect()
            }
            _ => Vec::new(),
        }
    }

    /// This expression and all below it, in the order in which they are written.
    pub fn descendants(&self) -> impl Iterator<Item = &Expr> {
        let mut stack = vec![self];
        std::iter::from_fn(move || {
            let expr = stack.pop()?;
            stack.extend(expr.children().into_iter().rev());
            Some(expr)
        })
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = usize> {
        self.descendants().filter_map(|expr| match expr {
            Self::Slot(slot) => Some(*slot),
            _ => None,
        })
    }

    /// Like [`Self::rewrite`], where no replacement can fail.
    pub(crate) fn replace(&self, mut replace: impl FnMut(&Expr) -> Option<Expr>) -> Expr {
        self.rewrite(&mut |expr| Ok(replace(expr))).expect("no replacement fails")
    }

    pub(crate) fn height(&self) -> usize {
        1 + self.children().into_iter().map(Self::height).max().unwrap_or(0)
    }

    /// A copy with each part replaced for which `replace` returns a substitute, from the top down.
    pub fn rewrite(
        &self,
        replace: &mut dyn FnMut(&Expr) -> Result<Option<Expr>, Error>,
    ) -> Result<Expr, Error> {
        if let Some(replacement) = replace(self)? {
            return Ok(replacement);
        }
        let mut children = Vec::new();
        for child in self.children() {
            children.push(child.rewrite(replace)?);
        }
        Ok(self.with_children(children))
    }

    fn children(&self) -> Vec<&Expr> {
        match self {
            Self::Chain(first, links) => {
                std::iter::once(&**first).chain(links.iter().map(|(_, operand)| operand)).collect()
            }
            Self::Call(_, operands)
            | Self::Aggregate { operands, .. }
            | Self::Subquery(_, _, operands)
            | Self::Subplan(_, operands) => operands.iter().collect(),
            Self::Window(window) => window.exprs().collect(),
            Self::Case(branches, otherwise) => {
                let parts = branches.iter().flat_map(|(condition, result)| [condition, result]);
                parts.chain([&**otherwise]).collect()
            }
            _ => Vec::new(),
        }
    }

    fn with_children(&self, children: Vec<Expr>) -> Expr {
        let mut children = children.into_iter();
        let mut next = || children.next().expect("there is one for each child");
        match self {
            Self::Chain(_, links) => {
                let first = next();
                let mut new_links = Vec::with_capacity(links.len());
                for (operator, _) in links {
                    new_links.push((*operator, next()));
                }
                Self::Chain(first.into(), new_links)
            }
            Self::Case(branches, _) => {
                let mut new_branches = Vec::with_capacity(branches.len());
                for _ in branches {
                    let condition = next();
                    let result = next();
                    new_branches.push((condition, result));
                }
                Self::Case(new_branches, next().into())
            }
            Self::Call(function, _) => Self::call(*function, children.collect()),
            &Self::Aggregate { function, is_distinct, .. } => {
                Self::Aggregate { function, is_distinct, operands: children.collect() }
            }
            Self::Subquery(kind, query, _) => {
                Self::Subquery(*kind, query.clone(), children.collect())
            }
            Self::Subplan(number, _) => Self::Subplan(*number, children.collect()),
            Self::Window(window) => {
                let Window { function, arguments, clause } = &**window;
                let arguments = arguments.iter().map(|_| next()).collect();
                let clause = WindowClause {
                    partition: clause.partition.iter().map(|_| next()).collect(),
                    order: clause.order.iter().map(|(_, direction)| (next(), *direction)).collect(),
                    base: clause.base.clone(),
                    frame: clause.frame.clone(),
                };
                Self::Window(Window { function: *function, arguments, clause }.into())
            }
            leaf => leaf.clone(),
        }
    }
}

impl Window {
    pub(crate) fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let order = self.clause.order.iter().map(|(term, _)| term);
        self.arguments.iter().chain(&self.clause.partition).chain(order)
    }
}

//! Builds, walks and rewrites the tree of an expression.

use kruh_proto::{Error, Scalar};

use super::{Function, Node, Operator, convert::truth, eval, row::Row};

impl Node {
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
    pub(super) fn call(function: Function, mut operands: Vec<Node>) -> Self {
        if let (Function::In, [_, list @ ..]) = (function, &mut operands[..]) {
            list.sort_by(|left, right| left.literal().cmp(&right.literal()));
        }
        Self::Call(function, operands)
    }

    /// The conditions joined by `AND`, or `None` if there are none.
    pub fn all(conditions: impl IntoIterator<Item = Node>) -> Option<Self> {
        let mut conditions = conditions.into_iter();
        let first = conditions.next()?;
        let links: Vec<_> = conditions.map(|condition| (Operator::And, condition)).collect();
        Some(Self::chain(first, links))
    }

    pub fn equality(left: Node, right: Node) -> Self {
        Self::chain(left, vec![(Operator::Equal, right)])
    }

    pub(super) fn chain(first: Node, links: Vec<(Operator, Node)>) -> Self {
        if links.is_empty() { first } else { Self::Chain(first.into(), links) }
    }

    pub fn evaluate(&self, row: &impl Row) -> Scalar {
        eval::evaluate(self, row)
    }

    /// Whether it is true, and so neither false nor null.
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

    /// The integer, if it is one with nothing but signs before it.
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

    /// The name, if it is a column without a table.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Key => Some("_key"),
            Self::Value => Some("_value"),
            Self::Column(name) => Some(name),
            _ => None,
        }
    }

    pub fn is_constant(&self) -> bool {
        self.descendants().all(|node| {
            node.literal().is_some()
                || matches!(node, Self::Chain(..) | Self::Call(..) | Self::Case(..))
        })
    }

    /// Unlike `==`, it tells `1` from `1.0`.
    pub fn is_same(&self, other: &Self) -> bool {
        let is_real = |node: &Node| matches!(node, Self::Literal(Scalar::Real(_)));
        self == other && self.descendants().map(is_real).eq(other.descendants().map(is_real))
    }

    /// The conditions that must all hold for this one to.
    pub fn into_conjuncts(self) -> Vec<Node> {
        match self {
            Self::Chain(first, mut links) if matches!(links.last(), Some((Operator::And, _))) => {
                let other = links.iter().rposition(|(operator, _)| *operator != Operator::And);
                let rest = links.split_off(other.map_or(0, |at| at + 1));
                let parts = rest.into_iter().map(|(_, part)| part);
                let parts = std::iter::once(Self::chain(*first, links)).chain(parts);
                parts.flat_map(Self::into_conjuncts).collect()
            }
            other => vec![other],
        }
    }

    /// The two sides, if it is `a = b`.
    pub fn equated(&self) -> Option<[Node; 2]> {
        let Self::Chain(first, links) = self else { return None };
        let ((Operator::Equal, right), left) = links.split_last()? else { return None };
        Some([Self::chain((**first).clone(), left.to_vec()), right.clone()])
    }

    /// The pairs of operands that this node itself compares.
    pub fn compared(&self) -> Vec<[&Node; 2]> {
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

    /// This node and all below it, in the order in which they are written.
    pub fn descendants(&self) -> impl Iterator<Item = &Node> {
        let mut stack = vec![self];
        std::iter::from_fn(move || {
            let node = stack.pop()?;
            stack.extend(node.children().into_iter().rev());
            Some(node)
        })
    }

    pub(super) fn height(&self) -> usize {
        1 + self.children().into_iter().map(Self::height).max().unwrap_or(0)
    }

    /// A copy in which each node for which `replace` has another is that one, from the top down.
    pub fn rewrite(
        &self,
        replace: &mut dyn FnMut(&Node) -> Result<Option<Node>, Error>,
    ) -> Result<Node, Error> {
        if let Some(replacement) = replace(self)? {
            return Ok(replacement);
        }
        let mut children = Vec::new();
        for child in self.children() {
            children.push(child.rewrite(replace)?);
        }
        Ok(self.with_children(children))
    }

    fn children(&self) -> Vec<&Node> {
        match self {
            Self::Chain(first, links) => {
                std::iter::once(&**first).chain(links.iter().map(|(_, operand)| operand)).collect()
            }
            Self::Call(_, operands) | Self::Aggregate { operands, .. } => operands.iter().collect(),
            Self::Case(branches, otherwise) => {
                let parts = branches.iter().flat_map(|(condition, result)| [condition, result]);
                parts.chain([&**otherwise]).collect()
            }
            _ => Vec::new(),
        }
    }

    fn with_children(&self, children: Vec<Node>) -> Node {
        let mut children = children.into_iter();
        let mut next = || children.next().expect("there is one for each child");
        match self {
            Self::Chain(_, links) => Self::Chain(
                next().into(),
                links.iter().map(|(operator, _)| (*operator, next())).collect(),
            ),
            Self::Case(branches, _) => {
                Self::Case(branches.iter().map(|_| (next(), next())).collect(), next().into())
            }
            Self::Call(function, _) => Self::call(*function, children.collect()),
            &Self::Aggregate { function, is_distinct, .. } => {
                Self::Aggregate { function, is_distinct, operands: children.collect() }
            }
            leaf => leaf.clone(),
        }
    }
}

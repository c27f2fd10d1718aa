//! Warns of conditions that compare numbers with text. That is no error, and gives a plausible
//! wrong answer. It goes by a sample of the rows, so it may miss some.

use std::collections::BTreeMap;

use kruh_proto::Scalar;

use super::report::shorten;
use crate::sql::{Fields, Link, Node, Statement};

const MOST_COMPARISONS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Number,
    Text,
    Mixed,
}

pub(super) struct Comparisons {
    pairs: Vec<[Node; 2]>,
    labels: Vec<String>,
    /// What the compared columns have held, by table and name.
    kinds: BTreeMap<(usize, String), Kind>,
}

impl Comparisons {
    pub fn of(statement: &Statement) -> Self {
        let links = statement.tables.iter().filter_map(|table| match &table.link {
            Link::On(condition) => Some(condition),
            _ => None,
        });
        let nodes = links.chain(&statement.filter).flat_map(Node::descendants);
        let is_plain = |side: &&Node| side.literal().is_some() || column_name(side).is_some();
        let pairs = nodes.filter_map(Node::compared).filter(|sides| sides.iter().all(is_plain));
        Self {
            pairs: pairs.take(MOST_COMPARISONS).map(|sides| sides.map(Node::clone)).collect(),
            labels: statement.tables.iter().map(|table| table.label.clone()).collect(),
            kinds: BTreeMap::new(),
        }
    }

    /// Looks at a row of the table at this place in `FROM`.
    pub fn take(&mut self, table: usize, row: &Fields) {
        for name in self.pairs.iter().flatten().filter_map(column_name) {
            if let Some(kind) = kind_of(&Node::named(name).evaluate(row)) {
                let known = self.kinds.entry((table, name.to_owned())).or_insert(kind);
                *known = if *known == kind { kind } else { Kind::Mixed };
            }
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let warning = |[left, right]: &[Node; 2]| {
            let (number, text) = match (self.kind(left)?, self.kind(right)?) {
                _ if left.literal().and(right.literal()).is_some() => return None,
                (Kind::Number, Kind::Text) => (left, right),
                (Kind::Text, Kind::Number) => (right, left),
                _ => return None,
            };
            let (number, text) = (shorten(number), shorten(text));
            Some(format!(
                "{number} is a number and {text} is text, which is above every number; \
                 CAST converts either"
            ))
        };
        let mut warnings: Vec<_> = self.pairs.iter().filter_map(warning).collect();
        warnings.dedup();
        warnings
    }

    fn kind(&self, side: &Node) -> Option<Kind> {
        let Some(name) = column_name(side) else { return kind_of(side.literal()?) };
        let is_meant = |table: &usize| match side {
            Node::Qualified(label, _) => label.eq_ignore_ascii_case(&self.labels[*table]),
            _ => true,
        };
        let mut tables = (0..self.labels.len()).filter(is_meant);
        tables.find_map(|table| self.kinds.get(&(table, name.to_owned())).copied())
    }
}

fn column_name(node: &Node) -> Option<&str> {
    match node {
        Node::Qualified(_, name) => Some(name),
        _ => node.name(),
    }
}

fn kind_of(value: &Scalar) -> Option<Kind> {
    match value {
        Scalar::Null => None,
        Scalar::Text(_) => Some(Kind::Text),
        _ => Some(Kind::Number),
    }
}

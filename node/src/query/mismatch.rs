//! Warns of conditions that compare numbers with text. That is no error, and gives a plausible
//! wrong answer. It goes by a sample of the rows, so it may miss some.

use std::collections::BTreeMap;

use kruh_proto::{
    Prefix, Scalar,
    query::{Bounds, Query},
};

use super::Queries;
use crate::{
    seam::Failure,
    sql::{Expression, Fields, Link, Node, Statement},
    storage::Snapshot,
};

const MOST_COMPARISONS: usize = 64;
/// How many of its own records a node looks at for a range or top-k query.
const SAMPLED_RECORDS: usize = 256;
const SAMPLED_BYTES: usize = 1 << 20;
const SHOWN_CHARS: usize = 200;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Number,
    Text,
    Mixed,
}

pub(crate) struct Comparisons {
    pairs: Vec<[Node; 2]>,
    labels: Vec<String>,
    /// What the compared columns have held, by table and name.
    kinds: BTreeMap<(usize, String), Kind>,
}

impl Queries {
    /// The warnings about a range or top-k query's filter.
    pub(super) async fn mismatches(&self, query: &Query) -> Result<Vec<String>, Failure> {
        let Some(filter) = &query.filter else { return Ok(Vec::new()) };
        let filter = Expression::parse(filter)?;
        let comparisons = Comparisons::new([filter.root()], vec![query.table.to_string()]);
        if comparisons.pairs.is_empty() {
            return Ok(Vec::new());
        }
        let (own, query) = (self.replication.own_snapshot(), query.clone());
        self.env.blocking(move || sample(comparisons, &own, &query)).await
    }
}

fn sample(
    mut comparisons: Comparisons,
    own: &Snapshot,
    query: &Query,
) -> Result<Vec<String>, Failure> {
    let (everything, mut bytes) = (Bounds { from: None, to: None, prefix: None }, 0);
    for scanned in own.scan(&query.table, &everything, None, false).take(SAMPLED_RECORDS) {
        let Some((key, value)) = scanned?.to_row(&[Prefix::RING])? else { continue };
        comparisons.take(0, &Fields::new(&key, &value));
        bytes += value.len();
        if bytes >= SAMPLED_BYTES {
            break;
        }
    }
    Ok(comparisons.warnings())
}

impl Comparisons {
    pub fn of(statement: &Statement) -> Self {
        let links = statement.tables.iter().filter_map(|table| match &table.link {
            Link::On(condition) => Some(condition),
            _ => None,
        });
        let labels = statement.tables.iter().map(|table| table.label.clone()).collect();
        Self::new(links.chain(&statement.filter), labels)
    }

    fn new<'a>(conditions: impl IntoIterator<Item = &'a Node>, labels: Vec<String>) -> Self {
        let nodes = conditions.into_iter().flat_map(Node::descendants);
        let is_plain = |side: &&Node| side.literal().is_some() || column_name(side).is_some();
        let pairs = nodes.filter_map(Node::compared).filter(|sides| sides.iter().all(is_plain));
        Self {
            pairs: pairs.take(MOST_COMPARISONS).map(|sides| sides.map(Node::clone)).collect(),
            labels,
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
            let (number, text) = (number.to_string(), text.to_string());
            Some(format!(
                "{number:.SHOWN_CHARS$} is a number and {text:.SHOWN_CHARS$} is text, which is \
                 above every number; CAST converts either"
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

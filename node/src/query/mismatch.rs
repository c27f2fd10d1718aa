//! Warns of conditions that compare numbers with text. That is no error, and gives a plausible
//! wrong answer. It goes by a sample of the rows, so it may miss some.

use bytes::Bytes;
use kruh_proto::{
    Error, Prefix, Scalar,
    query::{Bounds, Query, QueryKind, Range},
};

use super::{Queries, by_value::resolve, runs::by_expression};
use crate::{
    seam::Failure,
    sql::{Expression, Fields, Link, Node, Statement},
    storage::Snapshot,
};

const MOST_COMPARISONS: usize = 64;
const MOST_WARNINGS: usize = 4;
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

#[derive(Default)]
pub(crate) struct Comparisons(Vec<Comparison>);

struct Comparison {
    sides: [Side; 2],
    advice: &'static str,
}

struct Side {
    text: String,
    /// Without the names of tables, so that it can be evaluated for one row.
    node: Node,
    /// The place in `FROM` of the table that it names.
    table: Option<usize>,
    /// What it has been for the rows so far.
    kind: Option<Kind>,
}

impl Queries {
    /// The warnings about a range or top-k query's filter and bounds.
    pub(super) async fn mismatches(&self, query: &Query) -> Result<Vec<String>, Failure> {
        let mut comparisons = Comparisons::default();
        if let Some(filter) = &query.filter {
            comparisons.add_condition(Expression::parse(filter)?.root(), &[]);
        }
        if let QueryKind::Range(range) = &query.kind {
            comparisons.add_bounds(range)?;
        }
        if comparisons.0.is_empty() {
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
        let labels: Vec<_> = statement.tables.iter().map(|table| table.label.as_str()).collect();
        let mut comparisons = Self::default();
        for table in &statement.tables {
            if let Link::On(condition) = &table.link {
                comparisons.add_condition(condition, &labels);
            }
        }
        if let Some(filter) = &statement.filter {
            comparisons.add_condition(filter, &labels);
        }
        comparisons
    }

    fn add_condition(&mut self, condition: &Node, labels: &[&str]) {
        let room = MOST_COMPARISONS.saturating_sub(self.0.len());
        for [left, right] in condition.descendants().flat_map(Node::compared).take(room) {
            if let (Some(left), Some(right)) = (Side::new(left, labels), Side::new(right, labels)) {
                self.0.push(Comparison { sides: [left, right], advice: "CAST converts either" });
            }
        }
    }

    fn add_bounds(&mut self, range: &Range) -> Result<(), Error> {
        let Some(by) = &range.by else { return Ok(()) };
        let by = by_expression(&resolve(by)?)?;
        for bound in range.from.iter().chain(&range.to) {
            let bound = Node::Literal(range.bound_value(bound));
            if let (Some(by), Some(bound)) = (Side::new(by.root(), &[]), Side::new(&bound, &[])) {
                let advice = "a bound that spells a number is one, unless `text` is given";
                self.0.push(Comparison { sides: [by, bound], advice });
            }
        }
        Ok(())
    }

    /// Looks at a row of the table at this place in `FROM`.
    pub fn take(&mut self, table: usize, row: &Fields) {
        for side in self.0.iter_mut().flat_map(|comparison| &mut comparison.sides) {
            if !side.node.is_constant() && side.is_about(table, row) {
                side.note(&side.node.evaluate(row));
            }
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for Comparison { sides: [left, right], advice } in &self.0 {
            let (number, text) = match (left.kind, right.kind) {
                _ if left.node.is_constant() && right.node.is_constant() => continue,
                (Some(Kind::Number), Some(Kind::Text)) => (&left.text, &right.text),
                (Some(Kind::Text), Some(Kind::Number)) => (&right.text, &left.text),
                _ => continue,
            };
            warnings.push(format!(
                "{number} is a number and {text} is text, which is above every number; {advice}"
            ));
        }
        warnings.dedup();
        warnings.truncate(MOST_WARNINGS);
        warnings
    }
}

impl Side {
    /// `None` if no single row gives its value.
    fn new(written: &Node, labels: &[&str]) -> Option<Self> {
        let mut table = None;
        for node in written.descendants() {
            match node {
                Node::Aggregate { .. } => return None,
                Node::Qualified(label, _) => {
                    let place = labels.iter().position(|it| it.eq_ignore_ascii_case(label))?;
                    if *table.get_or_insert(place) != place {
                        return None;
                    }
                }
                _ => {}
            }
        }
        let node = written.rewrite(&mut |node| match node {
            Node::Qualified(_, name) => Ok(Some(Node::named(name))),
            _ => Ok(None),
        });
        let text = format!("{:.SHOWN_CHARS$}", written.to_string());
        let mut side = Self { text, node: node.ok()?, table, kind: None };
        if side.node.is_constant() {
            side.note(&side.node.evaluate(&Fields::new(&Bytes::new(), &Bytes::new())));
        }
        Some(side)
    }

    fn is_about(&self, table: usize, row: &Fields) -> bool {
        let has_column = |node: &Node| !matches!(node, Node::Column(name) if !row.has(name));
        self.table.is_none_or(|own| own == table) && self.node.descendants().all(has_column)
    }

    fn note(&mut self, value: &Scalar) {
        if let Some(kind) = kind_of(value) {
            let is_same = self.kind.is_none_or(|known| known == kind);
            self.kind = Some(if is_same { kind } else { Kind::Mixed });
        }
    }
}

fn kind_of(value: &Scalar) -> Option<Kind> {
    match value {
        Scalar::Null => None,
        Scalar::Text(_) => Some(Kind::Text),
        _ => Some(Kind::Number),
    }
}

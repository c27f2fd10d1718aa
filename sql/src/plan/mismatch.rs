//! Warns of conditions that compare numbers with text. That is no error, and gives a plausible
//! wrong answer. The check goes by a sample of the rows, so it may miss some.

use bytes::Bytes;
use kruh_types::{Error, Scalar, TableName};

use super::records::RecordQuery;
use crate::{
    Expr, Fields, Statement,
    expr::SubqueryKind,
    statement::{Core, Item, Rows, Table},
};

const MAX_COMPARISONS: usize = 64;
const MAX_WARNINGS: usize = 4;
const CAST_ADVICE: &str = "CAST converts either";
const SHOWN_CHARS: usize = 200;

/// The tables of a `FROM`, each with its label.
type Labels = [(String, TableName)];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Number,
    Text,
    Mixed,
}

#[derive(Default)]
pub struct Comparisons {
    all: Vec<Comparison>,
    outer_labels: Vec<(String, TableName)>,
}

struct Comparison {
    sides: [Side; 2],
    advice: &'static str,
}

struct Side {
    text: String,
    /// The operand without the names of tables, so that it can be evaluated for one row.
    expr: Expr,
    /// The tables whose rows the operand may be about.
    tables: Vec<TableName>,
    /// What the operand has been for the rows so far.
    kind: Option<Kind>,
}

impl Comparisons {
    pub fn of_records(query: &RecordQuery) -> Result<Self, Error> {
        let mut comparisons = Self::default();
        let labels = [(String::new(), query.table.clone())];
        if let Some(filter) = &query.filter {
            comparisons.add_condition(&Expr::parse(filter)?, &labels);
        }
        if let Some(by) = &query.by {
            let by = by.expr()?;
            for bound in query.from.iter().chain(&query.to) {
                let advice = "a bound that spells a number is one, unless `text` is given";
                comparisons.add([&by, &Expr::Literal(bound.clone())], &labels, advice);
            }
        }
        Ok(comparisons)
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn of_statement(statement: &Statement, parameters: &[Scalar]) -> Self {
        // A subquery can name the tables of the queries around it.
        let labels = statement.mentions.conditions.iter().flat_map(|(_, labels)| labels);
        let mut comparisons =
            Self { outer_labels: labels.take(MAX_COMPARISONS).cloned().collect(), all: Vec::new() };
        for (condition, labels) in &statement.mentions.conditions {
            let condition = condition.replace(|expr| match expr {
                Expr::Parameter(number) => parameters.get(*number).cloned().map(Expr::Literal),
                _ => None,
            });
            comparisons.add_condition(&condition, labels);
            comparisons.add_memberships(&condition, labels);
        }
        comparisons
    }

    fn add_condition(&mut self, condition: &Expr, labels: &Labels) {
        let room = MAX_COMPARISONS.saturating_sub(self.all.len());
        for sides in condition.descendants().flat_map(Expr::compared).take(room) {
            self.add(sides, labels, CAST_ADVICE);
        }
    }

    /// `x IN (SELECT y FROM …)` compares `x` with `y`.
    fn add_memberships(&mut self, condition: &Expr, labels: &Labels) {
        for part in condition.descendants() {
            if let Expr::Subquery(SubqueryKind::In, query, operands) = part
                && let (Core::Select(select), [sought]) = (&query.first, &operands[..])
                && let [Item::One { expr, .. }] = &select.items[..]
                && self.all.len() < MAX_COMPARISONS
            {
                let label = |table: &Table| match &table.rows {
                    Rows::Named(name) => Some((table.label.clone(), name.parse().ok()?)),
                    _ => None,
                };
                let inner = Vec::from_iter(select.tables.iter().filter_map(label));
                self.add_sides([(sought, labels), (expr, &inner)], CAST_ADVICE);
            }
        }
    }

    fn add(&mut self, sides: [&Expr; 2], labels: &Labels, advice: &'static str) {
        self.add_sides(sides.map(|side| (side, labels)), advice);
    }

    fn add_sides(&mut self, sides: [(&Expr, &Labels); 2], advice: &'static str) {
        if let [Some(left), Some(right)] =
            sides.map(|(side, labels)| Side::new(side, labels, &self.outer_labels))
        {
            self.all.push(Comparison { sides: [left, right], advice });
        }
    }

    /// Fails if `_key` is compared with numbers. No key equals one, so `NOT IN` would choose every row.
    pub fn check_keys(&self) -> Result<(), Error> {
        for Comparison { sides: [left, right], .. } in &self.all {
            for (key, other) in [(left, right), (right, left)] {
                if key.expr == Expr::Key && other.kind == Some(Kind::Number) {
                    let (key, number) = (&key.text, &other.text);
                    return Err(Error::invalid(format!(
                        "{key} is always text, and {number} is a number; write CAST({number} AS TEXT)"
                    )));
                }
            }
        }
        Ok(())
    }

    pub fn take(&mut self, table: &TableName, row: &Fields) {
        for side in self.all.iter_mut().flat_map(|comparison| &mut comparison.sides) {
            if !side.expr.is_constant() && side.is_about(table, row) {
                side.note(&side.expr.evaluate(row));
            }
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for Comparison { sides: [left, right], advice } in &self.all {
            let (number, text) = match (left.kind, right.kind) {
                _ if left.expr.is_constant() && right.expr.is_constant() => continue,
                (Some(Kind::Number), Some(Kind::Text)) => (&left.text, &right.text),
                (Some(Kind::Text), Some(Kind::Number)) => (&right.text, &left.text),
                _ => continue,
            };
            warnings.push(format!(
                "{number} is a number and {text} is text, which is above every number; {advice}"
            ));
        }
        warnings.dedup();
        warnings.truncate(MAX_WARNINGS);
        warnings
    }
}

impl Side {
    /// `None` if no single row gives the operand's value.
    fn new(written: &Expr, labels: &Labels, outer_labels: &Labels) -> Option<Self> {
        let mut tables: Vec<_> = labels.iter().map(|(_, table)| table.clone()).collect();
        let unqualified = written.replace(|expr| {
            let Expr::Qualified(first, rest) = expr else { return None };
            let (_, named) = labels
                .iter()
                .chain(outer_labels)
                .find(|(label, _)| label.eq_ignore_ascii_case(first))?;
            tables = vec![named.clone()];
            Some(Expr::named(rest))
        });
        let text = format!("{:.SHOWN_CHARS$}", written.to_string());
        let mut side = Self { text, expr: unqualified.over_record(None).ok()?, tables, kind: None };
        if side.expr.is_constant() {
            side.note(&side.expr.evaluate(&Fields::new(&Bytes::new(), &Bytes::new())));
        }
        Some(side)
    }

    fn is_about(&self, table: &TableName, row: &Fields) -> bool {
        let has_column = |expr: &Expr| !matches!(expr, Expr::Column(name) if !row.has(name));
        self.tables.contains(table) && self.expr.descendants().all(has_column)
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

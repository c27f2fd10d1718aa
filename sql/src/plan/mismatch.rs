//! Warns of conditions that compare numbers with text. That is no error, and gives a plausible
//! wrong answer. The check goes by a sample of the rows, so it may miss some.

use bytes::Bytes;
use kruh_types::{Error, Scalar};

use super::records::RecordQuery;
use crate::{Expr, Fields, Statement, statement::Link};

const MAX_COMPARISONS: usize = 64;
const MAX_WARNINGS: usize = 4;
const SHOWN_CHARS: usize = 200;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Number,
    Text,
    Mixed,
}

#[derive(Default)]
pub struct Comparisons(Vec<Comparison>);

struct Comparison {
    sides: [Side; 2],
    advice: &'static str,
}

struct Side {
    text: String,
    /// The operand without the names of tables, so that it can be evaluated for one row.
    expr: Expr,
    /// The place in `FROM` of the table that the operand names.
    table: Option<usize>,
    /// What the operand has been for the rows so far.
    kind: Option<Kind>,
}

impl Comparisons {
    pub fn of_records(query: &RecordQuery) -> Result<Self, Error> {
        let mut comparisons = Self::default();
        if let Some(filter) = &query.filter {
            comparisons.add_condition(&Expr::parse(filter)?, &[]);
        }
        if let Some(by) = &query.by {
            let by = by.expr()?;
            for bound in query.from.iter().chain(&query.to) {
                let advice = "a bound that spells a number is one, unless `text` is given";
                comparisons.add([&by, &Expr::Literal(bound.clone())], &[], advice);
            }
        }
        Ok(comparisons)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of_statement(statement: &Statement) -> Self {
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

    fn add_condition(&mut self, condition: &Expr, labels: &[&str]) {
        let room = MAX_COMPARISONS.saturating_sub(self.0.len());
        for sides in condition.descendants().flat_map(Expr::compared).take(room) {
            self.add(sides, labels, "CAST converts either");
        }
    }

    fn add(&mut self, [left, right]: [&Expr; 2], labels: &[&str], advice: &'static str) {
        if let (Some(left), Some(right)) = (Side::new(left, labels), Side::new(right, labels)) {
            self.0.push(Comparison { sides: [left, right], advice });
        }
    }

    /// Looks at a row of the table at this place in `FROM`.
    pub fn take(&mut self, table: usize, row: &Fields) {
        for side in self.0.iter_mut().flat_map(|comparison| &mut comparison.sides) {
            if !side.expr.is_constant() && side.is_about(table, row) {
                side.note(&side.expr.evaluate(row));
            }
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for Comparison { sides: [left, right], advice } in &self.0 {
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
    fn new(written: &Expr, labels: &[&str]) -> Option<Self> {
        let mut table = None;
        for expr in written.descendants() {
            match expr {
                Expr::Aggregate { .. } => return None,
                Expr::Qualified(label, _) => {
                    let place =
                        labels.iter().position(|known| known.eq_ignore_ascii_case(label))?;
                    if table.is_some_and(|earlier| earlier != place) {
                        return None;
                    }
                    table = Some(place);
                }
                _ => {}
            }
        }
        let expr = written.rewrite(&mut |expr| match expr {
            Expr::Qualified(_, name) => Ok(Some(Expr::named(name))),
            _ => Ok(None),
        });
        let text = format!("{:.SHOWN_CHARS$}", written.to_string());
        let mut side = Self { text, expr: expr.ok()?, table, kind: None };
        if side.expr.is_constant() {
            side.note(&side.expr.evaluate(&Fields::new(&Bytes::new(), &Bytes::new())));
        }
        Some(side)
    }

    fn is_about(&self, table: usize, row: &Fields) -> bool {
        let has_column = |expr: &Expr| !matches!(expr, Expr::Column(name) if !row.has(name));
        self.table.is_none_or(|own| own == table) && self.expr.descendants().all(has_column)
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

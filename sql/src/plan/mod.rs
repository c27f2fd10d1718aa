//! Plans. A statement, a range and a top-k query all become one [`Plan`]: tables with their filters,
//! then joins, groups, an order and a limit. A [`PhysicalPlan`] adds the order of the joins.
//!
//! No tree travels between nodes. Each node builds the same plan from a [`PlanSpec`].

mod bind;
mod mismatch;
mod physical;
mod records;
mod scope;

use std::{collections::BTreeSet, ops::Range};

use kruh_types::{Error, KeyRange, Scalar, TableName, codec::list};
use serde::{Deserialize, Serialize};

pub use self::{
    bind::bind,
    mismatch::Comparisons,
    physical::{Leading, PhysicalPlan, PlanSpec, Step, misfit},
    records::{By, Order, RecordQuery},
    scope::Column,
};
use crate::{Aggregate, Direction, Expr, order::Span, quote};

/// A set of tables, each as the bit of its place in `FROM`.
type Tables = u64;

/// The columns that a table is known to have.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Columns(#[serde(deserialize_with = "list")] pub Vec<String>);

/// Expressions in a plan read slots: the columns that it needs, numbered across all its tables.
#[derive(Debug, Default)]
pub struct Plan {
    pub sources: Vec<Source>,
    pub slots: Vec<Column>,
    /// The conditions of `WHERE` and of inner joins that concern more than one table.
    pub conditions: Vec<Expr>,
    pub grouping: Option<Grouping>,
    /// The names of the answer's columns.
    pub names: Vec<String>,
    /// The answer has whole records. The only output, if there is one, is what they are sorted by.
    pub returns_records: bool,
    /// If there is a grouping, the outputs and the order read a group's row.
    pub outputs: Vec<Expr>,
    pub order: Vec<(Expr, Direction)>,
    /// The tables' keys, if they break ties in the order.
    pub identity: Vec<Expr>,
    pub is_distinct: bool,
    pub offset: u64,
    pub limit: Option<u64>,
    /// Names that stand for nothing, each with the tables that might have it.
    pub unknown: Vec<(String, Range<usize>)>,
}

/// A table in `FROM`.
#[derive(Debug)]
pub struct Source {
    pub table: TableName,
    pub label: String,
    /// The table is the right side of a left join.
    pub is_optional: bool,
    /// Only the records with these keys are read.
    pub keys: KeyRange,
    /// The filter reads the table's own columns, not slots.
    pub filter: Option<Expr>,
    /// The conditions of the table's left join that are not in its filter.
    pub on: Vec<Expr>,
    /// What `*` stands for, if it is selected.
    pub listed: Option<Vec<String>>,
    /// Whoever reads the table reports which of these columns some row has. Tables have no schema, so
    /// that is how a misspelt name, or one that the plan has taken for something else, comes out.
    pub watched: BTreeSet<String>,
}

impl Source {
    fn new(table: TableName, label: String) -> Self {
        Self {
            table,
            label,
            is_optional: false,
            keys: KeyRange::default(),
            filter: None,
            on: Vec::new(),
            listed: None,
            watched: BTreeSet::new(),
        }
    }

    /// Where the entries of the wanted rows lie in an index on `column`, unless that is anywhere.
    pub fn spans(&self, column: &str) -> Option<Vec<Span>> {
        let filtered = self.filter.as_ref().and_then(|filter| filter.spans(column));
        if Expr::named(column) != Expr::Key || self.keys == KeyRange::default() {
            return filtered;
        }
        let start = Scalar::Text(self.keys.start.clone());
        let end = self.keys.end.clone().map(Scalar::Text);
        let keys = Span::unite(vec![Span::between(Some(&start), end.as_ref())]);
        Some(Span::intersect(&keys, &filtered.unwrap_or(vec![Span::all()])))
    }
}

/// A group's row is the results of its calls, and then its values.
#[derive(Debug)]
pub struct Grouping {
    /// What the rows are grouped by, then the columns that are used outside aggregates.
    pub values: Vec<Expr>,
    /// How many of the values the rows are grouped by.
    pub terms: usize,
    pub calls: Vec<AggregateCall>,
    pub having: Option<Expr>,
}

#[derive(Debug)]
pub struct AggregateCall {
    pub function: Aggregate,
    pub is_distinct: bool,
    pub operand: Expr,
    pub separator: Option<Scalar>,
}

/// Only those rows of a table matter whose `column` equals `value` in some row of another.
pub struct Lookup {
    pub table: usize,
    pub column: String,
    pub other: usize,
    pub value: Expr,
}

impl Plan {
    fn tables_of(&self, expr: &Expr) -> Tables {
        slots_in(expr).fold(0, |tables, slot| tables | 1 << self.slots[slot].table)
    }

    /// Moves the conditions that concern one table to its filter.
    fn push_filters_down(&mut self) -> Result<(), Error> {
        for table in 0..self.sources.len() {
            // A left join's rows are filtered by its own ON before the join, and by WHERE after it.
            let is_optional = self.sources[table].is_optional;
            let conditions =
                if is_optional { &mut self.sources[table].on } else { &mut self.conditions };
            let (own, rest): (Vec<_>, Vec<_>) = std::mem::take(conditions)
                .into_iter()
                .partition(|condition| self.tables_of(condition) & !(1 << table) == 0);
            let names_later_table = |condition: &Expr| self.tables_of(condition) >> table > 1;
            if is_optional && rest.iter().any(names_later_table) {
                let label = quote(&self.sources[table].label);
                return Err(Error::invalid(format!(
                    "the ON of {label} names a table that comes after it"
                )));
            }
            if let Some(filter) = Expr::all(own) {
                let filter = self.over_columns(&filter);
                self.sources[table].keys = filter.key_range();
                self.sources[table].filter = Some(filter);
            }
            if is_optional {
                self.sources[table].on = rest;
            } else {
                self.conditions = rest;
            }
        }
        Ok(())
    }

    /// The same expression with its one table's columns in place of slots.
    pub fn over_columns(&self, expr: &Expr) -> Expr {
        self.replace_slots(expr, |column| column.leaf.clone())
    }

    /// The expression as a user would write it.
    pub fn show(&self, expr: &Expr) -> String {
        let qualified = |column: &Column| {
            let name = column.leaf.name().unwrap_or_default();
            Expr::Qualified(self.sources[column.table].label.clone(), name.to_owned())
        };
        self.replace_slots(expr, qualified).to_string()
    }

    fn replace_slots(&self, expr: &Expr, with: impl Fn(&Column) -> Expr) -> Expr {
        let replaced = expr.rewrite(&mut |expr| match expr {
            Expr::Slot(slot) => Ok(Some(with(&self.slots[*slot]))),
            _ => Ok(None),
        });
        replaced.expect("no replacement fails")
    }

    /// The table's slots that are needed after its filter.
    pub fn needed_slots(&self, table: usize) -> Vec<usize> {
        let mut exprs: Vec<_> = self.sources.iter().flat_map(|source| &source.on).collect();
        exprs.extend(self.conditions.iter().chain(&self.identity));
        match &self.grouping {
            Some(Grouping { values, calls, .. }) => {
                exprs.extend(values.iter().chain(calls.iter().map(|call| &call.operand)));
            }
            None => {
                exprs.extend(self.outputs.iter().chain(self.order.iter().map(|(term, _)| term)))
            }
        }
        let slots = exprs.into_iter().flat_map(slots_in);
        let own: BTreeSet<_> = slots.filter(|&slot| self.slots[slot].table == table).collect();
        own.into_iter().collect()
    }

    /// The join keys, if `condition` equates an expression over `table` with one over `earlier`
    /// tables. The key of `table` comes first.
    fn join_keys(&self, condition: &Expr, table: usize, earlier: Tables) -> Option<[Expr; 2]> {
        let [left, right] = condition.equated()?;
        let fits = |own: &Expr, other: &Expr| {
            let others = self.tables_of(other);
            self.tables_of(own) == 1 << table && others != 0 && others & !earlier == 0
        };
        if fits(&left, &right) {
            Some([left, right])
        } else if fits(&right, &left) {
            Some([right, left])
        } else {
            None
        }
    }

    /// For each table, the sets of tables to which an equality of an inner join ties it.
    pub fn ties(&self) -> Vec<Vec<Tables>> {
        let ties = |table: usize| {
            let keys = self
                .conditions
                .iter()
                .filter_map(|condition| self.join_keys(condition, table, !(1 << table)));
            keys.map(|[_, other]| self.tables_of(&other)).collect()
        };
        (0..self.sources.len()).map(ties).collect()
    }

    pub fn lookups(&self) -> Vec<Lookup> {
        let mut lookups = Vec::new();
        for (table, source) in self.sources.iter().enumerate() {
            for condition in self.conditions.iter().chain(&source.on) {
                let Some([Expr::Slot(slot), value]) =
                    self.join_keys(condition, table, !(1 << table))
                else {
                    continue;
                };
                let others = self.tables_of(&value);
                let other = others.trailing_zeros() as usize;
                // The nulls of a left join are in no row, and an expression can make a value of them.
                let is_in_rows = !self.sources[other].is_optional || matches!(value, Expr::Slot(_));
                if others.is_power_of_two() && is_in_rows {
                    let column = self.slots[slot].leaf.name().unwrap_or_default().to_owned();
                    lookups.push(Lookup { table, column, other, value });
                }
            }
        }
        lookups
    }

    /// How many rows are wanted, with those that `OFFSET` skips.
    pub fn rows_wanted(&self) -> Option<u64> {
        self.limit.map(|limit| limit.saturating_add(self.offset))
    }
}

fn slots_in(expr: &Expr) -> impl Iterator<Item = usize> {
    expr.descendants().filter_map(|expr| match expr {
        Expr::Slot(slot) => Some(*slot),
        _ => None,
    })
}

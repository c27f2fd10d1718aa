//! Plans. What the keepers do is a [`Plan`]: tables with their filters, then joins, groups, an order and a limit.
//! A [`PhysicalPlan`] adds the order of the joins. A range or a top-k query is one plan, and so are most statements.
//!
//! In general, a statement is a [`Program`] of stages. Each stage is a plan, or is computed from the rows of earlier
//! ones by the node that was asked.
//!
//! | Step | Module |
//! |---|---|
//! | names become slots, and the statement a tree of blocks | `bind/`, `logical.rs` |
//! | the tree is cut into stages | `lower.rs`, `program.rs` |
//! | a stage gets the values that it needs from earlier ones | `fetch.rs` |
//!
//! No tree travels between nodes. Each node builds the same plan from a [`PlanSpec`].

mod bind;
mod disjunctions;
mod fetch;
pub(crate) mod logical;
mod lower;
mod mismatch;
mod physical;
mod program;
mod records;

use std::collections::BTreeSet;

use kruh_types::{Error, KeyRange, Scalar, TableName, codec::list};
use serde::{Deserialize, Serialize};

pub(crate) use self::bind::unique;
pub use self::{
    bind::Unknown,
    fetch::{Argument, Fetch, Need},
    mismatch::Comparisons,
    physical::{Leading, PhysicalPlan, PlanSpec, StageSpec, Step, misfit},
    program::{Bindings, Computation, Program, Stage, Strategy, TableColumns},
    records::{By, Order, RecordQuery},
};
use crate::{Aggregate, Direction, Expr, order::Span};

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
}

/// A column of the table at this place in `FROM`.
#[derive(Debug, Clone)]
pub struct Column {
    pub table: usize,
    pub leaf: Expr,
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
#[derive(Debug, Clone)]
pub struct Grouping {
    /// What the rows are grouped by, then the columns that are used outside aggregates.
    pub values: Vec<Expr>,
    /// How many of the values the rows are grouped by.
    pub terms: usize,
    pub calls: Vec<AggregateCall>,
    pub having: Option<Expr>,
}

#[derive(Debug, Clone)]
pub struct AggregateCall {
    pub function: Aggregate,
    pub is_distinct: bool,
    pub operand: Expr,
    /// A separator, or a quantile's place.
    pub argument: Option<Scalar>,
}

impl AggregateCall {
    /// The operands must be bound.
    pub(crate) fn new(
        function: Aggregate,
        is_distinct: bool,
        operands: &[Expr],
    ) -> Result<Self, Error> {
        let name = function.name();
        let argument =
            operands.get(1).map(|second| second.literal().cloned().map(Scalar::into_plain));
        if argument == Some(None) {
            return Err(Error::invalid(format!(
                "the second argument of {name}() must be a literal"
            )));
        }
        let call = Self {
            function,
            is_distinct: is_distinct && !matches!(function, Aggregate::Min | Aggregate::Max),
            operand: operands.first().cloned().unwrap_or(Expr::Literal(Scalar::Integer(1))),
            argument: argument.flatten(),
        };
        let is_fraction = call.fraction().is_some_and(|fraction| (0.0..=1.0).contains(&fraction));
        if function.is_quantile() && call.argument.is_some() && !is_fraction {
            let most = if function == Aggregate::Percentile { 100 } else { 1 };
            return Err(Error::invalid(format!("{name}() takes a number from 0 to {most}")));
        }
        Ok(call)
    }

    pub(crate) fn needs_each_value(&self) -> bool {
        self.is_distinct || self.function == Aggregate::Concat || self.function.is_quantile()
    }

    pub(crate) fn fraction(&self) -> Option<f64> {
        let scale = if self.function == Aggregate::Percentile { 100.0 } else { 1.0 };
        Some(self.argument.as_ref()?.nearest_real()? / scale)
    }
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
        expr.slots().fold(0, |tables, slot| tables | 1 << self.slots[slot].table)
    }

    /// Moves the conditions that concern one table to its filter.
    fn push_filters_down(&mut self) {
        for table in 0..self.sources.len() {
            // A left join's rows are filtered by its own ON before the join, and by WHERE after it.
            let is_optional = self.sources[table].is_optional;
            let conditions =
                if is_optional { &mut self.sources[table].on } else { &mut self.conditions };
            let (mut own, rest): (Vec<_>, Vec<_>) = std::mem::take(conditions)
                .into_iter()
                .partition(|condition| self.tables_of(condition) & !(1 << table) == 0);
            let is_own = |part: &Expr| self.tables_of(part) == 1 << table;
            own.extend(
                rest.iter().filter_map(|condition| disjunctions::implied(condition, is_own)),
            );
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
        expr.replace(|expr| match expr {
            Expr::Slot(slot) => Some(with(&self.slots[*slot])),
            _ => None,
        })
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
        let slots = exprs.into_iter().flat_map(Expr::slots);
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

    /// What the equalities of inner joins tie `table` to: its own side of each, and the other side's set of tables.
    pub fn ties(&self, table: usize) -> Vec<(Expr, Tables)> {
        let keys = self
            .conditions
            .iter()
            .filter_map(|condition| self.join_keys(condition, table, !(1 << table)));
        keys.map(|[own, other]| (own, self.tables_of(&other))).collect()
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

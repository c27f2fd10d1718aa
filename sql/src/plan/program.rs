//! A statement as a series of stages.

use std::collections::BTreeSet;

use kruh_types::{Error, Scalar, TableName, codec::list};
use serde::{Deserialize, Serialize};

use super::{
    Columns, Fetch, Unknown,
    bind::bind,
    logical::{Relation, Symbols},
    lower::lower,
};
use crate::Statement;

/// All that a program depends on, besides its statement.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Bindings {
    #[serde(deserialize_with = "list")]
    pub parameters: Vec<Scalar>,
    /// The one time that `now()` is for the whole statement.
    pub now_ms: u64,
    /// The columns that the tables are known to have.
    #[serde(deserialize_with = "list")]
    pub columns: Vec<(TableName, TableColumns)>,
    pub strategy: Strategy,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TableColumns {
    pub own: Columns,
    /// The names with dots that lead into some row's objects. `*` does not stand for them.
    pub nested: Columns,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Strategy {
    /// The keepers do all that they can.
    #[default]
    Distributed,
    /// The keepers only filter. What is computed from their rows can spill to disk, so it fits any budget.
    Central,
}

pub struct Program {
    /// Each stage reads only earlier ones, and the last gives the answer.
    pub stages: Vec<Stage>,
    /// The names of the answer's columns.
    pub names: Vec<String>,
    /// The names that no table is known to have. Each counts as null.
    pub unknown: Vec<Unknown>,
    pub(crate) symbols: Symbols,
}

pub enum Stage {
    Fetch(Box<Fetch>),
    Compute(Computation),
}

/// A stage that reads no table.
pub struct Computation(pub(crate) Relation);

impl Program {
    /// Every node makes the same of the same two.
    pub fn new(statement: &Statement, bindings: &Bindings) -> Result<Self, Error> {
        let bound = bind(statement, bindings)?;
        let (stages, symbols) =
            lower(bound.relation, bound.shared, bound.symbols, bindings.strategy);
        Ok(Self { stages, names: bound.names, unknown: bound.unknown, symbols })
    }

    /// The stored tables that it reads, once for each use.
    pub fn tables(&self) -> impl Iterator<Item = &TableName> {
        self.symbols.tables.iter().map(|table| &table.name)
    }

    pub fn distinct_tables(&self) -> BTreeSet<TableName> {
        self.tables().cloned().collect()
    }
}

//! A statement whose names are bound: a tree of relations, whose expressions read slots.
//!
//! Slots are numbered across the whole statement. A subquery is a function of its parameters, which are slots too.

use std::collections::BTreeSet;

use kruh_types::{Error, Scalar, TableName};

use super::Grouping;
use crate::{
    Direction, Expr,
    convert::strict_number,
    expr::{SubqueryKind, Window},
    quote,
    statement::{JoinKind, SetOperator},
};

/// Something that gives rows.
#[derive(Debug)]
pub(crate) enum Relation {
    Block(Box<Block>),
    Values(Vec<Vec<Expr>>),
    /// The operators are applied from the left.
    Compound(Box<Relation>, Vec<(SetOperator, Relation)>),
    Recursion(Box<Recursion>),
    /// The rows that the recursion of this number has made in its last round.
    LastRound(usize),
    /// A table of `WITH` that is used more than once, by its number. Lowering makes a stage of it.
    Shared(usize),
    /// The rows of the stage with this number.
    Stored(usize),
}

#[derive(Debug)]
pub(crate) struct Recursion {
    pub number: usize,
    pub seed: Relation,
    pub steps: Vec<Relation>,
    pub is_distinct: bool,
}

/// One `SELECT`. Its parts take effect in the order of these fields.
#[derive(Debug, Default)]
pub(crate) struct Block {
    pub sources: Vec<Source>,
    pub conditions: Vec<Expr>,
    pub grouping: Option<Grouping>,
    /// The slots of a group's row follow each other from this one on.
    pub first_group_slot: usize,
    /// Each with the slot of its result.
    pub windows: Vec<(usize, Window)>,
    pub outputs: Vec<Expr>,
    pub is_distinct: bool,
    pub order: Vec<(Expr, Direction)>,
    pub offset: Option<Expr>,
    pub limit: Option<Expr>,
}

#[derive(Debug)]
pub(crate) struct Source {
    pub input: Input,
    pub label: String,
    /// The slot for each of the input's values. A stored table has none, since its slots name it.
    pub slots: Vec<usize>,
    pub join: JoinKind,
    /// An inner join has these only beside a right or full one. Otherwise they are among the block's conditions.
    pub on: Vec<Expr>,
}

#[derive(Debug)]
pub(crate) enum Input {
    /// A stored table, by the number of its use.
    Table(usize),
    Relation(Relation),
    /// The arguments of `json_each`, which may read earlier sources.
    Each(Vec<Expr>),
}

#[derive(Debug)]
pub(crate) enum Slot {
    Column {
        table: usize,
        leaf: Expr,
    },
    /// A value of an outer query, with its expression there.
    Parameter(Expr),
    /// Any other value, with how to show it.
    Computed(Expr),
}

/// One place at which a statement reads a stored table.
#[derive(Debug)]
pub(crate) struct TableUse {
    pub name: TableName,
    pub label: String,
    /// What `*` stands for, if it is selected.
    pub listed: Option<Vec<String>>,
    /// The names that would mean something else if the table had such a column.
    pub watched: BTreeSet<String>,
}

#[derive(Debug)]
pub(crate) struct Subplan {
    pub kind: SubqueryKind,
    pub parameters: Vec<usize>,
    pub relation: Relation,
}

/// What the relations of one statement refer to by number.
#[derive(Debug, Default)]
pub(crate) struct Symbols {
    pub slots: Vec<Slot>,
    pub tables: Vec<TableUse>,
    pub subplans: Vec<Subplan>,
}

impl Symbols {
    pub fn is_parameter(&self, slot: usize) -> bool {
        matches!(self.slots[slot], Slot::Parameter(_))
    }

    /// The use of a stored table whose column this is.
    pub fn table_of(&self, slot: usize) -> Option<usize> {
        match self.slots[slot] {
            Slot::Column { table, .. } => Some(table),
            _ => None,
        }
    }

    /// The place among `sources` of the one that sets a slot.
    pub fn place_of(&self, slot: usize, sources: &[Source]) -> Option<usize> {
        let table = self.table_of(slot);
        sources.iter().position(|source| match source.input {
            Input::Table(own) => table == Some(own),
            _ => source.slots.contains(&slot),
        })
    }

    /// Whether the relation has the same rows for the whole statement.
    pub fn is_constant(&self, relation: &Relation) -> bool {
        self.is_constant_within(relation, &[])
    }

    pub fn is_constant_block(&self, block: &Block) -> bool {
        self.is_block_constant_within(block, &[])
    }

    fn is_constant_within(&self, relation: &Relation, recursions: &[usize]) -> bool {
        let is_constant = |part| self.is_constant_within(part, recursions);
        match relation {
            Relation::Block(block) => self.is_block_constant_within(block, recursions),
            Relation::Values(rows) => {
                !rows.iter().flatten().any(|value| self.reads_parameter(value))
            }
            Relation::Compound(first, rest) => {
                is_constant(first) && rest.iter().all(|(_, part)| is_constant(part))
            }
            Relation::Recursion(recursion) => {
                let inner = [recursions, &[recursion.number]].concat();
                is_constant(&recursion.seed)
                    && recursion.steps.iter().all(|step| self.is_constant_within(step, &inner))
            }
            Relation::LastRound(number) => recursions.contains(number),
            Relation::Shared(_) | Relation::Stored(_) => true,
        }
    }

    fn is_block_constant_within(&self, block: &Block, recursions: &[usize]) -> bool {
        let is_constant = |source: &Source| match &source.input {
            Input::Relation(relation) => self.is_constant_within(relation, recursions),
            _ => true,
        };
        block.sources.iter().all(is_constant)
            && !block.exprs().any(|expr| self.reads_parameter(expr))
    }

    pub fn reads_parameter(&self, expr: &Expr) -> bool {
        expr.slots().any(|slot| self.is_parameter(slot))
    }

    /// The expression as a user would write it.
    pub fn show(&self, expr: &Expr) -> String {
        self.with_names(expr).to_string()
    }

    fn with_names(&self, expr: &Expr) -> Expr {
        expr.replace(|part| {
            let Expr::Slot(slot) = part else { return None };
            Some(match &self.slots[*slot] {
                Slot::Column { table, leaf } => Expr::Qualified(
                    self.tables[*table].label.clone(),
                    leaf.name().unwrap_or_default().to_owned(),
                ),
                Slot::Parameter(shown) | Slot::Computed(shown) => self.with_names(shown),
            })
        })
    }
}

impl Block {
    /// Whether some source keeps its rows beside nulls for all the earlier ones.
    pub fn has_right_join(&self) -> bool {
        self.sources.iter().any(|source| source.join.keeps_own())
    }

    /// The expressions that decide which joined rows there are.
    pub fn join_exprs(&self) -> impl Iterator<Item = &Expr> {
        self.sources.iter().flat_map(Source::exprs).chain(&self.conditions)
    }

    /// The expressions that make groups of the joined rows.
    pub fn group_exprs(&self) -> impl Iterator<Item = &Expr> {
        self.grouping.iter().flat_map(|grouping| {
            grouping.values.iter().chain(grouping.calls.iter().map(|call| &call.operand))
        })
    }

    /// The expressions that come after the joins and the groups.
    pub fn result_exprs(&self) -> impl Iterator<Item = &Expr> {
        let windows = self.windows.iter().flat_map(|(_, window)| window.exprs());
        windows.chain(&self.outputs).chain(self.order.iter().map(|(term, _)| term))
    }

    pub fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let having = self.grouping.iter().flat_map(|grouping| &grouping.having);
        let counts = self.offset.iter().chain(&self.limit);
        self.join_exprs()
            .chain(self.group_exprs())
            .chain(having)
            .chain(self.result_exprs())
            .chain(counts)
    }
}

impl Source {
    pub fn new(input: Input, label: String, slots: Vec<usize>) -> Self {
        Self { input, label, slots, join: JoinKind::Inner, on: Vec::new() }
    }

    pub fn table(&self) -> Option<usize> {
        match self.input {
            Input::Table(table) => Some(table),
            _ => None,
        }
    }

    fn exprs(&self) -> impl Iterator<Item = &Expr> {
        let arguments = if let Input::Each(arguments) = &self.input { &arguments[..] } else { &[] };
        arguments.iter().chain(&self.on)
    }
}

/// The number of rows of a `LIMIT` or an `OFFSET`. `None` for a negative one, which means no limit.
pub(crate) fn count_of(value: Scalar) -> Result<Option<u64>, Error> {
    match strict_number(&value) {
        Scalar::Integer(count) => Ok(count.try_into().ok()),
        Scalar::BigInteger(count) => Ok((count.nearest_real() > 0.0).then_some(u64::MAX)),
        Scalar::Real(count) if count.fract() == 0.0 => Ok((count >= 0.0).then_some(count as u64)),
        _ => Err(no_count(&Expr::Literal(value))),
    }
}

pub(crate) fn no_count(expr: &Expr) -> Error {
    Error::invalid(format!(
        "LIMIT, OFFSET and STOP AFTER take a whole number, and {} is none",
        quote(expr)
    ))
}

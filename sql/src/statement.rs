//! A statement as it is written.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kruh_types::{Error, Scalar, TableName, limits};

use crate::{Expr, expr::WindowClause, parse::Tokens, quote};

#[derive(Debug)]
pub struct Statement {
    pub(crate) body: Body,
    pub(crate) mentions: Mentions,
}

#[derive(Debug)]
pub(crate) enum Body {
    Query(Query),
    Change(Box<Change>),
}

/// What the parser has met, in any clause and at any depth.
#[derive(Debug, Default)]
pub(crate) struct Mentions {
    /// Each name that may be a column's, with where it first stands in the text.
    pub names: BTreeMap<String, usize>,
    pub aliases: BTreeSet<String>,
    /// Each name that may be a table's, and whether a `*` may stand for its columns.
    pub tables: BTreeMap<TableName, bool>,
    /// How often each name stands in a `FROM`, in lower case.
    pub uses: BTreeMap<String, usize>,
    /// How many of those uses may be of a stored table, and not of one of `WITH`.
    pub stored_uses: usize,
    /// For each parameter, its name if it has one.
    pub parameters: Vec<Option<String>>,
    /// The conditions, each with the tables of its `FROM` by their labels.
    pub conditions: Vec<(Expr, Vec<(String, TableName)>)>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Query {
    pub(crate) with: Vec<Arc<CommonTable>>,
    pub(crate) first: Core,
    /// These are applied from the left, as in SQLite.
    pub(crate) rest: Vec<(SetOperator, Core)>,
    pub(crate) order: Vec<(Expr, Direction)>,
    pub(crate) limit: Option<Expr>,
    pub(crate) offset: Option<Expr>,
}

/// A table of `WITH`.
#[derive(Debug, PartialEq)]
pub(crate) struct CommonTable {
    pub name: String,
    pub columns: Vec<String>,
    pub query: Query,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Core {
    Select(Box<Select>),
    Values(Vec<Vec<Expr>>),
    /// A query in brackets.
    Query(Box<Query>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum SetOperator {
    UnionAll,
    Union,
    Intersect,
    Except,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Select {
    pub is_distinct: bool,
    pub items: Vec<Item>,
    pub tables: Vec<Table>,
    pub filter: Option<Expr>,
    pub groups: Vec<Expr>,
    pub having: Option<Expr>,
    pub windows: Vec<(String, WindowClause)>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Item {
    /// `*`, or `table.*`.
    All(Option<String>),
    One {
        expr: Expr,
        alias: Option<String>,
        text: String,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Table {
    pub rows: Rows,
    /// The table's alias, or else its name as written.
    pub label: String,
    /// New names for its first columns.
    pub columns: Vec<String>,
    pub join: JoinKind,
    pub link: Link,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Rows {
    /// A stored table, or one of `WITH`.
    Named(String),
    Query(Box<Query>),
    /// The arguments of `json_each`.
    Each(Vec<Expr>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum JoinKind {
    Inner,
    Left,
    Right,
    Full,
}

/// How a table is joined to those before it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Link {
    Always,
    On(Expr),
    Using(Vec<String>),
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Direction {
    pub descends: bool,
    /// Nulls count as larger than any value, and not as smaller.
    pub nulls_are_largest: bool,
}

/// An `INSERT`, `UPDATE` or `DELETE`.
#[derive(Debug)]
pub(crate) struct Change {
    pub table: TableName,
    pub label: String,
    pub action: Action,
    /// The rows to insert. Otherwise the key of each row to change, and then what is assigned.
    pub rows: Query,
    pub returning: Vec<Item>,
}

#[derive(Debug)]
pub(crate) enum Action {
    Insert { columns: Vec<String>, conflict: Conflict },
    Update { columns: Vec<String> },
    Delete,
}

/// What an `INSERT` does with a key that exists.
#[derive(Debug)]
pub(crate) enum Conflict {
    Fail,
    Ignore,
    Replace,
    Update { assignments: Vec<(String, Expr)>, filter: Option<Expr> },
}

impl Statement {
    pub fn parse(text: &str) -> Result<Self, Error> {
        Tokens::new(text)?.statement()
    }

    /// The table that the statement writes to.
    pub fn target(&self) -> Option<&TableName> {
        self.change().map(|change| &change.table)
    }

    /// The names that may be columns'.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.mentions.names.keys().map(String::as_str)
    }

    /// Where a name first stands in the text.
    pub fn offset_of(&self, name: &str) -> Option<usize> {
        self.mentions.names.get(name).copied()
    }

    pub fn aliases(&self) -> impl Iterator<Item = &str> {
        self.mentions.aliases.iter().map(String::as_str)
    }

    /// The tables that it may read, each with whether a `*` may stand for its columns.
    pub fn tables(&self) -> impl Iterator<Item = (&TableName, bool)> {
        self.mentions.tables.iter().map(|(table, is_listed)| (table, *is_listed))
    }

    /// The value of each parameter. A given value with a name is for that parameter, and the others go by number.
    pub fn parameters_from(
        &self,
        given: &[(Option<String>, Scalar)],
    ) -> Result<Vec<Scalar>, Error> {
        limits::check_parameters(given.len(), given.iter().map(|(_, value)| value.size()).sum())?;
        let wanted = &self.mentions.parameters;
        let mut values = vec![None; wanted.len()];
        let mut next = 0;
        for (name, value) in given {
            let place = match name.as_deref().map(|name| name.trim_start_matches([':', '@', '$'])) {
                Some(name) => {
                    wanted.iter().position(|own| own.as_deref() == Some(name)).ok_or_else(|| {
                        Error::invalid(format!(
                            "the statement has no parameter {}",
                            quote(format_args!(":{name}"))
                        ))
                    })?
                }
                None => {
                    next += 1;
                    next - 1
                }
            };
            let Some(slot) = values.get_mut(place) else {
                return Err(Error::invalid(format!(
                    "{} values are given, and the statement has parameters for {}",
                    given.len(),
                    wanted.len()
                )));
            };
            *slot = Some(value.clone());
        }
        let mut all = Vec::new();
        for (place, value) in values.into_iter().enumerate() {
            let name =
                wanted[place].as_ref().map_or(format!("?{}", place + 1), |name| format!(":{name}"));
            all.push(value.ok_or_else(|| {
                Error::invalid(format!("the parameter {} has no value", quote(name)))
            })?);
        }
        Ok(all)
    }

    pub(crate) fn query(&self) -> &Query {
        match &self.body {
            Body::Query(query) => query,
            Body::Change(change) => &change.rows,
        }
    }

    pub(crate) fn change(&self) -> Option<&Change> {
        match &self.body {
            Body::Query(_) => None,
            Body::Change(change) => Some(change),
        }
    }
}

impl CommonTable {
    /// How many parts of its query, after the first, read the table itself.
    pub fn recursive_steps(&self) -> usize {
        self.query.rest.iter().filter(|(_, core)| core.names_table(&self.name)).count()
    }
}

impl Core {
    pub fn names_table(&self, name: &str) -> bool {
        let is_named =
            |rows: &Rows| matches!(rows, Rows::Named(own) if own.eq_ignore_ascii_case(name));
        matches!(self, Self::Select(select) if select.tables.iter().any(|table| is_named(&table.rows)))
    }
}

impl Query {
    /// Whether its own `WITH` has a table of this name.
    pub(crate) fn has_common(&self, name: &str) -> bool {
        self.with.iter().any(|table| table.name.eq_ignore_ascii_case(name))
    }

    pub(crate) fn of(first: Core) -> Self {
        Self {
            with: Vec::new(),
            first,
            rest: Vec::new(),
            order: Vec::new(),
            limit: None,
            offset: None,
        }
    }
}

impl JoinKind {
    /// Whether an earlier row without a match stays, beside nulls.
    pub fn keeps_earlier(self) -> bool {
        matches!(self, Self::Left | Self::Full)
    }

    /// Whether a row of this table without a match stays, beside nulls.
    pub fn keeps_own(self) -> bool {
        matches!(self, Self::Right | Self::Full)
    }
}

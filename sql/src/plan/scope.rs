//! Finds what a name in a statement stands for, and gives each column that is used a slot.

use std::collections::{BTreeMap, BTreeSet};

use kruh_types::{Error, Scalar, limits};

use super::Columns;
use crate::{Expr, Statement, quote, statement::Link, suggestion};

/// An alias stands for a whole expression, and `*` for many names, so a short statement could grow
/// without end.
const MAX_EXPANDED_BYTES: usize = 8 << 20;
/// What each node of an expanded tree counts as, besides its text.
const NODE_BYTES: usize = 40;

/// A column of the table at this place in `FROM`.
#[derive(Debug, Clone)]
pub struct Column {
    pub table: usize,
    pub leaf: Expr,
}

pub(super) struct Scope<'a> {
    statement: &'a Statement,
    /// For each table, its known columns by their names in lower case.
    known: Vec<BTreeMap<String, Vec<&'a str>>>,
    slot_of: BTreeMap<(usize, String), usize>,
    expanded_bytes: usize,
    pub slots: Vec<Column>,
    /// The outputs that have an alias, by that alias in lower case.
    pub aliases: BTreeMap<String, Expr>,
    /// For each table, the names that would mean something else if it had such a column.
    pub watched: Vec<BTreeSet<String>>,
    /// Names that stand for nothing so far, each with the tables that might have it.
    pub unknown: Vec<(String, std::ops::Range<usize>)>,
}

impl<'a> Scope<'a> {
    pub fn new(statement: &'a Statement, columns: &'a [Columns]) -> Result<Self, Error> {
        let mut known = vec![BTreeMap::<_, Vec<_>>::new(); statement.tables.len()];
        for (known, Columns(names)) in known.iter_mut().zip(columns) {
            for name in names {
                known.entry(name.to_ascii_lowercase()).or_default().push(name.as_str());
            }
        }
        let scope = Self {
            statement,
            watched: vec![BTreeSet::new(); known.len()],
            known,
            slot_of: BTreeMap::new(),
            expanded_bytes: 0,
            slots: Vec::new(),
            aliases: BTreeMap::new(),
            unknown: Vec::new(),
        };
        for (place, table) in statement.tables.iter().enumerate() {
            if scope.table(&table.label)? != place {
                let label = quote(&table.label);
                return Err(Error::invalid(format!(
                    "two tables are called {label}; give one an alias"
                )));
            }
        }
        Ok(scope)
    }

    /// The place in `FROM` of the table that is called so.
    pub fn table(&self, label: &str) -> Result<usize, Error> {
        let tables = &self.statement.tables;
        if let Some(place) = tables.iter().position(|table| table.label.eq_ignore_ascii_case(label))
        {
            return Ok(place);
        }
        let renamed =
            tables.iter().find(|table| table.name.to_string().eq_ignore_ascii_case(label));
        let hint = match renamed {
            Some(table) => format!("; did you mean its alias {}?", quote(&table.label)),
            None => suggestion(label, tables.iter().map(|table| table.label.as_str())),
        };
        Err(Error::invalid(format!("no table in FROM is called {}{hint}", quote(label))))
    }

    /// The same expression over slots.
    pub fn bind(&mut self, expr: &Expr) -> Result<Expr, Error> {
        expr.rewrite(&mut |expr| match (expr, expr.name()) {
            (Expr::Qualified(label, name), _) => {
                let table = self.table(label)?;
                self.column_among(table..table + 1, name).map(Some)
            }
            (_, Some(name)) => self.unqualified(name).map(Some),
            _ => Ok(None),
        })
    }

    /// A column wins over an alias.
    fn unqualified(&mut self, name: &str) -> Result<Expr, Error> {
        let tables = 0..self.known.len();
        if let Some(alias) = self.aliases.get(&name.to_ascii_lowercase())
            && tables.clone().all(|table| self.spelling(table, name).is_none())
        {
            let alias = alias.clone();
            self.presume_absent(tables, name);
            return self.expand(&alias);
        }
        self.column_among(tables, name)
    }

    /// A copy of an output column's expression.
    pub fn expand(&mut self, expr: &Expr) -> Result<Expr, Error> {
        let text_bytes = |expr: &Expr| match expr {
            Expr::Slot(slot) => self.written_bytes(*slot),
            _ => expr.name().map(str::len).or(expr.literal().map(Scalar::size)).unwrap_or(0),
        };
        self.grow(expr.descendants().map(|expr| NODE_BYTES + text_bytes(expr)).sum())?;
        Ok(expr.clone())
    }

    fn written_bytes(&self, slot: usize) -> usize {
        let Column { table, leaf } = &self.slots[slot];
        self.statement.tables[*table].label.len() + leaf.name().map_or(0, str::len)
    }

    fn grow(&mut self, bytes: usize) -> Result<(), Error> {
        self.expanded_bytes += bytes;
        if self.expanded_bytes > MAX_EXPANDED_BYTES {
            return Err(Error::invalid(
                "the statement is too long with its aliases and names written out",
            ));
        }
        Ok(())
    }

    /// The slot for the one of `tables` that has this column.
    pub fn column_among(
        &mut self,
        tables: std::ops::Range<usize>,
        name: &str,
    ) -> Result<Expr, Error> {
        let is_merged = |table: usize| table > tables.start && self.is_merged(table, name);
        let is_owner = |table: &usize| self.spelling(*table, name).is_some() && !is_merged(*table);
        let mut owners = tables.clone().filter(is_owner);
        match (owners.next(), owners.next()) {
            (Some(table), None) => {
                self.presume_absent(tables, name);
                // The name stays as it is written, since a row that has not been seen may have it.
                self.slot(table, name)
            }
            (Some(first), Some(second)) => {
                let qualified = |table: usize| {
                    quote(Expr::Qualified(self.statement.tables[table].label.clone(), name.into()))
                };
                let name = quote(name);
                let first = qualified(first);
                let second = qualified(second);
                Err(Error::invalid(format!(
                    "the column {name} is ambiguous; write {first} or {second}"
                )))
            }
            (None, _) => {
                let unknown = (name.to_owned(), tables);
                if !self.unknown.contains(&unknown) {
                    self.unknown.push(unknown);
                }
                self.check_columns()?;
                Ok(Expr::named(name))
            }
        }
    }

    /// Whether `USING` makes this column one with that of an earlier table.
    pub fn is_merged(&self, table: usize, name: &str) -> bool {
        let Link::Using(merged) = &self.statement.tables[table].link else { return false };
        merged.iter().any(|column| column.eq_ignore_ascii_case(name))
    }

    pub fn slot(&mut self, table: usize, name: &str) -> Result<Expr, Error> {
        let slot = *self.slot_of.entry((table, name.to_owned())).or_insert(self.slots.len());
        if slot == self.slots.len() {
            self.slots.push(Column { table, leaf: Expr::named(name) });
        }
        self.grow(self.written_bytes(slot))?;
        self.check_columns()?;
        Ok(Expr::Slot(slot))
    }

    fn check_columns(&self) -> Result<(), Error> {
        // Each table's key may be needed besides, to break ties.
        if self.slots.len() + self.unknown.len() > limits::SELECT_COLUMNS + self.known.len() {
            let max = limits::SELECT_COLUMNS;
            return Err(Error::invalid(format!("a statement uses at most {max} columns")));
        }
        Ok(())
    }

    /// What an answer calls the column in `slot`.
    pub fn column_name(&self, slot: usize) -> Option<String> {
        let Column { table, leaf } = &self.slots[slot];
        self.spelling(*table, leaf.name()?)
    }

    /// The name as the table's rows spell it.
    fn spelling(&self, table: usize, name: &str) -> Option<String> {
        let leaf = Expr::named(name);
        if !matches!(leaf, Expr::Column(_)) {
            return leaf.name().map(str::to_owned);
        }
        let spellings = self.known[table].get(&name.to_ascii_lowercase())?;
        let exact = spellings.iter().find(|spelling| **spelling == name);
        exact.or(spellings.first()).map(|spelling| (*spelling).to_owned())
    }

    /// Watches `name` in each table that is not known to have it, since a row with it would change the plan.
    fn presume_absent(&mut self, tables: std::ops::Range<usize>, name: &str) {
        for table in tables {
            if self.spelling(table, name).is_none() {
                self.watched[table].insert(name.to_owned());
            }
        }
    }
}

//! Finds what a name stands for, from the innermost query outwards, and gives each value that is used a slot.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use kruh_types::{Error, Scalar, TableName, limits};

use super::{Shape, Unknown};
use crate::{
    Expr, Function, QUOTING_ADVICE,
    expr::{Window, WindowClause},
    is_near,
    json::JsonFunction,
    plan::{
        TableColumns,
        logical::{Slot, Symbols, TableUse},
    },
    quote, suggestion, unknown_column,
};

/// An alias stands for a whole expression, and `*` for many names, so a short statement could grow
/// without end.
const MAX_EXPANDED_BYTES: usize = (8 << 20) + limits::SQL_PARAMETER_BYTES;
/// What each node of an expanded tree counts as, besides its text.
const NODE_BYTES: usize = 80;
/// With the tables of `WITH` written out.
const MAX_QUERIES: usize = 1024;
const MAX_TABLE_USES: usize = 256;
const MAX_SLOTS: usize = 16 * limits::SELECT_COLUMNS;

pub(super) enum Frame {
    Select(Names),
    /// The outer values that a subquery reads, each with the slot of its parameter.
    Subquery(Vec<(Expr, usize)>),
}

/// What one `SELECT` offers its expressions.
#[derive(Default)]
pub(super) struct Names {
    pub tables: Vec<Labelled>,
    /// The outputs that have an alias, by that alias in lower case.
    pub aliases: BTreeMap<String, Expr>,
    /// The columns that `USING` makes of both sides of a right or full join, in lower case.
    pub coalesced: BTreeMap<String, Expr>,
    pub windows: Vec<(String, WindowClause)>,
    /// A table in `FROM` does not see its neighbours.
    is_hidden: bool,
}

pub(super) struct Labelled {
    pub label: String,
    pub columns: Offered,
    /// The columns that `USING` makes one with those of an earlier table.
    pub merged: Vec<String>,
}

pub(super) enum Offered {
    /// The number of a stored table's use.
    Stored(usize),
    /// A value for each of the shape's names.
    Derived(Shape, Vec<Expr>),
}

/// The columns that a stored table is known to have.
#[derive(Default)]
struct Known<'a> {
    names: &'a [String],
    by_lower_case: BTreeMap<String, Vec<&'a str>>,
}

pub(super) struct Scope<'a> {
    pub symbols: Symbols,
    pub frames: Vec<Frame>,
    pub unknown: Vec<Unknown>,
    /// How many conditions are being bound.
    pub conditions: usize,
    known: BTreeMap<&'a TableName, Known<'a>>,
    slot_of: BTreeMap<(usize, String), usize>,
    expanded_bytes: usize,
    queries: usize,
}

impl Labelled {
    pub fn is_merged(&self, name: &str) -> bool {
        self.merged.iter().any(|column| column.eq_ignore_ascii_case(name))
    }
}

impl<'a> Scope<'a> {
    pub fn new(columns: &'a [(TableName, TableColumns)]) -> Self {
        let mut known = BTreeMap::<_, Known>::new();
        for (table, TableColumns { own, nested }) in columns {
            let known = known.entry(table).or_default();
            known.names = &own.0;
            for name in own.0.iter().chain(&nested.0) {
                known
                    .by_lower_case
                    .entry(name.to_ascii_lowercase())
                    .or_default()
                    .push(name.as_str());
            }
        }
        Self {
            symbols: Symbols::default(),
            frames: Vec::new(),
            unknown: Vec::new(),
            conditions: 0,
            known,
            slot_of: BTreeMap::new(),
            expanded_bytes: 0,
            queries: 0,
        }
    }

    /// The names of the innermost `SELECT`.
    pub fn names(&mut self) -> &mut Names {
        match self.frames.last_mut() {
            Some(Frame::Select(names)) => names,
            _ => unreachable!("only a SELECT asks for its names"),
        }
    }

    pub fn subqueries(&self) -> usize {
        self.frames.iter().filter(|frame| matches!(frame, Frame::Subquery(_))).count()
    }

    pub fn count_query(&mut self) -> Result<(), Error> {
        self.queries += 1;
        if self.queries > MAX_QUERIES {
            return Err(Error::invalid(format!("a statement has at most {MAX_QUERIES} queries")));
        }
        Ok(())
    }

    /// Hides the names of the frames from this one on, and returns those that had been visible.
    pub fn hide_from(&mut self, first: usize) -> Vec<usize> {
        let hidden: Vec<_> =
            self.visible().map(|(frame, _)| frame).filter(|&frame| frame >= first).collect();
        self.set_hidden(&hidden, true);
        hidden
    }

    pub fn reveal(&mut self, frames: Vec<usize>) {
        self.set_hidden(&frames, false);
    }

    pub fn use_table(&mut self, name: TableName, label: &str) -> Result<usize, Error> {
        let tables = &mut self.symbols.tables;
        if tables.len() == MAX_TABLE_USES {
            return Err(Error::invalid(format!(
                "a statement reads tables at most {MAX_TABLE_USES} times"
            )));
        }
        tables.push(TableUse {
            name,
            label: label.to_owned(),
            listed: None,
            watched: BTreeSet::new(),
        });
        Ok(tables.len() - 1)
    }

    pub fn add_slot(&mut self, slot: Slot) -> Result<usize, Error> {
        if self.symbols.slots.len() == MAX_SLOTS {
            return Err(Error::invalid(format!(
                "the queries of a statement have at most {MAX_SLOTS} columns in all"
            )));
        }
        self.symbols.slots.push(slot);
        Ok(self.symbols.slots.len() - 1)
    }

    /// A slot for each column of a table that is not stored.
    pub fn slots_for(&mut self, label: &str, names: &[String]) -> Result<Vec<usize>, Error> {
        self.grow(names.iter().map(|name| label.len() + name.len()).sum())?;
        let shown = |name: &String| match label {
            "" => Expr::Column(name.clone()),
            _ => Expr::Qualified(label.to_owned(), name.clone()),
        };
        names.iter().map(|name| self.add_slot(Slot::Computed(shown(name)))).collect()
    }

    /// What `*` stands for in a table of the innermost `SELECT`. Also adds the tables that it passes on to `starred`.
    pub fn all_of(
        &mut self,
        place: usize,
        starred: &mut BTreeSet<TableName>,
    ) -> Result<Vec<(String, Expr)>, Error> {
        match &self.names().tables[place].columns {
            &Offered::Stored(table) => {
                let name = &self.symbols.tables[table].name;
                starred.insert(name.clone());
                let names = self.known.get(name).map_or(&[][..], |known| known.names);
                self.symbols.tables[table].listed = Some(names.to_vec());
                names.iter().map(|name| Ok((name.clone(), self.slot(table, name)?))).collect()
            }
            Offered::Derived(shape, values) => {
                starred.extend(shape.starred.iter().cloned());
                let columns: Vec<_> =
                    shape.names.iter().cloned().zip(values.iter().cloned()).collect();
                columns.into_iter().map(|(name, value)| Ok((name, self.expand(&value)?))).collect()
            }
        }
    }

    /// The place of the innermost `SELECT`'s table that is called so.
    pub fn table(&mut self, label: &str) -> Result<usize, Error> {
        let place =
            self.names().tables.iter().position(|table| table.label.eq_ignore_ascii_case(label));
        place.ok_or_else(|| self.no_table(label, self.label_hint(label)))
    }

    /// If `expr` is a name: its value, and the name as the rows spell it.
    pub fn column(&mut self, expr: &Expr) -> Result<Option<(Expr, String)>, Error> {
        let (frames, name) = match (expr, expr.name()) {
            (Expr::Qualified(label, name), _) => {
                let is_labelled = |table: &Labelled| table.label.eq_ignore_ascii_case(label);
                let labelled = |(frame, names): (usize, &Names)| {
                    Some((frame, names.tables.iter().position(is_labelled)?))
                };
                let found = self.visible().find_map(labelled);
                if let Some((frame, place)) = found {
                    return self.column_among(frame, place..place + 1, name).map(Some);
                }
                (
                    self.visible().map(|(frame, _)| frame).collect::<Vec<_>>(),
                    format!("{label}.{name}"),
                )
            }
            (_, Some(name)) => (self.visible().map(|(frame, _)| frame).collect(), name.to_owned()),
            _ => return Ok(None),
        };
        for &frame in &frames {
            if let Some((value, spelling)) = self.unqualified(frame, &name)? {
                return Ok(Some((self.carry_in(frame, value)?, spelling)));
            }
        }
        // A misspelt label is more likely than a column with nested fields that no row has.
        if let Expr::Qualified(label, _) = expr
            && let hint = self.label_hint(label)
            && (!hint.is_empty() || frames.is_empty())
            && !self.has_column(label)
        {
            return Err(self.no_table(label, hint));
        }
        let candidates =
            frames.iter().map(|&frame| (frame, 0..self.names_at(frame).tables.len())).collect();
        Ok(Some((self.unknown_among(candidates, &name)?, name)))
    }

    /// The column of the one of these tables that has it.
    pub fn column_among(
        &mut self,
        frame: usize,
        tables: Range<usize>,
        name: &str,
    ) -> Result<(Expr, String), Error> {
        match self.find(frame, tables.clone(), name)? {
            Some((value, spelling)) => Ok((self.carry_in(frame, value)?, spelling)),
            None => Ok((self.unknown_among(vec![(frame, tables)], name)?, name.to_owned())),
        }
    }

    /// The window with all that it takes from named ones.
    pub fn with_base(&mut self, window: &Window) -> Result<Window, Error> {
        let mut window = window.clone();
        let mut named = self.visible().next().map_or(&[][..], |(_, names)| &names.windows);
        while let Some(name) = window.clause.base.take() {
            let place = named.iter().position(|(own, _)| own.eq_ignore_ascii_case(&name));
            let place = place
                .ok_or_else(|| Error::invalid(format!("there is no window {}", quote(&name))))?;
            let (own, base) = (&mut window.clause, named[place].1.clone());
            if !own.partition.is_empty() || !(own.order.is_empty() || base.order.is_empty()) {
                return Err(Error::invalid(format!("a window can only add to {}", quote(&name))));
            }
            own.order.extend(base.order);
            own.frame = own.frame.take().or(base.frame);
            (own.base, own.partition) = (base.base, base.partition);
            named = &named[..place];
        }
        self.grow(window.exprs().map(|expr| self.bytes_of(expr)).sum())?;
        Ok(window)
    }

    /// A copy of an expression that a name stands for.
    pub fn expand(&mut self, expr: &Expr) -> Result<Expr, Error> {
        self.grow(self.bytes_of(expr))?;
        Ok(expr.clone())
    }

    fn bytes_of(&self, expr: &Expr) -> usize {
        let text_bytes = |expr: &Expr| match expr {
            Expr::Slot(slot) => self.written_bytes(*slot),
            _ => expr.name().map(str::len).or(expr.literal().map(Scalar::size)).unwrap_or(0),
        };
        expr.descendants().map(|expr| NODE_BYTES + text_bytes(expr)).sum()
    }

    fn written_bytes(&self, slot: usize) -> usize {
        match &self.symbols.slots[slot] {
            Slot::Column { table, leaf } => {
                self.symbols.tables[*table].label.len() + leaf.name().map_or(0, str::len)
            }
            _ => 0,
        }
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

    /// The frames whose names can be seen, the innermost first.
    fn visible(&self) -> impl Iterator<Item = (usize, &Names)> {
        self.frames.iter().enumerate().rev().filter_map(|(place, frame)| match frame {
            Frame::Select(names) if !names.is_hidden => Some((place, names)),
            _ => None,
        })
    }

    fn names_at(&self, frame: usize) -> &Names {
        match &self.frames[frame] {
            Frame::Select(names) => names,
            Frame::Subquery(_) => unreachable!("only the frames of a SELECT are searched"),
        }
    }

    fn set_hidden(&mut self, frames: &[usize], is_hidden: bool) {
        for &frame in frames {
            if let Frame::Select(names) = &mut self.frames[frame] {
                names.is_hidden = is_hidden;
            }
        }
    }

    /// A column wins over an alias.
    fn unqualified(&mut self, frame: usize, name: &str) -> Result<Option<(Expr, String)>, Error> {
        let names = self.names_at(frame);
        let lower_case = name.to_ascii_lowercase();
        let (coalesced, alias) =
            (names.coalesced.get(&lower_case).cloned(), names.aliases.get(&lower_case).cloned());
        if coalesced.is_none()
            && let Some(column) = self.find(frame, 0..names.tables.len(), name)?
        {
            return Ok(Some(column));
        }
        coalesced.or(alias).map(|value| Ok((self.expand(&value)?, name.to_owned()))).transpose()
    }

    fn find(
        &mut self,
        frame: usize,
        places: Range<usize>,
        name: &str,
    ) -> Result<Option<(Expr, String)>, Error> {
        let mut owners = Vec::new();
        for place in places.clone() {
            let table = &self.names_at(frame).tables[place];
            match (self.spelling(table, name), &table.columns) {
                (Some(_), _) if place > places.start && table.is_merged(name) => {}
                (Some(spelling), _) => owners.push((place, spelling)),
                // A row with this column would change the plan.
                (None, &Offered::Stored(table)) => {
                    self.symbols.tables[table].watched.insert(name.to_owned());
                }
                (None, Offered::Derived(..)) => {}
            }
        }
        let tables = &self.names_at(frame).tables;
        if let [(first, _), (second, _), ..] = owners[..] {
            let [first, second] = [first, second]
                .map(|place| quote(Expr::Qualified(tables[place].label.clone(), name.into())));
            return Err(Error::invalid(format!(
                "the column {} is ambiguous; write {first} or {second}",
                quote(name)
            )));
        }
        let Some((place, spelling)) = owners.pop() else { return Ok(None) };
        let value = match &tables[place].columns {
            // The name stays as it is written, since a row that has not been seen may have it.
            &Offered::Stored(table) => self.slot(table, name)?,
            Offered::Derived(shape, values) => {
                let value = derived_column(shape, values, name).expect("it has a spelling").0;
                self.expand(&value)?
            }
        };
        Ok(Some((value, spelling)))
    }

    /// The name as the table spells it, if it is known to have such a column.
    fn spelling(&self, table: &Labelled, name: &str) -> Option<String> {
        let table = match &table.columns {
            Offered::Stored(table) => &self.symbols.tables[*table].name,
            Offered::Derived(shape, values) => return Some(derived_column(shape, values, name)?.1),
        };
        let leaf = Expr::named(name);
        if !matches!(leaf, Expr::Column(_)) {
            return leaf.name().map(str::to_owned);
        }
        let spellings = self.known.get(table)?.by_lower_case.get(&name.to_ascii_lowercase())?;
        let exact = spellings.iter().find(|spelling| **spelling == name);
        exact.or(spellings.first()).map(|spelling| (*spelling).to_owned())
    }

    fn has_column(&self, name: &str) -> bool {
        self.visible()
            .flat_map(|(_, names)| &names.tables)
            .any(|table| self.spelling(table, name).is_some())
    }

    /// Notes a name that none of these tables of these frames is known to have, and returns what it counts as.
    fn unknown_among(
        &mut self,
        candidates: Vec<(usize, Range<usize>)>,
        name: &str,
    ) -> Result<Expr, Error> {
        let mut stored = Vec::new();
        let mut tables = BTreeSet::new();
        let mut names = Vec::new();
        for (frame, places) in candidates {
            for table in &self.names_at(frame).tables[places] {
                match &table.columns {
                    Offered::Stored(table) => stored.push((frame, *table)),
                    Offered::Derived(shape, _) => {
                        tables.extend(shape.starred.iter().cloned());
                        names.extend(shape.names.iter().cloned());
                    }
                }
            }
        }
        tables.extend(stored.iter().map(|(_, table)| self.symbols.tables[*table].name.clone()));
        if tables.is_empty() || is_near(name, &names) {
            return Err(unknown_column(name, &names, QUOTING_ADVICE));
        }
        let unknown =
            Unknown { name: name.to_owned(), tables, is_in_condition: self.conditions > 0 };
        if !self.unknown.contains(&unknown) {
            self.unknown.push(unknown);
            self.check_columns()?;
        }
        let [(frame, table)] = stored[..] else { return Ok(Expr::Literal(Scalar::Null)) };
        // The only table that could have the column reads it, so nothing changes once some row has it.
        self.symbols.tables[table].watched.remove(name);
        let slot = self.slot(table, name)?;
        self.carry_in(frame, slot)
    }

    fn slot(&mut self, table: usize, name: &str) -> Result<Expr, Error> {
        let slot = match self.slot_of.get(&(table, name.to_owned())) {
            Some(slot) => *slot,
            None => self.add_slot(Slot::Column { table, leaf: Expr::named(name) })?,
        };
        self.slot_of.insert((table, name.to_owned()), slot);
        self.grow(self.written_bytes(slot))?;
        self.check_columns()?;
        Ok(Expr::Slot(slot))
    }

    fn check_columns(&self) -> Result<(), Error> {
        if self.slot_of.len().max(self.unknown.len())
            > limits::SELECT_COLUMNS + self.symbols.tables.len()
        {
            return Err(Error::invalid(format!(
                "a statement uses at most {} columns",
                limits::SELECT_COLUMNS
            )));
        }
        Ok(())
    }

    /// A value of this frame, as the innermost query sees it: each subquery between the two takes it as a parameter.
    fn carry_in(&mut self, frame: usize, mut value: Expr) -> Result<Expr, Error> {
        for inner in frame + 1..self.frames.len() {
            let Frame::Subquery(arguments) = &self.frames[inner] else { continue };
            let slot = match arguments.iter().find(|(argument, _)| argument.is_same(&value)) {
                Some((_, slot)) => *slot,
                None => {
                    let slot = self.add_slot(Slot::Parameter(value.clone()))?;
                    if let Frame::Subquery(arguments) = &mut self.frames[inner] {
                        arguments.push((value, slot));
                    }
                    slot
                }
            };
            value = Expr::Slot(slot);
        }
        Ok(value)
    }

    fn label_hint(&self, label: &str) -> String {
        let tables = || self.visible().flat_map(|(_, names)| &names.tables);
        let is_renamed = |table: &&Labelled| match table.columns {
            Offered::Stored(table) => {
                self.symbols.tables[table].name.as_str().eq_ignore_ascii_case(label)
            }
            Offered::Derived(..) => false,
        };
        match tables().find(is_renamed) {
            Some(table) => format!("; did you mean its alias {}?", quote(&table.label)),
            None => suggestion(label, tables().map(|table| table.label.as_str())),
        }
    }

    fn no_table(&self, label: &str, hint: String) -> Error {
        Error::invalid(format!("no table in FROM is called {}{hint}", quote(label)))
    }
}

/// A column of a subquery with its spelling. A name with dots may also lead into one.
fn derived_column(shape: &Shape, values: &[Expr], name: &str) -> Option<(Expr, String)> {
    let place = |name: &str| {
        let exact = shape.names.iter().position(|own| own == name);
        exact.or_else(|| shape.names.iter().position(|own| own.eq_ignore_ascii_case(name)))
    };
    if let Some(place) = place(name) {
        return Some((values[place].clone(), shape.names[place].clone()));
    }
    let (first, rest) = name.split_once('.')?;
    let path = Expr::Literal(Scalar::Text(format!("$.{rest}").into()));
    let extract = Function::Json(JsonFunction::Extract);
    Some((Expr::call(extract, vec![values[place(first)?].clone(), path]), name.to_owned()))
}

//! Binds the tables in a `FROM`.

use kruh_types::{Error, limits};

use super::{
    Binder, Derived, Shape, rename,
    scope::{Labelled, Offered},
};
use crate::{
    Expr, Function,
    json::EACH_COLUMNS,
    parse::stored_table,
    plan::{
        disjunctions::factored,
        logical::{Block, Input, Relation, Source},
    },
    quote,
    statement::{JoinKind, Link, Rows, Table},
};

/// A subquery with a taller output keeps to itself, since merging many would add up their heights.
const MAX_MERGED_HEIGHT: usize = 32;

impl Binder<'_> {
    /// Adds the tables to `block` and to the scope. Returns the place of each one's source, unless it was merged.
    pub(super) fn tables(
        &mut self,
        tables: &[Table],
        block: &mut Block,
    ) -> Result<Vec<Option<usize>>, Error> {
        let has_right_join = tables.iter().any(|table| table.join.keeps_own());
        let mut places = Vec::new();
        for (number, table) in tables.iter().enumerate() {
            let is_twin = |other: &Table| other.label.eq_ignore_ascii_case(&table.label);
            if !table.label.is_empty() && tables[..number].iter().any(is_twin) {
                return Err(Error::invalid(format!(
                    "two tables are called {}; give one an alias",
                    quote(&table.label)
                )));
            }
            let room = limits::SELECT_TABLES - (tables.len() - number - 1) - block.sources.len();
            let may_merge = table.join == JoinKind::Inner && !has_right_join;
            let (columns, source) = match self.rows_of(table)? {
                Found::Source(columns, source) => (columns, Some(source)),
                Found::Query(Derived { relation: Relation::Block(inner), shape })
                    if may_merge && is_mergeable(&inner) && inner.sources.len() <= room =>
                {
                    block.sources.extend(inner.sources);
                    block.conditions.extend(inner.conditions);
                    (Offered::Derived(shape, inner.outputs), None)
                }
                Found::Query(Derived { relation, shape }) => {
                    let (columns, source) =
                        self.source_of(Input::Relation(relation), &table.label, shape)?;
                    (columns, Some(source))
                }
            };
            places.push(source.as_ref().map(|_| block.sources.len()));
            block.sources.extend(source.map(|source| Source { join: table.join, ..source }));
            self.scope.names().tables.push(Labelled {
                label: table.label.clone(),
                columns,
                merged: Vec::new(),
            });
            if let Link::Using(names) = &table.link {
                let equalities = self.using(names, table.join)?;
                self.link(block, places[number], equalities, has_right_join)?;
            }
        }
        Ok(places)
    }

    /// Adds the conditions of each `ON`, which may name the outputs' aliases.
    pub(super) fn links(
        &mut self,
        tables: &[Table],
        places: &[Option<usize>],
        block: &mut Block,
    ) -> Result<(), Error> {
        let has_right_join = block.has_right_join();
        for (table, &place) in tables.iter().zip(places) {
            if let Link::On(condition) = &table.link {
                let conditions = factored(self.plain_expr(condition, "ON")?);
                self.link(block, place, conditions, has_right_join)?;
            }
        }
        Ok(())
    }

    fn link(
        &self,
        block: &mut Block,
        place: Option<usize>,
        conditions: Vec<Expr>,
        has_right_join: bool,
    ) -> Result<(), Error> {
        let Some(place) =
            place.filter(|&place| has_right_join || block.sources[place].join != JoinKind::Inner)
        else {
            block.conditions.extend(conditions);
            return Ok(());
        };
        let is_later = |slot| self.scope.symbols.place_of(slot, &block.sources) > Some(place);
        if conditions.iter().flat_map(Expr::slots).any(is_later) {
            let label = quote(&block.sources[place].label);
            return Err(Error::invalid(format!(
                "the ON of {label} names a table that comes after it"
            )));
        }
        block.sources[place].on.extend(conditions);
        Ok(())
    }

    /// The equalities that join the last table by these columns.
    fn using(&mut self, names: &[String], join: JoinKind) -> Result<Vec<Expr>, Error> {
        let frame = self.scope.frames.len() - 1;
        let last = self.scope.names().tables.len() - 1;
        let mut equalities = Vec::new();
        for name in names {
            let lower_case = name.to_ascii_lowercase();
            let left = match self.scope.names().coalesced.get(&lower_case).cloned() {
                Some(coalesced) => coalesced,
                None => self.scope.column_among(frame, 0..last, name)?.0,
            };
            let (right, _) = self.scope.column_among(frame, last..last + 1, name)?;
            if join.keeps_own() {
                let either = Expr::call(Function::Coalesce, vec![left.clone(), right.clone()]);
                self.scope.names().coalesced.insert(lower_case, either);
            }
            equalities.push(Expr::equality(left, right));
        }
        self.scope.names().tables[last].merged = names.to_vec();
        Ok(equalities)
    }

    fn rows_of(&mut self, table: &Table) -> Result<Found, Error> {
        let mut derived = match &table.rows {
            Rows::Query(query) => {
                let hidden = self.scope.hide_from(self.scope.frames.len() - 1);
                let derived = self.query(query)?;
                self.scope.reveal(hidden);
                derived
            }
            Rows::Named(name) => match self.common_table(name)? {
                Some(derived) => derived,
                None if !table.columns.is_empty() => {
                    return Err(Error::invalid(format!(
                        "the columns of {} have no order, so they cannot be renamed",
                        quote(name)
                    )));
                }
                None => {
                    let used = self.scope.use_table(stored_table(name)?, &table.label)?;
                    let source = Source::new(Input::Table(used), table.label.clone(), Vec::new());
                    return Ok(Found::Source(Offered::Stored(used), source));
                }
            },
            Rows::Each(arguments) => {
                if table.join.keeps_own() {
                    return Err(Error::invalid(
                        "json_each() cannot follow RIGHT JOIN or FULL JOIN",
                    ));
                }
                let arguments = arguments.iter().map(|argument| self.plain_expr(argument, "FROM"));
                let input = Input::Each(arguments.collect::<Result<_, _>>()?);
                let mut shape =
                    Shape { names: EACH_COLUMNS.map(str::to_owned).into(), ..Shape::default() };
                rename(&mut shape, &table.columns, &table.label)?;
                let (columns, source) = self.source_of(input, &table.label, shape)?;
                return Ok(Found::Source(columns, source));
            }
        };
        rename(&mut derived.shape, &table.columns, &table.label)?;
        Ok(Found::Query(derived))
    }

    fn source_of(
        &mut self,
        input: Input,
        label: &str,
        shape: Shape,
    ) -> Result<(Offered, Source), Error> {
        let slots = self.scope.slots_for(label, &shape.names)?;
        self.time_slots.extend(
            slots.iter().zip(&shape.times).filter_map(|(&slot, &time)| Some((slot, time?))),
        );
        let columns = Offered::Derived(shape, slots.iter().copied().map(Expr::Slot).collect());
        Ok((columns, Source::new(input, label.to_owned(), slots)))
    }
}

enum Found {
    Source(Offered, Source),
    Query(Derived),
}

/// Whether a subquery only joins, filters and computes, so that its tables can stand in the outer `FROM`.
fn is_mergeable(block: &Block) -> bool {
    let has_count = block.limit.is_some() || block.offset.is_some();
    let is_plain = block.grouping.is_none() && block.windows.is_empty() && block.order.is_empty();
    is_plain
        && !(has_count || block.is_distinct || block.sources.is_empty() || block.has_right_join())
        && block.outputs.iter().all(|output| output.height() <= MAX_MERGED_HEIGHT)
}

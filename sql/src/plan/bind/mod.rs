//! From a statement to a tree of relations. This file binds queries, and `select.rs` each `SELECT` in them.

mod scope;
mod select;
mod tables;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kruh_types::{Error, Scalar, TableName};

use self::scope::{Frame, Scope};
use super::{
    Bindings,
    logical::{Block, Input, Recursion, Relation, Source, Subplan, Symbols, count_of, no_count},
};
use crate::{
    Direction, Expr, Function, Slots, Statement, Type,
    calendar::{DateFunction, Moment, Times},
    expr::SubqueryKind,
    quote,
    statement::{CommonTable, Core, Item, Query, SetOperator},
};

/// Queries and the expressions around them nest no deeper than this, with the tables of `WITH` written out.
const MAX_DEPTH: usize = 640;
/// What a query counts for in that.
const QUERY_DEPTH: usize = 8;

/// A name that no table is known to have.
#[derive(Debug, Clone, PartialEq)]
pub struct Unknown {
    pub name: String,
    /// The tables that might have it.
    pub tables: BTreeSet<TableName>,
    /// It decides which rows are changed.
    pub is_in_condition: bool,
}

pub(super) struct Bound {
    pub relation: Relation,
    pub names: Vec<String>,
    pub shared: Vec<Relation>,
    pub symbols: Symbols,
    pub unknown: Vec<Unknown>,
}

/// A query's rows and its columns.
struct Derived {
    relation: Relation,
    shape: Shape,
}

#[derive(Clone, Default)]
struct Shape {
    names: Vec<String>,
    /// For each of the first columns, whether it is known to be a date or a time.
    times: Vec<Option<Type>>,
    /// The tables that a `*` passes on, and whose other columns it would pass on too.
    starred: BTreeSet<TableName>,
}

/// A table of `WITH` that is in scope.
struct Common {
    table: Arc<CommonTable>,
    /// How many frames were open where it stands.
    frames: usize,
    state: CommonState,
}

#[derive(Clone)]
enum CommonState {
    Unbound,
    /// Its recursive part is being bound, within so many subqueries.
    Recurring {
        number: usize,
        shape: Shape,
        subqueries: usize,
    },
    Shared(usize, Shape),
}

struct Binder<'a> {
    statement: &'a Statement,
    bindings: &'a Bindings,
    scope: Scope<'a>,
    commons: Vec<Common>,
    /// The tables of `WITH` that stand behind the one that is being bound.
    not_yet_defined: Vec<Arc<CommonTable>>,
    shared: Vec<Relation>,
    /// The slots and the subqueries that are dates or times, by their numbers.
    time_slots: BTreeMap<usize, Type>,
    time_subplans: BTreeMap<usize, Type>,
    recursions: usize,
    depth: usize,
}

pub(super) fn bind(statement: &Statement, bindings: &Bindings) -> Result<Bound, Error> {
    let scope = Scope::new(&bindings.columns);
    let mut binder = Binder {
        statement,
        bindings,
        scope,
        commons: Vec::new(),
        not_yet_defined: Vec::new(),
        shared: Vec::new(),
        time_slots: BTreeMap::new(),
        time_subplans: BTreeMap::new(),
        recursions: 0,
        depth: 0,
    };
    let Derived { relation, shape } = binder.query(statement.query())?;
    let Binder { scope, shared, .. } = binder;
    Ok(Bound {
        relation,
        names: unique(shape.names),
        shared,
        symbols: scope.symbols,
        unknown: scope.unknown,
    })
}

impl Binder<'_> {
    fn deeper<T>(
        &mut self,
        levels: usize,
        bind: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.depth += levels;
        if self.depth > MAX_DEPTH {
            return Err(Error::invalid(
                "the statement nests too deep with its tables of WITH written out",
            ));
        }
        let bound = bind(self)?;
        self.depth -= levels;
        Ok(bound)
    }

    fn query(&mut self, query: &Query) -> Result<Derived, Error> {
        self.query_with(query, Self::compound)
    }

    /// `compound` binds the query's parts, if it has several.
    fn query_with(
        &mut self,
        query: &Query,
        compound: impl FnOnce(&mut Self, &Query) -> Result<Derived, Error>,
    ) -> Result<Derived, Error> {
        self.scope.count_query()?;
        let outer_commons = self.commons.len();
        for table in &query.with {
            let is_twin = |other: &Common| other.table.name.eq_ignore_ascii_case(&table.name);
            if self.commons[outer_commons..].iter().any(is_twin) {
                return Err(Error::invalid(format!(
                    "WITH has two tables called {}",
                    quote(&table.name)
                )));
            }
            self.commons.push(Common {
                table: table.clone(),
                frames: self.scope.frames.len(),
                state: CommonState::Unbound,
            });
        }
        let derived = self.deeper(QUERY_DEPTH, |binder| {
            let (mut block, shape) = match &query.first {
                Core::Select(select) if query.rest.is_empty() => {
                    binder.select(select, &query.order)?
                }
                _ if query.order.is_empty() && query.limit.is_none() && query.offset.is_none() => {
                    return compound(binder, query);
                }
                _ => {
                    let derived = compound(binder, query)?;
                    binder.ordered(derived, query)?
                }
            };
            block.limit = binder.count(query.limit.as_ref())?;
            block.offset = binder.count(query.offset.as_ref())?;
            Ok(Derived { relation: Relation::Block(block.into()), shape })
        })?;
        self.commons.truncate(outer_commons);
        Ok(derived)
    }

    fn compound(&mut self, query: &Query) -> Result<Derived, Error> {
        self.parts(&query.first, &query.rest)
    }

    fn parts(&mut self, first: &Core, rest: &[(SetOperator, Core)]) -> Result<Derived, Error> {
        let Derived { relation, shape } = self.core(first)?;
        let mut parts = Vec::new();
        for (operator, core) in rest {
            parts.push((*operator, self.part_like(&shape, core)?));
        }
        let relation =
            if parts.is_empty() { relation } else { Relation::Compound(relation.into(), parts) };
        Ok(Derived { relation, shape })
    }

    fn part_like(&mut self, first: &Shape, core: &Core) -> Result<Relation, Error> {
        let Derived { relation, shape } = self.core(core)?;
        if shape.names.len() != first.names.len() {
            return Err(Error::invalid(format!(
                "the parts of a UNION, INTERSECT or EXCEPT need as many columns, and have {} and {}",
                first.names.len(),
                shape.names.len()
            )));
        }
        Ok(relation)
    }

    fn core(&mut self, core: &Core) -> Result<Derived, Error> {
        match core {
            Core::Select(select) => {
                let (block, shape) = self.select(select, &[])?;
                Ok(Derived { relation: Relation::Block(block.into()), shape })
            }
            Core::Query(query) => self.query(query),
            Core::Values(rows) => {
                let width = rows[0].len();
                if rows.iter().any(|row| row.len() != width) {
                    return Err(Error::invalid("the rows of VALUES need as many values each"));
                }
                let mut bound = Vec::new();
                for row in rows {
                    bound.push(
                        row.iter()
                            .map(|value| self.plain_expr(value, "VALUES"))
                            .collect::<Result<_, _>>()?,
                    );
                }
                let names = (1..=width).map(|number| format!("column{number}")).collect();
                Ok(Derived {
                    relation: Relation::Values(bound),
                    shape: Shape { names, ..Shape::default() },
                })
            }
        }
    }

    /// A block that puts the rows of a compound query in order.
    fn ordered(
        &mut self,
        Derived { relation, shape }: Derived,
        query: &Query,
    ) -> Result<(Block, Shape), Error> {
        let slots = self.scope.slots_for("", &shape.names)?;
        let outputs: Vec<_> = slots.iter().copied().map(Expr::Slot).collect();
        let mut order = Vec::<(Expr, Direction)>::new();
        for (term, direction) in &query.order {
            let by_name = term
                .name()
                .and_then(|name| shape.names.iter().position(|own| own.eq_ignore_ascii_case(name)));
            let place = by_name.or_else(|| place_among_items(query, term));
            let output = select::by_number(term, &outputs, "ORDER BY")?
                .or(place.and_then(|place| outputs.get(place)));
            let Some(output) = output else {
                return Err(Error::invalid(format!(
                    "ORDER BY {} is none of the answer's columns",
                    quote(term)
                )));
            };
            order.push((output.clone(), *direction));
        }
        let sources = vec![Source::new(Input::Relation(relation), String::new(), slots)];
        Ok((Block { sources, outputs, order, ..Block::default() }, shape))
    }

    fn count(&mut self, count: Option<&Expr>) -> Result<Option<Expr>, Error> {
        let Some(count) = count else { return Ok(None) };
        if count
            .descendants()
            .any(|part| part.name().is_some() || matches!(part, Expr::Qualified(..)))
        {
            return Err(no_count(count));
        }
        let bound = self.plain_expr(count, "LIMIT")?;
        if bound.is_constant() {
            count_of(bound.evaluate(&Slots::new(&[])))?;
        }
        Ok(Some(bound))
    }

    /// The rows of the table of `WITH` that has this name, if there is one.
    fn common_table(&mut self, name: &str) -> Result<Option<Derived>, Error> {
        let is_named = |common: &Common| common.table.name.eq_ignore_ascii_case(name);
        let Some(place) = self.commons.iter().rposition(is_named) else {
            if self.not_yet_defined.iter().any(|table| table.name.eq_ignore_ascii_case(name)) {
                return Err(Error::invalid(format!(
                    "{} must stand before the tables of WITH that read it",
                    quote(name)
                )));
            }
            return Ok(None);
        };
        match self.commons[place].state.clone() {
            CommonState::Unbound => {}
            CommonState::Shared(number, shape) => {
                return Ok(Some(Derived { relation: Relation::Shared(number), shape }));
            }
            CommonState::Recurring { subqueries, .. } if subqueries != self.scope.subqueries() => {
                return Err(Error::invalid(format!(
                    "{} cannot name itself within a subquery",
                    quote(name)
                )));
            }
            CommonState::Recurring { number, shape, .. } => {
                return Ok(Some(Derived { relation: Relation::LastRound(number), shape }));
            }
        }
        // The table sees only what was in scope where it stands. Unless it is recursive, that leaves out itself.
        let later = self.commons.split_off(place);
        let Common { table, frames, .. } = &later[0];
        let hidden = self.scope.hide_from(*frames);
        let outer = self.not_yet_defined.len();
        let siblings = later[1..].iter().take_while(|common| common.frames == *frames);
        self.not_yet_defined.extend(siblings.map(|common| common.table.clone()));
        let mut derived = self.query_with(&table.query, |binder, _| binder.recursion(table))?;
        self.not_yet_defined.truncate(outer);
        self.scope.reveal(hidden);
        rename(&mut derived.shape, &table.columns, name)?;
        self.commons.extend(later);

        let uses = self.statement.mentions.uses.get(&name.to_ascii_lowercase());
        if uses > Some(&(1 + usize::from(self.commons[place].table.recursive_steps() > 0)))
            && self.scope.symbols.is_constant(&derived.relation)
        {
            let number = self.shared.len();
            self.shared.push(std::mem::replace(&mut derived.relation, Relation::Shared(number)));
            self.commons[place].state = CommonState::Shared(number, derived.shape.clone());
        }
        Ok(Some(derived))
    }

    fn recursion(&mut self, table: &Arc<CommonTable>) -> Result<Derived, Error> {
        let query = &table.query;
        let Some(first_step) =
            query.rest.iter().position(|(_, core)| core.names_table(&table.name))
        else {
            return self.compound(query);
        };
        let (seeds, steps) = query.rest.split_at(first_step);
        let operator = steps[0].0;
        let is_union = matches!(operator, SetOperator::Union | SetOperator::UnionAll);
        if !is_union || steps.iter().any(|(other, _)| *other != operator) || !query.order.is_empty()
        {
            return Err(Error::invalid(format!(
                "the parts of {} that name it must all follow UNION or UNION ALL, and have no ORDER BY",
                quote(&table.name)
            )));
        }
        let Derived { relation: seed, mut shape } = self.parts(&query.first, seeds)?;
        rename(&mut shape, &table.columns, &table.name)?;
        let number = self.recursions;
        self.recursions += 1;
        let state = CommonState::Recurring {
            number,
            shape: shape.clone(),
            subqueries: self.scope.subqueries(),
        };
        self.commons.push(Common { table: table.clone(), frames: 0, state });
        let steps =
            steps.iter().map(|(_, core)| self.part_like(&shape, core)).collect::<Result<_, _>>()?;
        self.commons.pop();
        let recursion =
            Recursion { number, seed, steps, is_distinct: operator == SetOperator::Union };
        Ok(Derived { relation: Relation::Recursion(recursion.into()), shape })
    }

    /// The same expression over slots.
    fn expr(&mut self, expr: &Expr) -> Result<Expr, Error> {
        let bound =
            self.deeper(expr.height(), |binder| expr.rewrite(&mut |part| binder.leaf(part)))?;
        Ok(Times(&|leaf| self.time_of(leaf)).apply_to(&bound)?.replace(fold_date))
    }

    fn time_of(&self, leaf: &Expr) -> Option<Type> {
        match leaf {
            Expr::Slot(slot) => self.time_slots.get(slot).copied(),
            Expr::Subplan(number, _) => self.time_subplans.get(number).copied(),
            _ => None,
        }
    }

    /// An expression in a place that takes neither aggregates nor windows.
    fn plain_expr(&mut self, expr: &Expr, place: &str) -> Result<Expr, Error> {
        select::without_aggregates(self.expr(expr)?, place)
    }

    fn leaf(&mut self, expr: &Expr) -> Result<Option<Expr>, Error> {
        Ok(Some(match expr {
            Expr::Parameter(_) | Expr::Call(Function::Date(DateFunction::Now), _) => {
                let value = self.bindings.value_of(expr)?;
                self.scope.expand(&value)?
            }
            Expr::Subquery(kind, query, operands) => self.subquery(*kind, query, operands)?,
            Expr::Window(window) if window.clause.base.is_some() => {
                let whole = self.scope.with_base(window)?;
                self.expr(&Expr::Window(whole.into()))?
            }
            _ => return Ok(self.scope.column(expr)?.map(|(column, _)| column)),
        }))
    }

    fn subquery(
        &mut self,
        kind: SubqueryKind,
        query: &Query,
        operands: &[Expr],
    ) -> Result<Expr, Error> {
        let mut operands: Vec<_> =
            operands.iter().map(|operand| self.expr(operand)).collect::<Result<_, _>>()?;
        self.scope.frames.push(Frame::Subquery(Vec::new()));
        let Derived { mut relation, shape } =
            match without_star(query).filter(|_| kind == SubqueryKind::Exists) {
                Some(query) => self.query(&query)?,
                None => self.query(query)?,
            };
        let Some(Frame::Subquery(arguments)) = self.scope.frames.pop() else {
            unreachable!("frames nest")
        };
        if kind != SubqueryKind::Exists && shape.names.len() != 1 {
            let columns = shape.names.len();
            return Err(Error::invalid(format!(
                "a subquery here must have one column, and has {columns}"
            )));
        }
        if let Relation::Block(block) = &mut relation
            && kind != SubqueryKind::In
            && block.limit.is_none()
        {
            block.limit = Some(Expr::Literal(Scalar::Integer(1)));
        }
        let (values, parameters): (Vec<_>, _) = arguments.into_iter().unzip();
        operands.extend(values);
        let subplans = &mut self.scope.symbols.subplans;
        subplans.push(Subplan { kind, parameters, relation });
        let number = subplans.len() - 1;
        if let (SubqueryKind::Value, [Some(time)]) = (kind, &shape.times[..]) {
            self.time_subplans.insert(number, *time);
        }
        Ok(Expr::Subplan(number, operands))
    }
}

impl Bindings {
    /// The literal for a parameter, or for the present time.
    pub(crate) fn value_of(&self, expr: &Expr) -> Result<Expr, Error> {
        let value = match expr {
            Expr::Parameter(number) => self.parameters.get(*number).cloned(),
            _ => self.now_ms.try_into().ok().and_then(Moment::of_ms).map(Moment::to_timestamp),
        };
        value
            .map(Expr::Literal)
            .ok_or_else(|| Error::invalid(format!("{} has no value", quote(expr))))
    }
}

/// A constant date as a literal, which an index can serve and no row need compute.
fn fold_date(expr: &Expr) -> Option<Expr> {
    let Expr::Call(Function::Date(_) | Function::Cast(Type::Date | Type::Timestamp), _) = expr
    else {
        return None;
    };
    // Only `strftime` can give a long text.
    let is_short = !matches!(expr, Expr::Call(Function::Date(DateFunction::Strftime), _));
    let row = Slots::new(&[]);
    let value = (is_short && expr.is_constant()).then(|| expr.evaluate(&row))?;
    row.work().ok().map(|_| Expr::Literal(value))
}

/// `EXISTS (SELECT * …)` reads no column.
fn without_star(query: &Query) -> Option<Query> {
    let Core::Select(select) = &query.first else { return None };
    if select.items != [Item::All(None)]
        || select.is_distinct
        || !query.rest.is_empty()
        || !query.order.is_empty()
    {
        return None;
    }
    let mut select = select.clone();
    select.items = vec![Item::One { expr: Expr::Boolean(true), alias: None, text: String::new() }];
    Some(Query { first: Core::Select(select), ..query.clone() })
}

/// Where some part of a compound query selects this very expression, or has it as an alias.
fn place_among_items(query: &Query, term: &Expr) -> Option<usize> {
    let is_term = |item: &Item| match item {
        Item::One { expr, alias, .. } => {
            expr == term
                || alias
                    .as_deref()
                    .zip(term.name())
                    .is_some_and(|(alias, name)| alias.eq_ignore_ascii_case(name))
        }
        Item::All(_) => false,
    };
    let mut cores = std::iter::once(&query.first).chain(query.rest.iter().map(|(_, core)| core));
    cores.find_map(|core| match core {
        Core::Select(select) => {
            select.items.iter().take_while(|item| !matches!(item, Item::All(_))).position(is_term)
        }
        _ => None,
    })
}

fn rename(shape: &mut Shape, columns: &[String], table: &str) -> Result<(), Error> {
    let count = shape.names.len();
    let Some(names) = shape.names.get_mut(..columns.len()) else {
        return Err(Error::invalid(format!(
            "{} has {count} columns, and {} names for them",
            quote(table),
            columns.len()
        )));
    };
    names.clone_from_slice(columns);
    Ok(())
}

/// A repeated name gets its column's number, as in an import.
pub(crate) fn unique(names: Vec<String>) -> Vec<String> {
    let given = BTreeSet::from_iter(&names);
    let mut used = BTreeSet::new();
    let mut unique = Vec::new();
    for (place, own) in names.iter().enumerate() {
        let mut name = own.clone();
        while used.contains(&name) || (name != *own && given.contains(&name)) {
            name = format!("{name}_{}", place + 1);
        }
        used.insert(name.clone());
        unique.push(name);
    }
    unique
}

//! Binds one `SELECT`: its outputs, groups, windows and order.

use std::collections::BTreeMap;

use kruh_types::{Error, limits};

use super::{
    Binder, Shape,
    scope::{Frame, Names},
};
use crate::{
    Direction, Expr,
    calendar::Times,
    expr::{Bound, FrameUnit, Window, WindowFunction},
    plan::{
        AggregateCall, Grouping,
        disjunctions::factored,
        logical::{Block, Slot},
    },
    quote,
    statement::{Item, Select},
};

impl Binder<'_> {
    pub(super) fn select(
        &mut self,
        select: &Select,
        order: &[(Expr, Direction)],
    ) -> Result<(Block, Shape), Error> {
        self.scope.frames.push(Frame::Select(Names::default()));
        self.scope.names().windows = select.windows.clone();
        let mut block = Block { is_distinct: select.is_distinct, ..Block::default() };
        let places = self.tables(&select.tables, &mut block)?;
        let shape = self.outputs(select, &mut block)?;
        self.links(&select.tables, &places, &mut block)?;
        if let Some(filter) = &select.filter {
            self.scope.conditions += 1;
            block.conditions.extend(factored(self.plain_expr(filter, "WHERE")?));
            self.scope.conditions -= 1;
        }
        let mut groups = Vec::new();
        for term in &select.groups {
            let bound = match by_number(term, &block.outputs, "GROUP BY")? {
                Some(output) => self.scope.expand(output)?,
                None => self.expr(term)?,
            };
            groups.push(without_aggregates(bound, "GROUP BY")?);
        }
        let having = select
            .having
            .as_ref()
            .map(|having| without_windows(self.expr(having)?, "HAVING"))
            .transpose()?;
        block.order = self.order(order, &shape.names, &block.outputs)?;
        self.scope.frames.pop();

        if !groups.is_empty() || block.outputs.iter().flat_map(Expr::descendants).any(is_aggregate)
        {
            self.group(&mut block, groups, having)?;
        } else {
            refuse_use_of_groups(having.as_ref(), &block.order)?;
        }
        self.take_out_windows(&mut block)?;
        Ok((block, shape))
    }

    fn outputs(&mut self, select: &Select, block: &mut Block) -> Result<Shape, Error> {
        let mut shape = Shape::default();
        let mut outputs = Vec::new();
        let mut aliases = Vec::new();
        // Binding makes plain text of a constant date.
        let mut written_times = BTreeMap::new();
        for item in &select.items {
            match item {
                Item::All(None) if select.tables.is_empty() => {
                    return Err(Error::invalid("`*` needs a table; add FROM"));
                }
                Item::All(Some(label)) => {
                    let place = self.scope.table(label)?;
                    outputs.extend(self.scope.all_of(place, &mut shape.starred)?);
                }
                Item::All(None) => {
                    for place in 0..select.tables.len() {
                        for (name, value) in self.scope.all_of(place, &mut shape.starred)? {
                            let names = self.scope.names();
                            if !names.tables[place].is_merged(&name) {
                                let coalesced = names.coalesced.get(&name.to_ascii_lowercase());
                                outputs.push((name, coalesced.cloned().unwrap_or(value)));
                            }
                        }
                    }
                }
                Item::One { expr, alias, text } => {
                    let (bound, name) = match self.scope.column(expr)? {
                        Some(column) => column,
                        None => (self.expr(expr)?, text.clone()),
                    };
                    aliases.extend(
                        alias.as_ref().map(|alias| (alias.to_ascii_lowercase(), bound.clone())),
                    );
                    written_times
                        .extend(Times::AS_WRITTEN.type_of(expr).map(|time| (outputs.len(), time)));
                    outputs.push((alias.clone().unwrap_or(name), bound));
                }
            }
            if outputs.len() > limits::SELECT_COLUMNS {
                return Err(Error::invalid(format!(
                    "an answer has at most {} columns",
                    limits::SELECT_COLUMNS
                )));
            }
        }
        // Of two aliases with the same name, the first counts.
        self.scope.names().aliases = aliases.into_iter().rev().collect();
        (shape.names, block.outputs) = outputs.into_iter().unzip();
        for (place, output) in block.outputs.iter().enumerate() {
            shape.times.push(
                written_times.remove(&place).or(Times(&|leaf| self.time_of(leaf)).type_of(output)),
            );
        }
        Ok(shape)
    }

    /// A term that is only a name is an output column's if there is one, and a table's otherwise.
    fn order(
        &mut self,
        terms: &[(Expr, Direction)],
        names: &[String],
        outputs: &[Expr],
    ) -> Result<Vec<(Expr, Direction)>, Error> {
        let mut order = Vec::new();
        for (term, direction) in terms {
            let by_name = term.name().and_then(|name| {
                let alias = self.scope.names().aliases.get(&name.to_ascii_lowercase());
                let place = || names.iter().position(|output| output.eq_ignore_ascii_case(name));
                alias.or_else(|| outputs.get(place()?)).cloned()
            });
            let bound = match by_number(term, outputs, "ORDER BY")?.or(by_name.as_ref()) {
                Some(output) => self.scope.expand(output)?,
                None => self.expr(term)?,
            };
            order.push((bound, *direction));
        }
        Ok(order)
    }

    /// Restates the outputs and the order over a group's values and aggregates.
    fn group(
        &mut self,
        block: &mut Block,
        terms: Vec<Expr>,
        mut having: Option<Expr>,
    ) -> Result<(), Error> {
        let symbols = &self.scope.symbols;
        let first = symbols.slots.len();
        let mut grouping =
            Grouping { terms: terms.len(), values: terms, calls: Vec::new(), having: None };
        let mut exprs: Vec<_> = block.order.iter_mut().map(|(term, _)| term).collect();
        exprs.extend(block.outputs.iter_mut().chain(&mut having));

        // A group's row has its aggregates first, so that their number is known before any value's.
        let mut aggregates = Vec::<Expr>::new();
        for expr in
            exprs.iter().flat_map(|expr| expr.descendants()).filter(|expr| is_aggregate(expr))
        {
            find_or_add(&mut aggregates, expr)?;
        }
        for expr in exprs {
            *expr = expr.rewrite(&mut |expr| {
                let is_term =
                    || grouping.values[..grouping.terms].iter().any(|term| term.is_same(expr));
                let is_column = matches!(expr, Expr::Slot(slot) if !symbols.is_parameter(*slot));
                Ok(if is_aggregate(expr) {
                    Some(Expr::Slot(first + find_or_add(&mut aggregates, expr)?))
                } else if is_column || is_term() && !expr.is_constant() {
                    Some(Expr::Slot(
                        first + aggregates.len() + find_or_add(&mut grouping.values, expr)?,
                    ))
                } else {
                    None
                })
            })?;
        }
        for aggregate in &aggregates {
            let Expr::Aggregate { function, is_distinct, operands } = aggregate else { continue };
            let call = AggregateCall::new(*function, *is_distinct, operands)?;
            without_aggregates(call.operand.clone(), "another aggregate")?;
            if symbols.reads_parameter(aggregate)
                && aggregate.slots().all(|slot| symbols.is_parameter(slot))
            {
                let shown = quote(symbols.show(aggregate));
                return Err(Error::invalid(format!(
                    "{shown} aggregates an outer query's rows; move it to that query"
                )));
            }
            grouping.calls.push(call);
        }
        for shown in aggregates.into_iter().chain(grouping.values.clone()) {
            self.scope.add_slot(Slot::Computed(shown))?;
        }
        block.first_group_slot = first;
        block.grouping = Some(Grouping { having, ..grouping });
        Ok(())
    }

    /// Gives each window function a slot.
    fn take_out_windows(&mut self, block: &mut Block) -> Result<(), Error> {
        let first = self.scope.symbols.slots.len();
        let mut windows = Vec::new();
        for expr in block.outputs.iter_mut().chain(block.order.iter_mut().map(|(term, _)| term)) {
            if expr.descendants().any(is_window) {
                *expr = expr.rewrite(&mut |part| match part {
                    Expr::Window(_) => {
                        Ok(Some(Expr::Slot(first + find_or_add(&mut windows, part)?)))
                    }
                    _ => Ok(None),
                })?;
            }
        }
        for expr in windows {
            let Expr::Window(window) = expr.clone() else { continue };
            check_window(&window)?;
            block.windows.push((self.scope.add_slot(Slot::Computed(expr))?, *window));
        }
        Ok(())
    }
}

fn check_window(window: &Window) -> Result<(), Error> {
    for expr in window.exprs() {
        without_windows(expr.clone(), "another window function")?;
    }
    if let WindowFunction::Aggregate { function, is_distinct } = window.function {
        AggregateCall::new(function, is_distinct, &window.arguments)?;
    }
    let has_distance = |bound: &Bound| matches!(bound, Bound::Preceding(_) | Bound::Following(_));
    if let Some(frame) = window.clause.frame.as_ref().filter(|frame| frame.unit == FrameUnit::Range)
        && (has_distance(&frame.start) || has_distance(&frame.end))
        && window.clause.order.len() != 1
    {
        return Err(Error::invalid(
            "a RANGE with a distance needs exactly one term in its ORDER BY",
        ));
    }
    Ok(())
}

/// The output column that a term such as the `2` in `ORDER BY 2` stands for.
pub(super) fn by_number<'a>(
    term: &Expr,
    outputs: &'a [Expr],
    clause: &str,
) -> Result<Option<&'a Expr>, Error> {
    // To SQLite, a number of more than 31 bits is a constant like any other.
    let is_small = |number: &i64| number.unsigned_abs() < 1 << 31;
    let Some(number) = term.signed_integer().filter(is_small) else { return Ok(None) };
    let output =
        usize::try_from(number).ok().and_then(|number| outputs.get(number.checked_sub(1)?));
    if output.is_none() {
        let last = outputs.len();
        return Err(Error::invalid(format!(
            "{clause} {number} is no column; they go from 1 to {last}"
        )));
    }
    Ok(output)
}

/// As in SQLite, `HAVING` and `ORDER BY` never make one group of a statement's rows.
fn refuse_use_of_groups(having: Option<&Expr>, order: &[(Expr, Direction)]) -> Result<(), Error> {
    const NEED: &str = "needs GROUP BY, or an aggregate among the selected columns";
    if having.is_some() {
        return Err(Error::invalid(format!("HAVING {NEED}; WHERE filters plain rows")));
    }
    if order.iter().flat_map(|(term, _)| term.descendants()).any(is_aggregate) {
        return Err(Error::invalid(format!("an aggregate in ORDER BY {NEED}")));
    }
    Ok(())
}

fn is_aggregate(expr: &Expr) -> bool {
    matches!(expr, Expr::Aggregate { .. })
}

fn is_window(expr: &Expr) -> bool {
    matches!(expr, Expr::Window(_))
}

/// Nor may the expression have a window function.
pub(super) fn without_aggregates(expr: Expr, place: &str) -> Result<Expr, Error> {
    if let Some(Expr::Aggregate { function, .. }) =
        expr.descendants().find(|part| is_aggregate(part))
    {
        let hint = if place == "WHERE" { "; it can in HAVING" } else { "" };
        let name = quote(format_args!("{}()", function.name()));
        return Err(Error::invalid(format!(
            "the aggregate {name} cannot be used in {place}{hint}"
        )));
    }
    without_windows(expr, place)
}

fn without_windows(expr: Expr, place: &str) -> Result<Expr, Error> {
    if let Some(Expr::Window(window)) = expr.descendants().find(|part| is_window(part)) {
        let name = quote(format_args!("{}()", window.function.name()));
        return Err(Error::invalid(format!(
            "the window function {name} cannot be used in {place}; select it in a subquery"
        )));
    }
    Ok(expr)
}

/// Where `expr` is in `list`, to which it is added if need be.
fn find_or_add(list: &mut Vec<Expr>, expr: &Expr) -> Result<usize, Error> {
    if let Some(place) = list.iter().position(|other| other.is_same(expr)) {
        return Ok(place);
    }
    if list.len() >= limits::SELECT_COLUMNS {
        let max = limits::SELECT_COLUMNS;
        return Err(Error::invalid(format!(
            "a group has at most {max} aggregates, and as many columns"
        )));
    }
    list.push(expr.clone());
    Ok(list.len() - 1)
}

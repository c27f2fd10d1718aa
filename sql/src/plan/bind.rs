//! From a statement and its tables' columns to a plan. Every node does this alike.

use std::collections::BTreeSet;

use kruh_types::{Error, Scalar, limits};

use super::{AggregateCall, Columns, Grouping, Plan, Source, scope::Scope};
use crate::{
    Aggregate, Direction, Expr, Statement, quote,
    statement::{Item, Link},
};

/// A plan that has [unknown](Plan::unknown) names must not be run.
pub fn bind(statement: &Statement, columns: &[Columns]) -> Result<Plan, Error> {
    let mut scope = Scope::new(statement, columns)?;
    let (names, outputs) = outputs(statement, columns, &mut scope)?;
    let mut conditions = Vec::new();
    let mut sources = Vec::new();
    for (place, table) in statement.tables.iter().enumerate() {
        let mut on = link(&table.link, place, &mut scope)?;
        if !table.is_optional {
            conditions.append(&mut on);
        }
        let listed = match columns.get(place) {
            Some(Columns(names)) if statement.selects_all_of(place) => Some(names.clone()),
            _ => None,
        };
        sources.push(Source {
            is_optional: table.is_optional,
            on,
            listed,
            ..Source::new(table.name.clone(), table.label.clone())
        });
    }
    if let Some(filter) = &statement.filter {
        conditions.extend(without_aggregates(scope.bind(filter)?, "WHERE")?.into_conjuncts());
    }
    let mut groups = Vec::new();
    for term in &statement.groups {
        let bound = match by_number(term, &outputs, "GROUP BY")? {
            Some(output) => scope.expand(output)?,
            None => scope.bind(term)?,
        };
        groups.push(without_aggregates(bound, "GROUP BY")?);
    }
    let having = match &statement.having {
        Some(having) => Some(scope.bind(having)?),
        None => None,
    };
    let order = order(statement, &names, &outputs, &mut scope)?;

    let has_aggregates = outputs.iter().flat_map(Expr::descendants).any(is_aggregate);
    let is_grouped = has_aggregates || !groups.is_empty();
    if !is_grouped {
        refuse_use_of_groups(having.as_ref(), &order)?;
    }
    let mut identity = Vec::new();
    if !(order.is_empty() || is_grouped || statement.is_distinct) {
        for table in 0..sources.len() {
            identity.push(scope.slot(table, "_key")?);
        }
    }
    for (source, names) in sources.iter_mut().zip(scope.watched) {
        source.watched = names;
    }
    let mut plan = Plan {
        returns_records: false,
        sources,
        slots: scope.slots,
        conditions,
        grouping: None,
        names: unique(names),
        outputs,
        order,
        identity,
        is_distinct: statement.is_distinct,
        offset: statement.offset,
        limit: statement.limit,
        unknown: scope.unknown,
    };
    if is_grouped {
        group(&mut plan, groups, having)?;
    }
    plan.push_filters_down()?;
    Ok(plan)
}

/// Restates the outputs and the order over a group's values and aggregates.
fn group(plan: &mut Plan, terms: Vec<Expr>, mut having: Option<Expr>) -> Result<(), Error> {
    let mut grouping =
        Grouping { terms: terms.len(), values: terms, calls: Vec::new(), having: None };
    let mut exprs: Vec<_> = plan.order.iter_mut().map(|(term, _)| term).collect();
    exprs.extend(plan.outputs.iter_mut().chain(&mut having));

    // A group's row has its aggregates first, so that their number is known before any value's.
    let mut aggregates = Vec::<Expr>::new();
    for expr in exprs.iter().flat_map(|expr| expr.descendants()).filter(|expr| is_aggregate(expr)) {
        find_or_add(&mut aggregates, expr)?;
    }
    for expr in exprs {
        *expr = expr.rewrite(&mut |expr| {
            let is_term =
                || grouping.values[..grouping.terms].iter().any(|term| term.is_same(expr));
            Ok(if is_aggregate(expr) {
                Some(Expr::Slot(find_or_add(&mut aggregates, expr)?))
            } else if matches!(expr, Expr::Slot(_)) || is_term() && !expr.is_constant() {
                Some(Expr::Slot(aggregates.len() + find_or_add(&mut grouping.values, expr)?))
            } else {
                None
            })
        })?;
    }
    for aggregate in aggregates {
        let Expr::Aggregate { function, is_distinct, operands } = aggregate else { continue };
        let mut operands = operands.into_iter();
        let operand = operands.next().unwrap_or(Expr::Literal(Scalar::Integer(1)));
        grouping.calls.push(AggregateCall {
            function,
            is_distinct: is_distinct && !matches!(function, Aggregate::Min | Aggregate::Max),
            operand: without_aggregates(operand, "another aggregate")?,
            separator: operands.next().and_then(|second| second.literal().cloned()),
        });
    }
    plan.grouping = Some(Grouping { having, ..grouping });
    Ok(())
}

fn outputs(
    statement: &Statement,
    columns: &[Columns],
    scope: &mut Scope,
) -> Result<(Vec<String>, Vec<Expr>), Error> {
    let mut outputs = Vec::new();
    let mut aliases = Vec::new();
    for item in &statement.items {
        match item {
            Item::All(None) if statement.tables.is_empty() => {
                return Err(Error::invalid("`*` needs a table; add FROM"));
            }
            Item::All(label) => {
                let only = label.as_ref().map(|label| scope.table(label)).transpose()?;
                for (table, Columns(names)) in
                    columns.iter().enumerate().take(statement.tables.len())
                {
                    if only.is_some_and(|only| only != table) {
                        continue;
                    }
                    for name in names {
                        if only.is_some() || !scope.is_merged(table, name) {
                            outputs.push((name.clone(), scope.slot(table, name)?));
                        }
                    }
                }
            }
            Item::One { expr, alias, text } => {
                let bound = scope.bind(expr)?;
                let column = match bound {
                    Expr::Slot(slot) => scope.column_name(slot),
                    _ => None,
                };
                if let Some(alias) = alias {
                    aliases.push((alias.to_ascii_lowercase(), bound.clone()));
                }
                let name = alias.as_ref().or(column.as_ref()).unwrap_or(text);
                outputs.push((name.clone(), bound));
            }
        }
        if outputs.len() > limits::SELECT_COLUMNS {
            let max = limits::SELECT_COLUMNS;
            return Err(Error::invalid(format!("an answer has at most {max} columns")));
        }
    }
    // Of two aliases with the same name, the first counts.
    scope.aliases = aliases.into_iter().rev().collect();
    Ok(outputs.into_iter().unzip())
}

/// The conditions of a table's `ON` or `USING`.
fn link(link: &Link, table: usize, scope: &mut Scope) -> Result<Vec<Expr>, Error> {
    match link {
        Link::Always => Ok(Vec::new()),
        Link::On(condition) => {
            Ok(without_aggregates(scope.bind(condition)?, "ON")?.into_conjuncts())
        }
        Link::Using(names) => {
            let mut equalities = Vec::new();
            for name in names {
                let left = scope.column_among(0..table, name)?;
                let right = scope.column_among(table..table + 1, name)?;
                equalities.push(Expr::equality(left, right));
            }
            Ok(equalities)
        }
    }
}

/// A term that is only a name is an output column's if there is one, and a table's otherwise.
fn order(
    statement: &Statement,
    names: &[String],
    outputs: &[Expr],
    scope: &mut Scope,
) -> Result<Vec<(Expr, Direction)>, Error> {
    let mut order = Vec::new();
    for (term, direction) in &statement.order {
        let by_name = term.name().and_then(|name| {
            let alias = scope.aliases.get(&name.to_ascii_lowercase());
            let place = || names.iter().position(|output| output.eq_ignore_ascii_case(name));
            alias.or_else(|| outputs.get(place()?)).cloned()
        });
        let bound = match by_number(term, outputs, "ORDER BY")?.or(by_name.as_ref()) {
            Some(output) => scope.expand(output)?,
            None => scope.bind(term)?,
        };
        order.push((bound, *direction));
    }
    Ok(order)
}

/// The output column that a term such as the `2` in `ORDER BY 2` stands for.
fn by_number<'a>(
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

fn without_aggregates(expr: Expr, place: &str) -> Result<Expr, Error> {
    if let Some(Expr::Aggregate { function, .. }) =
        expr.descendants().find(|part| is_aggregate(part))
    {
        let hint = if place == "WHERE" { "; it can in HAVING" } else { "" };
        let name = quote(format_args!("{}()", function.name()));
        return Err(Error::invalid(format!(
            "the aggregate {name} cannot be used in {place}{hint}"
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

/// A repeated name gets its column's number, as in an import.
fn unique(names: Vec<String>) -> Vec<String> {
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

//! Checks a client's range or top-k query, and states it as the query that a plan is made from.
//!
//! Such a query is planned without a look at the table. Its columns are checked afterwards, against what
//! came out of running it.

use kruh_proto::{
    Error, Key, limits,
    query::{Algorithm, Isolation, Query, QueryKind},
};
use kruh_sql::{
    Expr, QUOTING_ADVICE,
    plan::{By, Comparisons, Order, RecordQuery},
    unknown_column,
};

use super::{describe, describe::Observed, sample_rows};
use crate::{
    engine::{Services, coordinator::Execution},
    platform::Failure,
};

pub(crate) fn lower(query: &Query) -> Result<RecordQuery, Error> {
    let mut lowered = RecordQuery::all(query.table.clone());
    lowered.filter = query.filter.clone();
    match &query.kind {
        QueryKind::TopK(top_k) => {
            if top_k.k > limits::TOP_K {
                return Err(Error::invalid(format!("K is at most {}", limits::TOP_K)));
            }
            if query.allow_partial && !matches!(top_k.algorithm, Algorithm::Auto | Algorithm::Fd) {
                return Err(Error::invalid(
                    "ta, bpa and tput read indexes, which need every shard, so they cannot give a \
                     partial answer; fd can",
                ));
            }
            if query.isolation == Isolation::Current
                && !matches!(top_k.algorithm, Algorithm::Auto | Algorithm::Fd)
            {
                return Err(Error::invalid(
                    "ta, bpa and tput read indexes, which need a snapshot; fd needs none",
                ));
            }
            lowered.by = Some(By::guess(&top_k.by)?);
            lowered.is_top_k = true;
            lowered.order.values_descend = !top_k.ascending;
            lowered.limit = Some(top_k.k.into());
        }
        QueryKind::Range(range) => {
            lowered.order = Order { values_descend: range.reverse, keys_descend: range.reverse };
            lowered.after = range.start()?;
            lowered.limit = range.limit;
            if let Some(by) = &range.by {
                lowered.by = Some(By::guess(by)?);
                lowered.from = range.from.as_ref().map(|bound| range.bound_value(bound));
                lowered.to = range.to.as_ref().map(|bound| range.bound_value(bound));
                lowered.prefix = range.prefix.clone();
                check_order(&lowered.from, &lowered.to)?;
            } else {
                check_order(&range.from, &range.to)?;
                for bound in [&range.from, &range.to, &range.prefix].into_iter().flatten() {
                    if !bound.is_empty() {
                        Key::new(bound)?;
                    }
                }
                lowered.keys.start_at(range.from.as_deref().unwrap_or_default());
                lowered.keys.keep_prefix(range.prefix.as_deref().unwrap_or_default());
                if let Some(to) = &range.to {
                    lowered.keys.end_at(to);
                }
            }
        }
    }
    Ok(lowered)
}

fn check_order<T: Ord>(from: &Option<T>, to: &Option<T>) -> Result<(), Error> {
    if let (Some(from), Some(to)) = (from, to)
        && from > to
    {
        return Err(Error::invalid(
            "the range starts after its end; give the lower bound first, also in reverse. As keys or text, 11 is below 9",
        ));
    }
    Ok(())
}

/// Warns of a filter or a bound that compares numbers with text.
pub(crate) async fn warnings(
    services: &Services,
    query: &RecordQuery,
) -> Result<Vec<String>, Failure> {
    let mut comparisons = Comparisons::of_records(query)?;
    if comparisons.is_empty() {
        return Ok(Vec::new());
    }
    let own = services.replicas.own_snapshot();
    let table = query.table.clone();
    let sample = move || {
        sample_rows(&own, &table, |_, row| {
            comparisons.take(&table, row);
            Ok(())
        })?;
        Ok(comparisons.warnings())
    };
    services.env.blocking(sample).await
}

pub(crate) enum Verdict {
    Sound,
    /// What was taken for an expression is the name of a column.
    ByIsColumn,
    Wrong(Error),
}

/// Whether the table has the columns that `query` took for granted. `observed` came out of running it.
/// Unless that `has_read_all` of the query's keys, the table is searched for what is left open.
pub(crate) async fn check_columns(
    execution: &mut Execution,
    query: &RecordQuery,
    observed: &Observed,
    has_read_all: bool,
) -> Result<Verdict, Error> {
    if let Some(By::Expression(text)) = &query.by
        && observed.has(text)
    {
        return Ok(Verdict::ByIsColumn);
    }
    let mut names = query.columns()?;
    names.retain(|name| !observed.has(name));
    let may_lack_table = query.is_top_k && observed.rows == 0;
    if names.is_empty() && !may_lack_table {
        return Ok(Verdict::Sound);
    }
    let described =
        if has_read_all { observed } else { &describe(execution, &query.table, &names).await? };
    // What was not found may be in the shards that are missing.
    if !execution.missing.is_empty() {
        return Ok(Verdict::Sound);
    }
    if described.rows == 0 && query.is_top_k {
        let error = Error::invalid(format!("there is no table \"{}\"", query.table));
        return Ok(Verdict::Wrong(error));
    }
    let Some(unknown) = names.iter().find(|name| described.rows > 0 && !described.has(name)) else {
        return Ok(Verdict::Sound);
    };
    let mut error = unknown_column(unknown, &described.sampled, QUOTING_ADVICE);
    if let Some(By::Column(text)) = &query.by
        && text == unknown
        && let Err(syntax) = Expr::parse(text)
    {
        error = Error::invalid(format!("{error} (as an expression: {syntax})"));
    }
    Ok(Verdict::Wrong(error))
}

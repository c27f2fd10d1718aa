//! The pages of a range or a top-k query.
//!
//! A page in the order of keys or of an index starts afresh from the client's cursor. So such an answer
//! outlasts moves and crashes, and any node can go on with it. Any other needs a pass over the whole table
//! before its first row, and runs in a session, as a statement does.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::FutureExt;
use kruh_messages::{
    engine::{KeyedRow, Output},
    index::Index,
};
use kruh_proto::{
    Error, ErrorKind, Place, Prefix, Scalar, codec, limits,
    query::{Algorithm, Page, Query, QueryKind, Row},
    report::{Explain, Json},
    select,
};
use kruh_sql::{
    Expr,
    plan::{By, RecordQuery},
};
use serde::{Deserialize, Serialize};

use super::{
    attempt::Attempt,
    driver::Subject,
    execution::Execution,
    scan::{Origin, Scan},
    sessions::Sessions,
};
use crate::engine::{
    access::{self, Found, Rest, Returned, index_on, rank_page},
    operators::record,
    planning::{Verdict, check_columns, describe, lower, warnings},
};

/// The first page arrives soon, and later ones cost few round trips.
const PAGE_ROWS: u64 = 4096;
/// A cursor holds the last value, the spans of an index that are left, and keys that were returned.
const CURSOR_BYTES: usize = 4 * limits::VALUE_BYTES;

/// Where a query stands between two pages.
#[derive(Serialize, Deserialize)]
enum Cursor {
    Stateless {
        /// What the first page took the query's `by` for.
        by: Option<By>,
        after: Option<Place>,
        limit: Option<u64>,
        /// Once a page has lacked a shard, later ones do not wait for it again.
        #[serde(deserialize_with = "codec::list")]
        missing: Vec<Prefix>,
        /// `None` for a scan.
        rest: Option<Box<Rest>>,
    },
    /// The work that earlier pages have reported, since a session reports all its work so far.
    Session(select::Cursor, Json<Explain>),
}

pub(crate) async fn page(
    mut execution: Execution,
    sessions: &Arc<Sessions>,
    asked: &Query,
    cursor: Option<Bytes>,
) -> Result<Page, Error> {
    let mut query = lower(asked)?;
    let algorithm = match &asked.kind {
        QueryKind::TopK(top_k) => top_k.algorithm,
        QueryKind::Range(_) => Algorithm::Auto,
    };
    let is_from_start = query.after.is_none();
    let Some(cursor) = cursor else {
        return first_page(execution, sessions, query, algorithm).await;
    };
    let decoded = if cursor.len() <= CURSOR_BYTES { codec::decode(&cursor).ok() } else { None };
    let rest = match decoded.ok_or_else(|| Error::invalid("the cursor is damaged"))? {
        Cursor::Session(cursor, Json(reported)) => {
            return session_page(sessions, cursor, &reported, execution.deadline).await;
        }
        Cursor::Stateless { by, after, limit, missing, rest } => {
            query = RecordQuery { by, after, limit, ..query };
            execution.missing = missing;
            rest
        }
    };
    let Some(rest) = rest else { return scan_page(execution, query, is_from_start).await };
    let deadline = execution.deadline;
    let found = match *rest {
        Rest::Ordered(rest) => {
            rest.read_page(
                &mut Attempt::for_records(&mut execution, &query)?.index_reader(0, deadline),
            )
            .await?
        }
        Rest::Ranked(returned) => {
            let indexes = execution.ready_indexes(&query.table, deadline).await?;
            let mut attempt = Attempt::for_records(&mut execution, &query)?;
            let found =
                rank_page(&mut attempt.index_reader(0, deadline), &indexes, algorithm, returned)
                    .await;
            found.map_err(|error| Error::unavailable(format!("half-way, {error}")))?
        }
    };
    Ok(index_page(execution, query, found))
}

async fn first_page(
    mut execution: Execution,
    sessions: &Arc<Sessions>,
    query: RecordQuery,
    algorithm: Algorithm,
) -> Result<Page, Error> {
    let services = execution.services.clone();
    execution.report.totals.warnings = warnings(&services, &query).await?;
    // Where the keepers are few, a plain range of keys costs less than even a look at the catalog.
    let is_plain = query.by.is_none() && query.filter.is_none();
    let may_use_indexes = algorithm != Algorithm::Fd
        && !execution.allow_partial
        && !(is_plain && services.overlay.whole_ring().is_some());
    if may_use_indexes
        && let Some((query, found)) =
            through_indexes(&mut execution, query.clone(), algorithm).boxed().await?
    {
        return Ok(index_page(execution, query, found));
    }
    let is_by_key = query.by.as_ref().map(By::expr).transpose()?.is_none_or(|by| by == Expr::Key);
    if is_by_key && !query.is_top_k {
        let is_from_start = query.after.is_none();
        return scan_page(execution, query, is_from_start).await;
    }
    execution.report.method = Some(if query.is_top_k { "fd" } else { "sort" });
    let deadline = execution.deadline;
    let cursor = sessions.open(execution, Subject::Records(query.into()), Duration::MAX).await?;
    session_page(sessions, cursor, &Explain::default(), deadline).await
}

/// The first page, and the query as it was understood. `None` if the keepers had better read the table.
/// They are also the ones to report an unknown table or column.
async fn through_indexes(
    execution: &mut Execution,
    mut query: RecordQuery,
    algorithm: Algorithm,
) -> Result<Option<(RecordQuery, Found)>, Error> {
    let deadline = execution.deadline;
    let indexes = execution.ready_indexes(&query.table, deadline).await?;
    if let Some(By::Expression(text)) = &query.by
        && index_on(&indexes, text).is_some()
    {
        query.by = Some(By::Column(text.clone()));
    }
    if algorithm != Algorithm::Auto && awaits_index(execution, &query, &indexes).await? {
        return Ok(None);
    }
    let mut attempt = Attempt::for_records(execution, &query)?;
    let mut reader = attempt.index_reader(0, deadline);
    let found = if algorithm == Algorithm::Auto {
        match access::read(&mut reader, &indexes, query.is_top_k).await {
            // The index may have been dropped just now.
            Err(error)
                if error.kind() == ErrorKind::Unavailable
                    && reader.services.env.now() < deadline =>
            {
                None
            }
            found => found?,
        }
    } else {
        Some(rank_page(&mut reader, &indexes, algorithm, Returned::default()).await?)
    };
    let Some(found) = found else { return Ok(None) };
    // A column that few rows have may be in none of those that were fetched.
    if let Some(By::Expression(text)) = &query.by
        && is_one_word(text)
    {
        let names = [text.clone()];
        if describe(attempt.execution, &query.table, &query.keys, &names).await?.has(text) {
            return Ok(None);
        }
    }
    match check_columns(attempt.execution, &query, &attempt.observed).await? {
        Verdict::Sound => Ok(Some((query, found))),
        Verdict::ByIsColumn | Verdict::Wrong(_) => Ok(None),
    }
}

/// Whether an index on one of the score's columns is being built, as all are after an upgrade or a
/// recovery. A forced algorithm then gives way to a scan, so that scripts go on working.
async fn awaits_index(
    execution: &Execution,
    query: &RecordQuery,
    ready: &[Index],
) -> Result<bool, Error> {
    let Some(by) = &query.by else { return Ok(false) };
    let Some(score) = by.expr()?.monotone(true) else { return Ok(false) };
    for (column, _) in &score.columns {
        if index_on(ready, column).is_none()
            && execution
                .services
                .catalog
                .find(&query.table, column, execution.deadline)
                .await?
                .is_some()
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether an expression is spelt as the names of columns often are, such as `check-in` or `km/h`.
fn is_one_word(text: &str) -> bool {
    let is_name =
        |part: &str| !part.is_empty() && part.chars().all(|it| it.is_alphanumeric() || it == '_');
    text.contains(['-', '/']) && text.split(['-', '/']).all(is_name)
}

fn index_page(mut execution: Execution, query: RecordQuery, found: Found) -> Page {
    execution.report.method = Some(found.method);
    let after = found.rows.last().map(|row| row.place.clone()).or(query.after.clone());
    let next = found.rest.map(|rest| (after, Some(rest.into())));
    stateless_page(execution, query, found.rows, next)
}

/// One round of a scan in the order of keys. `is_from_start` says that the first page had no `after`.
async fn scan_page(
    mut execution: Execution,
    query: RecordQuery,
    is_from_start: bool,
) -> Result<Page, Error> {
    execution.report.method = Some("scan");
    let limit = query.limit.unwrap_or(u64::MAX);
    let mut attempt = Attempt::for_records(&mut execution, &query)?;
    let mut scan = Scan::new(
        &attempt,
        Origin::Table { step: 0, reverse: query.order.keys_descend },
        1,
        Output::Rows,
    );
    scan.rows_wanted = Some(limit.min(PAGE_ROWS));
    // A filter is better spread over all keepers, since most of what it reads is not sent.
    if query.filter.is_none() && attempt.execution.missing.is_empty() {
        scan.start_from_replicas(attempt.execution).await;
    }
    let merged = scan.round(&mut attempt).await?;
    let certain = merged.len();
    let wanted = merged.into_iter().take(limit.try_into().unwrap_or(usize::MAX));
    let mut rows = Vec::new();
    for keyed in limits::batches(wanted, KeyedRow::size).next().unwrap_or_default() {
        rows.push(record::unpack(keyed.row)?);
    }
    let is_at_limit = rows.len() as u64 == limit;
    let reached = match rows.last() {
        _ if is_at_limit => None,
        Some(last) if rows.len() < certain => Some(last.place.key.clone()),
        _ => scan.frontier(),
    };
    // A misspelt column shows only once the whole range has been seen.
    if reached.is_none()
        && is_from_start
        && !is_at_limit
        && let Verdict::Wrong(error) =
            check_columns(attempt.execution, &query, &attempt.observed).boxed().await?
    {
        return Err(error);
    }
    drop(attempt);
    let next = reached.map(|key| (Some(Place { value: Scalar::Null, key }), None));
    Ok(stateless_page(execution, query, rows, next))
}

/// `next` has the place behind which the next page starts, and what else its path needs to know.
fn stateless_page(
    execution: Execution,
    query: RecordQuery,
    rows: Vec<Row>,
    next: Option<(Option<Place>, Option<Box<Rest>>)>,
) -> Page {
    let cursor = next.map(|(after, rest)| {
        let limit = query.limit.map(|limit| limit.saturating_sub(rows.len() as u64));
        codec::encode(&Cursor::Stateless {
            by: query.by,
            after,
            limit,
            missing: execution.missing.clone(),
            rest,
        })
    });
    Page {
        rows,
        cursor,
        session: None,
        explain: Json(execution.report.explain()),
        missing: execution.missing,
    }
}

async fn session_page(
    sessions: &Sessions,
    cursor: select::Cursor,
    reported: &Explain,
    deadline: Duration,
) -> Result<Page, Error> {
    let select::Page { rows, next, missing, explain: Json(total), .. } =
        sessions.page(cursor, deadline).await?;
    let mut explain = total.clone();
    explain.rounds = total.rounds.saturating_sub(reported.rounds);
    explain.rows_read = total.rows_read.saturating_sub(reported.rows_read);
    explain.bytes = total.bytes.saturating_sub(reported.bytes);
    explain.steps.retain(|step| !reported.steps.contains(step));
    explain.warnings.retain(|warning| !reported.warnings.contains(warning));
    Ok(Page {
        rows: rows.into_iter().map(|row| record::unpack(row.0)).collect::<Result<_, _>>()?,
        cursor: next.map(|next| codec::encode(&Cursor::Session(next, Json(total)))),
        session: next,
        missing,
        explain: Json(explain),
    })
}

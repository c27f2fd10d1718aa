//! The pages of a range or a top-k query.
//!
//! A page in the order of keys or of an index starts afresh from the client's cursor, and the node holds
//! only its snapshot. Without one, any node can go on with it. Any other answer needs a pass over the whole
//! table before its first row, and runs in a session, as a statement does.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::FutureExt;
use kruh_messages::{
    engine::{Examined, KeyedRow, Output},
    index::Index,
};
use kruh_proto::{
    Error, ErrorKind, PackedRows, Place, Prefix, Scalar, codec, limits,
    query::{Algorithm, Page, Query, QueryKind, Row},
    report::{Explain, Json},
    select,
};
use kruh_sql::plan::{By, RecordQuery};
use serde::{Deserialize, Serialize};

use super::{
    attempt::Attempt,
    driver::Subject,
    execution::Execution,
    scan::{Origin, Scan},
    session::PAGE_ROWS,
    sessions::Sessions,
    short_range,
};
use crate::cut::Preference;
use crate::engine::{
    access::{self, Found, Rest, index_on, rank_page},
    operators::record,
    planning::{Observed, Verdict, check_columns, describe, lower, warnings},
};

/// A cursor holds the last value, and the spans of an index that are left.
const CURSOR_BYTES: usize = 4 * limits::VALUE_BYTES;

/// The parts of the ring that a cursor leaves to be read. More would hold the node up.
const MAX_PARTS: usize = 4096;

/// Where a query stands between two pages. A client can send any bytes for it.
#[derive(Serialize, Deserialize)]
enum Cursor {
    Stateless {
        /// The session under which the node holds the query's own snapshot.
        lease: Option<select::Cursor>,
        /// The first page took the query's `by` for the name of a column.
        is_by_column: bool,
        limit: Option<u64>,
        /// Once a page has lacked a shard, later ones do not wait for it again.
        #[serde(deserialize_with = "codec::list")]
        missing: Vec<Prefix>,
        next: Box<NextPage>,
    },
    /// A session reports all its work so far, and a page only its own. So the cursor has the total
    /// that earlier pages have reported.
    Session(select::Cursor, Json<Explain>),
}

#[derive(Serialize, Deserialize)]
struct NextPage {
    after: Option<Place>,
    path: Path,
}

/// The rows of one page, and the query as it was understood.
struct Part {
    query: RecordQuery,
    rows: Vec<Row>,
    next: Option<NextPage>,
}

/// The access path of the first page, with what it has to remember.
#[derive(Serialize, Deserialize)]
enum Path {
    /// What the pages so far have seen of the columns. `None` if the last page is not to judge
    /// them: they have been checked, or the scan began behind some of its keys.
    Scan(Option<Examined>),
    Index(Rest),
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
    let leases = execution.services.leases.clone();
    let (part, lease) = match cursor.map(decode).transpose()? {
        Some(Cursor::Session(cursor, Json(reported))) => {
            return session_page(sessions, cursor, &reported, execution.deadline).await;
        }
        Some(Cursor::Stateless { lease, is_by_column, limit, missing, next }) => {
            match lease {
                Some(lease) => execution.view = leases.renew(lease.session)?,
                None if execution.view.is_unused() => return Err(damaged_cursor()),
                None => {}
            }
            execution.missing = missing;
            if is_by_column {
                query.take_by_for_column();
            }
            query.after = next.after;
            query.limit = limit;
            (next_part(&mut execution, query, algorithm, next.path).boxed().await?, lease)
        }
        None => {
            execution.report.totals.warnings = warnings(&execution.services, &query).await?;
            execution.open_view().await;
            if let Some(rows) = short_range::read(&mut execution, &query).await {
                let explain = Json(execution.report.explain());
                return Ok(Page {
                    rows,
                    cursor: None,
                    session: None,
                    missing: Vec::new(),
                    explain,
                });
            }
            let Some(part) = first_part(&mut execution, &query, algorithm).boxed().await? else {
                execution.report.method = Some(if query.is_top_k { "fd" } else { "sort" });
                let deadline = execution.deadline;
                let cursor =
                    sessions.open(execution, Subject::Records(query.into()), Duration::MAX).await?;
                return session_page(sessions, cursor, &Explain::default(), deadline).await;
            };
            let needs_lease =
                part.next.is_some() && !execution.view.is_current() && !execution.view.is_final();
            (part, needs_lease.then(|| leases.open(execution.view.clone())).transpose()?)
        }
    };
    let lease = lease.map(|lease| leases.turn_page(lease, part.next.is_none()));
    Ok(stateless_page(execution, part, lease))
}

fn decode(cursor: Bytes) -> Result<Cursor, Error> {
    let decoded = if cursor.len() <= CURSOR_BYTES { codec::decode(&cursor).ok() } else { None };
    match decoded.ok_or_else(damaged_cursor)? {
        Cursor::Stateless { missing, .. }
            if missing.len() > MAX_PARTS || Prefix::RING.without(&missing).len() > MAX_PARTS =>
        {
            Err(Error::invalid("the cursor lacks too many parts of the ring to go on"))
        }
        cursor => Ok(cursor),
    }
}

fn damaged_cursor() -> Error {
    Error::invalid("the cursor is damaged")
}

/// Reads the first page, in as many views as that takes. `None` if the query needs a session.
async fn first_part(
    execution: &mut Execution,
    query: &RecordQuery,
    algorithm: Algorithm,
) -> Result<Option<Part>, Error> {
    loop {
        let part = first_part_in_view(execution, query.clone(), algorithm).await;
        let part = part.and_then(|part| {
            // Later pages may read any shard, and so does a session.
            if part.as_ref().is_none_or(|part| part.next.is_some()) {
                execution.view.whole_ring()?;
            }
            Ok(part)
        });
        if !execution.replace_spoilt_view().await? {
            return part;
        }
    }
}

async fn first_part_in_view(
    execution: &mut Execution,
    query: RecordQuery,
    algorithm: Algorithm,
) -> Result<Option<Part>, Error> {
    // Where the keepers are few, a plain range of keys costs less than even a look at the catalog.
    let is_plain = query.by.is_none() && query.filter.is_none();
    let may_use_indexes = algorithm != Algorithm::Fd
        && !execution.allow_partial
        && !(is_plain && execution.services.overlay.is_whole_ring_known());
    if may_use_indexes
        && let Some((query, found)) =
            through_indexes(execution, query.clone(), algorithm).boxed().await?
    {
        return Ok(Some(index_part(execution, query, found)));
    }
    if !query.is_by_key()? || query.is_top_k {
        return Ok(None);
    }
    let mut examined = None;
    if query.by.is_some() {
        // As in any range by a column, an unknown name is an error before the first row.
        let nothing = Observed::default();
        let verdict = check_columns(execution, &query, &nothing, false);
        if let Verdict::Wrong(error) = verdict.boxed().await? {
            return Err(error);
        }
    } else if query.after.is_none() {
        examined = Some(Examined::default());
    }
    scan_part(execution, query, examined).await.map(Some)
}

async fn next_part(
    execution: &mut Execution,
    query: RecordQuery,
    algorithm: Algorithm,
    path: Path,
) -> Result<Part, Error> {
    let deadline = execution.deadline;
    let found = match path {
        Path::Scan(examined) => return scan_part(execution, query, examined).await,
        Path::Index(_) if execution.view.is_current() => return Err(damaged_cursor()),
        Path::Index(Rest::Ordered(rest)) => {
            // A cursor that a client has made up could show it the entries of another table's index.
            if rest.index.table != query.table || !execution.view.may_resume(&rest.index) {
                return Err(damaged_cursor());
            }
            let mut attempt = Attempt::for_records(execution, &query)?;
            rest.read_page(&mut attempt.index_reader(0, deadline)).await?
        }
        Path::Index(Rest::Ranked) => {
            let indexes = execution.ready_indexes(&query.table, deadline).await?;
            let mut attempt = Attempt::for_records(execution, &query)?;
            rank_page(&mut attempt.index_reader(0, deadline), &indexes, algorithm).await.map_err(
                |error| {
                    Error::unavailable(format!("the query failed after its first page: {error}"))
                },
            )?
        }
    };
    Ok(index_part(execution, query, found))
}

/// The first page, and the query as it was understood. `None` if the keepers had better read the table.
/// An unknown table or column is left to that scan too, which reports it.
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
        query.take_by_for_column();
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
        Some(rank_page(&mut reader, &indexes, algorithm).await?)
    };
    let Some(found) = found else { return Ok(None) };
    // A column that few rows have may be in none of those that were fetched.
    if let Some(By::Expression(text)) = &query.by
        && is_one_word(text)
    {
        let names = [text.clone()];
        if describe(attempt.execution, &query.table, &names).await?.has(text) {
            return Ok(None);
        }
    }
    match check_columns(attempt.execution, &query, &attempt.observed, false).await? {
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
    let is_name = |part: &str| {
        !part.is_empty() && part.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
    };
    text.contains(['-', '/']) && text.split(['-', '/']).all(is_name)
}

fn index_part(execution: &mut Execution, query: RecordQuery, found: Found) -> Part {
    execution.report.method = Some(found.method);
    if let Some(Rest::Ordered(rest)) = &found.rest {
        execution.view.let_resume(&rest.index);
    }
    let after = found.reached.or(query.after.clone());
    let next = found.rest.map(|rest| NextPage { after, path: Path::Index(rest) });
    Part { query, rows: found.rows, next }
}

/// One round of a scan in the order of keys. `examined` is as in [`Path::Scan`].
async fn scan_part(
    execution: &mut Execution,
    query: RecordQuery,
    examined: Option<Examined>,
) -> Result<Part, Error> {
    execution.report.method = Some("scan");
    let limit = query.limit.unwrap_or(u64::MAX);
    let mut attempt = Attempt::for_records(execution, &query)?;
    let judges_columns = examined.is_some();
    attempt.observed.add(0, examined.unwrap_or_default());
    let origin = Origin::Table { step: 0, reverse: query.order.keys_descend };
    let mut scan = Scan::new(&attempt, origin, 1, Output::Rows);
    scan.rows_wanted = Some(limit.min(PAGE_ROWS as u64));
    // A filter is better spread over all keepers, since most of what it reads is not sent.
    if query.filter.is_none() {
        scan.preference = Preference::Own;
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
    if reached.is_none() && judges_columns && !is_at_limit {
        let verdict = check_columns(attempt.execution, &query, &attempt.observed, true);
        if let Verdict::Wrong(error) = verdict.boxed().await? {
            return Err(error);
        }
    }
    let next = reached.map(|key| NextPage {
        after: Some(Place { value: Scalar::Null, key }),
        path: Path::Scan(judges_columns.then(|| attempt.observed.to_examined())),
    });
    drop(attempt);
    Ok(Part { query, rows, next })
}

fn stateless_page(
    execution: Execution,
    Part { query, rows, next }: Part,
    lease: Option<select::Cursor>,
) -> Page {
    let cursor = next.map(|next| {
        codec::encode(&Cursor::Stateless {
            lease,
            is_by_column: matches!(query.by, Some(By::Column(_))),
            limit: query.limit.map(|limit| limit.saturating_sub(rows.len() as u64)),
            missing: execution.missing.clone(),
            next: next.into(),
        })
    });
    Page {
        rows: PackedRows::pack(&rows),
        cursor,
        session: lease,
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
    let rows: Vec<_> =
        rows.into_iter().map(|row| record::unpack(row.0)).collect::<Result<_, _>>()?;
    Ok(Page {
        rows: PackedRows::pack(&rows),
        cursor: next.map(|next| codec::encode(&Cursor::Session(next, Json(total)))),
        session: next,
        missing,
        explain: Json(explain),
    })
}

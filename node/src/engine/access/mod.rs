//! Access paths other than the scan: rows by their keys, or through indexes.
//!
//! An index is spread over all shards, so these paths need every shard. Each gives up, and leaves the
//! query to a scan, once it has cost about what the scan would.

mod gather;
mod lists;
mod narrow;
mod ordered;
mod reader;
mod returned;
mod visited;

use kruh_messages::index::Index;
use kruh_proto::{
    Error, KeyRange,
    query::{Algorithm, Row},
};
use kruh_sql::{Expr, order::Span};

use self::lists::Scoring;
pub(crate) use self::{
    lists::{name_of, rank_page},
    narrow::read_matches,
    ordered::OrderedRest,
    reader::IndexReader,
    returned::Returned,
};

/// The rows of an answer that is made whole in one node's memory. It fits a frame.
const WHOLE_ANSWER_BYTES: usize = 16 << 20;
/// A row takes about this many times as long through an index as in a scan.
const LOOKUP_COST: u64 = 8;
/// What an order's index may read of even a small table before it is given up.
const MIN_ROWS_ALLOWED: u64 = 4096;
/// A range of keys with bounds is taken to be about this long, for want of knowing.
const ROWS_IN_BOUNDS: u64 = 64;

/// What an access path has read.
pub(crate) struct Found {
    /// The path's name in `--explain`.
    pub method: &'static str,
    /// For a plan that returns records, its first ones in order. For any other, all the rows that it
    /// needs of the table, and perhaps more.
    pub rows: Vec<Row>,
    /// Only a plan that returns records is ever left with a rest.
    pub rest: Option<Rest>,
}

/// What the next page needs to know, besides the place and the limit that are left.
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) enum Rest {
    Ordered(OrderedRest),
    Ranked(Returned),
}

impl Found {
    fn whole(method: &'static str, rows: Vec<Row>) -> Self {
        Self { method, rows, rest: None }
    }
}

pub(crate) fn index_on<'a>(indexes: &'a [Index], column: &str) -> Option<&'a Index> {
    indexes.iter().find(|index| index.column.eq_ignore_ascii_case(column))
}

/// Chooses the cheapest path that `indexes` and the filter allow, and reads it. `None` if a scan is better.
pub(crate) async fn read(
    reader: &mut IndexReader<'_>,
    indexes: &[Index],
    is_top_k: bool,
) -> Result<Option<Found>, Error> {
    let (physical, source) = (reader.physical, reader.source());
    let is_statement = !physical.plan.returns_records;
    let mut leading = physical.leading().filter(|_| !indexes.is_empty());
    if is_statement
        && let Some(rows) = leading.as_ref().and_then(|leading| leading.rows)
        && rows > narrow::worthwhile(reader.table_rows().await?, None)
    {
        leading = None;
    }
    let in_order = leading.as_ref().and_then(|leading| {
        let column = leading.by.name()?;
        Some((index_on(indexes, column)?, source.spans(column).unwrap_or(vec![Span::all()])))
    });
    let scoring = match &leading {
        Some(leading) if is_top_k || is_statement => Scoring::new(leading, indexes)
            .ok()
            .filter(|scoring| is_top_k || scoring.is_always_a_number()),
        _ => None,
    };

    // Few rows may be left by the filter, in any order.
    let is_by_key = physical.key_order().is_some() && !is_top_k;
    let mut keys = source.filter.as_ref().and_then(Expr::keys);
    let mut leads = narrow::leads(source, indexes);
    leads.retain(|(index, _)| in_order.as_ref().is_none_or(|(own, _)| own.id != index.id));
    if keys.is_none() && !leads.is_empty() {
        let mut first_rows = leading.as_ref().and_then(|leading| leading.rows);
        if !is_statement && is_by_key && source.keys != KeyRange::default() {
            first_rows = Some(first_rows.unwrap_or(u64::MAX).min(ROWS_IN_BOUNDS));
        }
        let comes_in_order = is_by_key || in_order.is_some() || scoring.is_some();
        let has_all_numbers =
            |spans: &[Span]| spans.iter().any(|span| span.covers(&narrow::all_numbers()));
        leads.extend(in_order.clone().filter(|(_, spans)| !has_all_numbers(spans)));
        let max_entries =
            narrow::worthwhile(reader.table_rows().await?, first_rows.filter(|_| comes_in_order));
        keys = narrow::narrowest_keys(reader, &leads, max_entries).await?;
    }
    if let Some(keys) = keys
        && let Some(rows) = narrow::rows_among(reader, keys).await?
    {
        return Ok(Some(Found::whole("index", rows)));
    }

    // Otherwise the first rows may be found by their order.
    let Some(leading) = leading else { return Ok(None) };
    if let Some((index, spans)) = in_order {
        if is_statement || is_top_k {
            let max_steps = if is_top_k { u64::MAX } else { rows_allowed(reader).await? };
            let rows = ordered::read_whole(reader, index, spans, max_steps).await?;
            return Ok(rows.map(|rows| Found::whole("index", rows)));
        }
        // Where the keepers are few, asking them all costs less than an index on the key.
        if is_by_key && reader.services.overlay.whole_ring().is_some() {
            return Ok(None);
        }
        return OrderedRest::start(index, spans).read_page(reader).await.map(Some);
    }
    let Some(scoring) = scoring else { return Ok(None) };
    let allowed = rows_allowed(reader).await?;
    if leading.rows.unwrap_or(u64::MAX).saturating_mul(scoring.lists() as u64 + 1) > allowed {
        return Ok(None);
    }
    let rows = lists::read_whole(reader, &scoring, allowed).await?;
    Ok(rows.map(|rows| Found::whole(name_of(Algorithm::Bpa), rows)))
}

async fn rows_allowed(reader: &mut IndexReader<'_>) -> Result<u64, Error> {
    Ok((reader.table_rows().await? / LOOKUP_COST).max(MIN_ROWS_ALLOWED))
}

//! Access paths other than the scan: rows by their keys, or through indexes.
//!
//! An index is read only in a snapshot, where it has an entry for every row, and perhaps some stale ones.
//! It is spread over all shards, so these paths may need any shard. Each gives up, and leaves the
//! query to a scan, once it has cost about what the scan would.

mod gather;
mod lists;
mod narrow;
mod ordered;
mod reader;

use kruh_messages::index::Index;
use kruh_proto::{
    Error, KeyRange, Place,
    query::{Algorithm, Row},
};
use kruh_sql::{Expr, order::Span, plan::Leading};

use self::lists::Scoring;
pub(crate) use self::{
    lists::rank_page, narrow::read_matches, ordered::OrderedRest, reader::IndexReader,
};

/// The rows of an answer that is made whole in one node's memory. It fits a frame.
const WHOLE_ANSWER_BYTES: usize = 16 << 20;
/// A row takes about this many times as long through an index as in a scan.
pub(crate) const LOOKUP_COST: u64 = 8;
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
    /// The place behind which the next page starts.
    pub reached: Option<Place>,
    /// Only a plan that returns records is ever left with a rest.
    pub rest: Option<Rest>,
}

/// What the next page needs to know, besides the place and the limit that are left.
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) enum Rest {
    Ordered(OrderedRest),
    Ranked,
}

impl Found {
    fn whole(method: &'static str, rows: Vec<Row>) -> Self {
        Self { method, rows, reached: None, rest: None }
    }
}

pub(crate) fn index_on<'a>(indexes: &'a [Index], column: &str) -> Option<&'a Index> {
    indexes.iter().find(|index| index.column.eq_ignore_ascii_case(column))
}

/// An index whose order is the answer's, and the spans of it in which the wanted rows lie.
type InOrder<'a> = Option<narrow::Lead<'a>>;

/// Chooses the cheapest path that `indexes` and the filter allow, and reads it. `None` if a scan is better.
pub(crate) async fn read(
    reader: &mut IndexReader<'_>,
    indexes: &[Index],
    is_top_k: bool,
) -> Result<Option<Found>, Error> {
    let is_statement = !reader.physical.plan.returns_records;
    // Only a range comes in pages. Any other answer is made whole, or left to a scan.
    let is_range = !is_statement && !is_top_k;
    let mut leading = reader.physical.leading().filter(|_| !indexes.is_empty());
    let mut first_rows = leading.as_ref().and_then(|leading| leading.rows);
    if is_statement
        && let Some(rows) = first_rows
        && rows > narrow::worthwhile(reader.table_rows().await?, None)
    {
        leading = None;
        first_rows = None;
    }
    let in_order = leading.as_ref().and_then(|leading| index_in_order(reader, leading, indexes));
    let mut scoring = None;
    if !is_range && let Some(leading) = &leading {
        scoring = Scoring::new(leading, indexes).ok();
        scoring = scoring.filter(|scoring| is_top_k || scoring.is_always_a_number());
    }

    // How many rows are wanted, if some other path gives them in order and so can stop early.
    let is_by_key = reader.physical.key_order().is_some() && !is_top_k;
    let mut early_stop =
        first_rows.filter(|_| is_by_key || in_order.is_some() || scoring.is_some());
    if is_range && is_by_key && reader.source().keys != KeyRange::default() {
        early_stop = Some(early_stop.unwrap_or(u64::MAX).min(ROWS_IN_BOUNDS));
    }
    if let Some(rows) = read_by_filter(reader, indexes, &in_order, early_stop).await? {
        return Ok(Some(Found::whole("index", rows)));
    }

    match (in_order, scoring) {
        (Some((index, spans)), _) if is_range => {
            // Where the keepers are few, asking them all costs less than an index on the key.
            if is_by_key && reader.services.overlay.is_whole_ring_known() {
                return Ok(None);
            }
            OrderedRest::start(index, spans).read_page(reader).await.map(Some)
        }
        (Some((index, spans)), _) => {
            let max_steps = if is_top_k { u64::MAX } else { rows_allowed(reader).await? };
            let rows = ordered::read_whole(reader, index, spans, max_steps).await?;
            Ok(rows.map(|rows| Found::whole("index", rows)))
        }
        (None, Some(scoring)) => {
            let allowed = rows_allowed(reader).await?;
            let reads_a_row = scoring.lists() as u64 + 1;
            if first_rows.unwrap_or(u64::MAX).saturating_mul(reads_a_row) > allowed {
                return Ok(None);
            }
            let rows = lists::read_whole(reader, &scoring, allowed).await?;
            Ok(rows.map(|rows| Found::whole(lists::name_of(Algorithm::Bpa), rows)))
        }
        (None, None) => Ok(None),
    }
}

fn index_in_order<'a>(
    reader: &IndexReader,
    leading: &Leading,
    indexes: &'a [Index],
) -> InOrder<'a> {
    let column = leading.by.name()?;
    let index = index_on(indexes, column)?;
    Some((index, reader.source().spans(column).unwrap_or(vec![Span::all()])))
}

/// All the rows for which the filter holds, if it names their keys or an index shows them to be few.
async fn read_by_filter(
    reader: &mut IndexReader<'_>,
    indexes: &[Index],
    in_order: &InOrder<'_>,
    early_stop: Option<u64>,
) -> Result<Option<Vec<Row>>, Error> {
    let source = reader.source();
    if let Some(keys) = source.filter.as_ref().and_then(Expr::keys) {
        return narrow::rows_among(reader, keys).await;
    }
    let mut leads = narrow::leads(source, indexes);
    if let Some((own, _)) = in_order {
        leads.retain(|(index, _)| index.id != own.id);
    }
    if leads.is_empty() {
        return Ok(None);
    }
    // The order's index competes with the others, if it has bounds of its own.
    if let Some((index, spans)) = in_order
        && !spans.iter().any(|span| span.covers(&narrow::all_numbers()))
    {
        leads.push((index, spans.clone()));
    }
    let max_entries = narrow::worthwhile(reader.table_rows().await?, early_stop);
    match narrow::narrowest_keys(reader, &leads, max_entries).await? {
        Some(keys) => narrow::rows_among(reader, keys).await,
        None => Ok(None),
    }
}

async fn rows_allowed(reader: &mut IndexReader<'_>) -> Result<u64, Error> {
    Ok((reader.table_rows().await? / LOOKUP_COST).max(MIN_ROWS_ALLOWED))
}

//! Merges the keepers' ordered batches into one page.

use kruh_proto::{
    limits,
    query::{Batch, Order, Place, Quota, Row},
};

/// Rows in a page. The first page arrives soon, and later ones cost few round trips.
pub(super) const PAGE_ROWS: u64 = 4096;
/// Even with very many keepers, each is asked for enough to be worth the message.
const FEWEST_BYTES: f64 = 64.0 * 1024.0;

pub(super) struct Merged {
    /// Each with the index of its batch.
    pub rows: Vec<(usize, Row)>,
    /// The next page starts behind this. `None` if there is no next page.
    pub reached: Option<Place>,
}

/// What to ask of a source that is expected to have `share` of the next rows. Keys are hashed, so
/// the sources interleave evenly, and a little extra makes it unlikely that one runs out early.
pub(super) fn quota(remaining: u64, share: f64) -> Quota {
    let wanted = remaining.min(PAGE_ROWS) as f64;
    let expected = wanted * share;
    Quota {
        rows: (expected + 3.0 * expected.sqrt() + 2.0).min(wanted) as u32,
        bytes: (limits::BATCH_BYTES as f64 * share).max(FEWEST_BYTES) as u32,
    }
}

/// Takes the rows up to the nearest frontier. Beyond it, some source may still have earlier ones.
pub(super) fn merge(batches: Vec<Batch>, order: Order, remaining: u64) -> Merged {
    let frontiers = batches.iter().filter_map(|batch| batch.frontier.as_ref());
    let frontier = frontiers.min_by(|left, right| order.compare(left, right)).cloned();
    let is_certain =
        |row: &Row| frontier.as_ref().is_none_or(|end| order.compare(&row.place, end).is_le());
    let mut rows: Vec<_> = (batches.into_iter().enumerate())
        .flat_map(|(source, batch)| batch.rows.into_iter().map(move |row| (source, row)))
        .filter(|(_, row)| is_certain(row))
        .collect();
    rows.sort_by(|(_, left), (_, right)| order.compare(&left.place, &right.place));

    let certain = rows.len();
    let wanted = rows.into_iter().take(remaining.try_into().unwrap_or(usize::MAX));
    let rows = limits::batches(wanted, |(_, row)| row.size()).next().unwrap_or_default();
    let reached = match rows.last() {
        _ if rows.len() as u64 == remaining => None,
        Some((_, last)) if rows.len() < certain => Some(last.place.clone()),
        _ => frontier,
    };
    Merged { rows, reached }
}

/// Whether a batch of this size has met its quota.
pub(super) fn is_full(quota: Quota, rows: usize, bytes: usize) -> bool {
    rows >= (quota.rows as usize).clamp(1, limits::BATCH_RECORDS)
        || bytes >= (quota.bytes as usize).clamp(1, limits::BATCH_BYTES)
}

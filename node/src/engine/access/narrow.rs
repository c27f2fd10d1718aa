//! Finds the few rows for which a filter can hold, by their keys or through an index.

use std::ops::ControlFlow;

use futures::future::try_join_all;
use kruh_messages::index::Index;
use kruh_proto::{Error, Key, Scalar, query::Row};
use kruh_sql::{
    Expr,
    order::{Entry, Span},
    plan::Source,
};

use super::{LOOKUP_COST, WHOLE_ANSWER_BYTES, gather::Gathering, index_on, reader::IndexReader};

const MAX_ENTRIES: u64 = 100_000;
/// So few entries cost less than the estimate may be off.
const MIN_ENTRIES: u64 = 256;
const FIRST_ENTRIES: usize = 64;
/// A filter can spell its columns in very many ways, and each takes a walk over the whole filter.
const MAX_LEADS: usize = 32;

/// An index, and the spans of it in which all the wanted rows lie.
pub(crate) type Lead<'a> = (&'a Index, Vec<Span>);

/// The leads that a table's filter gives.
pub(crate) fn leads<'a>(source: &Source, indexes: &'a [Index]) -> Vec<Lead<'a>> {
    let Some(filter) = &source.filter else { return Vec::new() };
    let columns = ["_key", "_value"].map(str::to_owned).into_iter().chain(filter.columns());
    let indexed = columns.filter_map(|column| Some((index_on(indexes, &column)?, column)));
    indexed
        .take(MAX_LEADS)
        .filter_map(|(index, column)| Some((index, filter.spans(&column)?)))
        .collect()
}

pub(crate) fn all_numbers() -> Span {
    Span::between(Some(&Scalar::Real(f64::MIN)), Some(&Scalar::Real(f64::MAX)))
}

/// How many entries are worth reading in a table of `rows`. If the first `k` can be had in order, that
/// costs k / s for a filter that lets a share s pass, against s · rows here.
pub(crate) fn worthwhile(rows: u64, k: Option<u64>) -> u64 {
    let even = k.map_or(u64::MAX, |k| k.saturating_mul(rows).isqrt());
    even.min(rows / LOOKUP_COST).clamp(MIN_ENTRIES, MAX_ENTRIES)
}

/// The keys in the narrowest of `leads`, unless each has more than `max_entries`. Nothing counts the entries
/// in a span, so all are read in step until one ends.
pub(crate) async fn narrowest_keys(
    reader: &mut IndexReader<'_>,
    leads: &[Lead<'_>],
    max_entries: u64,
) -> Result<Option<Vec<Key>>, Error> {
    let start =
        |(index, spans): &Lead| (reader.walk(index.id, spans.clone(), false), Vec::<Key>::new());
    let mut walks: Vec<_> = leads.iter().map(start).collect();
    let mut wanted = FIRST_ENTRIES;
    while !walks.is_empty() {
        let reads: Vec<_> = walks
            .iter_mut()
            .map(|(walk, keys)| walk.next(wanted.saturating_sub(keys.len())))
            .collect();
        let pages = try_join_all(reads).await?;
        reader.report.spent(walks.iter_mut().map(|(walk, _)| walk.take_traffic()));
        for ((_, keys), page) in walks.iter_mut().zip(pages) {
            keys.extend(page.iter().map(Entry::key));
        }
        if let Some(ended) = walks.iter().position(|(walk, _)| walk.is_over()) {
            let (_, keys) = walks.swap_remove(ended);
            return Ok(Some(keys));
        }
        walks.retain(|(_, keys)| keys.len() as u64 <= max_entries);
        wanted = (2 * wanted).min(max_entries as usize + 1);
    }
    Ok(None)
}

/// The wanted rows among `keys`, unless they are too large to hold.
pub(crate) async fn rows_among(
    reader: &mut IndexReader<'_>,
    mut keys: Vec<Key>,
) -> Result<Option<Vec<Row>>, Error> {
    keys.sort();
    keys.dedup();
    let mut gathering = Gathering::new(reader, WHOLE_ANSWER_BYTES);
    let take = |at: usize, fetched| {
        gathering.offer(&keys[at], fetched);
        if gathering.sorter.has_dropped_rows {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    reader.fetch(&keys, take).await?;
    if gathering.sorter.has_dropped_rows {
        return Ok(None);
    }
    let (rows, _) = gathering.finish()?;
    Ok(Some(rows))
}

/// At least the rows whose `column` equals one of `values`. `None` if a scan is better, or the column
/// is neither `_key` nor among `indexes`.
pub(crate) async fn read_matches(
    reader: &mut IndexReader<'_>,
    indexes: &[Index],
    column: &str,
    values: &[Scalar],
) -> Result<Option<Vec<Row>>, Error> {
    let max_entries = worthwhile(reader.table_rows().await?, None);
    if values.len() as u64 > max_entries {
        return Ok(None);
    }
    let mut keys = Vec::new();
    if Expr::named(column) == Expr::Key {
        for value in values {
            if let Scalar::Text(text) = value {
                keys.extend(Key::try_from(text.clone()));
            }
        }
    } else {
        let Some(index) = index_on(indexes, column) else { return Ok(None) };
        let spans = values.iter().map(|value| Span::between(Some(value), Some(value))).collect();
        let Some(found) = narrowest_keys(reader, &[(index, spans)], max_entries).await? else {
            return Ok(None);
        };
        keys = found;
    }
    rows_among(reader, keys).await
}

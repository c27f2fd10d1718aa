//! Finds the few rows for which a filter can hold, by their keys or through an index.

use std::{io, ops::ControlFlow};

use futures::future::try_join_all;
use kruh_proto::{
    Error, Key, TableName,
    index::{Index, Span},
    query::{Row, Sort},
};

use super::{
    Queries, Work, gather::Gathering, indexed::index_on, returned::Returned, trail::Trail,
};
use crate::{seam::Failure, sql::Expression, storage::Snapshot};

/// The rows of an answer that is made whole in one node's memory. It fits a frame.
pub(super) const WHOLE_ANSWER_BYTES: usize = 16 << 20;
/// A row takes about this many times as long through an index as in a scan.
pub(super) const LOOKUP_COST: u64 = 8;
const MOST_ENTRIES: u64 = 100_000;
/// So few cost less than the estimate may be off.
const FEWEST_ENTRIES: u64 = 256;
const FIRST_ENTRIES: usize = 64;
const SAMPLED_RECORDS: usize = 512;

/// An index, and the spans of it in which all the wanted rows lie.
pub(super) type Lead<'a> = (&'a Index, Vec<Span>);

/// The leads that `filter` gives.
pub(super) fn leads<'a>(filter: Option<&Expression>, indexes: &'a [Index]) -> Vec<Lead<'a>> {
    let Some(filter) = filter else { return Vec::new() };
    let columns = filter.columns().into_iter().chain(["_key", "_value"].map(str::to_owned));
    columns
        .filter_map(|column| Some((index_on(indexes, &column)?, filter.spans(&column)?)))
        .collect()
}

/// How many entries are worth reading in a table of `rows`.
/// If the first `k` can be had in order, that costs k / s for a
/// filter that lets a share s pass, against s · rows here.
pub(super) fn worthwhile(rows: u64, k: Option<u64>) -> u64 {
    let even = k.map_or(u64::MAX, |k| k.saturating_mul(rows).isqrt());
    even.min(rows / LOOKUP_COST).clamp(FEWEST_ENTRIES, MOST_ENTRIES)
}

impl Queries {
    /// The keys in the narrowest of `leads`, unless each has more than `most`.
    pub(super) async fn narrowest_keys(
        &self,
        leads: &[Lead<'_>],
        most: u64,
        work: &mut Work,
    ) -> Result<Option<Vec<Key>>, Error> {
        let Some(trail) = self.narrowest(leads, most, work).await? else { return Ok(None) };
        let mut keys = trail.keys();
        keys.extend(self.retrace(&trail, work).await?);
        Ok(Some(keys))
    }

    /// The narrowest of `leads`, unless each has more than `most` entries. Nothing counts the entries
    /// in a span, so all are read in step until one ends.
    pub(super) async fn narrowest(
        &self,
        leads: &[Lead<'_>],
        most: u64,
        work: &mut Work,
    ) -> Result<Option<Trail>, Error> {
        let start = |(index, spans): &Lead| {
            let walk = self.indexes.walk(index.id, spans.clone(), false, work.deadline);
            (walk, Trail::new(index.id, spans.clone(), false))
        };
        let mut walks: Vec<_> = leads.iter().map(start).collect();
        let mut wanted = FIRST_ENTRIES;
        while !walks.is_empty() {
            let reads: Vec<_> = walks
                .iter_mut()
                .map(|(walk, trail)| walk.next(wanted.saturating_sub(trail.entries.len())))
                .collect();
            let pages = try_join_all(reads).await?;
            work.spent(walks.iter_mut().map(|(walk, _)| walk.take_traffic()));
            for ((_, trail), page) in walks.iter_mut().zip(pages) {
                trail.entries.extend(page);
            }
            if let Some(ended) = walks.iter().position(|(walk, _)| walk.is_over()) {
                let (_, trail) = walks.swap_remove(ended);
                return Ok(Some(trail));
            }
            walks.retain(|(_, trail)| trail.entries.len() as u64 <= most);
            wanted = (2 * wanted).min(most as usize + 1);
        }
        Ok(None)
    }

    /// The first rows of `sort` among `keys`, unless they are too large to hold.
    pub(super) async fn rows_among(
        &self,
        sort: &Sort,
        mut keys: Vec<Key>,
        work: &mut Work,
    ) -> Result<Option<Vec<Row>>, Error> {
        keys.sort();
        keys.dedup();
        let mut gathering = Gathering::new(sort, WHOLE_ANSWER_BYTES, Returned::default());
        let take = |at: usize, fetched| {
            gathering.offer(&keys[at], fetched);
            if gathering.best.is_short { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        self.fetch(sort, &keys, work, take).await?;
        if gathering.best.is_short {
            return Ok(None);
        }
        let (rows, is_short) = gathering.finish();
        Ok((!is_short).then_some(rows))
    }

    /// About how many rows the table has. Keys are hashed, so any stretch of the ring is a sample.
    pub(super) async fn estimate_rows(&self, table: &TableName) -> Result<u64, Error> {
        let (own, table) = (self.replication.own_snapshot(), table.qualify(b""));
        Ok(self.env.blocking(move || estimate(&own, &table)).await.map_err(Failure::from)?)
    }
}

fn estimate(own: &Snapshot, table: &[u8]) -> io::Result<u64> {
    let (mut records, mut rows, mut share) = (0, 0, 0.0);
    for shard in own.replicas().map(|replica| replica.shard.id.prefix) {
        for stamped in own.stamps(shard.span(), None) {
            let (position, key, stamp) = stamped?;
            if records == SAMPLED_RECORDS {
                share += (position.top() - shard.span().start()) as f64 / u64::MAX as f64;
                return Ok((f64::from(rows) / share) as u64);
            }
            records += 1;
            rows += u32::from(stamp.value_bytes.is_some() && key.bytes().starts_with(table));
        }
        share += shard.share();
    }
    Ok((f64::from(rows) / share) as u64)
}

//! A range of keys. Each page asks the current keepers afresh, so it outlasts moves and crashes.

use bytes::Bytes;
use kruh_proto::{
    Error, Prefix, Scalar,
    peer::{QueryRequest, Request, Response},
    query::{Algorithm, Bounds, By, Examined, Order, Page, Query, Range, Scan, Sort},
};
use serde::{Deserialize, Serialize};

use super::{
    Queries, Work, columns,
    merge::{merge, quota},
    scan::next_batch,
};
use crate::{seam::Failure, sql::Expression};

#[derive(Serialize, Deserialize)]
pub(super) struct Cursor {
    after: Option<Bytes>,
    remaining: u64,
    /// Once a page has lacked a shard, later ones do not wait for it again.
    missing: Vec<Prefix>,
    /// What the keepers have seen so far.
    examined: Examined,
}

impl Cursor {
    fn start(query: &Query, range: &Range) -> Result<Self, Error> {
        query.filter.as_deref().map(Expression::parse).transpose()?;
        check_order(range.from.as_ref(), range.to.as_ref())?;
        Ok(Self {
            after: range.after.as_ref().map(|key| key.bytes().clone()),
            remaining: range.limit.unwrap_or(u64::MAX),
            missing: Vec::new(),
            examined: Examined::default(),
        })
    }
}

pub(super) fn check_order<T: Ord>(from: Option<&T>, to: Option<&T>) -> Result<(), Error> {
    if from.zip(to).is_some_and(|(from, to)| from > to) {
        return Err(Error::invalid(
            "the range starts after its end; give the lower bound first, also in reverse",
        ));
    }
    Ok(())
}

impl Queries {
    pub(super) async fn range_by_key(
        &self,
        query: &Query,
        range: &Range,
        mut work: Work,
    ) -> Result<Page, Error> {
        let after = range.start()?;
        let cursor = Cursor::start(query, range)?;
        if query.filter.is_some() || self.overlay.whole_ring().is_none() {
            let text = |bound: &Option<Bytes>| bound.clone().map(Scalar::Text);
            let sort = Sort {
                table: query.table.clone(),
                by: By::Column("_key".to_owned()),
                values: Bounds {
                    from: text(&range.from),
                    to: text(&range.to),
                    prefix: range.prefix.clone(),
                },
                filter: query.filter.clone(),
                order: Order { values_descend: range.reverse, keys_descend: range.reverse },
                after,
                limit: range.limit,
                scored: false,
                timeout_ms: 0,
            };
            if let Some(answer) =
                self.through_indexes(&sort, true, Algorithm::Auto, &mut work).await?
            {
                return Ok(answer.into_page(work));
            }
        }
        self.scan_keys(query, range, cursor, work).await
    }

    pub(super) async fn scan_keys(
        &self,
        query: &Query,
        range: &Range,
        mut cursor: Cursor,
        mut work: Work,
    ) -> Result<Page, Error> {
        let deadline = work.deadline;
        let scan_of = |within: &[Prefix]| {
            Box::new(Scan {
                table: query.table.clone(),
                keys: Bounds {
                    from: range.from.clone(),
                    to: range.to.clone(),
                    prefix: range.prefix.clone(),
                },
                after: cursor.after.clone(),
                reverse: range.reverse,
                filter: query.filter.clone(),
                quota: quota(cursor.remaining, within.iter().map(|part| part.share()).sum()),
            })
        };
        let mut parts = Prefix::RING.without(&cursor.missing);
        // A filter is better spread over all keepers, since most of what it reads is not sent.
        let own = match query.filter.is_none() && cursor.missing.is_empty() {
            true => {
                self.env.before(work.give_up, self.replication.vouched_replicas()).await.flatten()
            }
            false => None,
        };
        let mut batches = Vec::new();
        if let Some(own) = own.filter(|own| !own.current.is_empty()) {
            work.nodes.extend(&own.keepers);
            work.explain.rounds += 1;
            parts = own.unsure.clone();
            let scan = scan_of(&own.current);
            let batch =
                self.scan_in_turn(move || next_batch(&own.snapshot, &own.current, &scan)).await?;
            work.received(self.overlay.me.id, &batch);
            batches.push(batch);
        }
        let ask = |keeper, within: Vec<Prefix>| {
            let scan = scan_of(&within);
            async move {
                let request = Request::Query(QueryRequest::Scan { within, scan });
                match self.overlay.call_until(deadline, &keeper, &request).await? {
                    Response::Scanned { covered, batch } => Ok((covered, batch)),
                    _ => Err(Failure::misfit()),
                }
            }
        };
        let coverage = self.replication.gateway.cover(parts, work.give_up, ask).await?;
        self.account(&mut work, &coverage)?;
        cursor.missing.extend(coverage.missing);

        batches.extend(coverage.answers.into_iter().map(|(_, batch)| batch));
        for examined in batches.iter_mut().map(|batch| std::mem::take(&mut batch.examined)) {
            work.explain.rows_read = work.explain.rows_read.saturating_add(examined.rows);
            columns::combine(&mut cursor.examined, examined);
        }
        let order = Order { values_descend: false, keys_descend: range.reverse };
        let merged = merge(batches, order, cursor.remaining);
        cursor.remaining -= merged.rows.len() as u64;

        // A misspelt column shows only once the whole range has been seen.
        if let (None, None, Some(filter)) = (&merged.reached, &range.after, &query.filter)
            && cursor.missing.is_empty()
            && cursor.remaining > 0
        {
            columns::check(&Expression::parse(filter)?.columns(), &cursor.examined)?;
        }
        let missing = cursor.missing.clone();
        let next = merged
            .reached
            .map(|place| super::Cursor::Keys(Cursor { after: Some(place.key), ..cursor }));
        Ok(work.into_page(
            "scan",
            merged.rows.into_iter().map(|(_, row)| row).collect(),
            next,
            missing,
        ))
    }
}

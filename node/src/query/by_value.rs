//! Top-k, and ranges by a column: has the keepers sort their rows, then merges their runs.

use bytes::Bytes;
use futures::future::join_all;
use kruh_proto::{
    Error, Prefix, limits,
    peer::{QueryRequest, Request},
    query::{
        Algorithm, Batch, Bounds, By, Order, Page, Place, Query, Range, Run, Sort, Sorted, TopK,
    },
};
use serde::{Deserialize, Serialize};

use super::{
    Queries, Work,
    by_key::check_order,
    columns,
    merge::{merge, quota},
    runs::by_expression,
};
use crate::{
    seam::{Backoff, Failure, answer},
    sql::{
        Expression, {self},
    },
};

const RETRY: Backoff = Backoff::millis(10, 500);

#[derive(Serialize, Deserialize)]
pub(super) struct Cursor {
    /// Each counts the rows that it has left.
    runs: Vec<Run>,
    order: Order,
    after: Option<Place>,
    remaining: u64,
    missing: Vec<Prefix>,
    scored: bool,
}

/// What `text` stands for, unless some row has a column of that very name.
pub(super) fn resolve(text: &str) -> Result<By, Error> {
    sql::check_limits(text)?;
    // No order follows from a constant such as 2019, so it is meant as a name.
    let is_name = |by: Expression| by.is_constant() || by.columns() == [text];
    let kind =
        if Expression::parse(text).map_or(true, is_name) { By::Column } else { By::Expression };
    Ok(kind(text.to_owned()))
}

impl Queries {
    pub(super) async fn top_k(
        &self,
        query: &Query,
        top_k: &TopK,
        mut work: Work,
    ) -> Result<Page, Error> {
        if top_k.k > limits::TOP_K {
            return Err(Error::invalid(format!("K is at most {}", limits::TOP_K)));
        }
        if query.allow_partial && !matches!(top_k.algorithm, Algorithm::Auto | Algorithm::Fd) {
            return Err(Error::invalid(
                "ta, bpa and tput read indexes, which need every shard, so they cannot give a \
                 partial answer; fd can",
            ));
        }
        let sort = Sort {
            table: query.table.clone(),
            by: By::Expression(top_k.by.clone()),
            values: Bounds { from: None, to: None, prefix: None },
            filter: query.filter.clone(),
            order: Order { values_descend: !top_k.ascending, keys_descend: false },
            after: None,
            limit: Some(top_k.k.into()),
            scored: true,
            timeout_ms: 0,
        };
        if let Some(answer) = self.through_indexes(&sort, false, top_k.algorithm, &mut work).await?
        {
            return Ok(answer.into_page(work));
        }
        let read_before = work.explain.rows_read;
        let page = self.first_page(sort, work).await?;
        if page.explain.0.rows_read == read_before && page.missing.is_empty() {
            return Err(Error::invalid(format!("there is no table \"{}\"", query.table)));
        }
        Ok(page)
    }

    pub(super) async fn range_by_value(
        &self,
        query: &Query,
        range: &Range,
        by: &str,
        mut work: Work,
    ) -> Result<Page, Error> {
        let bound = |bound: &Option<Bytes>| bound.as_ref().map(|bound| range.bound_value(bound));
        let values =
            Bounds { from: bound(&range.from), to: bound(&range.to), prefix: range.prefix.clone() };
        check_order(values.from.as_ref(), values.to.as_ref())?;
        let sort = Sort {
            table: query.table.clone(),
            by: By::Expression(by.to_owned()),
            values,
            filter: query.filter.clone(),
            order: Order { values_descend: range.reverse, keys_descend: range.reverse },
            after: range.start()?,
            limit: range.limit,
            scored: false,
            timeout_ms: 0,
        };
        match self.through_indexes(&sort, false, Algorithm::Auto, &mut work).await? {
            Some(answer) => Ok(answer.into_page(work)),
            None => self.first_page(sort, work).await,
        }
    }

    /// Until a row has been returned, a run that is lost with its holder can be made again.
    async fn first_page(&self, sort: Sort, mut work: Work) -> Result<Page, Error> {
        let mut backoff = RETRY;
        loop {
            let cursor = self.open(sort.clone(), &mut work).await?;
            let lost = match self.read_runs(&cursor, &mut work).await {
                Ok(batches) => return Ok(self.merge_runs(cursor, batches, work).await),
                Err(lost) => lost,
            };
            self.release(&cursor.runs).await;
            self.env.before(work.deadline, backoff.pause(&self.env)).await.ok_or(lost)?;
        }
    }

    /// `sort.by` is a column's exact name if any row has such a column, and else an expression.
    async fn open(&self, mut sort: Sort, work: &mut Work) -> Result<Cursor, Error> {
        let (By::Column(text) | By::Expression(text)) = sort.by.clone();
        let filter = sort.filter.as_deref().map(Expression::parse).transpose()?;
        sort.by = resolve(&text)?;
        let (sorted, missing) = loop {
            let (sorted, missing) = self.sort_everywhere(&sort, work).await?;
            if matches!(sort.by, By::Column(_)) || !sorted.examined.columns_found.contains(&text) {
                break (sorted, missing);
            }
            self.release(&sorted.runs).await;
            sort.by = By::Column(text.clone());
        };

        let Sorted { mut runs, examined, .. } = sorted;
        let mut names = by_expression(&sort.by)?.columns();
        names.extend(filter.iter().flat_map(Expression::columns));
        if let (Err(unknown), []) = (columns::check(&names, &examined), &missing[..]) {
            self.release(&runs).await;
            return Err(match Expression::parse(&text) {
                Err(syntax) if !examined.columns_found.contains(&text) => {
                    Error::invalid(format!("{unknown} (as an expression: {syntax})"))
                }
                _ => unknown,
            });
        }
        self.release(&runs.extract_if(.., |run| run.rows == 0).collect::<Vec<_>>()).await;
        runs.iter_mut().for_each(|run| run.scores.clear());
        let remaining = sort.limit.unwrap_or(u64::MAX);
        Ok(Cursor {
            runs,
            order: sort.order,
            after: sort.after,
            remaining,
            missing,
            scored: sort.scored,
        })
    }

    /// The next batch of each run.
    pub(super) async fn read_runs(
        &self,
        cursor: &Cursor,
        work: &mut Work,
    ) -> Result<Vec<Batch>, Error> {
        let total: f64 = cursor.runs.iter().map(|run| run.rows as f64).sum();
        let reads =
            cursor.runs.iter().map(|run| self.read_run(run, run.rows as f64 / total, cursor, work));
        let results = join_all(reads.collect::<Vec<_>>()).await;
        work.explain.rounds += u64::from(!results.is_empty());
        let mut batches = Vec::new();
        for (run, result) in cursor.runs.iter().zip(results) {
            let batch = result?;
            work.received(run.holder, &batch);
            work.explain.rows_read = work.explain.rows_read.saturating_add(batch.examined.rows);
            batches.push(batch);
        }
        Ok(batches)
    }

    pub(super) async fn merge_runs(
        &self,
        mut cursor: Cursor,
        batches: Vec<Batch>,
        work: Work,
    ) -> Page {
        let merged = merge(batches, cursor.order, cursor.remaining);
        for (source, _) in &merged.rows {
            cursor.runs[*source].rows -= 1;
            cursor.remaining -= 1;
        }
        let spent = cursor.runs.extract_if(.., |run| run.rows == 0 || merged.reached.is_none());
        self.release(&spent.collect::<Vec<_>>()).await;
        let (plan, missing) = (if cursor.scored { "fd" } else { "sort" }, cursor.missing.clone());
        let next = merged
            .reached
            .map(|place| super::Cursor::Runs(Cursor { after: Some(place), ..cursor }));
        work.into_page(plan, merged.rows.into_iter().map(|(_, row)| row).collect(), next, missing)
    }

    async fn read_run(
        &self,
        run: &Run,
        share: f64,
        cursor: &Cursor,
        work: &Work,
    ) -> Result<Batch, Error> {
        let lost = |node: &dyn std::fmt::Display, failure: Failure| {
            Error::unavailable(format!("the query lost {node} half-way ({failure}); run it again"))
        };
        let holder = self.overlay.find(run.holder).await;
        let holder = holder.ok_or_else(|| lost(&"a node", Failure::unavailable("it is down")))?;
        let mut quota = quota(cursor.remaining, share);
        quota.rows = u64::from(quota.rows).min(run.rows) as u32;
        let request = Request::Query(QueryRequest::ReadRun {
            run: run.id,
            after: cursor.after.clone(),
            quota,
        });
        let result =
            answer!(self.overlay.call_until(work.deadline, &holder, &request).await, Batch);
        let mut batch = result.map_err(|failure| lost(&holder.address, failure))?;
        // What follows the rows that can still be part of the answer is of no interest.
        if batch.rows.len() as u64 >= run.rows {
            batch.rows.truncate(run.rows as usize);
            batch.frontier = None;
        }
        Ok(batch)
    }
}

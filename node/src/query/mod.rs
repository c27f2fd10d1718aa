//! Range and top-k queries. They run at the keepers, and the node that was asked merges pages.
//!
//! Each record in an answer was current at some moment during the query, and no row comes twice. A
//! row that matches throughout comes once, unless a write moves it within an index that is being
//! read; `trail.rs` and `returned.rs` say when that loses it. Without an index, the shards that
//! answered must tile the ring. The merging node keeps nothing between pages: the client carries a
//! cursor.

mod best;
mod by_key;
mod by_value;
pub(crate) mod columns;
mod describe;
pub(crate) mod fd;
mod fetch;
mod gather;
mod indexed;
mod lists;
mod merge;
pub(crate) mod mismatch;
mod narrow;
mod ordered;
mod ranked;
mod returned;
mod runs;
mod scan;
mod shortlist;
pub(crate) mod top;
mod trail;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use bytes::Bytes;
use kruh_proto::{
    Error, Id, Prefix, codec, limits,
    peer::{QueryRequest, Response},
    query::{Examined, Page, Query, QueryKind, Row},
    report::{Explain, Json},
};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use self::runs::Runs;
pub(crate) use self::shortlist::Leading;
use crate::{
    index::Indexes,
    overlay::Overlay,
    replication::{Coverage, Replication, Traffic},
    seam::{Env, Failure},
};

/// Each takes a thread, as commits do.
const CONCURRENT_SCANS: usize = 8;
/// A cursor holds the last value, the spans of an index that are left, and keys that were returned.
const CURSOR_BYTES: usize = 3 * limits::VALUE_BYTES + returned::MOST_KEYS_BYTES;
/// What all top-k algorithms together may remember of the items that they have come across.
const LISTED_BYTES: usize = 384 << 20;

pub(crate) struct Queries {
    env: Env,
    overlay: Arc<Overlay>,
    replication: Arc<Replication>,
    indexes: Arc<Indexes>,
    runs: Runs,
    scanning: Arc<Semaphore>,
    listed_bytes: Semaphore,
}

/// Where a query stands between two pages.
#[derive(Serialize, Deserialize)]
enum Cursor {
    Keys(by_key::Cursor),
    Runs(by_value::Cursor),
    Ordered(Box<ordered::Ordered>),
    Ranked(Box<ranked::Rest>),
}

/// The work for one page.
pub(crate) struct Work {
    pub deadline: Duration,
    /// When to go on without the shards that have not answered.
    give_up: Duration,
    allow_partial: bool,
    pub nodes: BTreeSet<Id>,
    pub explain: Explain,
    /// What keepers have seen in the rows that were fetched by key.
    fetched: Examined,
}

impl Queries {
    pub fn new(
        env: Env,
        overlay: Arc<Overlay>,
        replication: Arc<Replication>,
        indexes: Arc<Indexes>,
    ) -> Self {
        let scanning = Arc::new(Semaphore::new(CONCURRENT_SCANS));
        Self {
            runs: Runs::new(env.clone()),
            scanning,
            listed_bytes: Semaphore::new(LISTED_BYTES),
            env,
            overlay,
            replication,
            indexes,
        }
    }

    pub fn start(self: &Arc<Self>) {
        let this = self.clone();
        self.env.spawn(async move { this.runs.expire().await });
    }

    /// This node's part of a query that another is merging.
    pub async fn handle(&self, request: QueryRequest) -> Result<Response, Failure> {
        Ok(match request {
            QueryRequest::Scan { within, scan } => {
                let (snapshot, covered) = self.replication.current_snapshot(&within).await;
                let read = move || {
                    let batch = scan::next_batch(&snapshot, &covered, &scan)?;
                    Ok::<_, Failure>(Response::Scanned { covered, batch })
                };
                self.scan_in_turn(read).await?
            }
            QueryRequest::Sort { within, sort } => {
                Response::Sorted(self.sort_own(&within, &sort).await?)
            }
            QueryRequest::ReadRun { run, after, quota } => {
                Response::Batch(self.runs.read(run, after, quota).await?)
            }
            QueryRequest::ReleaseRun(run) => {
                self.runs.release(run);
                Response::Done
            }
            QueryRequest::Describe { within, table, names, after } => {
                self.describe_own(&within, (table, after), names).await?
            }
            QueryRequest::Tables { within, after } => self.count_own(&within, after).await?,
            QueryRequest::Fetch(fetch) => self.fetch_own(fetch).await?,
        })
    }

    async fn scan_in_turn<T: Send + 'static>(
        &self,
        scan: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let permit = self.scanning.clone().acquire_owned().await;
        let scan = move || {
            let _permit = permit;
            scan()
        };
        self.env.blocking(scan).await
    }

    /// The first page of `query`, or the one that `cursor` points at.
    pub async fn page(
        &self,
        query: &Query,
        cursor: Option<Bytes>,
        deadline: Duration,
    ) -> Result<Page, Error> {
        let now = self.env.now();
        // A partial answer needs some of the time for itself.
        let give_up =
            if query.allow_partial { now + deadline.saturating_sub(now) / 2 } else { deadline };
        let mut work = Work { give_up, allow_partial: query.allow_partial, ..Work::new(deadline) };
        if cursor.is_none() {
            work.explain.warnings = self.mismatches(query).await?;
        }
        let decode = |cursor: Bytes| {
            let decoded = (cursor.len() <= CURSOR_BYTES).then(|| codec::decode(&cursor).ok());
            decoded.flatten().ok_or_else(|| Error::invalid("the cursor is damaged"))
        };
        match (&query.kind, cursor.map(decode).transpose()?) {
            (_, Some(Cursor::Runs(cursor))) => {
                let batches = self.read_runs(&cursor, &mut work).await?;
                Ok(self.merge_runs(cursor, batches, work).await)
            }
            (_, Some(Cursor::Ordered(ordered))) => {
                Ok(self.next_in_order(*ordered, &mut work).await?.into_page(work))
            }
            (_, Some(Cursor::Ranked(rest))) => {
                Ok(self.next_ranked(*rest, &mut work).await?.into_page(work))
            }
            (QueryKind::Range(range), Some(Cursor::Keys(cursor))) => {
                self.scan_keys(query, range, cursor, work).await
            }
            (QueryKind::Range(range), None) => match &range.by {
                Some(by) => self.range_by_value(query, range, by, work).await,
                None => self.range_by_key(query, range, work).await,
            },
            (QueryKind::TopK(top_k), None) => self.top_k(query, top_k, work).await,
            (QueryKind::TopK(_), Some(Cursor::Keys(_))) => {
                Err(Error::invalid("the cursor is of another query"))
            }
        }
    }

    /// Counts a round with the keepers, and fails if it leaves a gap that is not allowed.
    fn account<T: Serialize>(&self, work: &mut Work, coverage: &Coverage<T>) -> Result<(), Error> {
        work.explain.rounds += coverage.rounds;
        coverage.answers.iter().for_each(|(node, answer)| work.received(*node, answer));
        match coverage.missing.first() {
            Some(gap) if !work.allow_partial => {
                let cause = self.replication.gateway.unavailable(gap.start());
                Err(Error::unavailable(format!("the answer would be incomplete: {cause}")))
            }
            _ => Ok(()),
        }
    }
}

impl Work {
    pub fn new(deadline: Duration) -> Self {
        let (nodes, explain, fetched) = Default::default();
        Self { deadline, give_up: deadline, allow_partial: false, nodes, explain, fetched }
    }

    /// Counts requests that went on side by side.
    fn spent(&mut self, traffic: impl IntoIterator<Item = Traffic>) {
        let mut most_rounds = 0;
        for Traffic { nodes, rounds, bytes, rows } in traffic {
            self.nodes.extend(nodes);
            most_rounds = most_rounds.max(rounds);
            self.explain.bytes += bytes;
            self.explain.rows_read = self.explain.rows_read.saturating_add(rows);
        }
        self.explain.rounds += most_rounds;
    }

    /// It waits for a shard's keeper only until `give_up`.
    pub fn giving_up(deadline: Duration, give_up: Duration, allow_partial: bool) -> Self {
        Self { give_up, allow_partial, ..Self::new(deadline) }
    }

    pub fn received(&mut self, from: Id, answer: &impl Serialize) {
        self.nodes.insert(from);
        self.explain.bytes += codec::encoded_len(answer) as u64;
    }

    fn into_page(
        mut self,
        plan: &str,
        rows: Vec<Row>,
        cursor: Option<Cursor>,
        missing: Vec<Prefix>,
    ) -> Page {
        (self.explain.plan, self.explain.nodes) = (plan.to_owned(), self.nodes.len() as u64);
        Page {
            rows,
            cursor: cursor.as_ref().map(codec::encode),
            missing,
            explain: Json(self.explain),
        }
    }
}

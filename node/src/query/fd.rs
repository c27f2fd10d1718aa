//! FD, the fully distributed top-k (Akbarinia, Pacitti and Valduriez 2006).
//!
//! The query goes down the broadcast tree. Each keeper ranks its own rows, and only scores travel
//! back up, cut to the best k at every level. The winners are then fetched from their holders. It
//! works for any score, monotone or not, but reads the whole table. A range by a column travels the
//! same way, without scores.

use std::time::Duration;

use kruh_proto::{
    Error, Id, Prefix,
    peer::{QueryRequest, Question, Request, Response},
    query::{Order, Run, Sort, Sorted},
};

use super::{Queries, Work, columns};
use crate::{
    overlay::Overlay,
    seam::{Failure, answer},
};

impl Queries {
    /// Sorts here and at the nodes before `until`, and merges what they report.
    pub async fn sort_arc(&self, until: Id, sort: Box<Sort>) -> Sorted {
        let deadline = self.env.after(Duration::from_millis(sort.timeout_ms));
        let own = self.sort_own(&[Prefix::RING], &sort);
        sort_arc(&self.overlay, until, &sort, deadline, own).await
    }

    pub(super) async fn sort_own(&self, within: &[Prefix], sort: &Sort) -> Result<Sorted, Failure> {
        let (snapshot, covered) = self.replication.current_snapshot(within).await;
        let me = self.overlay.me.id;
        let (run, examined) = self.runs.create(me, snapshot, covered.clone(), sort.clone()).await?;
        Ok(Sorted { runs: run.into_iter().collect(), covered, nodes: vec![me], examined })
    }

    /// Has every shard sorted by exactly one keeper. Also returns the shards that are missing.
    pub(super) async fn sort_everywhere(
        &self,
        sort: &Sort,
        work: &mut Work,
    ) -> Result<(Sorted, Vec<Prefix>), Error> {
        let deadline = work.deadline;
        let with_time_left = || {
            let timeout_ms = deadline.saturating_sub(self.env.now()).as_millis() as u64;
            Box::new(Sort { timeout_ms, ..sort.clone() })
        };
        let mut first = self.sort_arc(self.overlay.me.id, with_time_left()).await;
        work.explain.rounds += 1;
        work.received(self.overlay.me.id, &first);
        work.nodes.extend(&first.nodes);
        first.covered.sort();
        // A shard that changed hands during the broadcast may have been counted twice.
        if first.covered.windows(2).any(|pair| pair[0].overlaps(pair[1])) {
            self.release(&std::mem::take(&mut first).runs).await;
        }

        let ask = |keeper, within| async move {
            let request = Request::Query(QueryRequest::Sort { within, sort: with_time_left() });
            let sorted =
                answer!(self.overlay.call_until(deadline, &keeper, &request).await, Sorted)?;
            Ok((sorted.covered.clone(), sorted))
        };
        let gaps = Prefix::RING.without(&first.covered);
        let coverage = self.replication.gateway.cover(gaps, work.give_up, ask).await?;
        let complete = self.account(work, &coverage);
        let sorted =
            merge(coverage.answers.into_iter().map(|(_, sorted)| sorted).chain([first]), sort);
        if let Err(incomplete) = complete {
            self.release(&sorted.runs).await;
            return Err(incomplete);
        }
        work.explain.rows_read = work.explain.rows_read.saturating_add(sorted.examined.rows);
        Ok((sorted, coverage.missing))
    }

    pub(super) async fn release(&self, runs: &[Run]) {
        for run in runs {
            if let Some(holder) = self.overlay.find(run.holder).await {
                self.overlay.tell(&holder, Request::Query(QueryRequest::ReleaseRun(run.id)));
            }
        }
    }
}

/// Merges `own` with what the nodes after this one and before `until` report.
pub(crate) async fn sort_arc(
    overlay: &Overlay,
    until: Id,
    sort: &Sort,
    deadline: Duration,
    own: impl Future<Output = Result<Sorted, Failure>>,
) -> Sorted {
    let question = Question::Sort(Box::new(sort.clone()));
    let (own, others) = tokio::join!(biased; own, overlay.ask_arc(until, &question, deadline));
    // A node that failed leaves a gap, and is then asked directly and tells why.
    let others = others.into_iter().filter_map(|response| match response {
        Response::Sorted(sorted) => Some(sorted),
        _ => None,
    });
    merge(own.into_iter().chain(others), sort)
}

fn merge(parts: impl Iterator<Item = Sorted>, sort: &Sort) -> Sorted {
    let mut merged = Sorted::default();
    for part in parts {
        merged.runs.extend(part.runs);
        merged.covered.extend(part.covered);
        merged.nodes.extend(part.nodes);
        columns::combine(&mut merged.examined, part.examined);
    }
    if let Some(k) = sort.limit.filter(|_| sort.scored) {
        keep_best(&mut merged.runs, sort.order, k);
    }
    merged
}

/// Cuts each run down to the scores that are as good as the k-th best of all. Ties at that score all
/// stay, since keys decide among them and only scores travel.
fn keep_best(runs: &mut [Run], order: Order, k: u64) {
    let mut scores: Vec<_> = runs.iter().flat_map(|run| &run.scores).collect();
    scores.sort_by(|left, right| order.compare_values(&left.0, &right.0));
    let mut rows = 0;
    let kth = scores.into_iter().find(|(_, count)| {
        rows += u64::from(*count);
        rows >= k
    });
    let Some((kth, _)) = kth.cloned() else { return };
    for run in runs {
        run.scores.retain(|(score, _)| order.compare_values(score, &kth).is_le());
        run.rows = run.scores.iter().map(|(_, count)| u64::from(*count)).sum();
    }
}

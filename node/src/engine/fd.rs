//! FD, the fully distributed top-k (Akbarinia, Pacitti and Valduriez, "Reducing network traffic in
//! unstructured P2P systems using top-k queries", 2006).
//!
//! The query goes down the broadcast tree. Each keeper ranks its own rows into a run, and only scores
//! travel back up, cut to the best k at every level. The winners are then read from their runs. FD works
//! for any score, monotone or not, but reads the whole table.

use std::time::Duration;

use kruh_messages::engine::{RankArc, RankedRun, Ranking};
use kruh_sql::plan::Order;

use super::planning::Observed;
use crate::{
    overlay::{Overlay, broadcast},
    platform::Failure,
};

/// Merges `own` with what the rest of the arc reports. A node that fails leaves a gap, which the
/// coordinator then reads directly.
pub(crate) async fn rank_arc(
    overlay: &Overlay,
    rank: &RankArc,
    deadline: Duration,
    own: impl Future<Output = Result<Ranking, Failure>>,
) -> Ranking {
    let others =
        broadcast(overlay, rank.until, deadline, |until| RankArc { until, ..rank.clone() });
    let (own, others) = tokio::join!(biased; own, others);
    let mut runs = Vec::new();
    let mut observed = Observed::default();
    for ranking in own.into_iter().chain(others.into_iter().map(|other| *other)) {
        runs.extend(ranking.runs);
        observed.add(0, ranking.examined);
    }
    keep_best(&mut runs, rank.query.order, rank.query.limit.unwrap_or(u64::MAX));
    Ranking { runs, examined: observed.to_examined() }
}

/// Cuts each run down to the scores that are as good as the k-th best of all. Ties at that score all
/// stay, since keys decide among them and only scores travel.
fn keep_best(runs: &mut [RankedRun], order: Order, k: u64) {
    let mut scores: Vec<_> = runs.iter().flat_map(|run| run.scores.clone()).collect();
    scores.sort_by(|(left, _), (right, _)| order.compare_values(left, right));
    let mut rows = 0;
    for (kth, count) in scores {
        rows += u64::from(count);
        if rows >= k {
            for run in runs {
                run.scores.retain(|(score, _)| order.compare_values(score, &kth).is_le());
            }
            return;
        }
    }
}

//! Takes a task over the whole of its input, in rounds of one batch from each node, and merges the batches.
//!
//! A task over a table's current records can be repeated at any keeper, so it outlasts moves and crashes. A
//! snapshot outlasts moves. It is lost with a node that holds a part, as are rehashed rows and sorted runs.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use bytes::Bytes;
use futures::future::join_all;
use kruh_messages::{
    Refusal,
    cut::PinId,
    engine::{
        Batch, Input, KeyedRow, Output, Position, Quota, RankArc, RankedRun, ReadRun, Relation,
        Task,
    },
};
use kruh_proto::{Error, Peer, Prefix, limits};
use kruh_sql::plan::RecordQuery;

use super::{
    attempt::{Abort, Attempt},
    execution::Execution,
    report::{Part, Stage},
};
use crate::{cut::Preference, platform::Failure, router::Coverage};

/// Even with very many keepers, each is asked for enough to be worth the message.
const MIN_BYTES: f64 = (32 << 10) as f64;
/// A task that ends this soon keeps no client waiting for its next page.
const MAX_SLICE_MS: u128 = 250;

/// Each stripe may bring a whole batch.
const MAX_STRIPES_AT_ONCE: usize = 8;

/// Where a scan's rows are.
#[derive(Clone)]
pub(crate) enum Origin {
    Table { step: usize, reverse: bool },
    Held { relation: Relation, nodes: Vec<Peer> },
}

impl Origin {
    pub const NOTHING: Self = Self::Held { relation: Relation::Joined(0), nodes: Vec::new() };
}

pub(crate) struct Scan {
    origin: Origin,
    /// The first step of the plan that the tasks do not take.
    end_step: usize,
    pub output: Output,
    /// About how many more rows are of use.
    pub rows_wanted: Option<u64>,
    pub preference: Preference,
    partitions: Vec<Partition>,
    /// The stripes that have not been begun, in order.
    stripes: VecDeque<Partition>,
    /// Rows that wait until no partition can have one with an earlier key.
    unmerged: Vec<KeyedRow>,
    rounds: u32,
}

/// How the partitions' rows are merged, by their keys.
#[derive(Clone, Copy, PartialEq)]
enum MergeOrder {
    None,
    Ascending,
    Descending,
}

/// A part of the input that one node reads, and how far it has come.
struct Partition {
    site: Site,
    next: Position,
    /// Where the last batch started.
    last_start: Bytes,
    /// Where the partition's stripe ends, unless that is the end of the input.
    last_key: Option<Bytes>,
}

#[derive(Clone)]
enum Site {
    /// Whoever has these parts of the ring in the view.
    Shards(Vec<Prefix>),
    Holder(Peer),
    /// FD knows how many rows of a run can be part of the answer.
    Run {
        holder: Peer,
        run: u64,
        winners: Option<u64>,
    },
}

impl Scan {
    pub fn new(attempt: &Attempt, origin: Origin, end_step: usize, output: Output) -> Self {
        let sites = match &origin {
            Origin::Table { .. } => {
                vec![Site::Shards(Prefix::RING.without(&attempt.execution.missing))]
            }
            Origin::Held { nodes, .. } => nodes.iter().cloned().map(Site::Holder).collect(),
        };
        let mut scan = Self {
            origin,
            end_step,
            output,
            rows_wanted: None,
            preference: Preference::Keeper,
            partitions: Vec::new(),
            stripes: VecDeque::new(),
            unmerged: Vec::new(),
            rounds: 0,
        };
        scan.start_at(sites);
        scan
    }

    fn start_at(&mut self, sites: Vec<Site>) {
        self.partitions.clear();
        for site in sites {
            if !matches!(&site, Site::Shards(parts) if parts.is_empty()) {
                self.partitions.push(Partition {
                    site,
                    next: Position::default(),
                    last_start: Bytes::new(),
                    last_key: None,
                });
            }
        }
    }

    /// Has a new scan read its table in stripes of keys, several at a time, if this node holds all of it.
    ///
    /// A node's store has the rows of all its replicas together. So each keeper would pass over the whole
    /// table for its own part, and here one pass does.
    pub async fn start_in_stripes(&mut self, attempt: &Attempt<'_>) {
        let Origin::Table { step, reverse: false } = self.origin else { return };
        if !attempt.view.cut().is_some_and(|cut| cut.is_whole() && cut.holds_every_shard()) {
            return;
        }
        let services = &attempt.execution.services;
        let (own, physical) = (services.replicas.own_snapshot(), attempt.physical.clone());
        let stripe_bytes = services.stripe_bytes;
        let cut_table = move || {
            let source = physical.source(step);
            own.cuts(&source.table, &source.keys, stripe_bytes)
        };
        let cuts = services.worker.compute(cut_table).await;
        if cuts.is_empty() {
            return;
        }
        self.preference = Preference::Own;
        self.partitions.clear();
        let mut after = Bytes::new();
        for last_key in cuts.into_iter().map(Some).chain([None]) {
            let next = Position { key: after, matches: Vec::new() };
            after = last_key.clone().unwrap_or_default();
            let site = Site::Shards(vec![Prefix::RING]);
            self.stripes.push_back(Partition { site, next, last_start: Bytes::new(), last_key });
        }
    }

    /// Begins stripes until each core has one, unless many rows already wait for an earlier stripe.
    fn begin_stripes(&mut self, cores: usize) {
        let waiting_bytes: usize = self.unmerged.iter().map(KeyedRow::size).sum();
        let cores = if waiting_bytes > limits::BATCH_BYTES { 1 } else { cores };
        while !self.stripes.is_empty()
            && BTreeSet::from_iter(self.partitions.iter().map(|partition| &partition.last_key))
                .len()
                < cores
        {
            self.partitions.extend(self.stripes.pop_front());
        }
    }

    /// Has a new scan start from the runs that FD's broadcast opens. The shards that it has missed open
    /// theirs in the first round.
    pub async fn start_by_fd(
        &mut self,
        attempt: &mut Attempt<'_>,
        query: &RecordQuery,
    ) -> Result<(), Error> {
        let services = attempt.execution.services.clone();
        let me = services.peers.me.id;
        let timeout_ms = attempt.execution.timeout.as_millis() as u64;
        let rank = RankArc {
            cut: attempt.view.whole_ring()?,
            until: me,
            owner: attempt.owner.clone(),
            query: query.clone().into(),
            timeout_ms,
        };
        let ranking = services.worker.rank_arc(rank).await;
        let report = &mut attempt.execution.report;
        report.totals.rounds += 1;
        report.received(me, &ranking, ranking.examined.rows);
        report.nodes.extend(ranking.runs.iter().map(|ranked| ranked.holder.id));
        attempt.observed.add(0, ranking.examined);

        let mut covered = Vec::new();
        let mut sites = Vec::new();
        for RankedRun { holder, run, covered: its_parts, scores, is_unfinished } in ranking.runs {
            covered.extend(its_parts);
            let Some(run) = run else { continue };
            attempt.note_holder(&holder);
            if is_unfinished {
                sites.push(Site::Run { holder, run, winners: None });
            } else if !scores.is_empty() {
                let winners = scores.iter().map(|(_, rows)| u64::from(*rows)).sum();
                sites.push(Site::Run { holder, run, winners: Some(winners) });
            }
        }
        covered.sort();
        // A shard that changed hands during the broadcast may have been counted twice.
        if !covered.windows(2).any(|pair| pair[0].overlaps(pair[1])) {
            covered.extend(&attempt.execution.missing);
            sites.push(Site::Shards(Prefix::RING.without(&covered)));
            self.start_at(sites);
        }
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        self.partitions.is_empty() && self.stripes.is_empty()
    }

    pub async fn finish(mut self, attempt: &mut Attempt<'_>) -> Result<(), Abort> {
        while !self.is_done() {
            self.round(attempt).await?;
        }
        Ok(())
    }

    /// The next rows. If the output has an order, they are merged into it.
    pub async fn round(&mut self, attempt: &mut Attempt<'_>) -> Result<Vec<KeyedRow>, Abort> {
        attempt.execution.until_wanted().await;
        self.begin_stripes(
            attempt.execution.services.env.scheduler.cores().min(MAX_STRIPES_AT_ONCE),
        );
        let share = 1.0 / self.partitions.len() as f64;
        // A partition that is more than a batch ahead of the others waits for them.
        let is_behind_frontier = self.behind_frontier();
        let due: Vec<_> = self
            .partitions
            .extract_if(.., |partition| is_behind_frontier(&partition.last_start))
            .collect();
        let mut advances = Vec::new();
        for partition in &due {
            advances.push(self.advance(attempt, partition, share));
        }
        let coverages = join_all(advances).await;
        let mut rounds = 0;
        for (partition, coverage) in due.into_iter().zip(coverages) {
            let coverage = coverage?;
            rounds = rounds.max(coverage.rounds);
            attempt.execution.go_without(coverage.missing)?;
            for (_, (node, batch)) in coverage.answers {
                self.take(attempt, &partition, node, batch);
            }
        }
        attempt.execution.report.totals.rounds += rounds;
        self.rounds = self.rounds.saturating_add(1);

        match self.merge_order() {
            MergeOrder::Ascending => self.unmerged.sort_by(|left, right| left.key.cmp(&right.key)),
            MergeOrder::Descending => self.unmerged.sort_by(|left, right| right.key.cmp(&left.key)),
            MergeOrder::None => {}
        }
        let is_behind_frontier = self.behind_frontier();
        let certain = self.unmerged.partition_point(|keyed| is_behind_frontier(&keyed.key));
        Ok(self.unmerged.drain(..certain).collect())
    }

    /// The key up to which every partition has given its rows. `None` if all have ended.
    pub fn frontier(&self) -> Option<Bytes> {
        let keys =
            self.partitions.iter().chain(self.stripes.front()).map(|partition| &partition.next.key);
        if self.merge_order() == MergeOrder::Descending {
            keys.max().cloned()
        } else {
            keys.min().cloned()
        }
    }

    fn merge_order(&self) -> MergeOrder {
        match (&self.origin, &self.output) {
            (Origin::Table { reverse: true, .. }, Output::Rows) => MergeOrder::Descending,
            (Origin::Table { .. }, Output::Rows) | (_, Output::Run { .. }) => MergeOrder::Ascending,
            _ => MergeOrder::None,
        }
    }

    /// A test that holds of a key if no partition can still give a row before it.
    fn behind_frontier(&self) -> impl Fn(&Bytes) -> bool + use<> {
        let order = self.merge_order();
        let frontier = self.frontier();
        move |key| match (order, &frontier) {
            _ if key.is_empty() => true,
            (MergeOrder::Descending, Some(frontier)) => key >= frontier,
            (MergeOrder::Ascending, Some(frontier)) => key <= frontier,
            _ => true,
        }
    }

    /// Keys are hashed, so a node with `share` of the input has about that share of the next rows. A
    /// little more makes it unlikely that one runs out early.
    fn quota(&self, execution: &Execution, share: f64) -> Quota {
        let wanted = self.rows_wanted.unwrap_or(u64::MAX) as f64;
        let expected = wanted * share;
        let ample = (expected + 3.0 * expected.sqrt() + 2.0).min(wanted);
        // If the guess has been too low, as when rows repeat, the rounds must not stay small.
        let rows = ample * 2_f64.powi(self.rounds.min(32) as i32);
        let bytes = (execution.services.readers.share_bytes() as f64 * share).max(MIN_BYTES);
        let slice_ms = (execution.timeout.as_millis() / 8).min(MAX_SLICE_MS) as u64;
        Quota { rows: rows.min(bytes / 16.0) as u32, bytes: bytes as u32, slice_ms }
    }

    /// The partition's next batch, or one from each of its keepers.
    /// `share` is the part of the input that held rows and runs are taken to have.
    async fn advance(
        &self,
        attempt: &Attempt<'_>,
        partition: &Partition,
        share: f64,
    ) -> Result<Coverage<(Peer, Batch)>, Abort> {
        let execution = &*attempt.execution;
        let task = |pin, within: Vec<Prefix>| {
            let (input, share) = match self.origin {
                Origin::Table { step, reverse } => {
                    let share = within.iter().map(|part| part.share()).sum();
                    let table = attempt.physical.source(step).table.clone();
                    (
                        Input::Table {
                            pin,
                            table,
                            step: step as u8,
                            within,
                            reverse,
                            last_key: partition.last_key.clone(),
                        },
                        share,
                    )
                }
                Origin::Held { relation, .. } => (Input::Held(relation), share),
            };
            Task {
                attempt: attempt.owner.attempt,
                plan: attempt.spec.clone(),
                input,
                end_step: self.end_step as u8,
                output: self.output.clone(),
                start: partition.next.clone(),
                quota: self.quota(execution, share),
            }
        };
        let (node, batch) = match &partition.site {
            Site::Shards(parts) => return ask_keepers(attempt, parts, self.preference, task).await,
            Site::Holder(node) => (node, attempt.run_at(node, task(None, Vec::new())).await),
            Site::Run { holder, run, winners } => {
                let mut quota = self.quota(execution, share);
                if let Some(winners) = *winners {
                    quota.rows = winners.min(u32::MAX.into()) as u32;
                }
                let read = || ReadRun { attempt: attempt.owner.attempt, run: *run, quota };
                (holder, execution.call(holder, read).await.map(|batch| *batch))
            }
        };
        let batch = batch.map_err(|failure| Abort::lost(failure.at(node)))?;
        Ok(Coverage {
            answers: vec![(node.id, (node.clone(), batch))],
            missing: Vec::new(),
            rounds: 1,
        })
    }

    /// Counts a batch, keeps its rows, and notes where its part of the input goes on.
    fn take(&mut self, attempt: &mut Attempt, partition: &Partition, node: Peer, mut batch: Batch) {
        let report = &mut attempt.execution.report;
        report.received(node.id, &batch, batch.examined.rows);
        for (step, rows) in batch.rows_joined.iter().enumerate() {
            report.count(Stage::Step(step, Part::Join), *rows);
        }
        if let Origin::Table { step, .. } = self.origin {
            if self.output != Output::Nothing {
                report.count(Stage::Step(step, Part::Read), batch.rows_kept);
            }
            attempt.observed.add(attempt.physical.steps[step].table, batch.examined);
        }
        let site = match (batch.run, partition.site.clone()) {
            (Some(run), _) => Site::Run { holder: node, run, winners: None },
            (None, Site::Shards(_)) => Site::Shards(batch.covered),
            (None, Site::Run { holder, run, winners }) => {
                let winners =
                    winners.map(|winners| winners.saturating_sub(batch.rows.len() as u64));
                Site::Run { holder, run, winners }
            }
            (None, holder) => holder,
        };
        self.unmerged.append(&mut batch.rows);
        if let Some(next) = batch.next
            && !matches!(site, Site::Run { winners: Some(0), .. })
        {
            self.partitions.push(Partition {
                site,
                next,
                last_start: partition.next.key.clone(),
                last_key: partition.last_key.clone(),
            });
        }
    }
}

async fn ask_keepers(
    attempt: &Attempt<'_>,
    parts: &[Prefix],
    preference: Preference,
    task: impl Fn(Option<PinId>, Vec<Prefix>) -> Task,
) -> Result<Coverage<(Peer, Batch)>, Abort> {
    let is_in_doubt = &AtomicBool::new(false);
    let ask = |keeper: Peer, pin, within| {
        let task = task(pin, within);
        async move {
            let rehashes = matches!(task.output, Output::Rehash { .. });
            match attempt.run_at(&keeper, task).await {
                Ok(batch) => Ok((batch.covered.clone(), (keeper, batch))),
                Err(failure @ Failure::Refused(Refusal::Unpinned)) => Err(failure),
                // The keeper may have sent some of its rows on, and nobody must send them again.
                Err(failure @ (Failure::Call(_) | Failure::Refused(_))) if rehashes => {
                    is_in_doubt.store(true, Relaxed);
                    Err(Error::from(failure).into())
                }
                Err(failure) => Err(failure),
            }
        }
    };
    match attempt.view.cover(parts.to_vec(), preference, attempt.execution.give_up(), ask).await {
        Ok(coverage) => Ok(coverage),
        Err(error) if is_in_doubt.load(Relaxed) => Err(Abort::lost(error)),
        Err(error) => Err(error.into()),
    }
}

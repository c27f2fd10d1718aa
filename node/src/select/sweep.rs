//! Takes a task over the whole of its input, in rounds of one piece from each node.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use futures::future::join_all;
use kruh_proto::{
    Error, Id, Peer, Prefix, codec,
    query::Quota,
    select::{Batch, Entry, Input, Output, PeerRequest, PeerResponse, Pile, Position, Task},
};

use super::{
    attempt::{Attempt, Stop},
    report::{Part, Stage},
    sink::MOST_ENTRIES,
    worker::{at, lost_rows},
};
use crate::{replication::Coverage, seam::Failure};

/// What one round brings from all nodes together.
const ROUND_BYTES: f64 = (4 << 20) as f64;
/// Even with very many keepers, each is asked for enough to be worth the message.
const FEWEST_BYTES: f64 = (32 << 10) as f64;
/// A task that ends this soon keeps no client waiting for its next page.
const LONGEST_SLICE_MS: u128 = 250;

/// Where a sweep's rows are.
#[derive(Clone)]
pub(super) enum Origin {
    Table { step: usize, reverse: bool },
    Piles { pile: Pile, nodes: Vec<Peer> },
}

pub(super) struct Sweep {
    origin: Origin,
    until: usize,
    pub output: Output,
    /// About how many more entries are of use.
    pub rows_wanted: Option<u64>,
    strands: Vec<Strand>,
    /// Rows that wait until no strand can have one with an earlier key.
    early: Vec<Entry>,
    rounds: u32,
}

/// A part of the input that one node has read so far.
struct Strand {
    site: Site,
    next: Position,
    /// Where its last batch started.
    last_start: Bytes,
}

enum Site {
    Shards(Vec<Prefix>),
    Node(Peer),
}

impl Sweep {
    pub fn is_done(&self) -> bool {
        self.strands.is_empty()
    }

    /// For rows that are given in the order of their records' keys: whether that is reversed.
    fn key_order(&self) -> Option<bool> {
        match (&self.origin, &self.output) {
            (Origin::Table { reverse, .. }, Output::Rows) => Some(*reverse),
            _ => None,
        }
    }

    /// Whether every strand has come as far as `key`, or no order is kept.
    fn passed(&self) -> impl Fn(&Bytes) -> bool + use<> {
        let (order, keys) = (self.key_order(), self.strands.iter().map(|it| &it.next.key));
        let frontier = if order == Some(true) { keys.max() } else { keys.min() }.cloned();
        move |key| match (order, &frontier) {
            (Some(reverse), Some(frontier)) if !key.is_empty() => {
                if reverse {
                    key >= frontier
                } else {
                    key <= frontier
                }
            }
            _ => true,
        }
    }

    /// Keys are hashed, so a node with `share` of the input has about that share of the next rows.
    fn quota(&self, share: f64) -> Quota {
        let expected = self.rows_wanted.map_or(f64::MAX, |rows| rows as f64 * share);
        let ample = (expected + 3.0 * expected.sqrt() + 2.0)
            .min(self.rows_wanted.unwrap_or(u64::MAX) as f64);
        // If the guess has been too low, as when rows repeat, the rounds must not stay small.
        let rows = ample * 2_f64.powi(self.rounds.min(32) as i32);
        let bytes = (ROUND_BYTES * share).max(FEWEST_BYTES);
        Quota { rows: rows.min(MOST_ENTRIES as f64).min(bytes / 16.0) as u32, bytes: bytes as u32 }
    }
}

impl Attempt<'_, '_> {
    pub fn sweep(&self, origin: Origin, until: usize, output: Output) -> Sweep {
        let sites = match &origin {
            Origin::Table { .. } => vec![Site::Shards(Prefix::RING.without(&self.run.missing))],
            Origin::Piles { nodes, .. } => nodes.iter().cloned().map(Site::Node).collect(),
        };
        let strand = |site| Strand { site, next: Position::default(), last_start: Bytes::new() };
        let strands = sites.into_iter().map(strand).collect();
        Sweep { origin, until, output, rows_wanted: None, strands, early: Vec::new(), rounds: 0 }
    }

    pub async fn sweep_all(
        &mut self,
        origin: Origin,
        until: usize,
        output: Output,
    ) -> Result<(), Stop> {
        let mut sweep = self.sweep(origin, until, output);
        while !sweep.is_done() {
            self.round(&mut sweep).await?;
        }
        Ok(())
    }

    /// The next entries.
    pub async fn round(&mut self, sweep: &mut Sweep) -> Result<Vec<Entry>, Stop> {
        self.run.until_wanted().await;
        // A strand that is more than a batch ahead of the others waits for them.
        let is_passed = sweep.passed();
        let due: Vec<_> = sweep.strands.extract_if(.., |it| is_passed(&it.last_start)).collect();
        let mut advances = Vec::new();
        for strand in &due {
            advances.push(self.advance(sweep, strand));
        }
        let (coverages, mut rounds) = (join_all(advances).await, 0);
        for (strand, coverage) in due.into_iter().zip(coverages) {
            let coverage = coverage?;
            rounds = rounds.max(coverage.rounds);
            self.run.go_without(coverage.missing)?;
            for (node, mut batch) in coverage.answers {
                self.count(sweep, node, &mut batch);
                sweep.early.append(&mut batch.entries);
                let site = match &strand.site {
                    Site::Shards(_) => Site::Shards(batch.covered),
                    Site::Node(node) => Site::Node(node.clone()),
                };
                let last_start = strand.next.key.clone();
                sweep.strands.extend(batch.next.map(|next| Strand { site, next, last_start }));
            }
        }
        self.run.report.totals.rounds += rounds;
        sweep.rounds = sweep.rounds.saturating_add(1);

        if let Some(reverse) = sweep.key_order() {
            sweep.early.sort_by(|a, b| if reverse { b.key.cmp(&a.key) } else { a.key.cmp(&b.key) });
        }
        let is_passed = sweep.passed();
        let certain = sweep.early.partition_point(|entry| is_passed(&entry.key));
        Ok(sweep.early.drain(..certain).collect())
    }

    async fn advance(&self, sweep: &Sweep, strand: &Strand) -> Result<Coverage<Batch>, Stop> {
        let task = |input, share| Task {
            attempt: self.id,
            recipe: self.recipe.clone(),
            input,
            until: sweep.until as u8,
            output: sweep.output.clone(),
            start: strand.next.clone(),
            quota: sweep.quota(share),
            slice_ms: (self.run.patience.as_millis() / 8).min(LONGEST_SLICE_MS) as u64,
        };
        match (&sweep.origin, &strand.site) {
            (&Origin::Table { step, reverse }, Site::Shards(parts)) => {
                let task = |within: Vec<Prefix>| {
                    let share = within.iter().map(|part| part.share()).sum();
                    task(Input::Table { step: step as u8, within, reverse }, share)
                };
                self.ask_keepers(parts, task).await
            }
            (Origin::Piles { pile, nodes }, Site::Node(node)) => {
                let task = task(Input::Pile(*pile), 1.0 / nodes.len() as f64);
                let batch =
                    self.ask(node, task).await.map_err(|failure| Stop::lost(at(node, failure)))?;
                Ok(Coverage { answers: vec![(node.id, batch)], missing: Vec::new(), rounds: 1 })
            }
            _ => unreachable!("a sweep's strands are of its origin"),
        }
    }

    async fn ask_keepers(
        &self,
        parts: &[Prefix],
        task: impl Fn(Vec<Prefix>) -> Task,
    ) -> Result<Coverage<Batch>, Stop> {
        let is_in_doubt = &AtomicBool::new(false);
        let ask = |keeper: Peer, within| {
            let task = task(within);
            async move {
                let rehashes = matches!(task.output, Output::Rehash(_));
                match self.ask(&keeper, task).await {
                    Ok(batch) => Ok((batch.covered.clone(), batch)),
                    // It may have sent some of its rows on, and nobody must send them again.
                    Err(failure @ (Failure::Call(_) | Failure::Refused(_))) if rehashes => {
                        is_in_doubt.store(true, Relaxed);
                        Err(Error::from(failure).into())
                    }
                    Err(failure) => Err(failure),
                }
            }
        };
        let gateway = &self.run.selects.replication.gateway;
        let coverage = gateway.cover(parts.to_vec(), self.run.give_up(), ask).await;
        coverage.map_err(
            |error| if is_in_doubt.load(Relaxed) { Stop::lost(error) } else { error.into() },
        )
    }

    /// Runs a task, and first gives the node any broadcast rows that it lacks.
    async fn ask(&self, node: &Peer, task: Task) -> Result<Batch, Failure> {
        let request = PeerRequest::Run(task.into());
        for _ in 0..=self.program.steps.len() {
            match self.run.call(node, request.clone()).await? {
                PeerResponse::Ran(batch) => return Ok(batch),
                PeerResponse::Lacks(pile) => {
                    let entries = self.gathered.get(&pile).ok_or_else(lost_rows)?;
                    self.hold(node, pile, entries).await?;
                }
                _ => break,
            }
        }
        Err(Failure::misfit())
    }

    fn count(&mut self, sweep: &Sweep, node: Id, batch: &mut Batch) {
        let report = &mut self.run.report;
        report.nodes.insert(node);
        report.totals.rows_read = report.totals.rows_read.saturating_add(batch.rows_read);
        report.totals.bytes += codec::encoded_len(batch) as u64;
        for (step, rows) in batch.rows_joined.iter().enumerate() {
            report.count(Stage::Step(step, Part::Join), *rows);
        }
        if let Origin::Table { step, .. } = sweep.origin {
            if sweep.output != Output::Nothing {
                report.count(Stage::Step(step, Part::Read), batch.rows_kept);
            }
            self.note_surprises(step, std::mem::take(&mut batch.surprises.0));
        }
    }
}

//! Judges answers, and sums a run up.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::{Wanted, world::DynWorld};
use crate::{
    net::{Address, Item, OperationLog, Step, clock::Millis},
    report::Measures,
};

pub(super) struct Scoreboard {
    pub wanted: Wanted,
    /// The share of the data that crashes took, if there were any.
    pub lost: Option<f64>,
    /// The messages of each join that was measured.
    pub joins: Vec<u64>,
    /// The messages of each leave that was measured.
    pub leaves: Vec<u64>,
    pub upkeep: f64,
    right: usize,
    recall: f64,
    messages: Vec<u64>,
    /// Hops and latencies are kept only for the queries that brought some of the truth.
    hops: Vec<u64>,
    latencies: Vec<Millis>,
    trace: Vec<String>,
}

impl Scoreboard {
    pub fn new(wanted: Wanted) -> Self {
        Self {
            wanted,
            lost: None,
            joins: Vec::new(),
            leaves: Vec::new(),
            upkeep: 0.0,
            right: 0,
            recall: 0.0,
            messages: Vec::new(),
            hops: Vec::new(),
            latencies: Vec::new(),
            trace: Vec::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.messages.len()
    }

    /// Scores one query, and returns whether it was answered right.
    pub fn judge(&mut self, truth: &BTreeSet<Item>, log: &OperationLog, started: Millis) -> bool {
        let items: BTreeSet<_> =
            log.answers.iter().flat_map(|answer| &answer.items).copied().collect();
        let true_items = items.intersection(truth).count();
        let useful = || {
            log.answers.iter().filter(|answer| answer.items.iter().any(|item| truth.contains(item)))
        };
        let (is_right, hops, ended) = match self.wanted {
            Wanted::Any => (
                true_items > 0,
                useful().map(|answer| answer.hops).min(),
                useful().map(|answer| answer.arrived).min(),
            ),
            Wanted::One | Wanted::All => (
                items == *truth,
                (true_items > 0).then_some(log.hops),
                useful().map(|answer| answer.arrived).max(),
            ),
        };
        self.right += usize::from(is_right);
        self.recall += true_items as f64 / truth.len() as f64;
        self.messages.push(log.messages);
        self.hops.extend(hops.map(u64::from));
        self.latencies.extend(ended.map(|ended| ended - started));
        is_right
    }

    pub fn trace(
        &mut self,
        nodes: &dyn DynWorld,
        asker: Address,
        query: String,
        log: &OperationLog,
        started: Millis,
        is_right: bool,
    ) {
        let name = |at: Address| format!("node {at} ({})", nodes.label(at));
        let mut steps = log.trace.clone();
        steps.sort_by_key(|step| step.sent);
        self.trace.push(format!("{} asks for {query}", name(asker)));
        for Step { sent, from, to, hop, is_lost } in steps {
            let hop = hop.map_or_else(String::new, |hop| format!("hop {hop}"));
            let fate = if is_lost { ", which is gone" } else { "" };
            self.trace.push(format!(
                "{:5} ms  {hop:<7} node {from} -> {}{fate}",
                sent - started,
                name(to)
            ));
        }
        let verdict = if is_right {
            "a right answer"
        } else if log.answers.is_empty() {
            "no answer"
        } else {
            "an incomplete or wrong answer"
        };
        self.trace.push(format!("{verdict}, for {} messages", log.messages));
    }

    pub fn measures(mut self, nodes: &dyn DynWorld) -> Result<Measures> {
        ensure!(
            self.count() > 0,
            "no query has an answer; use more nodes or data, or let fewer fail"
        );
        let mut state = Vec::new();
        let mut load = Vec::new();
        let mut traffic = Vec::new();
        for &at in nodes.membership().members().iter() {
            let stats = nodes.stats_of(at);
            state.push(stats.state as u64);
            load.push(stats.held.len() as u64);
            traffic.push(stats.traffic);
        }
        self.hops.sort_unstable();
        let p99 = self.hops.get((self.hops.len() * 99).div_ceil(100).saturating_sub(1));
        let queries = self.count() as f64;

        let mut measures = Measures::default();
        measures.add("found", self.right as f64 / queries);
        if self.wanted != Wanted::One {
            measures.add("recall", self.recall / queries);
        }
        if let Some(lost) = self.lost {
            measures.add("lost", lost);
        }
        measures.add("hops_mean", mean(&self.hops));
        measures.add("hops_p99", p99.map_or(0.0, |&hops| hops as f64));
        measures.add("messages_mean", mean(&self.messages));
        measures.add("latency_ms", mean(&self.latencies));
        measures.add("state_mean", mean(&state));
        measures.add("join_messages", mean(&self.joins));
        measures.add("leave_messages", mean(&self.leaves));
        measures.add("upkeep", self.upkeep);
        if self.wanted != Wanted::Any {
            measures.add("load_skew", skew(&load));
        }
        measures.add("traffic_skew", skew(&traffic));
        measures.trace = self.trace;
        Ok(measures)
    }
}

/// The mean of no values is zero.
fn mean(values: &[u64]) -> f64 {
    values.iter().sum::<u64>() as f64 / values.len().max(1) as f64
}

/// The largest value over the mean.
fn skew(values: &[u64]) -> f64 {
    match values.iter().max() {
        Some(&max) if max > 0 => max as f64 / mean(values),
        _ => 1.0,
    }
}

//! Judges answers, and sums a run up.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::{Wanted, world::Nodes};
use crate::{
    net::{Address, Bill, Item, Step, clock::Millis},
    report::Measures,
};

pub(super) struct Tally {
    pub wanted: Wanted,
    /// The share of the data that crashes took, if there were any.
    pub lost: Option<f64>,
    pub joins: Vec<u64>,
    pub leaves: Vec<u64>,
    pub upkeep: f64,
    right: usize,
    recall: f64,
    messages: Vec<u64>,
    /// These two are of the queries that brought some of the truth.
    hops: Vec<u64>,
    latencies: Vec<Millis>,
    trace: Vec<String>,
}

impl Tally {
    pub fn new(wanted: Wanted) -> Self {
        let (joins, leaves, upkeep, right, recall, messages, hops, latencies, trace) =
            Default::default();
        Self {
            wanted,
            lost: None,
            joins,
            leaves,
            upkeep,
            right,
            recall,
            messages,
            hops,
            latencies,
            trace,
        }
    }

    pub fn count(&self) -> usize {
        self.messages.len()
    }

    /// Tells whether the query was answered right.
    pub fn judge(&mut self, truth: &BTreeSet<Item>, bill: &Bill, started: Millis) -> bool {
        let items: BTreeSet<_> =
            bill.answers.iter().flat_map(|answer| &answer.items).copied().collect();
        let true_items = items.intersection(truth).count();
        let useful = || {
            bill.answers
                .iter()
                .filter(|answer| answer.items.iter().any(|item| truth.contains(item)))
        };
        let (is_right, hops, ended) = match self.wanted {
            Wanted::Any => (
                true_items > 0,
                useful().map(|answer| answer.hops).min(),
                useful().map(|answer| answer.arrived).min(),
            ),
            Wanted::One | Wanted::All => (
                items == *truth,
                (true_items > 0).then_some(bill.hops),
                useful().map(|answer| answer.arrived).max(),
            ),
        };
        self.right += usize::from(is_right);
        self.recall += true_items as f64 / truth.len() as f64;
        self.messages.push(bill.messages);
        self.hops.extend(hops.map(u64::from));
        self.latencies.extend(ended.map(|ended| ended - started));
        is_right
    }

    pub fn trace(
        &mut self,
        nodes: &dyn Nodes,
        asker: Address,
        query: String,
        (bill, started): (&Bill, Millis),
        is_right: bool,
    ) {
        let name = |at: Address| format!("node {at} ({})", nodes.label(at));
        let mut steps = bill.trace.clone();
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
        let verdict = match (is_right, bill.answers.is_empty()) {
            (true, _) => "a right answer",
            (false, true) => "no answer",
            (false, false) => "an incomplete or wrong answer",
        };
        self.trace.push(format!("{verdict}, for {} messages", bill.messages));
    }

    pub fn measures(mut self, nodes: &dyn Nodes) -> Result<Measures> {
        ensure!(
            self.count() > 0,
            "no query has an answer; use more nodes or data, or let fewer fail"
        );
        let (mut state, mut load, mut traffic) = (Vec::new(), Vec::new(), Vec::new());
        for sight in nodes.crowd().members().iter().map(|&at| nodes.look_at(at)) {
            state.push(sight.state as u64);
            load.push(sight.held.len() as u64);
            traffic.push(sight.traffic);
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

/// Zero if there are none.
fn mean(values: &[u64]) -> f64 {
    values.iter().sum::<u64>() as f64 / values.len().max(1) as f64
}

/// The largest over the mean.
fn skew(values: &[u64]) -> f64 {
    values.iter().max().filter(|&&most| most > 0).map_or(1.0, |&most| most as f64 / mean(values))
}

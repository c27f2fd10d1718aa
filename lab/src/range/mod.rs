//! Systems that find all keys between two.

mod ordered;
mod pht;
mod proximity;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, ops::RangeInclusive};

use anyhow::{Result, anyhow};
use clap::value_parser;
use rand::RngExt;

use crate::{
    args::number_in,
    harness::{self, Entry, Population, Question, Scenario, Wanted, Workload, World},
    net::{Item, Message, Sent, every},
    parts::index,
    report::Measures,
    route::{baton, ordered::Trees, p_grid, p_tree, skip_graph, skipnet},
    system::System,
};

pub type Range = RangeInclusive<Item>;

pub trait Ranges: System {
    fn new(options: &Options) -> Self;

    /// `keys` are in order, and lie close together.
    async fn store(&self, message: Message<Self::Node>, keys: &[Item]) -> Sent;

    /// The nodes that hold keys of the range answer with them.
    async fn range(&self, message: Message<Self::Node>, range: &Range) -> Sent;
}

pub const PLOTTED: &[&str] =
    &["recall", "latency_ms", "messages_mean", "traffic_skew", "load_skew"];

pub const SYSTEMS: &[Entry<Options>] = &[
    Entry { name: "skip-graph", run: run::<skip_graph::SkipGraph> },
    Entry { name: "skipnet", run: run::<skipnet::SkipNet> },
    Entry { name: "p-grid", run: run::<p_grid::PGrid> },
    Entry { name: "p-tree", run: run::<p_tree::PTree> },
    Entry { name: "baton", run: run::<baton::Baton> },
    Entry { name: "pht", run: run::<pht::Pht> },
    Entry { name: "proximity", run: run::<proximity::Proximity> },
];

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Workload")]
pub struct Options {
    /// How many random keys are stored
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub keys: u32,

    /// The mean share of all keys in a range; each is from half to one and a half times that
    #[arg(long, value_name = "SHARE", default_value_t = 0.01, value_parser = number_in(0.000_001, 1.0))]
    pub width: f64,

    #[command(flatten)]
    pub trees: Trees,

    #[command(flatten)]
    pub ring: index::Options,

    #[command(flatten)]
    pub proximity: proximity::Options,
}

fn run<S: Ranges>(scenario: &Scenario, options: &Options) -> Result<Measures> {
    let workload =
        RangeQueries { keys: BTreeSet::new(), count: options.keys, width: options.width };
    harness::run(scenario, Population::default(), S::new(options), workload)
}

struct RangeQueries {
    keys: BTreeSet<Item>,
    count: u32,
    width: f64,
}

impl<S: Ranges> Workload<S> for RangeQueries {
    type Query = Range;
    const WANTED: Wanted = Wanted::All;

    async fn prepare(&mut self, world: &World<S>) -> Result<()> {
        const BATCH: usize = 100;
        const BATCHES_AT_ONCE: usize = 100;
        self.keys = (0..self.count).map(|_| world.random(|rng| rng.random())).collect();
        let keys = Vec::from_iter(self.keys.iter().copied());
        for (turn, batches) in keys.chunks(BATCH * BATCHES_AT_ONCE).enumerate() {
            world.advance("keys", turn, keys.len().div_ceil(BATCH * BATCHES_AT_ONCE));
            let store = |batch| world.system.store(world.start(world.anyone()), batch);
            every(batches.chunks(BATCH).map(store)).await.map_err(|_| anyhow!("a put failed"))?;
        }
        Ok(())
    }

    fn draw(&mut self, world: &World<S>) -> Option<Question<Range>> {
        let factor = world.random(|rng| rng.random_range(0.5..1.5));
        let length = (self.width * factor * Item::MAX as f64) as Item;
        let start = world.random(|rng| rng.random_range(0..=Item::MAX - length));
        let asker = world.anyone();
        let query = start..=start + length;
        let truth: BTreeSet<_> =
            self.keys.range(query.clone()).copied().filter(|&key| !world.is_lost(key)).collect();
        (!truth.is_empty()).then_some(Question { asker, query, truth })
    }

    async fn ask(system: &S, message: Message<S::Node>, range: &Range) -> Sent {
        system.range(message, range).await
    }

    fn describe(_: &S, range: &Range) -> String {
        format!("keys {:016x} to {:016x}", range.start(), range.end())
    }
}

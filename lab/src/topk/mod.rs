//! Systems that find the k rows with the highest weighted sums.

mod bpa;
mod edutella;
mod fd;
mod fd_unstructured;
mod lists;
mod row;
mod ta;
#[cfg(test)]
mod tests;
mod tput;
mod unindexed;

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use clap::value_parser;
use rand::{RngExt, seq::SliceRandom};

use self::{
    lists::DhTop,
    row::{MAX_COLUMNS, Ranking, Row},
    unindexed::AtPeers,
};
use crate::{
    args::{count_in, number_in},
    graph::Shape,
    harness::{self, Entry, Population, Question, Scenario, Wanted, Workload, World},
    net::{Item, Message, Sent},
    parts::index,
    report::Measures,
    search::superpeers,
    system::System,
};

pub trait TopK: System {
    /// Whether rows stay with the nodes that bring them. If not, one node may as well bring all.
    const LEAVES_ROWS_IN_PLACE: bool = false;

    fn new(options: &Options) -> Self;

    /// Adds rows, wherever the system keeps them.
    async fn store(&self, message: Message<Self::Node>, rows: &[Row]) -> Sent;

    /// The asker answers with the best rows.
    async fn top(&self, message: Message<Self::Node>, ranking: &Ranking) -> Sent;

    /// Adds what only this system measures.
    fn measure(&self, _: &mut Measures) {}
}

pub const PLOTTED: &[&str] =
    &["recall", "latency_ms", "messages_mean", "traffic_skew", "hops_mean"];

pub const SYSTEMS: &[Entry<Options>] = &[
    Entry { name: "ta", run: run::<DhTop<ta::Ta>> },
    Entry { name: "bpa", run: run::<DhTop<bpa::Bpa>> },
    Entry { name: "tput", run: run::<DhTop<tput::Tput>> },
    Entry { name: "fd", run: run::<fd::Fd> },
    Entry { name: "fd-unstructured", run: run::<AtPeers<fd_unstructured::FdUnstructured>> },
    Entry { name: "edutella", run: run::<AtPeers<edutella::Edutella>> },
];

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Workload")]
pub struct Options {
    /// How many rows a query wants
    #[arg(short, long, value_name = "N", default_value_t = 10, value_parser = count_in(1, 1000))]
    pub k: usize,

    /// How many rows there are
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = count_in(1, 1_000_000))]
    pub rows: usize,

    /// How many columns are summed, each with a weight from 1 to 10 that the query draws
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = count_in(1, MAX_COLUMNS))]
    pub columns: usize,

    /// The share of each value that a row's columns have in common
    #[arg(long, value_name = "SHARE", default_value_t = 0.9, value_parser = number_in(0.0, 1.0))]
    pub correlation: f64,

    /// fd-unstructured: the most hops of a query
    #[arg(long, help_heading = "Systems", value_name = "HOPS", default_value_t = 12, value_parser = value_parser!(u32).range(1..=1000))]
    pub ttl: u32,

    #[command(flatten)]
    pub ring: index::Options,

    #[command(flatten)]
    pub superpeers: superpeers::Options,

    #[command(flatten)]
    pub shape: Shape,
}

fn run<S: TopK>(scenario: &Scenario, options: &Options) -> Result<Measures> {
    let population = Population { links: options.shape.generate(scenario)?, files: Vec::new() };
    let workload = Rankings { options, rows: Vec::new(), asked: 0 };
    harness::run(scenario, population, S::new(options), workload)
}

struct Rankings<'a> {
    options: &'a Options,
    rows: Vec<Row>,
    asked: u64,
}

impl<S: TopK> Workload<S> for Rankings<'_> {
    type Query = Ranking;
    const WANTED: Wanted = Wanted::All;

    async fn prepare(&mut self, world: &World<S>) -> Result<()> {
        const ROWS_AT_ONCE: usize = 10_000;
        let mut rows = BTreeSet::new();
        while rows.len() < self.options.rows {
            rows.insert(world.random(|rng| Row::random(self.options.correlation, rng)));
        }
        self.rows = Vec::from_iter(rows);
        world.random(|rng| self.rows.shuffle(rng));
        let mut members = world.members().clone();
        if !S::LEAVES_ROWS_IN_PLACE {
            members.truncate(self.rows.len().div_ceil(ROWS_AT_ONCE));
        }
        let start = |turn| self.rows.len() * turn / members.len();
        for (turn, &at) in members.iter().enumerate() {
            world.advance("rows", start(turn), self.rows.len());
            for rows in self.rows[start(turn)..start(turn + 1)].chunks(ROWS_AT_ONCE) {
                let stored = world.system.store(world.start(at), rows).await;
                stored.map_err(|_| anyhow!("a put failed"))?;
            }
        }
        Ok(())
    }

    fn draw(&mut self, world: &World<S>) -> Option<Question<Ranking>> {
        let weights = (0..self.options.columns)
            .map(|_| world.random(|rng| rng.random_range(1..=10)))
            .collect();
        self.asked += 1;
        let asker = world.anyone();
        let query = Ranking { number: self.asked, weights, k: self.options.k };
        let best = query.best(self.rows.iter().copied().filter(|row| !world.is_lost(row.0)));
        let truth: BTreeSet<Item> = best.into_iter().map(|row| row.0).collect();
        (!truth.is_empty()).then_some(Question { asker, query, truth })
    }

    async fn ask(system: &S, message: Message<S::Node>, ranking: &Ranking) -> Sent {
        system.top(message, ranking).await
    }

    fn describe(_: &S, ranking: &Ranking) -> String {
        format!("the top {} by weights {:?}", ranking.k, ranking.weights)
    }

    fn measure(&self, world: &World<S>, measures: &mut Measures) {
        world.system.measure(measures);
    }
}

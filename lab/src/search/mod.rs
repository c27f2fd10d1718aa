//! Unstructured and hybrid systems. Files stay with the peers that share them, and a search finds
//! some of those.

mod aps;
mod central_index;
mod dfs;
mod directed_bfs;
pub mod edutella;
pub mod flood;
mod intelligent;
mod iterative_deepening;
mod local_indices;
mod peer;
mod random_bfs;
mod random_walk;
mod shortcuts;
mod structured_superpeers;
pub mod superpeers;
#[cfg(test)]
mod tests;
mod ultrapeers;
mod workload;

use anyhow::Result;
use clap::value_parser;

pub use self::peer::{Peer, Query, Searching};
use self::{superpeers::Hybrid, workload::Interests};
use crate::{
    args::{count_in, number_in},
    graph::Shape,
    harness::{self, Entry, Population, Scenario},
    net::{Message, Sent},
    report::Measures,
    system::{Everyone, Newcomer},
};

/// A search strategy. Unless it overrides `join` and `leave`, its peers link up as the graph says.
pub trait Search {
    /// What a peer keeps besides its links and files.
    type Memory: Default;

    /// Whether the strategy gets better with use, so that it is trained before it is measured.
    const LEARNS: bool = false;

    fn new(options: &Options) -> Self;

    /// Nodes answer with the addresses of peers that have the file.
    async fn search(&self, message: Message<Peer<Self::Memory>>, query: Query) -> Sent;

    /// The number of entries in a peer's memory, which count towards its state.
    fn entries(_: &Self::Memory) -> usize {
        0
    }

    async fn join(&self, message: Message<Peer<Self::Memory>>, newcomer: &Newcomer) -> Sent {
        peer::connect(&message, &newcomer.neighbours).await;
        Ok(())
    }

    async fn leave(&self, message: Message<Peer<Self::Memory>>) -> Sent {
        peer::disconnect(&message).await;
        Ok(())
    }

    fn check(&self, _: &Everyone<Peer<Self::Memory>>) -> Result<()> {
        Ok(())
    }
}

pub const PLOTTED: &[&str] = &["found", "messages_mean", "latency_ms", "traffic_skew", "recall"];

pub const SYSTEMS: &[Entry<Options>] = &[
    Entry { name: "central-index", run: run::<Hybrid<central_index::Server>> },
    Entry { name: "flood", run: run::<flood::Flood> },
    Entry { name: "dfs", run: run::<dfs::Dfs> },
    Entry { name: "iterative-deepening", run: run::<iterative_deepening::IterativeDeepening> },
    Entry { name: "directed-bfs", run: run::<directed_bfs::DirectedBfs> },
    Entry { name: "intelligent", run: run::<intelligent::Intelligent> },
    Entry { name: "local-indices", run: run::<local_indices::LocalIndices> },
    Entry { name: "random-walk", run: run::<random_walk::RandomWalk> },
    Entry { name: "random-bfs", run: run::<random_bfs::RandomBfs> },
    Entry { name: "aps", run: run::<aps::Aps> },
    Entry { name: "shortcuts", run: run::<shortcuts::Shortcuts> },
    Entry { name: "ultrapeers", run: run::<Hybrid<ultrapeers::Mesh>> },
    Entry { name: "edutella", run: run::<Hybrid<edutella::Hypercube>> },
    Entry { name: "structured-superpeers", run: structured_superpeers::run },
];

#[derive(clap::Args, Clone)]
pub struct Options {
    #[command(flatten)]
    pub workload: workload::Options,

    #[command(flatten)]
    pub shape: Shape,

    /// How far from the asker a flood or a depth-first search goes
    #[arg(long, help_heading = "Systems", value_name = "HOPS", default_value_t = 4, value_parser = value_parser!(u32).range(1..=1000))]
    pub ttl: u32,

    /// directed-bfs, intelligent, random-bfs: the share of its neighbours to which a peer sends a query
    #[arg(long, help_heading = "Systems", value_name = "SHARE", default_value_t = 0.4, value_parser = number_in(0.01, 1.0))]
    pub fanout: f64,

    /// random-walk, aps: the walkers of a query
    #[arg(long, help_heading = "Systems", value_name = "N", default_value_t = 6, value_parser = count_in(1, 1000))]
    pub walkers: usize,

    /// random-walk, aps: the most hops of a walker
    #[arg(long, help_heading = "Systems", value_name = "HOPS", default_value_t = 8, value_parser = count_in(1, 10_000))]
    pub steps: usize,

    #[command(flatten)]
    pub deepening: iterative_deepening::Options,

    #[command(flatten)]
    pub directed: directed_bfs::Options,

    #[command(flatten)]
    pub indices: local_indices::Options,

    #[command(flatten)]
    pub aps: aps::Options,

    #[command(flatten)]
    pub shortcuts: shortcuts::Options,

    #[command(flatten)]
    pub superpeers: superpeers::Options,
}

fn run<S: Search>(scenario: &Scenario, options: &Options) -> Result<Measures> {
    let (workload, files) = Interests::new(&options.workload, scenario)?;
    let population = Population { links: options.shape.generate(scenario)?, files };
    harness::run(scenario, population, Searching { strategy: S::new(options) }, workload)
}

//! Structured overlays, which find the node that holds a key.

pub mod baton;
mod can;
mod chord;
mod chord_simple;
mod hashed;
pub mod ordered;
pub mod p_grid;
pub mod p_tree;
mod pastry;
pub mod skip_graph;
pub mod skipnet;
mod tapestry;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use clap::value_parser;
use rand::RngExt;
use rand_distr::Zipf;

use crate::{
    args::number_in,
    harness::{self, Entry, Population, Question, Scenario, Wanted, Workload, World},
    net::{Item, Message, Sent, every},
    parts::dht::MAX_REPLICAS,
    report::Measures,
    system::System,
};

pub trait Overlay: System {
    fn new(options: &Options) -> Self;

    async fn put(&self, message: Message<Self::Node>, key: Item) -> Sent;

    /// A node that holds the key answers with it.
    async fn get(&self, message: Message<Self::Node>, key: Item) -> Sent;

    /// Where the key lies, in the terms of the nodes' labels, for traces. `None` if the key itself
    /// shows that.
    fn place_of(&self, _key: Item) -> Option<String> {
        None
    }
}

pub const PLOTTED: &[&str] = &["found", "hops_mean", "state_mean", "join_messages", "latency_ms"];

pub const SYSTEMS: &[Entry<Options>] = &[
    Entry { name: "chord", run: run::<chord::Chord> },
    Entry { name: "pastry", run: run::<pastry::Pastry> },
    Entry { name: "chord-simple", run: run::<chord_simple::ChordSimple> },
    Entry { name: "tapestry", run: run::<tapestry::Tapestry> },
    Entry { name: "can", run: run::<can::Can> },
    Entry { name: "skip-graph", run: run::<skip_graph::SkipGraph> },
    Entry { name: "skipnet", run: run::<skipnet::SkipNet> },
    Entry { name: "p-grid", run: run::<p_grid::PGrid> },
    Entry { name: "p-tree", run: run::<p_tree::PTree> },
    Entry { name: "baton", run: run::<baton::Baton> },
];

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Workload")]
pub struct Options {
    /// How many random keys are stored
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=1_000_000))]
    pub keys: u32,

    /// How much lookups favour some keys, as the exponent of Zipf's law; 0 favours none
    #[arg(long, value_name = "EXPONENT", default_value_t = 0.0, value_parser = number_in(0.0, 4.0))]
    pub zipf: f64,

    /// chord, pastry, can: copies of each key, at successors or under several hash functions
    #[arg(long, help_heading = "Systems", value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=MAX_REPLICAS))]
    pub replicas: u8,

    #[command(flatten)]
    pub can: can::Options,

    #[command(flatten)]
    pub trees: ordered::Trees,
}

fn run<S: Overlay>(scenario: &Scenario, options: &Options) -> Result<Measures> {
    let lookups = Lookups {
        keys: Vec::new(),
        count: options.keys,
        popularity: Zipf::new(options.keys.into(), options.zipf)?,
    };
    harness::run(scenario, Population::default(), S::new(options), lookups)
}

struct Lookups {
    /// The stored keys, the most popular first.
    keys: Vec<Item>,
    count: u32,
    popularity: Zipf<f64>,
}

impl<S: Overlay> Workload<S> for Lookups {
    type Query = Item;
    const WANTED: Wanted = Wanted::One;

    async fn prepare(&mut self, world: &World<S>) -> Result<()> {
        const PUTS_AT_ONCE: usize = 10_000;
        self.keys = (0..self.count).map(|_| world.random(|rng| rng.random())).collect();
        for (turn, keys) in self.keys.chunks(PUTS_AT_ONCE).enumerate() {
            world.advance("keys", turn * PUTS_AT_ONCE, self.keys.len());
            let put = |&key| world.system.put(world.start(world.anyone()), key);
            every(keys.iter().map(put)).await.map_err(|_| anyhow!("a put failed"))?;
        }
        Ok(())
    }

    fn draw(&mut self, world: &World<S>) -> Option<Question<Item>> {
        let rank = world.random(|rng| rng.sample(self.popularity)) as usize;
        let key = self.keys[rank - 1];
        let question = Question { asker: world.anyone(), query: key, truth: BTreeSet::from([key]) };
        (!world.is_lost(key)).then_some(question)
    }

    async fn ask(system: &S, message: Message<S::Node>, key: &Item) -> Sent {
        system.get(message, *key).await
    }

    fn describe(system: &S, &key: &Item) -> String {
        match system.place_of(key) {
            Some(place) => format!("key {key:016x}, at {place}"),
            None => format!("key {key:016x}"),
        }
    }
}

/// Ends a lookup that has come to the key's owner.
async fn answer_if_held<N>(
    message: &Message<N>,
    key: Item,
    holds: impl FnOnce(&mut N) -> bool,
) -> Sent {
    let items = if message.here(holds) { vec![key] } else { Vec::new() };
    message.answer(items).await.map(drop)
}

//! Iterative deepening: floods of growing depth, until one brings an answer. A peer that has seen
//! the query only passes it on. What is near costs little, and what is far takes longer.
//!
//! Yang and Garcia-Molina, "Improving search in peer-to-peer networks", 2002.
//!
//! Simplified: one hit satisfies, and the query is sent again whole and not frozen at the edge.

use clap::value_parser;
use futures::future::join;

use super::{
    Peer, Query, Search,
    flood::{Flooding, PlainFlooding},
};
use crate::net::{
    MAX_LATENCY, Message, Sent,
    clock::{self, Millis},
};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Systems")]
#[group(id = "iterative-deepening")]
pub struct Options {
    /// iterative-deepening: how much deeper each flood goes
    #[arg(long, value_name = "HOPS", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1000))]
    pub deepen_by: u32,
}

pub struct IterativeDeepening {
    ttl: u32,
    step: u32,
}

impl Search for IterativeDeepening {
    type Memory = ();

    fn new(options: &super::Options) -> Self {
        Self { ttl: options.ttl, step: options.deepening.deepen_by }
    }

    async fn search(&self, message: Message<Peer<()>>, query: Query) -> Sent {
        let mut depth = 0;
        while depth < self.ttl && !message.has_answer() {
            depth = self.ttl.min(depth + self.step);
            let timeout = Millis::from(depth + 1) * MAX_LATENCY;
            join(PlainFlooding.flood(message.clone(), query, depth), clock::sleep(timeout)).await;
        }
        Ok(())
    }
}

//! Directed BFS: the asker sends a query only to the neighbours with the best record, and from
//! there it floods.
//!
//! Yang and Garcia-Molina, "Improving search in peer-to-peer networks", 2002.
//!
//! Simplified: a record is the mean over all queries so far. The network has no queues, so the
//! asker asks each neighbour how many queries it has got, and takes that as its queue.

use std::collections::BTreeMap;

use clap::ValueEnum;

use super::{
    Peer, Query, Search,
    flood::{Flooding, fan_out},
};
use crate::net::{
    Address, Item, Message, Sent, all,
    clock::{self, Millis},
};

/// Each neighbour gets this many queries before it is judged.
const TRIALS: u32 = 10;

#[derive(Clone, Copy, ValueEnum)]
pub enum Merit {
    /// The most results
    Results,
    /// Results from the fewest hops away
    Hops,
    /// The quickest results
    Latency,
    /// The least load
    Queue,
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Systems")]
#[group(id = "directed-bfs")]
pub struct Options {
    /// directed-bfs: what makes a neighbour the best
    #[arg(long, value_name = "MERIT", default_value = "results", ignore_case = true)]
    pub best_by: Merit,
}

pub struct DirectedBfs {
    ttl: u32,
    fanout: f64,
    merit: Merit,
}

/// Sums over the queries that were sent to a neighbour, and their results.
#[derive(Clone, Copy, Default)]
pub struct Record {
    queries: u32,
    results: u32,
    hops: u32,
    latency: Millis,
}

type Records = BTreeMap<Address, Record>;

/// The part of a search that goes through one neighbour.
struct ViaNeighbour {
    neighbour: Address,
    started: Millis,
}

impl Flooding<Records> for ViaNeighbour {
    fn targets(
        &self,
        _: &Peer<Records>,
        _: Query,
        others: Vec<Address>,
        depth: u32,
    ) -> Vec<Address> {
        if depth == 0 { vec![self.neighbour] } else { others }
    }

    async fn reply(&self, message: Message<Peer<Records>>, _: Query, hits: Vec<Item>) -> Sent {
        let at_asker = message.answer(hits).await?;
        at_asker.here(|asker| {
            let record = asker.memory.entry(self.neighbour).or_default();
            record.results += 1;
            record.hops += message.hops();
            record.latency += clock::now() - self.started;
        });
        Ok(())
    }
}

impl DirectedBfs {
    /// Rates a neighbour by the chosen merit: the lower, the better.
    async fn cost(&self, message: &Message<Peer<Records>>, neighbour: Address) -> f64 {
        let record = message.here(|peer| peer.memory.get(&neighbour).copied().unwrap_or_default());
        let per_result =
            |sum: f64| if record.results == 0 { f64::MAX } else { sum / f64::from(record.results) };
        match self.merit {
            Merit::Queue => {
                message.ask(neighbour, |peer| peer.received as f64).await.unwrap_or(f64::MAX)
            }
            _ if record.queries < TRIALS => f64::MIN,
            Merit::Results => -f64::from(record.results) / f64::from(record.queries),
            Merit::Hops => per_result(record.hops.into()),
            Merit::Latency => per_result(record.latency as f64),
        }
    }
}

impl Search for DirectedBfs {
    type Memory = Records;
    const LEARNS: bool = true;

    fn new(options: &super::Options) -> Self {
        Self { ttl: options.ttl, fanout: options.fanout, merit: options.directed.best_by }
    }

    fn entries(records: &Records) -> usize {
        records.len()
    }

    async fn search(&self, message: Message<Peer<Records>>, query: Query) -> Sent {
        let neighbours = clock::shuffled(message.here(|peer| peer.neighbours.clone()));
        let costs = all(neighbours.iter().map(|&neighbour| self.cost(&message, neighbour))).await;
        let mut ranked: Vec<_> = costs.into_iter().zip(neighbours).collect();
        ranked.sort_by(|one, other| one.0.total_cmp(&other.0));
        ranked.truncate(fan_out(self.fanout, ranked.len()));
        let search = async |(_, neighbour)| {
            message.here(|peer| peer.memory.entry(neighbour).or_default().queries += 1);
            let flooding = ViaNeighbour { neighbour, started: clock::now() };
            flooding.flood(message.clone(), query, self.ttl).await;
        };
        all(ranked.into_iter().map(search)).await;
        Ok(())
    }
}

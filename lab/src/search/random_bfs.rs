//! A flood in which each peer passes the query to a random share of its neighbours.
//!
//! Kalogeraki, Gunopulos and Zeinalipour-Yazti, "A local search mechanism for peer-to-peer
//! networks", 2002: its modified random BFS. It is simplified as `flood` is.

use super::{
    Options, Peer, Query, Search,
    flood::{Flooding, fan_out},
};
use crate::net::{Address, Message, Sent, clock};

pub struct RandomBfs {
    ttl: u32,
    fanout: f64,
}

impl Flooding<()> for RandomBfs {
    fn targets(&self, _: &Peer<()>, _: Query, others: Vec<Address>, _: u32) -> Vec<Address> {
        let mut targets = clock::shuffled(others);
        targets.truncate(fan_out(self.fanout, targets.len()));
        targets
    }
}

impl Search for RandomBfs {
    type Memory = ();

    fn new(options: &Options) -> Self {
        Self { ttl: options.ttl, fanout: options.fanout }
    }

    async fn search(&self, message: Message<Peer<()>>, query: Query) -> Sent {
        self.flood(message, query, self.ttl).await;
        Ok(())
    }
}

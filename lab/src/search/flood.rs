//! Flooding: each peer passes a query to all its other neighbours, until its TTL is spent.
//!
//! The Gnutella protocol, version 0.4, 2000.
//!
//! Simplified: hits go straight to the asker. A peer passes a query on again if a later copy has
//! more TTL left, since otherwise a fast detour would cut off peers that are within reach.

use std::marker::PhantomData;

use super::{
    Options, Peer, Query, Search,
    peer::{Arrival, Visit},
};
use crate::net::{Address, Item, Message, Sent, spread};

/// A flood needs no memory. `M` is that of other protocols that run on the same peers.
pub struct Flood<M = ()> {
    ttl: u32,
    memory: PhantomData<M>,
}

impl<M> Flood<M> {
    pub fn with_ttl(ttl: u32) -> Self {
        Self { ttl, memory: PhantomData }
    }
}

impl<M: Default> Search for Flood<M> {
    type Memory = M;

    fn new(options: &Options) -> Self {
        Self::with_ttl(options.ttl)
    }

    async fn search(&self, message: Message<Peer<M>>, query: Query) -> Sent {
        PlainFlooding.flood(message, query, self.ttl).await;
        Ok(())
    }
}

pub struct PlainFlooding;

impl<M> Flooding<M> for PlainFlooding {}

enum Branch {
    Copy { to: Address, depth: u32 },
    Hits(Vec<Item>),
}

/// A flood, and the points at which other strategies depart from it.
pub trait Flooding<M> {
    /// Which of `others` get the query from a peer at this depth.
    fn targets(&self, _: &Peer<M>, _: Query, others: Vec<Address>, _depth: u32) -> Vec<Address> {
        others
    }

    /// What a peer answers. A peer may be asked again when a better copy comes.
    fn hits(&self, peer: &mut Peer<M>, query: Query, _depth: u32, is_first: bool) -> Vec<Item> {
        if is_first { peer.hits(query) } else { Vec::new() }
    }

    async fn reply(&self, message: Message<Peer<M>>, _: Query, hits: Vec<Item>) -> Sent {
        message.answer(hits).await.map(drop)
    }

    async fn flood(&self, message: Message<Peer<M>>, query: Query, ttl: u32) {
        let start = Branch::Copy { to: message.at(), depth: 0 };
        spread(vec![(message, start)], async |(mut message, branch): (Message<Peer<M>>, _)| {
            let (to, depth) = match branch {
                Branch::Copy { to, depth } => (to, depth),
                Branch::Hits(hits) => {
                    self.reply(message, query, hits).await?;
                    return Ok(Vec::new());
                }
            };
            let from = message.at();
            message.go(to).await?;
            let branches = message.here(|peer| {
                let is_first = match peer.receive(Visit { query: query.number, ttl, depth, from }) {
                    Arrival::Duplicate if depth > 0 => return Vec::new(),
                    arrival => matches!(arrival, Arrival::First),
                };
                let hits = self.hits(peer, query, depth, is_first);
                let mut branches = Vec::new();
                if depth < ttl {
                    for to in self.targets(peer, query, peer.neighbours_but(from), depth) {
                        branches.push((message.clone(), Branch::Copy { to, depth: depth + 1 }));
                    }
                }
                if !hits.is_empty() {
                    branches.push((message.clone(), Branch::Hits(hits)));
                }
                branches
            });
            Ok(branches)
        })
        .await;
    }
}

/// How many of `count` neighbours make up `share`, rounded up so that there is at least one.
pub fn fan_out(share: f64, count: usize) -> usize {
    (share * count as f64).ceil() as usize
}

//! Flooding: each peer passes a query to all its other neighbours, until its TTL is spent.
//!
//! The Gnutella protocol, version 0.4, 2000.
//!
//! Simplified: hits go straight to the asker. A peer passes a query on again if a later copy has more
//! TTL left, since otherwise a fast detour would cut off peers that are within reach.

use std::marker::PhantomData;

use super::{
    Options, Peer, Query, Search,
    peer::{Arrival, Visit},
};
use crate::net::{Address, Item, Message, Sent, spread};

/// It needs no memory. `M` is for others that run on the same peers.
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
        Plain.flood(message, query, self.ttl).await;
        Ok(())
    }
}

pub struct Plain;

impl<M> Wave<M> for Plain {}

enum Branch {
    Copy { to: Address, depth: u32 },
    Hits(Vec<Item>),
}

/// A flood, and the points at which other strategies depart from it.
pub trait Wave<M> {
    /// Which of `others` get the query from a peer at this depth.
    fn targets(&self, _: &Peer<M>, _: Query, others: Vec<Address>, _depth: u32) -> Vec<Address> {
        others
    }

    /// What a peer answers. It may be asked again when a better copy comes.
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
                    return self.reply(message, query, hits).await.map(|()| Vec::new());
                }
            };
            let from = message.at();
            message.go(to).await?;
            let branches = message.here(|peer| {
                let is_first = match peer.receive(Visit { query: query.number, ttl, depth, from }) {
                    Arrival::Duplicate if depth > 0 => return Vec::new(),
                    arrival => matches!(arrival, Arrival::First),
                };
                let hits =
                    Some(self.hits(peer, query, depth, is_first)).filter(|hits| !hits.is_empty());
                let targets = if depth < ttl {
                    self.targets(peer, query, peer.neighbours_but(from), depth)
                } else {
                    Vec::new()
                };
                let copies = targets.into_iter().map(|to| Branch::Copy { to, depth: depth + 1 });
                copies
                    .chain(hits.map(Branch::Hits))
                    .map(|branch| (message.clone(), branch))
                    .collect()
            });
            Ok(branches)
        })
        .await;
    }
}

/// That share of `count` neighbours, and at least one.
pub fn fan_out(share: f64, count: usize) -> usize {
    (share * count as f64).ceil() as usize
}

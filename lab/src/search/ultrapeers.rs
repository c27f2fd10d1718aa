//! Ultrapeers: super-peers index their clients and flood only among themselves, as in KaZaA and the
//! later Gnutella.
//!
//! Yang and Garcia-Molina, "Designing a super-peer network", 2003.
//!
//! Simplified: any peer may become a super-peer, whatever its bandwidth. A new super-peer finds its
//! links by random walks.

use std::collections::BTreeSet;

use anyhow::ensure;
use rand::seq::IndexedRandom;

use super::{
    Peer, Query,
    flood::Flooding,
    peer,
    superpeers::{Backbone, HybridMessage, Member},
};
use crate::{
    net::{Address, Item, Sent, clock},
    system::Everyone,
};

/// The links that a new super-peer seeks, besides the one to the super-peer that it relieves.
const NEW_LINKS: usize = 2;
const WALK_STEPS: usize = 6;

pub struct Mesh;

impl Flooding<Member<()>> for Mesh {
    fn hits(&self, peer: &mut Peer<Member<()>>, query: Query, _: u32, is_first: bool) -> Vec<Item> {
        if is_first { peer.memory.holders(query.file) } else { Vec::new() }
    }
}

impl Backbone for Mesh {
    type State = ();

    async fn admit(message: &HybridMessage<()>, newcomer: Address) -> Sent {
        let mut walker = message.clone();
        let mut links = BTreeSet::from([message.at()]);
        for _ in 0..NEW_LINKS {
            for _ in 0..WALK_STEPS {
                let next =
                    walker.here(|peer| clock::random(|rng| peer.neighbours.choose(rng).copied()));
                walker.go(next.unwrap_or(walker.at())).await?;
            }
            links.insert(walker.at());
        }
        walker.go(newcomer).await?;
        peer::connect(&walker, &Vec::from_iter(links)).await;
        Ok(())
    }

    /// The leaver's neighbours link up in a chain, so that the mesh does not fall apart.
    async fn resign(message: &HybridMessage<()>) -> Sent<Option<Address>> {
        let neighbours = message.here(|peer| peer.neighbours.clone());
        for &[one, other] in neighbours.array_windows() {
            let mut request = message.clone();
            request.pass(one).await?;
            if !request.here(|peer| peer.neighbours.contains(&other)) {
                peer::connect(&request, &[other]).await;
            }
        }
        peer::disconnect(message).await;
        Ok(neighbours.first().copied())
    }

    async fn search(message: HybridMessage<()>, query: Query, ttl: u32) -> Sent {
        Self.flood(message, query, ttl).await;
        Ok(())
    }

    fn check(superpeers: &Everyone<Peer<Member<()>>>) -> anyhow::Result<()> {
        let mut reached = BTreeSet::new();
        let mut pending = Vec::from_iter(superpeers.keys().next());
        while let Some(address) = pending.pop() {
            let Some(peer) = superpeers.get(address) else { continue };
            if reached.insert(address) {
                pending.extend(&peer.neighbours);
            }
        }
        ensure!(reached.len() == superpeers.len(), "the mesh has fallen apart");
        Ok(())
    }
}

//! Local indices: each peer knows the files of all within r hops, and answers for them. A flood so
//! stops r hops sooner and only some depths process it, but joins and leaves cost more.
//!
//! Yang and Garcia-Molina, "Improving search in peer-to-peer networks", 2002.
//!
//! Simplified: depths are r + 1 apart and not 2r + 1, so that nothing within the TTL is missed. A
//! peer asks its surroundings one by one, where the paper floods them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use clap::value_parser;

use super::{Peer, Query, Search, flood::Flooding, peer};
use crate::{
    net::{Address, Item, Message, Sent, all, every},
    system::{Everyone, Newcomer},
};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Systems")]
#[group(id = "local-indices")]
pub struct Options {
    /// local-indices: how far a peer's index reaches
    #[arg(long, value_name = "HOPS", default_value_t = 1, value_parser = value_parser!(u32).range(1..=3))]
    pub radius: u32,
}

pub struct LocalIndices {
    radius: u32,
    /// The flood's TTL, which is shorter than the search's by the radius.
    ttl: u32,
}

#[derive(Default)]
pub struct Index {
    files: BTreeMap<Address, Vec<Item>>,
    /// The number of the last query that this peer has answered.
    last_answered: u64,
}

impl LocalIndices {
    /// Indexes the peers within the radius afresh, each of which also does `action`. Returns the
    /// peers that are nearer than the radius, since some of their paths lead through this peer.
    async fn reindex(
        &self,
        message: &Message<Peer<Index>>,
        action: impl Fn(&mut Index),
    ) -> Vec<Address> {
        let mut files = BTreeMap::new();
        let mut inner = Vec::new();
        let mut frontier: BTreeSet<_> =
            message.here(|peer| peer.neighbours.iter().copied().collect());
        for distance in 1..=self.radius {
            let describe = |peer: &mut Peer<Index>| {
                action(&mut peer.memory);
                (peer.address, peer.files.clone(), peer.neighbours.clone())
            };
            let requests =
                std::mem::take(&mut frontier).into_iter().map(|other| message.ask(other, describe));
            let replies = all(requests).await;
            for (other, its_files, neighbours) in replies.into_iter().flatten() {
                files.insert(other, its_files);
                if distance < self.radius {
                    inner.push(other);
                }
                frontier.extend(neighbours);
            }
            frontier.retain(|other| *other != message.at() && !files.contains_key(other));
        }
        message.here(|peer| peer.memory.files = files);
        inner
    }

    async fn refresh(&self, message: &Message<Peer<Index>>, peers: Vec<Address>) -> Sent {
        let refresh = async |other| {
            let mut request = message.clone();
            request.pass(other).await?;
            self.reindex(&request, |_| {}).await;
            Ok(())
        };
        every(peers.into_iter().map(refresh)).await
    }
}

impl Flooding<Index> for LocalIndices {
    fn hits(&self, peer: &mut Peer<Index>, query: Query, depth: u32, _: bool) -> Vec<Item> {
        let is_chosen = depth == 0 || (self.ttl - depth).is_multiple_of(self.radius + 1);
        if !is_chosen || peer.memory.last_answered == query.number {
            return Vec::new();
        }
        peer.memory.last_answered = query.number;
        let holders = peer.memory.files.iter().filter(|(_, files)| files.contains(&query.file));
        holders.map(|(&holder, _)| holder as Item).chain(peer.hits(query)).collect()
    }
}

impl Search for LocalIndices {
    type Memory = Index;

    fn new(options: &super::Options) -> Self {
        let radius = options.indices.radius.min(options.ttl);
        Self { radius, ttl: options.ttl - radius }
    }

    fn entries(index: &Index) -> usize {
        index.files.values().map(Vec::len).sum()
    }

    async fn search(&self, message: Message<Peer<Index>>, query: Query) -> Sent {
        self.flood(message, query, self.ttl).await;
        Ok(())
    }

    async fn join(&self, message: Message<Peer<Index>>, newcomer: &Newcomer) -> Sent {
        peer::connect(&message, &newcomer.neighbours).await;
        let add_newcomer = |index: &mut Index| {
            index.files.insert(newcomer.address, newcomer.files.clone());
        };
        let inner = self.reindex(&message, add_newcomer).await;
        self.refresh(&message, inner).await
    }

    async fn leave(&self, message: Message<Peer<Index>>) -> Sent {
        peer::disconnect(&message).await;
        let inner = self.reindex(&message, |index| _ = index.files.remove(&message.at())).await;
        self.refresh(&message, inner).await
    }

    fn check(&self, everyone: &Everyone<Peer<Index>>) -> anyhow::Result<()> {
        for (address, peer) in everyone {
            let mut near = BTreeSet::from([*address]);
            for _ in 0..self.radius {
                near.extend(near.clone().iter().flat_map(|other| &everyone[other].neighbours));
            }
            near.remove(address);
            ensure!(peer.memory.files.keys().eq(&near), "node {address} indexes the wrong peers");
        }
        Ok(())
    }
}

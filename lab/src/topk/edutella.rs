//! Edutella's top-k: the query goes down the hypercube's tree to every peer, and each offers only
//! its best row. A super-peer passes on the best offer, and asks the one that made it for its next.
//! So few rows travel, but each of the k takes a trip down the tree.
//!
//! Balke, Nejdl, Siberski and Thaden, "Progressive distributed top-k retrieval in peer-to-peer
//! networks", 2005.
//!
//! Simplified: super-peers do not remember who had the winners, as no query comes twice.

use futures::{FutureExt, future::LocalBoxFuture};

use super::{
    Options, Ranking, Row,
    unindexed::{Ranker, own_best},
};
use crate::{
    net::{Address, Sent, all},
    search::{
        Peer,
        edutella::{Corners, Hypercube, branches},
        superpeers::{Hybrid, HybridMessage, Member},
    },
};

pub struct Edutella;

/// What one node keeps while the query is open.
struct Source {
    /// The query's message, at this node.
    query: HybridMessage<Corners>,
    /// The node's own rows that it has not offered yet, the best last.
    own: Vec<Row>,
    /// Each child with the row that it offers, unless that has been taken.
    children: Vec<(Source, Option<Row>)>,
}

/// Sends the query to the first of `choices` that is up, which offers its best. A super-peer is
/// told the dimension at which its part of the broadcast begins.
fn open(
    mut query: HybridMessage<Corners>,
    choices: Vec<Address>,
    first: Option<u8>,
    ranking: &Ranking,
) -> LocalBoxFuture<'_, Sent<(Source, Option<Row>)>> {
    async move {
        let parent = query.at();
        query.go_to_first(choices).await?;
        let mut own = query.here(|peer| own_best(peer, ranking));
        own.reverse();
        let mut below = Vec::new();
        if let Some(first) = first {
            query.here(|peer| {
                for (choices, dimension) in branches(&peer.memory.backbone, first) {
                    below.push((choices, Some(dimension)));
                }
                for &client in &peer.memory.clients {
                    if client != peer.address {
                        below.push((vec![client], None));
                    }
                }
            });
        }
        let openings =
            below.into_iter().map(|(choices, first)| open(query.clone(), choices, first, ranking));
        let opened = all(openings).await;
        let children = opened.into_iter().flatten().filter(|(_, offer)| offer.is_some()).collect();
        let mut source = Source { query, own, children };
        let best = source.offer(parent, ranking).await?;
        Ok((source, best))
    }
    .boxed_local()
}

impl Source {
    /// Sends `parent` the best row that it has not had yet.
    async fn offer(&mut self, parent: Address, ranking: &Ranking) -> Sent<Option<Row>> {
        if let Some(place) = self.children.iter().position(|(_, offer)| offer.is_none()) {
            let (child, offer) = &mut self.children[place];
            let mut request = self.query.next_round();
            if request.go(child.query.at()).await.is_ok() {
                *offer = Box::pin(child.offer(self.query.at(), ranking)).await.unwrap_or(None);
            }
            self.children.retain(|(_, offer)| offer.is_some());
        }
        let offers = self.children.iter().filter_map(|(_, offer)| *offer);
        let best = offers.chain(self.own.last().copied()).min_by_key(|&row| ranking.rank(row));
        match self.children.iter_mut().find(|(_, offer)| *offer == best) {
            Some((_, offer)) => *offer = None,
            None => _ = self.own.pop(),
        }
        self.query.tell(parent, |_| {}).await?;
        Ok(best)
    }
}

impl Ranker for Edutella {
    type Network = Hybrid<Hypercube>;

    fn new(options: &Options) -> (Self, Self::Network) {
        (Self, Hybrid::with(&options.superpeers, 0))
    }

    fn heir(peer: &Peer<Member<Corners>>) -> Option<Address> {
        let Member { superpeer, clients, backbone, .. } = &peer.memory;
        let known = [superpeer].into_iter().chain(clients).chain(backbone.neighbours.keys());
        known.copied().find(|&other| other != peer.address)
    }

    async fn top(&self, message: HybridMessage<Corners>, ranking: &Ranking) -> Sent {
        let superpeer = message.here(|peer| peer.memory.superpeer);
        let (mut root, mut next) = open(message.clone(), vec![superpeer], Some(0), ranking).await?;
        let mut rows = Vec::new();
        while let Some(row) = next {
            rows.push(row);
            if rows.len() >= ranking.k {
                break;
            }
            next = root.offer(message.at(), ranking).await?;
        }
        ranking.answer(&message, rows).await
    }
}

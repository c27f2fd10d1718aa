//! Random walks: a few copies of the query each go from neighbour to random neighbour, until they
//! hit or run out of steps. The cost is bounded, and what is rare is seldom found.
//!
//! Lv, Cao, Cohen, Li and Shenker, "Search and replication in unstructured peer-to-peer networks",
//! 2002.
//!
//! Simplified: walkers do not check back with the asker. One turns back only at a dead end.

use rand::seq::IndexedRandom;

use super::{Options, Peer, Query, Search};
use crate::net::{Address, Message, Sent, all, clock};

pub struct RandomWalk {
    pub walkers: usize,
    pub steps: usize,
}

pub struct WalkEnd<M> {
    /// The walker, at the peer where it stopped.
    pub message: Message<Peer<M>>,
    /// The peers that the walker passed before that one.
    pub path: Vec<Address>,
    pub has_hit: bool,
}

impl RandomWalk {
    /// Sends one walker, whose next peer `choose` picks among a peer's choices.
    pub async fn walk<M>(
        &self,
        mut message: Message<Peer<M>>,
        query: Query,
        choose: impl Fn(&mut Peer<M>, &[Address]) -> Option<Address>,
    ) -> WalkEnd<M> {
        let mut path = Vec::new();
        let mut gone = Vec::new();
        for _ in 0..self.steps {
            let at = message.at();
            let from = path.last().copied();
            let next = message.here(|peer| {
                let mut choices = peer.neighbours_but(from.unwrap_or(at));
                choices.retain(|choice| !gone.contains(choice));
                if choices.is_empty() {
                    choices.extend(from);
                }
                choose(peer, &choices)
            });
            let Some(next) = next else { break };
            if message.go(next).await.is_err() {
                gone.push(next);
                continue;
            }
            path.push(at);
            let hits = message.here(|peer| peer.hits(query));
            if !hits.is_empty() {
                let has_hit = message.answer(hits).await.is_ok();
                return WalkEnd { message, path, has_hit };
            }
        }
        WalkEnd { message, path, has_hit: false }
    }
}

impl Search for RandomWalk {
    type Memory = ();

    fn new(options: &Options) -> Self {
        Self { walkers: options.walkers, steps: options.steps }
    }

    async fn search(&self, message: Message<Peer<()>>, query: Query) -> Sent {
        let any = |_: &mut Peer<()>, choices: &[Address]| {
            clock::random(|rng| choices.choose(rng).copied())
        };
        all((0..self.walkers).map(|_| self.walk(message.clone(), query, any))).await;
        Ok(())
    }
}

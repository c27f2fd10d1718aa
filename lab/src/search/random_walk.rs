//! Random walks: a few copies of the query each go from neighbour to random neighbour, until they hit
//! or run out of steps. The cost is bounded, and what is rare is seldom found.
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

impl RandomWalk {
    /// `choose` picks the next peer among a peer's choices. Gives the message where the walk ended, the
    /// peers that it passed, and whether it hit.
    pub async fn walk<M>(
        &self,
        mut message: Message<Peer<M>>,
        query: Query,
        choose: impl Fn(&mut Peer<M>, &[Address]) -> Option<Address>,
    ) -> (Message<Peer<M>>, Vec<Address>, bool) {
        let (mut path, mut gone) = (Vec::new(), Vec::new());
        for _ in 0..self.steps {
            let (at, from) = (message.at(), path.last().copied());
            let next = message.here(|peer| {
                let mut choices = peer.neighbours_but(from.unwrap_or(at));
                choices.retain(|choice| !gone.contains(choice));
                choices.extend(from.filter(|_| choices.is_empty()));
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
                return (message, path, has_hit);
            }
        }
        (message, path, false)
    }
}

impl Search for RandomWalk {
    type Memory = ();

    fn new(options: &Options) -> Self {
        Self { walkers: options.walkers, steps: options.steps }
    }

    async fn search(&self, message: Message<Peer<()>>, query: Query) -> Sent {
        let any = |_: &mut Peer<()>, choices: &[Address]| {
            clock::random(|dice| choices.choose(dice).copied())
        };
        all((0..self.walkers).map(|_| self.walk(message.clone(), query, any))).await;
        Ok(())
    }
}

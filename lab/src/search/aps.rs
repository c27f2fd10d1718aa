//! Adaptive Probabilistic Search: walkers whose steps follow odds that each peer keeps for each
//! file and neighbour. A peer changes the odds as a walker passes, as if it knew the outcome, and
//! only if it guessed wrong does a message come back along the walk.
//!
//! Tsoumakos and Roussopoulos, "Adaptive probabilistic search for peer-to-peer networks", 2003.
//!
//! Simplified: odds are multiplied and not added to, and walkers that meet both go on.

use std::collections::BTreeMap;

use clap::ValueEnum;
use rand::seq::IndexedRandom;

use super::{
    Peer, Query, Search,
    random_walk::{RandomWalk, WalkEnd},
};
use crate::net::{Address, Item, Message, Sent, all, clock};

/// A walk that hits multiplies the odds of each of its steps by this.
const REWARD: f64 = 4.0;
/// A walk that misses multiplies the odds of each of its steps by this.
const PENALTY: f64 = 0.7;
/// Odds stay within this factor of even, so that a peer can change its mind.
const MAX_ODDS: f64 = 256.0;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Policy {
    /// Expects a hit, and corrects after a miss
    Optimistic,
    /// Expects a miss, and corrects after a hit
    Pessimistic,
    /// Expects what the asker's walkers for the file have mostly had
    Swapping,
    /// As pessimistic, and steps nearer to the hit gain more
    Weighted,
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Systems")]
#[group(id = "aps")]
pub struct Options {
    /// aps: how odds are changed
    #[arg(long, value_name = "POLICY", default_value = "swapping", ignore_case = true)]
    pub policy: Policy,
}

pub struct Aps {
    walk: RandomWalk,
    policy: Policy,
}

#[derive(Default)]
pub struct Odds {
    /// The odds of each file and neighbour. Missing odds are even.
    steps: BTreeMap<(Item, Address), f64>,
    /// At an asker: its walkers' hits less their misses.
    balance: BTreeMap<Item, i64>,
}

impl Odds {
    fn of(&self, file: Item, neighbour: Address) -> f64 {
        self.steps.get(&(file, neighbour)).copied().unwrap_or(1.0)
    }

    fn scale(&mut self, file: Item, neighbour: Address, factor: f64) {
        let odds = self.of(file, neighbour) * factor;
        self.steps.insert((file, neighbour), odds.clamp(1.0 / MAX_ODDS, MAX_ODDS));
    }
}

impl Aps {
    async fn walk(&self, message: Message<Peer<Odds>>, query: Query, expects_hit: bool) -> Sent {
        let file = query.file;
        let factor = |has_hit| if has_hit { REWARD } else { PENALTY };
        // A walker counts as what is expected, until a correction says otherwise.
        let count = |peer: &mut Peer<Odds>, weight: i64| {
            if self.policy == Policy::Swapping {
                *peer.memory.balance.entry(file).or_default() +=
                    if expects_hit { weight } else { -weight };
            }
        };
        message.here(|asker| count(asker, 1));
        let choose = |peer: &mut Peer<Odds>, choices: &[Address]| {
            let odds = |&choice: &Address| peer.memory.of(file, choice);
            let next = *clock::random(|rng| choices.choose_weighted(rng, odds)).ok()?;
            peer.memory.scale(file, next, factor(expects_hit));
            Some(next)
        };
        let WalkEnd { mut message, path, has_hit } = self.walk.walk(message, query, choose).await;
        if has_hit == expects_hit {
            return Ok(());
        }
        for (distance, at) in (1..).zip(path.into_iter().rev()) {
            let next = message.at();
            message.pass(at).await?;
            let nearness =
                if self.policy == Policy::Weighted { 0.5 + 2.0 / f64::from(distance) } else { 1.0 };
            message.here(|peer| {
                peer.memory.scale(file, next, nearness * factor(has_hit) / factor(expects_hit))
            });
        }
        message.here(|asker| count(asker, -2));
        Ok(())
    }
}

impl Search for Aps {
    type Memory = Odds;
    const LEARNS: bool = true;

    fn new(options: &super::Options) -> Self {
        Self { walk: RandomWalk::new(options), policy: options.aps.policy }
    }

    fn entries(odds: &Odds) -> usize {
        odds.steps.len() + odds.balance.len()
    }

    async fn search(&self, message: Message<Peer<Odds>>, query: Query) -> Sent {
        let mostly_hits = message.here(|asker| {
            asker.memory.balance.get(&query.file).is_some_and(|&balance| balance > 0)
        });
        let expects_hit = self.policy == Policy::Optimistic || mostly_hits;
        all((0..self.walk.walkers).map(|_| self.walk(message.clone(), query, expects_hit))).await;
        Ok(())
    }
}

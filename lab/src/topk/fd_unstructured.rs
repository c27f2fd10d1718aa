//! FD over an unstructured graph. The query floods with a TTL, and a peer's parent is the neighbour
//! from which it came first. Each peer waits for its children, the less the deeper it is, and then
//! sends up the best k scores that it has. The asker fetches the winners from their holders.
//!
//! Akbarinia, Pacitti and Valduriez, "Reducing network traffic in unstructured P2P systems using
//! top-k queries", 2006.
//!
//! Simplified: it is the basic algorithm, without the strategies that save copies of the query.
//! Scores that come too late, or whose way up has gone, are lost.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Options, Ranking,
    unindexed::{Ranker, own_best},
};
use crate::{
    net::{
        Address, Failed, MAX_LATENCY, Message, Sent, all,
        clock::{self, Millis},
        spread,
    },
    search::{Peer, flood::Flood},
};

pub struct FdUnstructured {
    ttl: u32,
}

/// For each query that a peer has seen, the scores that it has so far, with their holders.
type Lists = BTreeMap<u64, Vec<(u32, Address)>>;

enum Branch {
    Copy { to: Address, ttl: u32 },
    Report { parent: Address, ttl: u32 },
}

/// Keeps the best `k` scores. Rows that tie with the k-th stay, since a score does not tell them
/// apart.
fn keep_best(scores: &mut Vec<(u32, Address)>, k: usize) {
    scores.sort_by(|one, other| other.cmp(one));
    let kth_score = scores.get(k - 1).map_or(0, |&(score, _)| score);
    scores.retain(|&(score, _)| score >= kth_score);
}

impl Ranker for FdUnstructured {
    type Network = Flood<Lists>;

    fn new(options: &Options) -> (Self, Self::Network) {
        (Self { ttl: options.ttl }, Flood::with_ttl(options.ttl))
    }

    fn heir(peer: &Peer<Lists>) -> Option<Address> {
        peer.neighbours.first().copied()
    }

    async fn top(&self, message: Message<Peer<Lists>>, ranking: &Ranking) -> Sent {
        let start = Branch::Copy { to: message.at(), ttl: self.ttl };
        spread(vec![(message, start)], async |(mut message, branch): (Message<Peer<Lists>>, _)| {
            match branch {
                Branch::Copy { to, ttl } => {
                    let parent = message.at();
                    message.go(to).await?;
                    let branches = message.here(|peer| receive(peer, ranking, parent, ttl));
                    Ok(branches.into_iter().map(|branch| (message.clone(), branch)).collect())
                }
                Branch::Report { parent, ttl } => {
                    report(&message, ranking, parent, ttl).await?;
                    Ok(Vec::new())
                }
            }
        })
        .await;
        Ok(())
    }
}

fn receive(peer: &mut Peer<Lists>, ranking: &Ranking, parent: Address, ttl: u32) -> Vec<Branch> {
    if peer.memory.contains_key(&ranking.number) {
        return Vec::new();
    }
    let own = own_best(peer, ranking).into_iter().map(|row| (ranking.score(row), peer.address));
    peer.memory.insert(ranking.number, own.collect());
    let mut branches = Vec::new();
    if ttl > 0 {
        for to in peer.neighbours_but(parent) {
            branches.push(Branch::Copy { to, ttl: ttl - 1 });
        }
    }
    branches.push(Branch::Report { parent, ttl });
    branches
}

async fn report(
    message: &Message<Peer<Lists>>,
    ranking: &Ranking,
    parent: Address,
    ttl: u32,
) -> Sent {
    // The wait is long enough for a hop down and a hop up at each level below.
    clock::sleep(Millis::from(ttl) * 2 * MAX_LATENCY).await;
    let scores = message.here(|peer| peer.memory.get_mut(&ranking.number).map(std::mem::take));
    let mut scores = scores.ok_or(Failed)?;
    if !message.is_alive() {
        return Err(Failed);
    }
    keep_best(&mut scores, ranking.k);
    if parent != message.at() {
        return message
            .tell(parent, |peer| peer.memory.entry(ranking.number).or_default().extend(scores))
            .await;
    }
    let holders: BTreeSet<_> = scores.into_iter().map(|(_, holder)| holder).collect();
    let fetch = |holder| message.ask(holder, |peer| own_best(peer, ranking));
    let winners = all(holders.into_iter().map(fetch)).await;
    ranking.answer(message, winners.into_iter().flatten().flatten()).await
}

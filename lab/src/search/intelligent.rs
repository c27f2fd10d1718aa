//! Intelligent search: hits go back the way that the query came, and each peer notes which
//! neighbour brought them. It sends later queries to those that answered similar ones.
//!
//! Kalogeraki, Gunopulos and Zeinalipour-Yazti, "A local search mechanism for peer-to-peer
//! networks", 2002.
//!
//! Simplified: a query has two words, a topic and a title. The random neighbour that the paper adds
//! takes one of the places here, so that the fan-out is that of `random-bfs`.

use std::collections::VecDeque;

use super::{
    Options, Peer, Query, Search,
    flood::{Flooding, fan_out},
    peer::topic,
};
use crate::net::{Address, Failed, Item, Message, Sent, clock};

const PROFILE_ENTRIES: usize = 128;
/// The cosine of two queries that share one word of two, to a power that favours closer ones.
const SAME_TOPIC: f64 = 0.5 * 0.5 * 0.5 * 0.5;

/// The files that were found of late, and through which neighbour.
type Profile = VecDeque<(Item, Address)>;

pub struct Intelligent {
    ttl: u32,
    fanout: f64,
}

fn similarity(one: Item, other: Item) -> f64 {
    if one == other {
        1.0
    } else if topic(one) == topic(other) {
        SAME_TOPIC
    } else {
        0.0
    }
}

impl Flooding<Profile> for Intelligent {
    fn targets(
        &self,
        peer: &Peer<Profile>,
        query: Query,
        others: Vec<Address>,
        _: u32,
    ) -> Vec<Address> {
        let relevance = |neighbour| -> f64 {
            let answered = peer.memory.iter().filter(|&&(_, through)| through == neighbour);
            answered.fold(0.0, |sum, &(file, _)| sum + similarity(file, query.file))
        };
        let count = fan_out(self.fanout, others.len());
        let mut ranked: Vec<_> =
            clock::shuffled(others).into_iter().map(|other| (relevance(other), other)).collect();
        ranked.sort_by(|one, other| other.0.total_cmp(&one.0));
        // The last of several places goes to a random neighbour.
        let by_relevance = if count > 1 { count - 1 } else { count };
        let rest = ranked.split_off(by_relevance.min(ranked.len()));
        ranked.extend(clock::shuffled(rest));
        ranked.into_iter().take(count).map(|(_, other)| other).collect()
    }

    async fn reply(
        &self,
        mut message: Message<Peer<Profile>>,
        query: Query,
        hits: Vec<Item>,
    ) -> Sent {
        while message.at() != message.origin() {
            let through = message.at();
            let visit = message.here(|peer| peer.visit).ok_or(Failed)?;
            message.pass(visit.from).await?;
            message.here(|peer| {
                peer.memory.retain(|&entry| entry != (query.file, through));
                peer.memory.push_front((query.file, through));
                peer.memory.truncate(PROFILE_ENTRIES);
            });
        }
        message.answer(hits).await.map(drop)
    }
}

impl Search for Intelligent {
    type Memory = Profile;
    const LEARNS: bool = true;

    fn new(options: &Options) -> Self {
        Self { ttl: options.ttl, fanout: options.fanout }
    }

    fn entries(profile: &Profile) -> usize {
        profile.len()
    }

    async fn search(&self, message: Message<Peer<Profile>>, query: Query) -> Sent {
        self.flood(message, query, self.ttl).await;
        Ok(())
    }
}

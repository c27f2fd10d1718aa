//! Depth-first search: one message goes as deep as its TTL allows, turns back where it has been
//! before, and stops at the first hit. It spends little on what is common, and takes long.
//! A peer that it first reaches by a detour is not tried again, so it misses some within the TTL.
//!
//! Clarke, Sandberg, Wiley and Hong, "Freenet", 2001.
//!
//! Simplified: neighbours are tried in random order and not by their keys, and files are not cached
//! on the way back.

use super::{
    Options, Peer, Query, Search,
    peer::{Arrival, Visit},
};
use crate::net::{Address, Message, Sent, clock};

pub struct Dfs {
    ttl: u32,
}

impl Search for Dfs {
    type Memory = ();

    fn new(options: &Options) -> Self {
        Self { ttl: options.ttl }
    }

    async fn search(&self, mut message: Message<Peer<()>>, query: Query) -> Sent {
        // The peers on the way, each with the neighbours that it has yet to try.
        let mut path: Vec<(Address, Vec<Address>)> = Vec::new();
        let mut from = message.at();
        loop {
            let visit =
                Visit { query: query.number, ttl: self.ttl, depth: path.len() as u32, from };
            let untried = message.here(|peer| match peer.receive(visit) {
                Arrival::First if visit.depth < self.ttl => peer.neighbours_but(from),
                _ => Vec::new(),
            });
            let hits = message.here(|peer| peer.hits(query));
            if !hits.is_empty() {
                return message.answer(hits).await.map(drop);
            }
            path.push((message.at(), clock::shuffled(untried)));
            'backtrack: loop {
                let Some((at, untried)) = path.last_mut() else { return Ok(()) };
                from = *at;
                message.go(from).await?;
                while let Some(next) = untried.pop() {
                    if message.go(next).await.is_ok() {
                        break 'backtrack;
                    }
                }
                path.pop();
            }
        }
    }
}

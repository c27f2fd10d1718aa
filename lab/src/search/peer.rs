//! A peer of an unstructured network, and its links.

use anyhow::ensure;

use super::Search;
use crate::{
    net::{Address, Item, Message, Sent},
    system::{Everyone, Newcomer, System},
};

#[derive(Clone, Copy)]
pub struct Query {
    /// A number that no other query has.
    pub number: u64,
    pub file: Item,
}

/// Like a keyword, the upper half of a file's name tells what it is about.
pub fn file(topic: u32, title: u32) -> Item {
    Item::from(topic) << 32 | Item::from(title)
}

pub fn topic(file: Item) -> u32 {
    (file >> 32) as u32
}

pub struct Peer<M> {
    pub address: Address,
    pub neighbours: Vec<Address>,
    pub files: Vec<Item>,
    /// The peer's part of the table, for top-k.
    pub rows: Vec<Item>,
    /// The last query that came here. Queries take turns, so no earlier one matters.
    pub visit: Option<Visit>,
    /// How many copies of queries the peer has received.
    pub received: u64,
    pub memory: M,
}

#[derive(Clone, Copy)]
pub struct Visit {
    pub query: u64,
    /// The TTL with which the copy set out, and how much of that it had used.
    pub ttl: u32,
    pub depth: u32,
    pub from: Address,
}

pub enum Arrival {
    First,
    /// This copy may go further than any before it.
    Better,
    Duplicate,
}

impl<M> Peer<M> {
    /// The peer's own address, if it has the file.
    pub fn hits(&self, query: Query) -> Vec<Item> {
        if self.files.contains(&query.file) { vec![self.address as Item] } else { Vec::new() }
    }

    pub fn neighbours_but(&self, sender: Address) -> Vec<Address> {
        self.neighbours.iter().copied().filter(|&neighbour| neighbour != sender).collect()
    }

    pub fn receive(&mut self, visit: Visit) -> Arrival {
        self.received += 1;
        let arrival = match self.visit.filter(|last| last.query == visit.query) {
            None => Arrival::First,
            Some(last) if last.ttl - last.depth < visit.ttl - visit.depth => Arrival::Better,
            Some(_) => return Arrival::Duplicate,
        };
        self.visit = Some(visit);
        arrival
    }
}

pub async fn connect<M>(message: &Message<Peer<M>>, others: &[Address]) {
    let me = message.at();
    message.here(|peer| peer.neighbours.extend(others));
    message.tell_all(others.iter().copied(), |peer| peer.neighbours.push(me)).await;
}

pub async fn disconnect<M>(message: &Message<Peer<M>>) {
    let me = message.at();
    let neighbours = message.here(|peer| peer.neighbours.clone());
    message.tell_all(neighbours, |peer| peer.neighbours.retain(|&other| other != me)).await;
}

/// A strategy as a system.
pub struct Searching<S> {
    pub strategy: S,
}

impl<S: Search> System for Searching<S> {
    type Node = Peer<S::Memory>;

    fn node(&self, newcomer: &Newcomer) -> Self::Node {
        Peer {
            address: newcomer.address,
            neighbours: Vec::new(),
            files: newcomer.files.clone(),
            rows: Vec::new(),
            visit: None,
            received: 0,
            memory: S::Memory::default(),
        }
    }

    async fn join(&self, message: Message<Self::Node>, newcomer: &Newcomer) -> Sent {
        self.strategy.join(message, newcomer).await
    }

    async fn leave(&self, message: Message<Self::Node>) -> Sent {
        self.strategy.leave(message).await
    }

    fn state(peer: &Self::Node) -> usize {
        peer.neighbours.len() + S::entries(&peer.memory)
    }

    fn held(peer: &Self::Node) -> Vec<Item> {
        peer.files.clone()
    }

    fn label(peer: &Self::Node) -> String {
        format!("state {}", Self::state(peer))
    }

    fn check(&self, everyone: &Everyone<Self::Node>) -> anyhow::Result<()> {
        for (address, peer) in everyone {
            let links_back =
                |other| everyone.get(other).is_some_and(|other| other.neighbours.contains(address));
            ensure!(
                peer.neighbours.iter().all(links_back),
                "node {address} has a link that is not mutual"
            );
        }
        self.strategy.check(everyone)
    }
}

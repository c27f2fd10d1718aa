//! What the overlays that keep keys in order share. A node owns the keys from its name up to the
//! next node's.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::{
    net::{Address, Item},
    system::Newcomer,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub name: Item,
    pub address: Address,
}

pub const LEFT: usize = 0;
pub const RIGHT: usize = 1;

impl Link {
    pub fn to(newcomer: &Newcomer) -> Self {
        Self { name: newcomer.id, address: newcomer.address }
    }

    /// How far `key` lies after this node, around the ring.
    pub fn distance_to(self, key: Item) -> u64 {
        key.wrapping_sub(self.name)
    }

    /// Whether `key` is this node's, if `next` follows it on a ring.
    pub fn owns(self, next: Link, key: Item) -> bool {
        next == self || self.distance_to(key) < self.distance_to(next.name)
    }
}

/// Their addresses, the one with the least `cost` first.
pub fn best_first(links: impl Iterator<Item = Link>, cost: impl Fn(Link) -> u64) -> Vec<Address> {
    let mut links: Vec<_> = links.collect();
    links.sort_by_key(|&link| cost(link));
    links.dedup();
    links.into_iter().map(|link| link.address).collect()
}

/// Takes out the keys that `moves` chooses.
pub fn take_keys(keys: &mut BTreeSet<Item>, moves: impl Fn(Item) -> bool) -> Vec<Item> {
    keys.extract_if(.., |&key| moves(key)).collect()
}

pub trait InOrder {
    fn me(&self) -> Link;

    fn keys(&self) -> &BTreeSet<Item>;

    fn keys_mut(&mut self) -> &mut BTreeSet<Item>;

    /// All the nodes that it knows.
    fn links(&self) -> impl Iterator<Item = Link>;

    /// Those with names between its own and `key`, the nearest to that first.
    fn links_towards(&self, key: Item) -> Vec<Address> {
        let between = self.me().name.min(key)..=self.me().name.max(key);
        best_first(self.links().filter(|link| between.contains(&link.name)), |link| {
            link.name.abs_diff(key)
        })
    }

    fn state(&self) -> usize {
        self.links().filter(|&link| link != self.me()).collect::<BTreeSet<_>>().len()
    }

    fn held(&self) -> Vec<Item> {
        self.keys().iter().copied().collect()
    }
}

/// `nodes` in the order of their names, each with the one after it on the ring.
pub fn around_ring<'a, N: InOrder>(nodes: impl Iterator<Item = &'a N>) -> Vec<(&'a N, &'a N)> {
    let mut nodes: Vec<_> = nodes.collect();
    nodes.sort_by_key(|node| node.me());
    nodes.iter().copied().zip(nodes.iter().copied().cycle().skip(1)).collect()
}

pub fn check_keys<N: InOrder>(node: &N, owns: impl Fn(Item) -> bool) -> Result<()> {
    ensure!(node.keys().iter().all(|&key| owns(key)), "{:?} holds another's key", node.me());
    Ok(())
}

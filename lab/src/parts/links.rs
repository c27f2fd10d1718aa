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

/// The addresses of `links`, the one with the least `cost` first.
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

/// The links of one node, in which the ordered overlays differ.
pub trait RoutingTable {
    fn me(&self) -> Link;

    /// All the nodes that this one knows.
    fn links(&self) -> impl Iterator<Item = Link>;

    /// The known nodes with names between this node's and `key`, the nearest to `key` first.
    fn links_towards(&self, key: Item) -> Vec<Address> {
        let name = self.me().name;
        let between = name.min(key)..=name.max(key);
        let on_the_way = self.links().filter(|link| between.contains(&link.name));
        best_first(on_the_way, |link| link.name.abs_diff(key))
    }
}

/// A node of any ordered overlay.
#[derive(Clone)]
pub struct OrderedNode<T> {
    pub table: T,
    pub keys: BTreeSet<Item>,
}

impl<T: RoutingTable> OrderedNode<T> {
    pub fn new(table: T) -> Self {
        Self { table, keys: BTreeSet::new() }
    }

    /// The number of other nodes that this one knows.
    pub fn state(&self) -> usize {
        let me = self.table.me();
        let others: BTreeSet<_> = self.table.links().filter(|&link| link != me).collect();
        others.len()
    }

    pub fn held(&self) -> Vec<Item> {
        self.keys.iter().copied().collect()
    }

    pub fn check_keys(&self, owns: impl Fn(Item) -> bool) -> Result<()> {
        ensure!(
            self.keys.iter().all(|&key| owns(key)),
            "{:?} holds another's key",
            self.table.me()
        );
        Ok(())
    }
}

/// `nodes` in the order of their names, each with the one after it on the ring.
pub fn around_ring<'a, T: RoutingTable>(
    nodes: impl Iterator<Item = &'a OrderedNode<T>>,
) -> Vec<(&'a OrderedNode<T>, &'a OrderedNode<T>)> {
    let mut nodes: Vec<_> = nodes.collect();
    nodes.sort_by_key(|node| node.table.me());
    let successors = nodes.iter().copied().cycle().skip(1);
    nodes.iter().copied().zip(successors).collect()
}

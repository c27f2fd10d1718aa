//! SkipNet: a ring in the lexicographic order of names, which splits by the bits of a random
//! numeric id into ever smaller rings. A route stays between its ends' names, so traffic within one
//! organisation's names never leaves it.
//!
//! Harvey, Jones, Saroiu, Theimer and Wolman, "SkipNet", 2003.
//!
//! Simplified: names are sixteen letters from a to p, and keys are spelt alike. There are no leaf
//! sets, no tables for proximity, and no repair after a crash. Joins take turns.

use std::collections::BTreeMap;

use anyhow::ensure;
use rand::RngExt;

use super::ordered::{Ordered, Trees};
use crate::{
    net::{Item, Message, Sent, clock},
    parts::links::{LEFT, Link, OrderedNode, RIGHT, RoutingTable, around_ring, take_keys},
    system::{Everyone, Newcomer, System},
};

pub struct SkipNet;

type Node = OrderedNode<Table>;

pub struct Table {
    me: Link,
    /// The random numeric id.
    number: u64,
    /// The node's neighbours in each ring in which it is not alone.
    rings: Vec<[Link; 2]>,
}

impl Table {
    fn neighbour(&self, level: usize, side: usize) -> Link {
        self.rings.get(level).map_or(self.me, |neighbours| neighbours[side])
    }

    /// Rings are entered from the bottom, and left from the top.
    fn set_neighbour(&mut self, level: usize, side: usize, link: Link) {
        self.rings.resize(self.rings.len().max(level + 1), [self.me; 2]);
        self.rings[level][side] = link;
        if link == self.me {
            self.rings.pop_if(|top| top.contains(&self.me));
        }
    }

    fn shared_bits(&self, number: u64) -> usize {
        (self.number ^ number).leading_zeros() as usize
    }

    fn owns(&self, key: Item) -> bool {
        self.me.owns(self.neighbour(0, RIGHT), key)
    }
}

impl RoutingTable for Table {
    fn me(&self) -> Link {
        self.me
    }

    fn links(&self) -> impl Iterator<Item = Link> {
        self.rings.iter().flatten().copied()
    }
}

/// Routes by numeric id: around each ring until a node shares more bits. Returns the last ring's
/// level.
async fn climb(message: &mut Message<Node>, number: u64) -> Sent<usize> {
    let mut level = message.here(|node| node.table.shared_bits(number));
    let mut entrance = message.at();
    loop {
        let next = message.here(|node| node.table.neighbour(level, RIGHT)).address;
        if next == entrance {
            return Ok(level);
        }
        message.go(next).await?;
        let shared = message.here(|node| node.table.shared_bits(number));
        if shared > level {
            level = shared;
            entrance = next;
        }
    }
}

impl System for SkipNet {
    type Node = Node;

    fn node(&self, newcomer: &Newcomer) -> Node {
        let number = clock::random(|rng| rng.random());
        Node::new(Table { me: Link::to(newcomer), number, rings: Vec::new() })
    }

    /// The newcomer finds its neighbours from its top ring down, and only then links itself in.
    async fn join(&self, message: Message<Node>, newcomer: &Newcomer) -> Sent {
        let Some(contact) = newcomer.contact else { return Ok(()) };
        let me = message.here(|node| node.table.me);
        let number = message.here(|node| node.table.number);
        let mut seeker = message.clone();
        seeker.go(contact).await?;
        let mut rings = Vec::new();
        let top_level = climb(&mut seeker, number).await?;
        for level in (0..=top_level).rev() {
            let neighbours = |node: &mut Node| [node.table.me, node.table.neighbour(level, RIGHT)];
            loop {
                let [left, right] = seeker.here(neighbours);
                if left.owns(right, me.name) {
                    rings.insert(0, [left, right]);
                    break;
                }
                seeker.go(right.address).await?;
            }
        }
        seeker.tell(me.address, |node| node.table.rings = rings.clone()).await?;
        for (level, [left, right]) in rings.into_iter().enumerate() {
            let make_room = |node: &mut Node| {
                node.table.set_neighbour(level, RIGHT, me);
                take_keys(&mut node.keys, |key| level == 0 && me.owns(right, key))
            };
            let keys = message.ask(left.address, make_room).await?;
            message.here(|node| node.keys.extend(keys));
            message.tell(right.address, |node| node.table.set_neighbour(level, LEFT, me)).await?;
        }
        Ok(())
    }

    async fn leave(&self, message: Message<Node>) -> Sent {
        let rings = message.here(|node| node.table.rings.clone());
        let mut keys = message.here(|node| node.keys.clone());
        for (level, [left, right]) in rings.into_iter().enumerate().rev() {
            let close_gap = |node: &mut Node| {
                node.table.set_neighbour(level, RIGHT, right);
                if level == 0 {
                    node.keys.append(&mut keys);
                }
            };
            message.tell(left.address, close_gap).await?;
            if left != right {
                message
                    .tell(right.address, |node| node.table.set_neighbour(level, LEFT, left))
                    .await?;
            }
        }
        Ok(())
    }

    fn state(node: &Node) -> usize {
        node.state()
    }

    fn held(node: &Node) -> Vec<Item> {
        node.held()
    }

    fn label(node: &Node) -> String {
        (0..16)
            .rev()
            .map(|digit| char::from(b'a' + (node.table.me.name >> (4 * digit)) as u8 % 16))
            .collect()
    }

    fn check(&self, everyone: &Everyone<Node>) -> anyhow::Result<()> {
        let height = everyone.values().map(|node| node.table.rings.len()).max().unwrap_or(0);
        for level in 0..=height {
            let mut rings = BTreeMap::<_, Vec<_>>::new();
            for &node in everyone.values() {
                rings
                    .entry(node.table.number.unbounded_shr(64 - level as u32))
                    .or_default()
                    .push(node);
            }
            for (node, next) in rings.into_values().flat_map(|ring| around_ring(ring.into_iter())) {
                let is_linked = node.table.neighbour(level, RIGHT) == next.table.me
                    && next.table.neighbour(level, LEFT) == node.table.me;
                ensure!(is_linked, "ring {level} is cut after {:?}", node.table.me);
            }
        }
        everyone.values().try_for_each(|node| node.check_keys(|key| node.table.owns(key)))
    }
}

impl Ordered for SkipNet {
    type Table = Table;

    fn new(_: &Trees) -> Self {
        Self
    }

    async fn route(message: &mut Message<Node>, key: Item) -> Sent {
        let next_hops = |node: &mut Node| {
            if node.table.owns(key) {
                return None;
            }
            let mut hops = node.table.links_towards(key);
            // The owner of a smaller key has a name below that key, so the last hop overshoots.
            if key < node.table.me.name {
                hops.push(node.table.neighbour(0, LEFT).address);
            }
            Some(hops)
        };
        message.follow(next_hops).await
    }
}

//! Skip graph: all nodes form a sorted list, and each list splits by the next bit of a random
//! membership vector into two of the level above. A search takes the longest link that does not
//! overshoot.
//!
//! Aspnes and Shah, "Skip graphs", 2003.
//!
//! Simplified: a list's element is a node with a stretch of keys, and not each key. Joins take
//! turns, and there is no repair after a crash.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use rand::RngExt;

use super::ordered::{Ordered, Trees};
use crate::{
    net::{Item, Message, Sent, clock},
    parts::links::{InOrder, LEFT, Link, RIGHT, check_keys, take_keys},
    system::{Everyone, Newcomer, System},
};

pub struct SkipGraph;

pub struct Node {
    me: Link,
    membership: u64,
    /// The neighbours on each side, up to the last level at which it has any.
    levels: Vec<[Option<Link>; 2]>,
    keys: BTreeSet<Item>,
}

impl Node {
    fn neighbour(&self, level: usize, side: usize) -> Option<Link> {
        self.levels.get(level)?[side]
    }

    fn set_neighbour(&mut self, level: usize, side: usize, link: Option<Link>) {
        self.levels.resize(self.levels.len().max(level + 1), [None; 2]);
        self.levels[level][side] = link;
        while self.levels.pop_if(|top| *top == [None; 2]).is_some() {}
    }

    /// The first node also has the keys below its name.
    fn owns(&self, key: Item) -> bool {
        (self.me.name <= key || self.neighbour(0, LEFT).is_none())
            && self.neighbour(0, RIGHT).is_none_or(|next| key < next.name)
    }
}

impl InOrder for Node {
    fn me(&self) -> Link {
        self.me
    }

    fn keys(&self) -> &BTreeSet<Item> {
        &self.keys
    }

    fn keys_mut(&mut self) -> &mut BTreeSet<Item> {
        &mut self.keys
    }

    fn links(&self) -> impl Iterator<Item = Link> {
        self.levels.iter().flatten().flatten().copied()
    }
}

/// The bits that the members of one list share.
fn list_of(membership: u64, level: usize) -> u64 {
    membership & !u64::MAX.unbounded_shl(level as u32)
}

/// Puts the node at which `message` is between `neighbours`.
async fn link_in(message: &Message<Node>, level: usize, neighbours: [Option<Link>; 2]) -> Sent {
    let me = message.here(|node| node.me);
    for (side, neighbour) in neighbours.into_iter().enumerate() {
        message.here(|node| node.set_neighbour(level, side, neighbour));
    }
    for (side, neighbour) in neighbours.into_iter().enumerate() {
        if let Some(neighbour) = neighbour {
            message
                .tell(neighbour.address, |node| node.set_neighbour(level, 1 - side, Some(me)))
                .await?;
        }
    }
    Ok(())
}

/// Walks the list below `level`, first to one side and then to the other, for a node of the same
/// list above. That one knows the neighbour on the other side.
async fn seek_neighbours(message: &Message<Node>, level: usize) -> Sent<[Option<Link>; 2]> {
    let list = message.here(|node| list_of(node.membership, level));
    for side in [LEFT, RIGHT] {
        let mut seeker = message.clone();
        while let Some(next) = seeker.here(|node| node.neighbour(level - 1, side)) {
            seeker.go(next.address).await?;
            if seeker.here(|node| list_of(node.membership, level)) == list {
                let mut neighbours = [seeker.here(|node| node.neighbour(level, 1 - side)); 2];
                neighbours[side] = Some(next);
                return seeker.pass(message.at()).await.map(|()| neighbours);
            }
        }
        seeker.pass(message.at()).await?;
    }
    Ok([None; 2])
}

impl System for SkipGraph {
    type Node = Node;

    fn node(&self, newcomer: &Newcomer) -> Node {
        let (me, membership) = (Link::to(newcomer), clock::random(|dice| dice.random()));
        Node { me, membership, levels: Vec::new(), keys: BTreeSet::new() }
    }

    async fn join(&self, message: Message<Node>, newcomer: &Newcomer) -> Sent {
        let Some(contact) = newcomer.contact else { return Ok(()) };
        let (mut seeker, name) = (message.clone(), newcomer.id);
        seeker.go(contact).await?;
        Self::route(&mut seeker, name).await?;
        let (mut neighbours, keys) = seeker.here(|host| {
            let host_name = host.me.name;
            if host_name < name {
                (
                    [Some(host.me), host.neighbour(0, RIGHT)],
                    take_keys(&mut host.keys, |key| key >= name),
                )
            } else {
                ([None, Some(host.me)], take_keys(&mut host.keys, |key| key < host_name))
            }
        });
        seeker.tell(message.at(), |node| node.keys.extend(keys)).await?;
        for level in 0..u64::BITS as usize {
            link_in(&message, level, neighbours).await?;
            neighbours = seek_neighbours(&message, level + 1).await?;
            if neighbours == [None; 2] {
                break;
            }
        }
        Ok(())
    }

    async fn leave(&self, message: Message<Node>) -> Sent {
        let (levels, mut keys) = message.here(|node| (node.levels.clone(), node.keys.clone()));
        for (level, neighbours) in levels.into_iter().enumerate().rev() {
            for side in [LEFT, RIGHT] {
                let Some(neighbour) = neighbours[side] else { continue };
                let unlink = |node: &mut Node| {
                    node.set_neighbour(level, 1 - side, neighbours[1 - side]);
                    if level == 0 {
                        node.keys.append(&mut keys);
                    }
                };
                message.tell(neighbour.address, unlink).await?;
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
        format!("{:016x}", node.me.name)
    }

    fn check(&self, everyone: &Everyone<Node>) -> anyhow::Result<()> {
        let mut nodes: Vec<_> = everyone.values().collect();
        nodes.sort_by_key(|node| node.me);
        let height = nodes.iter().map(|node| node.levels.len()).max().unwrap_or(0);
        for level in 0..=height {
            let mut lists = BTreeMap::<_, Vec<_>>::new();
            nodes.iter().for_each(|node| {
                lists.entry(list_of(node.membership, level)).or_default().push(node)
            });
            for list in lists.values() {
                for (place, node) in list.iter().enumerate() {
                    let link = |place| list.get(place).map(|other: &&&&Node| other.me);
                    let right = [link(place.wrapping_sub(1)), link(place + 1)];
                    let held = [LEFT, RIGHT].map(|side| node.neighbour(level, side));
                    ensure!(held == right, "{:?} has wrong links at level {level}", node.me);
                }
            }
        }
        nodes.iter().try_for_each(|&&node| check_keys(node, |key| node.owns(key)))
    }
}

impl Ordered for SkipGraph {
    fn new(_: &Trees) -> Self {
        Self
    }

    async fn route(message: &mut Message<Node>, key: Item) -> Sent {
        let next_hops = |node: &mut Node| {
            let mut hops = node.links_towards(key);
            hops.extend(
                node.neighbour(0, LEFT).filter(|_| key < node.me.name).map(|link| link.address),
            );
            (!node.owns(key)).then_some(hops)
        };
        message.follow(next_hops).await
    }
}

//! Skip graph: all nodes form a sorted list, and each list splits by the next bit of a random
//! membership vector into two of the level above. A search takes the longest link that does not
//! overshoot.
//!
//! Aspnes and Shah, "Skip graphs", 2003.
//!
//! Simplified: a list's element is a node with a stretch of keys, and not each key. Joins take
//! turns, and there is no repair after a crash.

use std::collections::BTreeMap;

use anyhow::ensure;
use rand::RngExt;

use super::ordered::{Ordered, Trees};
use crate::{
    net::{Item, Message, Sent, clock},
    parts::links::{LEFT, Link, OrderedNode, RIGHT, RoutingTable, take_keys},
    system::{Everyone, Newcomer, System},
};

pub struct SkipGraph;

type Node = OrderedNode<Table>;

pub struct Table {
    me: Link,
    membership: u64,
    /// The neighbours on each side, up to the last level at which the node has any.
    levels: Vec<[Option<Link>; 2]>,
}

impl Table {
    fn neighbour(&self, level: usize, side: usize) -> Option<Link> {
        self.levels.get(level)?[side]
    }

    fn set_neighbour(&mut self, level: usize, side: usize, link: Option<Link>) {
        self.levels.resize(self.levels.len().max(level + 1), [None; 2]);
        self.levels[level][side] = link;
        while self.levels.last() == Some(&[None; 2]) {
            self.levels.pop();
        }
    }

    /// The first node also has the keys below its name.
    fn owns(&self, key: Item) -> bool {
        (self.me.name <= key || self.neighbour(0, LEFT).is_none())
            && self.neighbour(0, RIGHT).is_none_or(|next| key < next.name)
    }
}

impl RoutingTable for Table {
    fn me(&self) -> Link {
        self.me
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
    let me = message.here(|node| node.table.me);
    for (side, neighbour) in neighbours.into_iter().enumerate() {
        message.here(|node| node.table.set_neighbour(level, side, neighbour));
    }
    for (side, neighbour) in neighbours.into_iter().enumerate() {
        if let Some(neighbour) = neighbour {
            message
                .tell(neighbour.address, |node| node.table.set_neighbour(level, 1 - side, Some(me)))
                .await?;
        }
    }
    Ok(())
}

/// Walks the list below `level`, first to one side and then to the other, for a node of the same
/// list above. That one knows the neighbour on the other side.
async fn seek_neighbours(message: &Message<Node>, level: usize) -> Sent<[Option<Link>; 2]> {
    let list = message.here(|node| list_of(node.table.membership, level));
    for side in [LEFT, RIGHT] {
        let mut seeker = message.clone();
        while let Some(next) = seeker.here(|node| node.table.neighbour(level - 1, side)) {
            seeker.go(next.address).await?;
            if seeker.here(|node| list_of(node.table.membership, level)) == list {
                let mut neighbours = [seeker.here(|node| node.table.neighbour(level, 1 - side)); 2];
                neighbours[side] = Some(next);
                seeker.pass(message.at()).await?;
                return Ok(neighbours);
            }
        }
        seeker.pass(message.at()).await?;
    }
    Ok([None; 2])
}

impl System for SkipGraph {
    type Node = Node;

    fn node(&self, newcomer: &Newcomer) -> Node {
        let membership = clock::random(|rng| rng.random());
        Node::new(Table { me: Link::to(newcomer), membership, levels: Vec::new() })
    }

    async fn join(&self, message: Message<Node>, newcomer: &Newcomer) -> Sent {
        let Some(contact) = newcomer.contact else { return Ok(()) };
        let name = newcomer.id;
        let mut seeker = message.clone();
        seeker.go(contact).await?;
        Self::route(&mut seeker, name).await?;
        let host = seeker.here(|node| node.table.me);
        let mut neighbours;
        let keys;
        if host.name < name {
            neighbours = [Some(host), seeker.here(|node| node.table.neighbour(0, RIGHT))];
            keys = seeker.here(|node| take_keys(&mut node.keys, |key| key >= name));
        } else {
            // The newcomer becomes the first node.
            neighbours = [None, Some(host)];
            keys = seeker.here(|node| take_keys(&mut node.keys, |key| key < host.name));
        }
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
        let levels = message.here(|node| node.table.levels.clone());
        let mut keys = message.here(|node| node.keys.clone());
        for (level, neighbours) in levels.into_iter().enumerate().rev() {
            for side in [LEFT, RIGHT] {
                let Some(neighbour) = neighbours[side] else { continue };
                let unlink = |node: &mut Node| {
                    node.table.set_neighbour(level, 1 - side, neighbours[1 - side]);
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
        format!("{:016x}", node.table.me.name)
    }

    fn check(&self, everyone: &Everyone<Node>) -> anyhow::Result<()> {
        let mut nodes: Vec<&Node> = everyone.values().copied().collect();
        nodes.sort_by_key(|node| node.table.me);
        let height = nodes.iter().map(|node| node.table.levels.len()).max().unwrap_or(0);
        for level in 0..=height {
            let mut lists = BTreeMap::<_, Vec<_>>::new();
            for &node in &nodes {
                lists.entry(list_of(node.table.membership, level)).or_default().push(node);
            }
            for list in lists.values() {
                for (place, node) in list.iter().enumerate() {
                    let link_at = |place: usize| list.get(place).map(|other| other.table.me);
                    let expected = [link_at(place.wrapping_sub(1)), link_at(place + 1)];
                    let held = [LEFT, RIGHT].map(|side| node.table.neighbour(level, side));
                    ensure!(
                        held == expected,
                        "{:?} has wrong links at level {level}",
                        node.table.me
                    );
                }
            }
        }
        nodes.iter().try_for_each(|node| node.check_keys(|key| node.table.owns(key)))
    }
}

impl Ordered for SkipGraph {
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
            if key < node.table.me.name
                && let Some(left) = node.table.neighbour(0, LEFT)
            {
                hops.push(left.address);
            }
            Some(hops)
        };
        message.follow(next_hops).await
    }
}

//! BATON: a balanced binary tree with keys in every node. Besides its parent, its children and the
//! nodes next to it in order, each knows those of its level at every power of two of distance, so
//! routes go sideways and spare the root. Only a node whose tables are full takes a child, which
//! keeps the balance.
//!
//! Jagadish, Ooi and Vu, "BATON", 2005.
//!
//! Simplified: the only balancing of load is that a new leaf and the nodes on both sides of it
//! share their keys' range evenly. Joins take turns, and there is no repair after a crash.

use std::collections::BTreeMap;

use anyhow::ensure;

use super::ordered::{Ordered, Trees};
use crate::{
    net::{Address, Failed, Item, Message, Sent, clock},
    parts::links::{LEFT, Link, OrderedNode, RIGHT, RoutingTable, best_first, take_keys},
    system::{Everyone, Newcomer, System},
};

pub struct Baton;

/// The root is 1, and the children of p are 2p and 2p + 1.
type Position = u64;

/// What a node tells its neighbours about itself.
#[derive(Clone, Copy, PartialEq)]
struct NodeInfo {
    position: Position,
    address: Address,
    /// The node owns the keys from `first` to `last`.
    first: Item,
    last: Item,
    /// Whether the node has a left and a right child.
    children: [bool; 2],
}

type Node = OrderedNode<Table>;

#[derive(Clone)]
pub struct Table {
    info: NodeInfo,
    /// The nodes before and after this one in the order of keys.
    adjacent: [Option<Position>; 2],
    /// The parent, the children, the adjacent nodes and both sideways tables.
    neighbours: BTreeMap<Position, NodeInfo>,
}

fn child(position: Position, side: usize) -> Position {
    2 * position + side as u64
}

/// The positions in the sideways tables of `position`, whether or not a node is there.
fn sideways(position: Position) -> impl Iterator<Item = Position> {
    let level = position.ilog2();
    let both = (0..level).flat_map(move |power| [position - (1 << power), position + (1 << power)]);
    both.filter(move |other| other.ilog2() == level)
}

impl NodeInfo {
    fn link(&self) -> Link {
        Link { name: self.first, address: self.address }
    }

    fn has_child(&self) -> bool {
        self.children.contains(&true)
    }

    fn has_room(&self) -> bool {
        self.children.contains(&false)
    }

    fn distance_to(&self, key: Item) -> u64 {
        key.abs_diff(key.clamp(self.first, self.last))
    }
}

impl Table {
    /// The positions that this node must know, if there are nodes at them.
    fn related(&self) -> impl Iterator<Item = Position> {
        let me = self.info.position;
        sideways(me)
            .chain([me / 2, child(me, LEFT), child(me, RIGHT)])
            .chain(self.adjacent.into_iter().flatten())
    }

    fn level_neighbours(&self) -> impl Iterator<Item = &NodeInfo> {
        sideways(self.info.position).filter_map(|position| self.neighbours.get(&position))
    }

    fn has_full_tables(&self) -> bool {
        self.level_neighbours().count() == sideways(self.info.position).count()
    }

    fn at(&self, position: Position) -> Option<Address> {
        self.neighbours.get(&position).map(|info| info.address)
    }

    fn children(&self) -> impl Iterator<Item = NodeInfo> {
        [LEFT, RIGHT]
            .into_iter()
            .filter_map(|side| self.neighbours.get(&child(self.info.position, side)).copied())
    }

    fn set_adjacent(&mut self, side: usize, info: Option<NodeInfo>) {
        let old = std::mem::replace(&mut self.adjacent[side], info.map(|info| info.position));
        if let Some(old) = old
            && !self.related().any(|position| position == old)
        {
            self.neighbours.remove(&old);
        }
        if let Some(info) = info {
            self.neighbours.insert(info.position, info);
        }
    }

    fn addresses(&self) -> Vec<Address> {
        self.neighbours.values().map(|info| info.address).collect()
    }

    /// Where a joiner is sent, unless this node can take it.
    fn refer_joiner(&self) -> Option<Address> {
        if !self.has_full_tables() {
            return self.at(self.info.position / 2);
        }
        // The referral may draw a random number even if it goes unused, and seeded results depend
        // on that draw.
        let referral = match self.level_neighbours().find(|info| info.has_room()) {
            Some(info) => Some(info.address),
            None => self.random_adjacent(),
        };
        if self.info.has_room() { None } else { referral }
    }

    fn random_adjacent(&self) -> Option<Address> {
        let adjacent = clock::shuffled(self.adjacent.into_iter().flatten().collect());
        self.at(*adjacent.first()?)
    }

    /// The way down to a leaf that can go without upsetting the balance, unless this is one.
    fn refer_leaver(&self) -> Option<Address> {
        if let Some(child) = self.children().next() {
            return Some(child.address);
        }
        self.level_neighbours().find(|info| info.has_child()).map(|info| info.address)
    }
}

impl RoutingTable for Table {
    fn me(&self) -> Link {
        self.info.link()
    }

    fn links(&self) -> impl Iterator<Item = Link> {
        self.neighbours.values().map(NodeInfo::link)
    }
}

/// The node at `address` does `change`, tells its neighbours, and replies.
async fn change_at<T>(
    message: &Message<Node>,
    address: Address,
    change: impl FnOnce(&mut Node) -> T,
) -> Sent<T> {
    let mut visit = message.clone();
    visit.pass(address).await?;
    let outcome = visit.here(change);
    let info = visit.here(|node| node.table.info);
    let neighbours = visit.here(|node| node.table.addresses());
    visit.tell_all(neighbours, |node| _ = node.table.neighbours.insert(info.position, info)).await;
    visit.pass(message.at()).await?;
    Ok(outcome)
}

/// The node at which `message` is takes the newcomer as its child.
async fn adopt(message: &Message<Node>, newcomer: Address) -> Sent {
    let parent = message.here(|node| node.table.clone());
    let side = usize::from(parent.info.children[LEFT]);
    let position = child(parent.info.position, side);
    // A node's neighbours are children of its parent or of that one's neighbours.
    let mut cousins: Vec<_> = parent.children().collect();
    for uncle in parent.level_neighbours() {
        if uncle.has_child() && sideways(position).any(|cousin| cousin / 2 == uncle.position) {
            let children: Vec<_> =
                message.ask(uncle.address, |node| node.table.children().collect()).await?;
            cousins.extend(children);
        }
    }
    cousins.retain(|cousin| sideways(position).any(|place| place == cousin.position));

    // The newcomer and the nodes on both sides of it share their range evenly.
    let mut beside = [Some(parent.info); 2];
    beside[side] = parent.adjacent[side].map(|adjacent| parent.neighbours[&adjacent]);
    let first = beside[LEFT].unwrap_or(parent.info).first;
    let last = beside[RIGHT].unwrap_or(parent.info).last;
    let share = (last - first) / (1 + beside.iter().flatten().count() as u64);
    let first = if beside[LEFT].is_some() { first + share } else { first };
    let last = if beside[RIGHT].is_some() { last - share } else { last };
    let info = NodeInfo { position, address: newcomer, first, last, children: [false; 2] };

    let neighbours = cousins
        .into_iter()
        .chain(beside.into_iter().flatten())
        .map(|neighbour| (neighbour.position, neighbour))
        .collect();
    let adjacent = beside.map(|info| info.map(|info| info.position));
    let table = Table { info, adjacent, neighbours };
    message.tell(newcomer, |node| *node = Node::new(table)).await?;
    let mut keys = Vec::new();
    for (other_side, other) in beside.into_iter().enumerate() {
        let Some(other) = other else { continue };
        let make_room = |node: &mut Node| {
            match other_side {
                LEFT => node.table.info.last = first - 1,
                _ => node.table.info.first = last + 1,
            }
            node.table.info.children[side] |= node.table.info.position == position / 2;
            node.table.set_adjacent(1 - other_side, Some(info));
            take_keys(&mut node.keys, |key| node.table.info.distance_to(key) > 0)
        };
        keys.extend(change_at(message, other.address, make_room).await?);
    }
    // One side's range may have been so wide that some of its keys go to the other side.
    for owner in beside.into_iter().flatten() {
        let is_left = Some(owner) == beside[LEFT];
        let own: Vec<_> =
            keys.extract_if(.., |key| if is_left { *key < first } else { *key > last }).collect();
        if !own.is_empty() {
            message.tell(owner.address, |node| node.keys.extend(own)).await?;
        }
    }
    change_at(message, newcomer, |node| node.keys.extend(keys)).await
}

/// The leaf at which `message` is gives its keys to its parent, and leaves the tree.
async fn prune(message: &Message<Node>) -> Sent {
    let Node { table: leaf, keys } = message.here(|node| node.clone());
    let NodeInfo { position, first, last, .. } = leaf.info;
    let parent = *leaf.neighbours.get(&(position / 2)).ok_or(Failed)?;
    let side = position as usize % 2;
    let beyond = leaf.adjacent[side].map(|adjacent| leaf.neighbours[&adjacent]);
    let forget = |node: &mut Node| {
        node.table.neighbours.remove(&position);
        if Some(node.table.info.position) == leaf.adjacent[side] {
            node.table.set_adjacent(1 - side, Some(parent));
        }
    };
    let others = leaf.addresses().into_iter().filter(|&other| other != parent.address);
    message.tell_all(others, forget).await;
    let inherit = |node: &mut Node| {
        node.table.info.first = node.table.info.first.min(first);
        node.table.info.last = node.table.info.last.max(last);
        node.table.info.children[side] = false;
        node.table.set_adjacent(side, beyond);
        node.table.neighbours.remove(&position);
        node.keys.extend(keys);
    };
    change_at(message, parent.address, inherit).await
}

impl System for Baton {
    type Node = Node;

    fn node(&self, newcomer: &Newcomer) -> Node {
        let info = NodeInfo {
            position: 1,
            address: newcomer.address,
            first: 0,
            last: Item::MAX,
            children: [false; 2],
        };
        Node::new(Table { info, adjacent: [None; 2], neighbours: BTreeMap::new() })
    }

    async fn join(&self, mut message: Message<Node>, newcomer: &Newcomer) -> Sent {
        let Some(contact) = newcomer.contact else { return Ok(()) };
        message.go(contact).await?;
        while let Some(next) = message.here(|node| node.table.refer_joiner()) {
            message.go(next).await?;
        }
        adopt(&message, newcomer.address).await
    }

    async fn leave(&self, message: Message<Node>) -> Sent {
        let mut seeker = message.clone();
        while let Some(next) = seeker.here(|node| node.table.refer_leaver()) {
            seeker.go(next).await?;
        }
        prune(&seeker).await?;
        let heir = seeker.at();
        if heir != message.at() {
            let mut leaver = seeker.ask(message.at(), |node| node.clone()).await?;
            leaver.table.info.address = heir;
            change_at(&seeker, heir, |node| *node = leaver).await?;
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
        format!("level {}, {:016x}", node.table.info.position.ilog2(), node.table.info.first)
    }

    fn check(&self, everyone: &Everyone<Node>) -> anyhow::Result<()> {
        let tree: BTreeMap<_, _> =
            everyone.values().map(|&node| (node.table.info.position, node)).collect();
        let mut in_order = Vec::new();
        height(&tree, 1, &mut in_order)?;
        ensure!(in_order.len() == everyone.len(), "some node is not in the tree");
        for (index, node) in in_order.iter().enumerate() {
            let NodeInfo { position, first, last, children, .. } = node.table.info;
            let info_at = |index: usize| in_order.get(index).map(|node| node.table.info);
            let before = info_at(index.wrapping_sub(1));
            let after = info_at(index + 1);
            let follows_on = first == before.map_or(0, |before| before.last + 1);
            let reaches_on = after.is_some() || last == Item::MAX;
            let adjacent = [before, after].map(|info| Some(info?.position));
            ensure!(
                follows_on && reaches_on && node.table.adjacent == adjacent,
                "{position} is out of order"
            );
            let related = node
                .table
                .related()
                .filter_map(|position| Some((position, tree.get(&position)?.table.info)));
            let has_children = [LEFT, RIGHT].map(|side| tree.contains_key(&child(position, side)));
            ensure!(
                node.table.neighbours == related.collect() && children == has_children,
                "{position} has wrong links"
            );
            ensure!(
                node.table.has_full_tables() || !node.table.info.has_child(),
                "{position} has a child too early"
            );
            node.check_keys(|key| node.table.info.distance_to(key) == 0)?;
        }
        Ok(())
    }
}

/// Returns the subtree's height, and appends its nodes to `in_order`. Fails unless the subtree is
/// balanced.
fn height<'a>(
    tree: &BTreeMap<Position, &'a Node>,
    position: Position,
    in_order: &mut Vec<&'a Node>,
) -> anyhow::Result<u32> {
    let Some(node) = tree.get(&position) else { return Ok(0) };
    let left = height(tree, child(position, LEFT), in_order)?;
    in_order.push(node);
    let right = height(tree, child(position, RIGHT), in_order)?;
    ensure!(left.abs_diff(right) <= 1, "{position} is out of balance");
    Ok(1 + left.max(right))
}

impl Ordered for Baton {
    type Table = Table;

    fn new(_: &Trees) -> Self {
        Self
    }

    /// Each hop goes to the farthest node in the sideways tables that does not pass the key, or
    /// else to a child, or else to the adjacent node. If those are gone, the way leads over the
    /// parent.
    async fn route(message: &mut Message<Node>, key: Item) -> Sent {
        let next_hops = |node: &mut Node| {
            let me = node.table.info;
            if me.distance_to(key) == 0 {
                return None;
            }
            let side = if key > me.last { RIGHT } else { LEFT };
            let on_the_way = node.table.level_neighbours().filter(|info| match side {
                RIGHT => me.last < info.first && info.first <= key,
                _ => key <= info.last && info.last < me.first,
            });
            let mut hops = best_first(on_the_way.map(NodeInfo::link), |link| {
                u64::MAX - link.name.abs_diff(me.first)
            });
            let others =
                [Some(child(me.position, side)), node.table.adjacent[side], Some(me.position / 2)];
            hops.extend(others.into_iter().filter_map(|position| node.table.at(position?)));
            Some(hops)
        };
        message.follow(next_hops).await
    }
}

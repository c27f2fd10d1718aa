//! BATON: a balanced binary tree with keys in every node. Besides its parent, its children and the
//! nodes next to it in order, each knows those of its level at every power of two of distance, so
//! routes go sideways and spare the root. Only a node whose tables are full takes a child, which
//! keeps the balance.
//!
//! Jagadish, Ooi and Vu, "BATON", 2005.
//!
//! Simplified: the only balancing of load is that a new leaf and the nodes on both sides of it
//! share their keys' range evenly. Joins take turns, and there is no repair after a crash.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;

use super::ordered::{Ordered, Trees};
use crate::{
    net::{Address, Failed, Item, Message, Sent, clock},
    parts::links::{InOrder, LEFT, Link, RIGHT, best_first, check_keys, take_keys},
    system::{Everyone, Newcomer, System},
};

pub struct Baton;

/// The root is 1, and the children of p are 2p and 2p + 1.
type Position = u64;

/// What a node tells its neighbours about itself.
#[derive(Clone, Copy, PartialEq)]
struct Card {
    position: Position,
    address: Address,
    first: Item,
    last: Item,
    children: [bool; 2],
}

#[derive(Clone)]
pub struct Node {
    card: Card,
    adjacent: [Option<Position>; 2],
    /// Its parent, children, adjacent nodes and both tables.
    neighbours: BTreeMap<Position, Card>,
    keys: BTreeSet<Item>,
}

fn child(position: Position, side: usize) -> Position {
    2 * position + side as u64
}

/// The places in the tables of `position`, whether or not a node is there.
fn sideways(position: Position) -> impl Iterator<Item = Position> {
    let level = position.ilog2();
    let both = (0..level).flat_map(move |power| [position - (1 << power), position + (1 << power)]);
    both.filter(move |other| other.ilog2() == level)
}

impl Card {
    fn link(&self) -> Link {
        Link { name: self.first, address: self.address }
    }

    fn has_child(&self) -> bool {
        self.children.contains(&true)
    }

    fn distance_to(&self, key: Item) -> u64 {
        key.abs_diff(key.clamp(self.first, self.last))
    }
}

impl Node {
    fn related(&self) -> impl Iterator<Item = Position> {
        let me = self.card.position;
        sideways(me)
            .chain([me / 2, child(me, LEFT), child(me, RIGHT)])
            .chain(self.adjacent.into_iter().flatten())
    }

    fn table(&self) -> impl Iterator<Item = &Card> {
        sideways(self.card.position).filter_map(|position| self.neighbours.get(&position))
    }

    fn has_full_tables(&self) -> bool {
        self.table().count() == sideways(self.card.position).count()
    }

    fn at(&self, position: Position) -> Option<Address> {
        self.neighbours.get(&position).map(|card| card.address)
    }

    fn children(&self) -> impl Iterator<Item = Card> {
        [LEFT, RIGHT]
            .into_iter()
            .filter_map(|side| self.neighbours.get(&child(self.card.position, side)).copied())
    }

    fn set_adjacent(&mut self, side: usize, card: Option<Card>) {
        let old = std::mem::replace(&mut self.adjacent[side], card.map(|card| card.position));
        if let Some(old) = old.filter(|&old| !self.related().any(|position| position == old)) {
            self.neighbours.remove(&old);
        }
        self.neighbours.extend(card.map(|card| (card.position, card)));
    }

    fn addresses(&self) -> Vec<Address> {
        self.neighbours.values().map(|card| card.address).collect()
    }

    /// Where a joiner is sent, unless this node can take it.
    fn refer_joiner(&self) -> Option<Address> {
        let has_room = |card: &Card| card.children.contains(&false);
        if !self.has_full_tables() {
            return self.at(self.card.position / 2);
        }
        let roomy = self.table().find(|card| has_room(card)).map(|card| card.address);
        let adjacent =
            || self.at(*clock::shuffled(self.adjacent.into_iter().flatten().collect()).first()?);
        roomy.or_else(adjacent).filter(|_| !has_room(&self.card))
    }

    /// The way down to a leaf that can go without upsetting the balance, unless this is one.
    fn refer_leaver(&self) -> Option<Address> {
        self.children()
            .next()
            .or_else(|| self.table().copied().find(Card::has_child))
            .map(|card| card.address)
    }
}

impl InOrder for Node {
    fn me(&self) -> Link {
        self.card.link()
    }

    fn keys(&self) -> &BTreeSet<Item> {
        &self.keys
    }

    fn keys_mut(&mut self) -> &mut BTreeSet<Item> {
        &mut self.keys
    }

    fn links(&self) -> impl Iterator<Item = Link> {
        self.neighbours.values().map(Card::link)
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
    let (outcome, card, neighbours) =
        visit.here(|node| (change(node), node.card, node.addresses()));
    visit.tell_all(neighbours, |node| _ = node.neighbours.insert(card.position, card)).await;
    visit.pass(message.at()).await.map(|()| outcome)
}

/// The node at which `message` is takes the newcomer as its child.
async fn adopt(message: &Message<Node>, newcomer: Address) -> Sent {
    let parent = message.here(|node| node.clone());
    let side = usize::from(parent.card.children[LEFT]);
    let position = child(parent.card.position, side);
    // A node's neighbours are children of its parent or of that one's neighbours.
    let mut cousins: Vec<_> = parent.children().collect();
    let uncles = parent.table().filter(|uncle| uncle.has_child());
    for uncle in
        uncles.filter(|uncle| sideways(position).any(|cousin| cousin / 2 == uncle.position))
    {
        cousins
            .extend(message.ask(uncle.address, |node| node.children().collect::<Vec<_>>()).await?);
    }
    cousins.retain(|cousin| sideways(position).any(|place| place == cousin.position));

    let mut beside = [Some(parent.card); 2];
    beside[side] = parent.adjacent[side].map(|adjacent| parent.neighbours[&adjacent]);
    let (first, last) =
        (beside[LEFT].unwrap_or(parent.card).first, beside[RIGHT].unwrap_or(parent.card).last);
    let share = (last - first) / (1 + beside.iter().flatten().count() as u64);
    let first = first + beside[LEFT].map_or(0, |_| share);
    let last = last - beside[RIGHT].map_or(0, |_| share);
    let card = Card { position, address: newcomer, first, last, children: [false; 2] };

    let neighbours = cousins
        .into_iter()
        .chain(beside.into_iter().flatten())
        .map(|it| (it.position, it))
        .collect();
    let adjacent = beside.map(|card| card.map(|card| card.position));
    message
        .tell(newcomer, |node| *node = Node { card, adjacent, neighbours, keys: BTreeSet::new() })
        .await?;
    let mut keys = Vec::new();
    for (at, other) in beside.into_iter().enumerate() {
        let Some(other) = other else { continue };
        let make_room = |node: &mut Node| {
            match at {
                LEFT => node.card.last = first - 1,
                _ => node.card.first = last + 1,
            }
            node.card.children[side] |= node.card.position == position / 2;
            node.set_adjacent(1 - at, Some(card));
            take_keys(&mut node.keys, |key| node.card.distance_to(key) > 0)
        };
        keys.extend(change_at(message, other.address, make_room).await?);
    }
    // One of the two may have had so much that some of it goes to the other.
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

/// The leaf at which `message` is gives its keys to its parent, and its place up.
async fn prune(message: &Message<Node>) -> Sent {
    let leaf = message.here(|node| node.clone());
    let Card { position, first, last, .. } = leaf.card;
    let (parent, side) =
        (*leaf.neighbours.get(&(position / 2)).ok_or(Failed)?, position as usize % 2);
    let beyond = leaf.adjacent[side].map(|adjacent| leaf.neighbours[&adjacent]);
    let forget = |node: &mut Node| {
        node.neighbours.remove(&position);
        if Some(node.card.position) == leaf.adjacent[side] {
            node.set_adjacent(1 - side, Some(parent));
        }
    };
    message
        .tell_all(leaf.addresses().into_iter().filter(|&other| other != parent.address), forget)
        .await;
    let inherit = |node: &mut Node| {
        (node.card.first, node.card.last) = (node.card.first.min(first), node.card.last.max(last));
        node.card.children[side] = false;
        node.set_adjacent(side, beyond);
        node.neighbours.remove(&position);
        node.keys.extend(&leaf.keys);
    };
    change_at(message, parent.address, inherit).await
}

impl System for Baton {
    type Node = Node;

    fn node(&self, newcomer: &Newcomer) -> Node {
        let card = Card {
            position: 1,
            address: newcomer.address,
            first: 0,
            last: Item::MAX,
            children: [false; 2],
        };
        Node { card, adjacent: [None; 2], neighbours: BTreeMap::new(), keys: BTreeSet::new() }
    }

    async fn join(&self, mut message: Message<Node>, newcomer: &Newcomer) -> Sent {
        let Some(contact) = newcomer.contact else { return Ok(()) };
        message.go(contact).await?;
        while let Some(next) = message.here(|node| node.refer_joiner()) {
            message.go(next).await?;
        }
        adopt(&message, newcomer.address).await
    }

    async fn leave(&self, message: Message<Node>) -> Sent {
        let mut seeker = message.clone();
        while let Some(next) = seeker.here(|node| node.refer_leaver()) {
            seeker.go(next).await?;
        }
        prune(&seeker).await?;
        let heir = seeker.at();
        if heir != message.at() {
            let mut place = seeker.ask(message.at(), |node| node.clone()).await?;
            place.card.address = heir;
            change_at(&seeker, heir, |node| *node = place).await?;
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
        format!("level {}, {:016x}", node.card.position.ilog2(), node.card.first)
    }

    fn check(&self, everyone: &Everyone<Node>) -> anyhow::Result<()> {
        let tree: BTreeMap<_, _> =
            everyone.values().map(|&node| (node.card.position, node)).collect();
        let mut in_order = Vec::new();
        height(&tree, 1, &mut in_order)?;
        ensure!(in_order.len() == everyone.len(), "some node is not in the tree");
        for (place, node) in in_order.iter().enumerate() {
            let Card { position, first, last, children, .. } = node.card;
            let [before, after] = [place.wrapping_sub(1), place + 1]
                .map(|place| in_order.get(place).map(|it| it.card));
            let tiles = first == before.map_or(0, |it| it.last + 1)
                && (after.is_some() || last == Item::MAX);
            ensure!(
                tiles && node.adjacent == [before, after].map(|it| it.map(|it| it.position)),
                "{position} is out of order"
            );
            let related =
                node.related().filter_map(|position| Some((position, tree.get(&position)?.card)));
            let has_children = [LEFT, RIGHT].map(|side| tree.contains_key(&child(position, side)));
            ensure!(
                node.neighbours == related.collect() && children == has_children,
                "{position} has wrong links"
            );
            ensure!(
                node.has_full_tables() || !node.card.has_child(),
                "{position} has a child too early"
            );
            check_keys(*node, |key| node.card.distance_to(key) == 0)?;
        }
        Ok(())
    }
}

/// Also lists the subtree in order, and fails unless it is balanced.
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
    fn new(_: &Trees) -> Self {
        Self
    }

    /// The farthest in its table that does not pass the key, or else a child, or else the adjacent
    /// node. If they are gone, the way leads over the parent.
    async fn route(message: &mut Message<Node>, key: Item) -> Sent {
        let next_hops = |node: &mut Node| {
            let (me, side) = (node.card, usize::from(key > node.card.last));
            let on_the_way = node.table().filter(|card| match side {
                RIGHT => me.last < card.first && card.first <= key,
                _ => key <= card.last && card.last < me.first,
            });
            let mut hops = best_first(on_the_way.map(Card::link), |link| {
                u64::MAX - link.name.abs_diff(me.first)
            });
            let others =
                [Some(child(me.position, side)), node.adjacent[side], Some(me.position / 2)];
            hops.extend(others.into_iter().filter_map(|position| node.at(position?)));
            (me.distance_to(key) > 0).then_some(hops)
        };
        message.follow(next_hops).await
    }
}

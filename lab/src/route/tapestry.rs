//! Tapestry: each hop goes to the nearest node that shares one more trailing digit with the key.
//! Where no node has that digit the next one stands in, so all routes meet at one surrogate root.
//! An object stays with its publisher, who leaves pointers on the way to the root, and a lookup
//! turns off at the first that it meets.
//!
//! Zhao, Kubiatowicz and Joseph, "Tapestry", 2001. Joins and leaves follow Hildrum, Kubiatowicz,
//! Rao and Zhao, 2002.
//!
//! Simplified: a joiner asks one node for each level of its table. Pointers are not published again
//! periodically: only roots keep theirs right. A leaver gives its objects to any neighbour. Joins
//! take turns, their multicast is not acknowledged, and there is no repair after a crash.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use rand::seq::IndexedRandom;

use super::{Options, Overlay, answer_if_held};
use crate::{
    net::{
        Address, Failed, Item, Message, Sent,
        clock::{self, Millis},
        every, spread,
    },
    parts::links::Link,
    system::{Everyone, Newcomer, System},
};

const DIGITS: usize = 16;
const BASE: u8 = 16;
/// A slot of the table holds the nearest node, and one to fall back on.
const SLOT_WIDTH: usize = 2;

pub struct Tapestry;

pub struct Node {
    me: Link,
    /// The slots, by the number of shared digits and the next digit. Each link has its distance.
    table: BTreeMap<(usize, u8), Vec<(Millis, Link)>>,
    /// The nodes that this one has met. No others can have it in their tables.
    acquaintances: BTreeSet<Address>,
    pointers: BTreeMap<Item, Address>,
    objects: BTreeSet<Item>,
}

fn digit(id: u64, level: usize) -> u8 {
    (id >> (4 * level)) as u8 % BASE
}

fn shared_digits(one: u64, other: u64) -> usize {
    (one ^ other).trailing_zeros() as usize / 4
}

impl Node {
    fn slot_of(&self, other: Link) -> (usize, u8) {
        let level = shared_digits(self.me.name, other.name);
        (level, digit(other.name, level))
    }

    fn meet(&mut self, other: Link, distance: Millis) {
        let is_new = self.acquaintances.insert(other.address);
        if is_new || !self.links(0).any(|link| link == other) {
            let slot = self.table.entry(self.slot_of(other)).or_default();
            slot.push((distance, other));
            slot.sort();
            slot.truncate(SLOT_WIDTH);
        }
    }

    /// Returns whether `other` was in the table.
    fn forget(&mut self, other: Link) -> bool {
        self.acquaintances.remove(&other.address);
        let place = self.slot_of(other);
        let Some(slot) = self.table.get_mut(&place) else { return false };
        let was_held = slot.iter().any(|&(_, link)| link == other);
        slot.retain(|&(_, link)| link != other);
        if slot.is_empty() {
            self.table.remove(&place);
        }
        was_held
    }

    /// The known nodes that share at least `level` digits with this one.
    fn links(&self, level: usize) -> impl Iterator<Item = Link> {
        self.table.range((level, 0)..).flat_map(|(_, slot)| slot).map(|&(_, link)| link)
    }

    /// The nodes of the slot that leads towards `key`. `None` at the key's root.
    fn next_hops(&self, key: Item) -> Option<Vec<Address>> {
        for level in 0..DIGITS {
            for step in 0..BASE {
                let surrogate = (digit(key, level) + step) % BASE;
                if surrogate == digit(self.me.name, level) {
                    break;
                }
                if let Some(slot) = self.table.get(&(level, surrogate)) {
                    return Some(slot.iter().map(|(_, link)| link.address).collect());
                }
            }
        }
        None
    }

    fn is_root_of(&self, key: Item) -> bool {
        self.next_hops(key).is_none()
    }

    /// The publishers of the keys whose root this node is.
    fn rooted_pointers(&self) -> BTreeMap<Item, Address> {
        let mut pointers = self.pointers.clone();
        pointers.retain(|&key, _| self.is_root_of(key));
        pointers
    }
}

/// Two nodes measure their distance, and each takes the other into its table if it is near enough.
async fn greet(message: &Message<Node>, other: Link) -> Sent {
    let me = message.here(|node| node.me);
    let sent = clock::now();
    let mut greeting = message.clone();
    greeting.pass(other.address).await?;
    let distance = clock::now() - sent;
    greeting.here(|node| node.meet(me, distance));
    greeting.tell(me.address, |node| node.meet(other, distance)).await
}

async fn publish(mut message: Message<Node>, key: Item) -> Sent {
    let publisher = message.at();
    let leave_pointer = |node: &mut Node| {
        node.pointers.insert(key, publisher);
        node.next_hops(key)
    };
    message.follow(leave_pointer).await
}

/// Multicasts to all nodes that share `level` digits with the joiner, since it fills a hole in
/// their tables. Each gives the joiner the pointers whose root it now is.
async fn introduce(root: Message<Node>, joiner: Link, level: usize) {
    spread(vec![(root.clone(), root.at(), level)], async |(mut message, to, level)| {
        message.go(to).await?;
        let onward: Vec<_> = message.here(|node| {
            let nearest =
                node.table.range((level, 0)..).map(|(&(level, _), slot)| (slot[0].1, level + 1));
            nearest.filter(|(link, _)| *link != joiner).collect()
        });
        let mut moved = message.here(|node| node.rooted_pointers());
        greet(&message, joiner).await?;
        message.here(|node| moved.retain(|&key, _| !node.is_root_of(key)));
        if !moved.is_empty() {
            message.tell(joiner.address, |node| node.pointers.extend(moved)).await?;
        }
        Ok(onward.into_iter().map(|(link, level)| (message.clone(), link.address, level)).collect())
    })
    .await;
}

impl System for Tapestry {
    type Node = Node;

    fn node(&self, newcomer: &Newcomer) -> Node {
        Node {
            me: Link::to(newcomer),
            table: BTreeMap::new(),
            acquaintances: BTreeSet::new(),
            pointers: BTreeMap::new(),
            objects: BTreeSet::new(),
        }
    }

    async fn join(&self, message: Message<Node>, newcomer: &Newcomer) -> Sent {
        let Some(contact) = newcomer.contact else { return Ok(()) };
        let me = Link::to(newcomer);
        let mut seeker = message.clone();
        seeker.go(contact).await?;
        seeker.follow(|node| node.next_hops(me.name)).await?;
        let root = seeker.here(|node| node.me);
        let shared = shared_digits(root.name, me.name);
        let mut guide = root;
        for level in (0..shared).rev() {
            let row = |node: &mut Node| {
                node.links(level).filter(|&link| node.slot_of(link).0 == level).collect::<Vec<_>>()
            };
            let row = message.ask(guide.address, row).await?;
            every(row.into_iter().map(|other| greet(&message, other))).await?;
            let nearest = message.here(|node| node.table.values().flatten().min().copied());
            guide = nearest.map_or(guide, |(_, link)| link);
        }
        introduce(seeker, me, shared).await;
        Ok(())
    }

    async fn leave(&self, message: Message<Node>) -> Sent {
        let me = message.here(|node| node.me);
        let acquaintances = message.here(|node| node.acquaintances.clone());
        let links: Vec<_> = message.here(|node| node.links(0).collect());
        let say_goodbye = async |other: Address| {
            let mut goodbye = message.clone();
            goodbye.pass(other).await?;
            let name = goodbye.here(|node| node.me.name);
            let was_held = goodbye.here(|node| node.forget(me));
            // Whoever shares more digits with the leaver fits the same slot.
            let heir = links
                .iter()
                .find(|link| shared_digits(link.name, me.name) > shared_digits(name, me.name));
            match heir {
                Some(&heir) if was_held => greet(&goodbye, heir).await,
                _ => Ok(()),
            }
        };
        every(acquaintances.into_iter().map(say_goodbye)).await?;

        let heir = clock::random(|rng| links.choose(rng)).ok_or(Failed)?.address;
        let objects = message.here(|node| node.objects.clone());
        let mut publishers = message.here(|node| node.rooted_pointers());
        message.tell(heir, |node| node.objects.extend(&objects)).await?;
        publishers.extend(objects.into_iter().map(|key| (key, heir)));
        let publish_again = async |(key, publisher)| {
            let mut request = message.clone();
            request.pass(publisher).await?;
            publish(request, key).await
        };
        every(publishers.into_iter().map(publish_again)).await
    }

    fn state(node: &Node) -> usize {
        node.links(0).count()
    }

    fn held(node: &Node) -> Vec<Item> {
        node.objects.iter().copied().collect()
    }

    fn label(node: &Node) -> String {
        format!("{:016x}", node.me.name)
    }

    fn check(&self, everyone: &Everyone<Node>) -> anyhow::Result<()> {
        let suffix =
            |id: u64, digits: usize| (digits, id & !u64::MAX.unbounded_shl(4 * digits as u32));
        let suffixes: BTreeSet<_> = everyone
            .values()
            .flat_map(|node| (1..=DIGITS).map(|digits| suffix(node.me.name, digits)))
            .collect();
        let mut rooted = BTreeSet::new();
        for node in everyone.values() {
            let me = node.me.name;
            ensure!(
                node.links(0).all(|link| everyone.contains_key(&link.address)),
                "{me:x} links to a node that has left"
            );
            // A hole in a table must be a hole in the network, or routes would end at different
            // roots.
            let levels = node.table.last_key_value().map_or(0, |(&(level, _), _)| level + 1);
            for level in 0..=levels.min(DIGITS - 1) {
                for other in (0..BASE).filter(|&other| other != digit(me, level)) {
                    let id = suffix(me, level).1 | u64::from(other) << (4 * level);
                    ensure!(
                        suffixes.contains(&(level + 1, id))
                            == node.table.contains_key(&(level, other)),
                        "{me:x} has a false hole"
                    );
                }
            }
            rooted.extend(node.rooted_pointers());
        }
        let is_published = |(&at, node): (&Address, &&Node)| {
            node.objects.iter().all(|&key| rooted.contains(&(key, at)))
        };
        ensure!(everyone.iter().all(is_published), "a root lacks a pointer");
        Ok(())
    }
}

impl Overlay for Tapestry {
    fn new(_: &Options) -> Self {
        Self
    }

    async fn put(&self, message: Message<Node>, key: Item) -> Sent {
        message.here(|node| node.objects.insert(key));
        publish(message, key).await
    }

    async fn get(&self, mut message: Message<Node>, key: Item) -> Sent {
        let mut gone = BTreeSet::new();
        loop {
            let pointer =
                |node: &Node| node.pointers.get(&key).copied().filter(|at| !gone.contains(at));
            let until_pointer =
                |node: &mut Node| if pointer(node).is_some() { None } else { node.next_hops(key) };
            message.follow(until_pointer).await?;
            let publisher = message.here(|node| pointer(node)).ok_or(Failed)?;
            if message.go(publisher).await.is_ok() {
                return answer_if_held(&message, key, |node| node.objects.contains(&key)).await;
            }
            gone.insert(publisher);
        }
    }
}

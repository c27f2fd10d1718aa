//! CAN: each node owns a zone of a torus of d dimensions, and knows only the zones that abut it. A
//! key hashes to a point, and each hop goes to the neighbour nearest to that. Several hash
//! functions give a key replicas, and a key that is asked for often is copied to its owner's
//! neighbours.
//!
//! Ratnasamy, Francis, Handley, Karp and Shenker, "A scalable content-addressable network", 2001.
//!
//! Simplified: a leaver's zone is reassigned at once, so no node holds two. Around a crashed node a
//! route steps sideways, where the paper searches in rings, and nobody takes its zone over. Joins
//! take turns.

use std::collections::BTreeMap;

use futures::future::join;
use kruh_proto::{Id, Prefix};

use super::Overlay;
use crate::{
    args::count_in,
    net::{
        Failed, Item, Message, Sent,
        clock::{self, Millis},
    },
    parts::{
        prefixes::{around, bits, contains},
        zones::{self, Zone, Zoned},
    },
    system::{Everyone, Newcomer, System},
};

const MAX_DIMENSIONS: usize = 12;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Systems")]
#[group(id = "can")]
pub struct Options {
    /// can: the dimensions of the torus
    #[arg(long, value_name = "D", default_value_t = 2, value_parser = count_in(1, MAX_DIMENSIONS))]
    pub dimensions: usize,

    /// can: a key is hot after this many requests within the time that a copy lasts
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count_in(1, 1_000_000))]
    pub hot_after: usize,

    /// can: how long a hot key's copies last; 0 makes none
    #[arg(long, value_name = "MS", default_value_t = 1000)]
    pub copy_ttl: u32,
}

pub struct Can {
    options: Options,
    replicas: u8,
}

#[derive(Default)]
pub struct Node {
    zone: Zone<Item>,
    /// The requests for each key, and when their count starts afresh.
    demand: BTreeMap<Item, (usize, Millis)>,
    /// Copies of the neighbours' hot keys, with the time at which each expires.
    copies: BTreeMap<Item, Millis>,
    dimensions: usize,
}

impl Zoned for Node {
    type Record = Item;

    fn zone(&mut self) -> &mut Zone<Item> {
        &mut self.zone
    }
}

impl Node {
    fn has_copy(&self, key: Item) -> bool {
        self.copies.get(&key).is_some_and(|&expiry| clock::now() < expiry)
    }
}

/// A stretch of one dimension, which is a circle of length 1.
#[derive(Clone, Copy)]
struct Interval {
    start: f64,
    length: f64,
}

/// A zone's interval in each dimension. The halvings take the dimensions in turn.
fn sides(zone: Prefix, dimensions: usize) -> impl Iterator<Item = Interval> {
    (0..dimensions).map(move |dimension| {
        let mut side = Interval { start: 0.0, length: 1.0 };
        for bit in (dimension..zone.depth().into()).step_by(dimensions) {
            side.length /= 2.0;
            let is_upper_half = bits(zone) >> (63 - bit) & 1 == 1;
            if is_upper_half {
                side.start += side.length;
            }
        }
        side
    })
}

/// The distance between two intervals, which is negative if they overlap.
fn gap(one: Interval, other: Interval) -> f64 {
    let apart = (one.start + one.length / 2.0 - other.start - other.length / 2.0).abs();
    apart.min(1.0 - apart) - (one.length + other.length) / 2.0
}

impl Can {
    /// Whether two zones meet in one dimension, and overlap in all others.
    fn abut(&self, one: Prefix, other: Prefix) -> bool {
        let dimensions = self.options.dimensions;
        let gaps = sides(one, dimensions)
            .zip(sides(other, dimensions))
            .map(|(one, other)| gap(one, other));
        let mut apart = gaps.filter(|&gap| gap >= 0.0);
        apart.next() == Some(0.0) && apart.next().is_none()
    }

    /// The square of the distance from any zone to `point`.
    fn distance_to(&self, point: Item) -> impl Fn(Prefix) -> f64 {
        let dimensions = self.options.dimensions;
        let cell = sides(around(point, Prefix::MAX_DEPTH), dimensions);
        let centre: Vec<_> = cell
            .map(|side| Interval { start: side.start + side.length / 2.0, length: 0.0 })
            .collect();
        move |zone| {
            sides(zone, dimensions)
                .zip(&centre)
                .map(|(side, &at)| gap(side, at).max(0.0).powi(2))
                .sum()
        }
    }

    /// The key's point under each hash function.
    fn points(&self, key: Item) -> Vec<Item> {
        (0..self.replicas)
            .map(|function| Id::hash(&[&key.to_be_bytes()[..], &[function]].concat()).top())
            .collect()
    }

    /// Takes the message to the owner of `point`, or to the first node on the way for which
    /// `stops_at` holds.
    async fn route(
        &self,
        message: &mut Message<Node>,
        point: Item,
        stops_at: impl Fn(&Node) -> bool,
    ) -> Sent {
        let distance = self.distance_to(point);
        let next_hops = |node: &mut Node| {
            if contains(node.zone.prefix, point) || stops_at(node) {
                return None;
            }
            let mut hops: Vec<_> =
                node.zone.neighbours.iter().map(|(&at, &zone)| (distance(zone), at)).collect();
            hops.sort_by(|one, other| one.0.total_cmp(&other.0));
            // If the owner is next door and gone, no detour will help.
            if hops.first().is_some_and(|&(distance, _)| distance == 0.0) {
                hops.truncate(1);
            }
            Some(hops.into_iter().map(|(_, at)| at).collect())
        };
        message.follow(next_hops).await
    }

    async fn copy_if_hot(&self, message: &Message<Node>, key: Item) {
        let now = clock::now();
        let expiry = now + Millis::from(self.options.copy_ttl);
        let neighbours = message.here(|node| {
            node.demand.retain(|_, (_, until)| now < *until);
            let (count, _) = node.demand.entry(key).or_insert((0, expiry));
            *count += 1;
            let is_hot = *count == self.options.hot_after && now < expiry;
            if is_hot { node.zone.addresses() } else { Vec::new() }
        });
        message.tell_all(neighbours, |node| _ = node.copies.insert(key, expiry)).await;
    }
}

impl System for Can {
    type Node = Node;

    fn node(&self, _: &Newcomer) -> Node {
        Node { dimensions: self.options.dimensions, ..Node::default() }
    }

    async fn join(&self, mut message: Message<Node>, newcomer: &Newcomer) -> Sent {
        let Some(contact) = newcomer.contact else { return Ok(()) };
        message.go(contact).await?;
        self.route(&mut message, newcomer.id, |_| false).await?;
        zones::split(&message, newcomer.address, &|one, other| self.abut(one, other)).await
    }

    async fn leave(&self, message: Message<Node>) -> Sent {
        zones::vacate(&message, &|one, other| self.abut(one, other)).await.map(drop)
    }

    fn state(node: &Node) -> usize {
        node.zone.neighbours.len()
    }

    fn held(node: &Node) -> Vec<Item> {
        node.zone.records.values().copied().collect()
    }

    fn label(node: &Node) -> String {
        let sides = sides(node.zone.prefix, node.dimensions);
        sides
            .map(|side| format!("{:.3}-{:.3}", side.start, side.start + side.length))
            .collect::<Vec<_>>()
            .join(" x ")
    }

    fn check(&self, everyone: &Everyone<Node>) -> anyhow::Result<()> {
        let zones = everyone.iter().map(|(&address, node)| (address, &node.zone)).collect();
        zones::check(&zones, &|one, other| self.abut(one, other))
    }
}

impl Overlay for Can {
    fn new(options: &super::Options) -> Self {
        Self { options: options.can.clone(), replicas: options.replicas }
    }

    async fn put(&self, message: Message<Node>, key: Item) -> Sent {
        for point in self.points(key) {
            let mut copy = message.clone();
            self.route(&mut copy, point, |_| false).await?;
            copy.here(|node| node.zone.records.insert(point, key));
        }
        Ok(())
    }

    /// Tries the replicas in turn, the nearest first.
    async fn get(&self, mut message: Message<Node>, key: Item) -> Sent {
        let mut points = self.points(key);
        let here = message.here(|node| node.zone.prefix);
        points.sort_by(|&one, &other| {
            self.distance_to(one)(here).total_cmp(&self.distance_to(other)(here))
        });
        for point in points {
            // Even if the route fails, the node at which it has ended may have the key.
            let _ = self.route(&mut message, point, |node| node.has_copy(key)).await;
            if message.here(|node| node.zone.records.contains_key(&point)) {
                let (answered, ()) =
                    join(message.answer(vec![key]), self.copy_if_hot(&message, key)).await;
                return answered.map(drop);
            }
            if message.here(|node| node.has_copy(key)) {
                return message.answer(vec![key]).await.map(drop);
            }
        }
        Err(Failed)
    }

    fn place_of(&self, key: Item) -> Option<String> {
        let format_point = |point| {
            let cell = sides(around(point, Prefix::MAX_DEPTH), self.options.dimensions);
            cell.map(|side| format!("{:.3}", side.start)).collect::<Vec<_>>().join(" x ")
        };
        Some(self.points(key).into_iter().map(format_point).collect::<Vec<_>>().join(" and "))
    }
}

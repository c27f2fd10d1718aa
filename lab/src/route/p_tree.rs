//! P-tree: each peer sees the ring as starting at itself, and keeps only the leftmost path of a
//! B+-tree over it. Neighbouring entries' subtrees may overlap but leave no gap, and that slack
//! spares most entries when peers come and go.
//!
//! Crainiceanu, Linga, Gehrke and Shanmugasundaram, "Querying peer-to-peer networks using P-trees",
//! 2004.
//!
//! Simplified: one periodic pass does the work of the paper's ping and stabilisation processes, and
//! fills every node of the path. The ring has no lists of successors, and joins take turns.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};

use super::ordered::{Ordered, Trees};
use crate::{
    args::count_in,
    net::{Failed, Item, Message, Sent},
    parts::{
        circle::{self, Seat, Seated},
        links::{InOrder, Link, best_first},
    },
    system::{Everyone, Newcomer, System},
};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Systems")]
#[group(id = "p-tree")]
pub struct Options {
    /// p-tree: a tree node has up to twice as many entries, and they lie at least this many apart
    #[arg(long, value_name = "D", default_value_t = 4, value_parser = count_in(2, 64))]
    pub order: usize,
}

pub struct PTree {
    order: usize,
}

/// One tree node of a peer's path.
#[derive(Clone, PartialEq)]
struct Level {
    /// The first is the peer itself.
    entries: Vec<Link>,
    /// The first peer that their subtrees do not reach. The root has none.
    edge: Option<Link>,
}

pub struct Node {
    seat: Seat,
    /// From the bottom up.
    path: Vec<Level>,
}

impl Node {
    /// What an entry for this peer stands for at `level`: its tree node below that, or itself alone.
    fn subtree(&self, level: usize) -> Level {
        let Seat { me, after, .. } = self.seat;
        let alone = || Level { entries: vec![me], edge: Some(after) };
        self.path[..level.min(self.path.len())].last().cloned().unwrap_or_else(alone)
    }
}

impl Level {
    /// Its edge, unless it reaches around the ring to `me`.
    fn edge_before(&self, me: Link) -> Option<Link> {
        self.edge.filter(|edge| me.distance_to(edge.name) > me.distance_to(self.entries[0].name))
    }
}

impl PTree {
    /// Whether `next` may follow the entry with this subtree: far enough to be of use, and so near
    /// that no peer between them is left out.
    fn may_follow(&self, subtree: &Level, edge: Link, next: Link) -> bool {
        let nearest = subtree.entries.get(self.order).unwrap_or(&edge);
        nearest.distance_to(next.name) <= nearest.distance_to(edge.name)
    }

    async fn rebuild(&self, message: &Message<Node>, level: usize) -> Sent<Level> {
        let (me, old, mut subtree) =
            message.here(|node| (node.seat.me, node.path.get(level).cloned(), node.subtree(level)));
        let mut entries = vec![me];
        while let Some(edge) = subtree.edge_before(me).filter(|_| entries.len() < 2 * self.order) {
            let kept = old
                .iter()
                .flat_map(|old| &old.entries)
                .find(|&&next| self.may_follow(&subtree, edge, next));
            let fresh = subtree.entries.get(self.order * 3 / 2).unwrap_or(&edge);
            let mut reached = Err(Failed);
            for &next in kept.into_iter().chain([fresh]) {
                reached = message.ask(next.address, |node| node.subtree(level)).await;
                if reached.is_ok() {
                    break;
                }
            }
            subtree = reached?;
            entries.push(subtree.entries[0]);
        }
        Ok(Level { entries, edge: subtree.edge_before(me) })
    }
}

impl InOrder for Node {
    fn me(&self) -> Link {
        self.seat.me
    }

    fn keys(&self) -> &BTreeSet<Item> {
        &self.seat.keys
    }

    fn keys_mut(&mut self) -> &mut BTreeSet<Item> {
        &mut self.seat.keys
    }

    fn links(&self) -> impl Iterator<Item = Link> {
        self.path.iter().flat_map(|level| &level.entries).copied().chain(self.seat.links())
    }
}

impl Seated for Node {
    fn seat(&self) -> &Seat {
        &self.seat
    }

    fn seat_mut(&mut self) -> &mut Seat {
        &mut self.seat
    }
}

impl System for PTree {
    type Node = Node;

    fn node(&self, newcomer: &Newcomer) -> Node {
        Node { seat: Seat::new(newcomer), path: Vec::new() }
    }

    async fn join(&self, mut message: Message<Node>, newcomer: &Newcomer) -> Sent {
        if let Some(contact) = newcomer.contact {
            message.go(contact).await?;
            Self::route(&mut message, newcomer.id).await?;
            circle::sit_down(&mut message, newcomer).await?;
            self.tend(message).await;
        }
        Ok(())
    }

    async fn leave(&self, message: Message<Node>) -> Sent {
        circle::stand_up(&message).await
    }

    async fn tend(&self, message: Message<Node>) -> bool {
        let before = message.here(|node| node.path.clone());
        for level in 0.. {
            // A subtree names a peer that has left, and its keeper must put that right first.
            let Ok(rebuilt) = self.rebuild(&message, level).await else { return true };
            let is_root = rebuilt.edge.is_none();
            message.here(|node| {
                let replaced =
                    level..if is_root { node.path.len() } else { node.path.len().min(level + 1) };
                node.path.splice(replaced, [rebuilt]);
            });
            if is_root {
                break;
            }
        }
        message.here(|node| node.path != before)
    }

    fn state(node: &Node) -> usize {
        node.state()
    }

    fn held(node: &Node) -> Vec<Item> {
        node.held()
    }

    fn label(node: &Node) -> String {
        format!("{:016x}", node.seat.me.name)
    }

    /// The paper's four properties: the number of entries, the leftmost entry, coverage and separation.
    fn check(&self, everyone: &Everyone<Node>) -> anyhow::Result<()> {
        circle::check(everyone)?;
        for node in everyone.values() {
            let me = node.seat.me;
            ensure!(node.path.last().is_some_and(|root| root.edge.is_none()), "{me:?} has no root");
            for (level, Level { entries, edge }) in node.path.iter().enumerate() {
                let counts = if edge.is_some() { self.order } else { 1 }..=2 * self.order;
                ensure!(
                    entries[0] == me && counts.contains(&entries.len()),
                    "{me:?} has a malformed level"
                );
                for (place, entry) in entries.iter().enumerate() {
                    let subtree =
                        everyone.get(&entry.address).context("an entry has left")?.subtree(level);
                    let is_sound = match (subtree.edge_before(me), entries.get(place + 1)) {
                        (Some(reach), Some(&next)) => self.may_follow(&subtree, reach, next),
                        (reach, next) => next.is_none() && reach == *edge,
                    };
                    ensure!(is_sound, "{me:?} lacks coverage or separation at level {level}");
                }
            }
        }
        Ok(())
    }
}

impl Ordered for PTree {
    fn new(options: &Trees) -> Self {
        Self { order: options.p_tree.order }
    }

    async fn route(message: &mut Message<Node>, key: Item) -> Sent {
        let next_hops = |node: &mut Node| {
            let closer =
                node.links().filter(|link| link.distance_to(key) < node.me().distance_to(key));
            (!node.seat.owns(key)).then(|| best_first(closer, |link| link.distance_to(key)))
        };
        message.follow(next_hops).await
    }
}

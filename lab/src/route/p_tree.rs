//! P-tree: each peer sees the ring as starting at itself, and keeps only the leftmost path of a
//! B+-tree over it. Neighbouring entries' subtrees may overlap but leave no gap, and that slack
//! spares most entries when peers come and go.
//!
//! Crainiceanu, Linga, Gehrke and Shanmugasundaram, "Querying peer-to-peer networks using P-trees",
//! 2004.
//!
//! Simplified: one periodic pass does the work of the paper's ping and stabilisation processes, and
//! fills every node of the path. The ring has no lists of successors, and joins take turns.

use anyhow::{Context, ensure};

use super::ordered::{Ordered, Trees};
use crate::{
    args::count_in,
    net::{Failed, Item, Message, Sent},
    parts::{
        linked_ring::{self, OnLinkedRing, RingLinks},
        links::{Link, OrderedNode, RoutingTable, best_first},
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
    /// The peers at which the subtrees start. The first is this peer itself.
    entries: Vec<Link>,
    /// The first peer that the entries' subtrees do not reach. The root has none.
    edge: Option<Link>,
}

type Node = OrderedNode<Table>;

pub struct Table {
    ring: RingLinks,
    /// The leftmost path of the peer's tree, from the bottom up.
    path: Vec<Level>,
}

impl Table {
    /// What an entry for this peer stands for at `level`: its tree node below that, or itself
    /// alone.
    fn subtree(&self, level: usize) -> Level {
        match self.path[..level.min(self.path.len())].last() {
            Some(below) => below.clone(),
            None => Level { entries: vec![self.ring.me], edge: Some(self.ring.successor) },
        }
    }
}

impl Level {
    /// The edge, unless this subtree reaches around the ring to `me`.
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
        let me = message.here(|node| node.table.ring.me);
        let old = message.here(|node| node.table.path.get(level).cloned());
        let mut subtree = message.here(|node| node.table.subtree(level));
        let mut entries = vec![me];
        while let Some(edge) = subtree.edge_before(me)
            && entries.len() < 2 * self.order
        {
            let kept = old
                .iter()
                .flat_map(|old| &old.entries)
                .find(|&&next| self.may_follow(&subtree, edge, next));
            let fresh = subtree.entries.get(self.order * 3 / 2).unwrap_or(&edge);
            let mut reached = Err(Failed);
            for &next in kept.into_iter().chain([fresh]) {
                reached = message.ask(next.address, |node| node.table.subtree(level)).await;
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

impl RoutingTable for Table {
    fn me(&self) -> Link {
        self.ring.me
    }

    fn links(&self) -> impl Iterator<Item = Link> {
        self.path.iter().flat_map(|level| &level.entries).copied().chain(self.ring.links())
    }
}

impl OnLinkedRing for Table {
    fn ring(&self) -> &RingLinks {
        &self.ring
    }

    fn ring_mut(&mut self) -> &mut RingLinks {
        &mut self.ring
    }
}

impl System for PTree {
    type Node = Node;

    fn node(&self, newcomer: &Newcomer) -> Node {
        Node::new(Table { ring: RingLinks::new(newcomer), path: Vec::new() })
    }

    async fn join(&self, mut message: Message<Node>, newcomer: &Newcomer) -> Sent {
        if let Some(contact) = newcomer.contact {
            message.go(contact).await?;
            Self::route(&mut message, newcomer.id).await?;
            linked_ring::link_in(&mut message, newcomer).await?;
            self.maintain(message).await;
        }
        Ok(())
    }

    async fn leave(&self, message: Message<Node>) -> Sent {
        linked_ring::unlink(&message).await
    }

    async fn maintain(&self, message: Message<Node>) -> bool {
        let before = message.here(|node| node.table.path.clone());
        for level in 0.. {
            // Rebuilding fails if a subtree names a peer that has left. The subtree's owner must
            // put that right first, so another round is due.
            let Ok(rebuilt) = self.rebuild(&message, level).await else { return true };
            let is_root = rebuilt.edge.is_none();
            message.here(|node| {
                let path = &mut node.table.path;
                let end = if is_root { path.len() } else { path.len().min(level + 1) };
                path.splice(level..end, [rebuilt]);
            });
            if is_root {
                break;
            }
        }
        message.here(|node| node.table.path != before)
    }

    fn state(node: &Node) -> usize {
        node.state()
    }

    fn held(node: &Node) -> Vec<Item> {
        node.held()
    }

    fn label(node: &Node) -> String {
        format!("{:016x}", node.table.ring.me.name)
    }

    /// Checks the paper's four properties: the number of entries, the leftmost entry, coverage and
    /// separation.
    fn check(&self, everyone: &Everyone<Node>) -> anyhow::Result<()> {
        linked_ring::check(everyone)?;
        for node in everyone.values() {
            let me = node.table.ring.me;
            ensure!(
                node.table.path.last().is_some_and(|root| root.edge.is_none()),
                "{me:?} has no root"
            );
            for (level, Level { entries, edge }) in node.table.path.iter().enumerate() {
                let min_entries = if edge.is_some() { self.order } else { 1 };
                let counts = min_entries..=2 * self.order;
                ensure!(
                    entries[0] == me && counts.contains(&entries.len()),
                    "{me:?} has a malformed level"
                );
                for (place, entry) in entries.iter().enumerate() {
                    let peer = everyone.get(&entry.address).context("an entry has left")?;
                    let subtree = peer.table.subtree(level);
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
    type Table = Table;

    fn new(options: &Trees) -> Self {
        Self { order: options.p_tree.order }
    }

    async fn route(message: &mut Message<Node>, key: Item) -> Sent {
        let next_hops = |node: &mut Node| {
            if node.table.ring.owns(key) {
                return None;
            }
            let own_distance = node.table.ring.me.distance_to(key);
            let closer = node.table.links().filter(|link| link.distance_to(key) < own_distance);
            Some(best_first(closer, |link| link.distance_to(key)))
        };
        message.follow(next_hops).await
    }
}

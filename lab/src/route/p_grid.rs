//! P-Grid: each peer is a leaf of a binary trie over the keys, and for each bit of its path knows
//! some peers on the other side. Each hop so resolves at least one bit. Peers that share a leaf are
//! replicas of each other.
//!
//! Aberer, "P-Grid", 2001. Ranges are the shower of Datta, Hauswirth, John, Schmidt and Aberer,
//! 2005.
//!
//! Simplified: the trie grows by joins at random keys and not by random meetings, and a leaf splits
//! when it has enough peers, whatever its data. A peer that leaves tells those that refer to it,
//! where P-Grid would let them find out. Joins take turns.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use anyhow::ensure;
use kruh_proto::Prefix;
use rand::RngExt;

use super::{Overlay, answer_if_held};
use crate::{
    args::count_in,
    net::{Address, Failed, Item, Message, Sent, clock, spread},
    parts::prefixes::{self, bits, contains, format_prefix, other_side},
    system::{Everyone, Newcomer, System},
};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Systems")]
#[group(id = "p-grid")]
pub struct Options {
    /// p-grid: a leaf splits when each half can have this many peers
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = count_in(1, 32))]
    pub leaf_peers: usize,

    /// p-grid: the peers that are known on the other side of each bit, at most
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = count_in(1, 16))]
    pub references: usize,
}

pub struct PGrid {
    pub options: Options,
}

#[derive(Clone)]
pub struct Node {
    path: Prefix,
    /// All the peers of this leaf, this one included.
    replicas: BTreeSet<Address>,
    /// For each bit of the path, some peers on the other side.
    references: Vec<BTreeSet<Address>>,
    /// All peers that refer to this one, and some that no longer do.
    referrers: BTreeSet<Address>,
    keys: BTreeSet<Item>,
}

impl Node {
    /// The next hops across bit `level`. The replicas come last, since they have other references
    /// to try.
    fn choices(&self, level: u8) -> Vec<Address> {
        let references =
            clock::shuffled(self.references[usize::from(level)].iter().copied().collect());
        references.into_iter().chain(self.replicas.iter().copied()).collect()
    }

    fn all_references(&self) -> Vec<Address> {
        self.references.iter().flatten().copied().collect()
    }
}

async fn route(message: &mut Message<Node>, key: Item) -> Sent {
    let next_hops = |node: &mut Node| {
        if contains(node.path, key) {
            return None;
        }
        let level = (bits(node.path) ^ key).leading_zeros() as u8;
        Some(node.choices(level))
    };
    message.follow(next_hops).await
}

/// Tells the referrers of the peer that `message` is at to refer to `heir` instead.
async fn redirect(message: &Message<Node>, heir: Address) -> Sent {
    let me = message.at();
    let referrers = message.here(|node| std::mem::take(&mut node.referrers));
    let replace = |node: &mut Node| {
        for references in &mut node.references {
            if references.remove(&me) {
                references.insert(heir);
            }
        }
    };
    message.tell_all(referrers.iter().copied(), replace).await;
    message.tell(heir, |node| node.referrers.extend(referrers)).await?;
    let references = message.here(|node| node.all_references());
    message.tell_all(references, |node| _ = node.referrers.remove(&me)).await;
    Ok(())
}

/// The peer gives up its leaf to its replicas, or to the sibling leaf. If it has neither, the
/// result is a peer below its sibling.
async fn step_aside(message: &Message<Node>) -> Sent<Option<Address>> {
    let me = message.at();
    let own = message.here(|node| node.clone());
    if let Some(&heir) = own.replicas.iter().find(|&&replica| replica != me) {
        redirect(message, heir).await?;
        message.tell_all(own.replicas, |node| _ = node.replicas.remove(&me)).await;
        return Ok(None);
    }
    let heir = *own.references.last().and_then(BTreeSet::first).ok_or(Failed)?;
    let (path, heirs) = message.ask(heir, |node| (node.path, node.replicas.clone())).await?;
    let parent = match path.parent() {
        Some(parent) if path.depth() == own.path.depth() => parent,
        _ => return Ok(Some(heir)),
    };
    let merge = |node: &mut Node| {
        node.path = parent;
        node.references.pop();
        node.keys.extend(&own.keys);
    };
    message.tell_all(heirs, merge).await;
    redirect(message, heir).await?;
    Ok(None)
}

impl PGrid {
    /// Looks up random keys on the other side of each bit.
    async fn find_references(
        &self,
        message: &Message<Node>,
        path: Prefix,
    ) -> Sent<Vec<BTreeSet<Address>>> {
        let mut references = vec![BTreeSet::new(); path.depth().into()];
        for (level, found) in (0..).zip(&mut references) {
            for _ in 0..self.options.references {
                let mut seeker = message.clone();
                let key = clock::random(|rng| rng.random_range(other_side(path, level).span()));
                route(&mut seeker, key).await?;
                seeker.here(|node| node.referrers.insert(message.origin()));
                found.insert(seeker.at());
                seeker.pass(message.at()).await?;
            }
        }
        Ok(references)
    }

    async fn split(&self, message: &Message<Node>, path: Prefix, peers: Vec<Address>) -> Sent {
        let (lower, upper) = peers.split_at(peers.len() / 2);
        let [zero, one] = path.children().ok_or(Failed)?;
        for (path, own, others) in [(zero, lower, upper), (one, upper, lower)] {
            let specialise = |node: &mut Node| {
                node.path = path;
                node.replicas = own.iter().copied().collect();
                let references =
                    clock::shuffled(others.to_vec()).into_iter().take(self.options.references);
                node.references.push(references.collect());
                node.referrers.extend(others);
                node.keys.retain(|&key| contains(path, key));
            };
            message.tell_all(own.iter().copied(), specialise).await;
        }
        Ok(())
    }

    /// Each peer passes the query into those subtrees below its own level that the range meets.
    pub async fn shower(message: Message<Node>, range: &RangeInclusive<Item>) {
        let meets = |subtree: Prefix| {
            bits(subtree) <= *range.end() && range.start() <= subtree.span().end()
        };
        // A branch is the level of a subtree to enter, or `None` for the peer's own answer.
        let branches = |message: Message<Node>, from_level: u8| {
            let path = message.here(|node| node.path);
            let levels = (from_level..path.depth()).filter(|&level| meets(other_side(path, level)));
            let mut branches: Vec<_> = levels.map(|level| (message.clone(), Some(level))).collect();
            if meets(path) {
                branches.push((message, None));
            }
            branches
        };
        spread(branches(message, 0), async |(mut message, level)| {
            let Some(level) = level else {
                let keys = message.here(|node| node.keys.range(range.clone()).copied().collect());
                message.answer(keys).await?;
                return Ok(Vec::new());
            };
            let subtree = other_side(message.here(|node| node.path), level);
            let into_subtree = |node: &mut Node| {
                if node.path.overlaps(subtree) {
                    return None;
                }
                let level = (bits(node.path) ^ bits(subtree)).leading_zeros() as u8;
                Some(node.choices(level))
            };
            message.follow(into_subtree).await?;
            Ok(branches(message, level + 1))
        })
        .await;
    }
}

impl System for PGrid {
    type Node = Node;

    fn node(&self, newcomer: &Newcomer) -> Node {
        Node {
            path: Prefix::RING,
            replicas: [newcomer.address].into(),
            references: Vec::new(),
            referrers: BTreeSet::new(),
            keys: BTreeSet::new(),
        }
    }

    async fn join(&self, mut message: Message<Node>, newcomer: &Newcomer) -> Sent {
        let Some(contact) = newcomer.contact else { return Ok(()) };
        message.go(contact).await?;
        route(&mut message, newcomer.id).await?;
        let mut copy = message.here(|node| node.clone());
        copy.references = self.find_references(&message, copy.path).await?;
        copy.referrers.clear();
        let path = copy.path;
        let others = copy.replicas.clone();
        copy.replicas.insert(newcomer.address);
        let peers: Vec<_> = copy.replicas.iter().copied().collect();
        message.go(newcomer.address).await?;
        message.here(|node| *node = copy);
        if peers.len() >= 2 * self.options.leaf_peers {
            return self.split(&message, path, peers).await;
        }
        message.tell_all(others, |node| _ = node.replicas.insert(newcomer.address)).await;
        Ok(())
    }

    /// If the leaver cannot step aside itself, a deeper peer that can takes its place.
    async fn leave(&self, message: Message<Node>) -> Sent {
        let mut seeker = message.clone();
        while let Some(deeper) = step_aside(&seeker).await? {
            seeker.go(deeper).await?;
        }
        let heir = seeker.at();
        if heir != message.at() {
            let leaver = seeker.ask(message.at(), |node| node.clone()).await?;
            let references = leaver.all_references();
            seeker.here(|node| {
                *node = Node { replicas: [heir].into(), referrers: BTreeSet::new(), ..leaver }
            });
            seeker.tell_all(references, |node| _ = node.referrers.insert(heir)).await;
            redirect(&message, heir).await?;
        }
        Ok(())
    }

    fn state(node: &Node) -> usize {
        node.all_references().len() + node.replicas.len() - 1
    }

    fn held(node: &Node) -> Vec<Item> {
        node.keys.iter().copied().collect()
    }

    fn label(node: &Node) -> String {
        format_prefix(node.path)
    }

    fn check(&self, everyone: &Everyone<Node>) -> anyhow::Result<()> {
        let mut leaves = BTreeMap::<_, BTreeSet<_>>::new();
        for (&address, node) in everyone {
            leaves.entry(node.path).or_default().insert(address);
        }
        prefixes::check_tiling(leaves.keys().copied())?;
        for node in everyone.values() {
            let name = format_prefix(node.path);
            let agree = node.replicas == leaves[&node.path]
                && node.replicas.iter().all(|at| everyone[at].keys == node.keys);
            ensure!(agree, "the replicas of {name} differ");
            ensure!(
                node.keys.iter().all(|&key| contains(node.path, key)),
                "{name} holds another's key"
            );
            ensure!(
                node.references.len() == usize::from(node.path.depth()),
                "{name} has wrong levels"
            );
            for (level, references) in (0..).zip(&node.references) {
                let is_across = |at| {
                    everyone
                        .get(at)
                        .is_some_and(|other| other_side(node.path, level).covers(other.path))
                };
                ensure!(
                    !references.is_empty() && references.iter().all(is_across),
                    "{name} has wrong references"
                );
            }
        }
        Ok(())
    }
}

impl Overlay for PGrid {
    fn new(options: &super::Options) -> Self {
        Self { options: options.trees.p_grid.clone() }
    }

    async fn put(&self, mut message: Message<Node>, key: Item) -> Sent {
        route(&mut message, key).await?;
        let replicas = message.here(|node| node.replicas.clone());
        message.tell_all(replicas, |node| _ = node.keys.insert(key)).await;
        Ok(())
    }

    async fn get(&self, mut message: Message<Node>, key: Item) -> Sent {
        route(&mut message, key).await?;
        answer_if_held(&message, key, |node| node.keys.contains(&key)).await
    }
}

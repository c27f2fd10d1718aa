//! A node's routing state: the leaf set, Chord's fingers and Pastry's rows. The state is a pure
//! function of the peers that are up, so a peer is in a table only while it answers.

use std::{collections::BTreeMap, time::Duration};

use kruh_messages::overlay::Routing;
use kruh_proto::{Id, Peer};

/// The ring holds together unless this many neighbours in a row fail at once.
pub(crate) const LEAVES_EACH_SIDE: usize = 8;

#[derive(Debug, Clone)]
pub(crate) struct Tables {
    me: Id,
    /// Clockwise from here: the successors, then the predecessors.
    leaves: Vec<Peer>,
    /// The first peer at a distance of 2^i or more, for each i that has one below 2^(i+1).
    fingers: BTreeMap<u32, Peer>,
    /// By shared hexadecimal digits and the next digit: the nearest such peer by round trip.
    rows: BTreeMap<(usize, u8), (Peer, Duration)>,
}

impl Tables {
    pub fn new(me: Id) -> Self {
        Self { me, leaves: Vec::new(), fingers: BTreeMap::new(), rows: BTreeMap::new() }
    }

    /// Puts a peer that is in no table yet wherever it is better than the one there.
    pub fn insert(&mut self, peer: &Peer, round_trip: Duration) {
        let me = self.me;
        let distance = self.me.distance_to(peer.id);
        if peer.id == me {
            return;
        }
        if self.covers(peer.id) {
            let place = self.leaves.partition_point(|leaf| me.distance_to(leaf.id) < distance);
            self.leaves.insert(place, peer.clone());
            if self.leaves.len() > 2 * LEAVES_EACH_SIDE {
                self.leaves.remove(LEAVES_EACH_SIDE);
            }
        }
        if self.is_closer_finger(peer.id) {
            self.fingers.insert(finger(me, peer.id), peer.clone());
        }
        if self.rows.get(&slot(me, peer.id)).is_none_or(|&(_, held)| round_trip < held) {
            self.rows.insert(slot(me, peer.id), (peer.clone(), round_trip));
        }
    }

    pub fn is_leaf(&self, id: Id) -> bool {
        self.covers(id) && self.leaves().any(|leaf| leaf.id == id)
    }

    pub fn contains(&self, id: Id) -> bool {
        if id == self.me {
            return false;
        }
        self.rows.get(&slot(self.me, id)).is_some_and(|(held, _)| held.id == id)
            || self.fingers.get(&finger(self.me, id)).is_some_and(|held| held.id == id)
            || self.is_leaf(id)
    }

    pub fn leaves(&self) -> impl DoubleEndedIterator<Item = &Peer> {
        self.leaves.iter()
    }

    /// What Chord knows: the leaves and the fingers. A peer may come twice.
    pub fn leaves_and_fingers(&self) -> impl Iterator<Item = &Peer> {
        self.leaves().chain(self.fingers.values())
    }

    /// A peer may come more than once.
    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.leaves_and_fingers().chain(self.rows.values().map(|(peer, _)| peer))
    }

    /// The entries that can also fill the rows of the node `other`.
    pub fn rows_for(&self, other: Id) -> Vec<Peer> {
        let last = (self.me.shared_digits(other), u8::MAX);
        self.rows.range(..=last).map(|(_, (peer, _))| peer.clone()).collect()
    }

    /// Whether the ring is so small that the leaf set is all of it.
    pub fn is_whole_ring(&self) -> bool {
        self.leaves.len() < 2 * LEAVES_EACH_SIDE
    }

    /// Whether `target` lies among the leaves.
    pub fn covers(&self, target: Id) -> bool {
        if self.is_whole_ring() {
            return true;
        }
        let last = self.leaves[LEAVES_EACH_SIDE - 1].id;
        let first = self.leaves[LEAVES_EACH_SIDE].id;
        first.distance_to(target) <= first.distance_to(last)
    }

    /// Whether a peer with this id would fill a gap or be a closer neighbour.
    pub fn wants(&self, id: Id) -> bool {
        id != self.me
            && (self.covers(id)
                || self.is_closer_finger(id)
                || !self.rows.contains_key(&slot(self.me, id)))
    }

    /// Where a message for `target` goes next, or `None` if it has arrived.
    pub fn next_hop(&self, target: Id, routing: Routing, avoid: &[Id]) -> Option<&Peer> {
        let usable = |peer: &&Peer| !avoid.contains(&peer.id);
        let far_hop = match routing {
            _ if self.covers(target) => None,
            Routing::Chord => self.closest_preceding(target, usable),
            Routing::Pastry => self.longer_prefix_or_nearer(target, usable),
        };
        if far_hop.is_some() {
            return far_hop;
        }
        let successor = self.leaves().filter(usable).min_by_key(|peer| target.distance_to(peer.id));
        successor.filter(|peer| target.distance_to(peer.id) < target.distance_to(self.me))
    }

    fn is_closer_finger(&self, id: Id) -> bool {
        let is_closer = |held: &Peer| self.me.distance_to(id) < self.me.distance_to(held.id);
        self.fingers.get(&finger(self.me, id)).is_none_or(is_closer)
    }

    /// Chord's step: the known peer that most closely precedes `target`.
    fn closest_preceding(&self, target: Id, usable: impl Fn(&&Peer) -> bool) -> Option<&Peer> {
        let nearest =
            self.leaves_and_fingers().filter(usable).min_by_key(|peer| peer.id.distance_to(target));
        nearest.filter(|peer| peer.id.distance_to(target) < self.me.distance_to(target))
    }

    /// Pastry's step: a peer that shares a longer prefix with `target`, or else one that shares as
    /// long a prefix and is nearer.
    fn longer_prefix_or_nearer(
        &self,
        target: Id,
        usable: impl Fn(&&Peer) -> bool,
    ) -> Option<&Peer> {
        let gap = |id: Id| id.distance_to(target).min(target.distance_to(id));
        let (shared, digit) = slot(self.me, target);
        if let Some((peer, _)) = self.rows.get(&(shared, digit))
            && usable(&peer)
        {
            return Some(peer);
        }
        let as_long = self.peers().filter(|peer| peer.id.shared_digits(target) >= shared);
        let nearest = as_long.filter(&usable).min_by_key(|peer| gap(peer.id));
        nearest.filter(|peer| gap(peer.id) < gap(self.me))
    }
}

/// The number of the finger that `other` would fill. `other` must differ from `me`.
fn finger(me: Id, other: Id) -> u32 {
    me.distance_to(other).log2().unwrap_or(0)
}

/// The row and column that `other` would fill. `other` must differ from `me`.
fn slot(me: Id, other: Id) -> (usize, u8) {
    let shared = me.shared_digits(other);
    (shared, other.digit(shared))
}

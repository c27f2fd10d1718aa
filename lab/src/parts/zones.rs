//! A space that is halved for each node that joins, and whose halves merge as nodes leave. CAN
//! makes a torus of it, and HyperCuP a hypercube: they differ in which zones touch.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use kruh_proto::Prefix;

use super::prefixes::{self, contains, format_prefix, sibling};
use crate::net::{Address, Failed, Item, Message, Sent};

/// Whether two zones are neighbours. Whatever touches a half must touch the whole.
pub type Adjacency<'a> = &'a dyn Fn(Prefix, Prefix) -> bool;

#[derive(Clone)]
pub struct Zone<V> {
    pub prefix: Prefix,
    pub neighbours: BTreeMap<Address, Prefix>,
    /// The zone's records, by their points.
    pub records: BTreeMap<Item, V>,
}

impl<V> Default for Zone<V> {
    fn default() -> Self {
        Self { prefix: Prefix::RING, neighbours: BTreeMap::new(), records: BTreeMap::new() }
    }
}

impl<V> Zone<V> {
    /// Notes which node has which zone now. `None` stands for a node that has given its zone up.
    fn update_neighbours(
        &mut self,
        changes: &[(Address, Option<Prefix>)],
        are_adjacent: Adjacency,
    ) {
        for &(address, prefix) in changes {
            match prefix {
                Some(prefix)
                    if !prefix.overlaps(self.prefix) && are_adjacent(prefix, self.prefix) =>
                {
                    self.neighbours.insert(address, prefix);
                }
                _ => {
                    self.neighbours.remove(&address);
                }
            }
        }
    }

    /// The neighbours that lie in `subtree`.
    pub fn neighbours_in(&self, subtree: Prefix) -> impl Iterator<Item = (Address, Prefix)> {
        self.neighbours
            .iter()
            .map(|(&at, &prefix)| (at, prefix))
            .filter(move |&(_, prefix)| subtree.covers(prefix))
    }

    pub fn addresses(&self) -> Vec<Address> {
        self.neighbours.keys().copied().collect()
    }
}

pub trait Zoned {
    type Record: Clone;

    fn zone(&mut self) -> &mut Zone<Self::Record>;
}

/// The node at which `message` is gives the upper half of its zone to `newcomer`.
pub async fn split<N: Zoned>(
    message: &Message<N>,
    newcomer: Address,
    are_adjacent: Adjacency<'_>,
) -> Sent {
    let old = message.here(|node| node.zone().clone());
    let [lower, upper] = old.prefix.children().ok_or(Failed)?;
    let changes = [(message.at(), Some(lower)), (newcomer, Some(upper))];
    let half = |prefix| {
        let mut half = Zone { prefix, ..old.clone() };
        half.records.retain(|&point, _| contains(prefix, point));
        half.neighbours.retain(|_, &mut other| are_adjacent(other, prefix));
        half.update_neighbours(&changes, are_adjacent);
        half
    };
    message.tell(newcomer, |node| *node.zone() = half(upper)).await?;
    message.here(|node| *node.zone() = half(lower));
    message
        .tell_all(old.addresses(), |node| node.zone().update_neighbours(&changes, are_adjacent))
        .await;
    Ok(())
}

/// Gives the zone up. If its sibling has been split, the message seeks two siblings down there:
/// they merge, and the node that this frees takes the zone over. The result is the node that has it
/// now, or `None` if there is no other.
pub async fn vacate<N: Zoned>(
    message: &Message<N>,
    are_adjacent: Adjacency<'_>,
) -> Sent<Option<Address>> {
    if message.here(|node| node.zone().prefix) == Prefix::RING {
        return Ok(None);
    }
    let mut seeker = message.clone();
    let merged = loop {
        let wanted = seeker.here(|node| sibling(node.zone().prefix)).ok_or(Failed)?;
        let (next, next_zone) =
            seeker.here(|node| node.zone().neighbours_in(wanted).next()).ok_or(Failed)?;
        if next_zone == wanted {
            merge(&seeker, next, are_adjacent).await?;
            break next;
        }
        seeker.go(next).await?;
    };
    if seeker.at() == message.at() {
        return Ok(Some(merged));
    }
    let zone = seeker.ask(message.at(), |node| node.zone().clone()).await?;
    let neighbours = zone.addresses();
    let changes = [(message.at(), None), (seeker.at(), Some(zone.prefix))];
    seeker.here(|node| *node.zone() = zone);
    seeker.tell_all(neighbours, |node| node.zone().update_neighbours(&changes, are_adjacent)).await;
    Ok(Some(seeker.at()))
}

async fn merge<N: Zoned>(message: &Message<N>, heir: Address, are_adjacent: Adjacency<'_>) -> Sent {
    let given = message.here(|node| node.zone().clone());
    let whole = given.prefix.parent().ok_or(Failed)?;
    let changes = [(message.at(), None), (heir, Some(whole))];
    let mut handover = message.clone();
    handover.go(heir).await?;
    let neighbours = handover.here(|node| {
        let zone = node.zone();
        zone.prefix = whole;
        zone.records.extend(given.records);
        zone.neighbours.extend(given.neighbours);
        zone.update_neighbours(&changes, are_adjacent);
        zone.addresses()
    });
    handover
        .tell_all(neighbours, |node| node.zone().update_neighbours(&changes, are_adjacent))
        .await;
    Ok(())
}

/// Checks that the zones tile the space, hold their own records, and know exactly those that touch
/// them.
pub fn check<V>(zones: &BTreeMap<Address, &Zone<V>>, are_adjacent: Adjacency) -> Result<()> {
    prefixes::check_tiling(zones.values().map(|zone| zone.prefix))?;
    let owners: BTreeMap<_, _> =
        zones.iter().map(|(&address, zone)| (zone.prefix, address)).collect();
    for zone in zones.values() {
        let mut touching = BTreeMap::new();
        let mut subtrees = vec![Prefix::RING];
        while let Some(subtree) = subtrees.pop() {
            let is_near = subtree.overlaps(zone.prefix) || are_adjacent(subtree, zone.prefix);
            if !is_near || subtree == zone.prefix {
                continue;
            }
            if let Some(&owner) = owners.get(&subtree) {
                touching.insert(owner, subtree);
            } else {
                subtrees.extend(subtree.children().into_iter().flatten());
            }
        }
        ensure!(zone.neighbours == touching, "{} has wrong neighbours", format_prefix(zone.prefix));
        let are_own = zone.records.keys().all(|&point| contains(zone.prefix, point));
        ensure!(are_own, "{} holds another's record", format_prefix(zone.prefix));
    }
    Ok(())
}

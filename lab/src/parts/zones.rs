//! A space that is halved for each node that joins, and whose halves merge as nodes leave. CAN
//! makes a torus of it, and HyperCuP a hypercube: they differ in which zones touch.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use kruh_proto::Prefix;

use super::prefixes::{self, contains, sibling, spell};
use crate::net::{Address, Failed, Item, Message, Sent};

/// Whether two zones are neighbours. Whatever touches a half must touch the whole.
pub type Touch<'a> = &'a dyn Fn(Prefix, Prefix) -> bool;

#[derive(Clone)]
pub struct Zone<V> {
    pub prefix: Prefix,
    pub neighbours: BTreeMap<Address, Prefix>,
    /// By their points.
    pub records: BTreeMap<Item, V>,
}

impl<V> Default for Zone<V> {
    fn default() -> Self {
        Self { prefix: Prefix::RING, neighbours: BTreeMap::new(), records: BTreeMap::new() }
    }
}

impl<V> Zone<V> {
    /// Takes note of who has which zone now; `None` if a node has given its up.
    fn hear(&mut self, news: &[(Address, Option<Prefix>)], touch: Touch) {
        for &(address, prefix) in news {
            match prefix
                .filter(|&prefix| !prefix.overlaps(self.prefix) && touch(prefix, self.prefix))
            {
                Some(prefix) => self.neighbours.insert(address, prefix),
                None => self.neighbours.remove(&address),
            };
        }
    }

    /// The neighbours that lie in `subtree`.
    pub fn neighbours_in(&self, subtree: Prefix) -> impl Iterator<Item = (Address, Prefix)> {
        self.neighbours
            .iter()
            .map(|(&at, &prefix)| (at, prefix))
            .filter(move |&(_, prefix)| subtree.covers(prefix))
    }

    fn addresses(&self) -> Vec<Address> {
        self.neighbours.keys().copied().collect()
    }
}

pub trait Zoned {
    type Record: Clone;

    fn zone(&mut self) -> &mut Zone<Self::Record>;
}

/// The node at which `message` is gives the upper half of its zone to `newcomer`.
pub async fn split<N: Zoned>(message: &Message<N>, newcomer: Address, touch: Touch<'_>) -> Sent {
    let old = message.here(|node| node.zone().clone());
    let [lower, upper] = old.prefix.children().ok_or(Failed)?;
    let news = [(message.at(), Some(lower)), (newcomer, Some(upper))];
    let half = |prefix| {
        let mut half = Zone { prefix, ..old.clone() };
        half.records.retain(|&point, _| contains(prefix, point));
        half.neighbours.retain(|_, &mut other| touch(other, prefix));
        half.hear(&news, touch);
        half
    };
    message.tell(newcomer, |node| *node.zone() = half(upper)).await?;
    message.here(|node| *node.zone() = half(lower));
    message.tell_all(old.addresses(), |node| node.zone().hear(&news, touch)).await;
    Ok(())
}

/// Gives the zone up. If its sibling has been split, the message seeks two siblings down there:
/// they merge, and the node that this frees takes the zone over. The result is the node that has it
/// now, or `None` if there is no other.
pub async fn vacate<N: Zoned>(message: &Message<N>, touch: Touch<'_>) -> Sent<Option<Address>> {
    if message.here(|node| node.zone().prefix) == Prefix::RING {
        return Ok(None);
    }
    let mut seeker = message.clone();
    let merged = loop {
        let (wanted, (next, its_zone)) = seeker
            .here(|node| {
                let wanted = sibling(node.zone().prefix)?;
                Some((wanted, node.zone().neighbours_in(wanted).next()?))
            })
            .ok_or(Failed)?;
        if its_zone == wanted {
            merge(&seeker, next, touch).await?;
            break next;
        }
        seeker.go(next).await?;
    };
    if seeker.at() == message.at() {
        return Ok(Some(merged));
    }
    let zone = seeker.ask(message.at(), |node| node.zone().clone()).await?;
    let (neighbours, news) =
        (zone.addresses(), [(message.at(), None), (seeker.at(), Some(zone.prefix))]);
    seeker.here(|node| *node.zone() = zone);
    seeker.tell_all(neighbours, |node| node.zone().hear(&news, touch)).await;
    Ok(Some(seeker.at()))
}

async fn merge<N: Zoned>(message: &Message<N>, heir: Address, touch: Touch<'_>) -> Sent {
    let given = message.here(|node| node.zone().clone());
    let whole = given.prefix.parent().ok_or(Failed)?;
    let news = [(message.at(), None), (heir, Some(whole))];
    let mut handover = message.clone();
    handover.go(heir).await?;
    let neighbours = handover.here(|node| {
        let zone = node.zone();
        zone.prefix = whole;
        zone.records.extend(given.records);
        zone.neighbours.extend(given.neighbours);
        zone.hear(&news, touch);
        zone.addresses()
    });
    handover.tell_all(neighbours, |node| node.zone().hear(&news, touch)).await;
    Ok(())
}

/// The zones tile the space, hold their own records, and know exactly those that touch them.
pub fn check<V>(zones: &BTreeMap<Address, &Zone<V>>, touch: Touch) -> Result<()> {
    prefixes::check_tiling(zones.values().map(|zone| zone.prefix))?;
    let owners: BTreeMap<_, _> =
        zones.iter().map(|(&address, zone)| (zone.prefix, address)).collect();
    for zone in zones.values() {
        let (mut touching, mut subtrees) = (BTreeMap::new(), vec![Prefix::RING]);
        while let Some(subtree) = subtrees.pop() {
            match owners.get(&subtree) {
                _ if !subtree.overlaps(zone.prefix) && !touch(subtree, zone.prefix) => {}
                Some(_) if subtree == zone.prefix => {}
                Some(&owner) => _ = touching.insert(owner, subtree),
                None => subtrees.extend(subtree.children().into_iter().flatten()),
            }
        }
        ensure!(zone.neighbours == touching, "{} has wrong neighbours", spell(zone.prefix));
        let are_own = zone.records.keys().all(|&point| contains(zone.prefix, point));
        ensure!(are_own, "{} holds another's record", spell(zone.prefix));
    }
    Ok(())
}

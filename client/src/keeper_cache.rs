//! Caches who keeps each shard, and holds links to those keepers that can be reached.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kruh_proto::{Id, Peer, Prefix, client::Shortcut};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::session::{Dialer, Node};

/// Behind a published port no keeper can ever be reached, so failed dials are rarely repeated.
const REDIAL_PAUSE: Duration = Duration::from_secs(30);
/// After a witness has been late, keepers confirm their own terms for this long.
const WITNESS_REST: Duration = Duration::from_secs(1);
/// The cache starts afresh at this size.
const MAX_SHARDS: usize = 1 << 16;
/// Further keepers are reached through the home node.
const MAX_LINKS: usize = 256;

enum Link {
    Open(Node),
    /// A dial is under way or has failed, and the next may start at this time.
    NotBefore(Instant),
}

#[derive(Default)]
struct Known {
    /// No two of these prefixes overlap.
    shards: BTreeMap<Prefix, Shortcut>,
    links: BTreeMap<Id, Link>,
    /// Until this time no witness is asked.
    witnesses_rest_until: Option<Instant>,
}

impl Known {
    fn shortcut(&self, position: Id) -> Option<&Shortcut> {
        let (shard, shortcut) = self.shards.range(..=Prefix::point(position)).next_back()?;
        shard.contains(position).then_some(shortcut)
    }
}

pub(crate) struct KeeperCache {
    dialer: Arc<Dialer>,
    known: Mutex<Known>,
}

impl KeeperCache {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, known: Mutex::default() }
    }

    /// `from` is the node that has told of the shortcut. The link to it serves, whatever address it has for its peers.
    pub fn learn(&self, shortcut: Shortcut, from: &Node) {
        let Known { shards, links, .. } = &mut *self.known.lock();
        if !matches!(links.get(&from.id), Some(Link::Open(node)) if node.connection.is_open()) {
            links.insert(from.id, Link::Open(from.clone()));
        }
        let prefix = shortcut.shard;
        if shards.get(&prefix) == Some(&shortcut) {
            return;
        }
        if shards.len() >= MAX_SHARDS {
            shards.clear();
        }
        let inside: Vec<_> = shards.range(prefix.subtree()).map(|(&inner, _)| inner).collect();
        for stale in prefix.ancestors().chain(inside) {
            shards.remove(&stale);
        }
        shards.insert(prefix, shortcut);
    }

    pub fn forget(&self, node: Id) {
        let mut known = self.known.lock();
        known.shards.retain(|_, shortcut| shortcut.keeper.id != node);
        known.links.remove(&node);
    }

    pub fn open_links(&self) -> usize {
        self.known.lock().links.values().filter(|link| matches!(link, Link::Open(_))).count()
    }

    /// An open link to the keeper of `position`.
    pub fn keeper_of(self: &Arc<Self>, position: Id) -> Option<Node> {
        self.link(&mut self.known.lock(), position, |shortcut| Some(&shortcut.keeper))
    }

    /// The id of that keeper, whether or not there is a link to it.
    pub fn keeper_id(&self, position: Id) -> Option<Id> {
        self.known.lock().shortcut(position).map(|shortcut| shortcut.keeper.id)
    }

    /// Sorts items by [`Self::keeper_of`] as of one moment, so those of one position stay together and in order.
    pub fn by_keeper<T>(self: &Arc<Self>, items: Vec<(Id, T)>) -> Vec<(Option<Node>, Vec<T>)> {
        let mut known = self.known.lock();
        let mut links = BTreeMap::new();
        let mut groups = BTreeMap::new();
        for (position, item) in items {
            let id = known.shortcut(position).map(|shortcut| shortcut.keeper.id);
            let link = links.entry(id).or_insert_with(|| {
                self.link(&mut known, position, |shortcut| Some(&shortcut.keeper))
            });
            let (_, group) = groups
                .entry(link.as_ref().map(|node| node.id))
                .or_insert_with(|| (link.clone(), Vec::new()));
            group.push(item);
        }
        groups.into_values().collect()
    }

    /// An open link to a member that can witness the term of that keeper.
    pub fn witness_of(self: &Arc<Self>, position: Id) -> Option<Node> {
        let mut known = self.known.lock();
        if known.witnesses_rest_until.is_some_and(|until| Instant::now() < until) {
            return None;
        }
        self.link(&mut known, position, |shortcut| shortcut.witness.as_ref())
    }

    pub fn note_late_witness(&self) {
        self.known.lock().witnesses_rest_until = Some(Instant::now() + WITNESS_REST);
    }

    /// A missing link is dialled in the background, so no request ever waits for it, and a client that sends one
    /// request dials nobody else.
    fn link(
        self: &Arc<Self>,
        known: &mut Known,
        position: Id,
        choose: fn(&Shortcut) -> Option<&Peer>,
    ) -> Option<Node> {
        let peer = choose(known.shortcut(position)?)?;
        let links = &known.links;
        match links.get(&peer.id) {
            Some(Link::Open(node)) if node.connection.is_open() => return Some(node.clone()),
            Some(Link::NotBefore(redial_at)) if Instant::now() < *redial_at => return None,
            None if links.len() >= MAX_LINKS => return None,
            _ => {}
        }
        let (keeper_cache, peer) = (self.clone(), peer.clone());
        known.links.insert(peer.id, Link::NotBefore(Instant::now() + REDIAL_PAUSE));
        tokio::spawn(async move {
            if let Ok(node) = keeper_cache.dialer.dial(&peer.address, Some(peer.id)).await {
                keeper_cache.known.lock().links.insert(peer.id, Link::Open(node));
            }
        });
        None
    }
}

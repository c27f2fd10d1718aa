//! Caches who keeps each shard, and holds links to those keepers that can be reached.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kruh_proto::{Id, Peer, Prefix};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::session::{Dialer, Node};

/// Behind a published port no keeper can ever be reached, so failed dials are rarely repeated.
const REDIAL_PAUSE: Duration = Duration::from_secs(30);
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
    keepers: BTreeMap<Prefix, Peer>,
    links: BTreeMap<Id, Link>,
}

pub(crate) struct KeeperCache {
    dialer: Arc<Dialer>,
    known: Mutex<Known>,
}

impl KeeperCache {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, known: Mutex::default() }
    }

    pub fn learn(&self, prefix: Prefix, keeper: Peer) {
        let keepers = &mut self.known.lock().keepers;
        if keepers.len() >= MAX_SHARDS {
            keepers.clear();
        }
        let inside: Vec<_> = keepers.range(prefix.subtree()).map(|(&inner, _)| inner).collect();
        for stale in prefix.ancestors().chain(inside) {
            keepers.remove(&stale);
        }
        keepers.insert(prefix, keeper);
    }

    pub fn forget(&self, node: Id) {
        let mut known = self.known.lock();
        known.keepers.retain(|_, keeper| keeper.id != node);
        known.links.remove(&node);
    }

    /// An open link to the keeper of `position`. A missing one is dialled in the background, so no
    /// request ever waits for it, and a client that sends one request dials nobody else.
    pub fn keeper_of(self: &Arc<Self>, position: Id) -> Option<Node> {
        let mut known = self.known.lock();
        let point = Prefix::point(position);
        let (prefix, keeper) = known.keepers.range(..=point).next_back()?;
        if !prefix.contains(position) {
            return None;
        }
        let keeper = keeper.clone();
        match known.links.get(&keeper.id) {
            Some(Link::Open(node)) if node.connection.is_open() => return Some(node.clone()),
            Some(Link::NotBefore(redial_at)) if Instant::now() < *redial_at => return None,
            None if known.links.len() >= MAX_LINKS => return None,
            _ => {}
        }
        known.links.insert(keeper.id, Link::NotBefore(Instant::now() + REDIAL_PAUSE));
        let keeper_cache = self.clone();
        tokio::spawn(async move {
            if let Ok(node) = keeper_cache.dialer.dial(&keeper.address, Some(keeper.id)).await {
                keeper_cache.known.lock().links.insert(keeper.id, Link::Open(node));
            }
        });
        None
    }
}

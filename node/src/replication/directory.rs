//! Pointers to shards: those that keepers publish here, and those that this node has looked up.
//!
//! The directory is only a cache. A shard's members stand near its position, so when the node there
//! has no pointer, its neighbours are asked.
//!
//! Keepers publish their pointers along a route, as objects are published in Tapestry (Zhao and
//! others, "Tapestry: a resilient global-scale overlay for service deployment", 2004).

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, stream::FuturesUnordered};
use kruh_messages::{
    Pointer,
    overlay::{Route, RouteAction, Routed},
    replication::FindPointer,
};
use kruh_proto::{Epoch, Id, Peer, Prefix};
use parking_lot::Mutex;

use crate::{
    overlay::Overlay,
    peers::Peers,
    platform::{Env, Failure},
    sync::{Backoff, Claims, Signal, unless},
};

/// Enough for 2 TiB of shards. Past this bound, a new pointer evicts a neighbour.
const MAX_POINTERS: usize = 1 << 16;
/// Searches for unknown shards are shared within prefixes of this depth.
const UNKNOWN_DEPTH: u8 = 6;
/// While a shard's members answer, only one try in this many also searches the ring.
const TRIES_PER_RING_SEARCH: u32 = 4;
/// Where a shard is wider than a leaf set, its position is guessed for these depths.
const GUESSED_DEPTHS: std::ops::RangeInclusive<u8> = 1..=16;

pub(crate) struct Directory {
    env: Env,
    peers: Arc<Peers>,
    overlay: Arc<Overlay>,
    /// A prefix may stay beside its descendants. The prefix's pointer is then a hint for the parts
    /// that the descendants do not cover.
    pointers: Mutex<BTreeMap<Prefix, Pointer>>,
    /// The prefixes that some request is searching for.
    searches: Claims<Prefix>,
    /// Fires when a pointer is learnt.
    changed: Signal,
}

impl Directory {
    pub fn new(env: Env, peers: Arc<Peers>, overlay: Arc<Overlay>) -> Self {
        Self {
            env,
            peers,
            overlay,
            pointers: Mutex::default(),
            searches: Claims::default(),
            changed: Signal::default(),
        }
    }

    pub fn find(&self, position: Id) -> Option<Pointer> {
        covering(&self.pointers.lock(), Prefix::point(position)).cloned()
    }

    /// The prefix by which requests for `position` are grouped.
    pub fn group(&self, position: Id) -> Prefix {
        match self.find(position) {
            Some(pointer) => pointer.shard.id.prefix,
            None => Prefix::around(position, UNKNOWN_DEPTH),
        }
    }

    /// Cuts `part` where known shards end, and gives each piece its pointer.
    pub fn pieces(&self, part: Prefix) -> Vec<(Prefix, Option<Pointer>)> {
        let pointers = self.pointers.lock();
        let mut pieces = Vec::new();
        let mut uncut = vec![part];
        while let Some(piece) = uncut.pop() {
            let has_inner = pointers.range(piece.subtree()).any(|(&inner, _)| inner != piece);
            match piece.children().filter(|_| has_inner) {
                Some(halves) => uncut.extend(halves.into_iter().rev()),
                None => pieces.push((piece, covering(&pointers, piece).cloned())),
            }
        }
        pieces
    }

    pub fn learn(&self, pointer: Pointer) {
        let mut pointers = self.pointers.lock();
        let prefix = pointer.shard.id.prefix;
        if covering(&pointers, prefix).is_some_and(|known| known.epoch() >= pointer.epoch()) {
            return;
        }
        if pointers.len() >= MAX_POINTERS {
            let next = pointers.range(prefix..).next();
            if let Some((&neighbour, _)) = next.or(pointers.first_key_value()) {
                pointers.remove(&neighbour);
            }
        }
        // Only a recovery makes a shard newer than its parts.
        let older = pointers.extract_if(prefix.subtree(), |_, part| part.epoch() < pointer.epoch());
        older.for_each(drop);
        pointers.insert(prefix, pointer);
        drop(pointers);
        self.changed.notify();
    }

    /// Passes a lookup on, after doing what it asks of each node on its way.
    pub async fn route(&self, route: Route) -> Result<Routed, Failure> {
        match &route.action {
            RouteAction::Nothing => {}
            RouteAction::Publish(pointer) => self.learn(pointer.clone()),
            RouteAction::Find => {
                if let Some(pointer) = self.find(route.target) {
                    let path = vec![self.peers.me.clone()];
                    return Ok(Routed { path, around: Vec::new(), found: Some(pointer) });
                }
            }
        }
        self.overlay.forward(route).await
    }

    pub fn epoch(&self, position: Id) -> Option<Epoch> {
        self.find(position).map(|pointer| pointer.epoch())
    }

    pub async fn until_newer(&self, position: Id, than: Option<Epoch>) {
        self.changed.until(|| self.epoch(position) > than).await;
    }

    /// Returns when there is a pointer newer than `stale`, or after one failed search and a pause.
    /// All the requests that wait for one shard share one search.
    pub async fn refresh(&self, position: Id, stale: Option<Epoch>, backoff: &mut Backoff) {
        let search = async {
            let group = self.group(position);
            let Some(_search) = self.searches.claim(group) else {
                return self.searches.until_released(&group).await;
            };
            let is_thorough = (backoff.tries() + 1).is_multiple_of(TRIES_PER_RING_SEARCH);
            self.search(position, is_thorough).await;
            if self.epoch(position) <= stale {
                backoff.pause(&self.env).await;
            }
        };
        // The search is large and rare, and unboxed it would be carried along by every request.
        Box::pin(unless(search, self.until_newer(position, stale))).await;
    }

    /// Asks the shard's last known members, and then the ring if they know nothing or
    /// `is_thorough`. The search stops at the first newer pointer.
    pub async fn search(&self, position: Id, is_thorough: bool) {
        let known = self.find(position);
        let stale = known.as_ref().map(Pointer::epoch);
        let search = async {
            if let Some(known) = &known {
                let others: Vec<_> =
                    known.shard.members.others(self.peers.me.id).cloned().collect();
                if self.ask(&others, position).await && !is_thorough {
                    return;
                }
            } else if let Ok(routed) = self.overlay.route(position, RouteAction::Find).await
                && let Some(pointer) = routed.found
            {
                self.learn(pointer);
            }
            for target in self.targets(position) {
                if self.epoch(position) > stale {
                    return;
                }
                if let Ok(routed) = self.overlay.route(target, RouteAction::Nothing).await
                    && self.ask(&routed.around, position).await
                {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            () = self.until_newer(position, stale) => {}
            () = search => {}
        }
    }

    /// Where on the ring to ask about `position`.
    fn targets(&self, position: Id) -> Vec<Id> {
        let guesses = GUESSED_DEPTHS.rev().map(|depth| Prefix::around(position, depth).middle());
        let guesses = guesses.filter(|_| self.overlay.whole_ring().is_none());
        std::iter::once(position).chain(guesses).collect()
    }

    /// Asks `peers` for their pointers, and learns those. Tells whether any peer besides this node
    /// had one.
    pub async fn ask(&self, peers: &[Peer], position: Id) -> bool {
        let others = peers.iter().filter(|peer| peer.id != self.peers.me.id);
        let mut answers = FuturesUnordered::new();
        for peer in others {
            answers.push(self.peers.call(peer, FindPointer(position)));
        }
        let mut is_known = false;
        while let Some(result) = answers.next().await {
            if let Ok(Some(pointer)) = result {
                self.learn(pointer);
                is_known = true;
            }
        }
        is_known
    }
}

/// The pointer of the deepest prefix that covers `prefix`, which is also the newest.
fn covering(pointers: &BTreeMap<Prefix, Pointer>, prefix: Prefix) -> Option<&Pointer> {
    let (nearest, pointer) = pointers.range(..=prefix).next_back()?;
    if nearest.covers(prefix) {
        return Some(pointer);
    }
    prefix.ancestors().find_map(|ancestor| pointers.get(&ancestor))
}

//! The overlay: a lookup reaches the first node at or after any position in O(log N) hops.
//!
//! The overlay combines two routing schemes over one leaf set: Chord (Stoica, Morris, Karger,
//! Kaashoek and Balakrishnan, "Chord: a scalable peer-to-peer lookup service", 2001, with the
//! corrections of Zave, "Reasoning about identifier spaces", 2017) and Pastry (Rowstron and
//! Druschel, "Pastry: scalable, decentralized object location and routing", 2001). Lookups are
//! recursive: each node passes the message on, and the answer comes back the same way.
//!
//! While nodes come and go, two lookups may disagree, so nothing here is relied on for safety. The
//! overlay knows nothing of shards or records.

mod broadcast;
mod join;
mod member;
mod stabilise;

use std::{collections::BTreeSet, sync::Arc};

use kruh_messages::overlay::{Mode, Route, RouteAction, Routed, Routing};
use kruh_proto::{Id, Peer};

pub use self::join::JoinError;
pub(crate) use self::{broadcast::broadcast, join::find_cluster, member::RingMember};
use crate::{
    peers::Peers,
    platform::{Env, Failure},
};

/// Nodes visited or found dead on one route. Chord needs about 10 hops among a million nodes.
const MAX_VISITED: usize = 64;

pub(crate) struct Overlay {
    env: Env,
    peers: Arc<Peers>,
    pub routing: Routing,
}

impl Overlay {
    pub fn new(env: Env, peers: Arc<Peers>, routing: Routing) -> Self {
        Self { env, peers, routing }
    }

    /// Carries `action` from here to the first node at or after `target`.
    pub async fn route(&self, target: Id, action: RouteAction) -> Result<Routed, Failure> {
        let route = Route { target, routing: self.routing, visited: Vec::new(), action };
        let routed = self.forward(route).await?;
        self.env.metrics.lookup_hops.observe(routed.path.len().saturating_sub(1) as f64);
        Ok(routed)
    }

    /// The node with this id, if it is up.
    pub async fn find(&self, node: Id) -> Option<Peer> {
        if let Some(peer) = self.peers.up(node) {
            return Some(peer);
        }
        let routed = self.route(node, RouteAction::Nothing).await.ok()?;
        routed.path.into_iter().find(|peer| peer.id == node)
    }

    /// All nodes that are up and not leaving, if the ring is small enough for this one to know.
    pub fn whole_ring(&self) -> Option<Vec<Peer>> {
        self.is_whole_ring_known().then(|| self.neighbourhood())
    }

    pub fn is_whole_ring_known(&self) -> bool {
        self.peers.tables().is_whole_ring()
    }

    /// Looks up the first node at or after `target` that is not in `avoid`, starting at `first`.
    pub(super) async fn route_from(
        &self,
        first: &Peer,
        target: Id,
        avoid: Vec<Id>,
    ) -> Result<Routed, Failure> {
        let route =
            Route { target, routing: self.routing, visited: avoid, action: RouteAction::Nothing };
        self.peers.call(first, route).await
    }

    /// Passes a lookup to the next hop, or answers it here. A hop that fails is avoided.
    pub async fn forward(&self, mut route: Route) -> Result<Routed, Failure> {
        route.visited.push(self.peers.me.id);
        while route.visited.len() <= MAX_VISITED {
            let next =
                self.peers.tables().next_hop(route.target, route.routing, &route.visited).cloned();
            let Some(next) = next else {
                let path = vec![self.peers.me.clone()];
                return Ok(Routed { path, around: self.neighbourhood(), found: None });
            };
            match self.peers.call(&next, route.clone()).await {
                Ok(mut routed) => {
                    routed.path.insert(0, self.peers.me.clone());
                    return Ok(routed);
                }
                Err(refusal @ Failure::Refused(_)) => return Err(refusal),
                Err(_) => route.visited.push(next.id),
            }
        }
        Err(Failure::unavailable("the lookup took too many hops"))
    }

    /// This node and its leaves, without those that are leaving.
    pub fn neighbourhood(&self) -> Vec<Peer> {
        let tables = self.peers.tables();
        let nodes = std::iter::once(&self.peers.me).chain(tables.leaves());
        nodes.filter(|node| self.peers.mode(node.id) != Mode::Leaving).cloned().collect()
    }

    /// The number of different nodes in the routing tables.
    pub fn routing_state(&self) -> usize {
        self.peers.tables().peers().map(|peer| peer.id).collect::<BTreeSet<_>>().len()
    }
}

//! Lookups. Each node passes the message on, and the answer comes back the same way.

use kruh_proto::{
    Id, Peer,
    peer::{Errand, Mode, OverlayRequest, Request, Route, Routed},
};

use super::Overlay;
use crate::seam::{Failure, answer};

/// Nodes visited or found dead on one route. Chord needs about 10 hops among a million nodes.
const MOST_VISITED: usize = 64;

impl Overlay {
    /// Carries `errand` from here to the first node at or after `target`.
    pub async fn route(&self, target: Id, errand: Errand) -> Result<Routed, Failure> {
        let route = Route { target, routing: self.routing, visited: Vec::new(), errand };
        let routed = self.forward(route).await?;
        self.env.metrics.lookup_hops.observe(routed.path.len().saturating_sub(1) as f64);
        Ok(routed)
    }

    /// The node with this id, if it is up.
    pub async fn find(&self, node: Id) -> Option<Peer> {
        if let Some(peer) = self.contacts.lock().up(node) {
            return Some(peer.clone());
        }
        let routed = self.route(node, Errand::Nothing).await.ok()?;
        routed.path.into_iter().find(|peer| peer.id == node)
    }

    /// All nodes that are up and not leaving, if the ring is small enough for this one to know.
    pub fn whole_ring(&self) -> Option<Vec<Peer>> {
        self.tables().is_whole_ring().then(|| self.neighbourhood())
    }

    /// Looks up the first node at or after `target` that is not in `avoid`, starting at `first`.
    pub(super) async fn route_from(
        &self,
        first: &Peer,
        target: Id,
        avoid: Vec<Id>,
    ) -> Result<Routed, Failure> {
        let route =
            Route { target, routing: self.routing, visited: avoid, errand: Errand::Nothing };
        answer!(self.call(first, &Request::Overlay(OverlayRequest::Route(route))).await, Routed)
    }

    pub(super) async fn forward(&self, mut route: Route) -> Result<Routed, Failure> {
        route.visited.push(self.me.id);
        while route.visited.len() <= MOST_VISITED {
            let next = self.tables().next_hop(route.target, route.routing, &route.visited).cloned();
            let Some(next) = next else {
                let path = vec![self.me.clone()];
                return Ok(Routed { path, around: self.neighbourhood(), found: None });
            };
            let request = Request::Overlay(OverlayRequest::Route(route.clone()));
            match answer!(self.call(&next, &request).await, Routed) {
                Ok(mut routed) => {
                    routed.path.insert(0, self.me.clone());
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
        let tables = self.tables();
        let nodes = std::iter::once(&self.me).chain(tables.leaves());
        nodes.filter(|node| self.mode(node.id) != Mode::Leaving).cloned().collect()
    }
}

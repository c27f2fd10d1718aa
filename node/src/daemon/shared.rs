//! What the listeners and the dialler share. They run before there is a node.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use kruh_node::{Lobby, Metrics, Node};
use kruh_proto::{
    Id,
    link::{Budget, Caller, Identity, Rejection, Secret, Welcome},
};
use tokio_util::sync::CancellationToken;

/// For the requests and unsent answers of all clients with links, again for all by HTTP, and
/// again for the watches by HTTP, which hold theirs for long.
const CLIENT_BYTES: usize = 192 << 20;

pub struct Shared {
    pub secret: Option<Secret>,
    pub metrics: Arc<Metrics>,
    pub link_budget: Budget,
    pub http_budget: Budget,
    pub watch_budget: Budget,
    /// Cancelled when no more requests are to be taken.
    pub closing: CancellationToken,
    pub identity: OnceLock<Identity>,
    pub lobby: Arc<Lobby>,
    pub node: OnceLock<Arc<Node>>,
    pub is_disk_full: AtomicBool,
    /// Until the store is open, it lets callers be told why they must wait.
    stand_in: Identity,
}

impl Shared {
    pub fn new(secret: Option<Secret>) -> Self {
        let (metrics, closing, identity, lobby, node, is_disk_full) = Default::default();
        let [link_budget, http_budget, watch_budget] = [CLIENT_BYTES; 3].map(Budget::new);
        let stand_in = Identity::generate();
        Self {
            secret,
            metrics,
            link_budget,
            http_budget,
            watch_budget,
            closing,
            identity,
            lobby,
            node,
            is_disk_full,
            stand_in,
        }
    }

    pub fn identity(&self) -> &Identity {
        self.identity.get().unwrap_or(&self.stand_in)
    }

    /// Answers a new link, whose other end has proved its right to call.
    pub fn receive(&self, from: Id, caller: &Caller) -> Result<Welcome, Rejection> {
        match self.node() {
            Ok(node) => Ok(node.welcome(from, caller)),
            Err(Rejection::Starting) => Err(self.lobby.turn_away(caller)),
            Err(rejection) => Err(rejection),
        }
    }

    pub fn node(&self) -> Result<&Arc<Node>, Rejection> {
        let is_disk_full = self.is_disk_full.load(Ordering::Relaxed);
        self.node.get().ok_or(if is_disk_full { Rejection::DiskFull } else { Rejection::Starting })
    }
}

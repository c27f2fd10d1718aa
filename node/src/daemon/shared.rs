//! The state that the listeners and the dialler share, since both run before there is a node.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use kruh_node::{Lobby, Metrics};
use kruh_proto::{
    Id,
    link::{Budget, Caller, Identity, Rejection, Secret, Welcome},
};
use tokio_util::sync::CancellationToken;

use crate::protocol::{NodeHandle, Protocol};

/// The size of each budget for clients' requests and unsent answers. Links have one, HTTP and the Redis
/// door share one, and watches by HTTP have their own, since they hold their share for long.
const CLIENT_BYTES: usize = 192 << 20;

pub struct Shared {
    pub secret: Option<Secret>,
    pub metrics: Arc<Metrics>,
    pub link_budget: Budget,
    pub door_budget: Budget,
    pub watch_budget: Budget,
    /// Cancelled when no more requests are to be taken.
    pub closing: CancellationToken,
    pub identity: OnceLock<Identity>,
    pub lobby: Arc<Lobby>,
    pub protocol: Arc<Protocol>,
    pub node: OnceLock<NodeHandle>,
    pub is_disk_full: AtomicBool,
    /// Serves for handshakes until the store is open, so that callers can be told why they must wait.
    temporary_identity: Identity,
}

impl Shared {
    pub fn new(secret: Option<Secret>) -> Self {
        Self {
            secret,
            metrics: Arc::default(),
            link_budget: Budget::new(CLIENT_BYTES),
            door_budget: Budget::new(CLIENT_BYTES),
            watch_budget: Budget::new(CLIENT_BYTES),
            closing: CancellationToken::new(),
            identity: OnceLock::new(),
            lobby: Arc::default(),
            protocol: Arc::default(),
            node: OnceLock::new(),
            is_disk_full: AtomicBool::new(false),
            temporary_identity: Identity::generate(),
        }
    }

    pub fn identity(&self) -> &Identity {
        self.identity.get().unwrap_or(&self.temporary_identity)
    }

    /// Answers a new link, whose other end has proved its right to call.
    pub fn receive(&self, from: Id, caller: &Caller) -> Result<Welcome, Rejection> {
        match self.node() {
            Ok(node) => Ok(node.with(|node| node.welcome(from, caller))),
            Err(Rejection::Starting) => Err(self.lobby.turn_away(caller)),
            Err(rejection) => Err(rejection),
        }
    }

    pub fn node(&self) -> Result<&NodeHandle, Rejection> {
        let is_disk_full = self.is_disk_full.load(Ordering::Relaxed);
        self.node.get().ok_or(if is_disk_full { Rejection::DiskFull } else { Rejection::Starting })
    }
}

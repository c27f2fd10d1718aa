//! The parts of a node that `kruh-lab` runs on their own, without replication beneath them.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use kruh_proto::{
    Cluster, Id, Peer,
    peer::{Errand, Mode, Request, Response, Routed, Routing},
    query::{Sort, Sorted},
};

pub use crate::{
    index::{Chart, Trie, TrieHome, Walk, take_step},
    query::top::{Item, Lists, Reader, bpa::run as bpa, ta::run as ta, tput::run as tput},
    replication::Traffic,
};
use crate::{
    overlay::{Handler, JoinError, Overlay, RollbackGuard},
    query::fd::sort_arc,
    seam::{Env, Failure},
    storage::History,
};

/// The overlay of one node.
pub struct Ring {
    env: Env,
    overlay: Arc<Overlay>,
    contact: Option<Peer>,
}

impl Ring {
    pub fn new(
        env: Env,
        me: Peer,
        cluster: Cluster,
        routing: Routing,
        contact: Option<Peer>,
    ) -> Arc<Self> {
        let known = contact.iter().cloned().collect();
        let rollback = RollbackGuard::new(History::empty(env.random()).into(), Default::default());
        let overlay = Arc::new(Overlay::new(env.clone(), me, cluster, routing, known, rollback));
        let ring = Arc::new(Self { env, overlay, contact });
        ring.overlay.set_handler(Arc::<Self>::downgrade(&ring));
        ring
    }

    pub fn me(&self) -> &Peer {
        &self.overlay.me
    }

    /// The same steps as a new daemon's.
    pub fn join(&self) -> BoxFuture<'_, Result<(), JoinError>> {
        let addresses: Vec<_> = self.contact.iter().map(|peer| peer.address.clone()).collect();
        async move {
            self.overlay.enter(false).await?;
            self.overlay.join_through(&addresses).await
        }
        .boxed()
    }

    pub fn announce_leave(&self) {
        self.overlay.set_mode(Mode::Leaving);
    }

    pub fn look_up(&self, target: Id) -> BoxFuture<'_, Result<Routed, Failure>> {
        self.overlay.route(target, Errand::Nothing).boxed()
    }

    /// This node and its leaves, without those that are leaving.
    pub fn neighbourhood(&self) -> Vec<Peer> {
        self.overlay.neighbourhood()
    }

    pub fn routing_state(&self) -> usize {
        self.overlay.routing_state()
    }

    /// FD's step at this node, whose own best scores are `own`.
    pub fn sort_arc(&self, until: Id, sort: Box<Sort>, own: Sorted) -> BoxFuture<'_, Sorted> {
        let deadline = self.env.after(Duration::from_millis(sort.timeout_ms));
        async move { sort_arc(&self.overlay, until, &sort, deadline, async { Ok(own) }).await }
            .boxed()
    }

    /// Answers the overlay's own requests.
    pub fn serve(self: Arc<Self>, from: Id, request: Request) -> BoxFuture<'static, Response> {
        async move {
            let result = match request {
                Request::Overlay(request) => self.overlay.handle(from, request).await,
                _ => Err(Failure::unavailable("this node has only an overlay")),
            };
            result.unwrap_or_else(|failure| Response::Refused(failure.into_refusal()))
        }
        .boxed()
    }
}

impl Handler for Ring {
    fn handle(self: Arc<Self>, from: Id, request: Request) -> BoxFuture<'static, Response> {
        self.serve(from, request)
    }
}

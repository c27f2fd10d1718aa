//! The parts of a node that `kruh-lab` runs on their own, without replication beneath them.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use kruh_messages::{
    List, Request, Response,
    engine::{RankArc, Ranking},
    overlay::{Admit, Heartbeat, Mode, RouteAction, Routed, Routing},
};
use kruh_proto::{Cluster, Id, Peer};

use crate::{
    JoinError,
    engine::fd,
    overlay::RingMember,
    peers::{Handler, RollbackGuard},
    platform::{Env, Failure},
    storage::History,
};
pub use crate::{
    engine::top::{Item, Lists, Reader, bpa::run as bpa, ta::run as ta, tput::run as tput},
    index::{Trie, TrieCache, TrieHome, Walk, take_step, trie_node_key},
    router::Traffic,
};

/// The overlay of one node.
pub struct Ring {
    env: Env,
    member: RingMember,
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
        let member = RingMember::new(&env, me, cluster, routing, known, rollback);
        let ring = Arc::new(Self { env, member, contact });
        ring.member.peers.set_handler(Arc::<Self>::downgrade(&ring));
        ring
    }

    pub fn me(&self) -> &Peer {
        &self.member.peers.me
    }

    /// Takes the same steps as a new daemon.
    pub fn join(&self) -> BoxFuture<'_, Result<(), JoinError>> {
        let addresses: Vec<_> = self.contact.iter().map(|peer| peer.address.clone()).collect();
        async move {
            self.member.joiner.enter(false).await?;
            self.member.joiner.join_through(&addresses).await
        }
        .boxed()
    }

    pub fn announce_leave(&self) {
        self.member.detector.announce_mode(Mode::Leaving);
    }

    pub fn look_up(&self, target: Id) -> BoxFuture<'_, Result<Routed, Failure>> {
        self.member.overlay.route(target, RouteAction::Nothing).boxed()
    }

    /// This node and its leaves, without those that are leaving.
    pub fn neighbourhood(&self) -> Vec<Peer> {
        self.member.overlay.neighbourhood()
    }

    pub fn routing_state(&self) -> usize {
        self.member.overlay.routing_state()
    }

    /// Takes this node's step of the fully distributed top-k algorithm (FD). `own` has this node's
    /// best scores.
    pub fn rank_arc(&self, rank: RankArc, own: Ranking) -> BoxFuture<'_, Ranking> {
        let deadline = self.env.after(Duration::from_millis(rank.timeout_ms));
        async move { fd::rank_arc(&self.member.overlay, &rank, deadline, async { Ok(own) }).await }
            .boxed()
    }

    /// Answers the overlay's own requests.
    pub fn serve(self: Arc<Self>, from: Id, request: Request) -> BoxFuture<'static, Response> {
        async move {
            let RingMember { peers, detector, overlay, joiner, .. } = &self.member;
            let result = match request {
                Request::Heartbeat(Heartbeat(state)) => {
                    detector.on_heartbeat(from, state).map(Response::Heartbeat)
                }
                Request::Admit(Admit(state)) => Ok(Response::Admit(joiner.on_admit(state).await)),
                Request::GetLeaves(_) => {
                    Ok(Response::GetLeaves(List(peers.tables().leaves().cloned().collect())))
                }
                Request::GetRows(_) => Ok(Response::GetRows(List(peers.tables().rows_for(from)))),
                Request::Route(route) => overlay.forward(route).await.map(Response::Route),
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

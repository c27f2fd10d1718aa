//! Failure detection: one heartbeat for each pair of nodes, however many shards they share.

use std::{sync::Arc, time::Duration};

use kruh_messages::overlay::{Heartbeat, Mode, NodeState};
use kruh_proto::{Address, Id, Peer, link::DialError};

use super::{Peers, cluster_clock::ClusterClock, contacts::TICK};
use crate::{
    platform::{Env, Failure},
    sync::Claims,
};

/// After this the connection is taken to be dead, and the next heartbeat dials afresh.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(4);

/// Sends and answers heartbeats.
pub(crate) struct FailureDetector {
    env: Env,
    peers: Arc<Peers>,
    clock: Arc<ClusterClock>,
    /// The addresses that are being tried outside the regular heartbeats.
    trials: Claims<(Id, Address)>,
}

impl FailureDetector {
    pub fn new(env: Env, peers: Arc<Peers>, clock: Arc<ClusterClock>) -> Self {
        Self { env, peers, clock, trials: Claims::default() }
    }

    /// Changes this node's mode, and tells the close peers at once.
    pub fn announce_mode(self: &Arc<Self>, mode: Mode) {
        self.peers.update(|contacts| contacts.set_mode(mode));
        self.probe_close_peers();
    }

    pub async fn send_heartbeats(self: Arc<Self>) {
        loop {
            let due = self.peers.update(|contacts| contacts.tick(self.env.now()));
            for peer in due.probes {
                self.spawn_probe(peer);
            }
            for peer in due.other_addresses {
                self.spawn_reach(peer);
            }
            for node in due.forgotten {
                self.env.network.hang_up(node);
                self.clock.clocks().forget(node);
                self.peers.rollback.retain(|peer| peer != node);
            }
            if self.clock.clocks().take_jump() {
                self.probe_close_peers();
            }
            self.clock.report();
            self.env.tick(TICK).await;
        }
    }

    /// Checks on a peer now, as when its connection has closed.
    pub fn probe(self: &Arc<Self>, node: Id) {
        let peer = self.peers.contacts.lock().begin_probe(node, self.env.now());
        if let Some(peer) = peer {
            self.spawn_probe(peer);
        }
    }

    /// Sends this node's state to the close peers, ahead of the next tick.
    pub fn probe_close_peers(self: &Arc<Self>) {
        for peer in self.peers.close_peers() {
            self.probe(peer.id);
        }
    }

    pub fn on_heartbeat(
        self: &Arc<Self>,
        from: Id,
        state: Option<NodeState>,
    ) -> Result<NodeState, Failure> {
        // The peer would store this node's new progress over the one that proves the rollback.
        if self.peers.rolled_back_by().is_some() {
            return Err(Failure::unavailable("its data directory was rolled back"));
        }
        if let Some(state) = state.filter(|state| state.peer.id == from) {
            let (known, is_wanted) = {
                let contacts = self.peers.contacts.lock();
                let is_wanted = contacts.knows(from) || contacts.tables().wants(from);
                (contacts.up(from).cloned(), is_wanted)
            };
            match known {
                Some(peer) if peer == state.peer => self.on_state_of_known(state),
                // The old address must fail first, or a clone could take a live node's place.
                Some(_) => self.probe(from),
                None if is_wanted => self.spawn_reach(state.peer),
                None => {}
            }
        }
        Ok(self.peers.own_state())
    }

    /// Only an answer proves that a peer has passed the check for a rollback, and only a round trip
    /// measures its clock. So when a peer's own heartbeat shows a restart or another clock, this
    /// node sends one back.
    fn on_state_of_known(&self, state: NodeState) {
        let peer = state.peer.id;
        let remembered = self.peers.rollback.remembered(peer);
        let is_same_start = remembered.is_some_and(|known| known.incarnation == state.incarnation);
        if is_same_start {
            self.peers.rollback.witness(peer, state.progress());
        }
        let has_same_clock = self.clock.clocks().fits(peer, state.unix_ms);
        let is_unwitnessed = !is_same_start && state.commits > 0;
        self.peers.update(|contacts| {
            contacts.greeted(state, self.env.now());
            if contacts.is_close(peer) && (is_unwitnessed || !has_same_clock) {
                contacts.schedule_check(peer);
            }
        });
    }

    /// Tries a peer that is not known to be up. A peer that answers enters the tables that it fits.
    pub async fn reach(&self, peer: Peer) {
        let is_settled =
            peer.id == self.peers.me.id || self.peers.contacts.lock().up(peer.id).is_some();
        if !is_settled && let Some(_trial) = self.trials.claim((peer.id, peer.address.clone())) {
            let _ = self.check(&peer, self.env.now()).await;
        }
    }

    /// Tries whichever node of this cluster listens at `address`. When all nodes have come back at
    /// each other's addresses, no node is where it is expected.
    pub async fn reach_whoever_is_at(&self, address: &Address) {
        if self.peers.contacts.lock().knows_who_is_at(address) {
            return;
        }
        if let Ok(welcome) = self.env.network.greet(address, None).await
            && welcome.cluster == self.peers.cluster
        {
            self.reach(welcome.node).await;
        }
    }

    fn spawn_reach(self: &Arc<Self>, peer: Peer) {
        let detector = self.clone();
        self.env.spawn(async move { detector.reach(peer).await });
    }

    fn spawn_probe(self: &Arc<Self>, peer: Peer) {
        let detector = self.clone();
        let begun = self.env.now();
        self.env.spawn(async move {
            if detector.check(&peer, begun).await == Err(DialError::OtherNode.into()) {
                detector.reach_whoever_is_at(&peer.address).await;
            }
        });
    }

    async fn check(&self, peer: &Peer, started: Duration) -> Result<(), Failure> {
        let mut result = self.heartbeat(peer).await;
        match &result {
            // A peer counts as reached only at the address that it advertises.
            Ok(state) if state.peer.address != peer.address => {
                result = self.heartbeat(&state.peer.clone()).await;
            }
            // A connection that broke at once may only have been stale, so a new one is tried.
            Err(Failure::Call(_)) if self.env.now() < started + TICK => {
                result = self.heartbeat(peer).await;
            }
            _ => {}
        }
        let now = self.env.now();
        match result {
            Ok(state) => {
                self.on_answer(state, now - started);
                Ok(())
            }
            Err(failure) => {
                self.peers.update(|contacts| contacts.missed(peer, &failure, started, now));
                Err(failure)
            }
        }
    }

    fn on_answer(&self, state: NodeState, round_trip: Duration) {
        let peer = state.peer.id;
        let progress = state.progress();
        let is_first_reading = self.clock.clocks().offset_ms(peer).is_none();
        self.clock.clocks().measure(peer, state.unix_ms, round_trip);
        let is_close = self.peers.update(|contacts| {
            contacts.reached(state, round_trip, self.env.now());
            contacts.is_close(peer)
        });
        if is_close {
            self.peers.rollback.witness(peer, progress);
        }
        if is_close && is_first_reading {
            self.peers.changed.notify();
        }
    }

    /// One heartbeat to exactly this address, whatever is believed about the peer.
    pub async fn heartbeat(&self, peer: &Peer) -> Result<NodeState, Failure> {
        let own = self.peers.may_vote().then(|| self.peers.own_state());
        let Some(result) = self.peers.call_address(HEARTBEAT_TIMEOUT, peer, Heartbeat(own)).await
        else {
            if self.peers.contacts.lock().up(peer.id).is_none() {
                self.env.network.hang_up(peer.id);
            }
            return Err(Failure::no_answer());
        };
        let state = result?;
        if state.peer.id == peer.id { Ok(state) } else { Err(DialError::OtherNode.into()) }
    }
}

//! Failure detection: one heartbeat for each pair of nodes, however many shards they share.

use std::{sync::Arc, time::Duration};

use kruh_proto::{
    Address, Id, Peer,
    link::DialError,
    peer::{OverlayRequest, Pulse, Request},
};

use super::{Overlay, contacts::TICK};
use crate::seam::{Failure, answer};

/// After this the connection is taken to be dead, and the next heartbeat dials afresh.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(4);

impl Overlay {
    pub(super) async fn send_heartbeats(self: Arc<Self>) {
        loop {
            let due = self.update(|contacts| contacts.tick(self.env.now()));
            due.probes.into_iter().for_each(|peer| self.spawn_probe(peer));
            due.rumours.into_iter().for_each(|peer| self.spawn_reach(peer));
            for node in due.forgotten {
                self.env.network.hang_up(node);
                self.clocks().forget(node);
                self.rollback.retain(|peer| peer != node);
            }
            if self.clocks().take_jump() {
                self.probe_close_peers();
            }
            self.report_clocks();
            self.env.tick(TICK).await;
        }
    }

    /// Checks on a peer now, as when its connection has closed.
    pub fn probe(self: &Arc<Self>, node: Id) {
        let peer = self.contacts.lock().begin_probe(node, self.env.now());
        if let Some(peer) = peer {
            self.spawn_probe(peer);
        }
    }

    /// Brings this node's pulse to those who care, ahead of the next tick.
    pub(super) fn probe_close_peers(self: &Arc<Self>) {
        let close = self.contacts.lock().close_peers();
        close.iter().for_each(|peer| self.probe(peer.id));
    }

    pub(super) fn on_heartbeat(
        self: &Arc<Self>,
        from: Id,
        pulse: Option<Pulse>,
    ) -> Result<Pulse, Failure> {
        // The peer would store this node's new progress over the one that proves the rollback.
        if self.rolled_back_by().is_some() {
            return Err(Failure::unavailable("its data directory was rolled back"));
        }
        if let Some(pulse) = pulse.filter(|pulse| pulse.peer.id == from) {
            let (known, is_wanted) = {
                let contacts = self.contacts.lock();
                let is_wanted = contacts.knows(from) || contacts.tables().wants(from);
                (contacts.up(from).cloned(), is_wanted)
            };
            match known {
                Some(peer) if peer == pulse.peer => self.on_pulse_of_known(pulse),
                // The old address must fail first, or a clone could take a live node's place.
                Some(_) => self.probe(from),
                None if is_wanted => self.spawn_reach(pulse.peer),
                None => {}
            }
        }
        Ok(self.own_pulse())
    }

    /// Only an answer proves that a peer has passed the check for a rollback, and only a round trip
    /// measures its clock. So a heartbeat of its own that tells of a change is asked about.
    fn on_pulse_of_known(&self, pulse: Pulse) {
        let peer = pulse.peer.id;
        let remembered = self.rollback.remembered(peer);
        let is_same_start = remembered.is_some_and(|known| known.incarnation == pulse.incarnation);
        if is_same_start {
            self.rollback.witness(peer, pulse.progress());
        }
        let has_same_clock = self.clocks().fits(peer, pulse.unix_ms);
        let is_unwitnessed = !is_same_start && pulse.commits > 0;
        self.update(|contacts| {
            contacts.greeted(pulse, self.env.now());
            if contacts.is_close(peer) && (is_unwitnessed || !has_same_clock) {
                contacts.doubt(peer);
            }
        });
    }

    pub(super) fn own_pulse(&self) -> Pulse {
        let mut pulse = self.contacts.lock().own_pulse().clone();
        pulse.commits = self.rollback.own_progress().commits;
        pulse.unix_ms = self.env.unix_ms();
        pulse
    }

    /// Tries a peer that is not known to be up. If it answers, it enters the tables that it fits.
    pub(super) async fn reach(&self, peer: Peer) {
        let is_settled = peer.id == self.me.id || self.contacts.lock().up(peer.id).is_some();
        if !is_settled && let Some(_trial) = self.trials.claim((peer.id, peer.address.clone())) {
            let _ = self.check(&peer, self.env.now()).await;
        }
    }

    /// Tries whichever node of this cluster listens at `address`. When all nodes have come back at
    /// each other's addresses, no node is where it is expected.
    pub(super) async fn reach_whoever_is_at(&self, address: &Address) {
        if self.contacts.lock().knows_who_is_at(address) {
            return;
        }
        if let Ok(welcome) = self.env.network.greet(address, None).await
            && welcome.cluster == self.cluster
        {
            self.reach(welcome.node).await;
        }
    }

    fn spawn_reach(self: &Arc<Self>, peer: Peer) {
        let overlay = self.clone();
        self.env.spawn(async move { overlay.reach(peer).await });
    }

    fn spawn_probe(self: &Arc<Self>, peer: Peer) {
        let (overlay, begun) = (self.clone(), self.env.now());
        self.env.spawn(async move {
            if overlay.check(&peer, begun).await == Err(DialError::OtherNode.into()) {
                overlay.reach_whoever_is_at(&peer.address).await;
            }
        });
    }

    async fn check(&self, peer: &Peer, started: Duration) -> Result<(), Failure> {
        let mut result = self.heartbeat(peer).await;
        match &result {
            // A peer counts as reached only at the address that it advertises.
            Ok(pulse) if pulse.peer.address != peer.address => {
                result = self.heartbeat(&pulse.peer.clone()).await;
            }
            // A connection that broke at once says little. Dialling again tells.
            Err(Failure::Call(_)) if self.env.now() < started + TICK => {
                result = self.heartbeat(peer).await;
            }
            _ => {}
        }
        let now = self.env.now();
        match result {
            Ok(pulse) => {
                self.on_answer(pulse, now - started);
                Ok(())
            }
            Err(failure) => {
                self.update(|contacts| contacts.missed(peer, &failure, started, now));
                Err(failure)
            }
        }
    }

    fn on_answer(&self, pulse: Pulse, round_trip: Duration) {
        let (peer, progress) = (pulse.peer.id, pulse.progress());
        let is_first_reading = self.clocks().offset_ms(peer).is_none();
        self.clocks().measure(peer, pulse.unix_ms, round_trip);
        let is_close = self.update(|contacts| {
            contacts.reached(pulse, round_trip, self.env.now());
            contacts.is_close(peer)
        });
        if is_close {
            self.rollback.witness(peer, progress);
        }
        if is_close && is_first_reading {
            self.changed.notify();
        }
    }

    /// One heartbeat to exactly this address, whatever is believed about the peer.
    pub(super) async fn heartbeat(&self, peer: &Peer) -> Result<Pulse, Failure> {
        let own = self.may_vote().then(|| self.own_pulse());
        let request = Request::Overlay(OverlayRequest::Heartbeat(own));
        let call = self.env.network.call(peer, &request);
        let Some(result) = self.env.before(self.env.after(HEARTBEAT_TIMEOUT), call).await else {
            if self.contacts.lock().up(peer.id).is_none() {
                self.env.network.hang_up(peer.id);
            }
            return Err(Failure::lost("it does not answer"));
        };
        let pulse = answer!(result, Pulse)?;
        if pulse.peer.id == peer.id { Ok(pulse) } else { Err(DialError::OtherNode.into()) }
    }
}

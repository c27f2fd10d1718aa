//! Failure detection: one heartbeat for each pair of nodes, however many shards they share.

use std::{sync::Arc, time::Duration};

use kruh_proto::{
    Id, Peer,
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
            due.forgotten.into_iter().for_each(|node| self.env.network.hang_up(node));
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

    pub(super) fn on_heartbeat(self: &Arc<Self>, from: Id, pulse: Option<Pulse>) -> Pulse {
        if let Some(pulse) = pulse.filter(|pulse| pulse.peer.id == from) {
            let (known, is_wanted) = {
                let contacts = self.contacts.lock();
                let is_wanted = contacts.knows(from) || contacts.tables().wants(from);
                (contacts.up(from).cloned(), is_wanted)
            };
            match known {
                Some(peer) if peer == pulse.peer => {
                    self.update(|contacts| contacts.greeted(pulse, self.env.now()))
                }
                // The old address must fail first, or a clone could take a live node's place.
                Some(_) => self.probe(from),
                None if is_wanted => self.spawn_reach(pulse.peer),
                None => {}
            }
        }
        self.contacts.lock().own_pulse().clone()
    }

    /// Tries a peer that is not known to be up. If it answers, it enters the tables that it fits.
    pub(super) async fn reach(&self, peer: Peer) {
        let is_settled = peer.id == self.me.id || self.contacts.lock().up(peer.id).is_some();
        if !is_settled && let Some(_trial) = self.trials.claim((peer.id, peer.address.clone())) {
            self.check(&peer, self.env.now()).await;
        }
    }

    fn spawn_reach(self: &Arc<Self>, peer: Peer) {
        let overlay = self.clone();
        self.env.spawn(async move { overlay.reach(peer).await });
    }

    fn spawn_probe(self: &Arc<Self>, peer: Peer) {
        let (overlay, begun) = (self.clone(), self.env.now());
        self.env.spawn(async move { overlay.check(&peer, begun).await });
    }

    async fn check(&self, peer: &Peer, started: Duration) {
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
        self.update(|contacts| match result {
            Ok(pulse) => contacts.reached(pulse, now - started, now),
            Err(failure) => contacts.missed(peer, &failure, started, now),
        });
    }

    /// One heartbeat to exactly this address, whatever is believed about the peer.
    pub(super) async fn heartbeat(&self, peer: &Peer) -> Result<Pulse, Failure> {
        let own = {
            let contacts = self.contacts.lock();
            contacts.announced.then(|| contacts.own_pulse().clone())
        };
        let request = Request::Overlay(OverlayRequest::Heartbeat(own));
        let call = self.env.network.call(self.cluster, peer, &request);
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

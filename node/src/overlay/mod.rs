//! The ring: who is up, and how to reach the node at any position in O(log N) hops.
//!
//! It combines Chord (Stoica et al. 2001, with Zave's 2017 corrections) and Pastry (Rowstron and
//! Druschel 2001). Both end at the first node at or after the target. While nodes come and go, two
//! lookups may disagree about which node that is, so nothing here is relied on for safety. The
//! overlay knows nothing of shards or records.

mod broadcast;
mod clocks;
mod contacts;
mod heartbeat;
mod join;
mod rollback;
mod route;
mod tables;
mod time;
mod upkeep;

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use futures::future::BoxFuture;
use kruh_proto::{
    Address, Cluster, Id, Peer, Progress,
    link::{CallError, Caller, Introduction, Welcome},
    peer::{Mode, OverlayRequest, Request, Response, Routing},
};
use parking_lot::Mutex;

pub use self::join::JoinError;
use self::{clocks::Clocks, contacts::Contacts};
pub(crate) use self::{
    clocks::{ClusterTime, describe_clock_error},
    contacts::CALL_WAIT,
    join::find_cluster,
    rollback::RollbackGuard,
    tables::LEAVES_EACH_SIDE,
};
use crate::seam::{Claims, Env, Failure, Signal, unless};

/// A peer that answers heartbeats gets this long for any other request: enough for a slow disk.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Answers requests, so that a node can call itself as it calls any peer.
pub(crate) trait Handler: Send + Sync {
    fn handle(self: Arc<Self>, from: Id, request: Request) -> BoxFuture<'static, Response>;
}

pub(crate) struct Overlay {
    pub me: Peer,
    pub cluster: Cluster,
    pub routing: Routing,
    /// Fires when any peer's health or pulse changes, or this node's mode.
    pub changed: Signal,
    env: Env,
    contacts: Mutex<Contacts>,
    clocks: Mutex<Clocks>,
    rollback: RollbackGuard,
    /// This node as its peers last knew it, if it has come back at another address.
    former_self: Option<Peer>,
    /// The addresses that are being tried outside the regular heartbeats.
    trials: Claims<(Id, Address)>,
    handler: OnceLock<Weak<dyn Handler>>,
}

impl Overlay {
    /// `known` is what was stored of the close peers.
    pub fn new(
        env: Env,
        me: Peer,
        cluster: Cluster,
        routing: Routing,
        known: Vec<Peer>,
        rollback: RollbackGuard,
    ) -> Self {
        let has_moved = |peer: &&Peer| peer.id == me.id && peer.address != me.address;
        let former_self = known.iter().find(has_moved).cloned();
        let incarnation = rollback.own_progress().incarnation;
        let contacts = Contacts::new(me.clone(), incarnation, known, env.now());
        rollback.retain(|peer| contacts.knows(peer));
        Self {
            me,
            cluster,
            routing,
            changed: Signal::default(),
            env,
            contacts: Mutex::new(contacts),
            clocks: Mutex::default(),
            rollback,
            former_self,
            trials: Claims::default(),
            handler: OnceLock::new(),
        }
    }

    pub fn set_handler(&self, handler: Weak<dyn Handler>) {
        let _ = self.handler.set(handler);
    }

    /// What this node says of itself on a new link to `callee`.
    pub fn introduce(&self, callee: Id) -> Introduction {
        Introduction {
            cluster: self.cluster,
            address: self.me.address.clone(),
            callee,
            remembered: self.rollback.remembered(callee),
            recovery: self.recovery(),
        }
    }

    /// What it answers on a new link from `from`.
    pub fn welcome(&self, from: Id, caller: &Caller) -> Welcome {
        let mut welcome = Welcome::new(self.me.clone(), self.cluster);
        welcome.recovery = self.recovery();
        match caller {
            Caller::Peer(introduction) if introduction.callee == self.me.id => {
                let Introduction { address, remembered, recovery, .. } = introduction;
                self.hear_witness(address, *remembered, *recovery);
                welcome.remembered = self.rollback.remembered(from);
            }
            Caller::Client => {
                let tables = self.tables();
                let leaves = tables.leaves().take(Welcome::MOST_NEIGHBOURS);
                welcome.neighbours = leaves.map(|leaf| leaf.address.clone()).collect();
            }
            Caller::Peer(_) | Caller::Newcomer(_) => {}
        }
        welcome
    }

    /// Takes the answer to an introduction.
    pub fn hear_welcome(&self, welcome: &Welcome) {
        self.hear_witness(&welcome.node.address, welcome.remembered, welcome.recovery);
    }

    /// The peer at `witness` knows this node to have got as far as `remembered`, and knows of
    /// `recovery`.
    fn hear_witness(&self, witness: &Address, remembered: Option<Progress>, recovery: u64) {
        self.hear_of_recovery(recovery);
        // A recovery accepts that writes are lost, so what a node that missed it has seen is void.
        if let Some(remembered) = remembered
            && recovery == self.recovery()
        {
            self.rollback.check(witness, remembered);
        }
        if self.rolled_back_by().is_some() {
            self.changed.notify();
        }
    }

    /// The peer that has shown this node's data directory to be rolled back, if one has.
    pub fn rolled_back_by(&self) -> Option<&Address> {
        self.rollback.caught_by()
    }

    /// Whether the peers have had their chance to object to this node, and none has.
    pub fn may_vote(&self) -> bool {
        self.contacts.lock().announced && self.rolled_back_by().is_none()
    }

    pub async fn handle(
        self: &Arc<Self>,
        from: Id,
        request: OverlayRequest,
    ) -> Result<Response, Failure> {
        Ok(match request {
            OverlayRequest::Heartbeat(pulse) => Response::Pulse(self.on_heartbeat(from, pulse)?),
            OverlayRequest::Admit(pulse) => Response::Admission(self.on_admit(pulse).await),
            OverlayRequest::Leaves => Response::Peers(self.tables().leaves().cloned().collect()),
            OverlayRequest::Rows => Response::Peers(self.tables().rows_for(from)),
            OverlayRequest::Route(route) => Response::Routed(self.forward(route).await?),
        })
    }

    /// Sends a request, and gives up when the peer is found down.
    pub fn call(
        &self,
        peer: &Peer,
        request: &Request,
    ) -> impl Future<Output = Result<Response, Failure>> {
        self.call_until(self.env.after(CALL_TIMEOUT), peer, request)
    }

    /// Like [`Self::call`], with a deadline of the caller's choice.
    pub async fn call_until(
        &self,
        deadline: Duration,
        peer: &Peer,
        request: &Request,
    ) -> Result<Response, Failure> {
        let call = unless(self.until_down(peer.id), self.send(peer, request));
        let result = self.env.before(deadline, call).await.flatten();
        result.unwrap_or_else(|| Err(Failure::lost("it does not answer")))
    }

    /// Sends a request unless the peer is down already, and waits for as long as it takes.
    pub async fn send(&self, peer: &Peer, request: &Request) -> Result<Response, Failure> {
        let response = if peer.id == self.me.id {
            let handler = self.handler.get().and_then(Weak::upgrade).ok_or(CallError::Busy)?;
            handler.handle(self.me.id, request.clone()).await
        } else {
            let peer = self.contacts.lock().begin_call(peer, self.env.now())?;
            let _in_progress = CallInProgress(self, peer.id);
            let result = self.env.network.call(&peer, request).await;
            self.update(|contacts| contacts.called(&peer, result.as_ref().err(), self.env.now()));
            result?
        };
        // The call may have opened the link that told of the rollback. A keeper must not go on.
        if self.rolled_back_by().is_some() {
            return Err(Failure::lost("this node's data directory was rolled back"));
        }
        match response {
            Response::Refused(refusal) => Err(refusal.into()),
            response => Ok(response),
        }
    }

    /// Sends a request whose loss does no harm, without waiting.
    pub fn tell(self: &Arc<Self>, peer: &Peer, request: Request) {
        let (overlay, peer) = (self.clone(), peer.clone());
        self.env.spawn(async move { drop(overlay.call(&peer, &request).await) });
    }

    /// A peer that has not been tried yet is not down.
    pub fn is_down(&self, node: Id) -> bool {
        self.down_for(node).is_some()
    }

    /// Whether this node knows of others and reaches none of them.
    pub fn is_cut_off(&self) -> bool {
        let contacts = self.contacts.lock();
        contacts.tables().leaves().next().is_none() && !contacts.close_peers().is_empty()
    }

    /// The leaves, the fellows, and those that were such until they went down.
    pub fn close_peers(&self) -> Vec<Peer> {
        self.contacts.lock().close_peers()
    }

    pub fn down_for(&self, node: Id) -> Option<Duration> {
        let (since, _) = self.contacts.lock().down(node)?;
        Some(self.env.now().saturating_sub(since))
    }

    pub fn why_down(&self, node: Id) -> Option<String> {
        self.contacts.lock().down(node).map(|(_, cause)| cause.to_string())
    }

    /// The number of different nodes in the routing tables.
    pub fn routing_state(&self) -> usize {
        self.tables().peers().map(|peer| peer.id).collect::<BTreeSet<_>>().len()
    }

    pub async fn until_down(&self, node: Id) {
        self.changed.until(|| self.is_down(node)).await;
    }

    /// `peer`, with the address and zone at which it was last reached.
    pub fn latest(&self, peer: &Peer) -> Peer {
        self.contacts.lock().pulse(peer.id).map_or(peer, |pulse| &pulse.peer).clone()
    }

    /// What a node, which may be this one, last said that it is doing.
    pub fn mode(&self, node: Id) -> Mode {
        self.contacts.lock().pulse(node).map_or(Mode::Serving, |pulse| pulse.mode)
    }

    /// Whether a node, which may be this one, last said that its disk is not nearly full.
    pub fn has_room(&self, node: Id) -> bool {
        self.contacts.lock().pulse(node).is_none_or(|pulse| pulse.has_room)
    }

    /// Returns what it was before.
    pub fn set_room(&self, has_room: bool) -> bool {
        self.contacts.lock().set_room(has_room)
    }

    /// The last recovery that any node is known to have carried out.
    pub fn recovery(&self) -> u64 {
        self.contacts.lock().own_pulse().recovery
    }

    pub fn hear_of_recovery(&self, recovery: u64) {
        self.update(|contacts| contacts.hear_of_recovery(recovery));
    }

    /// Changes when that node gives up a shard or restarts.
    pub fn resignations(&self, node: Id) -> Option<u64> {
        self.contacts.lock().pulse(node).map(|pulse| pulse.resignations)
    }

    /// Changes when a leaf or a fellow comes or goes, or a node changes its mode.
    pub fn membership(&self) -> u64 {
        self.contacts.lock().membership()
    }

    pub fn set_mode(self: &Arc<Self>, mode: Mode) {
        self.update(|contacts| contacts.set_mode(mode));
        self.probe_close_peers();
    }

    pub fn count_resignation(&self) {
        self.contacts.lock().count_resignation();
    }

    /// Names the peers whose failure must be noticed at once.
    pub fn set_fellows(&self, fellows: impl IntoIterator<Item = Peer>, heartbeat_pause: Duration) {
        self.contacts.lock().set_fellows(fellows, heartbeat_pause, self.env.now());
    }

    fn tables(&self) -> Arc<tables::Tables> {
        self.contacts.lock().tables()
    }

    /// Changes the contacts, and wakes those who wait if that gave them news.
    fn update<T>(&self, change: impl FnOnce(&mut Contacts) -> T) -> T {
        let mut contacts = self.contacts.lock();
        let result = change(&mut contacts);
        let has_news = contacts.take_news();
        drop(contacts);
        if has_news {
            self.changed.notify();
        }
        result
    }
}

struct CallInProgress<'a>(&'a Overlay, Id);

impl Drop for CallInProgress<'_> {
    fn drop(&mut self) {
        self.0.contacts.lock().end_call(self.1);
    }
}

//! The other nodes: which of them are up, and calls to them.
//!
//! A call is typed, arrives at most once, and gives up when its peer is found down. Peers are found
//! down by heartbeats, an eventually perfect failure detector (Chandra and Toueg, "Unreliable
//! failure detectors for reliable distributed systems", 1996). The detector can be wrong, so only
//! speed and liveness may depend on it. Nothing here knows of shards or records.
//!
//! A *leaf* is a neighbour on the ring. A *fellow* is a peer whose failure must be noticed at once,
//! which replication asks for each node that shares a shard with this one. Leaves and fellows are
//! the *close* peers.

mod clocks;
mod cluster_clock;
mod contacts;
mod heartbeat;
mod rollback;
mod tables;

use std::{
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use kruh_messages::{
    Call, Request, Response,
    overlay::{Mode, NodeState},
};
use kruh_proto::{
    Address, Cluster, Id, Peer, Progress,
    link::{CallError, Caller, Introduction, Welcome},
};
use parking_lot::Mutex;

use self::contacts::Contacts;
pub(crate) use self::{
    clocks::{ClusterTime, describe_clock_error},
    cluster_clock::ClusterClock,
    contacts::{CALL_WAIT, MAX_SILENCE, TICK},
    heartbeat::FailureDetector,
    rollback::RollbackGuard,
    tables::{LEAVES_EACH_SIDE, Tables},
};
use crate::{
    platform::{Env, Failure},
    sync::{Signal, unless},
};

/// A peer that answers heartbeats gets this long for any other request: enough for a slow disk.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A restarting node waits this long for a peer that runs and is still opening its data directory.
const STARTING_PEER_WAIT: Duration = Duration::from_secs(5);

/// Answers requests, so that a node can call itself as it calls any peer.
pub(crate) trait Handler: Send + Sync {
    fn handle(self: Arc<Self>, from: Id, request: Request) -> BoxFuture<'static, Response>;
}

pub(crate) struct Peers {
    pub me: Peer,
    pub cluster: Cluster,
    /// Fires when any peer's health or state changes, or this node's mode.
    pub changed: Signal,
    pub rollback: RollbackGuard,
    env: Env,
    contacts: Mutex<Contacts>,
    handler: OnceLock<Weak<dyn Handler>>,
}

impl Peers {
    /// `known` is what was stored of the close peers.
    pub fn new(
        env: Env,
        me: Peer,
        cluster: Cluster,
        known: Vec<Peer>,
        rollback: RollbackGuard,
    ) -> Self {
        let incarnation = rollback.own_progress().incarnation;
        let contacts = Contacts::new(me.clone(), incarnation, known, env.now());
        rollback.retain(|peer| contacts.knows(peer));
        Self {
            me,
            cluster,
            changed: Signal::default(),
            rollback,
            env,
            contacts: Mutex::new(contacts),
            handler: OnceLock::new(),
        }
    }

    pub fn set_handler(&self, handler: Weak<dyn Handler>) {
        let _ = self.handler.set(handler);
    }

    /// Makes a call, and gives up when the peer is found down.
    pub fn call<C: Call>(
        &self,
        peer: &Peer,
        call: C,
    ) -> impl Future<Output = Result<C::Reply, Failure>> {
        self.call_until(self.env.after(CALL_TIMEOUT), peer, call)
    }

    /// Like [`Self::call`], with a deadline of the caller's choice.
    pub fn call_until<C: Call>(
        &self,
        deadline: Duration,
        peer: &Peer,
        call: C,
    ) -> impl Future<Output = Result<C::Reply, Failure>> {
        self.exchange_until(deadline, peer, call.into()).map(reply_to::<C>)
    }

    /// Makes a call unless the peer is down already, and waits for the answer even if the peer is
    /// found down later.
    pub fn call_without_timeout<C: Call>(
        &self,
        peer: &Peer,
        call: C,
    ) -> impl Future<Output = Result<C::Reply, Failure>> {
        self.exchange(peer, call.into()).map(reply_to::<C>)
    }

    /// Calls exactly this address, whatever is believed about the peer. The result is `None` after
    /// the timeout.
    pub async fn call_address<C: Call>(
        &self,
        timeout: Duration,
        peer: &Peer,
        call: C,
    ) -> Option<Result<C::Reply, Failure>> {
        let request = call.into();
        let response =
            self.env.before(self.env.after(timeout), self.env.network.call(peer, &request));
        response.await.map(reply_to::<C>)
    }

    /// Makes a call whose loss does no harm, without waiting.
    pub fn tell(self: &Arc<Self>, peer: &Peer, call: impl Call<Reply = ()>) {
        let peers = self.clone();
        let peer = peer.clone();
        let request = call.into();
        self.env.spawn(async move {
            let _ = peers.exchange_until(peers.env.after(CALL_TIMEOUT), &peer, request).await;
        });
    }

    async fn exchange_until(
        &self,
        deadline: Duration,
        peer: &Peer,
        request: Request,
    ) -> Result<Response, Failure> {
        let exchange = unless(self.until_down(peer.id), self.exchange(peer, request));
        let result = self.env.before(deadline, exchange).await.flatten();
        result.unwrap_or_else(|| Err(Failure::no_answer()))
    }

    async fn exchange(&self, peer: &Peer, request: Request) -> Result<Response, Failure> {
        let response = if peer.id == self.me.id {
            let handler = self.handler.get().and_then(Weak::upgrade).ok_or(CallError::Busy)?;
            handler.handle(self.me.id, request).await
        } else {
            let peer = self.contacts.lock().begin_call(peer, self.env.now())?;
            let _in_progress = CallInProgress { peers: self, callee: peer.id };
            let result = self.env.network.call(&peer, &request).await;
            self.update(|contacts| contacts.called(&peer, result.as_ref().err(), self.env.now()));
            result?
        };
        // The call may have opened the link that told of the rollback. A keeper must not go on.
        if self.rolled_back_by().is_some() {
            return Err(Failure::lost("this node's data directory was rolled back"));
        }
        Ok(response)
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

    /// What this node answers on a new link from `from`.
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
                let leaves = tables.leaves().take(Welcome::MAX_NEIGHBOURS);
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

    /// Lets this node vote, and has its heartbeats tell its peers about it. A node that has voted
    /// before first gives its peers the time to catch a rollback. It `started` to call them then.
    pub async fn take_part(
        self: &Arc<Self>,
        has_stored_votes: bool,
        remembered: &[Peer],
        started: Duration,
    ) {
        if has_stored_votes {
            self.wait_for_witnesses(remembered, started).await;
        }
        let peers = self.clone();
        self.env.spawn(async move { peers.rollback.keep_stored(&peers.env).await });
        self.contacts.lock().announced = true;
        self.changed.notify();
    }

    /// Waits for a peer to show that the data directory was rolled back. If all the remembered
    /// peers answer, one of them has seen whatever this node did later. Otherwise the only witness
    /// may be a node that this one has never heard of, so its call is awaited.
    async fn wait_for_witnesses(&self, remembered: &[Peer], started: Duration) {
        let is_caught = || self.rolled_back_by().is_some();
        let have_all_answered =
            || !remembered.is_empty() && remembered.iter().all(|peer| self.up(peer.id).is_some());
        let answered = self.changed.until(|| is_caught() || have_all_answered());
        self.env.before(started + CALL_WAIT, answered).await;
        let opened = self.changed.until(|| is_caught() || !self.has_starting());
        self.env.before(started + STARTING_PEER_WAIT, opened).await;
    }

    /// What this node says about itself in a heartbeat.
    pub fn own_state(&self) -> NodeState {
        let mut state = self.contacts.lock().own_state().clone();
        state.commits = self.rollback.own_progress().commits;
        state.unix_ms = self.env.unix_ms();
        state
    }

    /// The peer with this id, if it is up.
    pub fn up(&self, node: Id) -> Option<Peer> {
        self.contacts.lock().up(node).cloned()
    }

    pub fn has_untried(&self) -> bool {
        self.contacts.lock().has_untried()
    }

    /// Whether some peer runs, but has not opened its data directory yet.
    fn has_starting(&self) -> bool {
        self.contacts.lock().has_starting()
    }

    pub fn fellows_down(&self) -> Vec<Id> {
        self.contacts.lock().fellows_down()
    }

    /// The leaves, each with the counter that changes with its own leaf set.
    pub fn leaf_versions(&self) -> Vec<(Peer, u64)> {
        let contacts = self.contacts.lock();
        let version = |leaf: &Peer| Some((leaf.clone(), contacts.state(leaf.id)?.leaves));
        contacts.tables().leaves().filter_map(version).collect()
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

    /// The leaves, the fellows, and the peers that were one of those until they went down.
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

    pub async fn until_down(&self, node: Id) {
        self.changed.until(|| self.is_down(node)).await;
    }

    /// `peer`, with the address and zone at which it was last reached.
    pub fn latest(&self, peer: &Peer) -> Peer {
        match self.contacts.lock().state(peer.id) {
            Some(state) => state.peer.clone(),
            None => peer.clone(),
        }
    }

    /// What a node, which may be this one, last said that it is doing.
    pub fn mode(&self, node: Id) -> Mode {
        self.contacts.lock().state(node).map_or(Mode::Serving, |state| state.mode)
    }

    /// Whether a node, which may be this one, last said that its disk is not nearly full.
    pub fn has_room(&self, node: Id) -> bool {
        self.contacts.lock().state(node).is_none_or(|state| state.has_room)
    }

    pub fn set_room(&self, has_room: bool) {
        let set =
            |state: &mut NodeState| std::mem::replace(&mut state.has_room, has_room) != has_room;
        self.update(|contacts| contacts.amend(self.me.id, set));
    }

    /// A peer has refused a write for lack of room, before its heartbeat could say so.
    pub fn note_no_room(&self, node: Id) {
        self.update(|contacts| contacts.amend(node, |state| std::mem::take(&mut state.has_room)));
    }

    pub fn set_damaged(&self, is_damaged: bool) {
        self.update(|contacts| {
            contacts.amend(self.me.id, |state| {
                std::mem::replace(&mut state.is_damaged, is_damaged) != is_damaged
            })
        });
    }

    pub fn is_damaged(&self) -> bool {
        self.contacts.lock().own_state().is_damaged
    }

    /// Whether a node last said that its disk is whole and has room.
    pub fn is_fit(&self, node: Id) -> bool {
        self.contacts.lock().state(node).is_none_or(|state| state.has_room && !state.is_damaged)
    }

    /// Whether this node's disk is damaged or nearly full, and one of `nodes` is up and better off.
    pub fn has_fitter(&self, nodes: &[Peer]) -> bool {
        let contacts = self.contacts.lock();
        let fitness = |state: &NodeState| (!state.is_damaged, state.has_room);
        let own = fitness(contacts.own_state());
        let is_fitter = |node: &Peer| {
            let state = contacts.up(node.id).and(contacts.state(node.id));
            state.is_some_and(|state| state.mode != Mode::Stopping && fitness(state) > own)
        };
        own != (true, true) && nodes.iter().any(is_fitter)
    }

    /// Has the heartbeats say that this node has taken the place of the node `former`.
    pub fn set_former(&self, former: Id) {
        self.update(|contacts| {
            contacts.amend(self.me.id, |state| state.former.replace(former).is_none())
        });
    }

    /// Whether a node is down, and a new one has taken its place, so that it never returns.
    pub fn has_successor(&self, node: Id) -> bool {
        self.contacts.lock().has_successor(node)
    }

    /// The last recovery that any node is known to have carried out.
    pub fn recovery(&self) -> u64 {
        self.contacts.lock().own_state().recovery
    }

    pub fn hear_of_recovery(&self, recovery: u64) {
        self.update(|contacts| contacts.hear_of_recovery(recovery));
    }

    /// A counter that changes when that node gives up a shard or restarts.
    pub fn resignations(&self, node: Id) -> Option<u64> {
        self.contacts.lock().state(node).map(|state| state.resignations)
    }

    /// A counter that changes when a leaf or a fellow comes or goes, or a node changes its mode.
    pub fn membership(&self) -> u64 {
        self.contacts.lock().membership()
    }

    /// Has the heartbeats say that this node keeps so many more shards, or fewer.
    pub fn add_keepers(&self, change: i32) {
        self.contacts.lock().add_keepers(change);
    }

    /// How many shards a peer keeps, provided that it has been up for `steady`, means to stay, and has a sound disk.
    pub fn keeps_if_steady(&self, node: Id, steady: Duration) -> Option<u32> {
        let contacts = self.contacts.lock();
        let is_steady = contacts.up_since(node)?.saturating_add(steady) <= self.env.now();
        let state = contacts.state(node)?;
        let is_fit = state.mode == Mode::Serving && state.has_room && !state.is_damaged;
        (is_steady && is_fit).then_some(state.keeps)
    }

    pub fn count_resignation(&self) {
        self.contacts.lock().count_resignation();
    }

    /// Names the fellows: the peers whose failure must be noticed at once.
    pub fn set_fellows(&self, fellows: impl IntoIterator<Item = Peer>, heartbeat_pause: Duration) {
        self.contacts.lock().set_fellows(fellows, heartbeat_pause, self.env.now());
    }

    pub fn tables(&self) -> Arc<Tables> {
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

fn reply_to<C: Call>(result: Result<Response, Failure>) -> Result<C::Reply, Failure> {
    match result? {
        Response::Refused(refusal) => Err(refusal.into()),
        response => C::reply_in(response).ok_or_else(Failure::misfit),
    }
}

/// Ends a call in the contacts, also if the caller is dropped.
struct CallInProgress<'a> {
    peers: &'a Peers,
    callee: Id,
}

impl Drop for CallInProgress<'_> {
    fn drop(&mut self) {
        self.peers.contacts.lock().end_call(self.callee);
    }
}

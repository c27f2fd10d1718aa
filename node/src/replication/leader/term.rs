//! One node's claim to a shard in one round: how it speaks to the members, and when it is over.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kruh_messages::{
    Call, List, Pointer, Record, Refusal, Shard, TermId,
    replication::{Proposal, Propose},
};
use kruh_proto::{Epoch, Id, Peer, RecordKey};
use parking_lot::Mutex;

use super::thrifty::Thrifty;
use crate::{
    peers::Peers,
    platform::{Env, Failure},
    replication::acceptor::{Acceptor, rules},
    storage::Snapshot,
    sync::Signal,
};

/// The term is over or could not be confirmed, or the keeper has stopped serving.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Deposed;

impl From<Deposed> for Failure {
    fn from(_: Deposed) -> Self {
        Refusal::NotKeeper(None).into()
    }
}

#[derive(Default)]
struct State {
    is_over: bool,
    /// The members that may lack chosen records, each with a counter that rises whenever the member
    /// misses something more.
    lagging: BTreeMap<Id, u64>,
    /// The members that may hold writes of earlier keepers which were never chosen.
    unrepaired: BTreeSet<Id>,
    /// How many purges the term has begun.
    purges: u64,
}

pub(crate) struct Term {
    pub shard: Shard,
    pub round: u64,
    pub env: Env,
    pub peers: Arc<Peers>,
    pub acceptor: Arc<Acceptor>,
    pub thrifty: Thrifty,
    /// Fires when the term ends, or a member starts to lag.
    pub changed: Signal,
    state: Mutex<State>,
}

impl Term {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        acceptor: Arc<Acceptor>,
        shard: Shard,
        round: u64,
    ) -> Self {
        let unrepaired: BTreeSet<_> =
            shard.members.others(peers.me.id).map(|member| member.id).collect();
        let lagging = unrepaired.iter().map(|&member| (member, 0)).collect();
        let state = Mutex::new(State { is_over: false, lagging, unrepaired, purges: 0 });
        let thrifty = Thrifty::new(peers.me.id, &shard.members);
        Self { shard, round, env, peers, acceptor, thrifty, changed: Signal::default(), state }
    }

    pub fn id(&self) -> TermId {
        TermId { shard: self.shard.id, round: self.round }
    }

    pub fn epoch(&self) -> Epoch {
        self.shard.epoch(self.round)
    }

    pub fn me(&self) -> Id {
        self.peers.me.id
    }

    pub fn others(&self) -> impl Iterator<Item = &Peer> {
        self.shard.members.others(self.me())
    }

    pub fn has_member_down(&self) -> bool {
        self.others().any(|other| self.peers.is_down(other.id))
    }

    /// Names this node as the keeper, and the members by their latest addresses.
    pub fn pointer(&self) -> Pointer {
        let latest: Vec<_> =
            self.shard.members.iter().map(|peer| self.peers.latest(peer)).collect();
        let members = latest.try_into().expect("they are the same nodes");
        Pointer {
            shard: Shard { id: self.shard.id, members },
            keeper: Some((self.round, self.peers.me.id)),
        }
    }

    pub fn end(&self) {
        self.state.lock().is_over = true;
        self.changed.notify();
    }

    pub fn is_over(&self) -> bool {
        self.state.lock().is_over
    }

    pub async fn until_over(&self) {
        self.changed.until(|| self.is_over()).await;
    }

    /// Returns when the term is over, or cannot go on: this node has promised a rival, its disk has
    /// stalled, or a majority is down.
    pub async fn until_must_step_down(&self) {
        let must_yield = || {
            let snapshot = self.acceptor.snapshot();
            let is_superseded =
                snapshot.replica(self.shard.id).is_none_or(|own| own.promised_round > self.round);
            // A stalled keeper stays if the shard has no other member to take over.
            is_superseded || (self.acceptor.commits.is_stalled() && self.others().next().is_some())
        };
        let lacks_majority = || {
            let members = &self.shard.members;
            let up = members.iter().filter(|member| !self.peers.is_down(member.id)).count();
            up < members.majority()
        };
        tokio::select! {
            biased;
            () = self.until_over() => {}
            () = self.acceptor.commits.changed.until(must_yield) => {}
            () = self.peers.changed.until(lacks_majority) => {}
        }
    }

    /// This node's own records, provided that no rival can have written to them.
    pub fn own_snapshot(&self) -> Result<Snapshot, Deposed> {
        let snapshot = self.acceptor.snapshot();
        self.check(&snapshot)?;
        Ok(snapshot)
    }

    /// [`Self::check`] for the present state of this node's disk.
    pub fn check_own(&self) -> Result<(), Deposed> {
        self.acceptor.commits.inspect(|snapshot| self.check(snapshot))
    }

    /// Ends the term unless `snapshot` has promised exactly this round.
    pub fn check(&self, snapshot: &Snapshot) -> Result<(), Deposed> {
        if rules::promised_to(snapshot, self.shard.id, self.round).is_err() {
            self.end();
        }
        if self.is_over() { Err(Deposed) } else { Ok(()) }
    }

    /// Calls a member, and ends the term if the member has promised a later one.
    pub async fn ask<C: Call>(&self, member: &Peer, call: C) -> Result<C::Reply, Failure> {
        let result = self.peers.call(member, call).await;
        if let Err(Failure::Refused(refusal)) = &result {
            self.end_if_superseded(refusal);
        }
        result
    }

    pub fn proposal(&self, records: Vec<(RecordKey, Record)>) -> Proposal {
        let purges = self.state.lock().purges;
        Proposal { term: self.id(), purges, is_needed: false, is_for_takeover: false, records }
    }

    /// Returns the number of a new purge, which all later proposals carry.
    pub fn begin_purge(&self) -> u64 {
        let mut state = self.state.lock();
        state.purges += 1;
        state.purges
    }

    /// Has one member accept a proposal, in a message of its own.
    pub async fn propose_to(&self, member: &Peer, proposal: Arc<Proposal>) -> Result<(), Failure> {
        let List(mut refusals) = self.peers.call(member, Propose(List(vec![proposal]))).await?;
        let Some(refusal) = refusals.pop().ok_or_else(Failure::misfit)? else { return Ok(()) };
        self.end_if_superseded(&refusal);
        Err(refusal.into())
    }

    /// Ends the term if `refusal` tells of a later one.
    pub fn end_if_superseded(&self, refusal: &Refusal) {
        match *refusal {
            Refusal::Promised(epoch) if epoch > self.epoch() => self.end(),
            Refusal::Mark(generation) if generation >= self.shard.id.generation => self.end(),
            _ => {}
        }
    }

    pub fn lagging(&self) -> BTreeMap<Id, u64> {
        self.state.lock().lagging.clone()
    }

    pub fn mark_lagging(&self, member: Id) {
        if member == self.peers.me.id {
            return;
        }
        let mut state = self.state.lock();
        if let Some(misses) = state.lagging.get_mut(&member) {
            *misses += 1;
        } else {
            state.lagging.insert(member, 0);
            self.changed.notify();
        }
    }

    /// Notes the end of a repair that began when the member's counter was `misses`. If the counter
    /// has risen since, the member still lags.
    pub fn mark_repaired(&self, member: Id, misses: u64) {
        let mut state = self.state.lock();
        if state.lagging.get(&member) == Some(&misses) {
            state.lagging.remove(&member);
        }
        state.unrepaired.remove(&member);
    }

    /// Notes that a member holds no write in doubt any more, though it may lack chosen ones.
    pub fn mark_settled(&self, member: Id) {
        self.state.lock().unrepaired.remove(&member);
    }

    pub fn has_repaired_all(&self) -> bool {
        self.state.lock().unrepaired.is_empty()
    }
}

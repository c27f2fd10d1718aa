//! One node's claim to a shard in one round: how it speaks to the members, and when it is over.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kruh_proto::{
    Epoch, Id, Peer, Pointer, Shard,
    peer::{Fenced, Refusal, ReplicationRequest, Response},
};
use parking_lot::Mutex;

use super::{Replication, courier::Courier, member::Member, request, rules, standby::Standby};
use crate::{
    overlay::Overlay,
    seam::{Env, Failure, Signal},
    storage::Snapshot,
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
    /// The members that may lack chosen records, each with a count of the reasons so far.
    lagging: BTreeMap<Id, u64>,
    /// The members that may hold writes of earlier keepers which were never chosen.
    unrepaired: BTreeSet<Id>,
}

pub(super) struct Term {
    pub shard: Shard,
    pub round: u64,
    pub env: Env,
    pub overlay: Arc<Overlay>,
    pub member: Arc<Member>,
    pub courier: Arc<Courier>,
    pub standby: Standby,
    /// Fires when the term ends, or a member starts to lag.
    pub changed: Signal,
    state: Mutex<State>,
}

impl Term {
    pub fn new(shard: Shard, round: u64, node: &Replication) -> Self {
        let (env, overlay) = (node.env.clone(), node.overlay.clone());
        let (courier, member) = (node.courier.clone(), node.member.clone());
        let unrepaired: BTreeSet<_> =
            shard.members.others(overlay.me.id).map(|member| member.id).collect();
        let lagging = unrepaired.iter().map(|&member| (member, 0)).collect();
        let state = Mutex::new(State { is_over: false, lagging, unrepaired });
        let standby = Standby::new(overlay.me.id, &shard.members);
        Self {
            shard,
            round,
            env,
            overlay,
            courier,
            standby,
            changed: Signal::default(),
            member,
            state,
        }
    }

    pub fn epoch(&self) -> Epoch {
        self.shard.epoch(self.round)
    }

    pub fn me(&self) -> Id {
        self.overlay.me.id
    }

    pub fn others(&self) -> impl Iterator<Item = &Peer> {
        self.shard.members.others(self.me())
    }

    /// Names this node as the keeper, and the members by their latest addresses.
    pub fn pointer(&self) -> Pointer {
        let latest: Vec<_> =
            self.shard.members.iter().map(|peer| self.overlay.latest(peer)).collect();
        let members = latest.try_into().expect("they are the same nodes");
        Pointer {
            shard: Shard { id: self.shard.id, members },
            keeper: Some((self.round, self.me())),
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
    pub async fn watch(&self) {
        let must_yield = || {
            let snapshot = self.member.snapshot();
            snapshot.replica(self.shard.id).is_none_or(|own| own.promised_round > self.round)
                || (self.member.is_stalled() && self.others().next().is_some())
        };
        let lacks_majority = || {
            let members = &self.shard.members;
            members.iter().filter(|member| !self.overlay.is_down(member.id)).count()
                < members.majority()
        };
        tokio::select! {
            biased;
            () = self.until_over() => {}
            () = self.member.changed.until(must_yield) => {}
            () = self.overlay.changed.until(lacks_majority) => {}
        }
    }

    /// This node's own records, provided that no rival can have written to them.
    pub fn own_snapshot(&self) -> Result<Snapshot, Deposed> {
        let snapshot = self.member.snapshot();
        self.check(&snapshot).map(|()| snapshot)
    }

    pub fn check(&self, snapshot: &Snapshot) -> Result<(), Deposed> {
        if rules::promised_to(snapshot, self.shard.id, self.round).is_err() {
            self.end();
        }
        if self.is_over() { Err(Deposed) } else { Ok(()) }
    }

    pub async fn ask(&self, member: &Peer, fenced: Fenced) -> Result<Response, Failure> {
        let (shard, round) = (self.shard.id, self.round);
        let request = request(ReplicationRequest::Fenced { shard, round, request: fenced });
        let result = self.overlay.call(member, &request).await;
        if let Err(Failure::Refused(refusal)) = &result {
            self.heed(refusal);
        }
        result
    }

    /// Ends the term if `refusal` tells of a later one.
    pub fn heed(&self, refusal: &Refusal) {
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
        if member == self.me() {
            return;
        }
        let reasons =
            *self.state.lock().lagging.entry(member).and_modify(|count| *count += 1).or_default();
        if reasons == 0 {
            self.changed.notify();
        }
    }

    /// A repair that began at this count has ended. Anything missed since calls for another.
    pub fn mark_repaired(&self, member: Id, reasons: u64) {
        let mut state = self.state.lock();
        state.lagging.retain(|&id, &mut count| (id, count) != (member, reasons));
        state.unrepaired.remove(&member);
    }

    pub fn has_repaired_all(&self) -> bool {
        self.state.lock().unrepaired.is_empty()
    }
}

//! A get in one round trip. The client asks the keeper for the value, and at the same time a member for the term
//! that it has promised.
//!
//! If both name one term, a majority had promised no later one after the get began. That is all that ReadIndex
//! would have found out for the keeper, at the cost of a second round trip.

use std::sync::Arc;

use kruh_proto::{Id, Live, RecordKey, client::Term};

use crate::{peers::Peers, replication::Replicas};

pub(crate) struct Witness {
    pub peers: Arc<Peers>,
    pub replicas: Arc<Replicas>,
}

impl Witness {
    /// `None` if the get would have to wait, or one witness makes no majority.
    pub(super) fn read_unconfirmed(&self, key: &RecordKey) -> Option<(Term, Option<Live>)> {
        let keeper = self.replicas.keeper_at(key.position())?;
        let shard = keeper.shard();
        if shard.members.majority() > 2 || !keeper.is_at_rest(key) || !self.peers.may_vote() {
            return None;
        }
        let snapshot = self.replicas.own_snapshot();
        keeper.check_term(&snapshot).ok()?;
        let live = snapshot.without_waiting().live(key).ok()?;
        Some((Term { shard: shard.id.prefix, epoch: keeper.epoch() }, live))
    }

    pub(super) fn promised_term(&self, position: Id) -> Option<Term> {
        let snapshot = self.replicas.own_snapshot();
        let replica = snapshot.replica_at(position).filter(|_| self.peers.may_vote())?;
        let epoch = replica.shard.epoch(replica.promised_round);
        Some(Term { shard: replica.shard.id.prefix, epoch })
    }
}

//! Evens out how many shards the nodes keep. A node that returns keeps none, so others hand some over.
//!
//! Each hand-over goes from a node that keeps more to one that keeps fewer, so they come to an end.

use std::{sync::Arc, time::Duration};

use kruh_proto::{Id, Prefix};

use super::{
    replicas::Replicas,
    role::{ReplicaRole, ReplicaState},
};
use crate::{peers::Peers, platform::Env, tuning::Tuning};

const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// Long enough for the heir to take over, and for its heartbeat to count the shard.
const PAUSE: Duration = Duration::from_millis(400);
const MAX_REST: Duration = Duration::from_secs(3600);
/// A smaller difference is left, or two nodes that give to a third at once would each get a shard back.
const MIN_DIFFERENCE: u32 = 3;
/// So is one of less than this part of a node's shards.
const TOLERATED_PART: u32 = 8;

pub(crate) struct Balancer {
    pub env: Env,
    pub peers: Arc<Peers>,
    pub replicas: Arc<Replicas>,
    pub tuning: Tuning,
}

impl Balancer {
    pub async fn run(self) {
        let mut rest = self.tuning.hand_over_after;
        loop {
            let Some((state, heir)) = self.next_hand_over() else {
                self.env.tick(IDLE_INTERVAL).await;
                continue;
            };
            tracing::debug!(shard = ?state.shard.id, "handing over to {heir:.8}");
            self.env.metrics.hand_overs.inc();
            state.set_heir(Some(heir));
            if self.is_taken_by(&state, heir).await {
                rest = self.tuning.hand_over_after;
            } else {
                // An heir that cannot win would otherwise interrupt the shards over and over.
                self.env.sleep(rest).await;
                rest = (2 * rest).min(MAX_REST);
            }
        }
    }

    /// A shard that this node keeps, and the least busy member that should have it.
    fn next_hand_over(&self) -> Option<(Arc<ReplicaState>, Id)> {
        let own = self.peers.own_state().keeps;
        let most = own.checked_sub(MIN_DIFFERENCE.max(own / TOLERATED_PART))?;
        let mut choices = Vec::new();
        for (keeper, _) in self.replicas.keepers_within(&[Prefix::RING]) {
            // A change of keeper would make a lock's holder start again, and a repair too.
            let is_at_rest = keeper.locks.is_empty()
                && !keeper.is_changing()
                && !keeper.term.has_member_down()
                && keeper.term.lagging().is_empty();
            for member in keeper.term.others().filter(|_| is_at_rest) {
                let keeps = self.peers.keeps_if_steady(member.id, self.tuning.hand_over_after);
                if let Some(keeps) = keeps.filter(|&keeps| keeps <= most) {
                    choices.push((keeps, member.id, keeper.shard().id));
                }
            }
        }
        let (_, heir, shard) = choices.into_iter().min_by_key(|&(keeps, ..)| keeps)?;
        Some((self.replicas.state(shard)?, heir))
    }

    /// Waits for the election's end, for as long as a slow network or disk may need.
    async fn is_taken_by(&self, state: &ReplicaState, heir: Id) -> bool {
        let give_up = self.env.after(self.tuning.hand_over_after);
        while state.heir().is_some() && self.env.now() < give_up {
            self.env.sleep(PAUSE / 4).await;
        }
        self.env.sleep(PAUSE + self.tuning.heartbeat_pause).await;
        matches!(*state.role.lock(), ReplicaRole::Follower { leader } if leader == heir)
    }
}

//! This node's role in one shard. Roles live in memory only, so a node that restarts is nobody's
//! keeper.

use std::sync::Arc;

use kruh_messages::Shard;
use kruh_proto::Id;
use parking_lot::Mutex;

use crate::{replication::Keeper, sync::Signal};

#[derive(Clone)]
pub(crate) enum ReplicaRole {
    Leaderless,
    Follower {
        leader: Id,
    },
    /// This node is taking over, or finishing a plan.
    Candidate,
    Keeper(Arc<Keeper>),
}

pub(crate) struct ReplicaState {
    pub shard: Shard,
    pub role: Mutex<ReplicaRole>,
    /// As of the last pre-vote, some member is past this generation.
    pub is_superseded: Mutex<bool>,
    /// The member to which this node gives the shard, until some member leads again.
    heir: Mutex<Option<Id>>,
    nudges: Mutex<u64>,
    nudged: Signal,
}

impl ReplicaState {
    pub fn new(shard: Shard) -> Self {
        Self {
            shard,
            role: Mutex::new(ReplicaRole::Leaderless),
            is_superseded: Mutex::new(false),
            heir: Mutex::new(None),
            nudges: Mutex::new(0),
            nudged: Signal::default(),
        }
    }

    pub fn nudges(&self) -> u64 {
        *self.nudges.lock()
    }

    pub async fn until_nudged_since(&self, nudges: u64) {
        self.nudged.until(|| self.nudges() != nudges).await;
    }

    /// Has the election look again at who keeps the shard.
    pub fn nudge(&self) {
        *self.nudges.lock() += 1;
        self.nudged.notify();
    }

    pub fn heir(&self) -> Option<Id> {
        *self.heir.lock()
    }

    /// A keeper that has an heir resigns, and the heir gets the first turn in the election.
    pub fn set_heir(&self, heir: Option<Id>) {
        *self.heir.lock() = heir;
        self.nudged.notify();
    }

    pub async fn until_heir_is_named(&self) {
        self.nudged.until(|| self.heir().is_some()).await;
    }

    pub fn keeper(&self) -> Option<Arc<Keeper>> {
        match &*self.role.lock() {
            ReplicaRole::Keeper(keeper) => Some(keeper.clone()),
            _ => None,
        }
    }
}

//! A thrifty quorum (Lamport and Massa, "Cheap Paxos", 2004): a keeper asks only a majority at
//! once.
//!
//! The other members stand by. A standby gets the same proposals a few milliseconds later, in fewer
//! messages and syncs, and confirms only the reads that are still open then. Only speed depends on
//! this.

use std::time::Duration;

use kruh_messages::Members;
use kruh_proto::Id;
use parking_lot::Mutex;

use super::send_queues::STANDBY_WAIT;

/// For how long all members are asked at once, after a preferred member has failed or been slower
/// than a standby.
const ASK_ALL_PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct Thrifty {
    standbys: Vec<Id>,
    ask_all_until: Mutex<Duration>,
}

impl Thrifty {
    /// The members furthest round the ring stand by, so that a node's shards mostly ask the same
    /// peers.
    pub fn new(keeper: Id, members: &Members) -> Self {
        let mut others: Vec<_> = members.others(keeper).map(|member| member.id).collect();
        others.sort_by_key(|&other| keeper.distance_to(other));
        let standbys = others.into_iter().skip(members.majority() - 1).collect();
        Self { standbys, ask_all_until: Mutex::default() }
    }

    pub fn is_urgent(&self, member: Id, now: Duration) -> bool {
        !self.standbys.contains(&member) || now < *self.ask_all_until.lock()
    }

    /// Notes that a majority needed this member's answer to a request made at `asked`.
    pub fn note_needed(&self, member: Id, asked: Duration, now: Duration) {
        if self.standbys.contains(&member) && now >= asked + STANDBY_WAIT {
            *self.ask_all_until.lock() = now + ASK_ALL_PERIOD;
        }
    }

    pub fn note_failed(&self, member: Id, now: Duration) {
        if !self.standbys.contains(&member) {
            *self.ask_all_until.lock() = now + ASK_ALL_PERIOD;
        }
    }
}

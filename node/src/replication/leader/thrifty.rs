//! A thrifty quorum (Lamport and Massa, "Cheap Paxos", 2004): a keeper asks only a majority at once.
//!
//! The other members stand by. They get the same a few milliseconds later, in fewer messages and syncs,
//! and need to confirm only what is still open then. Only speed depends on this.

use std::time::Duration;

use kruh_messages::Members;
use kruh_proto::Id;
use parking_lot::Mutex;

use super::send_queues::STANDBY_WAIT;

/// For how long nobody stands by, once the others have failed or been slower.
const ALERT: Duration = Duration::from_secs(1);

pub(crate) struct Thrifty {
    standbys: Vec<Id>,
    alert_until: Mutex<Duration>,
}

impl Thrifty {
    /// The members furthest round the ring stand by, so that a node's shards mostly ask the same peers.
    pub fn new(keeper: Id, members: &Members) -> Self {
        let mut others: Vec<_> = members.others(keeper).map(|member| member.id).collect();
        others.sort_by_key(|&other| keeper.distance_to(other));
        let standbys = others.into_iter().skip(members.majority() - 1).collect();
        Self { standbys, alert_until: Mutex::default() }
    }

    pub fn is_urgent(&self, member: Id, now: Duration) -> bool {
        !self.standbys.contains(&member) || now < *self.alert_until.lock()
    }

    /// The majority needed this member's answer, to what was asked at `asked`.
    pub fn note_needed(&self, member: Id, asked: Duration, now: Duration) {
        if self.standbys.contains(&member) && now >= asked + STANDBY_WAIT {
            *self.alert_until.lock() = now + ALERT;
        }
    }

    pub fn note_failed(&self, member: Id, now: Duration) {
        if !self.standbys.contains(&member) {
            *self.alert_until.lock() = now + ALERT;
        }
    }
}

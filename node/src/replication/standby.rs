//! Which members a keeper asks at once. A majority is enough to answer a client, so the others stand
//! by: they get the same a few milliseconds later, in fewer messages and syncs, and need confirm only
//! what is still open then. Only speed depends on this.

use std::time::Duration;

use kruh_proto::{Id, Members};
use parking_lot::Mutex;

use super::lines::STANDBY_WAIT;

/// For how long nobody stands by, once the others have failed or been slower.
const ALERT: Duration = Duration::from_secs(1);

pub(super) struct Standby {
    members: Vec<Id>,
    alert_until: Mutex<Duration>,
}

impl Standby {
    /// Those furthest round the ring, so that a node's shards mostly ask the same peers.
    pub fn new(keeper: Id, members: &Members) -> Self {
        let mut others: Vec<_> = members.others(keeper).map(|member| member.id).collect();
        others.sort_by_key(|&other| keeper.distance_to(other));
        let members = others.into_iter().skip(members.majority() - 1).collect();
        Self { members, alert_until: Mutex::default() }
    }

    pub fn is_urgent(&self, member: Id, now: Duration) -> bool {
        !self.members.contains(&member) || now < *self.alert_until.lock()
    }

    /// The majority needed this member's answer, to what was asked at `asked`.
    pub fn note_needed(&self, member: Id, asked: Duration, now: Duration) {
        if self.members.contains(&member) && now >= asked + STANDBY_WAIT {
            *self.alert_until.lock() = now + ALERT;
        }
    }

    pub fn note_failed(&self, member: Id, now: Duration) {
        if !self.members.contains(&member) {
            *self.alert_until.lock() = now + ALERT;
        }
    }
}

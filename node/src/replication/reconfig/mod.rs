//! Reconfiguration by a stop sign (Lamport, Malkhi and Zhou, "Reconfiguring a state machine",
//! 2010). In UMS it is the direct hand-over.
//!
//! A keeper stops serving and has a plan chosen, as the last record of its generation. Any later
//! keeper of that generation finds the plan and only carries it out. So at most one generation of a
//! shard serves, and the next one starts with every chosen record.

mod pacing;
mod placement;
mod reconfigurer;
mod recovery;
mod set_aside;
mod staging;
mod transfer;

use std::io;

use kruh_messages::ShardPlan;
use kruh_proto::{OwnRecord, Prefix, RecordKey};

pub(crate) use self::{
    pacing::{Pacing, Turn},
    placement::{MemberStatus, Situation, choose_members},
    reconfigurer::Reconfigurer,
    recovery::Recovery,
    set_aside::SetAside,
    staging::Staging,
    transfer::Transfer,
};
use crate::storage::{Snapshot, Stored};

pub(crate) fn plan_key(shard: Prefix) -> RecordKey {
    RecordKey::own(OwnRecord::ShardPlan, &shard.to_bytes())
}

pub(crate) fn stored_plan(snapshot: &Snapshot, shard: Prefix) -> io::Result<Option<ShardPlan>> {
    snapshot.live(&plan_key(shard))?.map(|plan| ShardPlan::from_stored(&plan.value)).transpose()
}

//! What each node says about itself when the status is asked for.

use kruh_proto::{Id, Peer, Prefix, codec::list};
use serde::{Deserialize, Serialize};

use crate::{
    overlay::Mode,
    shard::{Members, Pointer, Shard},
};

/// A broadcast: the receiver answers for itself, and for the nodes after it and before `until`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Census {
    pub until: Id,
    /// Each node first stores that it attends this recovery.
    pub recovery: Option<u64>,
    /// Each node begins this scrub, unless it has already, and tells how far it is.
    pub scrub: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    pub peer: Peer,
    pub mode: Mode,
    pub has_room: bool,
    /// The last recovery that the node attended.
    pub attended: u64,
    /// The different nodes in its routing tables.
    pub peers: u64,
    #[serde(deserialize_with = "list")]
    pub holds: Vec<ReplicaReport>,
    #[serde(deserialize_with = "list")]
    pub keeps: Vec<KeeperReport>,
    /// The nodes with which it shares a shard and which it finds down, each with the cause.
    #[serde(deserialize_with = "list")]
    pub down: Vec<(Peer, String)>,
    /// The version of its program.
    pub release: String,
    /// How far its clock is ahead of its peers'.
    pub clock_error_ms: i64,
    /// The replicas in a data directory that it has set aside. Those have no vote.
    #[serde(deserialize_with = "list")]
    pub set_aside: Vec<ReplicaReport>,
    #[serde(deserialize_with = "list")]
    pub failing: Vec<FailingJob>,
    /// The first damage that it has found in its files.
    pub damage: Option<String>,
    /// How far the scrub is, if the census names one.
    pub scrubbed: Scrubbed,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Scrubbed {
    /// What the node's latest scrub has checked.
    pub bytes: u64,
    pub is_done: bool,
}

/// One of a node's replicas.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ReplicaReport {
    pub shard: Shard,
    pub records: u64,
    /// Where the plan in it moves the shard.
    pub planned: Option<Members>,
    /// Another member has told of a later generation.
    pub is_superseded: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeeperReport {
    pub pointer: Pointer,
    /// The members that may lack records.
    #[serde(deserialize_with = "list")]
    pub lagging: Vec<Id>,
    /// A move or split is under way.
    pub changing: bool,
}

/// Background work that has failed at every try for a while.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FailingJob {
    /// What the work is, such as "repairing replicas".
    pub job: String,
    pub shard: Option<Prefix>,
    pub failing_for_ms: u64,
    pub last_cause: String,
}

//! Heartbeats, admission and lookups.

use std::fmt;

use kruh_proto::{Id, Peer, Progress, codec::list};
use serde::{Deserialize, Serialize};

use crate::shard::Pointer;

/// A node that is still joining sends no state of its own, so that it enters no table before it has a
/// whole leaf set.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat(pub Option<NodeState>);

/// Asks whether the sender may take part.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Admit(pub NodeState);

/// Asks for the leaf set.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GetLeaves;

/// Asks for the rows of the routing table that suit the sender too.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GetRows;

/// What a node says about itself in every heartbeat.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeState {
    pub peer: Peer,
    /// The incarnation differs for each start of a process.
    pub incarnation: u64,
    pub mode: Mode,
    /// This counter changes with the node's leaf set.
    pub leaves: u64,
    /// This counter changes whenever the node gives up a shard, so nobody has to ask shard by shard.
    pub resignations: u64,
    /// How many shards the node keeps.
    pub keeps: u32,
    /// The node's disk is not nearly full.
    pub has_room: bool,
    /// The node has found damage in its files.
    pub is_damaged: bool,
    /// The id that the node has given up. That node never returns.
    pub former: Option<Id>,
    /// The last recovery that the node knows to have rebuilt a shard, or zero.
    pub recovery: u64,
    /// The commits in the node's data directory. With the incarnation, that is its progress.
    pub commits: u64,
    /// What the node's own clock said.
    pub unix_ms: u64,
}

impl NodeState {
    pub fn progress(&self) -> Progress {
        Progress { incarnation: self.incarnation, commits: self.commits }
    }

    /// Whether the two differ in more than the readings that change all the time.
    pub fn has_news_since(&self, last: &Self) -> bool {
        *self != Self { commits: self.commits, unix_ms: self.unix_ms, ..last.clone() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    Serving,
    /// The node wants its shards moved elsewhere.
    Leaving,
    /// The node is about to exit, and will be back.
    Stopping,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Admission {
    Admitted,
    /// Another process with the same identity is running.
    Clone(Peer),
    /// The advertised address did not lead back to the sender, for this reason.
    Unreachable(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Routing {
    Pastry,
    Chord,
}

impl fmt::Display for Routing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Pastry => "pastry",
            Self::Chord => "chord",
        })
    }
}

/// A message on its way to the first node at or after `target`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub target: Id,
    pub routing: Routing,
    /// The nodes that the message has been at, and must not go to.
    #[serde(deserialize_with = "list")]
    pub visited: Vec<Id>,
    pub action: RouteAction,
}

/// What each node on a route does, besides passing it on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum RouteAction {
    Nothing,
    /// Keep this pointer.
    Publish(Pointer),
    /// End the route early with a pointer for the target.
    Find,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Routed {
    /// The nodes on the way, from the one that answers to the last.
    #[serde(deserialize_with = "list")]
    pub path: Vec<Peer>,
    /// The last node and its leaf set, less those that are leaving. Empty if the route ended early.
    #[serde(deserialize_with = "list")]
    pub around: Vec<Peer>,
    pub found: Option<Pointer>,
}

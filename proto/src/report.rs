//! What a cluster tells about itself. Reports travel as JSON, so they can gain fields.

use serde::{Deserialize, Serialize};

/// The nodes of a cluster and the health of its shards.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// The cluster's id.
    pub cluster: String,
    /// The cluster is settled, and has no problems.
    pub healthy: bool,
    /// Every shard has a keeper, and its live members are complete and where placement wants them.
    pub settled: bool,
    /// How many copies of a record the cluster keeps, when it has that many nodes.
    pub replicas: u8,
    /// The fewest members that are up in any shard that has a keeper.
    pub copies: u8,
    /// How many shards have a keeper.
    pub shards: u64,
    /// The nodes that are up, and those that are down and still hold a shard, by address.
    pub nodes: Vec<NodeStatus>,
    /// The shards that cannot serve until more of their members return, or they are rebuilt.
    pub lost: Vec<LostShard>,
    /// What is wrong and what to do about it, in words.
    pub problems: Vec<String>,
    /// What the cluster is doing by itself. All but the building of indexes keeps it from being settled.
    pub work: Vec<Work>,
    /// The zones that nodes were given, by name.
    pub zones: Vec<ZoneStatus>,
}

impl Status {
    /// How many nodes answered.
    pub fn nodes_up(&self) -> usize {
        self.nodes.iter().filter(|node| node.up).count()
    }

    /// The problems and the work, in one line.
    pub fn summary(&self) -> String {
        let work = self.work.iter().map(|work| work.description.as_str());
        self.problems.iter().map(String::as_str).chain(work).collect::<Vec<_>>().join("; ")
    }
}

/// One kind of background work in a [`Status`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Work {
    /// `moving`, `waiting`, `repairing`, `cleaning` or `indexing`.
    pub kind: String,
    /// How many shards, replicas or indexes are left.
    pub count: u64,
    /// The same in words.
    pub description: String,
}

/// One zone in a [`Status`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct ZoneStatus {
    /// The zone's name.
    pub zone: String,
    /// The nodes in the zone.
    pub nodes: u64,
    /// Those of them that answered.
    pub up: u64,
    /// The serving shards that would have no majority without this zone.
    pub needed_by: u64,
}

/// The status, with every shard.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Ring {
    /// The nodes and the health. A node's id is its position.
    pub status: Status,
    /// In the order of their positions. They cover the ring.
    pub shards: Vec<ShardStatus>,
}

/// One shard in a [`Ring`]. Nodes are given by their ids.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct ShardStatus {
    /// The shard's prefix.
    pub shard: String,
    /// Where the shard begins, as a share of the ring from 0 to 1.
    pub start: f64,
    /// The shard's share of the ring.
    pub share: f64,
    /// `healthy`, `moving`, `repairing`, `waiting` for a member that is down, `degraded` with no
    /// node to replace that one, `no_keeper` or `lost`.
    pub state: String,
    /// The node that orders its writes.
    pub keeper: Option<String>,
    /// The nodes that hold the shard, which are known only if it has a keeper.
    pub members: Vec<String>,
    /// Users' records in its keeper's replica.
    pub records: u64,
}

/// One node in a [`Status`]. The counts of a node that is down are zero.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct NodeStatus {
    /// The node's id, in hexadecimal.
    pub id: String,
    /// The address that it advertises.
    pub address: String,
    /// Whether it answered.
    pub up: bool,
    /// The copies of users' records that it holds.
    pub records: u64,
    /// The shards of which it holds a replica.
    pub shards: u64,
    /// The shards of which it is the keeper.
    pub keeps: u64,
    /// The node's zone, if it was given one.
    pub zone: Option<String>,
    /// Whether it is handing its data over in order to exit.
    pub leaving: bool,
    /// The version of Kruh that it runs, if it answered.
    pub release: Option<String>,
    /// How far its clock is ahead of its peers', in milliseconds; negative if it is behind.
    pub clock_error_ms: i64,
}

/// A shard that has no majority, and what is left of it. Nodes are given by their addresses.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct LostShard {
    /// The shard's prefix.
    pub shard: String,
    /// The nodes that are up and have a copy. Without any, all its records are out of reach.
    pub survivors: Vec<String>,
    /// The members that are down, as far as the survivors know them.
    pub down: Vec<String>,
    /// The records in the largest surviving copy.
    pub records: u64,
    /// The shard has moved on since those copies were made, so they may be much too old.
    pub outdated: bool,
    /// The only copies are in data directories that were rolled back and set aside.
    pub set_aside: bool,
    /// Some copy is in such a directory, so keys that were deleted since it was made may return.
    pub undoes_deletes: bool,
}

/// Where a key lives, and how a lookup got there. Nodes are given by their advertised addresses.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Location {
    /// The key's position on the ring, in hexadecimal.
    pub position: String,
    /// The nodes that the lookup went to, after the one that was asked. The last one is the first
    /// node at or after the position.
    pub hops: Vec<String>,
    /// The node that orders the key's writes.
    pub keeper: String,
    /// The nodes that hold the key's shard.
    pub members: Vec<String>,
    /// The shard's prefix.
    pub shard: String,
    /// The table by which the hops were chosen: `pastry` or `chord`.
    pub routing: String,
    /// The node that was asked, where the lookup began.
    pub start: String,
    /// What each member holds for the key.
    pub replicas: Vec<ReplicaStatus>,
}

/// One member's copy of a key, in a [`Location`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct ReplicaStatus {
    /// The member's address.
    pub node: String,
    /// Whether it answered.
    pub up: bool,
    /// The version of its copy, if it has a value for the key.
    pub version: Option<String>,
}

/// What a scrub has found.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Scrub {
    /// The nodes that have taken part, by address.
    pub nodes: Vec<NodeScrub>,
    /// The cluster's status at the same moment.
    pub status: Status,
}

/// One node in a [`Scrub`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeScrub {
    /// The address that it advertises.
    pub address: String,
    /// How much of its files it has read and checked.
    pub bytes: u64,
    /// Whether it has read them all, or stopped at damage.
    pub done: bool,
    /// The damage that it has found, if any.
    pub damage: Option<String>,
    /// Whether it has since been filled anew from the other nodes.
    pub mended: bool,
}

/// A table that has records.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct TableSize {
    /// The table's name.
    pub table: String,
    /// The number of records.
    pub rows: u64,
    /// The bytes in their keys and values, for one copy.
    pub bytes: u64,
}

/// An index, and how far it is built.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct IndexStatus {
    /// The indexed table.
    pub table: String,
    /// The indexed column.
    pub column: String,
    /// `building`, or `ready` once queries use it.
    pub state: String,
    /// The share of the table that has been added to it, from 0 to 1.
    pub progress: f64,
}

impl IndexStatus {
    /// Whether queries use it.
    pub fn is_ready(&self) -> bool {
        self.state == "ready"
    }
}

/// How a query ran.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Explain {
    /// The method: `scan`, `sort`, `index`, `fd`, `ta`, `bpa` or `tput`; for SQL, its steps.
    pub plan: String,
    /// The nodes that worked on it.
    pub nodes: u64,
    /// The rounds of messages between the node that was asked and the others.
    pub rounds: u64,
    /// The records and index entries that were examined.
    pub rows_read: u64,
    /// The bytes in the answers that the node that was asked received.
    pub bytes: u64,
    /// For `ta` and `bpa`, the position in the lists at which the stop rule first held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub depth: Option<u64>,
    /// The steps of the plan in words, with their counts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<String>,
    /// What in a statement is likely a mistake, though it ran.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// A report inside a binary message.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Json<T>(pub T);

impl<T: Serialize> Serialize for Json<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::to_string(&self.0).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de, T: serde::de::DeserializeOwned> Deserialize<'de> for Json<T> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        serde_json::from_str(&text).map(Self).map_err(serde::de::Error::custom)
    }
}

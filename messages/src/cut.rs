//! Snapshots: how a node takes a consistent cut through the shards, and reads from it.

use kruh_proto::{Live, Peer, Prefix, RecordKey, codec::list};
use serde::{Deserialize, Serialize};

use crate::{
    call::List,
    record::{Digest, Record},
    txn::TxnId,
};

/// A random number, by which the node that takes a cut knows it.
pub type CutId = u64;

/// One node's part in a cut. A node that is asked twice has two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PinId {
    pub cut: CutId,
    pub number: u32,
}

/// Has the receiver fix the state of its shards that overlap `within`, and open a hold.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PinShards {
    pub pin: PinId,
    pub coordinator: Peer,
    #[serde(deserialize_with = "list")]
    pub within: Vec<Prefix>,
    /// How long writes may be kept waiting.
    pub hold_ms: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PinnedShards {
    /// Each shard, with the digest of its records unless a transaction may add to them. A shard whose
    /// other keys have drafts may give only the positions that were asked for.
    #[serde(deserialize_with = "list")]
    pub shards: Vec<(Prefix, Option<Digest>)>,
    /// The transactions that would write in these shards.
    #[serde(deserialize_with = "list")]
    pub writers: Vec<TxnId>,
    /// The transactions whose commit has been stamped in these shards.
    #[serde(deserialize_with = "list")]
    pub commits: Vec<TxnId>,
}

/// Says that every shard of the cut is pinned.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EndHold {
    pub pin: PinId,
    /// Those of the pin's writers whose commit is in the cut.
    #[serde(deserialize_with = "list")]
    pub committed: Vec<TxnId>,
    /// The pin's shards in which the coordinator's own replica has another digest.
    #[serde(deserialize_with = "list")]
    pub differing: Vec<Prefix>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HoldEnded {
    pub is_valid: bool,
    /// How long the coordinator should wait before it has another hold opened.
    pub rest_ms: u64,
    /// The keys that were written last in the differing shards, each with its record in the pin.
    #[serde(deserialize_with = "list")]
    pub recent: Vec<(RecordKey, Option<Record>)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DropCut(pub CutId);

/// Asks a node which of its cuts are still being read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AskCuts(pub List<CutId>);

/// Asks for the parts in which the receiver can confirm that it is the keeper. This holds nothing up.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ConfirmKept(pub List<Prefix>);

/// Asks for records in a pin, or without one for the current ones. The reply has as many of the first as
/// fit, with `None` where the receiver has no answer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ReadKeys {
    pub pin: Option<PinId>,
    /// Each key comes with whether its value is wanted. Otherwise that is left empty.
    #[serde(deserialize_with = "list")]
    pub keys: Vec<(RecordKey, bool)>,
    /// The receiver stops once its answer has this size.
    pub bytes: u32,
}

pub type KeysRead = List<Option<Option<Live>>>;

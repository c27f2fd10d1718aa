//! Elections, Paxos, repair, transfers, and the reads and writes that go to a keeper.

use std::sync::Arc;

use kruh_proto::{
    Content, Id, Live, Prefix, RecordKey, Version,
    codec::{list, share},
};
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{
    Rank,
    call::List,
    record::{Digest, Record, Stamp, Write},
    shard::{Pointer, Shard, ShardId, TermId},
};

/// Asks for the newest pointer that the receiver has for this position.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FindPointer(pub Id);

/// Tells the members of a shard about its keeper.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Announce(pub Pointer);

/// Asks a member to look again at who keeps the shard.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Nudge(pub ShardId);

/// Asks a member whom it follows. That changes nothing, so it disturbs no keeper.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PreVote(pub ShardId);

/// What a member of a generation says about itself.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub promised_round: u64,
    pub role: Role,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// The member is the keeper, or is taking over.
    Leads,
    /// The member believes that this node leads and is up.
    Follows(Id),
    /// The member knows of no keeper and would become one.
    Free,
    /// The member knows of no keeper, and is about to exit, or its disk is stalled, full or damaged.
    Unwilling,
    /// The member has given the shard up so that this one keeps it, and is free otherwise.
    YieldsTo(Id),
}

/// Paxos's first phase, for all the keys of a shard at once. The reply is the replica's digest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Promise(pub TermId);

/// Paxos's second phase, for many shards. The reply has each proposal's refusal, if any.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Propose(pub List<Arc<Proposal>>);

/// Records that a keeper wants accepted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    pub term: TermId,
    /// How many purges the term had begun when the proposal was made.
    pub purges: u64,
    /// No majority has come without this member, so it should accept even if it has little room.
    pub is_needed: bool,
    /// The shard has no keeper until these records are chosen.
    pub is_for_takeover: bool,
    #[serde(deserialize_with = "shared_records")]
    pub records: Vec<(RecordKey, Record)>,
}

fn shared_records<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<(RecordKey, Record)>, D::Error> {
    /// A key and the fields of its [`Record`]. A content is encoded as an optional value is.
    type Borrowed<'a> = (&'a [u8], Rank, Option<&'a [u8]>, Option<u64>);

    let borrowed: Vec<Borrowed> = list(deserializer)?;
    let mut records = Vec::with_capacity(borrowed.len());
    for (key, rank, value, expires_ms) in borrowed {
        let key = share(key).try_into().map_err(de::Error::custom)?;
        let content = value.map_or(Content::Tombstone, |value| Content::Value(share(value)));
        records.push((key, Record { rank, content, expires_ms }));
    }
    Ok(records)
}

/// Asks whether these terms still hold. The reply has each one's refusal, if any.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Confirm(pub List<TermId>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GetDigest(pub TermId);

/// Which of a node's records are compared with another's.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum CopyId {
    Replica(TermId),
    /// What the node held of this prefix when the sender opened this transfer.
    TransferBase(TransferId, Prefix),
}

/// Asks for the digest of each bucket.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GetBuckets(pub CopyId);

/// Asks for the next stamps in these buckets, by position.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ListStamps {
    pub copy: CopyId,
    #[serde(deserialize_with = "list")]
    pub buckets: Vec<u8>,
    pub after: Option<RecordKey>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StampPage {
    #[serde(deserialize_with = "list")]
    pub stamps: Vec<(RecordKey, Stamp)>,
    pub is_last: bool,
}

/// Asks for the stamps of those of these keys that have a record.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GetStamps {
    pub term: TermId,
    #[serde(deserialize_with = "list")]
    pub keys: Vec<RecordKey>,
}

/// Asks for the records of as many of the first keys as fit a batch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GetRecords {
    pub term: TermId,
    #[serde(deserialize_with = "list")]
    pub keys: Vec<RecordKey>,
}

/// Drops exactly these tombstones, and shuts out late copies of the values that they deleted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Purge {
    pub term: TermId,
    /// The purge's number in its term. All proposals from before it have been chosen.
    pub number: u64,
    #[serde(deserialize_with = "list")]
    pub tombstones: Vec<(RecordKey, Stamp)>,
}

/// The number by which the sender of a transfer knows it.
pub type TransferId = u64;

/// Starts to stage one shard, or both halves of a split. The reply has the prefixes that the receiver
/// can install; it is past the others.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OpenTransfer {
    pub transfer: TransferId,
    #[serde(deserialize_with = "list")]
    pub shards: Vec<Shard>,
    /// The most that may have to be staged.
    pub bytes: u64,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// No plan names the receiver yet, so it may still say no.
    CopyAhead,
    /// The shard is not serving until the transfer ends, so that goes ahead of the others.
    HandOver,
    /// The receiver is a member, and was not there for the hand-over.
    CatchUp,
}

/// Stages records. `None` stages a key's removal.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub transfer: TransferId,
    #[serde(deserialize_with = "list")]
    pub records: Vec<(RecordKey, Option<Record>)>,
}

/// Installs what is staged, if it has these digests.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Install {
    pub transfer: TransferId,
    #[serde(deserialize_with = "list")]
    pub digests: Vec<(Prefix, Digest)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AbandonTransfer(pub TransferId);

/// Says that a majority of this generation is installed, so older replicas can go.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Retire(pub ShardId);

/// Makes whatever records the receiver has in these shards their replicas.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rebuild(pub List<Shard>);

/// Goes to the keeper of all these keys. The reply has the outcome of each write, in order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WriteBatch {
    #[serde(deserialize_with = "list")]
    pub writes: Vec<Write>,
    /// How long the keeper may take before it stamps them.
    pub timeout_ms: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum WriteOutcome {
    Chosen(Version),
    /// The condition did not hold for the key's current version.
    ConditionFailed(Option<Version>),
    /// The write was not stamped, so it may be sent again.
    NotStamped,
    /// The write was stamped, and the keeper stepped down before it was chosen.
    Unknown,
}

/// Goes to the key's keeper. `have` is the version that the sender holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Read {
    pub key: RecordKey,
    pub have: Option<Version>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Current {
    /// The key is at the version that the reader has.
    Unchanged,
    Value(Option<Live>),
}

/// Goes to any member of the key's shard.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ReadStale(pub RecordKey);

/// Asks a key's keeper for how long the key has had no value.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FindAbsence(pub RecordKey);

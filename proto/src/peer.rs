//! Messages between nodes. Each request names the answers that it can get; any of them can also
//! get [`Response::Refused`].

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    Epoch, Error, Id, Key, Live, Members, Peer, Pointer, Prefix, Progress, Record, RecordKey,
    Shard, ShardId, Stamp, TableName, Version, Write,
    codec::list,
    index::{IndexId, IndexRequest, Stepped},
    link::Served,
    query::{Batch, Examined, Fetch, Fetched, Place, Quota, Scan, Sort, Sorted},
    select, watch,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Overlay(OverlayRequest),
    Replication(ReplicationRequest),
    Query(QueryRequest),
    /// The receiver answers for itself, and for the nodes after it and before `until`.
    Broadcast {
        until: Id,
        question: Question,
    },
    Select(select::PeerRequest),
    /// To the keeper of all these keys. Answered by `Written`.
    Write {
        #[serde(deserialize_with = "list")]
        writes: Vec<Write>,
        /// How long it may take to add their index entries.
        patience_ms: u64,
    },
    Index(IndexRequest),
    Watch(watch::PeerRequest),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum OverlayRequest {
    /// Answered by `Pulse`. A node that is still joining sends none of its own, so that it enters
    /// no table before it has a whole leaf set.
    Heartbeat(Option<Pulse>),
    /// Asks whether the sender may take part. Answered by `Admission`.
    Admit(Pulse),
    /// Answered by `Peers`: the leaf set.
    Leaves,
    /// Answered by `Peers`: the rows of the routing table that suit the sender too.
    Rows,
    /// Answered by `Routed`.
    Route(Route),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ReplicationRequest {
    /// Answered by `Pointer`: the newest one that the receiver has for this position.
    Where(Id),
    /// Tells the members of a shard about its keeper. Answered by `Done`.
    Announce(Pointer),
    /// Asks a member to look again at who keeps the shard. Answered by `Done`.
    Nudge(ShardId),
    /// Answered by `Standing`, or refused with the mark. It changes nothing, so it disturbs no keeper.
    Survey(ShardId),
    /// A request of the keeper or candidate of `round`.
    Fenced { shard: ShardId, round: u64, request: Fenced },
    /// One confirmation for many shards, each with its round. Answered by `Confirmed`.
    Confirm(#[serde(deserialize_with = "list")] Vec<(ShardId, u64)>),
    /// A step of the transfer that the sender knows by this number.
    Transfer(u64, Transfer),
    /// A majority of this generation is installed, so older replicas can go. Answered by `Done`.
    Retire(ShardId),
    /// To a keeper. Answered by `Unchanged` if the current version is `have`, or else by `Value`.
    Read { key: RecordKey, have: Option<Version> },
    /// To any member. Answered by `Value`.
    ReadStale(RecordKey),
    /// Makes whatever records the receiver has in these shards their replicas. Answered by `Done`.
    Rebuild(#[serde(deserialize_with = "list")] Vec<Shard>),
    /// [`Fenced::Accept`] for many shards. Answered by `Confirmed`.
    Propose(#[serde(deserialize_with = "list")] Vec<Arc<Proposal>>),
    /// To a keeper: whether its shards now have these digests. Answered by `Vouched`.
    Vouch(#[serde(deserialize_with = "list")] Vec<(Prefix, Digest)>),
}

/// Records that the keeper of `round` wants accepted.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    pub shard: ShardId,
    pub round: u64,
    #[serde(deserialize_with = "list")]
    pub records: Vec<(RecordKey, Record)>,
}

impl Served for Request {
    fn writes(&self) -> bool {
        matches!(self, Self::Write { .. })
            || matches!(self, Self::Select(request) if request.changes_piles())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Fenced {
    /// Answered by `Digest`.
    Promise,
    /// Answered by `Digest`.
    Digest,
    Compare(Compare),
    /// Answered by `Records`: the first of these keys that fit a batch.
    Fetch(#[serde(deserialize_with = "list")] Vec<RecordKey>),
    /// Answered by `Stamps`: those of these keys that have a record.
    Stamps(#[serde(deserialize_with = "list")] Vec<RecordKey>),
    /// Answered by `Done`.
    Accept(#[serde(deserialize_with = "list")] Vec<(RecordKey, Record)>),
    /// Drops exactly these tombstones. Answered by `Done`.
    Purge(#[serde(deserialize_with = "list")] Vec<(RecordKey, Stamp)>),
}

/// The steps by which a node finds where another's records differ from its own.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Compare {
    /// Answered by `Buckets`.
    Buckets,
    /// Answered by `Listed`: the next stamps in these buckets, by position.
    List {
        #[serde(deserialize_with = "list")]
        buckets: Vec<u8>,
        after: Option<RecordKey>,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Transfer {
    /// Starts to stage one shard, or both halves of a split. Answered by `Opened`.
    Open {
        #[serde(deserialize_with = "list")]
        shards: Vec<Shard>,
        /// The most that may have to be staged.
        bytes: u64,
        purpose: Purpose,
    },
    /// Compares with the records that the receiver held when the transfer was opened.
    Compare(Prefix, Compare),
    /// Stages records; `None` stages a key's removal. Answered by `Done`.
    Stage(#[serde(deserialize_with = "list")] Vec<(RecordKey, Option<Record>)>),
    /// Installs what is staged, if it has these digests. Answered by `Done`.
    Install(#[serde(deserialize_with = "list")] Vec<(Prefix, Digest)>),
    /// Answered by `Done`.
    Abandon,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// No plan names the receiver yet, so it may still say no.
    CopyAhead,
    /// The shard is not serving until this ends, so it goes ahead of the others.
    HandOver,
    /// The receiver is a member, and was not there for the hand-over.
    CatchUp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum QueryRequest {
    /// Answered by `Scanned`, for those parts of `within` that the receiver keeps.
    Scan {
        #[serde(deserialize_with = "list")]
        within: Vec<Prefix>,
        scan: Box<Scan>,
    },
    /// Answered by `Sorted`, for those parts of `within` that the receiver keeps.
    Sort {
        #[serde(deserialize_with = "list")]
        within: Vec<Prefix>,
        sort: Box<Sort>,
    },
    /// Answered by `Batch`.
    ReadRun { run: u64, after: Option<Place>, quota: Quota },
    /// Answered by `Done`.
    ReleaseRun(u64),
    /// Answered by `Scanned`, without rows: whether the table has these columns.
    Describe {
        #[serde(deserialize_with = "list")]
        within: Vec<Prefix>,
        table: TableName,
        #[serde(deserialize_with = "list")]
        names: Vec<String>,
        after: Option<Key>,
    },
    /// Answered by `Tables`, for those parts of `within` that the receiver keeps.
    Tables {
        #[serde(deserialize_with = "list")]
        within: Vec<Prefix>,
        after: Option<TableName>,
    },
    /// Answered by `Fetched`.
    Fetch(Box<Fetch>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Question {
    /// Answered by `Census`.
    Census,
    /// Answered by `Sorted`.
    Sort(Box<Sort>),
    /// A census, before which each node stores that it attends this recovery.
    Attend(u64),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Response {
    Done,
    Refused(Refusal),
    Pulse(Pulse),
    Admission(Admission),
    Peers(#[serde(deserialize_with = "list")] Vec<Peer>),
    Routed(Routed),
    Pointer(Option<Pointer>),
    Standing(Standing),
    Digest(Digest),
    Buckets(#[serde(deserialize_with = "list")] Vec<Digest>),
    Stamps(#[serde(deserialize_with = "list")] Vec<(RecordKey, Stamp)>),
    Listed {
        #[serde(deserialize_with = "list")]
        stamps: Vec<(RecordKey, Stamp)>,
        is_last: bool,
    },
    Records(#[serde(deserialize_with = "list")] Vec<(RecordKey, Option<Record>)>),
    /// For each shard that was asked about, in order: the refusal, if any.
    Confirmed(#[serde(deserialize_with = "list")] Vec<Option<Refusal>>),
    /// The prefixes that the receiver can install. It is past the others.
    Opened(#[serde(deserialize_with = "list")] Vec<Prefix>),
    Unchanged,
    Value(Option<Live>),
    /// For each write, in order.
    Written(#[serde(deserialize_with = "list")] Vec<WriteOutcome>),
    Scanned {
        #[serde(deserialize_with = "list")]
        covered: Vec<Prefix>,
        batch: Batch,
    },
    Sorted(Sorted),
    Batch(Batch),
    Census(#[serde(deserialize_with = "list")] Vec<NodeReport>),
    Select(select::PeerResponse),
    Tables {
        #[serde(deserialize_with = "list")]
        covered: Vec<Prefix>,
        /// The first tables by name, each with its rows and their bytes.
        #[serde(deserialize_with = "list")]
        sizes: Vec<(TableName, u64, u64)>,
    },
    /// For the first steps, in order; `None` where the receiver is not the keeper.
    Stepped(#[serde(deserialize_with = "list")] Vec<Option<Stepped>>),
    Registered {
        #[serde(deserialize_with = "list")]
        covered: Vec<Prefix>,
        /// The indexes that lack rows of these parts, each with the share of the ring left to add.
        #[serde(deserialize_with = "list")]
        unbuilt: Vec<(IndexId, f64)>,
    },
    Fetched {
        /// For the first keys, in order; `None` where the receiver is not the keeper.
        #[serde(deserialize_with = "list")]
        rows: Vec<Option<Fetched>>,
        examined: Examined,
    },
    /// The shards whose current records have the digests that were named.
    Vouched(#[serde(deserialize_with = "list")] Vec<Prefix>),
    /// For the parts that the receiver keeps.
    Updates(#[serde(deserialize_with = "list")] Vec<watch::Update>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("it has promised a later keeper")]
    Promised(Epoch),
    /// It holds no replica of that generation. This is its highest mark for the prefix.
    #[error("it holds no replica of that generation")]
    Mark(u64),
    /// Nothing was done. This is the newest pointer that it has.
    #[error("it does not keep that shard")]
    NotKeeper(Option<Pointer>),
    #[error("{0}")]
    Failed(Error),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum WriteOutcome {
    Chosen(Version),
    /// With the key's current version.
    ConditionFailed(Option<Version>),
    /// It was not stamped, so it may be sent again.
    NotStamped,
    /// It was stamped, and the keeper stepped down before it was chosen.
    Unknown,
}

/// The sum of the hashes of some records' keys and ranks.
pub type Digest = u128;

/// A node's sign of life.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pulse {
    pub peer: Peer,
    /// Differs for each start of a process.
    pub incarnation: u64,
    pub mode: Mode,
    /// Changes with its leaf set.
    pub leaves: u64,
    /// Changes whenever it gives up a shard, so that nobody has to ask shard by shard.
    pub resignations: u64,
    /// Its disk is not nearly full.
    pub has_room: bool,
    /// The last recovery that it knows to have rebuilt a shard, or zero.
    pub recovery: u64,
    /// The commits in its data directory. With the incarnation, that is its progress.
    pub commits: u64,
    /// What its own clock said.
    pub unix_ms: u64,
}

impl Pulse {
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
    /// It wants its shards moved elsewhere.
    Leaving,
    /// It is about to exit, and will be back.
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
    /// The nodes that it has been at, and must not go to.
    #[serde(deserialize_with = "list")]
    pub visited: Vec<Id>,
    pub errand: Errand,
}

/// What each node on a route does, besides passing it on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Errand {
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
    /// The last node and its leaf set, less those that are leaving. Empty if it ended early.
    #[serde(deserialize_with = "list")]
    pub around: Vec<Peer>,
    pub found: Option<Pointer>,
}

/// What a member of a generation says about itself.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    pub promised_round: u64,
    pub role: Role,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// It is the keeper, or is taking over.
    Leads,
    /// It believes that this node leads and is up.
    Follows(Id),
    /// It knows of no keeper and would become one.
    Free,
    /// It knows of no keeper, and is about to exit or has a stalled disk.
    Unwilling,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeReport {
    pub peer: Peer,
    pub mode: Mode,
    pub has_room: bool,
    /// The last recovery that it attended.
    pub attended: u64,
    /// The different nodes in its routing tables.
    pub peers: u64,
    #[serde(deserialize_with = "list")]
    pub holds: Vec<Holding>,
    #[serde(deserialize_with = "list")]
    pub keeps: Vec<KeeperReport>,
    /// The nodes with which it shares a shard and which it finds down, each with the cause.
    #[serde(deserialize_with = "list")]
    pub down: Vec<(Peer, String)>,
    /// The version of its program.
    pub release: String,
    /// How far its clock is ahead of its peers'.
    pub clock_error_ms: i64,
    /// The replicas in a data directory that it has set aside. They have no vote.
    #[serde(deserialize_with = "list")]
    pub set_aside: Vec<Holding>,
}

/// One of a node's replicas.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Holding {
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

//! Every request that a node can make of another, with its reply.

use kruh_proto::{
    Epoch, Error, Live, Peer, Prefix, RecordKey, client::Absence, codec::list, link::Served,
    txn::Outcome,
};
use serde::{Deserialize, Serialize};

use crate::{
    Digest, Pointer, Record, Stamp, census::*, cut::*, engine::*, index::*, overlay::*,
    replication::*, txn::*, watch::*,
};

/// A request, and what answers it.
pub trait Call: Into<Request> + Send {
    type Reply: Send;

    /// `None` if `response` answers another kind of request.
    fn reply_in(response: Response) -> Option<Self::Reply>;
}

/// Makes [`Request`] and [`Response`], each with one variant for each call, and implements [`Call`].
macro_rules! calls {
    ($($call:ident -> $reply:ty;)*) => {
        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
        pub enum Request {
            $($call($call),)*
        }

        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
        pub enum Response {
            Refused(Refusal),
            $($call($reply),)*
        }

        $(
            impl From<$call> for Request {
                fn from(call: $call) -> Self {
                    Self::$call(call)
                }
            }

            impl Call for $call {
                type Reply = $reply;

                fn reply_in(response: Response) -> Option<$reply> {
                    match response {
                        Response::$call(reply) => Some(reply),
                        _ => None,
                    }
                }
            }
        )*
    };
}

calls! {
    Heartbeat -> NodeState;
    Admit -> Admission;
    GetLeaves -> List<Peer>;
    GetRows -> List<Peer>;
    Route -> Routed;
    Census -> List<NodeReport>;

    FindPointer -> Option<Pointer>;
    Announce -> ();
    Nudge -> ();
    PreVote -> Standing;
    Promise -> Digest;
    Propose -> List<Option<Refusal>>;
    Confirm -> List<Option<Refusal>>;
    GetDigest -> Digest;
    GetBuckets -> List<Digest>;
    ListStamps -> StampPage;
    GetStamps -> List<(RecordKey, Stamp)>;
    GetRecords -> List<(RecordKey, Option<Record>)>;
    Purge -> ();
    OpenTransfer -> List<Prefix>;
    Stage -> ();
    Install -> ();
    AbandonTransfer -> ();
    Retire -> ();
    Rebuild -> ();

    WriteBatch -> List<WriteOutcome>;
    Read -> Current;
    ReadStale -> Option<Live>;
    FindAbsence -> Option<Absence>;

    Transact -> List<Outcome>;
    LockKeys -> Locked;
    LockTable -> Option<LockedTable>;
    Resolve -> List<Prefix>;
    AskVerdict -> Verdict;
    ReadInTurn -> Option<Live>;
    EndTurn -> ();

    PinShards -> PinnedShards;
    EndHold -> HoldEnded;
    DropCut -> ();
    AskCuts -> List<CutId>;
    ConfirmKept -> List<Prefix>;
    ReadKeys -> KeysRead;

    TrieSteps -> List<Option<Stepped>>;
    Register -> Registered;
    ReportStale -> ();

    FetchUpdates -> List<kruh_proto::watch::Update>;
    Notify -> ();

    RunTask -> TaskOutcome;
    ReadRun -> Box<Batch>;
    RankArc -> Box<Ranking>;
    FetchRows -> FetchedRows;
    HoldRows -> ();
    Append -> ();
    FilterKeys -> bytes::Bytes;
    Release -> ();
    IsRunning -> bool;
    CountTables -> TableSizes;
    ListKeys -> kruh_proto::client::KeyPage;
    MarkTable -> ();
    FindTableMark -> TableMarkFound;
    UnmarkTable -> List<Prefix>;
    IsAwaited -> bool;
    RunSearch -> kruh_proto::select::Page;
}

impl Served for Request {
    fn writes(&self) -> bool {
        match self {
            Self::WriteBatch(_) | Self::Transact(_) | Self::LockKeys(_) | Self::RunSearch(_) => {
                true
            }
            Self::HoldRows(_) | Self::Append(_) | Self::ReadRun(_) => true,
            Self::RunTask(RunTask(task)) => matches!(task.output, Output::Rehash { .. }),
            _ => false,
        }
    }

    fn writes_and_reads(&self) -> bool {
        match self {
            Self::Transact(request) => request.transaction.has_gets(),
            request => matches!(request, Self::LockKeys(_) | Self::RunSearch(_)),
        }
    }
}

/// A vector whose length is checked before it is decoded.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(bound(deserialize = "T: Deserialize<'de>"))]
pub struct List<T>(#[serde(deserialize_with = "list")] pub Vec<T>);

/// Why a node did not do what it was asked.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("it has promised a later keeper")]
    Promised(Epoch),
    /// The number is the last generation that the node has installed for the prefix.
    #[error("it holds no replica of that generation")]
    Mark(u64),
    /// Nothing was done. The pointer is the newest that the node has.
    #[error("it does not keep that shard")]
    NotKeeper(Option<Pointer>),
    #[error("it is busy with other transfers")]
    Busy,
    #[error("{0}")]
    Failed(Error),
    #[error("its disk is nearly full")]
    NoRoom,
    /// The text names the file.
    #[error("its data is damaged: {0}")]
    Damaged(String),
    /// Nothing was done. The key has an intent, and the transaction's home has not answered.
    #[error("a transaction has locked the key, and the keeper that decides it does not answer")]
    Locked,
    #[error("it no longer holds its part of the snapshot")]
    Unpinned,
}

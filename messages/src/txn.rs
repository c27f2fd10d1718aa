//! Two-phase commit: what a transaction's coordinator and the keepers of its keys ask of each other.

use kruh_proto::{
    Condition, Error, Id, Key, Peer, Prefix, RecordKey, TableName, Version,
    codec::list,
    select::Select,
    txn::{Action, Outcome, Transaction},
};
use serde::{Deserialize, Serialize};

/// Names one attempt at a transaction, and the one keeper that may commit it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TxnId {
    /// The leading bits of the first key's position. The shard that has it is the *home*.
    pub home: u64,
    /// A timestamp from the home's keeper, so it has that keeper's epoch.
    pub stamp: Version,
}

impl TxnId {
    pub fn position(self) -> Id {
        Id::from_top(self.home)
    }
}

/// Goes to the keeper of the first key, which coordinates the transaction.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Transact {
    pub transaction: Transaction,
    /// How long the keeper may take before it decides.
    pub timeout_ms: u64,
}

/// A statement that searches for the rows that it changes. It goes to the keeper of its table's name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunSearch {
    pub select: Select,
    /// How long the keeper may take before it decides.
    pub timeout_ms: u64,
    /// The node at which the client waits, and that node's number for the statement.
    pub asker: Peer,
    pub ticket: u64,
}

/// Asks whether the client of a [`RunSearch`] with this ticket still waits.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct IsAwaited(pub u64);

/// The steps of a transaction that concern one key, in order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub key: RecordKey,
    #[serde(deserialize_with = "list")]
    pub steps: Vec<KeyStep>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeyStep {
    /// The step's place in the transaction.
    pub number: u32,
    pub condition: Option<Condition>,
    pub action: Action,
}

/// Has the keeper of some keys lock them, run their steps, and store an intent for each.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LockKeys {
    pub txn: TxnId,
    #[serde(deserialize_with = "list")]
    pub programs: Vec<Program>,
    /// Whether to queue for a lock that is taken.
    pub waits: bool,
    /// How many bytes of values the steps may read.
    pub read_bytes: u64,
    pub timeout_ms: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Locked {
    /// The intents are chosen. There is one result for each program.
    All {
        #[serde(deserialize_with = "list")]
        results: Vec<ProgramResult>,
        read_bytes: u64,
    },
    /// A lock is taken, or the transaction has been aborted.
    Conflict,
    ReadsTooMuch,
    /// The keeper stepped down, and the intents may be chosen later.
    InDoubt,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProgramResult {
    /// Whether the key had a value before the transaction.
    pub was_present: bool,
    /// The outcomes of the steps, up to the first that failed.
    #[serde(deserialize_with = "list")]
    pub outcomes: Vec<Outcome>,
    pub failure: Option<Error>,
}

/// Keeps all other writers out of a table, in the receiver's shards that overlap `within`. Sending
/// this twice does no harm.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LockTable {
    pub txn: TxnId,
    pub table: TableName,
    #[serde(deserialize_with = "list")]
    pub within: Vec<Prefix>,
    pub waits: bool,
    /// The prefixes whose keys are to be counted, each with the count at which to stop.
    #[serde(deserialize_with = "list")]
    pub prefixes: Vec<(Key, u64)>,
    pub timeout_ms: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LockedTable {
    /// The whole shards in which the lock is chosen.
    #[serde(deserialize_with = "list")]
    pub covered: Vec<Prefix>,
    /// How many keys each prefix has in those shards.
    #[serde(deserialize_with = "list")]
    pub counts: Vec<u64>,
}

/// Has the receiver apply or drop a transaction's intents. The reply has the parts of `within` in
/// which none is left to apply.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Resolve {
    pub txn: TxnId,
    pub is_committed: bool,
    #[serde(deserialize_with = "list")]
    pub within: Vec<Prefix>,
}

/// Has a key's keeper read it, once the turns that were asked for earlier have ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ReadInTurn {
    pub key: RecordKey,
    pub ticket: u64,
    pub timeout_ms: u64,
}

/// Ends the turn with this ticket.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EndTurn(pub u64);

/// Goes to the keeper of the transaction's home.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AskVerdict(pub TxnId);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// No commit has been stamped so far.
    Undecided,
    Committed,
    /// The transaction can never commit, or else has nothing left to apply.
    Aborted,
}

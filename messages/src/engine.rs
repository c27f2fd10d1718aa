//! The parts of a query that its coordinator has other nodes run.

use bytes::Bytes;
use kruh_proto::{Id, Key, Peer, Prefix, Scalar, TableName, Version, codec::list, limits};
use kruh_sql::plan::{PlanSpec, RecordQuery};
use serde::{Deserialize, Serialize};

use crate::cut::{CutId, PinId};

/// Names one try at running a query.
pub type AttemptId = u64;

/// The attempt on whose behalf a node holds rows.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub attempt: AttemptId,
    pub coordinator: Peer,
    /// The most that the attempt may hold at one node.
    pub memory_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunTask(pub Box<Task>);

/// A bounded piece of work: read rows from `start` on, join them, and pass them to `output`. A plan's
/// steps are numbered from zero, one for each table.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub attempt: AttemptId,
    pub plan: PlanSpec,
    pub input: Input,
    /// The first step that is not taken.
    pub end_step: u8,
    pub output: Output,
    pub start: Position,
    pub quota: Quota,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Input {
    /// The table of a step, in those parts of `within` that the pin has. Without a pin, it is the current
    /// records in the parts that the receiver keeps.
    Table {
        pin: Option<PinId>,
        table: TableName,
        step: u8,
        #[serde(deserialize_with = "list")]
        within: Vec<Prefix>,
        reverse: bool,
        /// The task reads no key above this one.
        last_key: Option<Bytes>,
    },
    /// Rows that the receiver holds: joined ones, or those of the first step's table.
    Held(Relation),
}

/// Rows that a node holds for a join.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Relation {
    /// Rows of this step's table.
    Table(u8),
    /// Rows that have been through the steps before this one.
    Joined(u8),
    /// For each node at which this step's two sides meet, a Bloom filter of the keys of its [`Self::Table`].
    Filters(u8),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Output {
    /// No rows. The task only takes note of columns.
    Nothing,
    /// The rows of a relation, in the batch.
    Relation,
    /// The rows of a relation, each appended at the one of these nodes that its key hashes to.
    Rehash {
        #[serde(deserialize_with = "list")]
        nodes: Vec<Peer>,
        /// Rows that the step's [filters](Relation::Filters) rule out are dropped.
        is_filtered: bool,
    },
    /// Rows of the answer, each under the key of the record that it started from.
    Rows,
    /// The first rows of the answer that sort within a window.
    Sorted(Window),
    /// No rows yet. The receiver opens a sorted run of at most so many, for [`ReadRun`] to read.
    Run { owner: Owner, rows: Option<u64> },
    /// Partial aggregates.
    Groups,
}

/// A stretch of sort keys, and how many of its first rows are wanted.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub after: Option<Bytes>,
    pub before: Option<Bytes>,
    pub rows: Option<u64>,
}

/// How far a task has come. The default is the very beginning.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// What was last read: a record's key, a held row's number, or a sort key in a run.
    pub key: Bytes,
    /// If that row is half joined: for each step, its next match, and whether it has had one.
    #[serde(deserialize_with = "list")]
    pub matches: Vec<(u64, bool)>,
}

/// Where a node closes a batch.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    pub rows: u32,
    pub bytes: u32,
    /// The node stops after this long, however little it has done.
    pub slice_ms: u64,
}

impl Quota {
    /// A batch has at most this many rows, which is well within what a list in a message may have.
    pub const MAX_ROWS: usize = 1 << 16;

    pub fn is_met_by(self, rows: usize, bytes: usize) -> bool {
        rows >= (self.rows as usize).clamp(1, Self::MAX_ROWS)
            || bytes >= (self.bytes as usize).clamp(1, limits::BATCH_BYTES)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TaskOutcome {
    Ran(Box<Batch>),
    /// Nothing was done, since the receiver does not hold these rows yet.
    Lacks(Relation),
}

/// What came of a task.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    #[serde(deserialize_with = "list")]
    pub covered: Vec<Prefix>,
    #[serde(deserialize_with = "list")]
    pub rows: Vec<KeyedRow>,
    /// `None` at the end of the input.
    pub next: Option<Position>,
    /// The run that the task has opened.
    pub run: Option<u64>,
    pub examined: Examined,
    /// How many rows passed the table's filter.
    pub rows_kept: u64,
    /// For each step of the plan, how many rows came out of its join.
    #[serde(deserialize_with = "list")]
    pub rows_joined: Vec<u64>,
}

/// An encoded row or partial group, with the bytes by which it is joined, grouped or sorted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeyedRow {
    pub key: Bytes,
    pub row: Bytes,
}

impl KeyedRow {
    pub fn size(&self) -> usize {
        self.key.len() + self.row.len()
    }
}

/// What a node came across while it read a table.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Examined {
    pub rows: u64,
    /// The watched columns that some row has, and those that `*` did not know of, as rows spell them.
    #[serde(deserialize_with = "list")]
    pub columns: Vec<String>,
    /// The columns of one row, to suggest in place of an unknown one.
    #[serde(deserialize_with = "list")]
    pub sampled: Vec<String>,
}

/// Takes the next rows out of a run. The batch is empty while the holder is still sorting.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ReadRun {
    pub attempt: AttemptId,
    pub run: u64,
    pub quota: Quota,
}

/// FD's broadcast: the receiver answers for itself, and for the nodes after it and before `until`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RankArc {
    pub cut: Option<CutId>,
    pub until: Id,
    pub owner: Owner,
    pub query: Box<RecordQuery>,
    pub timeout_ms: u64,
}

/// The best scores of one node, or merged from many.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ranking {
    #[serde(deserialize_with = "list")]
    pub runs: Vec<RankedRun>,
    pub examined: Examined,
}

/// A node's run of its best rows.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RankedRun {
    pub holder: Peer,
    /// `None` if the holder has no row for the answer, and so keeps no run.
    pub run: Option<u64>,
    #[serde(deserialize_with = "list")]
    pub covered: Vec<Prefix>,
    /// The scores that can still be among the best, in order, each with how many rows have it.
    #[serde(deserialize_with = "list")]
    pub scores: Vec<(Scalar, u32)>,
    /// The scores are not known: the holder's time ran out, or its best rows exceed one window.
    pub is_unfinished: bool,
}

/// Asks a keeper for some rows of a step's table, by their keys.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FetchRows {
    pub pin: Option<PinId>,
    pub table: TableName,
    pub plan: PlanSpec,
    pub step: u8,
    #[serde(deserialize_with = "list")]
    pub keys: Vec<Key>,
    /// The keeper stops once its answer has this size.
    pub bytes: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FetchedRows {
    /// One for each of the first keys, with `None` where the receiver is not the keeper.
    #[serde(deserialize_with = "list")]
    pub rows: Vec<Option<Fetched>>,
    pub examined: Examined,
}

/// What a keeper has under one key.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fetched {
    /// The row's version, and its value of the plan's leading term.
    pub found: Option<(Version, Scalar)>,
    /// The row, if it passes the filter.
    pub value: Option<Bytes>,
    pub expires_ms: Option<u64>,
}

/// Starts a relation at the receiver, in place of any with that name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HoldRows {
    pub owner: Owner,
    pub relation: Relation,
    #[serde(deserialize_with = "list")]
    pub rows: Vec<KeyedRow>,
}

/// Adds to a relation that has not been read yet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Append {
    pub attempt: AttemptId,
    pub relation: Relation,
    #[serde(deserialize_with = "list")]
    pub rows: Vec<KeyedRow>,
}

/// Asks for a Bloom filter of the keys under which the receiver holds the rows of a step's table.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FilterKeys {
    pub attempt: AttemptId,
    pub step: u8,
    pub max_bytes: u32,
}

/// Drops all that the receiver holds for an attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Release(pub AttemptId);

/// Asks the coordinator of an attempt whether it still runs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct IsRunning(pub AttemptId);

/// Asks for the next tables by name, in those parts of `within` that the receiver keeps.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CountTables {
    pub pin: Option<PinId>,
    #[serde(deserialize_with = "list")]
    pub within: Vec<Prefix>,
    pub after: Option<TableName>,
}

/// Asks the keeper of the position `from` for about `count` of a table's keys in that shard, from there on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ListKeys {
    pub table: TableName,
    pub from: u64,
    pub count: u32,
}

/// Has the keeper of a table's start mark the table, so that it exists without rows.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MarkTable(pub TableName);

/// Asks whether a table that has no rows has had some, in those parts of `within` that the receiver keeps.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FindTableMark {
    #[serde(deserialize_with = "list")]
    pub within: Vec<Prefix>,
    pub table: TableName,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableMarkFound {
    #[serde(deserialize_with = "list")]
    pub covered: Vec<Prefix>,
    pub is_marked: bool,
}

/// Has the receiver forget that a table has had rows. The answer is the parts of `within` in which it has.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UnmarkTable {
    #[serde(deserialize_with = "list")]
    pub within: Vec<Prefix>,
    pub table: TableName,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableSizes {
    #[serde(deserialize_with = "list")]
    pub covered: Vec<Prefix>,
    /// Each table with its rows and their bytes.
    #[serde(deserialize_with = "list")]
    pub sizes: Vec<(TableName, u64, u64)>,
}

//! SQL statements as clients send them, and the parts of them that nodes run for each other.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Error, Peer, Prefix, Scalar,
    codec::{
        list, {self},
    },
    query::Quota,
    report::{Explain, Json},
};

/// A statement runs at the node that is sent `Start`, so the other two must go there too.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Start(Select),
    /// Asking for the last page again gives the same one.
    Next(Cursor),
    Close(Cursor),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Select {
    pub sql: String,
    /// Answer without the shards that cannot be reached, and name them.
    pub allow_partial: bool,
    pub join: Join,
    /// The most that it may hold at any one node.
    pub memory_bytes: Option<u64>,
    /// How long it may keep its client waiting, in all.
    pub deadline_ms: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Join {
    #[default]
    Auto,
    Broadcast,
    Rehash,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    pub statement: u64,
    pub page: u64,
}

/// A page without rows that is not the last only says that the work goes on.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Page {
    /// No two are the same. They are known by the first page that has rows or is the last.
    #[serde(deserialize_with = "list")]
    pub columns: Vec<String>,
    #[serde(deserialize_with = "list")]
    pub rows: Vec<Tuple>,
    pub next: Option<Cursor>,
    /// The parts of the ring that the answer lacks so far.
    #[serde(deserialize_with = "list")]
    pub missing: Vec<Prefix>,
    /// The work so far.
    pub explain: Json<Explain>,
}

/// A row's values, encoded. That takes a fraction of the memory, and most nodes only pass it on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tuple(pub Bytes);

impl Tuple {
    pub fn pack(values: &[Scalar]) -> Self {
        Self(codec::encode(&values))
    }

    pub fn unpack(bytes: &[u8]) -> Result<Vec<Scalar>, Error> {
        #[derive(Deserialize)]
        struct Values(#[serde(deserialize_with = "list")] Vec<Scalar>);

        let values = codec::decode(bytes).map(|Values(values)| values);
        values.map_err(|cause| Error::unavailable(format!("a node sent a damaged row: {cause}")))
    }
}

/// Each names an attempt: one try at running a statement.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum PeerRequest {
    /// Answered by `Ran`, or by `Lacks` with nothing done.
    Run(Box<Task>),
    /// Starts a pile, in place of any with that name. Answered by `Done`.
    Hold {
        attempt: u64,
        /// The node that runs the statement.
        owner: Peer,
        memory_bytes: u64,
        pile: Pile,
        #[serde(deserialize_with = "list")]
        entries: Vec<Entry>,
    },
    /// Adds to a pile that has not been read yet. Answered by `Done`.
    Add {
        attempt: u64,
        pile: Pile,
        #[serde(deserialize_with = "list")]
        entries: Vec<Entry>,
    },
    /// Drops an attempt's piles. Answered by `Done`.
    Release(u64),
    /// Asks the owner of an attempt. Answered by `Running`.
    Enquire(u64),
}

impl PeerRequest {
    /// Whether rows would be lost or doubled if it arrived twice.
    pub fn changes_piles(&self) -> bool {
        match self {
            Self::Run(task) => matches!(task.output, Output::Rehash(_)),
            Self::Hold { .. } | Self::Add { .. } => true,
            Self::Release(_) | Self::Enquire(_) => false,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum PeerResponse {
    Done,
    Ran(Batch),
    Lacks(Pile),
    Running(bool),
}

/// Rows that a node holds for a join. A plan's steps are numbered from zero, one for each table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pile {
    /// Rows of this step's table.
    Table(u8),
    /// Rows that have been through the steps before this one.
    Joined(u8),
}

/// A row or a [`Partial`], with the bytes by which it is joined, grouped or sorted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub key: Bytes,
    pub row: Bytes,
}

impl Entry {
    pub fn size(&self) -> usize {
        self.key.len() + self.row.len()
    }
}

/// A bounded piece of work: read rows from `start` on, join them, and pass them to `output`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub attempt: u64,
    pub recipe: Recipe,
    pub input: Input,
    /// The first step that is not taken.
    pub until: u8,
    pub output: Output,
    pub start: Position,
    pub quota: Quota,
    /// It stops after this long, however little it has done.
    pub slice_ms: u64,
}

/// What every node derives the same plan from, so that no tree of expressions has to travel.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    /// The version of the rules for that.
    pub planner: u32,
    pub sql: String,
    /// For each table in `FROM`, the columns that it is known to have.
    #[serde(deserialize_with = "list")]
    pub columns: Vec<Columns>,
    /// For each step, the place of its table in `FROM`.
    #[serde(deserialize_with = "list")]
    pub order: Vec<u8>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Columns(#[serde(deserialize_with = "list")] pub Vec<String>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Input {
    /// The table of a step, in those parts of `within` that the receiver keeps.
    Table {
        step: u8,
        #[serde(deserialize_with = "list")]
        within: Vec<Prefix>,
        reverse: bool,
    },
    /// One of the receiver's piles: of joined rows, or of the first step's table.
    Pile(Pile),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Output {
    /// Only columns are noted.
    Nothing,
    /// Entries for a pile, in the batch.
    Pile,
    /// Entries for a pile, each added at the one of these nodes that its key hashes to.
    Rehash(#[serde(deserialize_with = "list")] Vec<Peer>),
    /// Rows of the answer, each with the key of the record that it started from.
    Rows,
    /// The first rows of the answer that sort within a window.
    Sorted(Window),
    /// Partial aggregates.
    Groups,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub after: Option<Bytes>,
    pub before: Option<Bytes>,
    pub rows: Option<u64>,
}

/// Where a task starts. The default is the very beginning.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// The next record's key, or the next row's number in a pile.
    pub key: Bytes,
    /// If that row is half joined: for each step, its next match, and whether it has had one.
    #[serde(deserialize_with = "list")]
    pub matches: Vec<(u64, bool)>,
}

/// What came of a task.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    #[serde(deserialize_with = "list")]
    pub covered: Vec<Prefix>,
    #[serde(deserialize_with = "list")]
    pub entries: Vec<Entry>,
    /// `None` at the end of the input.
    pub next: Option<Position>,
    /// Columns that a record has, and that would have made a difference to the plan.
    pub surprises: Columns,
    pub rows_read: u64,
    /// The rows that passed the table's filter.
    pub rows_kept: u64,
    /// For each step of the plan, the rows that came out of its join.
    #[serde(deserialize_with = "list")]
    pub rows_joined: Vec<u64>,
}

/// What some of the rows add to a group.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Partial {
    Group {
        /// What the rows are grouped by, then the other columns used outside aggregates.
        #[serde(deserialize_with = "list")]
        values: Vec<Scalar>,
        #[serde(deserialize_with = "list")]
        accumulators: Vec<Accumulator>,
    },
    /// A value of an aggregate that needs to see each one, such as `count(DISTINCT …)`.
    Member { aggregate: u16, value: Scalar, rows: u64 },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Accumulator {
    /// No value but null so far.
    Empty,
    Count(u64),
    Sum {
        count: u64,
        /// The exact sum of the values that are integers.
        integers: Scalar,
        /// The sum of the others, and what rounding has taken from it.
        reals: Option<(f64, f64)>,
    },
    Least(Scalar),
    Greatest(Scalar),
}

//! SQL statements as clients send them, and their answers.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Error, Prefix, Scalar,
    access::Scope,
    codec::{self, list},
    query::Isolation,
    report::{Explain, Json},
};

/// A statement runs at the node that is sent `Start`, so `Next` and `Close` must go there too.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Start(Select),
    /// Asking for the last page again gives the same one.
    Next(Cursor),
    Close(Cursor),
    /// Runs a statement that [changes rows](Page::changes_rows). Its answer is one page.
    Change(Select),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Select {
    pub sql: String,
    /// A value without a name goes to the next parameter by number.
    #[serde(deserialize_with = "list")]
    pub parameters: Vec<(Option<String>, Scalar)>,
    /// Answer without the shards that cannot be reached, and name them.
    pub allow_partial: bool,
    pub isolation: Isolation,
    pub join: Join,
    /// The most that the statement may hold at any one node.
    pub memory_bytes: Option<u64>,
    /// How long the statement may keep its client waiting, in all.
    pub deadline_ms: Option<u64>,
    /// The node that is asked sets this from the caller's token.
    pub scope: Scope,
}

impl Select {
    pub fn reads_own_snapshot(&self) -> bool {
        self.isolation == Isolation::Snapshot && !self.allow_partial
    }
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
    pub session: u64,
    pub page: u64,
}

/// A page without rows that is not the last only says that the work goes on.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Page {
    /// No two names are the same. The names are known by the first page that has rows or is the
    /// last.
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
    /// The statement has not run, and must be sent as a `Change`. So a client need not know SQL to know that a
    /// request writes.
    pub changes_rows: bool,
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

        match codec::decode(bytes) {
            Ok(Values(values)) => Ok(values),
            Err(cause) => Err(Error::unavailable(format!("a node sent a damaged row: {cause}"))),
        }
    }
}

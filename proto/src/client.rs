//! Messages between a client and a node. Any node serves any request.

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{
    Condition, Content, Epoch, Error, Expiry, Id, Key, Live, Peer, Prefix, TableName, Version,
    access::{Grant, TokenOperation},
    codec::{list, share},
    link::Served,
    query::{Isolation, Page, Query},
    report::{IndexStatus, Json, Location, Ring, Status, TableSize},
    select,
    txn::{Outcome, Transaction},
    watch,
};

pub type Put = (Key, Bytes, Option<Expiry>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// How long the node may try.
    pub timeout_ms: u64,
    pub operation: Operation,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Operation {
    Get {
        table: TableName,
        key: Key,
        stale: bool,
    },
    Write {
        table: TableName,
        key: Key,
        content: Content,
        condition: Option<Condition>,
        expiry: Option<Expiry>,
    },
    /// Independent puts, which are not atomic together.
    PutMany {
        table: TableName,
        #[serde(deserialize_with = "shared_puts")]
        records: Vec<Put>,
    },
    Query {
        query: Box<Query>,
        cursor: Option<Bytes>,
    },
    Locate {
        table: TableName,
        key: Key,
    },
    Status,
    /// Starts the node's departure, or asks how far it is.
    Leave {
        /// Even if fewer copies remain because another node is down.
        force: bool,
    },
    /// Rebuilds the lost shards, provided that they and the nodes are still as in this status.
    Recover(Json<Status>),
    Select(select::Request),
    /// The next tables by name.
    Tables {
        after: Option<TableName>,
        isolation: Isolation,
    },
    Index(IndexOperation),
    Watch(watch::Poll),
    /// Deletes the next page of the keys that start with `prefix`.
    DeletePrefix {
        table: TableName,
        prefix: Bytes,
        cursor: Option<Bytes>,
        /// Also those that are written again once the page is read. Without this, sending it twice does no harm.
        even_if_changed: bool,
    },
    /// The status, with every shard.
    Ring,
    Token(TokenOperation),
    Transact(Transaction),
    /// The time of day by which keys expire.
    Time,
    /// Begins a scrub, or asks how far it is. The client makes the number up.
    Scrub(u64),
    /// Has the node hold a snapshot for several queries, until it is closed as a statement is.
    OpenSnapshot,
    /// Independent gets, sent together to their keeper. It answers those that need no waiting, and the
    /// others are then sent alone.
    JoinedGets {
        table: TableName,
        #[serde(deserialize_with = "list")]
        keys: Vec<Key>,
    },
    /// The same for puts.
    JoinedPuts {
        table: TableName,
        #[serde(deserialize_with = "shared_puts")]
        records: Vec<Put>,
    },
    /// A get that the keeper answers without asking a member whether it still leads. The answer is current only if
    /// another node, asked after the get began, [witnesses](Self::Witness) the same term.
    UnconfirmedGet {
        table: TableName,
        key: Key,
    },
    /// Asks a member which term it has promised for the shard of a position.
    Witness(Id),
    /// The records of some keys at one moment. Each key comes with whether its value is wanted.
    ReadKeys(#[serde(deserialize_with = "list")] Vec<(TableName, Key, bool)>),
    /// A get that first waits until the key's earlier turns have ended. Writers that read a key in turns, and write
    /// it on a condition, seldom conflict. Nothing else heeds a turn, and one that is not ended soon lapses.
    GetInTurn(Turn),
    EndTurn(Turn),
    /// About `count` of a table's keys, in the order of the ring from the position `from` on.
    ListKeys {
        table: TableName,
        from: u64,
        count: u32,
    },
    /// For how long a key has had no value.
    Absence {
        table: TableName,
        key: Key,
    },
    /// Makes a table exist, even with no rows.
    MarkTable(TableName),
}

/// For how long a key has had no value, in its shard's versions.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Absence {
    /// The version of its last delete, or a later one if the keeper no longer knows that.
    pub since: Version,
    /// Every later write of the key gets a higher version than this.
    pub until: Version,
}

impl Absence {
    /// Whether the key has certainly had no value from `earlier` on.
    pub fn continues(self, earlier: Self) -> bool {
        self.since <= earlier.until
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    pub table: TableName,
    pub key: Key,
    /// The client makes the number up.
    pub ticket: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyPage {
    #[serde(deserialize_with = "list")]
    pub keys: Vec<Bytes>,
    /// The position from which to go on. `None` at the end of the ring.
    pub next: Option<u64>,
}

fn shared_puts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Put>, D::Error> {
    let borrowed: Vec<(&[u8], &[u8], Option<Expiry>)> = list(deserializer)?;
    let mut puts = Vec::with_capacity(borrowed.len());
    for (key, value, expiry) in borrowed {
        puts.push((share(key).try_into().map_err(de::Error::custom)?, share(value), expiry));
    }
    Ok(puts)
}

/// What a client asks about indexes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum IndexOperation {
    Create {
        table: TableName,
        column: String,
        /// Even if the table has rows and none has the column.
        force: bool,
    },
    Drop {
        table: TableName,
        column: String,
    },
    List,
}

impl Operation {
    /// How many of a client's requests this stands for.
    pub fn requests(&self) -> usize {
        match self {
            Self::JoinedGets { keys, .. } => keys.len(),
            Self::Witness(_) | Self::EndTurn(_) => 0,
            Self::JoinedPuts { records, .. } => records.len(),
            _ => 1,
        }
    }
}

impl Served for Request {
    fn writes(&self) -> bool {
        use Operation::*;
        if let Transact(transaction) = &self.operation {
            return !transaction.only_reads();
        }
        matches!(
            self.operation,
            Write { .. }
                | PutMany { .. }
                | JoinedPuts { .. }
                | DeletePrefix { .. }
                | MarkTable(_)
                | Select(select::Request::Change(_))
                | Recover(_)
                | Index(IndexOperation::Drop { .. })
                | Token(TokenOperation::Create { .. } | TokenOperation::Revoke(_))
        )
    }

    fn writes_and_reads(&self) -> bool {
        match &self.operation {
            Operation::Transact(transaction) => transaction.has_gets(),
            operation => matches!(operation, Operation::Select(select::Request::Change(_))),
        }
    }

    fn waits(&self) -> bool {
        matches!(self.operation, Operation::Watch(_))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Response {
    pub outcome: Result<Answer, Error>,
    /// Where to go next time for the request's key.
    pub shortcut: Option<Shortcut>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Shortcut {
    pub shard: Prefix,
    pub keeper: Peer,
    /// A member that makes a majority with the keeper, if one is enough.
    pub witness: Option<Peer>,
}

/// One keeper's time in one shard.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Term {
    pub shard: Prefix,
    pub epoch: Epoch,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Value(Option<Live>),
    Written(Version),
    Done,
    Page(Page),
    Location(Json<Location>),
    Status(Json<Status>),
    /// The node is still responsible for this many shards.
    Leaving {
        shards: u64,
    },
    Selected(select::Page),
    /// A page that is not full is the last.
    Tables(Json<Vec<TableSize>>),
    Indexes(Json<Vec<IndexStatus>>),
    News(watch::News),
    /// Without a cursor, that was the last page.
    Deleted {
        keys: u64,
        cursor: Option<Bytes>,
    },
    Ring(Json<Ring>),
    /// A new token's text, which is stored nowhere.
    Token(String, Grant),
    Grants(#[serde(deserialize_with = "list")] Vec<Grant>),
    Time {
        unix_ms: u64,
    },
    Scrub(Json<crate::report::Scrub>),
    Snapshot(select::Cursor),
    /// One for each step.
    Outcomes(#[serde(deserialize_with = "list")] Vec<Outcome>),
    /// One for each key. `None` means that the get must be sent alone.
    Values(#[serde(deserialize_with = "list")] Vec<Option<Option<Live>>>),
    /// One for each record. `None` means that the put has had no effect, and must be sent alone.
    Versions(#[serde(deserialize_with = "list")] Vec<Option<Result<Version, Error>>>),
    /// `None` means that the get must be sent as an ordinary one.
    Unconfirmed(Option<(Term, Option<Live>)>),
    Witnessed(Option<Term>),
    /// The answer to many puts, with the keepers of those that this node could not stamp at once.
    AllWritten(#[serde(deserialize_with = "list")] Vec<Shortcut>),
    /// One for each key.
    Records(#[serde(deserialize_with = "list")] Vec<Option<Live>>),
    Keys(KeyPage),
    /// `None` if the key has a value.
    Absence(Option<Absence>),
}

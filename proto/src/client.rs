//! Messages between a client and a node. Any node serves any request.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    Condition, Content, Error, Key, Peer, Prefix, TableName, Version,
    codec::list,
    index::IndexOperation,
    link::Served,
    query::{Page, Query},
    report::{IndexStatus, Json, Location, Status, TableSize},
    select,
};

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
    },
    /// Independent puts. They are not atomic together.
    PutMany {
        table: TableName,
        #[serde(deserialize_with = "list")]
        records: Vec<(Key, Bytes)>,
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
    },
    Index(IndexOperation),
}

impl Served for Request {
    fn writes(&self) -> bool {
        use Operation::*;
        matches!(
            self.operation,
            Write { .. } | PutMany { .. } | Recover(_) | Index(IndexOperation::Drop { .. })
        )
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Response {
    pub outcome: Result<Answer, Error>,
    /// For a request that was passed on: the key's shard and its keeper, to go to next time.
    pub shortcut: Option<(Prefix, Peer)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Value(Option<(Version, Bytes)>),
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
}

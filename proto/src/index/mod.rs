//! Indexes: their catalog, the nodes of their tries, and the messages about both. The catalog and
//! the nodes are stored as they are sent.

mod entry;
mod number;
mod span;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::{entry::Entry, number::push_number, span::Span};
use crate::{Prefix, TableName, Version, codec::list};

/// The revision of the catalog that added the index, so it is never used again.
pub type IndexId = u64;

/// Orders the insertions and removals of one entry, which only its row's keepers issue.
pub type Ticket = Version;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub id: IndexId,
    pub table: TableName,
    /// The index serves every spelling of this name in ASCII case.
    pub column: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    /// Grows whenever an index is added or dropped.
    pub revision: u64,
    #[serde(deserialize_with = "list")]
    pub indexes: Vec<Index>,
    /// Those to which some shard has yet to add its rows.
    #[serde(deserialize_with = "list")]
    pub building: Vec<IndexId>,
    /// The last revision that every shard has.
    pub spread: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TrieNode {
    /// Its entries, in order.
    Leaf(#[serde(deserialize_with = "list")] Vec<(Entry, Ticket)>),
    Splitting(Split),
    /// The points that cut its label into its children's. It never changes again.
    Inner(#[serde(deserialize_with = "list")] Vec<Bytes>),
}

/// A leaf that has overflowed. It takes no more edits, and whoever meets it finishes the split.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Split {
    #[serde(deserialize_with = "list")]
    pub entries: Vec<(Entry, Ticket)>,
    #[serde(deserialize_with = "list")]
    pub cuts: Vec<Bytes>,
}

/// What a keeper does to one trie node, atomically. Doing it again does no harm.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Step {
    Read,
    Edit(Edit, #[serde(deserialize_with = "list")] Vec<(Entry, Ticket)>),
    /// Makes a leaf, unless the node exists.
    Create(#[serde(deserialize_with = "list")] Vec<(Entry, Ticket)>),
    /// Ends a split whose children exist.
    Seal,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Edit {
    Insert,
    /// Spares an entry that was inserted with a later ticket.
    Remove,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Stepped {
    /// With the split that an edit began, if it did.
    Done(Option<Split>),
    /// The answer to a read, or to an edit that came to a node that is no leaf.
    Found(Option<TrieNode>),
    Dropped,
}

/// Requests between nodes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum IndexRequest {
    /// Answered by `Stepped`.
    Steps(IndexId, #[serde(deserialize_with = "list")] Vec<(Span, Step)>),
    /// Answered by `Registered`, for those parts of `within` that the receiver keeps.
    Register {
        #[serde(deserialize_with = "list")]
        within: Vec<Prefix>,
        catalog: Catalog,
    },
    /// Entries that did not match their rows, to the rows' keeper. Answered by `Done`.
    Suspect(Index, #[serde(deserialize_with = "list")] Vec<Entry>),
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

//! The catalog of indexes, the nodes of their tries, and the requests about both.

use bytes::Bytes;
use kruh_proto::{Prefix, TableName, Version, codec::list};
use kruh_sql::order::{Entry, Span};
use serde::{Deserialize, Serialize};

/// The revision of the catalog that added the index, so it is never used again.
pub type IndexId = u64;

/// Orders the insertions and removals of one entry, which only its row's keepers issue.
pub type FencingToken = Version;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub id: IndexId,
    pub table: TableName,
    /// The index serves every spelling of this name in ASCII case.
    pub column: String,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    /// The revision grows whenever an index is added or dropped.
    pub revision: u64,
    #[serde(deserialize_with = "list")]
    pub indexes: Vec<Index>,
    /// The indexes to which some shard has yet to add its rows.
    #[serde(deserialize_with = "list")]
    pub building: Vec<IndexId>,
    /// The last revision that every shard has.
    pub spread: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TrieNode {
    /// The entries, in order.
    Leaf(#[serde(deserialize_with = "list")] Vec<(Entry, FencingToken)>),
    Splitting(Split),
    /// The points that cut the node's label into its children's. An inner node never changes again.
    Inner(#[serde(deserialize_with = "list")] Vec<Bytes>),
}

/// A leaf that has overflowed. It takes no more edits, and whoever meets it finishes the split.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Split {
    #[serde(deserialize_with = "list")]
    pub entries: Vec<(Entry, FencingToken)>,
    #[serde(deserialize_with = "list")]
    pub cuts: Vec<Bytes>,
}

/// What a keeper does to one trie node, atomically. Doing it again does no harm.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Step {
    Read,
    Edit(Edit, #[serde(deserialize_with = "list")] Vec<(Entry, FencingToken)>),
    /// Makes a leaf, unless the node exists.
    Create(#[serde(deserialize_with = "list")] Vec<(Entry, FencingToken)>),
    /// Ends a split whose children exist.
    Seal,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Edit {
    Insert,
    /// Spares an entry that was inserted with a later token.
    Remove,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Stepped {
    /// The step was taken. An edit may have begun a split.
    Done(Option<Split>),
    /// The answer to a read, or to an edit that came to a node that is no leaf.
    Found(Option<TrieNode>),
    /// The index no longer exists.
    Dropped,
}

/// Steps on the nodes with these labels. The reply has the outcomes of the first ones, with `None`
/// where the receiver is not the keeper.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TrieSteps {
    pub index: IndexId,
    #[serde(deserialize_with = "list")]
    pub steps: Vec<(Span, Step)>,
}

/// Brings the catalog to those parts of `within` that the receiver keeps.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Register {
    #[serde(deserialize_with = "list")]
    pub within: Vec<Prefix>,
    pub catalog: Catalog,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Registered {
    #[serde(deserialize_with = "list")]
    pub covered: Vec<Prefix>,
    /// The indexes that lack rows of these parts, each with the share of the ring left to add.
    #[serde(deserialize_with = "list")]
    pub unbuilt: Vec<(IndexId, f64)>,
}

/// Tells the keeper of some rows about entries that did not match them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ReportStale {
    pub index: Index,
    #[serde(deserialize_with = "list")]
    pub entries: Vec<Entry>,
}

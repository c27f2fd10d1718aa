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
    /// The revision grows with each change that the shards must hear of.
    pub revision: u64,
    #[serde(deserialize_with = "list")]
    pub indexes: Vec<Index>,
    /// The indexes to which some shard has yet to add its rows.
    #[serde(deserialize_with = "list")]
    pub building: Vec<IndexId>,
    /// The last revision that every shard has.
    pub spread: u64,
    /// Dropped indexes that writes still maintain, since some shard may still call them ready.
    #[serde(deserialize_with = "list")]
    pub dropping: Vec<Index>,
}

/// Tells apart the lives of a label that is merged away and later used again. A merge gives a higher
/// generation than any that the merged part of the trie has had, and a split passes it on.
pub type TrieGeneration = u64;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TrieNode {
    Leaf(Leaf),
    Splitting(Split),
    Inner(Inner),
    /// A leaf that is being merged, or has been. Only its parent, whose label it has, can tell which.
    Frozen(Leaf, Span),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Leaf {
    pub generation: TrieGeneration,
    /// In order.
    #[serde(deserialize_with = "list")]
    pub entries: Vec<(Entry, FencingToken)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Inner {
    /// The points that cut the node's label into its children's.
    #[serde(deserialize_with = "list")]
    pub cuts: Vec<Bytes>,
    /// The generation in which each child was made.
    #[serde(deserialize_with = "list")]
    pub generations: Vec<TrieGeneration>,
}

impl Inner {
    /// This rises whenever the children change.
    pub fn generation(&self) -> TrieGeneration {
        self.generations.iter().copied().max().unwrap_or(0)
    }
}

/// A node whose newest children are yet to be made: a leaf that has overflowed, or an inner node that
/// merges some children. It takes no edits, and whoever meets it finishes the work.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Split {
    /// The entries of those children.
    #[serde(deserialize_with = "list")]
    pub entries: Vec<(Entry, FencingToken)>,
    pub inner: Inner,
}

/// What a keeper does to one trie node, atomically. Doing it again does no harm.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Step {
    Read,
    Edit(Edit, #[serde(deserialize_with = "list")] Vec<(Entry, FencingToken)>),
    /// Makes a leaf, unless the node exists in that generation or a later one.
    Create(Leaf),
    /// Ends the split of this generation, whose children exist.
    Seal(TrieGeneration),
    /// Freezes a leaf, whose parent has this label.
    Freeze(Span),
    /// Puts frozen children together, if the inner node is still of this generation. With no cuts
    /// left, the node becomes a leaf.
    Merge(TrieGeneration, Split),
    /// Empties a frozen leaf that a merge of this generation has replaced.
    Clear(TrieGeneration),
    /// Splits a leaf at these points, however few entries it has.
    Cut(#[serde(deserialize_with = "list")] Vec<Bytes>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Edit {
    Insert,
    /// Spares an entry that was inserted with a later token.
    Remove,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Stepped {
    /// The step was taken. An edit, a cut or a merge may have begun a split.
    Done(Option<Split>),
    /// A removal was done, and has left the leaf with few entries.
    Sparse,
    /// The answer to a read, a freeze, a merge that has made a leaf, or an edit or a cut that came to no leaf.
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

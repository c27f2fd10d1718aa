//! The keys and the stored forms of the records that indexes keep. Data format 2 fixes both,
//! whatever becomes of the messages.

use std::{collections::BTreeMap, io};

use bytes::Bytes;
use kruh_messages::index::{Catalog, FencingToken, Index, IndexId, Inner, Leaf, Split, TrieNode};
use kruh_proto::{OwnRecord, Prefix, RecordKey, codec};
use kruh_sql::order::{Entry, Span};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{
    leaf_runs::LeafRuns,
    packed_entries::{pack, unpack},
    shard::Registration,
};
use crate::storage::{Form, Stored, damaged};

pub(crate) fn catalog_key() -> RecordKey {
    RecordKey::own(OwnRecord::Catalog, &[])
}

/// The key of a shard's registration. The shard's first half has the same key.
pub(crate) fn registration_key(shard: Prefix) -> RecordKey {
    RecordKey::own(OwnRecord::Registration, &shard.span().start().to_be_bytes())
}

/// The prefix of the keys of an index's trie nodes, by which those sort together.
pub(crate) fn trie_prefix(index: IndexId) -> RecordKey {
    RecordKey::own(OwnRecord::TrieNode, &index.to_be_bytes())
}

/// Labels are long and follow from users' data, so their hash must resist collisions.
pub fn trie_node_key(index: IndexId, label: &Span) -> RecordKey {
    let hash = Sha256::digest(codec::encode(&(&label.start, &label.end)));
    RecordKey::own(OwnRecord::TrieNode, &[&index.to_be_bytes()[..], &hash].concat())
}

/// The entries are [packed](super::packed_entries). Format 1 had other forms, and its indexes are dropped without
/// a look at their nodes.
#[derive(Serialize, Deserialize)]
enum TrieNodeForm {
    Leaf(LeafRuns),
    Splitting(Bytes, Form<Inner>),
    Inner(Form<Inner>),
    Frozen(u64, Bytes, Bytes, Bytes),
}

pub(crate) fn encode_trie_node(node: &TrieNode) -> Bytes {
    codec::encode(&match node {
        TrieNode::Leaf(leaf) => TrieNodeForm::Leaf(LeafRuns::of(leaf)),
        TrieNode::Splitting(split) => {
            TrieNodeForm::Splitting(pack(&split.entries).into(), split.inner.to_form())
        }
        TrieNode::Inner(inner) => TrieNodeForm::Inner(inner.to_form()),
        TrieNode::Frozen(leaf, Span { start, end }) => TrieNodeForm::Frozen(
            leaf.generation,
            pack(&leaf.entries).into(),
            start.clone(),
            end.clone(),
        ),
    })
}

/// The stored node with `entries` inserted, if it is a leaf that takes them as one more run.
pub(super) fn with_run(
    stored: &[u8],
    entries: &[(Entry, FencingToken)],
    capacity: usize,
) -> Option<Bytes> {
    let TrieNodeForm::Leaf(runs) = codec::decode(stored).ok()? else { return None };
    Some(codec::encode(&TrieNodeForm::Leaf(runs.with(entries, capacity)?)))
}

pub(crate) fn decode_trie_node(stored: &[u8]) -> io::Result<TrieNode> {
    Ok(match codec::decode(stored).map_err(damaged)? {
        TrieNodeForm::Leaf(runs) => TrieNode::Leaf(runs.to_leaf()?),
        TrieNodeForm::Splitting(entries, inner) => TrieNode::Splitting(Split {
            entries: unpack(&entries)?,
            inner: Inner::from_form(inner)?,
        }),
        TrieNodeForm::Inner(inner) => TrieNode::Inner(Inner::from_form(inner)?),
        TrieNodeForm::Frozen(generation, entries, start, end) => {
            TrieNode::Frozen(Leaf { generation, entries: unpack(&entries)? }, Span { start, end })
        }
    })
}

impl Stored for Inner {
    type Form = (Vec<Bytes>, Vec<u64>);

    fn to_form(&self) -> Self::Form {
        (self.cuts.clone(), self.generations.clone())
    }

    fn from_form((cuts, generations): Self::Form) -> io::Result<Self> {
        Ok(Self { cuts, generations })
    }
}

impl Stored for Index {
    type Form = (u64, String, String);

    fn to_form(&self) -> Self::Form {
        (self.id, self.table.to_string(), self.column.clone())
    }

    fn from_form((id, table, column): Self::Form) -> io::Result<Self> {
        Ok(Self { id, table: table.try_into().map_err(damaged)?, column })
    }
}

impl Stored for Catalog {
    type Form = (u64, Vec<Form<Index>>, Vec<u64>, u64);

    fn to_form(&self) -> Self::Form {
        (self.revision, self.indexes.to_form(), self.building.clone(), self.spread)
    }

    fn from_form((revision, indexes, building, spread): Self::Form) -> io::Result<Self> {
        Ok(Self {
            revision,
            indexes: Vec::from_form(indexes)?,
            building,
            spread,
            ..Self::default()
        })
    }
}

impl Stored for Registration {
    type Form = (u64, Vec<Form<Index>>, BTreeMap<u64, u64>);

    fn to_form(&self) -> Self::Form {
        (self.revision, self.indexes.to_form(), self.unbuilt.clone())
    }

    fn from_form((revision, indexes, unbuilt): Self::Form) -> io::Result<Self> {
        Ok(Self { revision, indexes: Vec::from_form(indexes)?, unbuilt, ready: Vec::new() })
    }
}

#[cfg(test)]
mod tests {
    use kruh_proto::Id;

    use super::*;

    #[test]
    fn records_keep_their_keys_and_positions() {
        let keys = [
            catalog_key(),
            registration_key(Prefix::around(Id([0xa4; 20]), 6)),
            trie_node_key(5, &Span::all()),
        ];
        assert_eq!(
            keys.map(|key| format!("{} {:x}", key.position(), key.bytes())),
            [
                "9842926af7ca0a8cca12604f945414f07b01e13d 03",
                "a400000000000000000000000000000000000000 01a400000000000000",
                "d3ed53961cd6818d935f7eca42effa9c87f4c3ae \
                 020000000000000005c7c029df95ba6baa19602c9581b5b3c18112358e8f3104eaa886944b8aef6a26",
            ]
        );
    }
}

//! The keys and the stored forms of the records that indexes keep. Data format 2 fixes both,
//! whatever becomes of the messages.

use std::{collections::BTreeMap, io};

use bytes::Bytes;
use kruh_messages::index::{Catalog, FencingToken, Index, IndexId, Inner, Leaf, Split, TrieNode};
use kruh_proto::{OwnRecord, Prefix, RecordKey, codec};
use kruh_sql::order::{Entry, Span};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::shard::Registration;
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

#[derive(Serialize, Deserialize)]
pub(crate) enum TrieNodeForm {
    Leaf(Form<Leaf>),
    Splitting(Vec<Form<(Entry, FencingToken)>>, Form<Inner>),
    Inner(Form<Inner>),
    Frozen(Form<Leaf>, Bytes, Bytes),
}

/// Format 1 had other forms. Its indexes are dropped without a look at their nodes.
impl Stored for TrieNode {
    type Form = TrieNodeForm;

    fn to_form(&self) -> Self::Form {
        match self {
            Self::Leaf(leaf) => TrieNodeForm::Leaf(leaf.to_form()),
            Self::Splitting(split) => {
                TrieNodeForm::Splitting(split.entries.to_form(), split.inner.to_form())
            }
            Self::Inner(inner) => TrieNodeForm::Inner(inner.to_form()),
            Self::Frozen(leaf, parent) => {
                TrieNodeForm::Frozen(leaf.to_form(), parent.start.clone(), parent.end.clone())
            }
        }
    }

    fn from_form(form: Self::Form) -> io::Result<Self> {
        Ok(match form {
            TrieNodeForm::Leaf(leaf) => Self::Leaf(Leaf::from_form(leaf)?),
            TrieNodeForm::Splitting(entries, inner) => Self::Splitting(Split {
                entries: Vec::from_form(entries)?,
                inner: Inner::from_form(inner)?,
            }),
            TrieNodeForm::Inner(inner) => Self::Inner(Inner::from_form(inner)?),
            TrieNodeForm::Frozen(leaf, start, end) => {
                Self::Frozen(Leaf::from_form(leaf)?, Span { start, end })
            }
        })
    }
}

impl Stored for Leaf {
    type Form = (u64, Vec<Form<(Entry, FencingToken)>>);

    fn to_form(&self) -> Self::Form {
        (self.generation, self.entries.to_form())
    }

    fn from_form((generation, entries): Self::Form) -> io::Result<Self> {
        Ok(Self { generation, entries: Vec::from_form(entries)? })
    }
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

impl Stored for Entry {
    type Form = Bytes;

    fn to_form(&self) -> Self::Form {
        self.bytes().clone()
    }

    fn from_form(bytes: Self::Form) -> io::Result<Self> {
        bytes.try_into().map_err(damaged)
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
        Ok(Self { revision, indexes: Vec::from_form(indexes)?, building, spread })
    }
}

impl Stored for Registration {
    type Form = (u64, Vec<Form<Index>>, BTreeMap<u64, u64>);

    fn to_form(&self) -> Self::Form {
        (self.revision, self.indexes.to_form(), self.unbuilt.clone())
    }

    fn from_form((revision, indexes, unbuilt): Self::Form) -> io::Result<Self> {
        Ok(Self { revision, indexes: Vec::from_form(indexes)?, unbuilt })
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

//! Changes that are committed together.

use std::collections::{BTreeMap, btree_map};

use bytes::Bytes;

use crate::{SPACES, Space, table::Entry, tree::Run};

const MAX_KEY_BYTES: usize = u16::MAX as usize;
const MAX_VALUE_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct Batch {
    changes: [BTreeMap<Vec<u8>, Change>; SPACES],
    pub(crate) staged: Staged,
}

struct Change {
    value: Option<Bytes>,
    replaced: u32,
}

/// A batch that is sorted, and written to files if it is large. Committing it is quick.
#[derive(Default)]
pub struct Staged(pub(crate) Vec<(Space, Run)>);

impl Batch {
    /// Gives `key` a value, or removes it.
    ///
    /// `replaced_bytes` is about the size of the value that the key has now. It may be `None` only if
    /// the key certainly has no value, or an older value could come back when this one is removed.
    pub fn set(
        &mut self,
        space: Space,
        key: Vec<u8>,
        value: Option<Bytes>,
        replaced_bytes: Option<usize>,
    ) {
        assert!(
            key.len() <= MAX_KEY_BYTES && value.as_ref().map_or(0, Bytes::len) <= MAX_VALUE_BYTES
        );
        let replaced =
            replaced_bytes.map_or(0, |bytes| Entry::size_of(key.len(), bytes.min(MAX_VALUE_BYTES)));
        match self.changes[space].entry(key) {
            btree_map::Entry::Occupied(earlier) => earlier.into_mut().value = value,
            btree_map::Entry::Vacant(place) => {
                place.insert(Change { value, replaced: replaced as u32 });
            }
        }
    }

    /// What [`Self::set`] has given the key, if anything.
    pub fn get(&self, space: Space, key: &[u8]) -> Option<&Option<Bytes>> {
        self.changes[space].get(key).map(|change| &change.value)
    }

    /// Makes `staged` part of this batch, as if it came before all of the batch's own changes. Its
    /// keys must not have changed since it was made.
    pub fn include(&mut self, staged: Staged) {
        self.staged.0.extend(staged.0);
    }

    pub fn is_empty(&self) -> bool {
        self.changes.iter().all(BTreeMap::is_empty) && self.staged.0.is_empty()
    }

    pub(crate) fn entries(&self, space: Space) -> impl Iterator<Item = Entry<'_>> {
        self.changes[space].iter().map(|(key, change)| Entry {
            key,
            value: change.value.as_deref(),
            replaced: change.replaced,
        })
    }

    pub(crate) fn size(&self, space: Space) -> usize {
        self.entries(space).map(Entry::size).sum()
    }
}

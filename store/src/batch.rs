//! Changes that are committed together.

use std::ops::Range;

use bytes::Bytes;
use hashbrown::{HashTable, hash_table};
use kruh_types::compare::{compare, leading_number};

use crate::{
    SPACES, Space,
    table::{Entry, seeded_hash},
    tree::Run,
};

const MAX_KEY_BYTES: usize = u16::MAX as usize;
const MAX_VALUE_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct Batch {
    spaces: [Changes; SPACES],
    pub(crate) staged: Staged,
}

/// The changes to one space, as they came. They are sorted only once, for the commit.
#[derive(Default)]
struct Changes {
    /// The keys and the small values, one after another.
    bytes: Vec<u8>,
    changes: Vec<Change>,
    /// The place of each key's change.
    places: HashTable<usize>,
    /// The sum of the sizes of the changes' entries.
    size: usize,
}

struct Change {
    key: Range<usize>,
    value: Value,
    replaced: u32,
}

enum Value {
    Removed,
    Copied(Range<usize>),
    Shared(Bytes),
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
        key: &[u8],
        value: Option<&[u8]>,
        replaced_bytes: Option<usize>,
    ) {
        let changes = &mut self.spaces[space];
        let value =
            value.map_or(Value::Removed, |value| Value::Copied(append(&mut changes.bytes, value)));
        changes.set(key, value, replaced_bytes);
    }

    /// Like [`Self::set`], for a value that comes in two parts.
    pub fn set_joined(
        &mut self,
        space: Space,
        key: &[u8],
        [first, second]: [&[u8]; 2],
        replaced_bytes: Option<usize>,
    ) {
        let changes = &mut self.spaces[space];
        let value = append(&mut changes.bytes, first).start..append(&mut changes.bytes, second).end;
        changes.set(key, Value::Copied(value), replaced_bytes);
    }

    /// Like [`Self::set`], for a key that has no value and gets one that is too large to copy.
    pub fn insert_large(&mut self, space: Space, key: &[u8], value: Bytes) {
        self.spaces[space].set(key, Value::Shared(value), None);
    }

    /// Makes room for so many more changes to a space, whose keys and values have so many bytes.
    pub fn reserve(&mut self, space: Space, more_changes: usize, more_bytes: usize) {
        let Changes { bytes, changes, places, .. } = &mut self.spaces[space];
        places.reserve(more_changes, |place| seeded_hash(changes[*place].key(bytes)));
        // With few sizes, the allocator gives each batch the memory that the last one had.
        changes.reserve(more_changes.next_power_of_two());
        bytes.reserve(more_bytes.next_power_of_two());
    }

    /// What [`Self::set`] has given the key, if anything.
    pub fn get(&self, space: Space, key: &[u8]) -> Option<Option<&[u8]>> {
        let Changes { bytes, changes, places, .. } = &self.spaces[space];
        let place = places.find(seeded_hash(key), |&place| changes[place].key(bytes) == key)?;
        Some(changes[*place].entry(bytes).value)
    }

    /// Makes `staged` part of this batch, as if it came before all of the batch's own changes. Its
    /// keys must not have changed since it was made.
    pub fn include(&mut self, staged: Staged) {
        self.staged.0.extend(staged.0);
    }

    pub fn is_empty(&self) -> bool {
        self.spaces.iter().all(|space| space.changes.is_empty()) && self.staged.0.is_empty()
    }

    /// The size of its own changes. `None` if it includes staged ones.
    pub fn bytes(&self) -> Option<usize> {
        self.staged.0.is_empty().then(|| (0..SPACES).map(|space| self.size(space)).sum())
    }

    /// In no order.
    pub(crate) fn entries(&self, space: Space) -> impl Iterator<Item = Entry<'_>> {
        let Changes { bytes, changes, .. } = &self.spaces[space];
        changes.iter().map(|change| change.entry(bytes))
    }

    pub(crate) fn sorted(&self, space: Space) -> impl Iterator<Item = Entry<'_>> {
        let Changes { bytes, changes, .. } = &self.spaces[space];
        let key = |place: usize| changes[place].key(bytes);
        // Most keys differ soon after what they all share, and numbers sort faster than bytes.
        let shared_with_first = |change: &Change| {
            change.key(bytes).iter().zip(key(0)).take_while(|(own, first)| own == first).count()
        };
        let shared = changes.iter().map(shared_with_first).min().unwrap_or(0);
        let mut order: Vec<_> = (0..changes.len())
            .map(|place| (leading_number(&key(place)[shared..]), place))
            .collect();
        order.sort_unstable_by_key(|&(number, _)| number);
        for tied in order.chunk_by_mut(|left, right| left.0 == right.0) {
            tied.sort_unstable_by(|left, right| compare(key(left.1), key(right.1)));
        }
        order.into_iter().map(|(_, place)| changes[place].entry(bytes))
    }

    pub(crate) fn size(&self, space: Space) -> usize {
        self.spaces[space].size
    }
}

impl Changes {
    fn set(&mut self, key: &[u8], value: Value, replaced_bytes: Option<usize>) {
        let Self { bytes, changes, places, size } = self;
        let value_bytes = value.of(bytes).map_or(0, <[u8]>::len);
        assert!(key.len() <= MAX_KEY_BYTES && value_bytes <= MAX_VALUE_BYTES);
        *size += Entry::size_of(key.len(), value_bytes);
        let key_at = |place: &usize| changes[*place].key(bytes);
        match places.entry(
            seeded_hash(key),
            |place| key_at(place) == key,
            |place| seeded_hash(key_at(place)),
        ) {
            hash_table::Entry::Occupied(earlier) => {
                let earlier = &mut changes[*earlier.get()];
                *size -= earlier.entry(bytes).size();
                earlier.value = value;
            }
            hash_table::Entry::Vacant(place) => {
                place.insert(changes.len());
                let replaced = replaced_bytes
                    .map_or(0, |bytes| Entry::size_of(key.len(), bytes.min(MAX_VALUE_BYTES)));
                changes.push(Change { key: append(bytes, key), value, replaced: replaced as u32 });
            }
        }
    }
}

impl Change {
    fn key<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.key.clone()]
    }

    fn entry<'a>(&'a self, bytes: &'a [u8]) -> Entry<'a> {
        Entry { key: self.key(bytes), value: self.value.of(bytes), replaced: self.replaced }
    }
}

impl Value {
    fn of<'a>(&'a self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        match self {
            Self::Removed => None,
            Self::Copied(span) => Some(&bytes[span.clone()]),
            Self::Shared(value) => Some(value),
        }
    }
}

fn append(bytes: &mut Vec<u8>, more: &[u8]) -> Range<usize> {
    bytes.extend_from_slice(more);
    bytes.len() - more.len()..bytes.len()
}

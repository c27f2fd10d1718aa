//! Finds the entries of a table in memory by their keys' hashes. A lookup goes through a dozen such tables,
//! and this costs it one line of the processor's cache for each.

use std::{hash::BuildHasher, ops::Range, sync::LazyLock};

use hashbrown::{DefaultHashBuilder, HashTable};

use super::{Entry, Place};

/// The seed is random, so that nobody can choose keys that collide. No result depends on it.
static HASHER: LazyLock<DefaultHashBuilder> = LazyLock::new(DefaultHashBuilder::default);

/// A key's hash for tables in memory. Unlike a filter's, it differs from process to process.
#[inline]
pub(crate) fn seeded_hash(key: &[u8]) -> u64 {
    HASHER.hash_one(key)
}

/// Where each entry lies in the table's bytes.
pub(super) struct HashIndex(HashTable<Range<u32>>);

impl HashIndex {
    /// Each entry comes with its key's [`seeded_hash`].
    pub fn new(entries: &[(u64, Range<u32>)]) -> Self {
        let mut table = HashTable::with_capacity(entries.len());
        for (hash, span) in entries {
            table.insert_unique(*hash, span.clone(), |_| unreachable!("the table has room"));
        }
        Self(table)
    }

    pub fn find<'a>(&self, bytes: &'a [u8], key: &[u8], hash: u64) -> Option<Entry<'a>> {
        let entry = |span: &Range<u32>| {
            Place::of(bytes, span.start as usize..span.end as usize).entry(bytes)
        };
        self.0.find(hash, |span| entry(span).key == key).map(entry)
    }
}

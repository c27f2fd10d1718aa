//! One Bloom filter for all the tables of a buffer, so that a lookup of another key passes them at once.
//!
//! The filter grows with the buffer, and all its views share it. For an earlier view it only lets more keys through.

use std::{
    io,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    Batch, Options, SPACES, Staged,
    read::{Merged, Reading},
    table::KeyHash,
    tree::Stack,
};

/// A buffer of small entries has about one for each word.
const BUFFER_BYTES_A_WORD: u64 = 256;
const PROBES: u32 = 4;

/// A key is inserted before the view with its entry is published, so a reader of that view sees its bits.
pub(crate) struct BufferFilter(Box<[AtomicU64]>);

impl BufferFilter {
    pub fn new(options: &Options) -> Self {
        Self((0..=options.buffer_bytes / BUFFER_BYTES_A_WORD).map(|_| 0.into()).collect())
    }

    /// What a commit adds to the filter. `None` if it has runs in files, which would take too long to read.
    pub fn hashes_of(staged: &Staged, batch: &Batch) -> io::Result<Option<Vec<KeyHash>>> {
        let entries = (0..SPACES).flat_map(|space| batch.entries(space));
        let mut hashes: Vec<_> = entries.map(|entry| KeyHash::of(entry.key)).collect();
        for (_, run) in &staged.0 {
            if run.memory_table().is_none() {
                return Ok(None);
            }
            let keys = Stack(vec![run.clone()]).keys();
            let mut merged = Merged::new([run].into_iter(), &keys, Reading::IN_MEMORY);
            merged.advance()?;
            while let Some(entry) = merged.entry() {
                hashes.push(KeyHash::of(entry.key));
                merged.advance()?;
            }
        }
        Ok(Some(hashes))
    }

    /// Only one thread may insert at a time.
    pub fn insert(&self, hash: KeyHash) {
        let (word, bits) = self.bits(hash);
        word.store(word.load(Relaxed) | bits, Relaxed);
    }

    pub fn may_have(&self, hash: KeyHash) -> bool {
        let (word, bits) = self.bits(hash);
        word.load(Relaxed) & bits == bits
    }

    fn bits(&self, KeyHash(hash): KeyHash) -> (&AtomicU64, u64) {
        let word = ((hash >> 32) * self.0.len() as u64) >> 32;
        let bits = (0..PROBES).fold(0, |bits, probe| bits | 1 << (hash >> (6 * probe) & 63));
        (&self.0[word as usize], bits)
    }
}

//! How digests reach the disk.
//!
//! Scattered writes touch a bucket each, and an entry for each bucket would be a third of all that the store
//! writes. So a commit lists what it adds to the buckets in one entry of the **trail**. Now and then a checkpoint
//! writes the buckets themselves, and deletes the trail. A start adds the trail to the stored buckets.

use std::io;

use kruh_proto::{Id, codec};
use kruh_store::{Batch, View};

use super::{
    Sums,
    layout::{self, STATE},
};

/// These bound the work of a start, and of a checkpoint.
const MAX_ENTRIES: u64 = 4096;
const MAX_BYTES: usize = 2 << 20;

/// The extent of the stored trail.
#[derive(Clone, Copy, Default)]
pub(super) struct Trail {
    entries: u64,
    bytes: usize,
}

/// One commit's part of the trail: for each record, the leading bits of its position and the change of its sums.
#[derive(Default)]
pub(super) struct TrailEntry(Vec<u8>);

impl TrailEntry {
    pub fn push(&mut self, position: Id, change: Sums) {
        self.0.extend_from_slice(&codec::Short::of(&(position.top(), change)));
    }
}

impl Trail {
    /// Hands each change in the stored trail to `add`.
    pub fn load(view: &View, mut add: impl FnMut(Id, Sums) -> io::Result<()>) -> io::Result<Self> {
        let mut trail = Self::default();
        let mut entries = layout::state(view, layout::TRAIL);
        while let Some((_, mut changes)) = entries.step()? {
            trail.entries += 1;
            trail.bytes += changes.len();
            while !changes.is_empty() {
                let ((top, change), length) =
                    codec::decode_front(changes).map_err(layout::damaged)?;
                add(Id::from_top(top), change)?;
                changes = &changes[length..];
            }
        }
        Ok(trail)
    }

    pub fn has_room_for(self, entry: &TrailEntry) -> bool {
        self.entries < MAX_ENTRIES && self.bytes + entry.0.len() <= MAX_BYTES
    }

    pub fn append(&mut self, entry: &TrailEntry, batch: &mut Batch) {
        if !entry.0.is_empty() {
            batch.set(STATE, &layout::trail(self.entries), Some(&entry.0), None);
            self.entries += 1;
            self.bytes += entry.0.len();
        }
    }

    pub fn delete(&mut self, batch: &mut Batch) {
        for number in 0..self.entries {
            batch.set(
                STATE,
                &layout::trail(number),
                None,
                Some(self.bytes / self.entries as usize),
            );
        }
        *self = Self::default();
    }
}

/// The buckets of one replica that have changed since the last checkpoint.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Unwritten([u64; 4]);

impl Unwritten {
    pub fn insert(&mut self, bucket: u8) {
        self.0[usize::from(bucket / 64)] |= 1 << (bucket % 64);
    }

    pub fn contains(self, bucket: u8) -> bool {
        self.0[usize::from(bucket / 64)] & 1 << (bucket % 64) != 0
    }
}

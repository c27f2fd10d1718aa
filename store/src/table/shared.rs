//! What all the tables of a store share: their directory and numbers, and the cache of their blocks.

use std::{
    collections::BTreeSet,
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use quick_cache::{Weighter, sync::Cache};

use super::Block;
use crate::files::{Directory, Numbered};

const TYPICAL_BLOCK_BYTES: u64 = 4 << 10;
/// What the cache and the allocator need for each block.
const OVERHEAD_BYTES: u64 = 384;

pub(crate) struct Shared {
    pub directory: Arc<dyn Directory>,
    next_id: AtomicU64,
    /// Blocks by their table and offset.
    cache: Option<Cache<(u64, u64), Block, BlockWeighter>>,
    /// The tables that nothing refers to any more. Any thread may drop the last reference, also one
    /// that must not wait for the disk, so their files are deleted later.
    released: Mutex<Vec<u64>>,
    /// The tables that were deleted since the cache was last swept.
    deleted: Mutex<BTreeSet<u64>>,
    damage: OnceLock<String>,
}

#[derive(Clone)]
struct BlockWeighter;

impl Weighter<(u64, u64), Block> for BlockWeighter {
    fn weight(&self, _place: &(u64, u64), block: &Block) -> u64 {
        block.size() as u64 + OVERHEAD_BYTES
    }
}

impl Shared {
    pub fn new(directory: Arc<dyn Directory>, cache_bytes: u64) -> Self {
        let blocks = (cache_bytes / TYPICAL_BLOCK_BYTES) as usize;
        let cache = (blocks > 0).then(|| Cache::with_weighter(blocks, cache_bytes, BlockWeighter));
        Self {
            directory,
            next_id: 1.into(),
            cache,
            released: Mutex::default(),
            deleted: Mutex::default(),
            damage: OnceLock::new(),
        }
    }

    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    pub fn note_taken(&self, id: u64) {
        self.next_id.fetch_max(id.saturating_add(1), Relaxed);
    }

    pub fn cached(&self, table: u64, offset: u64) -> Option<Block> {
        self.cache.as_ref()?.get(&(table, offset))
    }

    pub fn cache(&self, table: u64, offset: u64, block: &Block) {
        if let Some(cache) = &self.cache {
            cache.insert((table, offset), block.clone());
        }
    }

    pub fn release(&self, table: u64) {
        self.released.lock().push(table);
    }

    /// Deletes the files of the tables that were released, if `is_safe` holds after that.
    pub fn delete_released(&self, is_safe: impl FnOnce() -> bool) {
        let released = std::mem::take(&mut *self.released.lock());
        if !is_safe() {
            return;
        }
        for table in released {
            // The next start deletes a file that stays.
            let _ = self.directory.remove(&Numbered::Table.name(table));
            if self.cache.is_some() {
                self.deleted.lock().insert(table);
            }
        }
    }

    /// Drops the blocks of deleted tables, with which even a small store would fill the cache in time.
    pub fn sweep_cache(&self) {
        let deleted = std::mem::take(&mut *self.deleted.lock());
        if let Some(cache) = self.cache.as_ref().filter(|_| !deleted.is_empty()) {
            cache.retain(|(table, _), _| !deleted.contains(table));
        }
    }

    pub fn note_damage(&self, error: &io::Error) {
        self.damage.get_or_init(|| error.to_string());
    }

    pub fn damage(&self) -> Option<&str> {
        self.damage.get().map(String::as_str)
    }
}

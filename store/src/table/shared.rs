//! What all the tables of a store share: their directory and numbers, and the cache of their blocks.

use std::{
    collections::BTreeSet,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use quick_cache::{Weighter, sync::Cache};

use super::Block;
use crate::files::{Directory, Numbered};

const TYPICAL_BLOCK_BYTES: u64 = 4 << 10;
/// What the cache and the allocator need for each block.
const OVERHEAD_BYTES: u64 = 384;
/// A full cache takes one in so many of the blocks that lookups offer it.
const OFFERS_FOR_ONE_BLOCK: u64 = 16;

pub(crate) struct Shared {
    pub directory: Arc<dyn Directory>,
    next_id: AtomicU64,
    /// Blocks by their table and offset.
    cache: Option<Cache<(u64, u64), Block, BlockWeighter>>,
    offers: AtomicU64,
    is_cache_full: AtomicBool,
    /// The tables that nothing refers to any more. Any thread may drop the last reference, also one
    /// that must not wait for the disk, so their files are deleted later.
    released: Mutex<Vec<u64>>,
    /// The tables that were deleted since the cache was last swept.
    deleted: Mutex<BTreeSet<u64>>,
    damage: Mutex<Finds>,
}

/// The damage that reads have met.
#[derive(Default)]
struct Finds {
    count: u64,
    /// The first since the files were last found whole.
    first: Option<String>,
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
            offers: 0.into(),
            is_cache_full: false.into(),
            released: Mutex::default(),
            deleted: Mutex::default(),
            damage: Mutex::default(),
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

    /// Caches a block that one lookup has read. Where lookups are scattered, replacing a block at each
    /// miss costs more than the read. A block that is often wanted still gets in soon.
    pub fn offer(&self, table: u64, offset: u64, block: &Block) {
        let Some(cache) = &self.cache else { return };
        if self.offers.fetch_add(1, Relaxed).is_multiple_of(OFFERS_FOR_ONE_BLOCK) {
            self.is_cache_full.store(cache.weight() >= cache.capacity() / 16 * 15, Relaxed);
        } else if self.is_cache_full.load(Relaxed) {
            return;
        }
        cache.insert((table, offset), block.clone());
    }

    pub fn offers(&self) -> u64 {
        self.offers.load(Relaxed)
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
        let mut finds = self.damage.lock();
        finds.count += 1;
        finds.first.get_or_insert_with(|| error.to_string());
    }

    pub fn finds(&self) -> u64 {
        self.damage.lock().count
    }

    /// All files have been read whole since there were `finds`, so those came from a fault that has passed.
    pub fn note_whole(&self, finds: u64) {
        let mut damage = self.damage.lock();
        if damage.count == finds {
            damage.first = None;
        }
    }

    pub fn damage(&self) -> Option<String> {
        self.damage.lock().first.clone()
    }
}

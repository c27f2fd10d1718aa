//! Counts the memory that queries hold at a node, each against its own budget and all together.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use kruh_proto::{Error, ErrorKind, limits};

/// What all the queries at a node may hold together.
const POOL_BYTES: usize = 2 * limits::SELECT_MEMORY_BYTES;

#[derive(Default)]
pub(crate) struct Pool(AtomicUsize);

/// What one query may hold at this node.
pub(crate) struct Budget {
    pool: Arc<Pool>,
    used: AtomicUsize,
    pub max_bytes: usize,
}

/// Part of a budget. Dropping a charge gives the bytes back.
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
    /// What the memory is for, in words.
    purpose: &'static str,
}

pub(crate) fn size_text(bytes: usize) -> String {
    match bytes {
        ..1024 => format!("{bytes} bytes"),
        _ if bytes.is_multiple_of(1 << 20) => format!("{} MiB", bytes >> 20),
        _ => format!("{} KiB", bytes >> 10),
    }
}

impl Pool {
    pub fn is_crowded(&self) -> bool {
        self.0.load(Relaxed) > POOL_BYTES / 2
    }

    pub fn budget(self: &Arc<Self>, memory_bytes: u64) -> Arc<Budget> {
        let max_bytes = memory_bytes.min(limits::SELECT_MEMORY_BYTES as u64) as usize;
        Arc::new(Budget { pool: self.clone(), used: AtomicUsize::new(0), max_bytes })
    }
}

impl Budget {
    pub fn charge(self: &Arc<Self>, purpose: &'static str) -> Charge {
        Charge { budget: self.clone(), bytes: 0, purpose }
    }

    /// Takes so many bytes if there is room for them. What asks in this way can use a file instead, so it leaves
    /// half of the pool to others.
    pub fn reserve(&self, bytes: usize) -> bool {
        let own = self.used.fetch_add(bytes, Relaxed) + bytes;
        self.pool.0.fetch_add(bytes, Relaxed);
        let has_room = own <= self.max_bytes && !self.pool.is_crowded();
        if !has_room {
            self.release(bytes);
        }
        has_room
    }

    pub fn release(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
        self.pool.0.fetch_sub(bytes, Relaxed);
    }

    pub fn is_pool_crowded(&self) -> bool {
        self.pool.is_crowded()
    }

    pub fn left_bytes(&self) -> usize {
        self.max_bytes.saturating_sub(self.used.load(Relaxed))
    }
}

impl Charge {
    /// Changes the charge to this many bytes. They are counted even if that fails. Past the query's own
    /// budget, the error is of the kind `TooLarge`.
    pub fn set(&mut self, bytes: usize) -> Result<(), Error> {
        // Wrapping makes one addition do for growing and for shrinking.
        let change = bytes.wrapping_sub(self.bytes);
        let has_grown = bytes > self.bytes;
        let add = |count: &AtomicUsize| count.fetch_add(change, Relaxed).wrapping_add(change);
        let own = add(&self.budget.used);
        let all = add(&self.budget.pool.0);
        self.bytes = bytes;
        if has_grown && own > self.budget.max_bytes {
            return Err(Error::new(
                ErrorKind::TooLarge,
                format!(
                    "the statement is past its memory budget of {} at a node, for {}; have it take \
                 fewer rows or columns",
                    size_text(self.budget.max_bytes),
                    self.purpose
                ),
            ));
        }
        if has_grown && all > POOL_BYTES {
            let most = size_text(POOL_BYTES);
            return Err(Error::unavailable(format!(
                "the queries at a node hold all the {most} of memory that it has for them"
            )));
        }
        Ok(())
    }

    pub fn add(&mut self, bytes: usize) -> Result<(), Error> {
        self.set(self.bytes + bytes)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let _ = self.set(0);
    }
}

//! The daemon's allocator.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const RETURN_INTERVAL: Duration = Duration::from_secs(10);

thread_local! {
    static RETURNED_AT: Cell<Instant> = Cell::new(Instant::now());
}

/// Gives the calling thread's free memory back to the system, unless it did so lately. Each thread has
/// a heap of its own, and one that has little to do keeps all that a burst made it take.
pub fn return_free_memory() {
    if RETURNED_AT.get().elapsed() >= RETURN_INTERVAL {
        RETURNED_AT.set(Instant::now());
        mimalloc::collect(true);
    }
}

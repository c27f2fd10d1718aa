//! Counts the answers that are being read at this node. The rows on their way to a reader wait in memory
//! for as long as it stalls, so the more readers there are, the fewer rows each gets at a time.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use kruh_proto::limits;

/// What the readers share, for one round or one page each.
const SHARED_BYTES: usize = 16 << 20;
/// A smaller share would not be worth a round trip.
const MIN_SHARE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Readers(AtomicUsize);

/// Counts as a reader for as long as it exists.
pub struct Reading(Arc<Readers>);

impl Readers {
    pub fn enter(self: &Arc<Self>) -> Reading {
        self.0.fetch_add(1, Relaxed);
        Reading(self.clone())
    }

    pub fn share_bytes(&self) -> usize {
        (SHARED_BYTES / self.0.load(Relaxed).max(1)).clamp(MIN_SHARE_BYTES, limits::BATCH_BYTES)
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

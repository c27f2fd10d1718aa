//! Counts the requests of one kind that are under way. A lone request takes the quickest way, and many the cheapest.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub(crate) struct OpenRequests(AtomicUsize);

/// The request counts until this is dropped.
pub(crate) struct OpenRequest<'a>(&'a AtomicUsize);

impl OpenRequests {
    /// Also tells how many others are under way.
    pub fn begin(&self) -> (OpenRequest<'_>, usize) {
        (OpenRequest(&self.0), self.0.fetch_add(1, Relaxed))
    }
}

impl Drop for OpenRequest<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

//! Bounds the memory that requests in progress and answers not yet sent may take.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The smallest share that a request is charged. A caller's only request may always take this much.
pub(super) const MIN_SHARE_BYTES: usize = 16 << 10;

/// Bytes that several callers share. Half are kept for callers with just one request, so that
/// those with many cannot shut them out.
#[derive(Clone)]
pub struct Budget {
    common: Arc<Semaphore>,
    reserve: Arc<Semaphore>,
}

/// Bytes taken from a budget. Dropping the share gives them back.
#[derive(Default)]
pub struct Share(SmallVec<[OwnedSemaphorePermit; 3]>);

impl Budget {
    pub fn new(bytes: usize) -> Self {
        let half = || Arc::new(Semaphore::new(bytes / 2));
        Self { common: half(), reserve: half() }
    }

    /// Takes bytes for a caller that has no other request in progress, and so may use the reserve.
    pub fn take_alone(&self, bytes: usize) -> Option<Share> {
        if bytes <= MIN_SHARE_BYTES {
            return Some(Share::default());
        }
        self.take(bytes).or_else(|| Share::of(&self.reserve, bytes))
    }

    pub fn take(&self, bytes: usize) -> Option<Share> {
        Share::of(&self.common, bytes)
    }
}

impl From<OwnedSemaphorePermit> for Share {
    fn from(permit: OwnedSemaphorePermit) -> Self {
        Self(smallvec![permit])
    }
}

impl Share {
    pub(super) fn of(bytes_left: &Arc<Semaphore>, bytes: usize) -> Option<Self> {
        let permit = bytes_left.clone().try_acquire_many_owned(bytes.try_into().ok()?);
        permit.ok().map(Self::from)
    }

    pub fn and(mut self, more: Self) -> Self {
        self.0.extend(more.0);
        self
    }
}

//! What a computation gets from the node that runs it.

use std::sync::Arc;

use kruh_types::Error;

/// Any holder of rows may have this much without asking, so that none works in tiny pieces.
const FREE_BYTES: usize = 32 << 10;

pub trait Resources: Send + Sync {
    /// The most that the statement may hold in memory.
    fn budget_bytes(&self) -> usize;

    /// Tells whether there was room for so many more bytes.
    fn reserve(&self, bytes: usize) -> bool;

    fn release(&self, bytes: usize);

    /// An empty file, which is gone once it is dropped, and also after a crash.
    fn scratch_file(&self) -> Result<Box<dyn ScratchFile>, Error>;

    /// Fails once nobody waits for the answer.
    fn check(&self) -> Result<(), Error>;
}

pub trait ScratchFile: Send + Sync {
    fn write_at(&self, bytes: &[u8], offset: u64) -> Result<(), Error>;

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<(), Error>;
}

/// The memory of one holder of rows. Dropping the lease gives it back.
pub(super) struct Lease {
    pub resources: Arc<dyn Resources>,
    bytes: usize,
    max_bytes: usize,
}

impl Lease {
    /// A lease of at most one in so many `parts` of the budget.
    pub fn new(resources: &Arc<dyn Resources>, parts: usize) -> Self {
        Self { resources: resources.clone(), bytes: 0, max_bytes: resources.budget_bytes() / parts }
    }

    /// Tells whether the lease covers so many bytes, or can grow to that.
    pub fn covers(&mut self, bytes: usize) -> bool {
        if bytes <= self.bytes + FREE_BYTES {
            return true;
        }
        let wanted = bytes.next_multiple_of(FREE_BYTES);
        let has_grown = wanted <= self.max_bytes && self.resources.reserve(wanted - self.bytes);
        if has_grown {
            self.bytes = wanted;
        }
        has_grown
    }

    /// For what cannot move to a file.
    pub fn require(&mut self, bytes: usize, purpose: &str) -> Result<(), Error> {
        if self.covers(bytes) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the statement is past its memory budget for {purpose}; have it take fewer rows or columns"
        )))
    }

    pub fn clear(&mut self) {
        if self.bytes > 0 {
            self.resources.release(std::mem::take(&mut self.bytes));
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.clear();
    }
}

//! What a statement's own stages get from this node: memory from its budget, and files where that is short.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use kruh_proto::Error;
use kruh_sql::run::{Resources, ScratchFile};

use super::Budget;
use crate::platform::{Disk, Room, UnnamedFile};

/// Dropping this stops the computations that use its resources.
pub(crate) struct Scratch(Arc<Shared>);

struct Shared {
    budget: Arc<Budget>,
    disk: Arc<dyn Disk>,
    is_abandoned: AtomicBool,
}

struct SpillFile {
    file: Box<dyn UnnamedFile>,
    disk: Arc<dyn Disk>,
}

impl Scratch {
    pub fn new(budget: Arc<Budget>, disk: Arc<dyn Disk>) -> Self {
        Self(Arc::new(Shared { budget, disk, is_abandoned: false.into() }))
    }

    pub fn resources(&self) -> Arc<dyn Resources> {
        self.0.clone()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.0.is_abandoned.store(true, Relaxed);
    }
}

impl Resources for Shared {
    fn budget_bytes(&self) -> usize {
        self.budget.max_bytes
    }

    fn reserve(&self, bytes: usize) -> bool {
        self.budget.reserve(bytes)
    }

    fn release(&self, bytes: usize) {
        self.budget.release(bytes);
    }

    fn scratch_file(&self) -> Result<Box<dyn ScratchFile>, Error> {
        let file = self.disk.unnamed_file().map_err(cannot_spill)?;
        Ok(Box::new(SpillFile { file, disk: self.disk.clone() }))
    }

    fn check(&self) -> Result<(), Error> {
        if self.is_abandoned.load(Relaxed) {
            return Err(Error::unavailable("nobody waits for the statement any more"));
        }
        Ok(())
    }
}

impl ScratchFile for SpillFile {
    /// A statement stops short of the room that writes need.
    fn write_at(&self, bytes: &[u8], offset: u64) -> Result<(), Error> {
        if self.disk.room_for_unnamed(bytes.len()) < Room::Enough {
            return Err(cannot_spill("its disk is nearly full"));
        }
        self.file.write_all_at(bytes, offset).map_err(cannot_spill)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<(), Error> {
        self.file.read_exact_at(buffer, offset).map_err(cannot_spill)
    }
}

fn cannot_spill(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!(
        "the statement is past its memory budget, and this node cannot keep its rows in a file: {cause}"
    ))
}

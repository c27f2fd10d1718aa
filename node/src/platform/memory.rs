//! A disk in memory, for tests and the lab.

use std::{io, sync::Arc};

use kruh_store::{Batch, MemoryDirectory, Options, Store};

use super::Disk;

pub struct MemoryDisk(Store);

impl Default for MemoryDisk {
    fn default() -> Self {
        let files = MemoryDirectory::default();
        let options = Options { buffer_bytes: 64 << 10, cache_bytes: 0 };
        let store = Store::create(&files).and_then(|()| Store::open(Arc::new(files), options));
        Self(store.expect("memory does not fail"))
    }
}

impl Disk for MemoryDisk {
    fn store(&self) -> &Store {
        &self.0
    }

    fn commit(&self, batch: Batch) -> io::Result<()> {
        self.0.commit(batch)?;
        self.0.tidy()
    }
}

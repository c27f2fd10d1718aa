//! A disk in memory, for tests and the lab.

use std::{
    io::{self, Cursor, Read, Write},
    sync::Arc,
};

use kruh_store::{Batch, MemoryDirectory, Options, Store};

use parking_lot::Mutex;

use super::{Disk, UnnamedFile};

pub struct MemoryDisk(Store);

#[derive(Default)]
pub(super) struct MemoryFile(Mutex<Vec<u8>>);

impl UnnamedFile for MemoryFile {
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut file = self.0.lock();
        let mut cursor = Cursor::new(&mut *file);
        cursor.set_position(offset);
        cursor.write_all(bytes)
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.lock().get(offset as usize..).unwrap_or_default().read_exact(buffer)
    }
}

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

//! How much of its disk a node uses, and how much it must leave free.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use kruh_node::platform::Room;
use kruh_store::Options;
use parking_lot::Mutex;

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct DiskSpace {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

impl DiskSpace {
    /// The space of the disk that `path` is on. One that does not tell counts as endless.
    pub fn of(path: &Path) -> Self {
        match rustix::fs::statvfs(path) {
            Ok(disk) if disk.f_blocks > 0 => Self {
                free_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
                total_bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
            },
            _ => Self { free_bytes: i64::MAX as u64, total_bytes: i64::MAX as u64 },
        }
    }

    /// A small disk gets small buffers, so that the store needs little of it to work.
    pub fn store_options(self, cache_bytes: u64) -> Options {
        Options { buffer_bytes: (self.total_bytes / 64).clamp(MIB, 16 * MIB), cache_bytes }
    }

    /// The free space below which the disk is nearly full: the store's working space, room to merge the
    /// tables of a large store, which grow with it, and room for the writes that are under way.
    pub fn reserve_bytes(self, used_bytes: u64) -> u64 {
        self.store_options(0).working_bytes()
            + used_bytes / 128
            + (self.total_bytes / 32).clamp(4 * MIB, 256 * MIB)
    }
}

pub struct RoomGauge {
    path: PathBuf,
    reading: Mutex<Reading>,
}

#[derive(Default)]
struct Reading {
    used_bytes: u64,
    /// The free space, less what flushes have yet to write.
    available_bytes: u64,
    working_bytes: u64,
    reserve_bytes: u64,
    /// What has been committed since the reading.
    committed_bytes: usize,
}

impl RoomGauge {
    /// A reading that is out by less than this is good enough, even on the smallest disk.
    const TOLERANCE_BYTES: usize = 16 << 10;

    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), reading: Mutex::default() }
    }

    /// The room that would be left after commits of `bytes` more.
    pub fn room(&self, bytes: usize) -> Room {
        let reading = self.reading.lock();
        // They are in the log and in a table until their flush has ended.
        match reading.available_bytes.saturating_sub(2 * bytes as u64) {
            left if left < reading.working_bytes => Room::None,
            left if left < reading.reserve_bytes => Room::Little,
            _ => Room::Enough,
        }
    }

    /// Notes a commit of this size, and tells whether it is time to [measure](Self::measure).
    pub fn is_stale_after(&self, bytes: usize) -> bool {
        let mut reading = self.reading.lock();
        reading.committed_bytes += bytes;
        reading.committed_bytes >= Self::TOLERANCE_BYTES
    }

    /// Brings [`Self::room`] up to date, with one quick system call.
    pub fn measure(&self, unflushed_bytes: u64) -> DiskSpace {
        let space = DiskSpace::of(&self.path);
        let mut reading = self.reading.lock();
        let was_full = reading.available_bytes < reading.reserve_bytes;
        // Each flush takes a buffer's worth for a moment, which must not turn the refusals on and off.
        let hysteresis = if was_full { space.store_options(0).buffer_bytes } else { 0 };
        reading.working_bytes = space.store_options(0).working_bytes();
        reading.reserve_bytes = space.reserve_bytes(reading.used_bytes) + hysteresis;
        reading.committed_bytes = 0;
        reading.available_bytes = space.free_bytes.saturating_sub(unflushed_bytes);
        space
    }

    /// Looks at every file.
    pub fn measure_use(&self) -> u64 {
        let bytes = used_bytes(&self.path);
        self.reading.lock().used_bytes = bytes;
        bytes
    }
}

/// What `du` would say of a folder, which may itself be a link.
pub fn used_bytes(folder: &Path) -> u64 {
    bytes_below(&folder.join("."))
}

fn bytes_below(path: &Path) -> u64 {
    let Ok(metadata) = fs::symlink_metadata(path) else { return 0 };
    let mut bytes = metadata.blocks() * 512;
    if metadata.is_dir() {
        for entry in fs::read_dir(path).into_iter().flatten().flatten() {
            bytes += bytes_below(&entry.path());
        }
    }
    bytes
}

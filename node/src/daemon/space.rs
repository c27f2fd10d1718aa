//! How much of its disk a node uses, and how much it must leave free.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use kruh_node::platform::Room;
use kruh_store::Options;
use parking_lot::Mutex;

const MIB: u64 = 1 << 20;

pub struct Space {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

impl Space {
    /// The space of the disk that `path` is on. Some file systems do not tell.
    pub fn of(path: &Path) -> Option<Self> {
        let disk = rustix::fs::statvfs(path).ok().filter(|disk| disk.f_blocks > 0)?;
        Some(Self {
            free_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
            total_bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
        })
    }
}

/// What `du` says of `path`.
pub fn used_bytes(path: &Path) -> u64 {
    let Ok(metadata) = fs::symlink_metadata(path) else { return 0 };
    let mut bytes = metadata.blocks() * 512;
    if metadata.is_dir() {
        for entry in fs::read_dir(path).into_iter().flatten().flatten() {
            bytes += used_bytes(&entry.path());
        }
    }
    bytes
}

pub struct RoomGauge {
    /// A small disk gets small buffers, so that the store needs little of it to work.
    pub options: Options,
    path: PathBuf,
    room: Mutex<Room>,
    used_bytes: AtomicU64,
}

impl RoomGauge {
    pub fn new(path: &Path, cache_bytes: u64) -> Self {
        let total_bytes = Space::of(path).map_or(u64::MAX, |space| space.total_bytes);
        let options =
            Options { buffer_bytes: (total_bytes / 64).clamp(MIB, 16 * MIB), cache_bytes };
        Self {
            options,
            path: path.to_owned(),
            room: Mutex::new(Room::Enough),
            used_bytes: 0.into(),
        }
    }

    pub fn room(&self) -> Room {
        *self.room.lock()
    }

    /// Brings [`Self::room`] up to date, with one quick system call.
    pub fn measure(&self) -> Option<Space> {
        let space = Space::of(&self.path)?;
        let mut room = self.room.lock();
        *room = room_of(&space, self.used_bytes.load(Relaxed), &self.options, *room);
        Some(space)
    }

    /// Looks at every file, and returns the space that they take.
    pub fn measure_use(&self) -> u64 {
        // The path itself may be a link.
        let bytes = used_bytes(&self.path.join("."));
        self.used_bytes.store(bytes, Relaxed);
        bytes
    }
}

/// The free space below which a node takes no value at all: the store's working space, room for
/// one more commit, and room to merge the tables of a large store, which grow with it.
pub fn reserve_bytes(space: &Space, used_bytes: u64, options: &Options) -> u64 {
    options.working_bytes() + (space.total_bytes / 8).min(16 * MIB) + used_bytes / 128
}

fn room_of(space: &Space, used_bytes: u64, options: &Options, before: Room) -> Room {
    let reserve = reserve_bytes(space, used_bytes, options);
    let for_writes_under_way = (space.total_bytes / 32).clamp(4 * MIB, 256 * MIB);
    // Each flush takes a buffer's worth for a moment, which must not turn the refusals on and off.
    let hysteresis = if before == Room::Enough { 0 } else { options.buffer_bytes };
    if space.free_bytes < reserve {
        Room::None
    } else if space.free_bytes < reserve + for_writes_under_way + hysteresis {
        Room::Little
    } else {
        Room::Enough
    }
}

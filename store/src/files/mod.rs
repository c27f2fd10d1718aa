//! All that the store asks of a file system. Tests put one in its place that can lose power.

mod memory;
mod os;

use std::io;

use rustix::io::Errno;

pub use self::{
    memory::{Access, MemoryDirectory},
    os::OsDirectory,
};
use crate::damaged;

/// A flat folder. A change of its names may be lost until [`Directory::sync`] has returned.
pub trait Directory: Send + Sync {
    /// Makes an empty file, also if one has that name.
    fn create(&self, name: &str) -> io::Result<Box<dyn File>>;
    fn open(&self, name: &str) -> io::Result<Box<dyn File>>;
    fn names(&self) -> io::Result<Vec<String>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// The free space on its disk, or `u64::MAX` if that does not tell.
    fn free_bytes(&self) -> u64;
}

/// Any sector of a write may be lost until [`File::sync`] has returned.
pub trait File: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    /// Reads only if that needs no disk, and tells whether it did.
    fn read_cached_at(&self, buffer: &mut [u8], offset: u64) -> bool;
    /// Makes the next read of these bytes come from the disk.
    fn evict(&self, offset: u64, length: u64);
    /// Has writes go past the system's cache, if the file system can do that. Returns the number of which each
    /// write's offset, length and address must then be multiples.
    fn bypass_cache(&self) -> usize;
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// The unit that a disk writes whole or not at all.
pub(crate) const SECTOR_BYTES: usize = 512;

/// Opens a file that the store cannot do without.
pub(crate) fn open_needed(directory: &dyn Directory, name: &str) -> io::Result<Box<dyn File>> {
    directory.open(name).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => damaged(name, "is missing"),
        _ => error,
    })
}

pub(crate) fn read_whole(file: &dyn File, name: &str) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.size()? as usize];
    file.read_at(&mut bytes, 0).map_err(|error| unreadable(name, error))?;
    Ok(bytes)
}

/// A bad sector or a file that was cut short is damage, like a wrong checksum.
pub(crate) fn unreadable(name: &str, cause: io::Error) -> io::Error {
    let is_bad_sector = Errno::from_io_error(&cause) == Some(Errno::IO);
    if cause.kind() == io::ErrorKind::UnexpectedEof {
        return damaged(name, "is cut short");
    }
    if is_bad_sector {
        return damaged(name, format_args!("cannot be read ({cause})"));
    }
    cause
}

/// Fails unless `floor_bytes` stay free after a write of `bytes`.
pub(crate) fn check_room(
    directory: &dyn Directory,
    bytes: usize,
    floor_bytes: u64,
) -> io::Result<()> {
    if directory.free_bytes() < floor_bytes + bytes as u64 {
        return Err(io::Error::new(io::ErrorKind::StorageFull, "the disk has too little room"));
    }
    Ok(())
}

/// The kinds of files that have a number in their names.
#[derive(Clone, Copy)]
pub(crate) enum Numbered {
    Log,
    Table,
}

impl Numbered {
    pub fn name(self, number: u64) -> String {
        format!("{number:012}{}", self.extension())
    }

    /// The numbers of the files of this kind, in order.
    pub fn among(self, names: &[String]) -> Vec<u64> {
        let number = |name: &String| name.strip_suffix(self.extension())?.parse().ok();
        let mut numbers: Vec<_> = names.iter().filter_map(number).collect();
        numbers.sort_unstable();
        numbers
    }

    fn extension(self) -> &'static str {
        match self {
            Self::Log => ".log",
            Self::Table => ".table",
        }
    }
}

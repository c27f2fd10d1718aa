//! The operating system's files.

use std::{fs, io, os::unix::fs::FileExt, path::PathBuf};

use super::{Directory, File};

/// A folder that exists.
pub struct OsDirectory(pub PathBuf);

impl Directory for OsDirectory {
    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        let mut options = fs::File::options();
        options.read(true).write(true).create(true).truncate(true);
        Ok(Box::new(options.open(self.0.join(name))?))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        Ok(Box::new(fs::File::open(self.0.join(name))?))
    }

    fn names(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
        Ok(names)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.0.join(from), self.0.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        fs::File::open(&self.0)?.sync_all()
    }

    fn free_bytes(&self) -> u64 {
        let disk = rustix::fs::statvfs(&self.0).ok().filter(|disk| disk.f_blocks > 0);
        disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    #[cfg(target_os = "linux")]
    fn read_cached_at(&self, buffer: &mut [u8], offset: u64) -> bool {
        use rustix::io::{ReadWriteFlags, preadv2};

        let length = buffer.len();
        let buffers = &mut [io::IoSliceMut::new(buffer)];
        preadv2(self, buffers, offset, ReadWriteFlags::NOWAIT) == Ok(length)
    }

    #[cfg(not(target_os = "linux"))]
    fn read_cached_at(&self, _buffer: &mut [u8], _offset: u64) -> bool {
        false
    }

    #[cfg(target_os = "linux")]
    fn evict(&self, offset: u64, length: u64) {
        use rustix::fs::{Advice, fadvise};

        let _ = fadvise(self, offset, length.try_into().ok(), Advice::DontNeed);
    }

    #[cfg(not(target_os = "linux"))]
    fn evict(&self, _offset: u64, _length: u64) {}

    #[cfg(target_os = "linux")]
    fn bypass_cache(&self) -> usize {
        use rustix::fs::{AtFlags, OFlags, StatxFlags, fcntl_setfl, statx};

        // Most disks would have to read a smaller write's surroundings first.
        const BLOCK_BYTES: u32 = 4 << 10;

        // The alignments are zero unless the file system offers direct writes.
        let is_offered =
            statx(self, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).is_ok_and(|file| {
                let alignments = [file.stx_dio_mem_align, file.stx_dio_offset_align];
                alignments.into_iter().all(|alignment| BLOCK_BYTES.is_multiple_of(alignment))
            });
        if is_offered && fcntl_setfl(self, OFlags::DIRECT).is_ok() {
            BLOCK_BYTES as usize
        } else {
            1
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn bypass_cache(&self) -> usize {
        1
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}

//! The write-ahead log, and how a start tells a torn commit from a damaged one.
//!
//! A log file is named for its first commit. Each commit is a frame, a payload, and the frame again.
//! A frame has the commit's number, the payload's size and checksum, and a checksum of its own.
//!
//! A commit is written only when the one before is synced, so only the last can be torn. A commit
//! that cannot be read was synced, and so perhaps acknowledged, if any of these holds:
//!
//! - A frame of a later commit follows it.
//! - The file `commits` counts it. That file is written after each sync, and synced now and then.
//! - It is all there, and none of its sectors is all zeros, as one that was never written would be.
//!   That is etcd's test.

use std::io;

use bytes::Bytes;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{
    damaged,
    files::{Directory, File, Numbered, SECTOR_BYTES, open_needed, read_whole},
};

const FRAME_BYTES: usize = 32;
/// Zeros are worth their writing only if they spare this many commits.
const MIN_COMMITS_IN_FILL: usize = 8;
/// The buffer of a larger commit is not kept for the next.
const MAX_KEPT_BUFFER_BYTES: usize = 2 << 20;
const COUNT_FILE: &str = "commits";

#[derive(Clone, Copy)]
struct Frame {
    commit: u64,
    payload_bytes: u64,
    payload_checksum: u64,
}

impl Frame {
    /// The checksum is seeded with the offset, so that a copy of a log among users' values has no frames.
    fn to_bytes(self, offset: u64) -> [u8; FRAME_BYTES] {
        let mut fields =
            [self.commit, self.payload_bytes, self.payload_checksum, 0].map(u64::to_le_bytes);
        fields[3] = xxh3_64_with_seed(fields[..3].as_flattened(), offset).to_le_bytes();
        fields.as_flattened().try_into().expect("they are four numbers")
    }

    fn at(log: &[u8], offset: usize) -> Option<Self> {
        let bytes = log.get(offset..)?.first_chunk::<FRAME_BYTES>()?;
        let field = |number: usize| u64::from_le_bytes(bytes.as_chunks().0[number]);
        let frame = Self { commit: field(0), payload_bytes: field(1), payload_checksum: field(2) };
        (frame.to_bytes(offset as u64) == *bytes).then_some(frame)
    }

    /// Where the commit ends if it starts at `start`.
    fn end(self, start: usize) -> usize {
        (start + 2 * FRAME_BYTES).saturating_add(self.payload_bytes as usize)
    }
}

/// Only a start reads the log, so it is written past the system's cache. That takes whole blocks: each write
/// repeats the synced bytes of its first block, and pads its last with zeros.
pub(crate) struct LogWriter {
    file: Box<dyn File>,
    block_bytes: usize,
    /// What the file has in the block in which the next commit starts.
    last_block: Vec<u8>,
    buffer: Vec<u8>,
    pub next_commit: u64,
    pub size: u64,
    /// The size of the file, which has zeros after the last commit.
    filled: u64,
}

impl LogWriter {
    pub fn create(directory: &dyn Directory, first_commit: u64) -> io::Result<Self> {
        let file = directory.create(&Numbered::Log.name(first_commit))?;
        file.sync()?;
        directory.sync()?;
        Ok(Self {
            block_bytes: file.bypass_cache(),
            file,
            last_block: Vec::new(),
            buffer: Vec::new(),
            next_commit: first_commit,
            size: 0,
            filled: 0,
        })
    }

    /// Appends a commit whose payload comes in `parts`, and returns once it is synced.
    ///
    /// A sync that changes a file's size also waits for the file system's journal. So a small commit that
    /// passes the end writes `fill_bytes` of zeros, which the next ones replace.
    pub fn append(&mut self, parts: &[Bytes], fill_bytes: usize) -> io::Result<()> {
        let payload_bytes: usize = parts.iter().map(Bytes::len).sum();
        let commit_bytes = payload_bytes + 2 * FRAME_BYTES;
        let end = self.size + commit_bytes as u64;
        let offset = self.size - self.last_block.len() as u64;
        let used_bytes = self.last_block.len() + commit_bytes;
        let should_fill = end > self.filled && commit_bytes < fill_bytes / MIN_COMMITS_IN_FILL;
        let write_bytes = if should_fill { used_bytes.max(fill_bytes) } else { used_bytes };
        let write_bytes = write_bytes.next_multiple_of(self.block_bytes);

        // The buffer never grows from here on, so the write starts at an aligned address.
        let buffer = &mut self.buffer;
        buffer.clear();
        buffer.reserve_exact((self.block_bytes + write_bytes).next_power_of_two());
        let start = buffer.as_ptr().addr().wrapping_neg() % self.block_bytes;
        buffer.resize(start, 0);
        buffer.extend_from_slice(&self.last_block);
        let payload_start = buffer.len() + FRAME_BYTES;
        buffer.resize(payload_start, 0);
        parts.iter().for_each(|part| buffer.extend_from_slice(part));
        let frame = Frame {
            commit: self.next_commit,
            payload_bytes: payload_bytes as u64,
            payload_checksum: xxh3_64(&buffer[payload_start..]),
        };
        buffer[payload_start - FRAME_BYTES..payload_start]
            .copy_from_slice(&frame.to_bytes(self.size));
        buffer.extend_from_slice(&frame.to_bytes(end - FRAME_BYTES as u64));
        let last_block = buffer[buffer.len() - used_bytes % self.block_bytes..].to_vec();
        buffer.resize(start + write_bytes, 0);

        self.file.write_at(&buffer[start..], offset)?;
        self.file.sync()?;
        if buffer.capacity() > MAX_KEPT_BUFFER_BYTES {
            *buffer = Vec::new();
        }
        self.last_block = last_block;
        self.filled = self.filled.max(offset + write_bytes as u64);
        self.size = end;
        self.next_commit += 1;
        Ok(())
    }
}

/// Deletes the logs that begin at or before `commit`.
pub(crate) fn delete_up_to(directory: &dyn Directory, commit: u64) -> io::Result<()> {
    for log in Numbered::Log.among(&directory.names()?).into_iter().filter(|&log| log <= commit) {
        directory.remove(&Numbered::Log.name(log))?;
    }
    Ok(())
}

/// The payloads in a log file, without a torn last one.
pub(crate) fn read(directory: &dyn Directory, first_commit: u64) -> io::Result<Vec<Bytes>> {
    let name = Numbered::Log.name(first_commit);
    let file = open_needed(directory, &name)?;
    // A process that was killed may have left a commit that can be read but is not on the disk.
    file.sync()?;
    let log = Bytes::from(read_whole(&*file, &name)?);
    let mut payloads = Vec::new();
    let mut start = 0;
    loop {
        let commit = first_commit + payloads.len() as u64;
        let frame = Frame::at(&log, start)
            .filter(|frame| frame.commit == commit && frame.end(start) <= log.len());
        if let Some(frame) = frame
            && let payload = log.slice(start + FRAME_BYTES..frame.end(start) - FRAME_BYTES)
            && xxh3_64(&payload) == frame.payload_checksum
        {
            payloads.push(payload);
            start = frame.end(start);
        } else if was_synced(&log, start, commit) {
            return Err(damaged(&name, format_args!("has a damaged commit at byte {start}")));
        } else {
            return Ok(payloads);
        }
    }
}

/// Whether the log shows that the unreadable commit at `start` once was whole.
fn was_synced(log: &[u8], start: usize, commit: u64) -> bool {
    let mut end = None;
    for frame in (start..log.len()).filter_map(|offset| Frame::at(log, offset)) {
        if frame.commit > commit {
            return true;
        }
        end = Some(frame.end(start));
    }
    let Some(written) = end.and_then(|end| log.get(start..end)) else { return false };
    let first_sector_bytes = SECTOR_BYTES - start % SECTOR_BYTES;
    let (first, rest) = written.split_at(first_sector_bytes.min(written.len()));
    let mut sectors = std::iter::once(first).chain(rest.chunks(SECTOR_BYTES));
    sectors.all(|sector| sector.iter().any(|&byte| byte != 0))
}

/// The file `commits`: how many commits have been synced, at least.
pub(crate) struct CommitCount(Box<dyn File>);

impl CommitCount {
    /// The count. A file that is missing or damaged proves nothing.
    pub fn read(directory: &dyn Directory) -> u64 {
        let bytes = directory.open(COUNT_FILE).and_then(|file| read_whole(&*file, COUNT_FILE));
        let frame = bytes.ok().and_then(|bytes| Frame::at(&bytes, 0));
        frame.map_or(0, |frame| frame.commit)
    }

    pub fn create(directory: &dyn Directory, commits: u64) -> io::Result<Self> {
        let commit_count = Self(directory.create(COUNT_FILE)?);
        commit_count.write(commits)?;
        commit_count.sync()?;
        Ok(commit_count)
    }

    pub fn write(&self, commits: u64) -> io::Result<()> {
        let frame = Frame { commit: commits, payload_bytes: 0, payload_checksum: 0 };
        self.0.write_at(&frame.to_bytes(0), 0)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.0.sync()
    }
}

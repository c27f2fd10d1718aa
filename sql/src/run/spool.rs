//! Entries that are written one after another and read in that order, in memory or in a scratch file.
//!
//! An entry is the lengths of its key and of its value, in 4 bytes each, and then those two.

use std::{ops::Range, sync::Arc};

use kruh_types::{Error, Scalar, codec, codec::list};
use serde::Deserialize;

use super::resources::{Lease, Resources, ScratchFile};
use crate::{check_row_size, plan::misfit};

const HEADER_BYTES: usize = 8;
/// A spool stays in memory while it takes at most one in so many parts of the budget.
const BUDGET_PARTS: usize = 8;
/// A file is written and read in pieces of this size.
const PIECE_BYTES: usize = 32 << 10;

pub struct Spool {
    lease: Lease,
    file: Option<Box<dyn ScratchFile>>,
    file_bytes: u64,
    /// The entries that follow those in the file.
    buffer: Vec<u8>,
    entries: u64,
}

/// A key and its value.
type Entry<'a> = (&'a [u8], &'a [u8]);

/// Reads some of a spool's entries. It can be put aside by its [place](Self::offset).
pub struct Reader<'a> {
    spool: &'a Spool,
    unread: Range<u64>,
    /// A piece of the file, and where that starts.
    piece: Vec<u8>,
    piece_start: u64,
}

pub(super) fn decode_row(bytes: &[u8]) -> Result<Vec<Scalar>, Error> {
    #[derive(Deserialize)]
    struct Values(#[serde(deserialize_with = "list")] Vec<Scalar>);

    codec::decode(bytes).map(|Values(values)| values).map_err(|_| misfit())
}

pub(super) fn encode_row(row: &[Scalar]) -> Result<Vec<u8>, Error> {
    let bytes = row.iter().map(Scalar::size).sum();
    check_row_size(bytes)?;
    let mut encoded = Vec::with_capacity(bytes + 10 * row.len() + 3);
    codec::encode_into(&row, &mut encoded);
    Ok(encoded)
}

impl Spool {
    pub fn new(resources: &Arc<dyn Resources>) -> Self {
        Self {
            lease: Lease::new(resources, BUDGET_PARTS),
            file: None,
            file_bytes: 0,
            buffer: Vec::new(),
            entries: 0,
        }
    }

    /// Adds a row that is encoded already.
    pub fn push_encoded(&mut self, row: &[u8]) -> Result<(), Error> {
        self.push(&[], row)
    }

    pub fn entries(&self) -> u64 {
        self.entries
    }

    pub fn bytes(&self) -> u64 {
        self.file_bytes + self.buffer.len() as u64
    }

    pub fn reader(&self) -> Reader<'_> {
        self.reader_of(0..self.bytes())
    }

    /// `bytes` must start and end between entries.
    pub fn reader_of(&self, bytes: Range<u64>) -> Reader<'_> {
        Reader { spool: self, unread: bytes, piece: Vec::new(), piece_start: 0 }
    }

    pub(super) fn is_in_memory(&self) -> bool {
        self.file.is_none()
    }

    pub(super) fn push_row(&mut self, row: &[Scalar]) -> Result<(), Error> {
        self.push_encoded(&encode_row(row)?)
    }

    pub(super) fn push(&mut self, key: &[u8], value: &[u8]) -> Result<(), Error> {
        self.buffer
            .extend([key, value].map(|part| (part.len() as u32).to_le_bytes()).as_flattened());
        self.buffer.extend_from_slice(key);
        self.buffer.extend_from_slice(value);
        self.entries += 1;
        let may_stay = match self.file {
            Some(_) => self.buffer.len() < PIECE_BYTES,
            None => self.lease.covers(self.buffer.len()),
        };
        if may_stay { Ok(()) } else { self.write_out() }
    }

    fn write_out(&mut self) -> Result<(), Error> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(self.lease.resources.scratch_file()?),
        };
        file.write_at(&self.buffer, self.file_bytes)?;
        self.file_bytes += self.buffer.len() as u64;
        self.buffer.clear();
        self.buffer.shrink_to(2 * PIECE_BYTES);
        self.lease.clear();
        Ok(())
    }
}

impl Reader<'_> {
    /// Where the next entry starts.
    pub fn offset(&self) -> u64 {
        self.unread.start
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry<'_>>, Error> {
        if self.unread.is_empty() {
            return Ok(None);
        }
        let start = self.unread.start;
        let (lengths, _) = self.bytes_at(start, HEADER_BYTES)?.as_chunks();
        let [key_bytes, value_bytes] =
            [lengths[0], lengths[1]].map(|length| u32::from_le_bytes(length) as usize);
        let length = HEADER_BYTES + key_bytes + value_bytes;
        self.unread.start += length as u64;
        Ok(Some(self.bytes_at(start, length)?[HEADER_BYTES..].split_at(key_bytes)))
    }

    pub fn next_row(&mut self) -> Result<Option<Vec<Scalar>>, Error> {
        self.next_entry()?.map(|(_, row)| decode_row(row)).transpose()
    }

    /// An entry is wholly in the file, or wholly in the buffer.
    fn bytes_at(&mut self, start: u64, length: usize) -> Result<&[u8], Error> {
        let Spool { file, file_bytes, buffer, .. } = self.spool;
        let Some(file) = file.as_ref().filter(|_| start < *file_bytes) else {
            return buffer[(start - file_bytes) as usize..].get(..length).ok_or_else(misfit);
        };
        if start + length as u64 > self.piece_start + self.piece.len() as u64 {
            let left = self.unread.end.min(*file_bytes) - start;
            self.piece.resize(left.min(length.max(PIECE_BYTES) as u64) as usize, 0);
            self.piece_start = start;
            file.read_at(&mut self.piece, start)?;
        }
        self.piece[(start - self.piece_start) as usize..].get(..length).ok_or_else(misfit)
    }
}

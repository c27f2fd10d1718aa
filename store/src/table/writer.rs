//! Writes entries, which come in the order of their keys, as one table or several.

use std::{io, ops::Range, sync::Arc};

use bytes::Bytes;
use kruh_types::codec;

use super::{
    Backing, Entry, HashIndex, KeyHash, ListedSection, Outline, Shared, Table, Totals,
    block::BlockWriter, filter, page, seeded_hash,
};
use crate::{
    Options,
    files::{File, Numbered, check_room},
};

/// A file is written in pieces of at least this size.
const WRITE_BYTES: usize = 256 << 10;
/// A file is synced after each stretch of this size, or commits would wait while the disk takes a whole table.
const SYNC_BYTES: u64 = 1 << 20;

/// Where new tables go.
#[derive(Clone, Copy)]
pub(crate) enum Medium {
    /// One table, of about this size.
    Memory { expected_bytes: usize },
    /// As many synced files as it takes. The caller syncs their directory.
    Files {
        table_bytes: u64,
        may_compress: bool,
        /// A write fails if it would leave less free space.
        floor_bytes: u64,
    },
}

impl Medium {
    /// Leaves room for the indexes of entries of this size.
    pub fn memory_for(entry_bytes: usize) -> Self {
        Self::Memory { expected_bytes: entry_bytes + entry_bytes / 12 + 256 }
    }
}

pub(crate) struct TableWriter<'a> {
    shared: &'a Arc<Shared>,
    medium: Medium,
    block_bytes: usize,
    section_bytes: usize,
    draft: Option<Draft>,
    tables: Vec<Arc<Table>>,
}

/// A table that is being written.
struct Draft {
    shared: Arc<Shared>,
    outline: Outline,
    file: Option<Box<dyn File>>,
    may_compress: bool,
    floor_bytes: u64,
    /// The bytes that follow those which are in the file already.
    buffer: Vec<u8>,
    written_bytes: u64,
    totals: Totals,
    block: BlockWriter,
    section: SectionDraft,
    /// For the hash index of a table in memory.
    spans: Vec<(u64, Range<u32>)>,
}

#[derive(Default)]
struct SectionDraft {
    index: BlockWriter,
    index_buffer: Vec<u8>,
    /// For the filter. A table in memory has its hash index instead. It lacks both only after a start, until
    /// the first flush, and once it is spilled for an old view.
    hashes: Vec<KeyHash>,
    /// What its entries take and hide. Garbage is known only by the section, so none may hide too much.
    weight: usize,
}

impl<'a> TableWriter<'a> {
    pub fn new(shared: &'a Arc<Shared>, options: &Options, medium: Medium) -> Self {
        Self {
            shared,
            medium,
            block_bytes: options.block_bytes(),
            section_bytes: options.section_bytes(),
            draft: None,
            tables: Vec::new(),
        }
    }

    pub fn push(&mut self, entry: Entry) -> io::Result<()> {
        // A removal that hides nothing has done its work.
        if entry.value.is_none() && entry.replaced == 0 {
            return Ok(());
        }
        let draft = match &mut self.draft {
            Some(draft) => draft,
            none => none.insert(Draft::new(self.shared, self.medium, entry.key)?),
        };
        // Blocks end before the entry that would overflow them, so a large one is read by itself.
        let weight = entry.size() + entry.replaced as usize;
        if !draft.block.is_empty() {
            if draft.section.weight + weight > self.section_bytes {
                draft.end_section()?;
            } else if draft.block.size() + entry.size() > self.block_bytes {
                draft.end_block();
            }
        }
        let start = draft.buffer.len();
        draft.block.push(&mut draft.buffer, entry);
        if draft.file.is_none() {
            draft.spans.push((seeded_hash(entry.key), start as u32..draft.buffer.len() as u32));
        } else {
            draft.section.hashes.push(KeyHash::of(entry.key));
        }
        draft.section.weight += weight;
        draft.totals =
            draft.totals + Totals { bytes: entry.size() as u64, replaced: entry.replaced.into() };
        match self.medium {
            Medium::Files { table_bytes, .. } if draft.totals.bytes >= table_bytes => {
                self.end_table()
            }
            _ => Ok(()),
        }
    }

    /// Makes the next entry start another table.
    pub fn end_table(&mut self) -> io::Result<()> {
        if let Some(draft) = self.draft.take() {
            self.tables.push(draft.finish()?);
        }
        Ok(())
    }

    pub fn ended_tables(&self) -> usize {
        self.tables.len()
    }

    pub fn finish(mut self) -> io::Result<Vec<Arc<Table>>> {
        self.end_table()?;
        Ok(self.tables)
    }
}

impl Draft {
    fn new(shared: &Arc<Shared>, medium: Medium, first_key: &[u8]) -> io::Result<Self> {
        let id = shared.new_id();
        let (file, may_compress, floor_bytes, capacity) = match medium {
            Medium::Memory { expected_bytes } => (None, false, 0, expected_bytes),
            Medium::Files { table_bytes, may_compress, floor_bytes } => {
                let file = shared.directory.create(&Numbered::Table.name(id))?;
                (Some(file), may_compress, floor_bytes, (table_bytes as usize).min(2 * WRITE_BYTES))
            }
        };
        Ok(Self {
            shared: shared.clone(),
            outline: Outline {
                id,
                first_key: Bytes::copy_from_slice(first_key),
                sections: Vec::new(),
            },
            file,
            may_compress,
            floor_bytes,
            buffer: Vec::with_capacity(capacity),
            written_bytes: 0,
            totals: Totals::default(),
            block: BlockWriter::default(),
            section: SectionDraft::default(),
            spans: Vec::new(),
        })
    }

    fn offset(&self) -> u64 {
        self.written_bytes + self.buffer.len() as u64
    }

    fn end_block(&mut self) {
        let start = self.block.finish(&mut self.buffer);
        let offset = self.written_bytes + start as u64;
        // Compression would overwrite the key, so the block's end is filled in afterwards.
        let SectionDraft { index, index_buffer, .. } = &mut self.section;
        let place = [offset.to_le_bytes(), [0; 8]];
        index.push(
            index_buffer,
            Entry::plain(self.block.last_key(&self.buffer), place.as_flattened()),
        );
        page::seal(&mut self.buffer, start, page::seed(self.outline.id, offset), self.may_compress);
        let end = self.written_bytes + self.buffer.len() as u64;
        *index_buffer.last_chunk_mut().expect("it ends with the place") = end.to_le_bytes();
    }

    fn end_section(&mut self) -> io::Result<()> {
        self.end_block();
        let blocks_end = self.offset();
        let SectionDraft { index, index_buffer, hashes, weight } = &mut self.section;
        let last_key = Bytes::copy_from_slice(index.last_key(index_buffer));
        index.push(index_buffer, Entry::plain(&last_key, &filter::build_filter(hashes)));
        index.finish(index_buffer);
        page::seal(index_buffer, 0, page::seed(self.outline.id, blocks_end), false);
        self.buffer.append(index_buffer);
        hashes.clear();
        *weight = 0;
        let section = ListedSection {
            last_key,
            blocks_end,
            index_end: self.offset(),
            running_totals: self.totals,
        };
        self.outline.sections.push(section);
        if self.buffer.len() >= WRITE_BYTES {
            let ends_stretch = self.offset() / SYNC_BYTES > self.written_bytes / SYNC_BYTES;
            self.write_out()?;
            if let Some(file) = self.file.as_ref().filter(|_| ends_stretch) {
                file.sync()?;
            }
        }
        Ok(())
    }

    /// Moves the buffer to the file, if there is one.
    fn write_out(&mut self) -> io::Result<()> {
        if let Some(file) = &self.file {
            check_room(&*self.shared.directory, self.buffer.len(), self.floor_bytes)?;
            file.write_at(&self.buffer, self.written_bytes)?;
            self.written_bytes = self.offset();
            self.buffer.clear();
        }
        Ok(())
    }

    fn finish(mut self) -> io::Result<Arc<Table>> {
        self.end_section()?;
        let offset = self.offset();
        let start = self.buffer.len();
        codec::encode_into(&self.outline, &mut self.buffer);
        page::seal(&mut self.buffer, start, offset, false);
        self.buffer.extend_from_slice(&offset.to_le_bytes());
        let size = self.offset();
        self.write_out()?;
        if let Some(file) = &self.file {
            file.sync()?;
        }
        let backing = match self.file.take() {
            Some(file) => Backing::File(file),
            None => {
                if self.buffer.capacity() > self.buffer.len() * 5 / 4 {
                    self.buffer.shrink_to_fit();
                }
                let index = u32::try_from(size).is_ok().then(|| HashIndex::new(&self.spans));
                Backing::Memory(std::mem::take(&mut self.buffer).into(), index)
            }
        };
        Ok(Table::new(&self.shared, std::mem::take(&mut self.outline), size, backing))
    }
}

/// Gives up the file of a table that could not be finished.
impl Drop for Draft {
    fn drop(&mut self) {
        if self.file.is_some() {
            self.shared.release(self.outline.id);
        }
    }
}

//! Goes through the entries that one run has in a range of keys, either way.

use std::{io, ops::Range};

use bytes::Bytes;

use crate::{
    table::{Block, Entry, Index, Place, Waiting, slice},
    tree::{Run, overlapping},
};

/// A cursor that has read this many blocks is taken for a long scan. From then on it reads whole
/// sections, and leaves the cache to others.
const CACHED_BLOCKS: usize = 32;

#[derive(Clone, Copy)]
pub(crate) struct Reading {
    pub is_backward: bool,
    pub waiting: Waiting,
    /// The cursor is known to be a long scan.
    pub is_bulk: bool,
}

impl Reading {
    pub const BULK: Self = Self { is_backward: false, waiting: Waiting::Allowed, is_bulk: true };
    pub const IN_MEMORY: Self = Self { is_bulk: false, ..Self::BULK };

    #[inline]
    fn take(self, numbers: &mut Range<usize>) -> Option<usize> {
        if self.is_backward { numbers.next_back() } else { numbers.next() }
    }
}

/// At each level, from the slices down to the entries, it has the current one and those that are left.
pub(crate) struct RunCursor {
    run: Run,
    keys: Range<Bytes>,
    reading: Reading,
    slices: Range<usize>,
    slice: usize,
    sections: Range<usize>,
    index: Index,
    blocks: Range<usize>,
    block: Block,
    entries: Range<usize>,
    place: Place,
    blocks_read: usize,
    /// The section's remaining blocks and their offset, if they were read ahead.
    ahead: Option<(u64, Bytes)>,
}

impl RunCursor {
    /// `None` if the run has nothing in `keys`.
    pub fn new(run: &Run, keys: &Range<Bytes>, reading: Reading) -> Option<Self> {
        let slices = overlapping(&run.0, keys);
        if slices.is_empty() || keys.is_empty() {
            return None;
        }
        Some(Self {
            run: run.clone(),
            keys: keys.clone(),
            reading,
            slices,
            slice: 0,
            sections: 0..0,
            index: Index::default(),
            blocks: 0..0,
            block: Block::default(),
            entries: 0..0,
            place: Place::default(),
            blocks_read: 0,
            ahead: None,
        })
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        self.block.key(self.place)
    }

    #[inline]
    pub fn entry(&self) -> Entry<'_> {
        self.block.entry(self.place)
    }

    /// Goes to the next entry, and tells whether there is one.
    #[inline]
    pub fn advance(&mut self) -> io::Result<bool> {
        loop {
            if let Some(entry) = self.reading.take(&mut self.entries) {
                self.place = self.block.place(entry);
                return Ok(true);
            } else if let Some(block) = self.reading.take(&mut self.blocks) {
                self.enter_block(block)?;
            } else if let Some(section) = self.reading.take(&mut self.sections) {
                self.enter_section(section)?;
            } else if let Some(slice) = self.reading.take(&mut self.slices) {
                self.enter_slice(slice);
            } else {
                return Ok(false);
            }
        }
    }

    /// The keys that are wanted of the current slice.
    fn wanted(&self) -> Range<&[u8]> {
        let held = &self.run.0[self.slice].keys;
        (&held.start).max(&self.keys.start)..(&held.end).min(&self.keys.end)
    }

    fn enter_slice(&mut self, slice: usize) {
        self.slice = slice;
        let table = &self.run.0[slice].table;
        let Range { start, end } = self.wanted();
        self.sections =
            table.section_for(start)..table.sections.len().min(table.section_for(end) + 1);
    }

    fn enter_section(&mut self, section: usize) -> io::Result<()> {
        let table = &self.run.0[self.slice].table;
        let place = table.sections[section].index.clone();
        let index = Index(if self.reading.is_bulk {
            table.check(table.read(place.clone(), self.reading.waiting)?, place.start)?
        } else {
            table.block(place, self.reading.waiting)?
        });
        let Range { start, end } = self.wanted();
        self.blocks = index.block_for(start)..index.blocks().min(index.block_for(end) + 1);
        self.index = index;
        self.ahead = None;
        Ok(())
    }

    fn enter_block(&mut self, number: usize) -> io::Result<()> {
        let block = self.read_block(number)?;
        let Range { start, end } = self.wanted();
        block.warm_all();
        let mut entries = 0..block.count();
        if block.key(block.place(0)) < start {
            entries.start = block.search(start, entries.clone());
        }
        if block.key(block.place(block.count() - 1)) >= end {
            entries.end = block.search(end, entries.clone());
        }
        self.entries = entries;
        self.block = block;
        Ok(())
    }

    fn read_block(&mut self, number: usize) -> io::Result<Block> {
        let table = &self.run.0[self.slice].table;
        let place = self.index.block_at(number);
        self.blocks_read += 1;
        let is_long = self.reading.is_bulk || self.blocks_read > CACHED_BLOCKS;
        if self.ahead.is_none() && is_long && table.in_memory().is_none() {
            let start = self.index.block_at(number.min(self.blocks.start)).start;
            let end = self.index.block_at((number + 1).max(self.blocks.end) - 1).end;
            self.ahead = Some((start, table.read(start..end, self.reading.waiting)?));
        }
        match &self.ahead {
            Some((start, pages)) => {
                table.check(slice(pages, place.start - start..place.end - start), place.start)
            }
            None => table.block(place, self.reading.waiting),
        }
    }
}

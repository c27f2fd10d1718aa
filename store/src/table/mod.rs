//! A table: entries in the order of their keys, which never change. It has the same bytes in memory,
//! in the log and in a file of its own.
//!
//! A table is some sections, an outline of them, and the outline's offset. A section is some blocks
//! of entries, and then an index block. That has the last key and the place of each block, and last of
//! all the filter of the section's keys, under the last key again. Only the outline stays in memory, which is about one byte in
//! 3,000.

mod block;
mod filter;
mod hash_index;
pub(crate) mod page;
mod shared;
mod writer;

use std::{
    io,
    ops::{Add, Range, RangeInclusive},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use kruh_types::{codec, compare::compare};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

pub use self::filter::{KeyHash, build_filter};
use self::hash_index::HashIndex;
pub(crate) use self::{
    block::{Block, Entry, Place, warm},
    hash_index::seeded_hash,
    shared::Shared,
    writer::{Medium, TableWriter},
};
use crate::{
    damage::Damage,
    damaged,
    files::{Directory, File, Numbered, check_room, open_needed, unreadable},
};

const MAX_CACHED_VALUE_BYTES: usize = 64 << 10;

/// The sizes of some entries, and of those that they hide.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub bytes: u64,
    pub replaced: u64,
}

impl Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, replaced: self.replaced + other.replaced }
    }
}

pub(crate) struct Section {
    pub last_key: Bytes,
    pub blocks: Range<u64>,
    pub index: Range<u64>,
    /// Those of this section and all before it.
    pub running_totals: Totals,
}

#[derive(Default, Serialize, Deserialize)]
struct Outline {
    id: u64,
    first_key: Bytes,
    sections: Vec<ListedSection>,
}

#[derive(Serialize, Deserialize)]
struct ListedSection {
    last_key: Bytes,
    blocks_end: u64,
    index_end: u64,
    running_totals: Totals,
}

pub(crate) struct Table {
    pub id: u64,
    pub first_key: Bytes,
    pub sections: Vec<Section>,
    pub size: u64,
    backing: RwLock<Backing>,
    is_damaged: AtomicBool,
    shared: Arc<Shared>,
}

enum Backing {
    /// A table from the log has no hash index.
    Memory(Bytes, Option<HashIndex>),
    File(Box<dyn File>),
}

/// A key that is looked up, with its hashes.
pub(crate) struct Wanted<'a> {
    key: &'a [u8],
    pub filter_hash: KeyHash,
    seeded_hash: u64,
}

impl<'a> Wanted<'a> {
    pub fn new(key: &'a [u8]) -> Self {
        Self { key, filter_hash: KeyHash::of(key), seeded_hash: seeded_hash(key) }
    }
}

/// The first half of a lookup in a table.
pub(crate) enum Lead {
    /// The key's value, or `None` for its removal.
    Entry(Option<Bytes>),
    /// The only block that can have the key, and mostly does.
    Block(Block),
}

impl Lead {
    /// The table's entry for `key`, if it has one.
    pub fn follow(self, key: &[u8]) -> Option<Option<Bytes>> {
        match self {
            Self::Entry(value) => Some(value),
            Self::Block(block) => block.find(key),
        }
    }
}

/// Whether a read may wait for the disk. One that may not fails with `WouldBlock` instead.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Waiting {
    Allowed,
    Forbidden,
}

impl Table {
    pub fn open(shared: &Arc<Shared>, id: u64) -> io::Result<Arc<Self>> {
        let (file, outline) = open_file(&*shared.directory, id)?;
        Ok(Self::new(shared, outline, file.size()?, Backing::File(file)))
    }

    /// A table from the log, which has checked its bytes.
    pub fn from_bytes(shared: &Arc<Shared>, bytes: Bytes) -> Option<Arc<Self>> {
        let size = bytes.len() as u64;
        let outline = read_outline(size, |range| Ok(slice(&bytes, range))).ok()??;
        Some(Self::new(shared, outline, size, Backing::Memory(bytes, None)))
    }

    fn new(shared: &Arc<Shared>, outline: Outline, size: u64, backing: Backing) -> Arc<Self> {
        let Outline { id, first_key, sections: listed } = outline;
        let mut sections = Vec::with_capacity(listed.len());
        let mut start = 0;
        for ListedSection { last_key, blocks_end, index_end, running_totals } in listed {
            sections.push(Section {
                last_key,
                blocks: start..blocks_end,
                index: blocks_end..index_end,
                running_totals,
            });
            start = index_end;
        }
        let backing = RwLock::new(backing);
        Arc::new(Self {
            id,
            first_key,
            sections,
            size,
            backing,
            is_damaged: false.into(),
            shared: shared.clone(),
        })
    }

    pub fn last_key(&self) -> &Bytes {
        &self.sections[self.sections.len() - 1].last_key
    }

    /// The table's bytes, unless it is in a file.
    pub fn in_memory(&self) -> Option<Bytes> {
        match &*self.backing.read() {
            Backing::Memory(bytes, _) => Some(bytes.clone()),
            Backing::File(_) => None,
        }
    }

    pub fn is_damaged(&self) -> bool {
        self.is_damaged.load(Relaxed)
    }

    /// The first section that can have `key` or a later one.
    pub fn section_for(&self, key: &[u8]) -> usize {
        self.sections.partition_point(|section| compare(&section.last_key, key).is_lt())
    }

    /// The totals of the sections that end within `keys`.
    pub fn totals(&self, keys: Range<&[u8]>) -> Totals {
        let before = |key| match self.section_for(key) {
            0 => Totals::default(),
            count => self.sections[count - 1].running_totals,
        };
        let (start, end) = (before(keys.start), before(keys.end));
        Totals { bytes: end.bytes - start.bytes, replaced: end.replaced - start.replaced }
    }

    /// `None` if the table has no entry for the key.
    pub fn lead(&self, wanted: &Wanted, waiting: Waiting) -> io::Result<Option<Lead>> {
        let key = wanted.key;
        if let Backing::Memory(bytes, Some(index)) = &*self.backing.read() {
            let found = index.find(bytes, key, wanted.seeded_hash);
            return Ok(
                found.map(|entry| Lead::Entry(entry.value.map(|value| bytes.slice_ref(value))))
            );
        }
        let Some(section) = self.sections.get(self.section_for(key)) else { return Ok(None) };
        let index = Index(self.block(section.index.clone(), waiting)?);
        if !wanted.filter_hash.may_be_in(index.filter()) {
            return Ok(None);
        }
        let block = self.load(index.block_at(index.block_for(key)), waiting, Shared::offer)?;
        Ok(Some(Lead::Block(block)))
    }

    /// Reads one block, through the cache.
    pub fn block(&self, place: Range<u64>, waiting: Waiting) -> io::Result<Block> {
        self.load(place, waiting, Shared::cache)
    }

    fn load(
        &self,
        place: Range<u64>,
        waiting: Waiting,
        cache: fn(&Shared, u64, u64, &Block),
    ) -> io::Result<Block> {
        if let Backing::Memory(bytes, _) = &*self.backing.read() {
            return Ok(Block::new(page::open_trusted(slice(bytes, place))));
        }
        if let Some(block) = self.shared.cached(self.id, place.start) {
            return Ok(block);
        }
        let block = self.check(self.read(place.clone(), waiting)?, place.start)?;
        // One large value would push out many blocks, and costs little more to read than to send.
        if block.count() > 1 || block.size() <= MAX_CACHED_VALUE_BYTES {
            cache(&self.shared, self.id, place.start, &block);
        }
        Ok(block)
    }

    /// Reads any pages, past the cache. Each must then go through [`Self::check`].
    pub fn read(&self, place: Range<u64>, waiting: Waiting) -> io::Result<Bytes> {
        match &*self.backing.read() {
            Backing::Memory(bytes, _) => Ok(slice(bytes, place)),
            Backing::File(file) => read_file(&**file, place.clone(), waiting)
                .map_err(|error| self.note_damage_in(place, unreadable(&self.name(), error))),
        }
    }

    pub fn check(&self, page: Bytes, offset: u64) -> io::Result<Block> {
        let place = offset..offset + page.len() as u64;
        match page::open(page, page::seed(self.id, offset)) {
            Some(bytes) => Ok(Block::new(bytes)),
            None => Err(self.note_damage_in(
                place,
                damaged(&self.name(), format_args!("fails its checksum at byte {offset}")),
            )),
        }
    }

    /// Checks a section as the disk has it, whatever the caches say.
    pub fn verify_section(&self, number: usize) -> io::Result<()> {
        let Section { blocks, index, .. } = &self.sections[number];
        self.evict(blocks.start..index.end);
        let pages = self.read(blocks.start..index.end, Waiting::Allowed)?;
        let check = |place: Range<u64>| {
            self.check(
                slice(&pages, place.start - blocks.start..place.end - blocks.start),
                place.start,
            )
        };
        let index = Index(check(index.clone())?);
        for block in 0..index.blocks() {
            check(index.block_at(block))?;
        }
        Ok(())
    }

    /// Checks that the next start would find the file, and could read its outline.
    pub fn verify_outline(&self) -> io::Result<()> {
        let start = self.sections[self.sections.len() - 1].index.end;
        self.evict(start..self.size);
        open_file(&*self.shared.directory, self.id)
            .map(drop)
            .map_err(|error| self.note_damage(error))
    }

    /// Moves the table from memory to a file. Only views need it, so the file is not synced.
    pub fn spill(&self, floor_bytes: u64) -> io::Result<()> {
        let Some(bytes) = self.in_memory() else { return Ok(()) };
        check_room(&*self.shared.directory, bytes.len(), floor_bytes)?;
        let file = self.shared.directory.create(&self.name())?;
        if let Err(error) = file.write_at(&bytes, 0) {
            let _ = self.shared.directory.remove(&self.name());
            return Err(error);
        }
        *self.backing.write() = Backing::File(file);
        Ok(())
    }

    fn evict(&self, place: Range<u64>) {
        // The system evicts only the pages that lie wholly within the range, and some are large.
        const LARGEST_PAGE_BYTES: u64 = 2 << 20;
        if let Backing::File(file) = &*self.backing.read()
            && let start = place.start.next_multiple_of(LARGEST_PAGE_BYTES)
            && start < place.end
        {
            file.evict(start, place.end.next_multiple_of(LARGEST_PAGE_BYTES) - start);
        }
    }

    fn name(&self) -> String {
        Numbered::Table.name(self.id)
    }

    pub fn note_whole(&self) {
        self.is_damaged.store(false, Relaxed);
    }

    fn note_damage_in(&self, place: Range<u64>, mut error: io::Error) -> io::Error {
        if let Some(damage) = Damage::within(&mut error) {
            damage.keys = self.keys_around(place);
        }
        self.note_damage(error)
    }

    /// From the last key before some pages of one section to the last key in them.
    fn keys_around(&self, place: Range<u64>) -> Option<RangeInclusive<Bytes>> {
        let number = self.sections.partition_point(|section| section.index.end < place.end);
        let section = self.sections.get(number)?;
        let before = self.sections[..number].last();
        let mut first = before.map_or(&self.first_key, |before| &before.last_key).clone();
        if place.end <= section.blocks.end
            && let Ok(index) = self.block(section.index.clone(), Waiting::Forbidden).map(Index)
        {
            for block in 0..index.blocks() {
                let last = Bytes::copy_from_slice(index.0.key(index.0.place(block)));
                match index.block_at(block).end {
                    end if end <= place.start => first = last,
                    end if end >= place.end => return Some(first..=last),
                    _ => {}
                }
            }
        }
        Some(first..=section.last_key.clone())
    }

    fn note_damage(&self, error: io::Error) -> io::Error {
        if crate::is_damage(&error) {
            self.is_damaged.store(true, Relaxed);
            self.shared.note_damage(&error);
        }
        error
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        if let Backing::File(_) = self.backing.get_mut() {
            self.shared.release(self.id);
        }
    }
}

/// Asks the filters of tables' sections, and holds on to the last one for the next key.
pub(crate) struct SectionFilters {
    waiting: Waiting,
    /// A table's number and that of a section, with the index of that.
    last: Option<((u64, usize), Index)>,
}

impl SectionFilters {
    pub fn new(waiting: Waiting) -> Self {
        Self { waiting, last: None }
    }

    /// A filter that cannot be read lets the key through, and its lookup then names the error.
    pub fn may_have(&mut self, table: &Table, key: &[u8], hash: KeyHash) -> bool {
        let number = table.section_for(key);
        let Some(section) = table.sections.get(number) else { return false };
        if self.last.as_ref().is_none_or(|(last, _)| *last != (table.id, number)) {
            let block = table.block(section.index.clone(), self.waiting).ok();
            self.last = block.map(|block| ((table.id, number), Index(block)));
        }
        self.last.as_ref().is_none_or(|(_, index)| hash.may_be_in(index.filter()))
    }
}

/// A section's index block.
#[derive(Default)]
pub(crate) struct Index(pub Block);

impl Index {
    pub fn blocks(&self) -> usize {
        self.0.count() - 1
    }

    /// The first block that can have `key` or a later one.
    pub fn block_for(&self, key: &[u8]) -> usize {
        self.0.search(key, 0..self.blocks())
    }

    pub fn block_at(&self, number: usize) -> Range<u64> {
        let (numbers, _) = self.value(number).as_chunks();
        u64::from_le_bytes(numbers[0])..u64::from_le_bytes(numbers[1])
    }

    fn filter(&self) -> &[u8] {
        self.value(self.blocks())
    }

    fn value(&self, number: usize) -> &[u8] {
        self.0.entry(self.0.place(number)).value.unwrap_or_default()
    }
}

pub(crate) fn slice(bytes: &Bytes, place: Range<u64>) -> Bytes {
    bytes.slice(place.start as usize..place.end as usize)
}

fn open_file(directory: &dyn Directory, id: u64) -> io::Result<(Box<dyn File>, Outline)> {
    let name = Numbered::Table.name(id);
    let file = open_needed(directory, &name)?;
    let outline = read_outline(file.size()?, |range| read_file(&*file, range, Waiting::Allowed));
    match outline.map_err(|error| unreadable(&name, error))? {
        Some(outline) if outline.id == id => Ok((file, outline)),
        _ => Err(damaged(&name, "has a damaged outline")),
    }
}

fn read_file(file: &dyn File, place: Range<u64>, waiting: Waiting) -> io::Result<Bytes> {
    let mut buffer = vec![0; (place.end - place.start) as usize];
    if waiting == Waiting::Allowed {
        file.read_at(&mut buffer, place.start)?;
    } else if !file.read_cached_at(&mut buffer, place.start) {
        return Err(io::ErrorKind::WouldBlock.into());
    }
    Ok(buffer.into())
}

/// `None` if the outline is damaged.
fn read_outline(
    size: u64,
    read: impl Fn(Range<u64>) -> io::Result<Bytes>,
) -> io::Result<Option<Outline>> {
    let Some(end) = size.checked_sub(8) else { return Ok(None) };
    let start = u64::from_le_bytes(read(end..size)?[..].try_into().expect("they are eight bytes"));
    if start > end {
        return Ok(None);
    }
    Ok(page::open(read(start..end)?, start).and_then(|outline| codec::decode(&outline).ok()))
}

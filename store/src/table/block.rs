//! A block: some entries in the order of their keys, which can be searched where they lie.
//!
//! The entries come first. Each is the length of its key (2 bytes), a tag (4), the key and the value.
//! The offset of each entry and that of their end follow (4 bytes each). Then come each key's head,
//! which is its 4 bytes after the prefix that all keys share, and that prefix. The block ends with the
//! length of the prefix (1) and the number of entries (4). All numbers are little-endian.
//!
//! A search compares heads, which lie together. So it touches few lines of the processor's cache. A block
//! of very few entries has neither heads nor a prefix.

use std::{cmp::Ordering, ops::Range};

use bytes::Bytes;
use kruh_types::compare::compare;

const HEADER_BYTES: usize = 6;
const OFFSET_BYTES: usize = 4;
const HEAD_BYTES: usize = 4;
const MIN_ENTRIES_FOR_HEADS: usize = 4;
/// The length of the prefix, and the number of entries.
const ENDING_BYTES: usize = 5;

/// A key's value, or its removal.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
    /// The size of the entry that this one hides in older tables, or zero if they have no value.
    pub replaced: u32,
}

impl<'a> Entry<'a> {
    pub fn plain(key: &'a [u8], value: &'a [u8]) -> Self {
        Self { key, value: Some(value), replaced: 0 }
    }

    pub fn size_of(key_bytes: usize, value_bytes: usize) -> usize {
        HEADER_BYTES + OFFSET_BYTES + HEAD_BYTES + key_bytes + value_bytes
    }

    pub fn size(self) -> usize {
        Self::size_of(self.key.len(), self.value.map_or(0, <[u8]>::len))
    }
}

/// Where an entry lies in its block, so that it is decoded only once.
#[derive(Clone, Copy, Default)]
pub(crate) struct Place {
    key_start: usize,
    value_start: usize,
    end: usize,
    tag: u32,
}

impl Place {
    /// The place of the entry that takes up `span` of `bytes`.
    #[inline]
    pub fn of(bytes: &[u8], Range { start, end }: Range<usize>) -> Self {
        let key_bytes = u16::from_le_bytes([bytes[start], bytes[start + 1]]);
        let key_start = start + HEADER_BYTES;
        Self {
            key_start,
            value_start: key_start + usize::from(key_bytes),
            end,
            tag: number_at(bytes, start + 2),
        }
    }

    #[inline]
    pub fn entry(self, bytes: &[u8]) -> Entry<'_> {
        let is_removal = self.tag & 1 == 1;
        let value = (!is_removal).then(|| &bytes[self.value_start..self.end]);
        Entry { key: &bytes[self.key_start..self.value_start], value, replaced: self.tag >> 1 }
    }
}

/// The bytes have passed their checksum, so their structure is trusted.
#[derive(Clone, Default)]
pub(crate) struct Block {
    bytes: Bytes,
    offsets_start: usize,
    prefix_start: usize,
    count: usize,
}

impl Block {
    pub fn new(bytes: Bytes) -> Self {
        let count = number_at(&bytes, bytes.len() - OFFSET_BYTES) as usize;
        let prefix_end = bytes.len() - ENDING_BYTES;
        let prefix_start = prefix_end - usize::from(bytes[prefix_end]);
        let heads = if count < MIN_ENTRIES_FOR_HEADS { 0 } else { count };
        let offsets_start = prefix_start - heads * HEAD_BYTES - (count + 1) * OFFSET_BYTES;
        Self { bytes, offsets_start, prefix_start, count }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn place(&self, number: usize) -> Place {
        Place::of(&self.bytes, self.span(number))
    }

    #[inline]
    fn span(&self, number: usize) -> Range<usize> {
        let offset = |number| number_at(&self.bytes, self.offsets_start + number * OFFSET_BYTES);
        offset(number) as usize..offset(number + 1) as usize
    }

    #[inline]
    fn heads(&self) -> &[[u8; HEAD_BYTES]] {
        let heads_start = self.offsets_start + (self.count + 1) * OFFSET_BYTES;
        self.bytes[heads_start..self.prefix_start].as_chunks().0
    }

    #[inline]
    pub fn key(&self, place: Place) -> &[u8] {
        &self.bytes[place.key_start..place.value_start]
    }

    #[inline]
    pub fn entry(&self, place: Place) -> Entry<'_> {
        place.entry(&self.bytes)
    }

    /// The value at `place`, without a copy.
    pub fn shared_value(&self, place: Place) -> Option<Bytes> {
        self.entry(place).value.map(|value| self.bytes.slice_ref(value))
    }

    /// The block's entry for a key, if it has one: a value, or `None` for a removal.
    pub fn find(&self, key: &[u8]) -> Option<Option<Bytes>> {
        let number = self.search(key, 0..self.count);
        let place = (number < self.count).then(|| self.place(number))?;
        (self.key(place) == key).then(|| self.shared_value(place))
    }

    /// Has the processor fetch what a search looks at first.
    pub fn warm_ending(&self) {
        warm(&self.bytes[self.offsets_start..]);
    }

    /// Has the processor fetch the block. A scan would otherwise wait for each entry in turn.
    pub fn warm_all(&self) {
        warm(&self.bytes);
    }

    /// Has the processor fetch the entry that is likeliest to have `key`.
    pub fn warm_entry(&self, key: &[u8]) {
        let prefix_bytes = self.bytes.len() - ENDING_BYTES - self.prefix_start;
        let head = head_of(key.get(prefix_bytes..).unwrap_or_default());
        let number = self.heads().partition_point(|other| u32::from_le_bytes(*other) < head);
        if number < self.count {
            warm(&self.bytes[self.span(number)]);
        }
    }

    /// The first entry in `among` whose key is at least `key`, or the end of `among`.
    pub fn search(&self, key: &[u8], among: Range<usize>) -> usize {
        let Range { start: mut low, end: mut high } = among;
        if self.count < MIN_ENTRIES_FOR_HEADS {
            return (low..high)
                .find(|&number| compare(self.key(self.place(number)), key).is_ge())
                .unwrap_or(high);
        }
        let prefix = &self.bytes[self.prefix_start..self.bytes.len() - ENDING_BYTES];
        let Some(rest) = key.strip_prefix(prefix) else {
            return if key < prefix { low } else { high };
        };
        let head = head_of(rest);
        let heads = self.heads();
        while low < high {
            let middle = (low + high) / 2;
            let order = u32::from_le_bytes(heads[middle]).cmp(&head);
            if order.then_with(|| compare(self.key(self.place(middle)), key)) == Ordering::Less {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        low
    }
}

/// Has the processor fetch the first lines of `bytes`. Nothing waits for them, so the misses of several calls overlap.
#[inline]
pub(crate) fn warm(bytes: &[u8]) {
    const LINE_BYTES: usize = 64;
    // The processor fetches the rest of a longer value by itself.
    const MAX_LINES: usize = 64;
    let start = &bytes[..bytes.len().min(MAX_LINES * LINE_BYTES)];
    let touched = start.iter().step_by(LINE_BYTES).chain(start.last());
    std::hint::black_box(touched.fold(0, |sum, byte| sum ^ byte));
}

/// The first bytes of `rest`, as a number that never falls while `rest` rises.
#[inline]
fn head_of(rest: &[u8]) -> u32 {
    match rest.first_chunk() {
        Some(head) => u32::from_be_bytes(*head),
        None => u32::from_be_bytes(std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0))),
    }
}

#[inline]
fn number_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..at + 4].try_into().expect("they are four bytes"))
}

/// Appends a block to a buffer, in which it must be the last thing.
#[derive(Default)]
pub(crate) struct BlockWriter {
    offsets: Vec<u32>,
    entry_bytes: usize,
    last_key: Range<usize>,
}

impl BlockWriter {
    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty()
    }

    pub fn size(&self) -> usize {
        self.entry_bytes + self.offsets.len() * (OFFSET_BYTES + HEAD_BYTES)
    }

    #[inline]
    pub fn push(&mut self, buffer: &mut Vec<u8>, entry: Entry) {
        let key_bytes = u16::try_from(entry.key.len()).expect("a batch takes no longer key");
        let tag = entry.replaced << 1 | u32::from(entry.value.is_none());
        let start = buffer.len();
        buffer.extend_from_slice(&key_bytes.to_le_bytes());
        buffer.extend_from_slice(&tag.to_le_bytes());
        buffer.extend_from_slice(entry.key);
        self.last_key = start + HEADER_BYTES..buffer.len();
        buffer.extend_from_slice(entry.value.unwrap_or_default());
        self.offsets.push(self.entry_bytes as u32);
        self.entry_bytes += buffer.len() - start;
    }

    pub fn last_key<'a>(&self, buffer: &'a [u8]) -> &'a [u8] {
        &buffer[self.last_key.clone()]
    }

    /// Ends the block, which must have an entry, and returns where it starts in the buffer.
    pub fn finish(&mut self, buffer: &mut Vec<u8>) -> usize {
        let start = buffer.len() - self.entry_bytes;
        let entry_bytes = std::mem::take(&mut self.entry_bytes);
        for offset in self.offsets.iter().chain([&(entry_bytes as u32)]) {
            buffer.extend_from_slice(&offset.to_le_bytes());
        }
        let has_heads = self.offsets.len() >= MIN_ENTRIES_FOR_HEADS;
        let prefix_bytes =
            if has_heads { self.write_heads(buffer, start..start + entry_bytes) } else { 0 };
        buffer.push(prefix_bytes);
        buffer.extend_from_slice(&(self.offsets.len() as u32).to_le_bytes());
        self.offsets.clear();
        start
    }

    /// Appends the heads and the prefix of the entries that lie at `entries`. Returns the prefix's length.
    fn write_heads(&self, buffer: &mut Vec<u8>, entries: Range<usize>) -> u8 {
        let key_at = |buffer: &[u8], offset: u32| {
            let place = Place::of(buffer, entries.start + offset as usize..entries.end);
            place.key_start..place.value_start
        };
        let first_key = key_at(buffer, 0);
        let pairs = buffer[first_key.clone()].iter().zip(self.last_key(buffer));
        let prefix_bytes =
            pairs.take(u8::MAX.into()).take_while(|(first, last)| first == last).count();
        for &offset in &self.offsets {
            let head = head_of(&buffer[key_at(buffer, offset)][prefix_bytes..]);
            buffer.extend_from_slice(&head.to_le_bytes());
        }
        buffer.extend_from_within(first_key.start..first_key.start + prefix_bytes);
        prefix_bytes as u8
    }
}

#[test]
fn a_search_finds_the_first_key_that_is_not_below_whatever_the_keys_share() {
    let endings: [&[u8]; 9] = [
        b"",
        b"\0",
        b"\0\0\0\0\0",
        b"a",
        b"abcd",
        b"abcd\0",
        b"abcde",
        b"b",
        b"\xff\xff\xff\xff\xff",
    ];
    for shared in [0, 3, 300] {
        let keys = endings.map(|ending| [&vec![b'p'; shared], ending].concat());
        let others = [vec![], vec![b'o'], vec![b'p'; shared / 2], vec![b'q']];
        for held in
            (0..keys.len()).flat_map(|start| (start..keys.len()).map(move |last| start..=last))
        {
            let (held, mut buffer, mut writer) = (&keys[held], Vec::new(), BlockWriter::default());
            held.iter().for_each(|key| writer.push(&mut buffer, Entry::plain(key, b"v")));
            writer.finish(&mut buffer);
            let block = Block::new(buffer.into());
            for key in keys.iter().chain(&others) {
                assert_eq!(
                    block.search(key, 0..held.len()),
                    held.partition_point(|own| own < key),
                    "{key:?} in {held:?}"
                );
            }
        }
    }
}

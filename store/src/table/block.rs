//! A block: some entries in the order of their keys, which can be searched where they lie.
//!
//! The entries come first. Each is the length of its key (2 bytes), a tag (4), the key and the value.
//! The offset of each entry and that of their end follow, and then the number of entries (4 bytes
//! each). All numbers are little-endian.

use std::ops::Range;

use bytes::Bytes;

const HEADER_BYTES: usize = 6;
const OFFSET_BYTES: usize = 4;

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
        HEADER_BYTES + OFFSET_BYTES + key_bytes + value_bytes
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

/// The bytes have passed their checksum, so their structure is trusted.
#[derive(Clone, Default)]
pub(crate) struct Block {
    bytes: Bytes,
    offsets_start: usize,
    count: usize,
}

impl Block {
    pub fn new(bytes: Bytes) -> Self {
        let count = number_at(&bytes, bytes.len() - OFFSET_BYTES) as usize;
        Self { offsets_start: bytes.len() - (count + 2) * OFFSET_BYTES, count, bytes }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn place(&self, number: usize) -> Place {
        let offset_at = self.offsets_start + number * OFFSET_BYTES;
        let start = number_at(&self.bytes, offset_at) as usize;
        let key_bytes = u16::from_le_bytes([self.bytes[start], self.bytes[start + 1]]);
        Place {
            key_start: start + HEADER_BYTES,
            value_start: start + HEADER_BYTES + usize::from(key_bytes),
            end: number_at(&self.bytes, offset_at + OFFSET_BYTES) as usize,
            tag: number_at(&self.bytes, start + 2),
        }
    }

    #[inline]
    pub fn key(&self, place: Place) -> &[u8] {
        &self.bytes[place.key_start..place.value_start]
    }

    #[inline]
    pub fn entry(&self, place: Place) -> Entry<'_> {
        let is_removal = place.tag & 1 == 1;
        let value = (!is_removal).then(|| &self.bytes[place.value_start..place.end]);
        Entry { key: self.key(place), value, replaced: place.tag >> 1 }
    }

    /// The value at `place`, without a copy.
    pub fn shared_value(&self, place: Place) -> Option<Bytes> {
        self.entry(place).value.map(|value| self.bytes.slice_ref(value))
    }

    /// The first entry in `among` whose key is at least `key`, or the end of `among`.
    pub fn search(&self, key: &[u8], among: Range<usize>) -> usize {
        let Range { start: mut low, end: mut high } = among;
        while low < high {
            let middle = (low + high) / 2;
            if self.key(self.place(middle)) < key {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        low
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
        self.entry_bytes + self.offsets.len() * OFFSET_BYTES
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

    /// Ends the block, and returns where it starts in the buffer.
    pub fn finish(&mut self, buffer: &mut Vec<u8>) -> usize {
        let start = buffer.len() - self.entry_bytes;
        let ending = [std::mem::take(&mut self.entry_bytes) as u32, self.offsets.len() as u32];
        for number in self.offsets.drain(..).chain(ending) {
            buffer.extend_from_slice(&number.to_le_bytes());
        }
        start
    }
}

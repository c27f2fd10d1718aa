//! Entries in the order of their keys, and the first of them within a count and a size.

use std::collections::BTreeMap;

use bytes::Bytes;
use kruh_proto::select::{Entry, Window};

/// What an entry takes besides its bytes: its place in the tree, and two allocations.
const ENTRY_BYTES: usize = 96;

#[derive(Default)]
pub(super) struct Shelf {
    entries: BTreeMap<Box<[u8]>, Box<[u8]>>,
    bytes: usize,
}

pub(super) struct Sorter {
    pub shelf: Shelf,
    /// It narrows as entries are turned away.
    pub window: Window,
    most_bytes: usize,
    /// Entries were turned away for lack of room.
    pub is_short: bool,
}

impl Shelf {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.entries.get(key).map(|row| &**row)
    }

    pub fn insert(&mut self, key: &[u8], row: &[u8]) {
        self.bytes += footprint(key, row);
        if let Some(replaced) = self.entries.insert(key.into(), row.into()) {
            self.bytes -= footprint(key, &replaced);
        }
    }

    pub fn first_key(&self) -> Option<&[u8]> {
        self.entries.first_key_value().map(|(key, _)| &**key)
    }

    pub fn pop_first(&mut self) -> Option<Entry> {
        self.entries.pop_first().map(|entry| self.remove(entry))
    }

    fn pop_last(&mut self) -> Option<Entry> {
        self.entries.pop_last().map(|entry| self.remove(entry))
    }

    fn remove(&mut self, (key, row): (Box<[u8]>, Box<[u8]>)) -> Entry {
        self.bytes -= footprint(&key, &row);
        Entry { key: key.into(), row: row.into() }
    }
}

fn footprint(key: &[u8], row: &[u8]) -> usize {
    ENTRY_BYTES + key.len() + row.len()
}

impl Sorter {
    pub fn new(window: Window, most_bytes: usize) -> Self {
        Self { shelf: Shelf::default(), window, most_bytes, is_short: false }
    }

    pub fn wants(&self, key: &[u8]) -> bool {
        let Window { after, before, .. } = &self.window;
        after.as_ref().is_none_or(|after| key > after)
            && before.as_ref().is_none_or(|before| key < before)
    }

    /// Takes an entry that it [wants](Self::wants). It keeps one however large.
    pub fn insert(&mut self, entry: &Entry) {
        self.shelf.insert(&entry.key, &entry.row);
        while self.shelf.len() > 1 {
            let has_too_many = self.window.rows.is_some_and(|rows| self.shelf.len() as u64 > rows);
            if !has_too_many && self.shelf.bytes <= self.most_bytes {
                break;
            }
            self.is_short |= !has_too_many;
            self.window.before = self.shelf.pop_last().map(|last| last.key);
        }
    }

    /// Makes room for the entries behind `after`.
    pub fn reopen(&mut self, after: Option<Bytes>, rows: Option<u64>) {
        self.window = Window { after, before: None, rows };
    }
}

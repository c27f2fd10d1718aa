//! Rows in the order of their keys, and the first of them within a count and a size.

use std::collections::BTreeMap;

use bytes::Bytes;
use kruh_messages::engine::{KeyedRow, Window};

/// What a row takes besides its bytes: its place in the tree, and two allocations.
const ROW_BYTES: usize = 96;

#[derive(Default)]
pub(crate) struct SortedBuffer {
    rows: BTreeMap<Box<[u8]>, Box<[u8]>>,
    bytes: usize,
}

pub(crate) struct Sorter {
    pub buffer: SortedBuffer,
    /// The window narrows as rows are turned away.
    pub window: Window,
    max_bytes: usize,
    /// Rows were turned away for lack of room.
    pub has_dropped_rows: bool,
}

impl SortedBuffer {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn rows(&self) -> impl Iterator<Item = &[u8]> {
        self.rows.values().map(|row| &**row)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.rows.get(key).map(|row| &**row)
    }

    pub fn insert(&mut self, key: &[u8], row: &[u8]) {
        self.bytes += footprint(key, row);
        if let Some(replaced) = self.rows.insert(key.into(), row.into()) {
            self.bytes -= footprint(key, &replaced);
        }
    }

    pub fn first_key(&self) -> Option<&[u8]> {
        self.rows.first_key_value().map(|(key, _)| &**key)
    }

    pub fn pop_first(&mut self) -> Option<KeyedRow> {
        self.rows.pop_first().map(|keyed| self.remove(keyed))
    }

    fn pop_last(&mut self) -> Option<KeyedRow> {
        self.rows.pop_last().map(|keyed| self.remove(keyed))
    }

    fn remove(&mut self, (key, row): (Box<[u8]>, Box<[u8]>)) -> KeyedRow {
        self.bytes -= footprint(&key, &row);
        KeyedRow { key: key.into(), row: row.into() }
    }
}

fn footprint(key: &[u8], row: &[u8]) -> usize {
    ROW_BYTES + key.len() + row.len()
}

impl Sorter {
    pub fn new(window: Window, max_bytes: usize) -> Self {
        Self { buffer: SortedBuffer::default(), window, max_bytes, has_dropped_rows: false }
    }

    pub fn wants(&self, key: &[u8]) -> bool {
        let Window { after, before, .. } = &self.window;
        after.as_ref().is_none_or(|after| key > after)
            && before.as_ref().is_none_or(|before| key < before)
    }

    /// Whether it wants no key that starts with `start`.
    pub fn is_past(&self, start: &[u8]) -> bool {
        self.window.before.as_ref().is_some_and(|before| start > before)
    }

    /// Takes a row that it [wants](Self::wants). The sorter keeps one row however large.
    pub fn insert(&mut self, key: &[u8], row: &[u8]) {
        self.buffer.insert(key, row);
        while self.buffer.len() > 1 {
            let has_too_many = self.window.rows.is_some_and(|rows| self.buffer.len() as u64 > rows);
            if !has_too_many && self.buffer.bytes <= self.max_bytes {
                break;
            }
            self.has_dropped_rows |= !has_too_many;
            self.window.before = self.buffer.pop_last().map(|last| last.key);
        }
    }

    /// Makes room for the rows behind `after`.
    pub fn reopen(&mut self, after: Option<Bytes>, rows: Option<u64>) {
        self.window = Window { after, before: None, rows };
        self.has_dropped_rows = false;
    }
}

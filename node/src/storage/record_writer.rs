//! Turns changes of records into changes of the store's spaces. The digests are left to the caller.

use std::io;

use kruh_messages::{Record, Stamp};
use kruh_proto::{Id, Prefix, RecordKey, codec::Short};
use kruh_store::{Batch, Space};

use super::{
    Snapshot, Stored,
    layout::{self, ROWS, SMALL_VALUE_BYTES, STAMPS, TYPICAL_BYTES, VALUES},
};

/// The writer reads its own changes.
pub(crate) struct RecordWriter {
    pub(super) base: Snapshot,
    pub(super) batch: Batch,
    /// The start of the row that is being written.
    scratch: Vec<u8>,
}

impl RecordWriter {
    pub fn new(base: Snapshot) -> Self {
        Self { base, batch: Batch::default(), scratch: Vec::new() }
    }

    pub fn into_batch(self) -> Batch {
        self.batch
    }

    pub fn reserve(&mut self, records: usize, bytes: usize) {
        // Large values are not copied into the batch.
        let row_bytes = bytes.min(records * SMALL_VALUE_BYTES) + records * TYPICAL_BYTES;
        self.batch.reserve(ROWS, records, row_bytes);
        self.batch.reserve(STAMPS, records, records * 2 * TYPICAL_BYTES);
    }

    pub fn stamp(&self, position: Id, key: &RecordKey) -> io::Result<Option<Stamp>> {
        self.read(STAMPS, &layout::stamp(position, key), Stamp::from_stored)
    }

    /// [`Self::stamp`] for a key that the base lacks.
    pub fn written_stamp(&self, position: Id, key: &RecordKey) -> io::Result<Option<Stamp>> {
        let written = self.batch.get(STAMPS, &layout::stamp(position, key));
        written.flatten().map(Stamp::from_stored).transpose()
    }

    /// `old` must be what [`Self::stamp`] gives. After an error nothing has changed.
    pub fn write(
        &mut self,
        position: Id,
        key: &RecordKey,
        old: Option<Stamp>,
        new: Option<&Record>,
    ) -> io::Result<()> {
        let mut old_row_bytes = None;
        match old.and_then(|old| old.value_bytes).map(|bytes| bytes as usize) {
            Some(bytes) if bytes > SMALL_VALUE_BYTES => {
                self.remove_large_value(key, bytes)?;
                old_row_bytes = Some(TYPICAL_BYTES);
            }
            Some(bytes) => old_row_bytes = Some(TYPICAL_BYTES + bytes),
            None => {}
        }
        let stamp = new.map(|record| Short::of(&record.stamp().to_form()));
        self.batch.set(
            STAMPS,
            &layout::stamp(position, key),
            stamp.as_deref(),
            old.map(|_| TYPICAL_BYTES / 2),
        );

        let small_value = new.and_then(|record| self.start_row(position, record));
        let has_row = small_value.is_some();
        let was_tombstone = old.is_some() && old_row_bytes.is_none();
        let is_tombstone = new.is_some() && !has_row;
        if let Some(small_value) = small_value {
            self.batch.set_joined(ROWS, key.bytes(), [&self.scratch, small_value], old_row_bytes);
        } else if old_row_bytes.is_some() {
            self.batch.set(ROWS, key.bytes(), None, old_row_bytes);
        }
        if is_tombstone != was_tombstone && key.is_users() {
            let entry = is_tombstone.then_some(&[][..]);
            self.batch.set(
                ROWS,
                &layout::tombstone(key.bytes()),
                entry,
                was_tombstone.then_some(0),
            );
        }
        Ok(())
    }

    /// Removes the records that the base has in `part`, which this writer must not have changed.
    pub fn remove_all(&mut self, part: Prefix) -> io::Result<()> {
        for entry in self.base.stamps(part.span(), None) {
            let (position, key, stamp) = entry?;
            self.write(position, &key, Some(stamp), None)?;
        }
        Ok(())
    }

    /// The rest of the record's row, or `None` for a tombstone. A large value is written here.
    fn start_row<'a>(&mut self, position: Id, record: &'a Record) -> Option<&'a [u8]> {
        let value = record.content.value()?;
        let number = (value.len() > SMALL_VALUE_BYTES).then(|| self.base.next_value_number());
        layout::write_row_start(
            &mut self.scratch,
            position,
            &(record.rank.to_form(), record.expires_ms, number),
        );
        let Some(number) = number else { return Some(value) };
        self.batch.insert_large(VALUES, &layout::value(number), value.clone());
        Some(&[])
    }

    fn remove_large_value(&mut self, key: &RecordKey, bytes: usize) -> io::Result<()> {
        let header = self.read(ROWS, key.bytes(), |row| Ok(layout::parse_row(row)?.0))?;
        if let (_, _, Some(number)) = header.ok_or_else(|| layout::damaged("a row is missing"))? {
            self.batch.set(VALUES, &layout::value(number), None, Some(bytes));
        }
        Ok(())
    }

    fn read<T>(
        &self,
        space: Space,
        key: &[u8],
        parse: impl Fn(&[u8]) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        match self.batch.get(space, key) {
            Some(changed) => changed.map(parse).transpose(),
            None => self.base.view.get(space, key)?.as_deref().map(parse).transpose(),
        }
    }
}

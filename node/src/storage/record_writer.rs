//! Turns changes of records into changes of the store's spaces. The digests are left to the caller.

use std::io;

use bytes::Bytes;
use kruh_messages::{Record, Stamp};
use kruh_proto::{Id, Prefix, RecordKey};
use kruh_store::{Batch, Space};

use super::{
    Snapshot, Stored,
    layout::{self, ROWS, SMALL_VALUE_BYTES, STAMPS, TYPICAL_BYTES, VALUES},
};

/// The writer reads its own changes.
pub(crate) struct RecordWriter {
    pub(super) base: Snapshot,
    pub(super) batch: Batch,
}

impl RecordWriter {
    pub fn new(base: Snapshot) -> Self {
        Self { base, batch: Batch::default() }
    }

    pub fn into_batch(self) -> Batch {
        self.batch
    }

    pub fn stamp(&self, position: Id, key: &RecordKey) -> io::Result<Option<Stamp>> {
        self.read(STAMPS, &layout::stamp(position, key))?
            .map(|stamp| Stamp::from_stored(&stamp))
            .transpose()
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
        let stamp = new.map(|record| record.stamp().to_stored());
        self.batch.set(STAMPS, layout::stamp(position, key), stamp, old.map(|_| TYPICAL_BYTES / 2));

        let row = new.and_then(|record| self.row(position, record));
        let was_tombstone = old.is_some() && old_row_bytes.is_none();
        let is_tombstone = new.is_some() && row.is_none();
        if row.is_some() || old_row_bytes.is_some() {
            self.batch.set(ROWS, key.bytes().to_vec(), row, old_row_bytes);
        }
        if is_tombstone != was_tombstone {
            let entry = is_tombstone.then(Bytes::new);
            self.batch.set(ROWS, layout::tombstone(key.bytes()), entry, was_tombstone.then_some(0));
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

    /// The row for a record that has a value. A large value is written here.
    fn row(&mut self, position: Id, record: &Record) -> Option<Bytes> {
        let value = record.content.value()?;
        let rank = record.rank.to_form();
        if value.len() <= SMALL_VALUE_BYTES {
            return Some(layout::row(position, &(rank, record.expires_ms, None), value));
        }
        let number = self.base.next_value_number();
        self.batch.set(VALUES, layout::value(number), Some(value.clone()), None);
        Some(layout::row(position, &(rank, record.expires_ms, Some(number)), &[]))
    }

    fn remove_large_value(&mut self, key: &RecordKey, bytes: usize) -> io::Result<()> {
        let row =
            self.read(ROWS, key.bytes())?.ok_or_else(|| layout::damaged("a row is missing"))?;
        let ((_, _, number), _) = layout::parse_row(&row)?;
        if let Some(number) = number {
            self.batch.set(VALUES, layout::value(number), None, Some(bytes));
        }
        Ok(())
    }

    fn read(&self, space: Space, key: &[u8]) -> io::Result<Option<Bytes>> {
        match self.batch.get(space, key) {
            Some(changed) => Ok(changed.clone()),
            None => self.base.view.get(space, key),
        }
    }
}

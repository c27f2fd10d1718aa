//! Gathers fetched rows into a page, in order.

use bytes::BytesMut;
use kruh_messages::engine::{Fetched, Window};
use kruh_proto::{Error, Key, Place, Scalar, query::Row};
use kruh_sql::plan::Order;

use super::reader::IndexReader;
use crate::engine::operators::{Sorter, record};

pub(crate) struct Gathering {
    pub order: Order,
    pub sorter: Sorter,
    buffer: BytesMut,
}

impl Gathering {
    pub fn new(reader: &IndexReader, max_bytes: usize) -> Self {
        let (order, first_rows) = reader.leading();
        // A statement may sort by more terms, so it needs the rows that tie with the last one too.
        let rows = first_rows.filter(|_| reader.physical.plan.returns_records);
        let sorter = Sorter::new(Window { rows, ..Window::default() }, max_bytes);
        Self { order, sorter, buffer: BytesMut::new() }
    }

    /// Gives what the row is sorted by, if it passes the filter. No key may be offered twice.
    pub fn offer(&mut self, key: &Key, mut fetched: Fetched) -> Option<Scalar> {
        let (version, sorted_by) = fetched.found.take()?;
        let value = fetched.value.take()?;
        let place = Place { value: sorted_by, key: key.bytes().clone() };
        let sort_key = self.order.sort_key(&place);
        let row = Row { place, value, version, expires_ms: fetched.expires_ms };
        if self.sorter.wants(&sort_key) {
            self.sorter.insert(&sort_key, &record::pack(&row, &row.place.value, &mut self.buffer));
        }
        Some(row.place.value)
    }

    /// The rows in order, and whether any were left out for lack of room.
    pub fn finish(&mut self) -> Result<(Vec<Row>, bool), Error> {
        let limit = self.sorter.window.rows.unwrap_or(u64::MAX);
        let mut rows = Vec::new();
        while (rows.len() as u64) < limit
            && let Some(keyed) = self.sorter.buffer.pop_first()
        {
            rows.push(record::unpack(keyed.row)?);
        }
        let has_dropped_rows = self.sorter.has_dropped_rows && (rows.len() as u64) < limit;
        Ok((rows, has_dropped_rows))
    }
}

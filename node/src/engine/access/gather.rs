//! Gathers fetched rows into a page, each once and by the value that it has now.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};
use kruh_messages::engine::{Fetched, Window};
use kruh_proto::{Error, Key, Place, Scalar, query::Row};
use kruh_sql::plan::Order;

use super::{
    reader::IndexReader,
    returned::{Returned, Sighting},
};
use crate::engine::operators::{Sorter, record};

pub(crate) struct Gathering {
    pub order: Order,
    pub sorter: Sorter,
    pub returned: Returned,
    /// Each row that has been offered to the sorter, by its key.
    pub sightings: BTreeMap<Bytes, Sighting>,
    buffer: BytesMut,
}

impl Gathering {
    pub fn new(reader: &IndexReader, max_bytes: usize, returned: Returned) -> Self {
        let (order, first_rows) = reader.leading();
        // A statement may sort by more terms, so it needs the rows that tie with the last one too.
        let rows = first_rows.filter(|_| reader.physical.plan.returns_records);
        let sorter = Sorter::new(Window { rows, ..Window::default() }, max_bytes);
        Self { order, sorter, returned, sightings: BTreeMap::new(), buffer: BytesMut::new() }
    }

    /// Gives what the row is sorted by, if the row is new and passes the filter.
    pub fn offer(&mut self, key: &Key, mut fetched: Fetched) -> Option<Scalar> {
        let (rank, sorted_by) = fetched.found.take()?;
        let value = fetched.value.take()?;
        let key = key.bytes();
        if self.returned.has_key(key) || self.sightings.contains_key(key) {
            return None;
        }
        self.sightings.insert(key.clone(), Sighting::new(&fetched, rank));
        let place = Place { value: sorted_by, key: key.clone() };
        let sort_key = self.order.sort_key(&place);
        let row = Row { place, value, version: rank.version, expires_ms: fetched.expires_ms };
        if self.sorter.wants(&sort_key) {
            self.sorter
                .insert(&sort_key, &record::pack(&row, &row.place.value, true, &mut self.buffer));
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

//! Gathers fetched rows into a page, each once and by the value that it has now.

use std::collections::BTreeMap;

use bytes::Bytes;
use kruh_proto::{
    Key, Scalar,
    query::{Fetched, Place, Row, Sort},
};

use super::{
    best::Best,
    returned::{Returned, Sighting},
    runs::counts,
};

pub(super) struct Gathering<'a> {
    pub sort: &'a Sort,
    pub best: Best<Row>,
    /// Rows whose value is null count too.
    pub takes_nulls: bool,
    pub returned: Returned,
    /// Each row that has been offered to `best`, by its key.
    pub sightings: BTreeMap<Bytes, Sighting>,
}

impl<'a> Gathering<'a> {
    pub fn new(sort: &'a Sort, most_bytes: usize, returned: Returned) -> Self {
        let best = Best::new(sort.order, sort.limit, most_bytes);
        Self { sort, best, takes_nulls: false, returned, sightings: BTreeMap::new() }
    }

    /// Gives the row's value, if the row is new and can be part of the answer.
    pub fn offer(&mut self, key: &Key, mut fetched: Fetched) -> Option<Scalar> {
        let (rank, sorted_by) = fetched.found.take()?;
        let value = fetched.value.take()?;
        let (sort, key) = (self.sort, key.bytes());
        let place = Place { value: sorted_by.clone(), key: key.clone() };
        let is_wanted = counts(sort, &sorted_by) || (self.takes_nulls && sorted_by == Scalar::Null);
        let is_ahead =
            sort.after.as_ref().is_none_or(|after| sort.order.compare(&place, after).is_gt());
        if !is_wanted || !is_ahead || self.returned.has_key(key) || self.sightings.contains_key(key)
        {
            return None;
        }
        self.sightings.insert(key.clone(), Sighting::new(&fetched, rank));
        self.best.offer(Row {
            place,
            value,
            version: rank.version,
            expires_ms: fetched.expires_ms,
        });
        Some(sorted_by)
    }

    /// The rows in order, and whether any were left out for lack of room.
    pub fn finish(&mut self) -> (Vec<Row>, bool) {
        self.best.trim();
        (std::mem::take(&mut self.best.items), self.best.is_short)
    }
}

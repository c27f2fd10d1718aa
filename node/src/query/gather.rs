//! Gathers fetched rows into a page, so that none comes twice.
//!
//! A row that is rewritten during a query may move ahead of it in an index. Keeping all the keys
//! that were returned would grow without bound. So a row is left out if it was written during the
//! query, which its version tells for certain, and a Bloom filter says that it may have come before.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kruh_proto::{
    Error, Key, Prefix, Rank, Scalar, Version,
    query::{Fetched, Place, Row, Sort},
};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{best::Best, runs::counts};

/// After 25,000 rows, one in sixty of those that are being rewritten is left out for nothing.
const FILTER_BYTES: usize = 32 << 10;
const FILTER_HASHES: u64 = 3;

/// What a query remembers of its earlier pages.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Returned {
    /// Each shard's last version, as of when the query first came to it.
    versions: BTreeMap<Prefix, Version>,
    filter: Vec<u8>,
}

pub(super) struct Gathering<'a> {
    pub sort: &'a Sort,
    pub best: Best<Row>,
    /// Rows whose value is null count too.
    pub takes_nulls: bool,
    returned: Returned,
    keys: BTreeSet<Bytes>,
}

impl<'a> Gathering<'a> {
    pub fn new(sort: &'a Sort, most_bytes: usize, returned: Returned) -> Self {
        let best = Best::new(sort.order, sort.limit, most_bytes);
        Self { sort, best, takes_nulls: false, returned, keys: BTreeSet::new() }
    }

    /// Gives the row's value, if the row can be part of the answer.
    pub fn offer(&mut self, key: &Key, fetched: Fetched) -> Result<Option<Scalar>, Error> {
        let Fetched {
            shard,
            issued,
            found: Some((rank, sorted_by)),
            value: Some(value),
            expires_ms,
        } = fetched
        else {
            return Ok(None);
        };
        let (sort, place) = (self.sort, Place { value: sorted_by, key: key.bytes().clone() });
        let is_wanted = (counts(sort, &place.value)
            || (self.takes_nulls && place.value == Scalar::Null))
            && sort.after.as_ref().is_none_or(|after| sort.order.compare(&place, after).is_gt());
        if !is_wanted
            || self.returned.has(&place.key, shard, rank)?
            || !self.keys.insert(place.key.clone())
        {
            return Ok(None);
        }
        self.returned.versions.entry(shard).or_insert(issued);
        let sorted_by = place.value.clone();
        self.best.offer(Row { place, value, version: rank.version, expires_ms });
        Ok(Some(sorted_by))
    }

    /// The rows in order, and whether any were left out for lack of room.
    pub fn finish(&mut self) -> (Vec<Row>, bool) {
        self.best.trim();
        (std::mem::take(&mut self.best.items), self.best.is_short)
    }

    pub fn remember(mut self, rows: &[Row]) -> Returned {
        self.returned.filter.resize(FILTER_BYTES, 0);
        for (byte, bit) in rows.iter().flat_map(|row| bits(&row.place.key)) {
            self.returned.filter[byte] |= bit;
        }
        self.returned
    }
}

impl Returned {
    fn has(&self, key: &[u8], shard: Prefix, rank: Rank) -> Result<bool, Error> {
        if !bits(key).all(|(byte, bit)| self.filter.get(byte).is_some_and(|byte| byte & bit != 0)) {
            return Ok(false);
        }
        match shard.ancestors().chain([shard]).filter_map(|shard| self.versions.get(&shard)).min() {
            Some(&first) if rank.version > first => Ok(true),
            // A later keeper has chosen it again. It may be a write that was in doubt until then.
            Some(&first) if Version::new(rank.accepted, 0) > first => Err(Error::unavailable(
                "a shard changed its keeper half-way through the query; run it again",
            )),
            _ => Ok(false),
        }
    }
}

fn bits(key: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let hashes = (0..FILTER_HASHES).map(|seed| xxh3_64_with_seed(key, seed) as usize);
    hashes.map(|hash| (hash / 8 % FILTER_BYTES, 1 << (hash % 8)))
}

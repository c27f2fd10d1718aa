//! An external merge sort of entries by their keys, and the search of its result. Equal keys keep their order.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range, sync::Arc};

use kruh_types::Error;

use super::{
    resources::{Lease, Resources},
    spool::{Reader, Spool},
};

/// A sort keeps at most one in so many parts of the budget in memory.
const BUDGET_PARTS: usize = 4;
/// So many runs are merged at a time.
const FAN_IN: usize = 32;
/// A search reads on from a mark, and those lie this far apart in memory, and in a file.
const MARK_BYTES: [u64; 2] = [256, 4 << 10];
/// A mark needs only so much of its key.
const MARKED_KEY_BYTES: usize = 24;
const ENTRIES_BETWEEN_CHECKS: u64 = 1 << 12;

pub(super) struct Sorter {
    lease: Lease,
    /// The keys and values that are in no run yet, and where each entry lies in that.
    bytes: Vec<u8>,
    places: Vec<Place>,
    spool: Spool,
    runs: Vec<Range<u64>>,
}

struct Place {
    start: usize,
    key_bytes: u32,
    value_bytes: u32,
}

/// Entries in the order of their keys.
pub(super) struct Sorted {
    pub spool: Spool,
    /// Some entries' offsets, each with its key, or with enough of that to follow the mark before.
    marks: Vec<(Box<[u8]>, u64)>,
    last_key: Vec<u8>,
}

impl Place {
    fn entry<'a>(&self, bytes: &'a [u8]) -> (&'a [u8], &'a [u8]) {
        let (key, rest) = bytes[self.start..].split_at(self.key_bytes as usize);
        (key, &rest[..self.value_bytes as usize])
    }
}

impl Sorter {
    pub fn new(resources: &Arc<dyn Resources>) -> Self {
        let lease = Lease::new(resources, BUDGET_PARTS);
        Self {
            lease,
            bytes: Vec::new(),
            places: Vec::new(),
            spool: Spool::new(resources),
            runs: Vec::new(),
        }
    }

    pub fn push(&mut self, key: &[u8], value: &[u8]) -> Result<(), Error> {
        self.places.push(Place {
            start: self.bytes.len(),
            key_bytes: key.len() as u32,
            value_bytes: value.len() as u32,
        });
        self.bytes.extend_from_slice(key);
        self.bytes.extend_from_slice(value);
        if !self.lease.covers(self.bytes.len() + size_of_val(&self.places[..])) {
            self.write_run()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Sorted, Error> {
        let resources = self.lease.resources.clone();
        let mut sorted =
            Sorted { spool: Spool::new(&resources), marks: Vec::new(), last_key: Vec::new() };
        if self.runs.is_empty() {
            for place in in_order(&mut self.places, &self.bytes) {
                let (key, value) = place.entry(&self.bytes);
                sorted.push(key, value)?;
            }
            return Ok(sorted);
        }
        self.write_run()?;
        let Self { mut spool, mut runs, .. } = self;
        while runs.len() > FAN_IN {
            let mut longer = Spool::new(&resources);
            for some in std::mem::take(&mut runs).chunks(FAN_IN) {
                let start = longer.bytes();
                merge(&spool, some, &*resources, |key, value| longer.push(key, value))?;
                runs.push(start..longer.bytes());
            }
            spool = longer;
        }
        merge(&spool, &runs, &*resources, |key, value| sorted.push(key, value))?;
        Ok(sorted)
    }

    fn write_run(&mut self) -> Result<(), Error> {
        let start = self.spool.bytes();
        let (bytes, mut places) =
            (std::mem::take(&mut self.bytes), std::mem::take(&mut self.places));
        for place in in_order(&mut places, &bytes) {
            let (key, value) = place.entry(&bytes);
            self.spool.push(key, value)?;
        }
        self.runs.push(start..self.spool.bytes());
        self.lease.clear();
        Ok(())
    }
}

fn in_order<'a>(places: &'a mut [Place], bytes: &[u8]) -> &'a [Place] {
    places.sort_unstable_by_key(|place| (place.entry(bytes).0, place.start));
    places
}

fn merge(
    spool: &Spool,
    runs: &[Range<u64>],
    resources: &dyn Resources,
    mut take: impl FnMut(&[u8], &[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut readers: Vec<_> = runs.iter().map(|run| spool.reader_of(run.clone())).collect();
    let mut head_of = |run: usize| {
        let entry = readers[run].next_entry()?;
        Ok::<_, Error>(entry.map(|(key, value)| Reverse((key.to_vec(), run, value.to_vec()))))
    };
    let mut heads = BinaryHeap::new();
    for run in 0..runs.len() {
        heads.extend(head_of(run)?);
    }
    let mut entries = 0_u64;
    while let Some(Reverse((key, run, value))) = heads.pop() {
        take(&key, &value)?;
        heads.extend(head_of(run)?);
        entries += 1;
        if entries.is_multiple_of(ENTRIES_BETWEEN_CHECKS) {
            resources.check()?;
        }
    }
    Ok(())
}

impl Sorted {
    /// Has all the entries with this key, and some around them.
    pub fn near(&self, key: &[u8]) -> Reader<'_> {
        let next = self.marks.partition_point(|(marked, _)| **marked <= *key);
        let start = next.checked_sub(1).map_or(0, |mark| self.marks[mark].1);
        self.spool.reader_of(
            start..self.marks.get(next).map_or(self.spool.bytes(), |(_, offset)| *offset),
        )
    }

    /// A mark lies only where the key changes, so all of a key's entries are between the same two.
    fn push(&mut self, key: &[u8], value: &[u8]) -> Result<(), Error> {
        if key != self.last_key {
            let since_mark =
                self.spool.bytes() - self.marks.last().map_or(0, |(_, offset)| *offset);
            let shared =
                key.iter().zip(&self.last_key).take_while(|(own, last)| own == last).count();
            let marked = &key[..key.len().min(shared + 1)];
            // Long marks are put further apart, so that all of them stay a small part of the entries.
            let distance = MARK_BYTES[usize::from(!self.spool.is_in_memory())];
            if since_mark >= distance * marked.len().div_ceil(MARKED_KEY_BYTES) as u64 {
                self.marks.push((marked.into(), self.spool.bytes()));
            }
            key.clone_into(&mut self.last_key);
        }
        self.spool.push(key, value)
    }
}

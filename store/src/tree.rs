//! How the tables of one space lie on top of each other.
//!
//! A slice is the part of a table that is still in use. A run is some slices that do not overlap, and a
//! stack is some runs, with the oldest at the bottom. The topmost entry for a key is the one that counts.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use kruh_types::compare::compare;

use crate::{
    SPACES,
    table::{Table, Totals},
};

#[derive(Clone)]
pub(crate) struct Slice {
    pub table: Arc<Table>,
    pub keys: Range<Bytes>,
}

impl Slice {
    pub fn whole(table: Arc<Table>) -> Self {
        Self { keys: table.first_key.clone()..successor(table.last_key()), table }
    }

    pub fn totals(&self) -> Totals {
        self.totals_within(&self.keys)
    }

    fn totals_within(&self, keys: &Range<Bytes>) -> Totals {
        let Range { start, end } = &self.keys;
        self.table.totals(&start.max(&keys.start)[..]..&end.min(&keys.end)[..])
    }
}

/// The first key after `key`.
pub(crate) fn successor(key: &[u8]) -> Bytes {
    [key, &[0]].concat().into()
}

/// Slices in the order of their keys.
#[derive(Clone)]
pub(crate) struct Run(pub Arc<[Slice]>);

impl Run {
    pub fn of(tables: Vec<Arc<Table>>) -> Self {
        Self(tables.into_iter().map(Slice::whole).collect())
    }

    pub fn table_at(&self, key: &[u8]) -> Option<&Table> {
        let slice =
            self.0.get(self.0.partition_point(|slice| compare(&slice.keys.end, key).is_le()))?;
        compare(&slice.keys.start, key).is_le().then_some(&slice.table)
    }

    pub fn within(&self, keys: &Range<Bytes>) -> &[Slice] {
        &self.0[overlapping(&self.0, keys)]
    }

    pub fn totals_within(&self, keys: &Range<Bytes>) -> Totals {
        let each = self.within(keys).iter().map(|slice| slice.totals_within(keys));
        each.fold(Totals::default(), |sum, totals| sum + totals)
    }

    /// The run's one table, if that is in memory.
    pub fn memory_table(&self) -> Option<&Arc<Table>> {
        Some(&self.0.first()?.table).filter(|table| table.in_memory().is_some())
    }
}

/// The places of those of a run's slices that overlap `keys`.
pub(crate) fn overlapping(slices: &[Slice], keys: &Range<Bytes>) -> Range<usize> {
    let first = slices.partition_point(|slice| slice.keys.end <= keys.start);
    first..slices.partition_point(|slice| slice.keys.start < keys.end).max(first)
}

/// Runs from the oldest to the newest.
#[derive(Clone, Default)]
pub(crate) struct Stack(pub Vec<Run>);

/// A stack for each space.
pub(crate) type Layer = [Stack; SPACES];

impl Stack {
    /// Drops the slices onto each other, oldest first. Each falls until it meets one that it overlaps,
    /// so keys that only grow reach the bottom without a merge.
    pub fn pile(slices: impl IntoIterator<Item = Slice>) -> Self {
        let mut runs: Vec<Vec<Slice>> = Vec::new();
        for slice in slices {
            let beneath = runs.iter().rposition(|run| !overlapping(run, &slice.keys).is_empty());
            let height = beneath.map_or(0, |beneath| beneath + 1);
            if height == runs.len() {
                runs.push(Vec::new());
            }
            let place = overlapping(&runs[height], &slice.keys).start;
            runs[height].insert(place, slice);
        }
        Self(runs.into_iter().map(|slices| Run(slices.into())).collect())
    }

    /// From the bottom up.
    pub fn slices(&self) -> impl Iterator<Item = &Slice> {
        self.0.iter().flat_map(|run| run.0.iter())
    }

    /// From the first key to just past the last.
    pub fn keys(&self) -> Range<Bytes> {
        let start = self.0.iter().filter_map(|run| Some(&run.0.first()?.keys.start)).min();
        let end = self.0.iter().filter_map(|run| Some(&run.0.last()?.keys.end)).max();
        start.cloned().unwrap_or_default()..end.cloned().unwrap_or_default()
    }

    /// All slices from the bottom up, with `merged` in place of what the runs at `heights` had of `keys`.
    pub fn replace(&self, heights: Range<usize>, keys: &Range<Bytes>, merged: &Run) -> Vec<Slice> {
        let mut slices = Vec::new();
        for (height, run) in self.0.iter().enumerate() {
            if height == heights.start {
                slices.extend_from_slice(&merged.0);
            }
            if !heights.contains(&height) {
                slices.extend_from_slice(&run.0);
                continue;
            }
            for Slice { table, keys: Range { start, end } } in run.0.iter() {
                let before = start.clone()..end.min(&keys.start).clone();
                let after = start.max(&keys.end).clone()..end.clone();
                for keys in [before, after].into_iter().filter(|keys| !keys.is_empty()) {
                    slices.push(Slice { table: table.clone(), keys });
                }
            }
        }
        slices
    }
}

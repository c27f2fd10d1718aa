//! Which merge is worth doing next, as a pure function of a stack.
//!
//! A column is the keys from the start of one slice to that of the next in its run. Each rule weighs
//! one column, so a merge rewrites only the part of the keys that calls for it.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use bytes::Bytes;

use crate::{
    table::Totals,
    tree::{Slice, Stack},
};

/// So many runs are merged for the sake of reads, at least. The same goes for small neighbours.
const FAN_IN: usize = 4;

/// Above this rate, lookups in files are slowed by the disk and processor time that a merge takes.
const MANY_LOOKUPS_A_SECOND: f64 = 1000.0;
/// A merge that gives way to lookups rests this many times as long as its last step took.
const REST_FACTOR: u32 = 4;

/// How much a store minds its garbage. Less garbage takes more writes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Pressure {
    Busy,
    Quiet,
    ShortOfSpace,
    /// Removals are using up the working space, so they must soon give it back.
    OutOfSpace,
}

impl Pressure {
    pub fn of(is_busy: bool, is_short_of_space: bool) -> Self {
        match (is_short_of_space, is_busy) {
            (true, _) => Self::ShortOfSpace,
            (false, true) => Self::Busy,
            (false, false) => Self::Quiet,
        }
    }

    /// The pause after a merge's step that took `spent`, during which so many `lookups` read a file. Only a
    /// quiet store pauses, since no write and no lack of space waits for its merges.
    pub fn rest_after(self, spent: Duration, lookups: u64) -> Duration {
        let are_many = lookups as f64 > MANY_LOOKUPS_A_SECOND * spent.as_secs_f64();
        if self == Self::Quiet && are_many { REST_FACTOR * spent } else { Duration::ZERO }
    }

    fn is_too_much(self, garbage_bytes: u64, all_bytes: u64) -> bool {
        let one_in = match self {
            Self::Busy => 3,
            Self::Quiet => 8,
            Self::ShortOfSpace => 16,
            Self::OutOfSpace => 256,
        };
        garbage_bytes > 0 && garbage_bytes * one_in >= all_bytes
    }
}

/// Merge what the runs at `heights` have of `keys`.
pub(crate) struct Job {
    pub heights: Range<usize>,
    pub keys: Range<Bytes>,
}

impl Job {
    fn meets_damage(&self, stack: &Stack) -> bool {
        let mut slices =
            stack.0[self.heights.clone()].iter().flat_map(|run| run.within(&self.keys));
        slices.any(|slice| slice.table.is_damaged())
    }
}

pub(crate) fn next_job(stack: &Stack, pressure: Pressure, table_bytes: u64) -> Option<Job> {
    // Those merges free the most for their work.
    if pressure == Pressure::OutOfSpace
        && let Some(job) = next_job(stack, Pressure::ShortOfSpace, table_bytes)
    {
        return Some(job);
    }
    // The merges of the next columns mostly use up the rest of such a file. Only a full disk cannot wait for that.
    let urgent = match pressure {
        Pressure::ShortOfSpace => wasteful_slice(stack, |unused, all| unused * 2 >= all),
        _ => None,
    };
    urgent
        .or_else(|| due_column(stack, pressure))
        .or_else(|| wasteful_slice(stack, |unused, all| pressure.is_too_much(unused, all)))
        .or_else(|| small_neighbours(stack, table_bytes))
}

/// The merge that clears the removals around `key` away.
pub(crate) fn job_at(stack: &Stack, key: &Bytes) -> Option<Job> {
    let keys = columns(stack, 0).find(|keys| keys.contains(key))?;
    // A reader with an old view may have met removals that are long gone.
    let has_removals = stack.0[1..].iter().any(|run| run.table_at(key).is_some());
    Some(Job { heights: 0..stack.0.len(), keys })
        .filter(|job| has_removals && !job.meets_damage(stack))
}

/// The deepest column that has too much garbage, or as much in its newer runs as in its own.
fn due_column(stack: &Stack, pressure: Pressure) -> Option<Job> {
    let mut deepest: Option<(usize, Job)> = None;
    for height in 0..stack.0.len() {
        for keys in columns(stack, height) {
            let own = stack.0[height].totals_within(&keys);
            let mut above = Totals::default();
            let mut depth = 1;
            for run in stack.0[height + 1..].iter().filter(|run| !run.within(&keys).is_empty()) {
                above = above + run.totals_within(&keys);
                depth += 1;
            }
            let all = own + above;
            let has_garbage = height == 0 && pressure.is_too_much(all.replaced, all.bytes);
            let is_deep = depth >= FAN_IN && own.bytes <= above.bytes;
            let job = Job { heights: height..stack.0.len(), keys };
            if (has_garbage || is_deep)
                && deepest.as_ref().is_none_or(|(best, _)| depth > *best)
                && !job.meets_damage(stack)
            {
                deepest = Some((depth, job));
            }
        }
    }
    deepest.map(|(_, job)| job)
}

fn columns(stack: &Stack, height: usize) -> impl Iterator<Item = Range<Bytes>> {
    let all = stack.keys();
    let slices = stack.0.get(height).map_or(&[][..], |run| &run.0);
    (0..slices.len()).map(move |place| {
        let start = if place == 0 { &all.start } else { &slices[place].keys.start };
        let end = slices.get(place + 1).map_or(&all.end, |next| &next.keys.start);
        start.clone()..end.clone()
    })
}

/// A slice that keeps a file of which merges have taken too much away.
fn wasteful_slice(stack: &Stack, is_too_much: impl Fn(u64, u64) -> bool) -> Option<Job> {
    let mut used = BTreeMap::<u64, u64>::new();
    for slice in stack.slices() {
        *used.entry(slice.table.id).or_default() += slice.totals().bytes;
    }
    for (height, run) in stack.0.iter().enumerate() {
        for Slice { table, keys } in run.0.iter() {
            let all = table.sections[table.sections.len() - 1].running_totals.bytes;
            if is_too_much(all - used[&table.id], all) && !table.is_damaged() {
                return Some(Job { heights: height..height + 1, keys: keys.clone() });
            }
        }
    }
    None
}

/// Neighbours that fit one table. None has over half of their bytes, so merging doubles the size of
/// the table that an entry is in.
fn small_neighbours(stack: &Stack, table_bytes: u64) -> Option<Job> {
    for (height, run) in stack.0.iter().enumerate() {
        for neighbours in run.0.windows(FAN_IN) {
            let sizes = || neighbours.iter().map(|slice| slice.totals().bytes);
            let sum: u64 = sizes().sum();
            let keys = neighbours[0].keys.start.clone()..neighbours[FAN_IN - 1].keys.end.clone();
            let job = Job { heights: height..height + 1, keys };
            if sum < table_bytes && sizes().all(|size| 2 * size <= sum) && !job.meets_damage(stack)
            {
                return Some(job);
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merges_give_way_only_to_heavy_reads_of_a_quiet_store() {
        let rests = |pressure: Pressure, lookups| {
            !pressure.rest_after(Duration::from_millis(100), lookups).is_zero()
        };
        assert!(rests(Pressure::Quiet, 5000));
        assert!(!rests(Pressure::Quiet, 5));
        for pressure in [Pressure::Busy, Pressure::ShortOfSpace, Pressure::OutOfSpace] {
            assert!(!rests(pressure, 5000));
        }
    }
}

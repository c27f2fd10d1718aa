//! The commits of one log, as tables in memory.
//!
//! Each commit adds a table, and tables of like size are merged behind it, unless they are large and their keys rise.
//! That takes the place of the usual skip list. It copies bytes in order instead of chasing pointers, and it drops overwritten entries
//! without regard for readers, since those hold the earlier tables.

use std::{io, ops::Range, sync::Arc};

use super::BufferFilter;
use crate::{
    Options, SPACES, Space, Staged,
    read::{Merged, Reading},
    table::{Medium, Shared, Table, TableWriter},
    tree::{Layer, Run, Stack},
};

/// So many tables are merged at a time, at least.
pub(crate) const FAN_IN: usize = 6;
/// A bulk write has several batches under way, so its keys rise only from one table to another this many commits later.
const RISING_DISTANCE: usize = 3 * FAN_IN;
/// With so many small runs in a space, commits wait for their merges. A buffer has room for only 256 of the others.
const MAX_RUNS: usize = 64;

#[derive(Clone, Default)]
pub(crate) struct Buffer {
    pub layer: Arc<Layer>,
    /// The bytes that its commits have made garbage of.
    pub replaced: u64,
    /// How many of its runs were staged in files.
    pub file_runs: usize,
    /// Has all the buffer's keys. There is none once a commit has come with runs in files.
    pub filter: Option<Arc<BufferFilter>>,
}

impl Buffer {
    /// Runs in files are merged only once the buffer is flushed, and they take no room in the log.
    pub const MAX_FILE_RUNS: usize = 8;

    pub fn add(&mut self, commit: Staged) {
        let layer = Arc::make_mut(&mut self.layer);
        for (space, run) in commit.0 {
            self.replaced += run.0.iter().map(|slice| slice.totals().replaced).sum::<u64>();
            self.file_runs += usize::from(run.memory_table().is_none());
            layer[space].0.push(run);
        }
    }

    /// Does all the merges that are due, in a buffer that nobody reads yet.
    pub fn merge_all(&mut self, shared: &Arc<Shared>, options: &Options) -> io::Result<()> {
        for space in 0..SPACES {
            while let Some(merge) = BufferMerge::run(&self.layer, space, shared, options)? {
                self.apply(&merge);
            }
        }
        Ok(())
    }

    pub fn is_crowded(&self, options: &Options) -> bool {
        let is_small = |run: &&Run| run.0[0].table.size < options.bulk_bytes();
        self.layer.iter().any(|stack| stack.0.iter().filter(is_small).count() >= MAX_RUNS)
    }

    /// Puts a merge's output in place of its inputs, and tells whether those were still here.
    pub fn apply(&mut self, merge: &BufferMerge) -> bool {
        let (held, inputs) = (&self.layer[merge.space].0, &merge.inputs.0);
        let is_same = |(held, input): (&Run, &Run)| Arc::ptr_eq(&held.0, &input.0);
        let is_current = held
            .get(merge.heights.clone())
            .is_some_and(|held| held.iter().zip(inputs).all(is_same));
        if is_current {
            Arc::make_mut(&mut self.layer)[merge.space]
                .0
                .splice(merge.heights.clone(), merge.output.clone());
        }
        is_current
    }
}

/// Some neighbouring runs of a buffer, and the one that can take their place.
pub(crate) struct BufferMerge {
    space: Space,
    heights: Range<usize>,
    inputs: Stack,
    /// `None` if the inputs cancel each other.
    output: Option<Run>,
}

impl BufferMerge {
    /// Does the next merge that is due in a space, if there is one.
    pub fn run(
        layer: &Layer,
        space: Space,
        shared: &Arc<Shared>,
        options: &Options,
    ) -> io::Result<Option<Self>> {
        let runs = &layer[space].0;
        let due = (FAN_IN..=runs.len()).rev().find_map(|end| due_for_merge(&runs[..end], options));
        let Some((heights, bytes)) = due else { return Ok(None) };
        let inputs = Stack(runs[heights.clone()].to_vec());
        let mut merged = Merged::new(inputs.0.iter(), &inputs.keys(), Reading::IN_MEMORY);
        let mut writer =
            TableWriter::new(shared, options, Medium::Memory { expected_bytes: bytes as usize });
        merged.advance()?;
        while let Some(entry) = merged.entry() {
            writer.push(entry)?;
            merged.advance()?;
        }
        let tables = writer.finish()?;
        let output = (!tables.is_empty()).then(|| Run::of(tables));
        Ok(Some(Self { space, heights, inputs, output }))
    }

    pub fn into_inputs(self) -> Vec<Arc<Table>> {
        self.inputs.slices().map(|slice| slice.table.clone()).collect()
    }
}

/// The newest runs, if they are to be merged, and their size.
fn due_for_merge(runs: &[Run], options: &Options) -> Option<(Range<usize>, u64)> {
    // The largest tables are left to the flush, which merges them anyway.
    let max_bytes = options.buffer_bytes / 4;
    let newest = runs.last()?.memory_table()?;
    let mut count = 0;
    let mut bytes = 0;
    for table in runs.iter().rev().map_while(Run::memory_table) {
        if table.size > (FAN_IN as u64 - 2) * newest.size || bytes + table.size > max_bytes {
            break;
        }
        count += 1;
        bytes += table.size;
    }
    if count < FAN_IN {
        return None;
    }
    let heights = runs.len() - count..runs.len();
    let tables = runs[heights.clone()].iter().filter_map(Run::memory_table);
    let bulk: Vec<_> = tables.filter(|table| table.size >= options.bulk_bytes()).collect();
    let is_rising_bulk = count - bulk.len() < FAN_IN && keys_rise(&bulk);
    if is_rising_bulk { None } else { Some((heights, bytes)) }
}

/// Whether the keys rise through these tables, as a bulk write's often do. A reader then meets few of them, so they
/// need no merge before the flush.
fn keys_rise(tables: &[&Arc<Table>]) -> bool {
    let [oldest, .., newest] = tables else { return false };
    match tables.len().checked_sub(RISING_DISTANCE) {
        Some(earlier) => *tables[earlier].last_key() < newest.first_key,
        None => oldest.first_key < newest.first_key && oldest.last_key() < newest.last_key(),
    }
}

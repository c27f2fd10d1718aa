//! Merges tables in steps. Each step writes at most two tables, so a large merge needs little free space.

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, Weak},
};

use bytes::Bytes;

use super::policy::{self, Job, Pressure};
use crate::{
    Options, SPACES, Space,
    read::{Detours, Merged, Reading},
    table::{Entry, Medium, Shared, Table, TableWriter},
    tree::{Layer, Run, Stack},
};

const TABLES_IN_STEP: usize = 2;
/// Tables grow with a space that would have more, since each keeps a file open.
const MAX_TABLES: u64 = 512;
/// A space is compressed once it is this many buffers large. A smaller one is likely to be cached, and
/// then compression would only slow its reads.
const UNCOMPRESSED_BUFFERS: u64 = 64;
/// Stepping over a removal takes about as long as merging this many bytes.
const BYTES_A_STEP: u64 = 32;

#[derive(Default)]
pub(crate) struct Merger {
    /// For each space, a key around which readers have spent too long on removals.
    detours: [Option<Bytes>; SPACES],
    /// The spaces take turns, so that a large one starves none.
    next_space: Space,
    /// When no merge was last due. That saves an idle store from asking again.
    settled: Option<(Weak<Layer>, Pressure)>,
    /// The tables that merges have replaced. Views may still hold them.
    replaced: Vec<Weak<Table>>,
    /// Whether that is why the last step did nothing.
    pub waits_for_views: bool,
}

/// The outcome of one step.
pub(crate) struct Step {
    space: Space,
    before: Stack,
    job: Job,
    output: Run,
}

impl Merger {
    /// Takes the places at which readers have lost about as much time as a merge takes.
    pub fn take_detours(detours: &Detours, options: &Options) -> [Option<Bytes>; SPACES] {
        detours.each_ref().map(|detour| {
            let mut detour = detour.lock();
            let is_due = detour.steps * BYTES_A_STEP >= options.table_bytes();
            is_due.then(|| std::mem::take(&mut *detour).key)
        })
    }

    pub fn add_detours(&mut self, keys: [Option<Bytes>; SPACES]) {
        for (space, key) in keys.into_iter().enumerate().filter(|(_, key)| key.is_some()) {
            self.detours[space] = key;
            self.settled = None;
        }
    }

    pub fn note_replaced(&mut self, before: &Layer, after: &Layer) {
        let tables = |layer: &Layer| -> Vec<_> {
            layer.iter().flat_map(Stack::slices).map(|slice| slice.table.clone()).collect()
        };
        let kept: BTreeSet<_> = tables(after).iter().map(|table| table.id).collect();
        self.replaced.extend(
            tables(before).iter().filter(|table| !kept.contains(&table.id)).map(Arc::downgrade),
        );
    }

    /// Writes the output of the next merge, if one is due. It leaves `floor_bytes` free.
    pub fn step(
        &mut self,
        stored: Arc<Layer>,
        pressure: Pressure,
        floor_bytes: u64,
        shared: &Arc<Shared>,
        options: &Options,
    ) -> io::Result<Option<Step>> {
        if let Some((layer, settled_at)) = &self.settled
            && layer.as_ptr() == Arc::as_ptr(&stored)
            && *settled_at == pressure
        {
            return Ok(None);
        }
        // While views hold what was merged last, more merges would only fill the rest of the disk.
        self.replaced.retain(|table| table.strong_count() > 0);
        self.waits_for_views = !self.replaced.is_empty()
            && shared.directory.free_bytes() < 2 * options.working_bytes();
        if self.waits_for_views {
            return Ok(None);
        }
        for _ in 0..SPACES {
            let space = self.next_space;
            self.next_space = (space + 1) % SPACES;
            let stack = &stored[space];
            let space_bytes: u64 = stack.slices().map(|slice| slice.totals().bytes).sum();
            let table_bytes = options.table_bytes().max(space_bytes / MAX_TABLES);
            let detour = self.detours[space].take().and_then(|key| policy::job_at(stack, &key));
            if let Some(job) = detour.or_else(|| policy::next_job(stack, pressure, table_bytes)) {
                let is_large = space_bytes > UNCOMPRESSED_BUFFERS * options.buffer_bytes;
                let medium = Medium::Files {
                    table_bytes,
                    may_compress: is_large && job.heights.start == 0,
                    floor_bytes,
                };
                return Step::run(space, stack, job, TableWriter::new(shared, options, medium))
                    .map(Some);
            }
        }
        self.settled = Some((Arc::downgrade(&stored), pressure));
        Ok(None)
    }
}

impl Step {
    fn run(space: Space, stack: &Stack, mut job: Job, mut writer: TableWriter) -> io::Result<Self> {
        let is_at_bottom = job.heights.start == 0;
        let mut merged = Merged::new(stack.0[job.heights.clone()].iter(), &job.keys, Reading::BULK);
        merged.advance()?;
        while let Some(entry) = merged.entry() {
            if writer.ended_tables() == TABLES_IN_STEP {
                job.keys.end = Bytes::copy_from_slice(entry.key);
                break;
            }
            let replaced = if is_at_bottom { 0 } else { entry.replaced };
            writer.push(Entry { replaced, ..entry })?;
            merged.advance()?;
        }
        Ok(Self { space, before: stack.clone(), job, output: Run::of(writer.finish()?) })
    }

    /// `stored` with the step's output in place of its input. What was flushed meanwhile stays on top.
    pub fn apply(self, stored: &Layer) -> Arc<Layer> {
        let known: BTreeSet<_> = self.before.slices().map(|slice| slice.table.id).collect();
        let flushed = stored[self.space].slices().filter(|slice| !known.contains(&slice.table.id));
        let mut slices = self.before.replace(self.job.heights, &self.job.keys, &self.output);
        slices.extend(flushed.cloned());
        let mut layer = stored.clone();
        layer[self.space] = Stack::pile(slices);
        layer.into()
    }
}

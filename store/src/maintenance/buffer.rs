//! The commits of one log, as tables in memory.
//!
//! Each commit adds a table, and tables of like size are merged at once. That takes the place of the usual
//! skip list. It copies bytes in order instead of chasing pointers, and it drops overwritten entries
//! without regard for readers, since those hold the earlier tables.

use std::{io, sync::Arc};

use crate::{
    Options, Staged,
    read::{Merged, Reading},
    table::{Medium, Shared, Table, TableWriter},
    tree::{Layer, Run, Stack},
};

/// So many tables are merged at a time, at least.
const FAN_IN: usize = 4;

#[derive(Clone, Default)]
pub(crate) struct Buffer {
    pub layer: Arc<Layer>,
    /// The bytes that its commits have made garbage of.
    pub replaced: u64,
    /// How many of its runs were staged in files.
    pub file_runs: usize,
}

impl Buffer {
    /// Runs in files are merged only once the buffer is flushed, and they take no room in the log.
    pub const MAX_FILE_RUNS: usize = 8;

    /// Returns the tables that were merged away.
    pub fn add(
        &mut self,
        commit: Staged,
        shared: &Arc<Shared>,
        options: &Options,
    ) -> io::Result<Vec<Arc<Table>>> {
        let layer = Arc::make_mut(&mut self.layer);
        let mut merged_away = Vec::new();
        for (space, run) in commit.0 {
            self.replaced += run.0.iter().map(|slice| slice.totals().replaced).sum::<u64>();
            self.file_runs += usize::from(run.memory_table().is_none());
            let runs = &mut layer[space].0;
            runs.push(run);
            while let Some((count, bytes)) = due_for_merge(runs, options) {
                let inputs = Stack(runs.split_off(runs.len() - count));
                let mut merged = Merged::new(inputs.0.iter(), &inputs.keys(), Reading::IN_MEMORY);
                let mut writer = TableWriter::new(
                    shared,
                    options,
                    Medium::Memory { expected_bytes: bytes as usize },
                );
                merged.advance()?;
                while let Some(entry) = merged.entry() {
                    writer.push(entry)?;
                    merged.advance()?;
                }
                let tables = writer.finish()?;
                if !tables.is_empty() {
                    runs.push(Run::of(tables));
                }
                merged_away.extend(inputs.slices().map(|slice| slice.table.clone()));
            }
        }
        Ok(merged_away)
    }
}

/// How many of the newest runs to merge, and their size.
fn due_for_merge(runs: &[Run], options: &Options) -> Option<(usize, u64)> {
    // A commit waits for the merge, so the largest tables are left to the flush.
    let max_bytes = options.buffer_bytes / 4;
    let newest_bytes = runs.last()?.memory_table()?.size;
    let mut count = 0;
    let mut bytes = 0;
    for table in runs.iter().rev().map_while(Run::memory_table) {
        if table.size > (FAN_IN as u64 - 1) * newest_bytes || bytes + table.size > max_bytes {
            break;
        }
        count += 1;
        bytes += table.size;
    }
    (count >= FAN_IN).then_some((count, bytes))
}

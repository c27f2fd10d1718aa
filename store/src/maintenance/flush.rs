//! Writes a buffer's tables to files.

use std::{io, sync::Arc};

use bytes::Bytes;

use crate::{
    Options, SPACES,
    read::{Merged, Reading},
    table::{Entry, Medium, Shared, Table, TableWriter},
    tree::{Layer, Slice, Stack},
};

/// For each space, slices from the oldest to the newest.
pub(crate) type Flushed = [Vec<Slice>; SPACES];

/// Writes what `buffer` has in memory. Its runs that are in files already keep their place.
pub(crate) fn write(
    buffer: &Layer,
    stored: &Layer,
    shared: &Arc<Shared>,
    options: &Options,
) -> io::Result<Flushed> {
    let mut flushed = Flushed::default();
    for (space, stack) in buffer.iter().enumerate() {
        for runs in stack
            .0
            .chunk_by(|run, next| run.memory_table().is_some() && next.memory_table().is_some())
        {
            if runs[0].memory_table().is_none() {
                flushed[space].extend_from_slice(&runs[0].0);
                continue;
            }
            let mut merged = Merged::new(runs.iter(), &stack.keys(), Reading::IN_MEMORY);
            let mut writer = RunWriter::new(&stored[space], shared, options, 0);
            merged.advance()?;
            while let Some(entry) = merged.entry() {
                writer.push(entry)?;
                merged.advance()?;
            }
            flushed[space].extend(writer.finish()?.into_iter().map(Slice::whole));
        }
    }
    Ok(flushed)
}

pub(crate) fn pile(stored: &Layer, mut flushed: Flushed) -> Arc<Layer> {
    Arc::new(std::array::from_fn(|space| {
        Stack::pile(stored[space].slices().cloned().chain(std::mem::take(&mut flushed[space])))
    }))
}

/// Writes a run that is to lie on a stack. The keys past the stack's last get tables of their own,
/// which fall to its bottom. So values under keys that only grow are written once.
pub(crate) struct RunWriter<'a> {
    tables: TableWriter<'a>,
    stack_end: Option<Bytes>,
}

impl<'a> RunWriter<'a> {
    pub fn new(
        beneath: &Stack,
        shared: &'a Arc<Shared>,
        options: &Options,
        floor_bytes: u64,
    ) -> Self {
        let medium =
            Medium::Files { table_bytes: options.table_bytes(), may_compress: false, floor_bytes };
        Self {
            tables: TableWriter::new(shared, options, medium),
            stack_end: Some(beneath.keys().end),
        }
    }

    pub fn push(&mut self, entry: Entry) -> io::Result<()> {
        if self.stack_end.take_if(|end| *entry.key >= end[..]).is_some() {
            self.tables.end_table()?;
        }
        self.tables.push(entry)
    }

    pub fn finish(self) -> io::Result<Vec<Arc<Table>>> {
        self.tables.finish()
    }
}

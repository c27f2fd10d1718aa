//! Reads all of a store's tables from the disk, to find damage before the data is needed.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Weak},
};

use crate::{
    table::{Shared, Table},
    tree::Layer,
};

/// A scrub holds no table. One that is merged away meanwhile was checked as the merge read it.
pub struct Scrub {
    tables: Vec<Weak<Table>>,
    /// The next section of the last table.
    section: usize,
    shared: Arc<Shared>,
    /// How often reads had met damage when the scrub began.
    finds: u64,
}

impl Scrub {
    pub(crate) fn new(shared: &Arc<Shared>, stored: &Layer) -> Self {
        let slices = stored.iter().flat_map(|stack| stack.slices());
        // A table that has failed a read comes first, and then the oldest, which has had the most time to decay.
        let turn = |table: &Table| (!table.is_damaged(), table.id);
        let tables: BTreeMap<_, _> =
            slices.map(|slice| (turn(&slice.table), Arc::downgrade(&slice.table))).collect();
        let tables = tables.into_values().rev().collect();
        Self { tables, section: 0, shared: shared.clone(), finds: shared.finds() }
    }

    /// Checks one more section, and returns its size. `None` means that the scrub has ended.
    /// The files are then whole, and the store no longer counts as damaged by reads that failed earlier.
    pub fn step(&mut self) -> io::Result<Option<u64>> {
        while let Some(table) = self.tables.last() {
            if let Some(table) = table.upgrade() {
                if let Some(section) = table.sections.get(self.section) {
                    self.section += 1;
                    table.verify_section(self.section - 1)?;
                    return Ok(Some(section.index.end - section.blocks.start));
                }
                table.verify_outline()?;
                table.note_whole();
            }
            self.tables.pop();
            self.section = 0;
        }
        self.shared.note_whole(self.finds);
        Ok(None)
    }
}

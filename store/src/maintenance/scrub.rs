//! Reads all of a store's tables from the disk, to find damage before the data is needed.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Weak},
};

use crate::{table::Table, tree::Layer};

/// A scrub holds no table. One that is merged away meanwhile was checked as the merge read it.
pub struct Scrub {
    tables: Vec<Weak<Table>>,
    /// The next section of the last table.
    section: usize,
}

impl Scrub {
    pub(crate) fn new(stored: &Layer) -> Self {
        let slices = stored.iter().flat_map(|stack| stack.slices());
        let tables: BTreeMap<_, _> =
            slices.map(|slice| (slice.table.id, Arc::downgrade(&slice.table))).collect();
        // The oldest is last and so comes first, since it has had the most time to decay.
        Self { tables: tables.into_values().rev().collect(), section: 0 }
    }

    /// Checks one more section, and returns its size. `None` means that the scrub has ended.
    pub fn step(&mut self) -> io::Result<Option<u64>> {
        while let Some(table) = self.tables.last() {
            if let Some(table) = table.upgrade() {
                if let Some(section) = table.sections.get(self.section) {
                    self.section += 1;
                    table.verify_section(self.section - 1)?;
                    return Ok(Some(section.index.end - section.blocks.start));
                }
                table.verify_outline()?;
            }
            self.tables.pop();
            self.section = 0;
        }
        Ok(None)
    }
}

//! Bounds the memory that old views hold, by moving their tables to files.

use std::{
    cmp::Reverse,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use crate::{Options, table::Table};

/// The tables in memory that the store has done with, each with its size.
#[derive(Default)]
pub(crate) struct Retired(Mutex<Vec<(Weak<Table>, u64)>>);

impl Retired {
    /// Tells whether a spill is due.
    pub fn add(&self, tables: Vec<Arc<Table>>, options: &Options) -> bool {
        if tables.is_empty() {
            return false;
        }
        let added: Vec<_> =
            tables.into_iter().map(|table| (Arc::downgrade(&table), table.size)).collect();
        let mut retired = self.0.lock();
        retired.extend(added);
        held_bytes(&mut retired) > options.buffer_bytes
    }

    /// If views hold more than a buffer's worth, spills the largest tables until half of that is left.
    pub fn spill(&self, options: &Options) {
        let mut due = Vec::new();
        {
            let mut retired = self.0.lock();
            let mut bytes = held_bytes(&mut retired);
            if bytes <= options.buffer_bytes {
                return;
            }
            retired.sort_by_key(|&(_, size)| Reverse(size));
            retired.retain(|(table, size)| {
                let stays = bytes <= options.buffer_bytes / 2;
                if !stays {
                    due.push((table.clone(), *size));
                    bytes -= size;
                }
                stays
            });
        }
        for (table, size) in due {
            if let Some(Err(error)) =
                table.upgrade().map(|table| table.spill(options.working_bytes()))
            {
                tracing::debug!("a reader's table stays in memory for now: {error}");
                self.0.lock().push((table, size));
            }
        }
    }
}

fn held_bytes(retired: &mut Vec<(Weak<Table>, u64)>) -> u64 {
    retired.retain(|(table, _)| table.strong_count() > 0);
    retired.iter().map(|(_, size)| size).sum()
}

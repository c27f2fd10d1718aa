//! Turns a table's records into rows: filters them, and takes out the columns that are needed.

use std::collections::BTreeSet;

use bytes::Bytes;
use kruh_proto::{Error, Scalar, limits};

use super::plan::{Plan, Source};
use crate::sql::Fields;

/// For the names of all the columns that one `*` stands for.
const MOST_NAME_BYTES: usize = 256 << 10;

pub(super) struct Reader<'a> {
    plan: &'a Plan,
    source: &'a Source,
    slots: &'a [usize],
    listed: Listing,
    /// Columns that a record has, and that would have made a difference to the plan.
    pub surprises: Vec<String>,
    /// The bytes that it has looked at.
    pub work: usize,
}

/// The columns that `*` stands for, in the order in which they were first seen.
#[derive(Default)]
pub(super) struct Listing {
    pub names: Vec<String>,
    set: BTreeSet<String>,
    bytes: usize,
}

impl<'a> Reader<'a> {
    pub fn new(plan: &'a Plan, table: usize, slots: &'a [usize]) -> Result<Self, Error> {
        let (source, mut listed) = (&plan.sources[table], Listing::default());
        source.listed.iter().flatten().try_for_each(|name| listed.add(name))?;
        Ok(Self { plan, source, slots, listed, surprises: Vec::new(), work: 0 })
    }

    /// Whether the record passes the filter. If so, its slots of `values` are set.
    pub fn read(
        &mut self,
        key: &Bytes,
        value: &Bytes,
        values: &mut [Scalar],
    ) -> Result<bool, Error> {
        let row = Fields::new(key, value);
        for name in &self.source.presumed_absent {
            if row.has(name) && !self.surprises.contains(name) {
                self.surprises.push(name.clone());
            }
        }
        let passes = self.source.filter.as_ref().is_none_or(|filter| filter.holds(&row));
        if passes {
            for &slot in self.slots {
                values[slot] = self.plan.slots[slot].leaf.evaluate(&row);
            }
            if self.source.listed.is_some() {
                let known = self.listed.names.len();
                self.listed.take(&row)?;
                self.surprises.extend_from_slice(&self.listed.names[known..]);
            }
        }
        self.work += value.len() + row.work()?;
        Ok(passes)
    }
}

impl Listing {
    /// A value without fields is shown as its key and itself.
    pub fn take(&mut self, row: &Fields) -> Result<(), Error> {
        if row.names().next().is_none() {
            return ["_key", "_value"].into_iter().try_for_each(|name| self.add(name));
        }
        if row.names().eq(self.names.iter().map(String::as_str)) {
            return Ok(());
        }
        row.names().try_for_each(|name| self.add(name))
    }

    pub fn add(&mut self, name: &str) -> Result<(), Error> {
        if self.set.contains(name) {
            return Ok(());
        }
        self.bytes += name.len();
        if self.names.len() >= limits::SELECT_COLUMNS || self.bytes > MOST_NAME_BYTES {
            return Err(Error::invalid(format!(
                "`*` stands for at most {} columns with {} KiB of names; name those that you want",
                limits::SELECT_COLUMNS,
                MOST_NAME_BYTES >> 10
            )));
        }
        self.set.insert(name.to_owned());
        self.names.push(name.to_owned());
        Ok(())
    }
}

//! Turns a table's records into rows: filters them, and takes out the columns that are needed.

use std::{collections::BTreeSet, rc::Rc};

use kruh_messages::engine::Examined;
use kruh_proto::{Error, Scalar, limits};
use kruh_sql::{
    Fields, Shape,
    plan::{Plan, Source},
};

/// For the names of all the columns that one `*` stands for.
const MAX_NAME_BYTES: usize = 256 << 10;

/// So many names of columns are kept, to suggest in place of an unknown one.
pub(crate) const MAX_SAMPLED: usize = 256;
/// A longer name is not suggested.
pub(crate) const MAX_SAMPLED_BYTES: usize = 128;

/// Taking a shape costs several rows' parsing, and some tables have no shape that lasts.
const PARSED_ROWS_FOR_A_SHAPE: usize = 64;

pub(crate) struct TableReader<'a> {
    plan: &'a Plan,
    source: &'a Source,
    slots: &'a [usize],
    listed: ColumnList,
    /// The watched columns that no row has had yet.
    unseen: Vec<&'a str>,
    /// The reader is there only to find out about columns, so it also takes a sample of their names.
    pub is_probing: bool,
    pub examined: Examined,
    /// The bytes that the reader has looked at.
    pub work: usize,
    shape: Rc<Shape>,
    /// A row of the shape has been searched for the unseen columns. Others have the same, but for nested ones.
    is_shape_searched: bool,
    /// The rows that did not have the shape.
    parsed_rows: usize,
}

impl<'a> TableReader<'a> {
    pub fn new(plan: &'a Plan, table: usize, slots: &'a [usize]) -> Result<Self, Error> {
        let source = &plan.sources[table];
        let mut listed = ColumnList::default();
        for name in source.listed.iter().flatten() {
            listed.add(name)?;
        }
        let unseen = source.watched.iter().map(String::as_str).collect();
        Ok(Self {
            plan,
            source,
            slots,
            listed,
            unseen,
            is_probing: false,
            examined: Examined::default(),
            work: 0,
            shape: Rc::default(),
            is_shape_searched: false,
            parsed_rows: 0,
        })
    }

    /// Takes note of a record's columns, and tells whether it passes the filter.
    pub fn admits(&mut self, key: &[u8], row: &Fields) -> bool {
        self.examined.rows += 1;
        let has_no_news = self.unseen.is_empty() || (self.is_shape_searched && row.has_shape());
        if !has_no_news {
            self.search_for_unseen(row);
        }
        let may_need_suggestion =
            self.is_probing || (self.plan.returns_records && !self.unseen.is_empty());
        if may_need_suggestion && self.examined.sampled.is_empty() {
            let short = row.names().filter(|name| name.len() <= MAX_SAMPLED_BYTES);
            self.examined.sampled = short.take(MAX_SAMPLED).map(str::to_owned).collect();
        }
        self.source.keys.contains(key)
            && self.source.filter.as_ref().is_none_or(|filter| filter.holds(row))
    }

    fn search_for_unseen(&mut self, row: &Fields) {
        for name in self.unseen.extract_if(.., |name| row.has(name)) {
            let spellings = row.names().filter(|own| own.eq_ignore_ascii_case(name));
            let spellings: Vec<_> = spellings.take(MAX_SAMPLED).collect();
            // A nested field is none of the row's own names.
            let spellings = if spellings.is_empty() { vec![name] } else { spellings };
            self.examined.columns.extend(spellings.into_iter().map(str::to_owned));
        }
        self.is_shape_searched |=
            row.has_shape() && !self.unseen.iter().any(|name| name.contains('.'));
    }

    /// Like [`Self::admits`]. If the record passes, its slots of `values` are set.
    pub fn read(&mut self, key: &[u8], value: &[u8], values: &mut [Scalar]) -> Result<bool, Error> {
        let shape = self.shape.clone();
        let row = Fields::like(&shape, key, value);
        let passes = self.admits(key, &row);
        if passes {
            for &slot in self.slots {
                values[slot] = self.plan.slots[slot].leaf.output(&row);
            }
            if self.source.listed.is_some() {
                let known = self.listed.names.len();
                self.listed.take(&row)?;
                self.examined.columns.extend_from_slice(&self.listed.names[known..]);
            }
        }
        self.work += value.len() + row.work()?;
        if row.was_parsed() {
            self.parsed_rows += 1;
            if self.parsed_rows % PARSED_ROWS_FOR_A_SHAPE == 2 {
                self.shape = Shape::of(value).into();
                self.is_shape_searched = false;
            }
        }
        Ok(passes)
    }

    /// Whether a probe has found out all that it can.
    pub fn is_satisfied(&self) -> bool {
        self.is_probing
            && self.source.listed.is_none()
            && self.examined.rows > 0
            && self.unseen.is_empty()
    }
}

/// Names of columns, such as those that `*` stands for, in the order in which they were first seen.
#[derive(Default)]
pub(crate) struct ColumnList {
    pub names: Vec<String>,
    set: BTreeSet<String>,
    bytes: usize,
}

impl ColumnList {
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
        if self.names.len() >= limits::SELECT_COLUMNS || self.bytes > MAX_NAME_BYTES {
            return Err(Error::invalid(format!(
                "`*` stands for at most {} columns with {} KiB of names; name those that you want",
                limits::SELECT_COLUMNS,
                MAX_NAME_BYTES >> 10
            )));
        }
        self.set.insert(name.to_owned());
        self.names.push(name.to_owned());
        Ok(())
    }
}

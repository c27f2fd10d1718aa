//! Which entries a row has.

use std::collections::BTreeSet;

use bytes::Bytes;
use kruh_proto::{
    Error, Key, RecordKey,
    index::{Entry, Index, IndexId},
};

use crate::sql::{Expression, Fields};

/// Fields of one row whose names differ from an indexed column's only in case.
const MOST_SPELLINGS: usize = 16;

pub(super) type Entries = BTreeSet<(IndexId, Entry)>;

/// A row's entries in those of `indexes` that are on its table. It has one for each spelling of the
/// column, since a query sees the one that it names, and a null one if it lacks the column.
pub(super) fn entries_of<'a>(
    indexes: impl IntoIterator<Item = &'a Index>,
    key: &RecordKey,
    value: Option<&Bytes>,
) -> Result<Entries, Error> {
    let mut entries = Entries::new();
    let (Some(value), Some((table, key))) = (value, key.split()) else { return Ok(entries) };
    let key = Key::try_from(key)?;
    let row = Fields::new(key.bytes(), value);
    for index in indexes.into_iter().filter(|index| index.table == table) {
        let mut names: BTreeSet<_> =
            row.names().filter(|name| name.eq_ignore_ascii_case(&index.column)).collect();
        if names.len() > MOST_SPELLINGS {
            return Err(Error::invalid(format!(
                "a row has over {MOST_SPELLINGS} fields named like the indexed column {:?}",
                index.column
            )));
        }
        names.extend(names.is_empty().then_some(&*index.column));
        let values = names.into_iter().map(|name| Expression::column(name).evaluate(&row));
        entries.extend(values.map(|value| (index.id, Entry::new(&value, &key))));
    }
    row.work().map(|_| entries)
}

/// Each index's entries, in order.
pub(super) fn by_index(entries: Entries) -> Vec<(IndexId, Vec<Entry>)> {
    let mut groups: Vec<(IndexId, Vec<Entry>)> = Vec::new();
    for (index, entry) in entries {
        match groups.last_mut() {
            Some((last, group)) if *last == index => group.push(entry),
            _ => groups.push((index, vec![entry])),
        }
    }
    groups
}

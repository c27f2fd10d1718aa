//! Which entries a row has.

use std::collections::BTreeSet;

use bytes::Bytes;
use kruh_messages::index::{Index, IndexId};
use kruh_proto::{Error, Key, RecordKey, Scalar};
use kruh_sql::{Expr, Fields, order::Entry};

const MAX_SPELLINGS: usize = 16;

pub(crate) type Entries = BTreeSet<(IndexId, Entry)>;

/// A row's entries in those of `indexes` that are on its table. The row has an entry for each
/// spelling of the column, since a query sees the one that it names, and a null one if it lacks the
/// column.
pub(crate) fn entries_of<'a>(
    indexes: impl IntoIterator<Item = &'a Index>,
    key: &RecordKey,
    value: Option<&Bytes>,
) -> Entries {
    let mut entries = Entries::new();
    for_each_value(indexes, key, value, |index, value, key| {
        entries.insert((index.id, Entry::new(&value, key)));
    });
    entries
}

/// Like [`entries_of`], for a row that is about to be written. Each entry repeats the key, so it must not have very many.
pub(crate) fn entries_of_new(
    indexes: &[Index],
    key: &RecordKey,
    value: Option<&Bytes>,
) -> Result<Entries, Error> {
    let mut entries = Entries::new();
    let mut last_index = None;
    let mut spellings = 0;
    let mut crowded = None;
    for_each_value(indexes, key, value, |index, value, key| {
        spellings = if last_index.replace(index.id) == Some(index.id) { spellings + 1 } else { 1 };
        if spellings > MAX_SPELLINGS {
            crowded = Some(&index.column);
        } else {
            entries.insert((index.id, Entry::new(&value, key)));
        }
    });
    match crowded {
        Some(column) => Err(Error::invalid(format!(
            "a row has over {MAX_SPELLINGS} fields named like the indexed column {column:?}"
        ))),
        None => Ok(entries),
    }
}

/// Adds the entries that a row of the index's table has in it.
pub(crate) fn push_entries(index: &Index, key: &Key, value: &Bytes, entries: &mut Vec<Entry>) {
    let row = Fields::new(key.bytes(), value);
    for_each_spelling(index, &row, |value| entries.push(Entry::new(&value, key)));
}

fn for_each_value<'a>(
    indexes: impl IntoIterator<Item = &'a Index>,
    key: &RecordKey,
    value: Option<&Bytes>,
    mut take: impl FnMut(&'a Index, Scalar, &Key),
) {
    let Some(value) = value else { return };
    let mut indexes = indexes.into_iter().filter(|index| key.is_in(&index.table)).peekable();
    let Some(Ok(key)) = indexes.peek().and(key.users_key()).map(Key::try_from) else { return };
    let row = Fields::new(key.bytes(), value);
    for index in indexes {
        for_each_spelling(index, &row, |value| take(index, value, &key));
    }
}

fn for_each_spelling(index: &Index, row: &Fields, mut take: impl FnMut(Scalar)) {
    let column = Expr::named(&index.column);
    if matches!(column, Expr::Column(_)) && row.has(&index.column) {
        row.spellings(&index.column).for_each(take);
    } else {
        take(column.evaluate(row));
    }
}

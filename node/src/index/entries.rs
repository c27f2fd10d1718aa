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

fn for_each_value<'a>(
    indexes: impl IntoIterator<Item = &'a Index>,
    key: &RecordKey,
    value: Option<&Bytes>,
    mut take: impl FnMut(&'a Index, Scalar, &Key),
) {
    let Some(value) = value else { return };
    let Some((table, key)) = key.split() else { return };
    let Ok(key) = Key::try_from(key) else { return };
    let row = Fields::new(key.bytes(), value);
    for index in indexes.into_iter().filter(|index| index.table == table) {
        let column = Expr::named(&index.column);
        if !matches!(column, Expr::Column(_)) || !row.has(&index.column) {
            take(index, column.evaluate(&row), &key);
        } else {
            for value in row.spellings(&index.column) {
                take(index, value, &key);
            }
        }
    }
}

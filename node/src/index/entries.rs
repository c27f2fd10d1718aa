//! Which entries a row has.

use std::collections::{BTreeMap, BTreeSet};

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

/// Each entry repeats the key, so a row must not have very many.
pub(crate) fn check_spellings(
    indexes: &[Index],
    key: &RecordKey,
    value: Option<&Bytes>,
) -> Result<(), Error> {
    let mut counts = BTreeMap::<_, usize>::new();
    for_each_value(indexes, key, value, |index, _, _| {
        *counts.entry(&index.column).or_default() += 1
    });
    match counts.into_iter().find(|&(_, count)| count > MAX_SPELLINGS) {
        Some((column, _)) => Err(Error::invalid(format!(
            "a row has over {MAX_SPELLINGS} fields named like the indexed column {column:?}"
        ))),
        None => Ok(()),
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
        if column.columns().is_empty() || !row.has(&index.column) {
            take(index, column.evaluate(&row), &key);
        } else {
            for value in row.spellings(&index.column) {
                take(index, value, &key);
            }
        }
    }
}

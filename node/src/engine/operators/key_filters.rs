//! PIER's Bloom join: a row that can have no match is dropped where it is read, and not rehashed.

use bytes::Bytes;
use kruh_messages::engine::AttemptId;
use kruh_store::{KeyHash, build_filter};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::join_table::JoinTable;

/// A filter takes less than this for each key.
const KEY_BYTES: usize = 2;

/// The filters of a join's meeting nodes, as one row for each.
#[derive(Clone, Copy)]
pub(crate) struct KeyFilters<'a> {
    pub attempt: AttemptId,
    pub filters: &'a JoinTable,
}

impl KeyFilters<'_> {
    pub fn may_match(&self, key: &[u8]) -> bool {
        let node = meeting_node(key, self.attempt, self.filters.rows());
        let filter = node.and_then(|node| self.filters.get(node));
        filter.is_none_or(|(_, filter)| KeyHash::of(key).may_be_in(filter))
    }
}

/// At which of so many nodes the rows with this key meet. `None` if there are no nodes.
pub(crate) fn meeting_node(key: &[u8], attempt: AttemptId, nodes: usize) -> Option<usize> {
    xxh3_64_with_seed(key, attempt).checked_rem(nodes as u64).map(|node| node as usize)
}

/// A filter of the table's keys. If that would be too large it is empty, and lets every key through.
pub(crate) fn filter_of(table: &JoinTable, max_bytes: usize) -> Bytes {
    if table.rows() * KEY_BYTES > max_bytes {
        return Bytes::new();
    }
    let mut hashes: Vec<_> = table.keys().map(KeyHash::of).collect();
    // Without any key the filter would be empty too.
    hashes.push(KeyHash::of(&[]));
    build_filter(&hashes).into()
}

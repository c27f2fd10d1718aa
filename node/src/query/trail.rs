//! Finds the rows that slipped behind a walk through an index.
//!
//! A walk reads its leaves at different moments. A row that moves from a leaf that is still to be
//! read into one that has been read is in neither when the walk looks. So a query walks its stretch
//! once more, the other way. To escape both walks, a row would have to move during each.

use std::collections::BTreeSet;

use kruh_proto::{
    Error, Key,
    index::{Entry, IndexId, Span},
    limits,
};

use super::{Queries, Work};

/// The stretch of an index that a walk has passed.
pub(super) struct Trail {
    pub index: IndexId,
    pub spans: Vec<Span>,
    pub was_backward: bool,
    /// What the walk found there.
    pub entries: BTreeSet<Entry>,
}

impl Trail {
    pub fn new(index: IndexId, spans: Vec<Span>, was_backward: bool) -> Self {
        Self { index, spans, was_backward, entries: BTreeSet::new() }
    }

    pub fn keys(&self) -> Vec<Key> {
        self.entries.iter().map(Entry::key).collect()
    }

    /// For a walk that stopped before the end of its spans.
    pub fn end_at_last_entry(&mut self) {
        let passed = if self.was_backward {
            self.entries.first().map(|last| Span { start: last.bytes().clone(), ..Span::all() })
        } else {
            self.entries.last().map(|last| Span { end: last.successor(), ..Span::all() })
        };
        self.spans = Span::intersect(&self.spans, passed.as_slice());
    }
}

impl Queries {
    /// The keys of the entries that lie on `trail` now, and that its walk did not find.
    pub(super) async fn retrace(&self, trail: &Trail, work: &mut Work) -> Result<Vec<Key>, Error> {
        let spans = trail.spans.clone();
        let mut walk = self.indexes.walk(trail.index, spans, !trail.was_backward, work.deadline);
        let mut keys = Vec::new();
        while !walk.is_over() {
            let entries = walk.next(limits::KEYS_IN_REQUEST).await?;
            let new = entries.iter().filter(|entry| !trail.entries.contains(entry));
            keys.extend(new.map(Entry::key));
        }
        work.spent([walk.take_traffic()]);
        Ok(keys)
    }
}

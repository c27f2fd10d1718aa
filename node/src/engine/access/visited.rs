//! Finds the rows that slipped behind a walk through an index.
//!
//! A walk reads its leaves at different moments. A row that moves from a leaf that is still to be
//! read into one that has been read is in neither when the walk looks. So a query walks its stretch
//! once more, the other way. To escape both walks, a row would have to move during each.

use std::collections::BTreeSet;

use kruh_messages::index::IndexId;
use kruh_proto::{Error, Key, limits};
use kruh_sql::order::{Entry, Span};

use super::reader::IndexReader;

/// The stretch of an index that a walk has passed.
pub(crate) struct Visited {
    pub index: IndexId,
    pub spans: Vec<Span>,
    pub was_backward: bool,
    /// What the walk found there.
    pub entries: BTreeSet<Entry>,
}

impl Visited {
    pub fn new(index: IndexId, spans: Vec<Span>, was_backward: bool) -> Self {
        Self { index, spans, was_backward, entries: BTreeSet::new() }
    }

    pub fn keys(&self) -> Vec<Key> {
        self.entries.iter().map(Entry::key).collect()
    }

    /// Cuts the spans short, for a walk that stopped before the end of its spans.
    pub fn end_at_last_entry(&mut self) {
        let passed = if self.was_backward {
            self.entries.first().map(|last| Span { start: last.bytes().clone(), ..Span::all() })
        } else {
            self.entries.last().map(|last| Span { end: last.successor(), ..Span::all() })
        };
        self.spans = Span::intersect(&self.spans, passed.as_slice());
    }

    /// The keys of the entries that lie in the spans now, and that the first walk did not find.
    pub async fn retrace(&self, reader: &mut IndexReader<'_>) -> Result<Vec<Key>, Error> {
        let mut walk = reader.walk(self.index, self.spans.clone(), !self.was_backward);
        let mut keys = Vec::new();
        while !walk.is_over() {
            let entries = walk.next(limits::KEYS_IN_REQUEST).await?;
            let new = entries.iter().filter(|entry| !self.entries.contains(entry));
            keys.extend(new.map(Entry::key));
        }
        reader.report.spent([walk.take_traffic()]);
        Ok(keys)
    }
}

//! What this node has seen of the tries' shapes. Nodes only ever split, so a label that is out of
//! date costs a step down, and never a wrong answer.

use std::{collections::BTreeMap, ops::Bound};

use bytes::Bytes;
use kruh_messages::index::IndexId;
use kruh_sql::order::Span;

/// Enough for ten million rows. Past this bound, the cache is emptied.
const MAX_BYTES: usize = 64 << 20;
const LABEL_OVERHEAD_BYTES: usize = 160;

#[derive(Default)]
pub struct TrieCache {
    /// From each point up to the next, the narrowest label that is known.
    labels: BTreeMap<(IndexId, Bytes), Span>,
    bytes: usize,
}

impl TrieCache {
    pub fn label_at(&self, index: IndexId, point: &Bytes) -> Span {
        self.last(index, Bound::Included((index, point.clone())))
    }

    /// The label of the entries just below `point`.
    pub fn label_below(&self, index: IndexId, point: &Bytes) -> Span {
        self.last(index, Bound::Excluded((index, point.clone())))
    }

    /// `label` must have a record, or be the child of a node that is sealed.
    pub fn learn(&mut self, index: IndexId, label: &Span) {
        if self.bytes > MAX_BYTES {
            *self = Self::default();
        }
        if label.is_empty() {
            return;
        }
        for point in [&label.start, &label.end] {
            if !Span::all().contains(point) {
                continue;
            }
            let known = self.label_at(index, point);
            if self.labels.insert((index, point.clone()), known).is_none() {
                self.bytes += LABEL_OVERHEAD_BYTES + point.len();
            }
        }
        let within =
            self.labels.range_mut((index, label.start.clone())..(index, label.end.clone()));
        for (_, known) in within {
            if known.covers(label) {
                *known = label.clone();
            }
        }
    }

    fn last(&self, index: IndexId, end: Bound<(IndexId, Bytes)>) -> Span {
        match self.labels.range((Bound::Unbounded, end)).next_back() {
            Some(((found_index, _), label)) if *found_index == index => label.clone(),
            _ => Span::all(),
        }
    }
}

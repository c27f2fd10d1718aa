//! What this node has seen of the tries' shapes. A label that is out of date leads to an inner node or to
//! a frozen leaf. That costs some steps, and never gives a wrong answer.

use std::{collections::BTreeMap, ops::Bound};

use bytes::Bytes;
use kruh_messages::index::{IndexId, TrieGeneration};
use kruh_sql::order::Span;

/// Enough for ten million rows. Past this bound, the cache is emptied.
const MAX_BYTES: usize = 64 << 20;
const LABEL_OVERHEAD_BYTES: usize = 160;

#[derive(Default)]
pub struct TrieCache {
    /// From each point up to the next, the narrowest label that is known, of the latest generation.
    labels: BTreeMap<(IndexId, Bytes), (Span, TrieGeneration)>,
    bytes: usize,
}

impl TrieCache {
    pub fn label_at(&self, index: IndexId, point: &Bytes) -> Span {
        self.last(index, Bound::Included((index, point.clone()))).0
    }

    /// The label of the entries just below `point`.
    pub fn label_below(&self, index: IndexId, point: &Bytes) -> Span {
        self.last(index, Bound::Excluded((index, point.clone()))).0
    }

    /// `label` must have a record, or be the child of a node that is sealed.
    pub fn learn(&mut self, index: IndexId, label: &Span, generation: TrieGeneration) {
        let is_better = |(known, known_generation): &(Span, TrieGeneration)| {
            known.covers(label) || *known_generation < generation
        };
        self.replace(index, label, (label.clone(), generation), is_better);
    }

    /// Has the next search within `label` start from `ancestor`.
    pub fn retreat(&mut self, index: IndexId, label: &Span, ancestor: &Span) {
        self.replace(index, label, (ancestor.clone(), 0), |_| true);
    }

    fn replace(
        &mut self,
        index: IndexId,
        span: &Span,
        new: (Span, TrieGeneration),
        should_go: impl Fn(&(Span, TrieGeneration)) -> bool,
    ) {
        if self.bytes > MAX_BYTES {
            *self = Self::default();
        }
        if span.is_empty() {
            return;
        }
        for point in [&span.start, &span.end] {
            if !Span::all().contains(point) {
                continue;
            }
            let known = self.last(index, Bound::Included((index, point.clone())));
            if self.labels.insert((index, point.clone()), known).is_none() {
                self.bytes += LABEL_OVERHEAD_BYTES + point.len();
            }
        }
        // The points inside a merged label go, so that a trie that shrinks leaves nothing here.
        let mut follows_new = false;
        let within = (index, span.start.clone())..(index, span.end.clone());
        let repeats = self.labels.extract_if(within, |_, known| {
            if !should_go(known) {
                follows_new = false;
                return false;
            }
            *known = new.clone();
            std::mem::replace(&mut follows_new, true)
        });
        for ((_, point), _) in repeats {
            self.bytes -= LABEL_OVERHEAD_BYTES + point.len();
        }
    }

    fn last(&self, index: IndexId, end: Bound<(IndexId, Bytes)>) -> (Span, TrieGeneration) {
        match self.labels.range((Bound::Unbounded, end)).next_back() {
            Some(((found_index, _), known)) if *found_index == index => known.clone(),
            _ => (Span::all(), 0),
        }
    }
}

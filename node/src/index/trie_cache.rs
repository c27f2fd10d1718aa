//! What this node has seen of the tries' shapes. A label that is out of date leads to an inner node or to
//! a frozen leaf. That costs some steps, and never gives a wrong answer.

use std::ops::Bound;

use bytes::Bytes;
use kruh_messages::index::{IndexId, TrieGeneration, TrieNode};
use kruh_sql::order::Span;
use rpds::RedBlackTreeMapSync as Map;

use super::pht;

/// Enough for ten million rows. Past this bound, the cache is emptied.
const MAX_BYTES: usize = 96 << 20;
const LABEL_OVERHEAD_BYTES: usize = 240;

/// A copy is cheap, and later changes do not reach it.
#[derive(Clone, Default)]
pub struct TrieCache {
    /// From each point up to the next, the narrowest label that is known, of the latest generation.
    labels: Map<(IndexId, Bytes), (Span, TrieGeneration)>,
    bytes: usize,
}

impl TrieCache {
    pub fn label_at(&self, index: IndexId, point: &[u8]) -> Span {
        self.last(index, Bound::Included((index, Bytes::copy_from_slice(point)))).0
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

    /// Learns what a stored node shows of its trie.
    pub(crate) fn observe(&mut self, index: IndexId, label: &Span, node: &TrieNode) {
        match node {
            TrieNode::Leaf(leaf) => self.learn(index, label, leaf.generation),
            TrieNode::Inner(inner) => {
                let children = pht::children(label, inner).unwrap_or_default();
                for (child, &generation) in children.iter().zip(&inner.generations) {
                    self.learn(index, child, generation);
                }
            }
            TrieNode::Frozen(_, parent) => self.retreat(index, label, parent),
            TrieNode::Splitting(_) => {}
        }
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
            if !self.labels.contains_key(&(index, point.clone())) {
                let known = self.last(index, Bound::Included((index, point.clone())));
                self.labels.insert_mut((index, point.clone()), known);
                self.bytes += LABEL_OVERHEAD_BYTES + point.len();
            }
        }
        // The points inside a merged label go, so that a trie that shrinks leaves nothing here.
        let mut follows_new = false;
        let within = (index, span.start.clone())..(index, span.end.clone());
        let mut changed = Vec::new();
        let mut repeats = Vec::new();
        for (place, known) in self.labels.range(within) {
            if !should_go(known) {
                follows_new = false;
            } else if std::mem::replace(&mut follows_new, true) {
                repeats.push(place.clone());
            } else if *known != new {
                changed.push(place.clone());
            }
        }
        for place in changed {
            self.labels.insert_mut(place, new.clone());
        }
        for place in repeats {
            self.labels.remove_mut(&place);
            self.bytes -= LABEL_OVERHEAD_BYTES + place.1.len();
        }
    }

    fn last(&self, index: IndexId, end: Bound<(IndexId, Bytes)>) -> (Span, TrieGeneration) {
        match self.labels.range((Bound::Unbounded, end)).next_back() {
            Some(((found_index, _), known)) if *found_index == index => known.clone(),
            _ => (Span::all(), 0),
        }
    }
}

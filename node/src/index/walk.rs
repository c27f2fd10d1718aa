//! Reads the entries in some spans of an index, in order, several leaves at a time.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::RangeInclusive,
};

use kruh_messages::index::{FencingToken, Leaf, Step, Stepped, TrieNode};
use kruh_proto::Error;
use kruh_sql::order::{Entry, Span};

use super::{
    pht,
    trie::{MAX_LABELS, Trie, TrieError},
};
use crate::router::Traffic;

/// A walk's first round reads leaves with room for about so many entries, within these numbers of leaves.
const FIRST_ENTRIES: usize = 256;
const FIRST_LABELS: RangeInclusive<usize> = 2..=3;
/// After a round of only empty leaves, the next one reads so many for each of them.
const WIDENING: usize = 3;
/// A sound trie has few sparse leaves in a row.
const MANY_SPARSE_LEAVES: usize = 8;

pub struct Walk<'a> {
    trie: Trie<'a>,
    is_backward: bool,
    /// What a leaf is expected to hold.
    entries_a_leaf: usize,
    /// What is left to read, in the order of the walk.
    spans: VecDeque<Span>,
    /// Leaves that were read before their turn. One that has never had an entry has no record.
    leaves: BTreeMap<Span, Option<Leaf>>,
    entries: VecDeque<(Entry, FencingToken)>,
}

impl<'a> Walk<'a> {
    pub fn new(trie: Trie<'a>, spans: Vec<Span>, is_backward: bool) -> Self {
        let mut spans = Span::intersect(&Span::unite(spans), &[Span::all()]);
        if is_backward {
            spans.reverse();
        }

        let entries_a_leaf = trie.capacity().div_ceil(2);
        Self {
            trie,
            is_backward,
            entries_a_leaf,
            spans: spans.into(),
            leaves: BTreeMap::new(),
            entries: VecDeque::new(),
        }
    }

    /// The next entries: at least `wanted` unless the walk ends, and all that came with them.
    pub async fn next(&mut self, wanted: usize) -> Result<Vec<Entry>, Error> {
        let mut width = (FIRST_ENTRIES / self.trie.capacity())
            .clamp(*FIRST_LABELS.start(), *FIRST_LABELS.end());
        while self.entries.len() < wanted && !self.spans.is_empty() {
            let expected = (wanted - self.entries.len()) / self.entries_a_leaf;
            let had_entries = self.entries.len();
            self.read(width.max(expected).min(MAX_LABELS)).await?;
            let passed = self.advance();
            if self.entries.len() == had_entries {
                width = width.max(WIDENING * passed);
            }
        }
        Ok(self.entries.drain(..).map(|(entry, _)| entry).collect())
    }

    pub fn is_over(&self) -> bool {
        self.spans.is_empty()
    }

    /// What the walk has cost since this was last called.
    pub fn take_traffic(&mut self) -> Traffic {
        std::mem::take(&mut self.trie.traffic)
    }

    /// Reads up to `width` of the next leaves, in one round.
    async fn read(&mut self, width: usize) -> Result<(), Error> {
        // If the first leaf is held and was not taken, it has split since and one of its children
        // is in its way. So the held leaves are dropped and read again.
        if self.spans.front().is_some_and(|span| self.leaves.contains_key(&self.first_label(span)))
        {
            self.leaves.clear();
        }
        let mut steps: Vec<(Span, Step)> = Vec::new();
        'planning: for mut span in self.spans.iter().cloned() {
            while !span.is_empty() {
                let label = self.first_label(&span);
                self.pass(&mut span, &label);
                if steps.len() == width {
                    break 'planning;
                }
                if !self.leaves.contains_key(&label)
                    && steps.last().is_none_or(|(last, _)| *last != label)
                {
                    steps.push((label, Step::Read));
                }
            }
        }
        let Some(Span { start, end }) = self.spans.front() else { return Ok(()) };
        let point = if self.is_backward { just_below(end) } else { start.clone() };
        let answers = self.trie.visit(&point, &steps).await.map_err(|error| match error {
            TrieError::Dropped => Error::unavailable("the query's index was dropped; run it again"),
            TrieError::Failed(error) => error,
        })?;
        let mut sparse = Vec::new();
        for ((label, _), answer) in steps.into_iter().zip(answers) {
            let leaf = match answer {
                Some(Stepped::Found(Some(TrieNode::Leaf(leaf)))) => Some(leaf),
                Some(Stepped::Found(None)) => None,
                _ => continue,
            };
            let entries = leaf.as_ref().map_or(&[][..], |leaf| &leaf.entries);
            self.trie.traffic.rows += entries.len() as u64;
            if pht::is_sparse(entries, self.trie.capacity()) {
                sparse.push(label.start.clone());
            }
            self.leaves.insert(label, leaf);
        }
        // Removals report the leaves that they thin out, but a crash can lose that.
        if sparse.len() >= MANY_SPARSE_LEAVES && 2 * sparse.len() > width {
            self.trie.note_sparse(sparse);
        }
        Ok(())
    }

    /// Takes the entries of the leaves whose turn has come, and tells how many leaves those were.
    /// Those without a record do not count: every split leaves some at its edges, so they are no sign of more.
    fn advance(&mut self) -> usize {
        let mut passed = 0;
        while let Some(mut span) = self.spans.pop_front() {
            // A leaf is judged by its place and not by the cache, which may have learnt of a split
            // meanwhile.
            let is_behind = |label: &Span| {
                if self.is_backward { label.start >= span.end } else { label.end <= span.start }
            };
            let next = loop {
                let next = if self.is_backward {
                    self.leaves.last_entry()
                } else {
                    self.leaves.first_entry()
                };
                match next {
                    Some(leaf) if is_behind(leaf.key()) => {
                        leaf.remove();
                    }
                    next => break next.map(|leaf| leaf.key().clone()),
                }
            };
            let is_due = |label: &Span| {
                if self.is_backward { label.end >= span.end } else { label.start <= span.start }
            };
            let Some(label) = next.filter(is_due) else {
                self.spans.push_front(span);
                break;
            };
            let leaf = &self.leaves[&label];
            passed += usize::from(leaf.is_some());
            let within = leaf
                .iter()
                .flat_map(|leaf| &leaf.entries)
                .filter(|(entry, _)| span.contains(entry.bytes()))
                .cloned();
            if self.is_backward {
                self.entries.extend(within.rev());
            } else {
                self.entries.extend(within);
            }
            self.pass(&mut span, &label);
            if !span.is_empty() {
                self.spans.push_front(span);
            }
        }
        passed
    }

    fn first_label(&self, span: &Span) -> Span {
        if self.is_backward {
            self.trie.label_below(&span.end)
        } else {
            self.trie.label_at(&span.start)
        }
    }

    /// Cuts `label` off the end of `span` at which the walk is.
    fn pass(&self, span: &mut Span, label: &Span) {
        if self.is_backward {
            span.end = label.start.clone();
        } else {
            span.start = label.end.clone();
        }
    }
}

/// A point that shares its leaf with the entries just below `end`, for all the probes' lengths.
fn just_below(end: &[u8]) -> bytes::Bytes {
    let last = end.iter().rposition(|&byte| byte != 0).unwrap_or(0);
    let lowered = end.get(last).map_or(0, |byte| byte.saturating_sub(1));
    [&end[..last], &[lowered], &[u8::MAX; 32]].concat().into()
}

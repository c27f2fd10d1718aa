//! Merges some runs: each key comes once, with its newest entry.

use std::{cmp::Ordering, io, ops::Range};

use bytes::Bytes;
use kruh_types::compare::{compare, leading_number};

use super::run_cursor::{Reading, RunCursor};
use crate::{table::Entry, tree::Run};

pub(crate) struct Merged {
    /// From the oldest run to the newest.
    cursors: Vec<RunCursor>,
    /// The cursors that have not ended, in the order of their entries. For one key, the newest is first.
    order: Vec<usize>,
    /// For each cursor, the start of its key as a number. Comparing those spares most looks at the keys.
    leading: Vec<u64>,
    /// What the oldest of the current key's entries hides beneath all these runs.
    replaced: u32,
    has_started: bool,
    is_backward: bool,
}

impl Merged {
    /// `runs` go from the oldest to the newest. The first entry comes with the first advance.
    pub fn new<'a>(
        runs: impl Iterator<Item = &'a Run>,
        keys: &Range<Bytes>,
        reading: Reading,
    ) -> Self {
        let cursors: Vec<_> = runs.filter_map(|run| RunCursor::new(run, keys, reading)).collect();
        let order = Vec::with_capacity(cursors.len());
        let leading = vec![0; cursors.len()];
        Self {
            cursors,
            order,
            leading,
            replaced: 0,
            has_started: false,
            is_backward: reading.is_backward,
        }
    }

    #[inline]
    pub fn entry(&self) -> Option<Entry<'_>> {
        let entry = self.cursors[*self.order.first()?].entry();
        Some(Entry { replaced: self.replaced, ..entry })
    }

    pub fn advance(&mut self) -> io::Result<()> {
        let outcome = self.try_advance();
        if outcome.is_err() {
            self.order.clear();
        }
        outcome
    }

    fn try_advance(&mut self) -> io::Result<()> {
        if !self.has_started {
            self.has_started = true;
            for cursor in 0..self.cursors.len() {
                self.order.insert(0, cursor);
                self.advance_at(0)?;
            }
        } else if !self.order.is_empty() {
            self.advance_at(0)?;
        }
        let Some(&newest) = self.order.first() else { return Ok(()) };
        self.replaced = self.cursors[newest].entry().replaced;
        while let Some(&older) = self.order.get(1)
            && self.compare(older, newest).is_eq()
        {
            self.replaced = self.cursors[older].entry().replaced;
            self.advance_at(1)?;
        }
        Ok(())
    }

    /// The order of two cursors' keys.
    #[inline]
    fn compare(&self, left: usize, right: usize) -> Ordering {
        let by_keys = || compare(self.cursors[left].key(), self.cursors[right].key());
        self.leading[left].cmp(&self.leading[right]).then_with(by_keys)
    }

    /// Advances the cursor at `place` in the order, and moves it to where it belongs now. One run mostly
    /// has the next key too, so this is quicker than a heap.
    fn advance_at(&mut self, place: usize) -> io::Result<()> {
        let moved = self.order[place];
        if !self.cursors[moved].advance()? {
            self.order.remove(place);
            return Ok(());
        }
        self.leading[moved] = leading_number(self.cursors[moved].key());
        let comes_earlier = |&other: &usize| match self.compare(other, moved) {
            Ordering::Less => !self.is_backward,
            Ordering::Greater => self.is_backward,
            Ordering::Equal => other > moved,
        };
        if self.order.get(place + 1).is_some_and(comes_earlier) {
            let last = place + 1 + self.order[place + 2..].partition_point(comes_earlier);
            self.order.copy_within(place + 1..=last, place);
            self.order[last] = moved;
        }
        Ok(())
    }
}

//! The asked node's part: merges what the keepers send into the rows of the answer.
//!
//! A sort that outgrows its memory keeps the first rows only, and takes another pass for the next.

use std::{collections::BTreeSet, sync::Arc};

use bytes::Bytes;
use kruh_proto::{
    Error, Scalar,
    select::{Entry, Output, Tuple, Window},
};
use sha2::{Digest, Sha256};

use super::{
    budget::{Budget, Charge},
    keys,
    plan::{Grouping, Program},
    shelf::{Shelf, Sorter},
};
use crate::sql::Slots;

/// What a row takes among those that have been seen.
const SEEN_BYTES: usize = 48;
/// How much of the groups or sorted rows one call works through.
const DRAINED_ROWS: usize = 8192;
const DRAINED_BYTES: usize = 1 << 20;
const DRAINED_WORK_BYTES: usize = 64 << 20;

pub(super) struct Answer {
    program: Arc<Program>,
    /// The keepers' rows come in the answer's order, and without repeats.
    is_streamed: bool,
    groups: Shelf,
    sorter: Sorter,
    /// The key of the last row that was taken out of the sorter.
    reached: Option<Bytes>,
    /// The SHA-256 of rows that have gone out, if they could come again: for `DISTINCT`, or because a
    /// row that is rewritten between two passes can fall into both.
    seen: BTreeSet<[u8; 32]>,
    charge: Charge,
    /// The rows so far, with those that `OFFSET` skips.
    rows: u64,
    pub counts: Counts,
    pub ready: Vec<Tuple>,
    pub ready_bytes: usize,
}

/// The rows that have come out of each stage.
#[derive(Default, Clone, Copy)]
pub(super) struct Counts {
    pub grouped: u64,
    pub sorted: u64,
    pub answered: u64,
}

impl Answer {
    pub fn new(program: Arc<Program>, is_streamed: bool, budget: &Arc<Budget>) -> Self {
        let plan = &program.plan;
        let (most_bytes, purpose) = match (&plan.grouping, plan.order.is_empty()) {
            // Groups cannot be made again, so they are sorted in one pass or not at all.
            (Some(_), _) => (usize::MAX, "its groups and distinct values"),
            (None, true) => (usize::MAX, "its distinct rows"),
            (None, false) => (budget.left_bytes() / 2, "sorting"),
        };
        let mut answer = Self {
            is_streamed,
            groups: Shelf::default(),
            sorter: Sorter::new(Window::default(), most_bytes),
            reached: None,
            seen: BTreeSet::new(),
            charge: budget.charge(purpose),
            rows: 0,
            counts: Counts::default(),
            ready: Vec::new(),
            ready_bytes: 0,
            program,
        };
        answer.open_window();
        answer
    }

    /// What the keepers should send next.
    pub fn output(&self) -> Output {
        match self.program.plan.grouping {
            Some(_) => Output::Groups,
            None if self.is_streamed => Output::Rows,
            None => Output::Sorted(self.sorter.window.clone()),
        }
    }

    /// Whether it needs all of the input before it has any row.
    pub fn is_blocking(&self) -> bool {
        let plan = &self.program.plan;
        plan.grouping.is_some() || !(self.is_streamed || plan.order.is_empty())
    }

    pub fn rows_left(&self) -> Option<u64> {
        self.program.plan.rows_wanted().map(|wanted| wanted.saturating_sub(self.rows))
    }

    pub fn is_complete(&self) -> bool {
        self.rows_left() == Some(0)
    }

    pub fn take(&mut self, entries: Vec<Entry>) -> Result<(), Error> {
        let (program, is_blocking) = (self.program.clone(), self.is_blocking());
        for entry in entries {
            match &program.plan.grouping {
                Some(grouping) => grouping.merge_into(&mut self.groups, &entry)?,
                None if !is_blocking => self.emit(entry),
                None if self.sorter.wants(&entry.key) => self.sorter.insert(&entry),
                None => {}
            }
        }
        self.account()
    }

    /// Once the input has ended, makes some rows ready. Tells whether there are more.
    pub fn drain(&mut self) -> Result<bool, Error> {
        let program = self.program.clone();
        let (ready_bytes, mut work_bytes) = (self.ready_bytes, 0);
        for _ in 0..DRAINED_ROWS {
            if self.is_complete() {
                return Ok(false);
            }
            let has_grouped = match &program.plan.grouping {
                Some(grouping) => self.finish_group(grouping, &mut work_bytes)?,
                None => false,
            };
            if !has_grouped || program.plan.order.is_empty() {
                match self.sorter.shelf.pop_first() {
                    Some(entry) => {
                        self.counts.sorted += 1;
                        self.reached = Some(entry.key.clone());
                        self.emit(entry);
                    }
                    None if has_grouped => {}
                    None => return Ok(false),
                }
            }
            self.account()?;
            if self.ready_bytes - ready_bytes >= DRAINED_BYTES || work_bytes >= DRAINED_WORK_BYTES {
                break;
            }
        }
        Ok(true)
    }

    /// Once it is drained, tells whether rows were left for another pass, and gets ready for that.
    pub fn start_next_pass(&mut self) -> bool {
        let Sorter { window, is_short, .. } = &self.sorter;
        // The keepers stop at the rows that were wanted, and some may have turned out to be repeats.
        let may_lack = *is_short && window.rows.is_some() && self.reached.is_some();
        let has_more =
            (window.before.is_some() || may_lack) && self.program.plan.grouping.is_none();
        self.open_window();
        has_more && !self.is_complete()
    }

    fn open_window(&mut self) {
        let plan = &self.program.plan;
        let is_output = |term| plan.outputs.iter().any(|output| output.is_same(term));
        // Rows that `DISTINCT` takes for the same can otherwise sort apart, and would count twice.
        let counts_rows = !plan.order.is_empty()
            && (!plan.is_distinct || plan.order.iter().all(|(term, _)| is_output(term)));
        self.sorter.reopen(self.reached.take(), self.rows_left().filter(|_| counts_rows));
    }

    /// Moves the next group's row, if it passes `HAVING`, to the sorter. False if there is none.
    fn finish_group(&mut self, grouping: &Grouping, work_bytes: &mut usize) -> Result<bool, Error> {
        let values = match grouping.pop_row(&mut self.groups)? {
            Some(values) => values,
            None if grouping.terms == 0 && self.counts.grouped == 0 => grouping.empty_row(),
            None => return Ok(false),
        };
        self.counts.grouped += 1;
        let row = Slots::new(&values);
        if grouping.having.as_ref().is_none_or(|having| having.holds(&row)) {
            let rank = [Scalar::Integer(self.counts.grouped as i64)];
            self.program.plan.offer(&mut self.sorter, &row, &rank)?;
        }
        *work_bytes += row.work()? + values.iter().map(Scalar::size).sum::<usize>();
        Ok(true)
    }

    fn emit(&mut self, entry: Entry) {
        let may_repeat = self.program.plan.is_distinct || self.sorter.is_short;
        let hash = || Sha256::digest(keys::identity(&entry.key)).into();
        if self.is_complete() || may_repeat && !self.seen.insert(hash()) {
            return;
        }
        self.rows += 1;
        if self.rows > self.program.plan.offset {
            self.counts.answered += 1;
            self.ready_bytes += size_of::<Tuple>() + entry.row.len();
            self.ready.push(Tuple(entry.row));
        }
    }

    fn account(&mut self) -> Result<(), Error> {
        self.charge
            .set(self.groups.bytes() + self.sorter.shelf.bytes() + self.seen.len() * SEEN_BYTES)
    }
}

//! The coordinator's operator: merges what the workers send into the rows of the answer.

use std::{collections::BTreeSet, sync::Arc};

use kruh_messages::engine::{KeyedRow, Output, Owner, Window};
use kruh_proto::{Error, Scalar, select::Tuple};
use kruh_sql::{
    Slots, groups,
    order::sort_key,
    plan::{Grouping, PhysicalPlan},
};
use sha2::{Digest, Sha256};

use super::{
    budget::{Budget, Charge},
    pass::MAX_WORK_BYTES,
    sink::{offer, output_values, pack},
    sorter::{SortedBuffer, Sorter},
};

/// What a row takes among those that have been seen.
const SEEN_BYTES: usize = 48;
/// How much of the groups or sorted rows one call works through.
const DRAINED_ROWS: usize = 8192;
const DRAINED_BYTES: usize = 1 << 20;
/// A sort of more than this gives way when the node is short of memory.
pub(crate) const MODEST_SORT_BYTES: usize = 4 << 20;

/// How the workers' rows reach the coordinator.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arrival {
    /// The rows come by their records' keys. That is the answer's order, and none repeats.
    ByKey,
    /// The rows come in the answer's order, merged from sorted runs.
    FromRuns,
    Unordered,
}

pub(crate) struct Answer {
    physical: Arc<PhysicalPlan>,
    arrival: Arrival,
    groups: SortedBuffer,
    sorter: Sorter,
    /// For `DISTINCT`: the SHA-256 of each row that has gone out.
    seen: BTreeSet<[u8; 32]>,
    budget: Arc<Budget>,
    charge: Charge,
    /// The rows so far, with those that `OFFSET` skips.
    rows: u64,
    pub counts: Counts,
    pub ready: Vec<Tuple>,
    pub ready_bytes: usize,
}

/// The rows that have come out of each stage.
#[derive(Default, Clone, Copy)]
pub(crate) struct Counts {
    pub grouped: u64,
    pub sorted: u64,
    pub answered: u64,
}

impl Answer {
    pub fn new(physical: Arc<PhysicalPlan>, arrival: Arrival, budget: &Arc<Budget>) -> Self {
        let plan = &physical.plan;
        let (max_bytes, purpose) = match (&plan.grouping, plan.order.is_empty()) {
            // Groups are made only here, so they are sorted here or not at all.
            (Some(_), _) => (usize::MAX, "its groups and distinct values"),
            (None, true) => (usize::MAX, "its distinct rows"),
            (None, false) => (budget.left_bytes() / 2, "sorting"),
        };
        // With `DISTINCT`, equal rows can have different sort keys unless the order is by outputs.
        // Keeping only the first rows could then leave too few.
        let is_output = |term| plan.outputs.iter().any(|output| output.is_same(term));
        let can_count = !plan.order.is_empty()
            && (!plan.is_distinct || plan.order.iter().all(|(term, _)| is_output(term)));
        let window = Window { rows: plan.rows_wanted().filter(|_| can_count), ..Window::default() };
        Self {
            arrival,
            groups: SortedBuffer::default(),
            sorter: Sorter::new(window, max_bytes),
            seen: BTreeSet::new(),
            budget: budget.clone(),
            charge: budget.charge(purpose),
            rows: 0,
            counts: Counts::default(),
            ready: Vec::new(),
            ready_bytes: 0,
            physical,
        }
    }

    /// What the workers should send next.
    pub fn output(&self, owner: &Owner) -> Output {
        match self.arrival {
            _ if self.physical.plan.grouping.is_some() => Output::Groups,
            Arrival::ByKey => Output::Rows,
            Arrival::FromRuns => {
                Output::Run { owner: owner.clone(), rows: self.sorter.window.rows }
            }
            Arrival::Unordered => Output::Sorted(self.sorter.window.clone()),
        }
    }

    /// Whether it needs all of the input before it has any row.
    pub fn is_blocking(&self) -> bool {
        let plan = &self.physical.plan;
        plan.grouping.is_some() || (self.arrival == Arrival::Unordered && !plan.order.is_empty())
    }

    /// Whether the rows are too many to sort here, so that the workers must sort them into runs.
    pub fn has_overflowed(&self) -> bool {
        let is_in_the_way =
            self.sorter.buffer.bytes() > MODEST_SORT_BYTES && self.budget.is_pool_crowded();
        self.physical.plan.grouping.is_none() && (self.sorter.has_dropped_rows || is_in_the_way)
    }

    pub fn rows_left(&self) -> Option<u64> {
        self.physical.plan.rows_wanted().map(|wanted| wanted.saturating_sub(self.rows))
    }

    pub fn is_complete(&self) -> bool {
        self.rows_left() == Some(0)
    }

    /// Frees the rows that it holds.
    pub fn clear(&mut self) {
        self.groups = SortedBuffer::default();
        self.sorter.buffer = SortedBuffer::default();
        self.seen.clear();
    }

    pub fn take(&mut self, rows: Vec<KeyedRow>) -> Result<(), Error> {
        let physical = self.physical.clone();
        let is_blocking = self.is_blocking();
        for keyed in rows {
            if let Some(grouping) = &physical.plan.grouping {
                let total = self
                    .groups
                    .get(&keyed.key)
                    .map(|total| groups::merge_encoded(grouping, total, &keyed.row));
                self.groups.insert(&keyed.key, &total.transpose()?.unwrap_or(keyed.row));
            } else if !is_blocking {
                self.emit(keyed);
            } else if self.sorter.wants(&keyed.key) {
                self.sorter.insert(&keyed.key, &keyed.row);
            }
        }
        self.account()
    }

    /// Once the input has ended, makes some rows ready. Tells whether there are more.
    pub fn drain(&mut self, share_bytes: usize) -> Result<bool, Error> {
        let physical = self.physical.clone();
        let ready_bytes = self.ready_bytes;
        let mut work_bytes = 0;
        for _ in 0..DRAINED_ROWS {
            if self.is_complete() {
                return Ok(false);
            }
            let has_grouped = match &physical.plan.grouping {
                Some(grouping) => self.finish_group(grouping, &mut work_bytes)?,
                None => false,
            };
            if !has_grouped || physical.plan.order.is_empty() {
                match self.sorter.buffer.pop_first() {
                    Some(keyed) => {
                        self.emit(keyed);
                    }
                    None if has_grouped => {}
                    None => return Ok(false),
                }
            }
            self.account()?;
            if self.ready_bytes - ready_bytes >= share_bytes.min(DRAINED_BYTES)
                || work_bytes >= MAX_WORK_BYTES
            {
                break;
            }
        }
        Ok(true)
    }

    /// Moves the next group's row, if it passes `HAVING`, to the sorter. False if there is none.
    fn finish_group(&mut self, grouping: &Grouping, work_bytes: &mut usize) -> Result<bool, Error> {
        let values = match self.pop_group(grouping)? {
            Some(values) => values,
            None if grouping.terms == 0 && self.counts.grouped == 0 => groups::empty_row(grouping),
            None => return Ok(false),
        };
        self.counts.grouped += 1;
        let row = Slots::new(&values);
        if grouping.having.as_ref().is_none_or(|having| having.holds(&row)) {
            let rank = [Scalar::Integer(self.counts.grouped as i64)];
            let plan = &self.physical.plan;
            offer(&mut self.sorter, plan, &row, &rank, || pack(&output_values(plan, &row)))?;
        }
        *work_bytes += row.work()? + values.iter().map(Scalar::size).sum::<usize>();
        Ok(true)
    }

    /// Takes out the first group, with the partials that follow under its key.
    fn pop_group(&mut self, grouping: &Grouping) -> Result<Option<Vec<Scalar>>, Error> {
        let Some(group) = self.groups.pop_first() else { return Ok(None) };
        let next_member = || {
            let is_member = self.groups.first_key().is_some_and(|key| key.starts_with(&group.key));
            Ok(if is_member { self.groups.pop_first().map(|member| member.row) } else { None })
        };
        groups::row_of(grouping, &group.row, next_member).map(Some)
    }

    fn emit(&mut self, keyed: KeyedRow) {
        if self.is_complete() {
            return;
        }
        self.counts.sorted += 1;
        if self.physical.plan.is_distinct {
            let is_new = self.seen.insert(Sha256::digest(sort_key::identity(&keyed.key)).into());
            if !is_new {
                return;
            }
        }
        self.rows += 1;
        if self.rows > self.physical.plan.offset {
            self.counts.answered += 1;
            self.ready_bytes += size_of::<Tuple>() + keyed.row.len();
            self.ready.push(Tuple(keyed.row));
        }
    }

    fn account(&mut self) -> Result<(), Error> {
        self.charge
            .set(self.groups.bytes() + self.sorter.buffer.bytes() + self.seen.len() * SEEN_BYTES)
    }
}

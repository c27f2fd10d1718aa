//! A sorted run: all the rows of a task, in the answer's order, for the coordinator to merge.
//!
//! A run holds the snapshot that it was made from, so it outlasts a change of keeper, and a row that is
//! rewritten meanwhile comes exactly once. Only a window of its rows is in memory. The next window takes
//! another pass over the same snapshot.

use std::sync::Arc;

use bytes::Bytes;
use kruh_messages::engine::{Batch, Position, Quota, Window};
use kruh_proto::{Error, Key, RecordKey, Scalar};
use kruh_sql::plan::{PhysicalPlan, misfit};

use super::task::{InputRows, ReadyTask};
use crate::{
    engine::operators::{Budget, Charge, MODEST_SORT_BYTES, Sink, Sorter, record},
    platform::{Env, Failure},
};

/// The window of a run of records, which holds no values. That is about 200,000 short keys.
const RECORDS_WINDOW_BYTES: usize = 32 << 20;

pub(crate) struct Run {
    ready: ReadyTask,
    physical: PhysicalPlan,
    sorter: Sorter,
    /// Where the pass for the present window goes on. `None` once the window is complete.
    resume: Option<Position>,
    /// The sort key of the last row that was read.
    reached: Option<Bytes>,
    rows_left: Option<u64>,
    charge: Charge,
}

impl Run {
    pub fn new(ready: ReadyTask, rows: Option<u64>, budget: &Arc<Budget>) -> Result<Self, Error> {
        let physical = PhysicalPlan::from_spec(&ready.task.plan)?;
        // A node may have several runs of one query, and the coordinator's own needs room too.
        let mut max_bytes = budget.left_bytes() / 4;
        if physical.plan.returns_records {
            max_bytes = max_bytes.min(RECORDS_WINDOW_BYTES);
        }
        if budget.is_pool_crowded() {
            max_bytes = max_bytes.min(MODEST_SORT_BYTES);
        }
        let sorter = Sorter::new(Window { rows, ..Window::default() }, max_bytes);
        Ok(Self {
            ready,
            physical,
            sorter,
            resume: Some(Position::default()),
            reached: None,
            rows_left: rows,
            charge: budget.charge("sorting"),
        })
    }

    pub fn is_sorting(&self) -> bool {
        self.resume.is_some()
    }

    pub fn has_dropped_rows(&self) -> bool {
        self.sorter.has_dropped_rows
    }

    /// Does a slice of the pass that is under way, if one is. The batch has its counts, and no rows.
    pub fn sort_on(&mut self, env: &Env, quota: Option<Quota>) -> Result<Batch, Failure> {
        let Some(start) = &self.resume else { return Ok(Batch::default()) };
        let quota = quota.unwrap_or(self.ready.task.quota);
        let sink = Sink::for_run(&self.physical.plan, &mut self.sorter, quota);
        let mut batch = self.ready.pass(env, &self.physical, sink, start, quota)?;
        batch.covered.clear();
        self.resume = batch.next.take();
        self.charge.set(self.sorter.buffer.bytes())?;
        Ok(batch)
    }

    /// Takes the next rows out, unless the window is not complete after one more slice.
    pub fn read(&mut self, env: &Env, quota: Quota) -> Result<Batch, Failure> {
        let mut batch = self.sort_on(env, Some(quota))?;
        let mut bytes = 0;
        while !self.is_sorting() && !quota.is_met_by(batch.rows.len(), bytes) {
            let Some(mut keyed) = self.sorter.buffer.pop_first() else { break };
            if self.physical.plan.returns_records {
                keyed.row = self.with_value(keyed.row)?;
            }
            bytes += keyed.size();
            self.reached = Some(keyed.key.clone());
            self.rows_left = self.rows_left.map(|rows| rows.saturating_sub(1));
            batch.rows.push(keyed);
        }
        if self.sorter.buffer.is_empty()
            && self.sorter.has_dropped_rows
            && self.rows_left != Some(0)
        {
            self.sorter.reopen(self.reached.clone(), self.rows_left);
            self.resume = Some(Position::default());
        }
        self.charge.set(self.sorter.buffer.bytes())?;
        if self.is_sorting() || !self.sorter.buffer.is_empty() {
            batch.next = Some(Position {
                key: self.reached.clone().unwrap_or_default(),
                matches: Vec::new(),
            });
        }
        Ok(batch)
    }

    /// What the records in the window are sorted by, each value with how many have it.
    pub fn scores(&self) -> Result<Vec<(Scalar, u32)>, Error> {
        let mut scores: Vec<(Scalar, u32)> = Vec::new();
        for packed in self.sorter.buffer.rows() {
            let score = record::unpack(Bytes::copy_from_slice(packed))?.place.value;
            match scores.last_mut() {
                Some((last, count)) if *last == score => *count += 1,
                _ => scores.push((score, 1)),
            }
        }
        Ok(scores)
    }

    fn with_value(&self, packed: Bytes) -> Result<Bytes, Failure> {
        let InputRows::Stored(snapshot, _) = &self.ready.rows else { return Err(misfit().into()) };
        let key = Key::try_from(record::unpack(packed.clone())?.place.key)?;
        let stored = snapshot.live(&RecordKey::new(&self.physical.source(0).table, &key))?;
        let live = stored.ok_or_else(|| Failure::unavailable("a row is gone from its snapshot"))?;
        Ok([packed, live.value].concat().into())
    }
}

//! One task's pass over its input: each row is joined with the join tables here, and goes to the sink.
//!
//! A pass can stop anywhere, even between two matches of one row, and the next goes on from there.

use std::sync::Arc;

use bytes::Bytes;
use kruh_messages::engine::{Batch, Position};
use kruh_proto::{Error, Prefix, Scalar, select::Tuple};
use kruh_sql::{
    Expr, Slots,
    plan::{PhysicalPlan, Step, misfit},
};

use super::{
    join_table::JoinTable,
    reader::TableReader,
    sink::{Sink, join_key},
};
use crate::{
    platform::Failure,
    storage::{LiveInPlace, Snapshot},
};

/// A pass ends when it has looked at this many bytes, even if nothing came of them.
pub(crate) const MAX_WORK_BYTES: usize = 64 << 20;
/// What a record or a match counts for besides its bytes.
const ROW_WORK_BYTES: usize = 512;
/// Reading the clock costs about as much as a small row, so a pass does it only after this much work.
const CLOCK_WORK_BYTES: usize = 32 * ROW_WORK_BYTES;

/// For each step from some one on: its next match, and whether it has had one.
type Matches = Vec<(u64, bool)>;

pub(crate) struct Pass<'a> {
    physical: &'a PhysicalPlan,
    /// The steps to take, each with its table's rows.
    joins: &'a [(usize, Arc<JoinTable>)],
    sink: Sink<'a>,
    is_late: &'a dyn Fn() -> bool,
    values: Vec<Scalar>,
    work: usize,
    /// The amount of work at which the pass next asks whether it is late.
    next_clock_check: usize,
    batch: Batch,
}

impl<'a> Pass<'a> {
    pub fn new(
        physical: &'a PhysicalPlan,
        joins: &'a [(usize, Arc<JoinTable>)],
        sink: Sink<'a>,
        is_late: &'a dyn Fn() -> bool,
    ) -> Self {
        let batch = Batch { rows_joined: vec![0; physical.steps.len()], ..Batch::default() };
        let values = vec![Scalar::Null; physical.plan.slots.len()];
        Self { physical, joins, sink, is_late, values, work: 0, next_clock_check: 0, batch }
    }

    /// The scan: one pass over the store, for all the shards in `covered` together.
    pub fn over_table(
        mut self,
        step: usize,
        snapshot: &Snapshot,
        covered: &[Prefix],
        start: &Position,
        last_key: Option<&[u8]>,
        reverse: bool,
    ) -> Result<Batch, Failure> {
        let physical = self.physical;
        let Step { table, slots, .. } = physical.steps.get(step).ok_or_else(misfit)?;
        let mut reader = TableReader::new(&physical.plan, *table, slots)?;
        reader.is_probing = self.sink.takes_nothing();
        let source = physical.source(step);
        let mut keys = source.keys.clone();
        if let Some(last_key) = last_key {
            keys.end_at(last_key);
        }
        if start.key.is_empty() {
            // The scan is at its beginning.
        } else if start.matches.is_empty() {
            keys.continue_after(&start.key, reverse);
        } else if reverse {
            keys.end_at(&start.key);
        } else {
            keys.start_at(&start.key);
        }
        // A plain range, the most frequent query, needs no look inside its records.
        let is_plain = source.filter.is_none() && self.sink.takes_plain_records();
        let mut scan = snapshot.scan(&source.table, &keys, reverse, covered);
        while !covered.is_empty()
            && let Some((key, live)) = scan.step()?
        {
            let mut matches = None;
            if is_plain && let Some(live) = live {
                reader.examined.rows += 1;
                self.batch.rows_kept += 1;
                self.sink.take_plain_record(key, &live);
            } else if let Some(live) = live {
                let resumed = if !start.matches.is_empty() && start.key == key {
                    &start.matches[..]
                } else {
                    &[]
                };
                if reader.read(key, live.value, &mut self.values)? {
                    self.batch.rows_kept += u64::from(resumed.is_empty());
                    matches = self.join(Some((key, &live)), 0, resumed)?;
                }
                if !resumed.is_empty() {
                    // The last pass has counted this record.
                    reader.examined.rows -= 1;
                }
            }
            self.work += ROW_WORK_BYTES + std::mem::take(&mut reader.work);
            if matches.is_some() || self.is_full() || reader.is_satisfied() {
                let key = Bytes::copy_from_slice(key);
                self.batch.next = Some(Position { key, matches: matches.unwrap_or_default() });
                break;
            }
        }
        Ok(Batch { covered: covered.to_vec(), examined: reader.examined, ..self.finish()? })
    }

    /// Goes over rows that have been through the steps before `step`.
    pub fn over_held(
        mut self,
        step: usize,
        rows: &JoinTable,
        start: &Position,
    ) -> Result<Batch, Error> {
        let mut number = match start.key[..].try_into() {
            Ok(last) => u32::from_be_bytes(last) as usize + usize::from(start.matches.is_empty()),
            Err(_) => 0,
        };
        let mut resumed = &start.matches[..];
        let slots = self.physical.slots_before(step);
        while let Some((_, row)) = rows.get(number) {
            self.load(&slots, row)?;
            let matches = self.join(None, 0, resumed)?;
            if matches.is_some() || (self.is_full() && rows.get(number + 1).is_some()) {
                let key = Bytes::copy_from_slice(&(number as u32).to_be_bytes());
                self.batch.next = Some(Position { key, matches: matches.unwrap_or_default() });
                break;
            }
            number += 1;
            resumed = &[];
        }
        self.finish()
    }

    /// Takes the row through the joins from `depth` on. If it has to stop, it tells where.
    fn join(
        &mut self,
        origin: Option<(&[u8], &LiveInPlace)>,
        depth: usize,
        resumed: &[(u64, bool)],
    ) -> Result<Option<Matches>, Error> {
        let physical = self.physical;
        let joins = self.joins;
        let Some((number, rows)) = joins.get(depth) else {
            let row = Slots::new(&self.values);
            self.sink.take(origin, &row)?;
            self.work += row.work()?;
            return Ok(None);
        };
        let step = physical.steps.get(*number).ok_or_else(misfit)?;
        let row = Slots::new(&self.values);
        let key = join_key(&step.earlier_keys, &row);
        self.work += row.work()?;
        let candidates = key.as_ref().map_or(&[][..], |key| rows.candidates(key));
        let (first, mut has_match) = resumed.first().copied().unwrap_or_default();

        // The turn after the last candidate is for the nulls of a left join.
        for turn in first..=candidates.len() as u64 {
            let deeper = resumed.get(1..).filter(|_| turn == first);
            if deeper.is_none() && turn > 0 && self.is_full() {
                return Ok(Some(vec![(turn, has_match)]));
            }
            if let Some((_, entry)) = candidates.get(turn as usize) {
                let (its_key, row) = rows.get(*entry as usize).ok_or_else(misfit)?;
                self.load(&step.slots, row)?;
                if Some(its_key) != key.as_deref() || !self.all_hold(&step.on)? {
                    continue;
                }
                has_match = true;
            } else if physical.source(*number).is_optional && !has_match {
                for &slot in &step.slots {
                    self.values[slot] = Scalar::Null;
                }
            } else {
                break;
            }
            if self.all_hold(&step.conditions)? {
                let deeper = deeper.unwrap_or_default();
                self.batch.rows_joined[*number] += u64::from(deeper.is_empty());
                if let Some(mut matches) = self.join(origin, depth + 1, deeper)? {
                    matches.insert(0, (turn, has_match));
                    return Ok(Some(matches));
                }
            }
        }
        Ok(None)
    }

    fn load(&mut self, slots: &[usize], row: &[u8]) -> Result<(), Error> {
        self.work += ROW_WORK_BYTES + row.len();
        load(&mut self.values, slots, row)
    }

    fn all_hold(&mut self, conditions: &[Expr]) -> Result<bool, Error> {
        let row = Slots::new(&self.values);
        let hold = conditions.iter().all(|condition| condition.holds(&row));
        self.work += row.work()?;
        Ok(hold)
    }

    fn is_full(&mut self) -> bool {
        if self.work >= MAX_WORK_BYTES || self.sink.is_full() {
            return true;
        }
        if self.work < self.next_clock_check {
            return false;
        }
        let is_late = (self.is_late)();
        if !is_late {
            self.next_clock_check = self.work + CLOCK_WORK_BYTES;
        }
        is_late
    }

    fn finish(self) -> Result<Batch, Error> {
        Ok(Batch { rows: self.sink.finish()?, ..self.batch })
    }
}

/// Sets these slots of `values` from a row of a join table.
pub(crate) fn load(values: &mut [Scalar], slots: &[usize], row: &[u8]) -> Result<(), Error> {
    for (&slot, value) in slots.iter().zip(Tuple::unpack(row)?) {
        values[slot] = value;
    }
    Ok(())
}

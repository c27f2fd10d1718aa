//! One task's pass over its input: each row is joined with the piles here and goes to the sink.
//!
//! A pass can stop anywhere, even between two matches of one row, and the next goes on from there.

use std::sync::Arc;

use bytes::Bytes;
use kruh_proto::{
    Error, Key, Prefix, Scalar,
    select::{Batch, Columns, Position, Tuple},
};

use super::{
    piles::Rows,
    plan::{Program, misfit},
    reader::Reader,
    sink::{Sink, join_key},
};
use crate::{
    seam::Failure,
    sql::{Node, Slots},
    storage::Snapshot,
};

/// A pass ends when it has looked at this many bytes, even if nothing came of them.
const MOST_WORK: usize = 64 << 20;
/// What a record or a match counts for besides its bytes.
const ROW_WORK: usize = 512;

/// For each step from some one on: its next match, and whether it has had one.
type Matches = Vec<(u64, bool)>;

pub(super) struct Pass<'a> {
    program: &'a Program,
    /// The steps to take, each with its table's rows.
    joins: &'a [(usize, Arc<Rows>)],
    sink: Sink<'a>,
    is_late: &'a dyn Fn() -> bool,
    /// The key of the record that the row started from.
    origin: Bytes,
    values: Vec<Scalar>,
    work: usize,
    batch: Batch,
}

impl<'a> Pass<'a> {
    pub fn new(
        program: &'a Program,
        joins: &'a [(usize, Arc<Rows>)],
        sink: Sink<'a>,
        is_late: &'a dyn Fn() -> bool,
    ) -> Self {
        let batch = Batch { rows_joined: vec![0; program.steps.len()], ..Batch::default() };
        let values = vec![Scalar::Null; program.plan.slots.len()];
        Self { program, joins, sink, is_late, origin: Bytes::new(), values, work: 0, batch }
    }

    pub fn over_table(
        mut self,
        step: usize,
        (snapshot, covered): (Snapshot, Vec<Prefix>),
        start: &Position,
        reverse: bool,
    ) -> Result<Batch, Failure> {
        let (program, source) = (self.program, self.program.source(step));
        let mut reader =
            Reader::new(&program.plan, program.steps[step].table, &program.steps[step].slots)?;
        let mut keys = source.filter.as_ref().unwrap_or(&Node::Literal(Scalar::Null)).key_bounds();
        if !start.key.is_empty() {
            Key::new(&start.key)?;
            *(if reverse { &mut keys.to } else { &mut keys.from }) = Some(start.key.clone());
        }
        let records = snapshot.scan(&source.table, &keys, None, reverse);
        for scanned in records.take_while(|_| !covered.is_empty()) {
            let scanned = scanned?;
            let mut stop = (self.work > 0 && self.is_full()).then(Vec::new);
            self.work += ROW_WORK + std::mem::take(&mut reader.work);
            if stop.is_none()
                && let Some((key, value)) = scanned.to_row(&covered)?
            {
                let resumed = if key == start.key { &start.matches[..] } else { &[] };
                let is_new = u64::from(resumed.is_empty());
                self.batch.rows_read += is_new;
                if reader.read(&key, &value, &mut self.values)? {
                    self.batch.rows_kept += is_new;
                    self.origin = key;
                    stop = self.join(0, resumed)?;
                }
            }
            if let Some(matches) = stop {
                self.batch.next = Some(Position { key: scanned.to_key(), matches });
                break;
            }
        }
        Ok(Batch { covered, surprises: Columns(reader.surprises), ..self.finish()? })
    }

    pub fn over_pile(mut self, step: usize, rows: &Rows, start: &Position) -> Result<Batch, Error> {
        let first = start.key[..].try_into().map_or(0, u32::from_be_bytes) as usize;
        let slots = self.program.slots_before(step);
        for (number, (_, row)) in (first..).map_while(|number| Some((number, rows.get(number)?))) {
            let stop = if number > first && self.is_full() {
                Some(Vec::new())
            } else {
                self.load(&slots, row)?;
                self.join(0, if number == first { &start.matches } else { &[] })?
            };
            if let Some(matches) = stop {
                let key = (number as u32).to_be_bytes().to_vec().into();
                self.batch.next = Some(Position { key, matches });
                break;
            }
        }
        self.finish()
    }

    /// Takes the row through the joins from `depth` on. If it has to stop, it tells where.
    fn join(&mut self, depth: usize, resumed: &[(u64, bool)]) -> Result<Option<Matches>, Error> {
        let (program, joins) = (self.program, self.joins);
        let Some((number, rows)) = joins.get(depth) else {
            let row = Slots::new(&self.values);
            self.sink.take(&self.origin, &row)?;
            self.work += row.work()?;
            return Ok(None);
        };
        let step = &program.steps[*number];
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
            } else if program.source(*number).is_optional && !has_match {
                step.slots.iter().for_each(|&slot| self.values[slot] = Scalar::Null);
            } else {
                break;
            }
            if self.all_hold(&step.conditions)? {
                let deeper = deeper.unwrap_or_default();
                self.batch.rows_joined[*number] += u64::from(deeper.is_empty());
                if let Some(mut matches) = self.join(depth + 1, deeper)? {
                    matches.insert(0, (turn, has_match));
                    return Ok(Some(matches));
                }
            }
        }
        Ok(None)
    }

    fn load(&mut self, slots: &[usize], row: &[u8]) -> Result<(), Error> {
        self.work += ROW_WORK + row.len();
        load(&mut self.values, slots, row)
    }

    fn all_hold(&mut self, conditions: &[Node]) -> Result<bool, Error> {
        let row = Slots::new(&self.values);
        let hold = conditions.iter().all(|condition| condition.holds(&row));
        self.work += row.work()?;
        Ok(hold)
    }

    fn is_full(&self) -> bool {
        self.work >= MOST_WORK || self.sink.is_full() || (self.is_late)()
    }

    fn finish(self) -> Result<Batch, Error> {
        Ok(Batch { entries: self.sink.finish()?, ..self.batch })
    }
}

/// Sets these slots of `values` from a pile's row.
pub(super) fn load(values: &mut [Scalar], slots: &[usize], row: &[u8]) -> Result<(), Error> {
    slots.iter().zip(Tuple::unpack(row)?).for_each(|(&slot, value)| values[slot] = value);
    Ok(())
}

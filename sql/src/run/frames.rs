//! The results of a window function for the rows of one partition. Rows that tie in its order are **peers**.

use std::ops::Range;

use kruh_types::{
    Error,
    Scalar::{self, Integer, Null, Real},
};

use super::{Runner, resources::Lease};
use crate::{
    accumulate::{Accumulator, Collector},
    arithmetic,
    convert::integer,
    expr::{Bound, Frame, FrameUnit, Window, WindowFunction},
    plan::AggregateCall,
};

const PURPOSE: &str = "one partition of a window";
const DEFAULT_FRAME: Frame =
    Frame { unit: FrameUnit::Range, start: Bound::Unbounded, end: Bound::Current };

#[derive(Default)]
pub(super) struct Partition {
    rows: usize,
    /// What has been taken for its rows.
    bytes: usize,
    /// The first row of each run of peers.
    starts: Vec<usize>,
    /// What each run of peers is sorted by, if a frame needs that.
    values: Vec<Scalar>,
}

/// A row, and the number of its run of peers.
#[derive(Clone, Copy)]
struct Place {
    row: usize,
    peers: usize,
}

impl Partition {
    pub fn needs_order_values(window: &Window) -> bool {
        window.clause.frame.as_ref().is_some_and(|frame| frame.unit == FrameUnit::Range)
    }

    pub fn begin_peers(&mut self, value: Option<Scalar>) {
        self.bytes += size_of::<usize>()
            + value.as_ref().map_or(0, |value| size_of::<Scalar>() + value.size());
        self.starts.push(self.rows);
        self.values.extend(value);
    }

    pub fn add_row(&mut self, bytes: usize, lease: &mut Lease) -> Result<(), Error> {
        self.rows += 1;
        self.bytes += bytes;
        lease.require(self.bytes, PURPOSE)
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// `arguments` has the values of each argument, by rows.
    pub fn evaluate(
        &self,
        runner: &Runner,
        window: &Window,
        arguments: &[Vec<Scalar>],
        lease: &mut Lease,
    ) -> Result<Vec<Scalar>, Error> {
        let WindowFunction::Aggregate { function, is_distinct } = window.function else {
            return self.places().map(|place| self.value_at(window, place, arguments)).collect();
        };
        let call = AggregateCall::new(function, is_distinct, &window.arguments)?;
        let value = |row: usize| {
            arguments.first().map_or(Integer(1), |values| values[row].clone().into_plain())
        };
        let mut sliding = Sliding::default();
        let mut results: Vec<Scalar> = Vec::with_capacity(self.rows);
        let mut last_frame = None;
        let mut text_bytes = 0;
        for place in self.places() {
            runner.tick()?;
            let frame = self.frame(window, place);
            let result = match results.last() {
                Some(same) if last_frame.as_ref() == Some(&frame) => same.clone(),
                _ if call.needs_each_value() => {
                    runner.resources.check()?;
                    let collected = collect(&call, frame.clone().map(value))?;
                    text_bytes += collected.size();
                    collected
                }
                _ => sliding
                    .over(frame.clone(), |row| Accumulator::of(function, value(row)))
                    .result(function),
            };
            lease.require(self.bytes + text_bytes + size_of_val(&sliding.front[..]), PURPOSE)?;
            results.push(result);
            last_frame = Some(frame);
        }
        Ok(results)
    }

    fn places(&self) -> impl Iterator<Item = Place> {
        (0..self.starts.len())
            .flat_map(|peers| self.rows_of(peers).map(move |row| Place { row, peers }))
    }

    /// The first row of a run of peers, or the partition's end.
    fn start_of(&self, peers: usize) -> usize {
        self.starts.get(peers).copied().unwrap_or(self.rows)
    }

    fn rows_of(&self, peers: usize) -> Range<usize> {
        self.start_of(peers)..self.start_of(peers + 1)
    }

    fn value_at(
        &self,
        window: &Window,
        place: Place,
        arguments: &[Vec<Scalar>],
    ) -> Result<Scalar, Error> {
        use WindowFunction::*;
        let Place { row, peers } = place;
        let argument = |number: usize| arguments.get(number).map(|values| &values[row]);
        let count = |number: usize| {
            let count = argument(number).and_then(integer).filter(|&count| count > 0);
            let name = window.function.name();
            count
                .map(|count| count as usize)
                .ok_or_else(|| Error::invalid(format!("{name}() takes a whole number from 1 up")))
        };
        let value_of =
            |other: Option<usize>| other.and_then(|other| arguments[0].get(other)).cloned();
        Ok(match window.function {
            RowNumber => Integer(row as i64 + 1),
            Rank => Integer(self.start_of(peers) as i64 + 1),
            DenseRank => Integer(peers as i64 + 1),
            PercentRank => Real(self.start_of(peers) as f64 / (self.rows - 1).max(1) as f64),
            CumeDist => Real(self.start_of(peers + 1) as f64 / self.rows as f64),
            Ntile => {
                // The first buckets have one row more than the others.
                let (size, larger) = (self.rows / count(0)?, self.rows % count(0)?);
                let in_larger = larger * (size + 1);
                Integer(
                    1 + if row < in_larger {
                        row / (size + 1)
                    } else {
                        larger + (row - in_larger) / size
                    } as i64,
                )
            }
            Lag | Lead => {
                let distance = argument(1).map_or(Some(1), integer);
                let forward = if window.function == Lag {
                    distance.and_then(i64::checked_neg)
                } else {
                    distance
                };
                let other = forward.and_then(|forward| row.checked_add_signed(forward as isize));
                value_of(other).or(argument(2).cloned()).unwrap_or(Null)
            }
            FirstValue => value_of(self.frame(window, place).next()).unwrap_or(Null),
            LastValue => value_of(self.frame(window, place).next_back()).unwrap_or(Null),
            NthValue => value_of(self.frame(window, place).nth(count(1)? - 1)).unwrap_or(Null),
            Aggregate { .. } => Null,
        })
    }

    fn frame(&self, window: &Window, place: Place) -> Range<usize> {
        let frame = window.clause.frame.clone().unwrap_or(DEFAULT_FRAME);
        let start = self.edge(window, frame.unit, &frame.start, place, false);
        start..self.edge(window, frame.unit, &frame.end, place, true).max(start)
    }

    /// The first row of a frame, or the one behind its last.
    fn edge(
        &self,
        window: &Window,
        unit: FrameUnit,
        bound: &Bound,
        place: Place,
        is_end: bool,
    ) -> usize {
        let distance = match bound {
            Bound::Unbounded => return if is_end { self.rows } else { 0 },
            Bound::Preceding(distance) => arithmetic::subtract(&Integer(0), distance),
            Bound::Current => Integer(0),
            Bound::Following(distance) => distance.clone(),
        };
        let moved = |from: usize| {
            (from + usize::from(is_end))
                .saturating_add_signed(integer(&distance).unwrap_or(0) as isize)
        };
        let own = self.values.get(place.peers).filter(|own| own.is_number());
        match (unit, own, window.clause.order.first()) {
            (FrameUnit::Rows, ..) => moved(place.row).min(self.rows),
            (FrameUnit::Groups, ..) => self.start_of(moved(place.peers)),
            (FrameUnit::Range, Some(own), Some((_, direction))) if *bound != Bound::Current => {
                let limit = if direction.descends {
                    arithmetic::subtract(own, &distance)
                } else {
                    arithmetic::add(own, &distance)
                };
                let is_before = |value: &Scalar| {
                    let ascending = match value {
                        Null if direction.nulls_are_largest => std::cmp::Ordering::Greater,
                        _ => value.cmp(&limit),
                    };
                    let order = if direction.descends { ascending.reverse() } else { ascending };
                    order.is_lt() || (is_end && order.is_eq())
                };
                self.start_of(self.values.partition_point(is_before))
            }
            // A value that is no number has only its peers within any distance.
            (FrameUnit::Range, ..) => self.start_of(place.peers + usize::from(is_end)),
        }
    }
}

/// An aggregate that must see each value.
fn collect(call: &AggregateCall, values: impl Iterator<Item = Scalar>) -> Result<Scalar, Error> {
    let mut values: Vec<_> = values.filter(|value| *value != Null).collect();
    if call.is_distinct || call.function.is_quantile() {
        values.sort();
    }
    if call.is_distinct {
        values.dedup();
    }
    let mut collector = Collector::new(call, values.len() as u64);
    values.into_iter().for_each(|value| collector.add(value, 1));
    collector.finish()
}

/// An aggregate over a frame that only moves on, as a queue of two stacks. No value is ever subtracted, so no
/// rounding builds up, and each row is merged twice at most.
#[derive(Default)]
struct Sliding {
    /// For each of the frame's rows before `back_rows`, from the last to the first: it and those behind it there.
    front: Vec<Accumulator>,
    back: Option<Accumulator>,
    back_rows: Range<usize>,
}

impl Sliding {
    fn over(&mut self, frame: Range<usize>, of_row: impl Fn(usize) -> Accumulator) -> Accumulator {
        let is_behind =
            frame.start + self.front.len() < self.back_rows.start || frame.end < self.back_rows.end;
        if frame.start > self.back_rows.start || is_behind {
            self.front.clear();
            for row in frame.clone().rev() {
                let mut total = of_row(row);
                self.front.last().into_iter().for_each(|later| total.merge(later.clone()));
                self.front.push(total);
            }
            (self.back, self.back_rows) = (None, frame.end..frame.end);
        }
        self.front.truncate(self.back_rows.start - frame.start);
        for row in self.back_rows.end..frame.end {
            self.back.get_or_insert(Accumulator::Empty).merge(of_row(row));
        }
        self.back_rows.end = frame.end;
        let mut total = self.front.last().cloned().unwrap_or(Accumulator::Empty);
        self.back.iter().for_each(|back| total.merge(back.clone()));
        total
    }
}

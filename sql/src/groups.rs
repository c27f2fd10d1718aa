//! `GROUP BY`: rows become partial groups, wherever they are, and those with the same key are merged.
//!
//! An aggregate that must see each value gets a row for each. Their keys start with the group's,
//! so in order they come right behind it, without repeats.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, btree_map},
};

use bytes::Bytes;
use kruh_types::{Error, Scalar, codec, codec::list};
use serde::{Deserialize, Serialize};

use crate::{
    Aggregate,
    accumulate::{Accumulator, Collector},
    check_row_size,
    order::sort_key,
    plan::{AggregateCall, Grouping, misfit},
    row::Row,
};

/// The most that a value or an accumulator takes in a message, besides its text.
const VALUE_BYTES: usize = 48;

/// The groups of the rows of one pass.
pub struct Partials<'a> {
    grouping: &'a Grouping,
    partials: BTreeMap<Vec<u8>, Partial>,
    bytes: usize,
}

/// What some of the rows add to a group.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
enum Partial {
    Group {
        /// What the rows are grouped by, then the other columns used outside aggregates.
        #[serde(deserialize_with = "list")]
        values: Vec<Scalar>,
        #[serde(deserialize_with = "list")]
        accumulators: Vec<Accumulator>,
    },
    /// A value of an aggregate that needs to see each one, such as `count(DISTINCT …)`.
    Member { aggregate: u16, value: Scalar, rows: u64 },
}

impl<'a> Partials<'a> {
    pub fn new(grouping: &'a Grouping) -> Self {
        Self { grouping, partials: BTreeMap::new(), bytes: 0 }
    }

    pub fn take(&mut self, row: &impl Row) -> Result<(), Error> {
        let Grouping { values, terms, calls, .. } = self.grouping;
        let values: Vec<_> = values.iter().map(|value| value.output(row)).collect();
        check_row_size(values.iter().map(Scalar::size).sum())?;
        let mut key = Vec::new();
        for value in &values[..*terms] {
            sort_key::push(&mut key, value);
        }
        let mut accumulators = Vec::new();
        let mut member_bytes = 0;
        for (aggregate, call) in (0_u16..).zip(calls) {
            let value = call.operand.evaluate(row);
            if !call.needs_each_value() || value == Scalar::Null {
                accumulators.push(Accumulator::of(call.function, value));
                continue;
            }
            accumulators.push(Accumulator::Count(1));
            let mut key = [&key[..], &aggregate.to_be_bytes()].concat();
            sort_key::push(&mut key, &value);
            // 1 and 1.0 are equal, and yet read differently.
            if !call.is_distinct {
                key.push(matches!(value, Scalar::Real(_)).into());
            }
            member_bytes += key.len();
            check_row_size(member_bytes)?;
            self.add(key, Partial::Member { aggregate, value, rows: 1 });
        }
        self.add(key, Partial::Group { values, accumulators });
        Ok(())
    }

    fn add(&mut self, key: Vec<u8>, partial: Partial) {
        match self.partials.entry(key) {
            btree_map::Entry::Vacant(place) => {
                self.bytes += place.key().len() + size(&partial);
                place.insert(partial);
            }
            btree_map::Entry::Occupied(mut total) => {
                self.bytes -= size(total.get());
                merge(self.grouping, total.get_mut(), partial);
                self.bytes += size(total.get());
            }
        }
    }

    /// The number of partial groups, and their bytes.
    pub fn size(&self) -> (usize, usize) {
        (self.partials.len(), self.bytes)
    }

    /// Each partial group with its key, in order.
    pub fn into_entries(self) -> impl Iterator<Item = (Vec<u8>, Bytes)> + use<> {
        self.partials.into_iter().map(|(key, partial)| (key, codec::encode(&partial)))
    }
}

fn size(partial: &Partial) -> usize {
    match partial {
        Partial::Group { values, accumulators } => {
            let sizes =
                values.iter().map(Scalar::size).chain(accumulators.iter().map(Accumulator::size));
            sizes.map(|size| VALUE_BYTES + size).sum()
        }
        Partial::Member { value, .. } => VALUE_BYTES + value.size(),
    }
}

fn decode(row: &[u8]) -> Result<Partial, Error> {
    codec::decode(row).map_err(|_| misfit())
}

/// Columns outside aggregates come from the row of the last `min` or `max`, as in SQLite. Where
/// that leaves a choice, the least values win, so that the answer is always the same.
fn merge(grouping: &Grouping, total: &mut Partial, more: Partial) {
    match (total, more) {
        (
            Partial::Group { values, accumulators },
            Partial::Group { values: other_values, accumulators: others },
        ) => {
            let is_extreme =
                |call: &AggregateCall| matches!(call.function, Aggregate::Min | Aggregate::Max);
            let deciding = grouping.calls.iter().rposition(is_extreme);
            let rank = deciding.and_then(|at| Some(others.get(at)?.rank(accumulators.get(at)?)));
            if rank.unwrap_or(Ordering::Equal).then_with(|| other_values.cmp(values)).is_lt() {
                *values = other_values;
            }
            for (total, more) in accumulators.iter_mut().zip(others) {
                total.merge(more);
            }
        }
        (Partial::Member { rows, .. }, Partial::Member { rows: more, .. }) => {
            *rows = rows.saturating_add(more);
        }
        _ => {}
    }
}

/// Merges two partial groups that have the same key.
pub fn merge_encoded(grouping: &Grouping, total: &[u8], more: &[u8]) -> Result<Bytes, Error> {
    let mut total = decode(total)?;
    merge(grouping, &mut total, decode(more)?);
    Ok(codec::encode(&total))
}

/// The row of the one group that there is without `GROUP BY`, if it has no rows.
pub fn empty_row(grouping: &Grouping) -> Vec<Scalar> {
    let results = grouping.calls.iter().map(|call| Accumulator::Empty.result(call.function));
    results.chain(grouping.values.iter().map(|_| Scalar::Null)).collect()
}

/// The row of a group, given its partial and then, in order, those whose keys start with its own.
pub fn row_of(
    grouping: &Grouping,
    group: &[u8],
    mut next_member: impl FnMut() -> Result<Option<Bytes>, Error>,
) -> Result<Vec<Scalar>, Error> {
    let Partial::Group { values, mut accumulators } = decode(group)? else { return Err(misfit()) };
    accumulators.resize(grouping.calls.len(), Accumulator::Empty);
    let mut collectors = BTreeMap::new();
    while let Some(member) = next_member()? {
        let Partial::Member { aggregate, value, rows } = decode(&member)? else {
            return Err(misfit());
        };
        let at = usize::from(aggregate);
        let call = grouping.calls.get(at).ok_or_else(misfit)?;
        let Accumulator::Count(count) = accumulators[at] else { return Err(misfit()) };
        collectors.entry(at).or_insert_with(|| Collector::new(call, count)).add(value, rows);
        if call.function == Aggregate::Concat {
            check_row_size(collectors.values().map(Collector::size).sum())?;
        }
    }
    let results = grouping.calls.iter().zip(accumulators);
    let mut row: Vec<_> = results.map(|(call, state)| state.result(call.function)).collect();
    for (at, collector) in collectors {
        row[at] = collector.finish()?;
    }
    row.extend(values);
    Ok(row)
}

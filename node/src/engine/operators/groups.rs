//! `GROUP BY`: keepers make partial groups, and the coordinator merges them.
//!
//! An aggregate that must see each value gets a row for each. Their keys start with the group's,
//! so in order they come right behind it, without repeats.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, btree_map},
};

use kruh_messages::engine::KeyedRow;
use kruh_proto::{Error, Scalar, codec, codec::list, limits};
use kruh_sql::{
    Aggregate, Slots,
    accumulate::Accumulator,
    order::sort_key,
    plan::{AggregateCall, Grouping, misfit},
    text, text_too_long,
};
use serde::{Deserialize, Serialize};

use super::{sink::check_size, sorter::SortedBuffer};

/// The most that a value or an accumulator takes in a message, besides its text.
const VALUE_BYTES: usize = 48;

/// The groups of the rows of one pass.
pub(crate) struct Partials<'a> {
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

    pub fn take(&mut self, row: &Slots) -> Result<(), Error> {
        let Grouping { values, terms, calls, .. } = self.grouping;
        let values: Vec<_> = values.iter().map(|value| value.evaluate(row)).collect();
        check_size(values.iter().map(Scalar::size).sum())?;
        let mut key = Vec::new();
        for value in &values[..*terms] {
            sort_key::push(&mut key, value);
        }
        let mut accumulators = Vec::new();
        let mut member_bytes = 0;
        for (aggregate, call) in (0_u16..).zip(calls) {
            let value = call.operand.evaluate(row);
            if !(call.is_distinct || call.function == Aggregate::Concat) || value == Scalar::Null {
                accumulators.push(Accumulator::of(call.function, value));
                continue;
            }
            accumulators.push(Accumulator::Empty);
            let mut key = [&key[..], &aggregate.to_be_bytes()].concat();
            sort_key::push(&mut key, &value);
            // 1 and 1.0 are equal, and yet read differently.
            if !call.is_distinct {
                key.push(matches!(value, Scalar::Real(_)).into());
            }
            member_bytes += key.len();
            check_size(member_bytes)?;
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

    pub fn into_rows(self) -> Vec<KeyedRow> {
        let entry = |(key, partial): (Vec<u8>, _)| KeyedRow {
            key: key.into(),
            row: codec::encode(&partial),
        };
        self.partials.into_iter().map(entry).collect()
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

/// Merges a keeper's partial into those on `buffer`.
pub fn merge_into(
    grouping: &Grouping,
    buffer: &mut SortedBuffer,
    partial: &KeyedRow,
) -> Result<(), Error> {
    match buffer.get(&partial.key).map(decode).transpose()? {
        None => buffer.insert(&partial.key, &partial.row),
        Some(mut total) => {
            merge(grouping, &mut total, decode(&partial.row)?);
            buffer.insert(&partial.key, &codec::encode(&total));
        }
    }
    Ok(())
}

/// The row of the one group that there is without `GROUP BY`, if it has no rows.
pub fn empty_row(grouping: &Grouping) -> Vec<Scalar> {
    grouping.calls.iter().map(|call| Accumulator::Empty.result(call.function)).collect()
}

/// Takes the first group off `buffer`, and gives its row.
pub fn pop_row(
    grouping: &Grouping,
    buffer: &mut SortedBuffer,
) -> Result<Option<Vec<Scalar>>, Error> {
    let Some(group) = buffer.pop_first() else { return Ok(None) };
    let Partial::Group { values, mut accumulators } = decode(&group.row)? else {
        return Err(misfit());
    };
    accumulators.resize(grouping.calls.len(), Accumulator::Empty);
    let mut texts = BTreeMap::<usize, Vec<u8>>::new();
    while buffer.first_key().is_some_and(|key| key.starts_with(&group.key)) {
        let member = decode(&buffer.pop_first().ok_or_else(misfit)?.row)?;
        let Partial::Member { aggregate, value, rows } = member else { return Err(misfit()) };
        let at = aggregate.into();
        let call = grouping.calls.get(usize::from(aggregate)).ok_or_else(misfit)?;
        if call.function == Aggregate::Concat {
            concatenate(texts.entry(at), call, &value, if call.is_distinct { 1 } else { rows });
            check_size(texts.values().map(Vec::len).sum())?;
        } else {
            accumulators[at].merge(Accumulator::of(call.function, value));
        }
    }
    let results = grouping.calls.iter().zip(accumulators);
    let mut row: Vec<_> = results.map(|(call, it)| it.result(call.function)).collect();
    for (at, text) in texts {
        if text.len() > limits::VALUE_BYTES {
            return Err(text_too_long());
        }
        row[at] = Scalar::Text(text.into());
    }
    row.extend(values);
    Ok(Some(row))
}

/// Appends `value` so many times, and stops once the text is longer than a value may be.
fn concatenate(
    place: btree_map::Entry<usize, Vec<u8>>,
    call: &AggregateCall,
    value: &Scalar,
    times: u64,
) {
    let separator = call.separator.as_ref().map_or(Some(",".into()), text).unwrap_or_default();
    let value = text(value).unwrap_or_default();
    let is_first = matches!(place, btree_map::Entry::Vacant(_));
    let joined = place.or_default();
    for time in 0..times.min(limits::VALUE_BYTES as u64 + 2) {
        if joined.len() > limits::VALUE_BYTES {
            break;
        }
        if !(is_first && time == 0) {
            joined.extend(&separator);
        }
        joined.extend(&value);
    }
}

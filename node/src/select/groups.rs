//! `GROUP BY`: keepers make partial groups, and the asked node merges them.
//!
//! An aggregate that must see each value gets an entry for each. Their keys start with the group's,
//! so in order they come right behind it, without repeats.

use std::collections::{BTreeMap, btree_map};

use kruh_proto::{
    Error, Scalar, codec, limits,
    select::{Accumulator, Entry, Partial},
};

use super::{
    accumulate, keys,
    plan::{Call, Grouping, misfit},
    shelf::Shelf,
    sink::check_size,
};
use crate::sql::{Aggregate, Slots, text, text_too_long};

/// The most that a value or an accumulator takes in a message, besides its text.
const VALUE_BYTES: usize = 48;

/// The groups of the rows of one pass.
pub(super) struct Partials<'a> {
    grouping: &'a Grouping,
    partials: BTreeMap<Vec<u8>, Partial>,
    bytes: usize,
}

impl Call {
    fn needs_members(&self) -> bool {
        self.is_distinct || self.function == Aggregate::Concat
    }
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
        values[..*terms].iter().for_each(|value| keys::push(&mut key, value));
        let (mut accumulators, mut member_bytes) = (Vec::new(), 0);
        for (aggregate, call) in (0_u16..).zip(calls) {
            let value = call.operand.evaluate(row);
            if !call.needs_members() || value == Scalar::Null {
                accumulators.push(accumulate::single(call.function, value));
                continue;
            }
            accumulators.push(Accumulator::Empty);
            let mut key = [&key[..], &aggregate.to_be_bytes()].concat();
            keys::push(&mut key, &value);
            // 1 and 1.0 are equal, and yet read differently.
            key.extend((!call.is_distinct).then_some(u8::from(matches!(value, Scalar::Real(_)))));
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
                self.grouping.merge(total.get_mut(), partial);
                self.bytes += size(total.get());
            }
        }
    }

    /// Its entries, and their bytes.
    pub fn size(&self) -> (usize, usize) {
        (self.partials.len(), self.bytes)
    }

    pub fn into_entries(self) -> Vec<Entry> {
        let entry =
            |(key, partial): (Vec<u8>, _)| Entry { key: key.into(), row: codec::encode(&partial) };
        self.partials.into_iter().map(entry).collect()
    }
}

fn size(partial: &Partial) -> usize {
    match partial {
        Partial::Group { values, accumulators } => {
            let sizes =
                values.iter().map(Scalar::size).chain(accumulators.iter().map(accumulate::size));
            sizes.map(|size| VALUE_BYTES + size).sum()
        }
        Partial::Member { value, .. } => VALUE_BYTES + value.size(),
    }
}

fn decode(row: &[u8]) -> Result<Partial, Error> {
    codec::decode(row).map_err(|_| misfit())
}

impl Grouping {
    /// Columns outside aggregates come from the row of the last `min` or `max`, as in SQLite. Where
    /// that leaves a choice, the least values win, so that the answer is always the same.
    fn merge(&self, total: &mut Partial, more: Partial) {
        match (total, more) {
            (
                Partial::Group { values, accumulators },
                Partial::Group { values: other_values, accumulators: others },
            ) => {
                let is_extreme =
                    |call: &Call| matches!(call.function, Aggregate::Min | Aggregate::Max);
                let deciding = self.calls.iter().rposition(is_extreme);
                let rank = deciding
                    .and_then(|at| Some(accumulate::rank(others.get(at)?, accumulators.get(at)?)));
                if rank
                    .filter(|rank| rank.is_ne())
                    .unwrap_or_else(|| other_values.cmp(values))
                    .is_lt()
                {
                    *values = other_values;
                }
                accumulators
                    .iter_mut()
                    .zip(others)
                    .for_each(|(total, more)| accumulate::merge(total, more));
            }
            (Partial::Member { rows, .. }, Partial::Member { rows: more, .. }) => {
                *rows = rows.saturating_add(more);
            }
            _ => {}
        }
    }

    /// Merges a keeper's partial into those on `shelf`.
    pub fn merge_into(&self, shelf: &mut Shelf, entry: &Entry) -> Result<(), Error> {
        match shelf.get(&entry.key).map(decode).transpose()? {
            None => shelf.insert(&entry.key, &entry.row),
            Some(mut total) => {
                self.merge(&mut total, decode(&entry.row)?);
                shelf.insert(&entry.key, &codec::encode(&total));
            }
        }
        Ok(())
    }

    /// The row of the one group that there is without `GROUP BY`, if it has no rows.
    pub fn empty_row(&self) -> Vec<Scalar> {
        self.calls
            .iter()
            .map(|call| accumulate::result(call.function, Accumulator::Empty))
            .collect()
    }

    /// Takes the first group off `shelf`, and gives its row.
    pub fn pop_row(&self, shelf: &mut Shelf) -> Result<Option<Vec<Scalar>>, Error> {
        let Some(group) = shelf.pop_first() else { return Ok(None) };
        let Partial::Group { values, mut accumulators } = decode(&group.row)? else {
            return Err(misfit());
        };
        accumulators.resize(self.calls.len(), Accumulator::Empty);
        let mut texts = BTreeMap::<usize, Vec<u8>>::new();
        while shelf.first_key().is_some_and(|key| key.starts_with(&group.key)) {
            let member = decode(&shelf.pop_first().ok_or_else(misfit)?.row)?;
            let Partial::Member { aggregate, value, rows } = member else { return Err(misfit()) };
            let (at, call) =
                (aggregate.into(), self.calls.get(usize::from(aggregate)).ok_or_else(misfit)?);
            if call.function == Aggregate::Concat {
                concatenate(texts.entry(at), call, &value, if call.is_distinct { 1 } else { rows });
                check_size(texts.values().map(Vec::len).sum())?;
            } else {
                accumulate::merge(&mut accumulators[at], accumulate::single(call.function, value));
            }
        }
        let results = self.calls.iter().zip(accumulators);
        let mut row: Vec<_> =
            results.map(|(call, it)| accumulate::result(call.function, it)).collect();
        for (at, text) in texts {
            if text.len() > limits::VALUE_BYTES {
                return Err(text_too_long());
            }
            row[at] = Scalar::Text(text.into());
        }
        row.extend(values);
        Ok(Some(row))
    }
}

/// It stops once the text is longer than a value may be.
fn concatenate(place: btree_map::Entry<usize, Vec<u8>>, call: &Call, value: &Scalar, times: u64) {
    let separator = call.separator.as_ref().map_or(Some(",".into()), text).unwrap_or_default();
    let (value, is_first) =
        (text(value).unwrap_or_default(), matches!(place, btree_map::Entry::Vacant(_)));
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

//! What becomes of the rows of a pass: entries for a pile, rows of the answer, or partial groups.

use bytes::Bytes;
use kruh_proto::{
    Error, Scalar, limits,
    query::Quota,
    select::{Entry, Output, Pile, Tuple},
};

use super::{
    groups::Partials,
    keys,
    plan::{Plan, Program, misfit},
    shelf::Sorter,
};
use crate::sql::{Node, Slots};

/// Well within what a list in a message may have.
pub(super) const MOST_ENTRIES: usize = 1 << 16;

pub(super) struct Sink<'a> {
    plan: &'a Plan,
    kind: Kind<'a>,
    entries: Vec<Entry>,
    bytes: usize,
    quota: Quota,
}

enum Kind<'a> {
    Nothing,
    Pile(Packer<'a>),
    Rows,
    Sorted(Sorter),
    Groups(Partials<'a>),
}

/// Makes a pile's entries.
pub(super) struct Packer<'a> {
    keys: &'a [Node],
    slots: Vec<usize>,
    /// The rows are the left side of a left join, so even one that can match nothing is needed.
    keeps_all: bool,
    unmatched: u32,
}

impl<'a> Sink<'a> {
    /// `pile` is the one that the rows would be for.
    pub fn new(
        program: &'a Program,
        output: &Output,
        pile: Pile,
        quota: Quota,
    ) -> Result<Self, Error> {
        let plan = &program.plan;
        let kind = match output {
            Output::Nothing => Kind::Nothing,
            Output::Pile | Output::Rehash(_) => Kind::Pile(Packer::new(program, pile)),
            Output::Rows => Kind::Rows,
            Output::Sorted(window) => Kind::Sorted(Sorter::new(window.clone(), usize::MAX)),
            Output::Groups => {
                Kind::Groups(Partials::new(plan.grouping.as_ref().ok_or_else(misfit)?))
            }
        };
        Ok(Self { plan, kind, entries: Vec::new(), bytes: 0, quota })
    }

    pub fn take(&mut self, origin: &Bytes, row: &Slots) -> Result<(), Error> {
        let entry = match &mut self.kind {
            Kind::Nothing => None,
            Kind::Pile(packer) => packer.pack(row)?,
            Kind::Rows => {
                Some(Entry { key: origin.to_vec().into(), row: pack(&self.plan.values(row))? })
            }
            Kind::Sorted(sorter) => return self.plan.offer(sorter, row, &[]),
            Kind::Groups(partials) => return partials.take(row),
        };
        self.bytes += entry.as_ref().map_or(0, Entry::size);
        self.entries.extend(entry);
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        let (entries, bytes) = match &self.kind {
            Kind::Sorted(sorter) => (sorter.shelf.len(), sorter.shelf.bytes()),
            Kind::Groups(partials) => partials.size(),
            _ => (self.entries.len(), self.bytes),
        };
        entries >= (self.quota.rows as usize).clamp(1, MOST_ENTRIES)
            || bytes >= (self.quota.bytes as usize).clamp(1, limits::BATCH_BYTES)
    }

    pub fn finish(self) -> Result<Vec<Entry>, Error> {
        let entries = match self.kind {
            Kind::Sorted(mut sorter) => std::iter::from_fn(|| sorter.shelf.pop_first()).collect(),
            Kind::Groups(partials) => partials.into_entries(),
            _ => self.entries,
        };
        // Only the last row can have taken it past its quota.
        check_size(
            entries.iter().map(Entry::size).sum::<usize>().saturating_sub(limits::BATCH_BYTES),
        )?;
        Ok(entries)
    }
}

impl<'a> Packer<'a> {
    pub fn new(program: &'a Program, pile: Pile) -> Self {
        // The first table is joined to nothing, so its rows are ready for the second step.
        let pile = if pile == Pile::Table(0) { Pile::Joined(1) } else { pile };
        let (Pile::Table(number) | Pile::Joined(number)) = pile;
        let (keys, slots, keeps_all) = match (pile, program.steps.get(usize::from(number))) {
            (Pile::Table(_), Some(step)) => (&step.own_keys[..], step.slots.clone(), false),
            (_, step) => (
                step.map_or(&[][..], |step| &step.earlier_keys),
                program.slots_before(number.into()),
                step.is_some_and(|step| program.plan.sources[step.table].is_optional),
            ),
        };
        Self { keys, slots, keeps_all, unmatched: 0 }
    }

    /// `None` if the row can have no part in the join.
    pub fn pack(&mut self, row: &Slots) -> Result<Option<Entry>, Error> {
        let key = match join_key(self.keys, row) {
            Some(key) => key,
            None if self.keeps_all => {
                // Any node will do for these, so they get keys that spread them.
                self.unmatched += 1;
                self.unmatched.to_be_bytes().to_vec()
            }
            None => return Ok(None),
        };
        let values: Vec<_> =
            self.slots.iter().map(|&slot| Node::Slot(slot).evaluate(row)).collect();
        entry(key, &values).map(Some)
    }
}

impl Plan {
    pub fn values(&self, row: &Slots) -> Vec<Scalar> {
        self.outputs.iter().map(|output| output.evaluate(row)).collect()
    }

    /// Gives `sorter` the answer's row for `row`, unless it has no use for it. `rank` breaks ties
    /// between groups.
    pub fn offer(&self, sorter: &mut Sorter, row: &Slots, rank: &[Scalar]) -> Result<(), Error> {
        let mut key = Vec::new();
        for (term, direction) in &self.order {
            keys::push_directed(&mut key, &term.evaluate(row), *direction);
            check_size(key.len())?;
        }
        let distinct = self.is_distinct.then(|| self.values(row));
        if let Some(values) = &distinct {
            check_size(values.iter().map(Scalar::size).sum())?;
            keys::push_identity(&mut key, values);
        } else {
            let identity: Vec<_> = self.identity.iter().map(|key| key.evaluate(row)).collect();
            keys::push_identity(&mut key, identity.iter().chain(rank));
        }
        if sorter.wants(&key) {
            sorter.insert(&entry(key, &distinct.unwrap_or_else(|| self.values(row)))?);
        }
        Ok(())
    }
}

/// `None` if a part of it is null, and so equal to nothing.
pub(super) fn join_key(parts: &[Node], row: &Slots) -> Option<Vec<u8>> {
    let mut key = Vec::new();
    for part in parts {
        keys::push(&mut key, &Some(part.evaluate(row)).filter(|value| *value != Scalar::Null)?);
    }
    Some(key)
}

fn entry(key: Vec<u8>, values: &[Scalar]) -> Result<Entry, Error> {
    let entry = Entry { key: key.into(), row: pack(values)? };
    check_size(entry.size()).map(|()| entry)
}

pub(super) fn pack(values: &[Scalar]) -> Result<Bytes, Error> {
    check_size(values.iter().map(Scalar::size).sum())?;
    Ok(Tuple::pack(values).0)
}

pub(super) fn check_size(row_bytes: usize) -> Result<(), Error> {
    if row_bytes > limits::SELECT_ROW_BYTES {
        return Err(Error::invalid(format!(
            "a row has at most {} MiB, with what it is joined, grouped or sorted by",
            limits::SELECT_ROW_BYTES >> 20
        )));
    }
    Ok(())
}

//! What becomes of the rows of a pass: rows for a join, rows of the answer, or partial groups.

use bytes::{Bytes, BytesMut};
use kruh_messages::engine::{KeyedRow, Output, Quota, Relation};
use kruh_proto::{Error, Scalar, limits, select::Tuple};
use kruh_sql::{
    Expr, Slots, check_row_size,
    groups::Partials,
    order::sort_key,
    plan::{PhysicalPlan, Plan, misfit},
};

use super::{key_filters::KeyFilters, record, sorter::Sorter};
use crate::storage::LiveInPlace;

/// Packed records share buffers of this size, which saves an allocation for each.
const BUFFER_BYTES: usize = 16 << 10;
/// Room for what a packed record has besides its key and its value.
const HEADER_BYTES: usize = 64;

pub(crate) struct Sink<'a> {
    plan: &'a Plan,
    kind: Kind<'a>,
    rows: Vec<KeyedRow>,
    bytes: usize,
    quota: Quota,
    buffer: BytesMut,
}

enum Kind<'a> {
    Nothing,
    Relation(JoinPacker<'a>),
    Rows,
    Sorted(Sorter),
    /// The sorter of a run. That holds the snapshot too, so it needs no values of records.
    Run(&'a mut Sorter),
    Groups(Partials<'a>),
}

impl<'a> Sink<'a> {
    /// `relation` is the one that the rows would be for.
    pub fn new(
        physical: &'a PhysicalPlan,
        output: &Output,
        relation: Relation,
        filters: Option<KeyFilters<'a>>,
        quota: Quota,
    ) -> Result<Self, Error> {
        let plan = &physical.plan;
        let kind = match output {
            Output::Nothing => Kind::Nothing,
            Output::Relation | Output::Rehash { .. } => {
                Kind::Relation(JoinPacker { filters, ..JoinPacker::new(physical, relation) })
            }
            Output::Rows => Kind::Rows,
            Output::Sorted(window) => Kind::Sorted(Sorter::new(window.clone(), usize::MAX)),
            Output::Groups => {
                Kind::Groups(Partials::new(plan.grouping.as_ref().ok_or_else(misfit)?))
            }
            Output::Run { .. } => return Err(misfit()),
        };
        Ok(Self { plan, kind, rows: Vec::new(), bytes: 0, quota, buffer: BytesMut::new() })
    }

    pub fn for_run(plan: &'a Plan, sorter: &'a mut Sorter, quota: Quota) -> Self {
        Self {
            plan,
            kind: Kind::Run(sorter),
            rows: Vec::new(),
            bytes: 0,
            quota,
            buffer: BytesMut::new(),
        }
    }

    pub fn takes_nothing(&self) -> bool {
        matches!(self.kind, Kind::Nothing)
    }

    /// Whether the sink takes whole records as they come, with nothing computed from them.
    pub fn takes_plain_records(&self) -> bool {
        matches!(self.kind, Kind::Rows) && self.plan.returns_records && self.plan.outputs.is_empty()
    }

    /// What [`Self::take`] does for a plain record, with a single copy.
    pub fn take_plain_record(&mut self, key: &[u8], live: &LiveInPlace) {
        let bytes = key.len() + live.value.len();
        if self.buffer.capacity() < bytes + HEADER_BYTES {
            self.buffer.reserve(BUFFER_BYTES.max(bytes + HEADER_BYTES));
        }
        let row = record::pack_in_place(key, live, &Scalar::Null, &mut self.buffer);
        let key = row.slice(row.len() - bytes..row.len() - live.value.len());
        self.bytes += key.len() + row.len();
        self.rows.push(KeyedRow { key, row });
    }

    /// `origin` is the key and the record that the row started from, unless it is from a join table.
    pub fn take(
        &mut self,
        origin: Option<(&[u8], &LiveInPlace)>,
        row: &Slots,
    ) -> Result<(), Error> {
        let plan = self.plan;
        let buffer = &mut self.buffer;
        let mut output = |has_value| match origin {
            Some((key, live)) if plan.returns_records => {
                let sorted_by = plan.outputs.first().map_or(Scalar::Null, |by| by.evaluate(row));
                if buffer.capacity() < BUFFER_BYTES / 8 {
                    buffer.reserve(BUFFER_BYTES);
                }
                let live = LiveInPlace { value: if has_value { live.value } else { &[] }, ..*live };
                Ok(record::pack_in_place(key, &live, &sorted_by, buffer))
            }
            _ => pack(&output_values(plan, row)),
        };
        let keyed = match &mut self.kind {
            Kind::Nothing => None,
            Kind::Relation(packer) => packer.pack(row)?,
            Kind::Rows => {
                let row = output(true)?;
                // A copy, so that a short row does not keep its whole record in memory.
                let key = origin.map_or(&[][..], |(key, _)| key);
                buffer.extend_from_slice(key);
                Some(KeyedRow { key: buffer.split().freeze(), row })
            }
            Kind::Sorted(sorter) => return offer(sorter, plan, row, &[], || output(true)),
            Kind::Run(sorter) => return offer(sorter, plan, row, &[], || output(false)),
            Kind::Groups(partials) => return partials.take(row),
        };
        if let Some(keyed) = keyed {
            self.bytes += keyed.size();
            self.rows.push(keyed);
        }
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        let (rows, bytes) = match &self.kind {
            Kind::Sorted(sorter) => (sorter.buffer.len(), sorter.buffer.bytes()),
            Kind::Groups(partials) => partials.size(),
            _ => (self.rows.len(), self.bytes),
        };
        self.quota.is_met_by(rows, bytes)
    }

    pub fn finish(self) -> Result<Vec<KeyedRow>, Error> {
        let rows = match self.kind {
            Kind::Sorted(mut sorter) => std::iter::from_fn(|| sorter.buffer.pop_first()).collect(),
            Kind::Groups(partials) => partials
                .into_entries()
                .map(|(key, row)| KeyedRow { key: key.into(), row })
                .collect(),
            _ => self.rows,
        };
        // Only the last row can have taken the batch past its quota.
        let bytes: usize = rows.iter().map(KeyedRow::size).sum();
        check_row_size(bytes.saturating_sub(limits::BATCH_BYTES))?;
        Ok(rows)
    }
}

/// Gives `sorter` the answer's row for `row`, which `output` makes, unless it has no use for it. `rank`
/// breaks ties between groups.
pub(crate) fn offer(
    sorter: &mut Sorter,
    plan: &Plan,
    row: &Slots,
    rank: &[Scalar],
    output: impl FnOnce() -> Result<Bytes, Error>,
) -> Result<(), Error> {
    let mut key = Vec::with_capacity(64);
    for (term, direction) in &plan.order {
        sort_key::push_directed(&mut key, &term.evaluate(row), *direction);
        check_row_size(key.len())?;
        if sorter.is_past(&key) {
            return Ok(());
        }
    }
    let identity = if plan.is_distinct { &plan.outputs } else { &plan.identity };
    let mut identity: Vec<_> = identity.iter().map(|part| part.evaluate(row)).collect();
    if !plan.is_distinct {
        identity.extend_from_slice(rank);
    }
    check_row_size(identity.iter().map(Scalar::size).sum())?;
    sort_key::push_identity(&mut key, &identity);
    if sorter.wants(&key) {
        let output = output()?;
        check_row_size(key.len() + output.len())?;
        sorter.insert(&key, &output);
    }
    Ok(())
}

pub(crate) fn output_values(plan: &Plan, row: &Slots) -> Vec<Scalar> {
    plan.outputs.iter().map(|output| output.output(row)).collect()
}

/// Makes the rows of one side of a join, each under the key that it is joined on.
pub(crate) struct JoinPacker<'a> {
    keys: &'a [Expr],
    slots: Vec<usize>,
    /// The rows are the left side of a left join, so even one that can match nothing is needed.
    keeps_all: bool,
    unmatched: u32,
    filters: Option<KeyFilters<'a>>,
}

impl<'a> JoinPacker<'a> {
    pub fn new(physical: &'a PhysicalPlan, relation: Relation) -> Self {
        // The first table is joined to nothing, so its rows are ready for the second step.
        let relation = if relation == Relation::Table(0) { Relation::Joined(1) } else { relation };
        let (Relation::Table(number) | Relation::Joined(number) | Relation::Filters(number)) =
            relation;
        let (keys, slots, keeps_all) = match (relation, physical.steps.get(usize::from(number))) {
            (Relation::Table(_), Some(step)) => (&step.own_keys[..], step.slots.clone(), false),
            (_, step) => (
                step.map_or(&[][..], |step| &step.earlier_keys),
                physical.slots_before(number.into()),
                step.is_some_and(|step| physical.plan.sources[step.table].is_optional),
            ),
        };
        Self { keys, slots, keeps_all, unmatched: 0, filters: None }
    }

    /// `None` if the row can have no part in the join.
    pub fn pack(&mut self, row: &Slots) -> Result<Option<KeyedRow>, Error> {
        let key = match join_key(self.keys, row) {
            Some(key) if self.filters.is_some_and(|filters| !filters.may_match(&key)) => {
                return Ok(None);
            }
            Some(key) => key,
            None if self.keeps_all => {
                // Any node will do for these, so they get keys that spread them.
                self.unmatched += 1;
                self.unmatched.to_be_bytes().to_vec()
            }
            None => return Ok(None),
        };
        let values: Vec<_> = self.slots.iter().map(|&slot| Expr::Slot(slot).output(row)).collect();
        let keyed = KeyedRow { key: key.into(), row: pack(&values)? };
        check_row_size(keyed.size())?;
        Ok(Some(keyed))
    }
}

/// `None` if a part of the key is null, and so equal to nothing.
pub(crate) fn join_key(parts: &[Expr], row: &Slots) -> Option<Vec<u8>> {
    let mut key = Vec::new();
    for part in parts {
        let value = part.evaluate(row);
        if value == Scalar::Null {
            return None;
        }
        sort_key::push(&mut key, &value);
    }
    Some(key)
}

pub(crate) fn pack(values: &[Scalar]) -> Result<Bytes, Error> {
    check_row_size(values.iter().map(Scalar::size).sum())?;
    Ok(Tuple::pack(values).0)
}

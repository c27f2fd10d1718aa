//! Reads a table by keys or through an index, where a statement needs few of its rows.

use std::collections::BTreeSet;

use kruh_proto::{Error, ErrorKind, Scalar, query::Row, select::Entry};

use super::{
    attempt::{Attempt, Stop},
    estimate::Estimate,
    joins::{BROADCAST_BYTES, footprint, pile_of},
    pass::load,
    plan::{Lookup, Program},
    reader::Reader,
    report::{Part, Stage},
    sink::Packer,
};
use crate::{
    query::Leading,
    sql::{Expression, Node, Slots},
};

/// Fetching a row costs about as much as scanning this many.
const FETCH_COST: f64 = 8.0;
/// So few are fetched whatever the table's size seems to be, and more than the second never are.
const FEW_VALUES: f64 = 64.0;
const MOST_VALUES: f64 = 20_000.0;
/// What the expressions over fetched rows may look at and make.
const MOST_WORK_BYTES: usize = 64 << 20;

/// Entries in the order in which a scan would give them, and the reader's surprises.
type Made = (Vec<Entry>, Vec<String>);

pub(super) fn is_worth_fetching(values: f64, table: Estimate) -> bool {
    values <= (table.rows / FETCH_COST).clamp(FEW_VALUES, MOST_VALUES)
}

impl Attempt<'_, '_> {
    /// A table's rows by their keys or through an index, if its filter or the order allows that.
    pub async fn shortlist(
        &mut self,
        step: usize,
        size: Estimate,
    ) -> Result<Option<Vec<Entry>>, Stop> {
        let program = self.program.clone();
        let (source, first) = (program.source(step), program.leading_term());
        let filter = source.filter.as_ref().and_then(as_text);
        let by = first.as_ref().and_then(|(term, ..)| as_text(term));
        // Without the whole filter, the leading rows would be the wrong ones.
        let leading = (by.as_deref().zip(first))
            .filter(|_| filter.is_some() == source.filter.is_some())
            .map(|(by, (_, descends, rows))| Leading { by, descends, rows });
        if leading.is_none() && (filter.is_none() || program.is_scan_better(size)) {
            return Ok(None);
        }
        let (queries, mut work) = (&self.run.selects.queries, self.run.index_work());
        let rows = queries.shortlist(&source.table, filter.as_deref(), leading, &mut work).await;
        self.run.report.absorb(work);
        self.admit(step, rows, "").await
    }

    pub async fn fetch_matches(
        &mut self,
        step: usize,
        lookup: &Lookup,
        size: Estimate,
    ) -> Result<Option<Vec<Entry>>, Stop> {
        let program = self.program.clone();
        let other =
            program.steps.iter().position(|step| step.table == lookup.other).unwrap_or(step);
        let Some(entries) = self.gathered.get(&pile_of(other)).cloned() else { return Ok(None) };
        let (shared, value) = (program.clone(), lookup.value.clone());
        let values =
            self.run.selects.work(move || shared.values_of(other, &entries, &value, size)).await?;
        let Some(values) = values else { return Ok(None) };
        let (source, mut work) = (program.source(step), self.run.index_work());
        let filter = source.filter.as_ref().and_then(as_text);
        let queries = &self.run.selects.queries;
        let rows = match values[..] {
            [] => Ok(Some(Vec::new())),
            _ => {
                queries
                    .matches(&source.table, &lookup.column, &values, filter.as_deref(), &mut work)
                    .await
            }
        };
        self.run.report.absorb(work);
        let how = format!(" by {} values of {}", values.len(), Node::named(&lookup.column));
        self.admit(step, rows, &how).await
    }

    /// Makes a pile's entries of records that were looked up.
    async fn admit(
        &mut self,
        step: usize,
        rows: Result<Option<Vec<Row>>, Error>,
        how: &str,
    ) -> Result<Option<Vec<Entry>>, Stop> {
        let (program, rows) = match rows {
            Ok(Some(rows)) => (self.program.clone(), rows),
            Err(error) if error.kind() != ErrorKind::Unavailable => return Err(error.into()),
            // A scan reports progress however long it takes, and names a shard that is lost.
            _ => return Ok(None),
        };
        let made = self.run.selects.work(move || program.entries_of(step, rows)).await?;
        let Some((entries, surprises)) = made else { return Ok(None) };
        let fits = match step {
            0 => 2 * footprint(&entries) <= self.holding.budget.left_bytes() / 2,
            _ => self.fits_broadcast(&entries),
        };
        if !fits {
            return Ok(None);
        }
        self.note_surprises(step, surprises);
        self.run.report.begin_read(&self.program, step, "index", how);
        self.run.report.count(Stage::Step(step, Part::Read), entries.len() as u64);
        Ok(Some(entries))
    }
}

impl Program {
    /// Whether the filter lets so many rows pass that no index can help: half of all, or enough
    /// for a scan to reach its `LIMIT` early.
    fn is_scan_better(&self, size: Estimate) -> bool {
        let plan = &self.plan;
        let is_ordered = plan.order.is_empty() || self.key_order().is_some();
        let stops_early = self.steps.len() == 1 && plan.grouping.is_none() && is_ordered;
        let wanted =
            plan.rows_wanted().filter(|_| stops_early).map_or(f64::MAX, |rows| rows as f64);
        let scanned = size.rows * (wanted / size.kept_rows).min(1.0);
        size.is_firm && scanned <= 2.0 * size.kept_rows
    }

    /// If only the first rows of one table are wanted: by what, whether it descends, and how many.
    fn leading_term(&self) -> Option<(Node, bool, u64)> {
        let plan = &self.plan;
        let (term, direction) = plan.order.first()?;
        let is_plain = self.steps.len() == 1 && plan.grouping.is_none() && !plan.is_distinct;
        // Keepers have their records in the order of keys anyway.
        if !is_plain || direction.nulls_are_largest || self.key_order().is_some() {
            return None;
        }
        Some((plan.over_columns(term), direction.descends, plan.rows_wanted()?))
    }

    /// The different values of an expression over a step's entries, unless they are too many to
    /// fetch from a table of this size.
    fn values_of(
        &self,
        step: usize,
        entries: &[Entry],
        value: &Node,
        size: Estimate,
    ) -> Result<Option<Vec<Scalar>>, Error> {
        let (mut slots, mut values, mut bytes) =
            (vec![Scalar::Null; self.plan.slots.len()], BTreeSet::new(), 0);
        for entry in entries {
            load(&mut slots, &self.steps[step].slots, &entry.row)?;
            let row = Slots::new(&slots);
            let value = value.evaluate(&row);
            bytes += row.work()?;
            values.extend(Some(value).filter(|value| *value != Scalar::Null));
            if !is_worth_fetching(values.len() as f64, size) || bytes > BROADCAST_BYTES {
                return Ok(None);
            }
        }
        Ok(Some(values.into_iter().collect()))
    }

    /// `None` if making them is too much for one task.
    fn entries_of(&self, step: usize, mut rows: Vec<Row>) -> Result<Option<Made>, Error> {
        rows.sort_by(|left, right| left.place.key.cmp(&right.place.key));
        if step == 0 && self.key_order() == Some(true) {
            rows.reverse();
        }
        let mut reader = Reader::new(&self.plan, self.steps[step].table, &self.steps[step].slots)?;
        let (mut packer, mut entries) = (Packer::new(self, pile_of(step)), Vec::new());
        let mut values = vec![Scalar::Null; self.plan.slots.len()];
        let mut bytes = 0;
        for record in rows {
            if reader.read(&record.place.key, &record.value, &mut values)? {
                let row = Slots::new(&values);
                let entry = packer.pack(&row)?;
                bytes += footprint(entry.as_slice()) + row.work()?;
                entries.extend(entry);
            }
            if bytes + reader.work > MOST_WORK_BYTES {
                return Ok(None);
            }
        }
        Ok(Some((entries, reader.surprises)))
    }
}

/// `None` if it is past the limits of an expression on its own.
fn as_text(node: &Node) -> Option<String> {
    Some(node.to_string()).filter(|text| Expression::parse(text).is_ok())
}

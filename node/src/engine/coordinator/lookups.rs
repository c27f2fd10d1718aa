//! Reads a table by keys or through an index, where a statement needs few of its rows.

use std::{collections::BTreeSet, time::Duration};

use kruh_messages::{
    engine::{Examined, KeyedRow},
    index::Index,
};
use kruh_proto::{Error, ErrorKind, Scalar, query::Row};
use kruh_sql::{
    Expr, Slots,
    plan::{Lookup, PhysicalPlan},
};

use super::{
    attempt::{Abort, Attempt},
    joins::{BROADCAST_BYTES, fits_broadcast, footprint, table_of},
    report::{Part, Stage},
};
use crate::engine::{
    access,
    access::read_matches,
    operators::{JoinPacker, MAX_WORK_BYTES, TableReader, load},
    planning::Estimate,
};

/// So few values are fetched whatever the table's size seems to be.
const FEW_VALUES: f64 = 64.0;
/// More values than this are never fetched.
const MAX_VALUES: f64 = 20_000.0;

pub(crate) fn is_worth_fetching(values: f64, table: Estimate) -> bool {
    values <= (table.rows / access::LOOKUP_COST as f64).clamp(FEW_VALUES, MAX_VALUES)
}

/// A table's rows by their keys or through an index, if its filter or the order allows that.
pub(crate) async fn look_up(
    attempt: &mut Attempt<'_>,
    step: usize,
    size: Estimate,
) -> Result<Option<Vec<KeyedRow>>, Abort> {
    let physical = attempt.physical.clone();
    let filter = &physical.source(step).filter;
    if physical.leading().is_none() && (filter.is_none() || is_scan_better(&physical, size)) {
        return Ok(None);
    }
    let names_its_keys = filter.as_ref().and_then(Expr::keys).is_some();
    let rows = async {
        let (indexes, deadline) = indexes_of(attempt, step, !names_its_keys).await?;
        let found =
            access::read(&mut attempt.index_reader(step, deadline), &indexes, false).await?;
        Ok(found.map(|found| found.rows))
    };
    let rows = rows.await;
    admit(attempt, step, rows, "").await
}

/// PIER's fetch matches: the rows of a step's table that match those of a table that is here already.
pub(crate) async fn fetch_matches(
    attempt: &mut Attempt<'_>,
    step: usize,
    lookup: &Lookup,
    size: Estimate,
) -> Result<Option<Vec<KeyedRow>>, Abort> {
    let physical = attempt.physical.clone();
    let other = physical.steps.iter().position(|step| step.table == lookup.other).unwrap_or(step);
    let Some(others) = attempt.gathered.get(&table_of(other)).cloned() else { return Ok(None) };
    let value = lookup.value.clone();
    let list = move || values_of(&physical, other, &others, &value, size);
    let Some(values) = attempt.execution.services.worker.compute(list).await? else {
        return Ok(None);
    };
    let column = Expr::named(&lookup.column);
    let rows = async {
        if values.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let (indexes, deadline) = indexes_of(attempt, step, column != Expr::Key).await?;
        read_matches(&mut attempt.index_reader(step, deadline), &indexes, &lookup.column, &values)
            .await
    };
    let rows = rows.await;
    admit(attempt, step, rows, &format!(" by {} values of {column}", values.len())).await
}

/// The indexes of a step's table, if they are needed, and a deadline that leaves time for a scan.
async fn indexes_of(
    attempt: &mut Attempt<'_>,
    step: usize,
    are_needed: bool,
) -> Result<(Vec<Index>, Duration), Error> {
    let deadline = attempt.execution.after(attempt.execution.timeout / 2);
    if !are_needed {
        return Ok((Vec::new(), deadline));
    }
    let table = &attempt.physical.source(step).table;
    Ok((attempt.execution.ready_indexes(table, deadline).await?, deadline))
}

/// Makes the rows for a join of records that were looked up. `None` leaves the table to a scan.
async fn admit(
    attempt: &mut Attempt<'_>,
    step: usize,
    records: Result<Option<Vec<Row>>, Error>,
    how: &str,
) -> Result<Option<Vec<KeyedRow>>, Abort> {
    let records = match records {
        Ok(Some(records)) => records,
        Err(error) if error.kind() != ErrorKind::Unavailable => return Err(error.into()),
        // A scan reports progress however long it takes, and names a shard that is lost.
        _ => return Ok(None),
    };
    let physical = attempt.physical.clone();
    let made = attempt
        .execution
        .services
        .worker
        .compute(move || rows_of(&physical, step, records))
        .await?;
    let Some((rows, examined)) = made else { return Ok(None) };
    let fits = match step {
        0 => 2 * footprint(&rows) <= attempt.workspace.budget.left_bytes() / 2,
        _ => fits_broadcast(attempt, &rows),
    };
    if !fits {
        return Ok(None);
    }
    attempt.observed.add(attempt.physical.steps[step].table, examined);
    let report = &mut attempt.execution.report;
    report.begin_read(&attempt.physical, step, "index", how);
    report.count(Stage::Step(step, Part::Read), rows.len() as u64);
    Ok(Some(rows))
}

/// Whether the filter lets so many rows pass that no index can help: half of all, or enough
/// for a scan to reach its `LIMIT` early.
fn is_scan_better(physical: &PhysicalPlan, size: Estimate) -> bool {
    let plan = &physical.plan;
    let is_ordered = plan.order.is_empty() || physical.key_order().is_some();
    let stops_early = physical.steps.len() == 1 && plan.grouping.is_none() && is_ordered;
    let wanted = plan.rows_wanted().filter(|_| stops_early).map_or(f64::MAX, |rows| rows as f64);
    let scanned = size.rows * (wanted / size.kept_rows).min(1.0);
    size.is_firm && scanned <= 2.0 * size.kept_rows
}

/// The different values of an expression over a step's rows, unless they are too many to
/// fetch from a table of this size.
fn values_of(
    physical: &PhysicalPlan,
    step: usize,
    rows: &[KeyedRow],
    value: &Expr,
    size: Estimate,
) -> Result<Option<Vec<Scalar>>, Error> {
    let mut slots = vec![Scalar::Null; physical.plan.slots.len()];
    let mut values = BTreeSet::new();
    let mut bytes = 0;
    for keyed in rows {
        load(&mut slots, &physical.steps[step].slots, &keyed.row)?;
        let row = Slots::new(&slots);
        let value = value.evaluate(&row);
        bytes += row.work()?;
        if value != Scalar::Null {
            values.insert(value);
        }
        if !is_worth_fetching(values.len() as f64, size) || bytes > BROADCAST_BYTES {
            return Ok(None);
        }
    }
    Ok(Some(values.into_iter().collect()))
}

/// The rows in the order in which a scan would give them. `None` if that is too much for one task.
fn rows_of(
    physical: &PhysicalPlan,
    step: usize,
    mut records: Vec<Row>,
) -> Result<Option<(Vec<KeyedRow>, Examined)>, Error> {
    records.sort_by(|left, right| left.place.key.cmp(&right.place.key));
    if step == 0 && physical.key_order() == Some(true) {
        records.reverse();
    }
    let mut reader =
        TableReader::new(&physical.plan, physical.steps[step].table, &physical.steps[step].slots)?;
    let mut packer = JoinPacker::new(physical, table_of(step));
    let mut rows = Vec::new();
    let mut values = vec![Scalar::Null; physical.plan.slots.len()];
    let mut bytes = 0;
    for record in records {
        if reader.read(&record.place.key, &record.value, &mut values)? {
            let row = Slots::new(&values);
            let keyed = packer.pack(&row)?;
            bytes += footprint(keyed.as_slice()) + row.work()?;
            rows.extend(keyed);
        }
        if bytes + reader.work > MAX_WORK_BYTES {
            return Ok(None);
        }
    }
    Ok(Some((rows, reader.examined)))
}

//! A keeper's part of reading rows by their keys. It applies the plan's filter.

use kruh_messages::engine::{FetchRows, Fetched, FetchedRows};
use kruh_proto::{Live, RecordKey, Scalar, limits};
use kruh_sql::{
    Expr, Fields,
    plan::{PhysicalPlan, misfit},
};

use crate::{
    engine::operators::{MAX_WORK_BYTES, TableReader},
    platform::Failure,
    storage::Snapshot,
};

pub(crate) fn read(
    physical: &PhysicalPlan,
    request: &FetchRows,
    keys: &[RecordKey],
    snapshot: &Snapshot,
    covered: &[bool],
) -> Result<FetchedRows, Failure> {
    let table = physical.steps.get(usize::from(request.step)).ok_or_else(misfit)?.table;
    let mut reader = TableReader::new(&physical.plan, table, &[])?;
    let by = physical.leading().map_or(Expr::Literal(Scalar::Null), |leading| leading.by);
    let mut rows = Vec::new();
    let mut bytes = 0;
    for ((key, record_key), is_covered) in request.keys.iter().zip(keys).zip(covered) {
        if bytes >= (request.bytes as usize).clamp(1, limits::BATCH_BYTES)
            || reader.work >= MAX_WORK_BYTES
        {
            break;
        }
        if !is_covered {
            rows.push(None);
            continue;
        }
        let mut fetched = Fetched::default();
        if let Some(Live { version, value, expires_ms }) = snapshot.live(record_key)? {
            let row = Fields::new(key.bytes(), &value);
            let sorted_by = by.evaluate(&row);
            bytes += sorted_by.size();
            fetched.found = Some((version, sorted_by));
            fetched.expires_ms = expires_ms;
            if reader.admits(key.bytes(), &row) {
                bytes += value.len();
                fetched.value = Some(value.clone());
            }
            reader.work += value.len() + row.work()?;
        }
        rows.push(Some(fetched));
    }
    Ok(FetchedRows { rows, examined: reader.examined })
}

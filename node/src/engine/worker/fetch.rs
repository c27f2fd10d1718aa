//! A keeper's part of reading rows by their keys. It applies the plan's filter.

use kruh_messages::engine::{FetchRows, Fetched, FetchedRows, Stability};
use kruh_proto::{RecordKey, Scalar, limits};
use kruh_sql::{
    Expr, Fields,
    plan::{PhysicalPlan, misfit},
};

use crate::{
    engine::operators::{MAX_WORK_BYTES, TableReader},
    index::Upkeep,
    platform::Failure,
    replication::{KeptRecords, Latest},
};

pub(crate) fn read(
    physical: &PhysicalPlan,
    request: &FetchRows,
    keys: &[RecordKey],
    kept: &KeptRecords<Latest>,
    upkeep: &[Upkeep],
) -> Result<FetchedRows, Failure> {
    let table = physical.steps.get(usize::from(request.step)).ok_or_else(misfit)?.table;
    let mut reader = TableReader::new(&physical.plan, table, &[])?;
    let by = physical.leading().map_or(Expr::Literal(Scalar::Null), |leading| leading.by);
    let mut rows = Vec::new();
    let mut bytes = 0;
    for ((key, record_key), place) in request.keys.iter().zip(keys).zip(&kept.places) {
        if bytes >= (request.bytes as usize).clamp(1, limits::BATCH_BYTES)
            || reader.work >= MAX_WORK_BYTES
        {
            break;
        }
        let Some(place) = *place else {
            rows.push(None);
            continue;
        };
        let (keeper, latest) = &kept.shards[place];
        let upkeep = &upkeep[place];
        let mut fetched = Fetched {
            shard: keeper.shard().id.prefix,
            issued: latest.last_version,
            token: upkeep.token,
            stability: Stability::Stable,
            found: None,
            value: None,
            expires_ms: None,
        };
        if let Some(record) = latest.record(record_key)?
            && let Some(value) = record.content.value()
        {
            let row = Fields::new(key.bytes(), value);
            let has_spellings =
                matches!(&by, Expr::Column(name) if row.spellings(name).nth(1).is_some());
            if has_spellings || upkeep.moving.contains(key) {
                fetched.stability = Stability::Movable;
            } else if !upkeep.has_settled_doubts && record.rank.accepted != keeper.epoch() {
                fetched.stability = Stability::InDoubt;
            }
            let sorted_by = by.evaluate(&row);
            bytes += sorted_by.size();
            fetched.found = Some((record.rank, sorted_by));
            fetched.expires_ms = record.expires_ms;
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

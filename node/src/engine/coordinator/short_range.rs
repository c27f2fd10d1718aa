//! The most frequent query: a short range of keys, with no filter, at a node that has all of its snapshot.
//!
//! Making a plan and a task for it, or waking a thread, would take longer than reading it.

use kruh_proto::{PackedRows, Prefix, RowPacker, Scalar};
use kruh_sql::plan::RecordQuery;

use super::execution::Execution;
use crate::{cut::Cut, storage::Snapshot};

const MAX_ROWS: u64 = 512;
const MAX_BYTES: usize = 128 << 10;

/// The whole answer. `None` if the query is of another kind, or its rows are too many or not in memory.
pub(super) async fn read(execution: &mut Execution, query: &RecordQuery) -> Option<PackedRows> {
    if query.by.is_some() || query.filter.is_some() {
        return None;
    }
    let cached = execution.view.cut().and_then(Cut::own_records)?.without_waiting();
    let query = query.clone();
    let (count, packer) = execution.services.env.computing(move || pack(&cached, query)).await?;
    let report = &mut execution.report;
    report.method = Some("scan");
    report.nodes.insert(execution.services.peers.me.id);
    report.totals.rows_read += count;
    report.totals.bytes += packer.bytes() as u64;
    Some(packer.finish())
}

fn pack(snapshot: &Snapshot, query: RecordQuery) -> Option<(u64, RowPacker)> {
    let RecordQuery { table, mut keys, order, after, limit, .. } = query;
    if let Some(after) = after {
        keys.continue_after(&after.key, order.keys_descend);
    }
    let mut scan = snapshot.scan(&table, &keys, order.keys_descend, &[Prefix::RING]);
    let mut packer = RowPacker::with_capacity(MAX_BYTES / 4);
    let mut count = 0;
    while Some(count) != limit
        && let Some((key, live)) = scan.step().ok()?
    {
        let live = live?;
        count += 1;
        if count > MAX_ROWS || packer.bytes() + live.value.len() > MAX_BYTES {
            return None;
        }
        packer.push(&Scalar::Null, key, live.value, live.version, live.expires_ms);
    }
    Some((count, packer))
}

//! Which tables there are: those with rows, and those that a shard has marked when it deleted one.

use std::{collections::BTreeMap, time::Duration};

use kruh_messages::{
    List,
    engine::{CountTables, FindTableMark, TableMarkFound, TableSizes, UnmarkTable},
};
use kruh_proto::{Error, Prefix, TableName, limits, report::TableSize};

use crate::{
    cut::Preference,
    engine::{Services, coordinator::incomplete, view::View},
    platform::Failure,
};

/// The next tables by name.
pub(crate) async fn list(
    services: &Services,
    view: &View,
    after: Option<TableName>,
    deadline: Duration,
) -> Result<Vec<TableSize>, Error> {
    let ask = |keeper, pin, within| {
        let count = CountTables { pin, within, after: after.clone() };
        async move {
            let TableSizes { covered, sizes } =
                services.peers.call_until(deadline, &keeper, count).await?;
            Ok((covered, sizes))
        }
    };
    let coverage = view.cover(vec![Prefix::RING], Preference::Keeper, deadline, ask).await?;
    if let Some(gap) = coverage.missing.first() {
        return Err(incomplete(services.router.unavailable(gap.start())));
    }
    let mut totals = BTreeMap::<_, TableSize>::new();
    for (table, rows, bytes) in coverage.answers.into_iter().flat_map(|(_, sizes)| sizes) {
        let total = totals.entry(table.clone()).or_default();
        total.table = table.to_string();
        total.rows = total.rows.saturating_add(rows);
        total.bytes = total.bytes.saturating_add(bytes);
    }
    // No keeper has left out any of the first ones.
    Ok(totals.into_values().take(limits::TABLES_IN_PAGE).collect())
}

/// Whether some shard has the table's mark. A shard that does not answer counts as having none.
pub(crate) async fn is_marked(
    services: &Services,
    table: &TableName,
    deadline: Duration,
) -> Result<bool, Error> {
    let ask = |keeper, within| async move {
        let find = FindTableMark { within, table: table.clone() };
        let TableMarkFound { covered, is_marked } =
            services.peers.call_until(deadline, &keeper, find).await?;
        Ok::<_, Failure>((covered, is_marked))
    };
    let coverage = services.router.cover(vec![Prefix::RING], deadline, ask).await?;
    Ok(coverage.answers.iter().any(|(_, is_marked)| *is_marked))
}

/// Has every shard delete its mark of the table.
pub(crate) async fn unmark(
    services: &Services,
    table: &TableName,
    deadline: Duration,
) -> Result<(), Error> {
    let ask = |keeper, within| async move {
        let unmark = UnmarkTable { within, table: table.clone() };
        let List(covered) = services.peers.call_until(deadline, &keeper, unmark).await?;
        Ok::<_, Failure>((covered, ()))
    };
    let coverage = services.router.cover(vec![Prefix::RING], deadline, ask).await?;
    coverage.missing.first().map_or(Ok(()), |gap| Err(services.router.unavailable(gap.start())))
}

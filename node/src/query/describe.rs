//! Which tables there are, and which columns they have. There is no schema, so both take a look at
//! the rows.

use std::collections::BTreeMap;

use kruh_proto::{
    Error, Prefix, TableName, limits,
    peer::{QueryRequest, Request, Response},
    query::{Batch, Bounds, Examined},
    report::TableSize,
};

use super::{
    Queries, Work,
    columns::{self, Notes},
    scan::live_value,
};
use crate::{seam::Failure, sql::Fields, storage::Snapshot};

/// How many of its own records a node looks at before it asks the keepers.
const GLANCED_RECORDS: usize = 64;

impl Queries {
    /// Looks at rows until each of `names` has been seen as a column, which takes the whole table
    /// only if one is not. No rows were examined if the table does not exist.
    pub async fn describe(
        &self,
        table: &TableName,
        names: &[String],
        work: &mut Work,
    ) -> Result<Examined, Error> {
        let ask = |keeper, within| {
            let (table, names, deadline) = (table.clone(), names.to_vec(), work.deadline);
            let request = Request::Query(QueryRequest::Describe { within, table, names });
            async move {
                match self.overlay.call_until(deadline, &keeper, &request).await? {
                    Response::Scanned { covered, batch } => Ok((covered, batch.examined)),
                    _ => Err(Failure::misfit()),
                }
            }
        };
        let (own, table, names) = (self.replication.own_snapshot(), table.clone(), names.to_vec());
        let glance = move || take_notes(&own, &[Prefix::RING], &table, names, GLANCED_RECORDS);
        let glanced = self.env.blocking(glance).await?;
        if glanced.is_complete() {
            return Ok(glanced.examined);
        }
        let coverage =
            self.replication.gateway.cover(vec![Prefix::RING], work.give_up, ask).await?;
        self.account(work, &coverage)?;
        let mut examined = Examined::default();
        coverage.answers.into_iter().for_each(|(_, more)| columns::combine(&mut examined, more));
        Ok(examined)
    }

    pub(super) async fn describe_own(
        &self,
        within: &[Prefix],
        table: TableName,
        names: Vec<String>,
    ) -> Result<Response, Failure> {
        let (snapshot, covered) = self.replication.current_snapshot(within).await;
        let look = move || {
            let Notes { examined, .. } =
                take_notes(&snapshot, &covered, &table, names, usize::MAX)?;
            Ok(Response::Scanned { covered, batch: Batch { examined, ..Default::default() } })
        };
        self.scan_in_turn(look).await
    }

    /// The next tables by name.
    pub async fn tables(
        &self,
        after: Option<TableName>,
        work: &mut Work,
    ) -> Result<Vec<TableSize>, Error> {
        let ask = |keeper, within| {
            let request = Request::Query(QueryRequest::Tables { within, after: after.clone() });
            let deadline = work.deadline;
            async move {
                match self.overlay.call_until(deadline, &keeper, &request).await? {
                    Response::Tables { covered, sizes } => Ok((covered, sizes)),
                    _ => Err(Failure::misfit()),
                }
            }
        };
        let coverage =
            self.replication.gateway.cover(vec![Prefix::RING], work.give_up, ask).await?;
        self.account(work, &coverage)?;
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

    pub(super) async fn count_own(
        &self,
        within: &[Prefix],
        after: Option<TableName>,
    ) -> Result<Response, Failure> {
        let (snapshot, covered) = self.replication.current_snapshot(within).await;
        let count = move || {
            let mut sizes = BTreeMap::<TableName, (u64, u64)>::new();
            for entry in covered.iter().flat_map(|part| snapshot.stamps(part.span(), None)) {
                let (_, key, stamp) = entry?;
                if let (Some((table, key)), Some(value_bytes)) = (key.split(), stamp.value_bytes)
                    && after.as_ref().is_none_or(|after| table > *after)
                {
                    let (rows, bytes) = sizes.entry(table).or_default();
                    (*rows, *bytes) =
                        (*rows + 1, *bytes + key.len() as u64 + u64::from(value_bytes));
                    if sizes.len() > limits::TABLES_IN_PAGE {
                        sizes.pop_last();
                    }
                }
            }
            let sizes = sizes.into_iter().map(|(table, (rows, bytes))| (table, rows, bytes));
            Ok(Response::Tables { sizes: sizes.collect(), covered })
        };
        self.scan_in_turn(count).await
    }
}

fn take_notes(
    snapshot: &Snapshot,
    covered: &[Prefix],
    table: &TableName,
    names: Vec<String>,
    most_records: usize,
) -> Result<Notes, Failure> {
    let (mut notes, everything) =
        (Notes::new(names), Bounds { from: None, to: None, prefix: None });
    let records = snapshot.scan(table, &everything, None, false).take(most_records);
    for scanned in records.take_while(|_| !covered.is_empty()) {
        let scanned = scanned?;
        if let Some((_, value)) = live_value(&scanned, covered)? {
            notes.take(&Fields::new(&scanned.key, &value));
        }
        if notes.is_complete() {
            break;
        }
    }
    Ok(notes)
}

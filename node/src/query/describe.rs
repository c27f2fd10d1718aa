//! Which tables there are, and which columns they have. There is no schema, so both take a look at
//! the rows.

use std::collections::BTreeMap;

use kruh_proto::{
    Error, Key, Prefix, Scalar, TableName, limits,
    peer::{QueryRequest, Request, Response},
    query::{Batch, Bounds, Examined, Place},
    report::TableSize,
};

use super::{
    Queries, Work,
    columns::{
        Notes, {self},
    },
    scan::{MOST_EXAMINED_BYTES, MOST_STEPS},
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
        let (own, own_table, own_names) =
            (self.replication.own_snapshot(), table.clone(), names.to_vec());
        let glance = move || {
            take_notes(&own, &[Prefix::RING], (&own_table, None), own_names, GLANCED_RECORDS)
        };
        let (mut unseen, mut after) = (names.to_vec(), None);
        let glanced = self.env.blocking(glance).await?.examined;
        let is_complete = |examined: &Examined| {
            examined.rows > 0 && names.iter().all(|name| examined.columns_found.contains(name))
        };
        if is_complete(&glanced) {
            return Ok(glanced);
        }
        // In rounds, so that the keepers stop when one has found a name, or nobody waits any more.
        let (mut examined, mut parts) = (Examined::default(), vec![Prefix::RING]);
        let patience = work.give_up.saturating_sub(self.env.now());
        loop {
            let ask = |keeper, within| {
                let (table, names, after, deadline) =
                    (table.clone(), unseen.clone(), after.clone(), work.deadline);
                let request =
                    Request::Query(QueryRequest::Describe { within, table, names, after });
                async move {
                    match self.overlay.call_until(deadline, &keeper, &request).await? {
                        Response::Scanned { covered, batch } => Ok((covered, batch)),
                        _ => Err(Failure::misfit()),
                    }
                }
            };
            let give_up = self.env.after(patience).min(work.deadline);
            let coverage = self.replication.gateway.cover(parts.clone(), give_up, ask).await?;
            self.account(work, &coverage)?;
            parts = parts.iter().flat_map(|part| part.without(&coverage.missing)).collect();
            let mut frontiers = Vec::new();
            for (_, batch) in coverage.answers {
                frontiers.extend(batch.frontier.map(|place| place.key));
                columns::combine(&mut examined, batch.examined);
            }
            after = frontiers.into_iter().min().map(Key::try_from).transpose()?;
            if after.is_none() || is_complete(&examined) {
                return Ok(examined);
            }
            unseen.retain(|name| !examined.columns_found.contains(name));
        }
    }

    pub(super) async fn describe_own(
        &self,
        within: &[Prefix],
        (table, after): (TableName, Option<Key>),
        names: Vec<String>,
    ) -> Result<Response, Failure> {
        let (snapshot, covered) = self.replication.current_snapshot(within).await;
        let look = move || {
            let batch =
                take_notes(&snapshot, &covered, (&table, after.as_ref()), names, MOST_STEPS)?;
            Ok(Response::Scanned { covered, batch })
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

/// A batch without rows. It has a frontier if it stopped before it had seen each name.
fn take_notes(
    snapshot: &Snapshot,
    covered: &[Prefix],
    (table, after): (&TableName, Option<&Key>),
    names: Vec<String>,
    most_records: usize,
) -> Result<Batch, Failure> {
    let everything = Bounds { from: None, to: None, prefix: None };
    let (mut notes, mut frontier, mut examined_bytes) = (Notes::new(names), None, 0);
    let records = snapshot.scan(table, &everything, after.map(Key::bytes), false);
    for (step, scanned) in records.take_while(|_| !covered.is_empty()).enumerate() {
        let scanned = scanned?;
        if let Some((key, value)) = scanned.to_row(covered)? {
            let row = Fields::new(&key, &value);
            notes.take(&row);
            examined_bytes += value.len() + row.work().unwrap_or(MOST_EXAMINED_BYTES);
        }
        if notes.is_complete() {
            break;
        }
        if step >= most_records || examined_bytes >= MOST_EXAMINED_BYTES {
            frontier = Some(Place { value: Scalar::Null, key: scanned.to_key() });
            break;
        }
    }
    Ok(Batch { rows: Vec::new(), frontier, examined: notes.examined })
}

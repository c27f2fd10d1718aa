//! PIER's joins. Each brings a table's rows to those of the tables before it, in one of three ways:
//!
//! - **Fetch matches**: if another table has few rows, only their matches are fetched, by key or
//!   through an index.
//! - **Broadcast**: a small table goes to every node that has rows to join with it.
//! - **Rehash**: both sides are sent across the nodes by the hash of what they are joined on. The table goes
//!   first, and a Bloom filter of its keys then stops most of the other side's rows that have no match.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures::future::join_all;
use kruh_messages::engine::{FilterKeys, IsRunning, KeyedRow, Output, Relation};
use kruh_proto::{Error, Peer, Prefix, select::Join};
use kruh_sql::{plan::Lookup, quote};

use super::{
    attempt::{Abort, Attempt},
    lookups::{fetch_matches, is_worth_fetching, look_up},
    scan::{Origin, Scan},
};
use crate::engine::{operators::size_text, planning::Estimate};

/// A broadcast is one message to each keeper.
pub(crate) const BROADCAST_BYTES: usize = 8 << 20;
pub(crate) const BROADCAST_ROWS: usize = 100_000;
/// What a row takes at the coordinator besides its bytes.
const ROW_BYTES: usize = 128;
/// Every keeper sends to each meeting node, so more would make the messages small and many.
const MAX_MEETING_NODES: usize = 32;

/// The relation in which a step's own rows wait.
pub(crate) fn table_of(step: usize) -> Relation {
    Relation::Table(step as u8)
}

/// Does what must be done before the answer's rows can be made, and tells where those start.
pub(crate) async fn prepare(
    attempt: &mut Attempt<'_>,
    join: Join,
    estimates: &[Estimate],
) -> Result<Origin, Abort> {
    let physical = attempt.physical.clone();
    let me = attempt.owner.coordinator.clone();
    let steps = physical.steps.len();
    let fetched = gather_small_tables(attempt, join, estimates).await?;
    let mut origin = match attempt.gathered.remove(&table_of(0)) {
        Some(rows) => {
            attempt.workspace.hold(table_of(0), &rows)?;
            Origin::Held { relation: table_of(0), nodes: vec![me] }
        }
        None => {
            attempt.execution.report.begin_read(&physical, 0, "scan", "");
            Origin::Table { step: 0, reverse: physical.key_order() == Some(true) }
        }
    };
    for step in 1..steps {
        if attempt.gathered.contains_key(&table_of(step)) {
            let is_fetch = fetched.contains(&step) || step == 1 && fetched.contains(&0);
            attempt.execution.report.begin_join(
                &physical,
                step,
                if is_fetch { "fetch" } else { "broadcast" },
            );
            continue;
        }
        let nodes = open_meeting(attempt, step).await?;
        attempt.execution.report.begin_read(&physical, step, "scan", "");
        attempt.execution.report.begin_join(&physical, step, "rehash");
        rehash(attempt, Origin::Table { step, reverse: false }, step, &nodes, false).await?;
        // A left join needs the rows without a match too.
        let is_filtered = !physical.source(step).is_optional;
        if is_filtered {
            gather_filters(attempt, step, &nodes).await?;
        }
        rehash(attempt, origin, step, &nodes, is_filtered).await?;
        origin = Origin::Held { relation: Relation::Joined(step as u8), nodes };
    }
    Ok(origin)
}

async fn rehash(
    attempt: &mut Attempt<'_>,
    origin: Origin,
    step: usize,
    nodes: &[Peer],
    is_filtered: bool,
) -> Result<(), Abort> {
    let output = Output::Rehash { nodes: nodes.to_vec(), is_filtered };
    let mut scan = Scan::new(attempt, origin, step, output);
    scan.start_in_stripes(attempt).await;
    scan.finish(attempt).await
}

/// Brings here the meeting nodes' filters of a step's table, which then travel as a broadcast does.
async fn gather_filters(
    attempt: &mut Attempt<'_>,
    step: usize,
    nodes: &[Peer],
) -> Result<(), Abort> {
    let execution = &*attempt.execution;
    let max_bytes = (broadcast_bytes(attempt) / nodes.len()) as u32;
    let request = FilterKeys { attempt: attempt.owner.attempt, step: step as u8, max_bytes };
    let mut calls = Vec::new();
    for node in nodes {
        calls.push(execution.call(node, || request.clone()));
    }
    let mut filters = Vec::new();
    for (node, filter) in nodes.iter().zip(join_all(calls).await) {
        let filter = filter.map_err(|failure| Abort::lost(failure.at(node)))?;
        filters.push(KeyedRow { key: Bytes::new(), row: filter });
    }
    attempt.execution.report.totals.rounds += 1;
    attempt.broadcast_memory.add(footprint(&filters))?;
    attempt.gathered.insert(Relation::Filters(step as u8), filters);
    Ok(())
}

/// Brings here the tables that are small, or of which little is needed, the smallest first.
/// Returns the steps whose rows were fetched as matches.
async fn gather_small_tables(
    attempt: &mut Attempt<'_>,
    join: Join,
    estimates: &[Estimate],
) -> Result<BTreeSet<usize>, Abort> {
    let physical = attempt.physical.clone();
    let estimate = |table: usize| estimates.get(table).copied().unwrap_or_default();
    let mut by_size = Vec::from_iter(physical.steps.iter().map(|step| step.table).enumerate());
    by_size.sort_by_key(|&(step, table)| (estimate(table).kept_rows as u64, step == 0));
    let may_look_up =
        (join == Join::Auto || by_size.len() == 1) && !attempt.execution.allow_partial;
    let lookups = if may_look_up { physical.plan.lookups() } else { Vec::new() };
    let mut fetched = BTreeSet::new();
    for (turn, &(step, table)) in by_size.iter().enumerate() {
        let mut rows = None;
        for lookup in lookups.iter().filter(|lookup| lookup.table == table) {
            rows = fetch_matches(attempt, step, lookup, estimate(table)).await?;
            if rows.is_some() {
                fetched.insert(step);
                break;
            }
        }
        if rows.is_none() && may_look_up {
            rows = look_up(attempt, step, estimate(table)).await?;
        }
        let leads_to_matches = |lookup: &Lookup| {
            lookup.other == table
                && by_size[turn..].iter().any(|(_, later)| *later == lookup.table)
                && is_worth_fetching(estimate(table).kept_rows, estimate(lookup.table))
        };
        let seems_small = match join {
            _ if step == 0 => lookups.iter().any(leads_to_matches),
            Join::Auto => {
                estimate(table).kept_bytes < 2.0 * broadcast_bytes(attempt) as f64
                    && estimate(table).kept_rows < 2.0 * BROADCAST_ROWS as f64
            }
            forced => forced == Join::Broadcast,
        };
        if rows.is_none() && seems_small {
            rows = gather(attempt, step).await?;
        }
        match rows {
            Some(rows) => {
                attempt.broadcast_memory.add(footprint(&rows))?;
                attempt.gathered.insert(table_of(step), rows);
            }
            None if step > 0 && join == Join::Broadcast => {
                let table = quote(&physical.source(step).label);
                let size = size_text(broadcast_bytes(attempt));
                let cause = format!("a broadcast takes at most {BROADCAST_ROWS} rows or {size}");
                return Err(Error::invalid(format!("{table} is too large: {cause}")).into());
            }
            None => {}
        }
    }
    Ok(fetched)
}

/// A broadcast table is held twice here, and must leave room for the rest of the statement.
fn broadcast_bytes(attempt: &Attempt<'_>) -> usize {
    BROADCAST_BYTES.min(attempt.workspace.budget.left_bytes() / 4)
}

pub(crate) fn fits_broadcast(attempt: &Attempt<'_>, rows: &[KeyedRow]) -> bool {
    rows.len() <= BROADCAST_ROWS
        && rows.iter().map(KeyedRow::size).sum::<usize>() <= broadcast_bytes(attempt)
        && footprint(rows) <= attempt.workspace.budget.left_bytes() / 2
}

/// A table's rows by a scan, unless they turn out to be too many.
async fn gather(attempt: &mut Attempt<'_>, step: usize) -> Result<Option<Vec<KeyedRow>>, Abort> {
    attempt.execution.report.begin_read(&attempt.physical, step, "scan", "");
    let mut scan = Scan::new(attempt, Origin::Table { step, reverse: false }, 1, Output::Relation);
    scan.start_in_stripes(attempt).await;
    let mut rows = Vec::new();
    while !scan.is_done() {
        rows.extend(scan.round(attempt).await?);
        if !fits_broadcast(attempt, &rows) {
            return Ok(None);
        }
    }
    Ok(Some(rows))
}

/// Chooses the nodes at which a step's two sides meet, and starts their join tables there.
async fn open_meeting(attempt: &mut Attempt<'_>, step: usize) -> Result<Vec<Peer>, Abort> {
    attempt.view.whole_ring()?;
    let execution = &*attempt.execution;
    let id = attempt.owner.attempt;
    // Any call shows that the keeper is up.
    let ask = |keeper: Peer, within| async move {
        execution.call(&keeper, || IsRunning(id)).await.map(|_| (within, keeper))
    };
    let parts = Prefix::RING.without(&execution.missing);
    let coverage = execution.services.router.cover(parts, execution.give_up(), ask).await?;
    let mut nodes = BTreeMap::from_iter(coverage.answers);
    let me = &attempt.owner.coordinator;
    nodes.insert(me.id, me.clone());
    // Statements that run at the same time start at different nodes.
    let skipped = (id % nodes.len() as u64) as usize;
    let chosen = nodes.values().cycle().skip(skipped).take(nodes.len().min(MAX_MEETING_NODES));
    let nodes: Vec<_> = chosen.cloned().collect();
    attempt.execution.report.totals.rounds += coverage.rounds + 1;
    attempt.execution.go_without(coverage.missing)?;

    let attempt = &*attempt;
    let mut starts = Vec::new();
    for node in &nodes {
        for relation in [table_of(step), Relation::Joined(step as u8)] {
            starts.push(async move {
                attempt.hold_at(node, relation, &[]).await.map_err(|failure| failure.at(node))
            });
        }
    }
    join_all(starts).await.into_iter().collect::<Result<(), _>>().map_err(Abort::lost)?;
    Ok(nodes)
}

pub(crate) fn footprint(rows: &[KeyedRow]) -> usize {
    rows.iter().map(|keyed| ROW_BYTES + keyed.size()).sum()
}

//! PIER's joins. Each brings a table's rows to those of the tables before it, in one of three ways:
//!
//! - **Fetch matches**: if another table has few rows, only their matches are fetched, by key or
//!   through an index.
//! - **Broadcast**: a small table goes to every node that has rows to join with it.
//! - **Rehash**: both sides are sent across the nodes by the hash of what they are joined on.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use kruh_proto::{
    Error, Peer, Prefix,
    select::{Entry, Join, Output, PeerRequest, Pile},
};

use super::{
    attempt::{Attempt, Stop},
    budget::size_text,
    estimate::Estimate,
    lookups::is_worth_fetching,
    plan::Lookup,
    sink::Packer,
    sweep::Origin,
    worker::at,
};
use crate::sql::{Slots, quote};

/// A broadcast is one message to each keeper.
pub(super) const BROADCAST_BYTES: usize = 8 << 20;
const BROADCAST_ROWS: usize = 100_000;
/// What an entry takes at the asked node besides its bytes.
const ENTRY_BYTES: usize = 128;
/// Every keeper sends to each of them, so more would make the messages small and many.
const MOST_MEETING_NODES: usize = 32;

/// The pile in which a step's own rows wait.
pub(super) fn pile_of(step: usize) -> Pile {
    Pile::Table(step as u8)
}

impl Attempt<'_, '_> {
    /// Does what must be done before the answer's rows can be made, and tells where those start.
    pub async fn prepare_joins(&mut self, estimates: &[Estimate]) -> Result<Origin, Stop> {
        let (program, me) = (self.program.clone(), self.run.selects.overlay.me.clone());
        let steps = program.steps.len();
        if steps == 0 {
            let only_row = move || {
                let row = Slots::new(&[]);
                let holds = program.plan.conditions.iter().all(|it| it.holds(&row));
                let packed = Packer::new(&program, Pile::Joined(0)).pack(&row)?;
                row.work().map(|_| packed.filter(|_| holds))
            };
            let row = self.run.selects.work(only_row).await?;
            self.holding.hold(Pile::Joined(0), row.as_slice())?;
            return Ok(Origin::Piles { pile: Pile::Joined(0), nodes: vec![me] });
        }
        let fetched = self.gather_small_tables(estimates).await?;
        let mut origin = match self.gathered.remove(&pile_of(0)) {
            Some(entries) => {
                self.holding.hold(pile_of(0), &entries)?;
                Origin::Piles { pile: pile_of(0), nodes: vec![me] }
            }
            None => {
                self.run.report.begin_read(&program, 0, "scan", "");
                Origin::Table { step: 0, reverse: program.key_order() == Some(true) }
            }
        };
        for step in 1..steps {
            if self.gathered.contains_key(&pile_of(step)) {
                let is_fetch = fetched.contains(&step) || step == 1 && fetched.contains(&0);
                self.run.report.begin_join(
                    &program,
                    step,
                    if is_fetch { "fetch" } else { "broadcast" },
                );
                continue;
            }
            let nodes = self.open_meeting(step).await?;
            self.run.report.begin_read(&program, step, "scan", "");
            self.run.report.begin_join(&program, step, "rehash");
            let rehash = Output::Rehash(nodes.clone());
            self.sweep_all(Origin::Table { step, reverse: false }, step, rehash.clone()).await?;
            self.sweep_all(origin, step, rehash).await?;
            origin = Origin::Piles { pile: Pile::Joined(step as u8), nodes };
        }
        Ok(origin)
    }

    /// Brings here the tables that are small, or of which little is needed, the smallest first.
    /// Returns the steps whose rows were fetched as matches.
    async fn gather_small_tables(
        &mut self,
        estimates: &[Estimate],
    ) -> Result<BTreeSet<usize>, Stop> {
        let (program, join) = (self.program.clone(), self.run.select.join);
        let estimate = |table: usize| estimates.get(table).copied().unwrap_or_default();
        let mut by_size = Vec::from_iter(program.steps.iter().map(|step| step.table).enumerate());
        by_size.sort_by_key(|&(step, table)| (estimate(table).kept_rows as u64, step == 0));
        let may_look_up =
            (join == Join::Auto || by_size.len() == 1) && !self.run.select.allow_partial;
        let lookups = if may_look_up { program.plan.lookups() } else { Vec::new() };
        let mut fetched = BTreeSet::new();
        for (turn, &(step, table)) in by_size.iter().enumerate() {
            let mut entries = None;
            for lookup in lookups.iter().filter(|lookup| lookup.table == table) {
                if entries.is_none() {
                    entries = self.fetch_matches(step, lookup, estimate(table)).await?;
                    fetched.extend(entries.is_some().then_some(step));
                }
            }
            if entries.is_none() && may_look_up {
                entries = self.shortlist(step, estimate(table)).await?;
            }
            let leads_to_matches = |lookup: &Lookup| {
                lookup.other == table
                    && by_size[turn..].iter().any(|(_, later)| *later == lookup.table)
                    && is_worth_fetching(estimate(table).kept_rows, estimate(lookup.table))
            };
            let seems_small = match join {
                _ if step == 0 => lookups.iter().any(leads_to_matches),
                Join::Auto => {
                    estimate(table).kept_bytes < 2.0 * self.broadcast_bytes() as f64
                        && estimate(table).kept_rows < 2.0 * BROADCAST_ROWS as f64
                }
                forced => forced == Join::Broadcast,
            };
            if entries.is_none() && seems_small {
                entries = self.gather(step).await?;
            }
            match entries {
                Some(entries) => {
                    self.gathering.add(footprint(&entries))?;
                    self.gathered.insert(pile_of(step), entries);
                }
                None if step > 0 && join == Join::Broadcast => {
                    let (table, most) =
                        (quote(&program.source(step).label), size_text(self.broadcast_bytes()));
                    let cause =
                        format!("a broadcast takes at most {BROADCAST_ROWS} rows or {most}");
                    return Err(Error::invalid(format!("{table} is too large: {cause}")).into());
                }
                None => {}
            }
        }
        Ok(fetched)
    }

    /// It is held twice here, and must leave room for the rest of the statement.
    fn broadcast_bytes(&self) -> usize {
        BROADCAST_BYTES.min(self.holding.budget.left_bytes() / 4)
    }

    pub fn fits_broadcast(&self, entries: &[Entry]) -> bool {
        entries.len() <= BROADCAST_ROWS
            && entries.iter().map(Entry::size).sum::<usize>() <= self.broadcast_bytes()
            && footprint(entries) <= self.holding.budget.left_bytes() / 2
    }

    /// A table's rows by a scan, unless they turn out to be too many.
    async fn gather(&mut self, step: usize) -> Result<Option<Vec<Entry>>, Stop> {
        self.run.report.begin_read(&self.program, step, "scan", "");
        let mut sweep = self.sweep(Origin::Table { step, reverse: false }, 1, Output::Pile);
        let mut entries = Vec::new();
        while !sweep.is_done() {
            entries.extend(self.round(&mut sweep).await?);
            if !self.fits_broadcast(&entries) {
                return Ok(None);
            }
        }
        Ok(Some(entries))
    }

    /// Chooses the nodes at which a step's two sides meet, and starts their piles there.
    async fn open_meeting(&mut self, step: usize) -> Result<Vec<Peer>, Stop> {
        let (run, attempt) = (&*self.run, self.id);
        let ask = |keeper: Peer, within| async move {
            run.call(&keeper, PeerRequest::Enquire(attempt)).await.map(|_| (within, keeper))
        };
        let parts = Prefix::RING.without(&run.missing);
        let coverage = run.selects.replication.gateway.cover(parts, run.give_up(), ask).await?;
        let mut nodes = BTreeMap::from_iter(coverage.answers);
        nodes.entry(run.selects.overlay.me.id).or_insert_with(|| run.selects.overlay.me.clone());
        // Statements that run at the same time start at different nodes.
        let skipped = (attempt % nodes.len() as u64) as usize;
        let chosen = nodes.values().cycle().skip(skipped).take(nodes.len().min(MOST_MEETING_NODES));
        let nodes: Vec<_> = chosen.cloned().collect();
        self.run.report.totals.rounds += coverage.rounds + 1;
        self.run.go_without(coverage.missing)?;

        let (this, mut starts) = (&*self, Vec::new());
        for node in &nodes {
            for pile in [pile_of(step), Pile::Joined(step as u8)] {
                starts.push(async move {
                    this.hold(node, pile, &[]).await.map_err(|cause| at(node, cause))
                });
            }
        }
        join_all(starts).await.into_iter().collect::<Result<(), _>>().map_err(Stop::lost)?;
        Ok(nodes)
    }
}

pub(super) fn footprint(entries: &[Entry]) -> usize {
    entries.iter().map(|entry| ENTRY_BYTES + entry.size()).sum()
}

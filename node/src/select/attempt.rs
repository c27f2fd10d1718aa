//! Runs a statement at the node that was asked, from its text to its last row.
//!
//! Until the client has rows, an attempt can be thrown away for another: when a node that held rows
//! is lost, or when the keepers meet columns that the plan did not know of.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::FutureExt;
use kruh_proto::{
    Error, ErrorKind, Id, Peer, Prefix, limits,
    peer::Request,
    select::{Entry, Output, PeerRequest, PeerResponse, Pile, Recipe, Select},
};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{
    Selects,
    answer::Answer,
    budget::Charge,
    catalog::Catalog,
    estimate::{Estimate, estimate, join_order},
    piles::Holding,
    plan::{PLANNER, Program},
    reader::Listing,
    report::{Report, Stage, shorten},
    session::{
        Session, {self},
    },
    sweep::Origin,
};
use crate::{
    query::Work,
    seam::{Backoff, Failure},
    sql::quote,
};

const MOST_ATTEMPTS: u32 = 5;
const RETRY: Backoff = Backoff::millis(50, 1000);
/// The rows of a `*` are held back up to here. If there are more, the rest of the table is searched
/// for columns first, since none can be added once the client has rows.
const HELD_BACK_BYTES: usize = 4 << 20;
/// Each is a message of up to 8 MiB, and every keeper may want one at the same moment.
const CONCURRENT_HOLDS: usize = 4;
/// A look for a column may pass over a whole table without a word.
const CATALOG_TIME: Duration = Duration::from_secs(600);

/// What lasts from one attempt to the next.
pub(super) struct Run<'a> {
    pub selects: &'a Selects,
    pub select: &'a Select,
    session: &'a Session,
    /// The client's timeout: how long a node may take to answer, or a shard to get a keeper.
    pub patience: Duration,
    pub report: Report,
    pub missing: Vec<Prefix>,
    /// The client has rows, or no new plan may be made.
    is_final: bool,
}

pub(super) struct Attempt<'r, 'a> {
    pub run: &'r mut Run<'a>,
    pub id: u64,
    pub recipe: Recipe,
    pub program: Arc<Program>,
    pub holding: Arc<Holding>,
    /// Tables that have been brought here, and the memory for them.
    pub gathered: BTreeMap<Pile, Vec<Entry>>,
    pub gathering: Charge,
    /// The nodes that may hold piles.
    holders: Mutex<BTreeMap<Id, Peer>>,
    sending: Semaphore,
    /// By table, the columns that would have made a difference to the plan.
    surprises: BTreeMap<usize, Listing>,
    answer: Option<Arc<Mutex<Answer>>>,
}

/// Why an attempt ends early.
pub(super) enum Stop {
    Failed(Error),
    /// A node that held rows for it is gone.
    Lost(Error),
    Surprised,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Stop {
    pub fn lost(error: Error) -> Self {
        if error.kind() == ErrorKind::Unavailable { Self::Lost(error) } else { Self::Failed(error) }
    }
}

pub(super) async fn run(
    selects: &Selects,
    select: &Select,
    session: &Session,
    patience: Duration,
) -> Result<(), Error> {
    let (report, missing) = Default::default();
    let mut run = Run { selects, select, session, patience, report, missing, is_final: false };
    let (sql, own) = (select.sql.clone(), selects.replication.own_snapshot());
    let mut catalog = selects.work(move || Catalog::glance(&sql, &own)).await?;
    run.report.totals.warnings = catalog.comparisons.warnings();
    let (mut backoff, mut plans) = (RETRY, 1);
    loop {
        // Only rows that keep gaining columns while they are read can use the plans up.
        run.is_final = plans == MOST_ATTEMPTS;
        let (mut attempt, estimates) =
            unless_abandoned(session, run.attempt(&mut catalog).boxed()).await??;
        let outcome = unless_abandoned(session, attempt.answer(&estimates).boxed()).await;
        for (table, columns) in attempt.release() {
            columns.names.iter().try_for_each(|name| catalog.learn(table, name))?;
        }
        match outcome? {
            Ok(()) => break,
            Err(Stop::Failed(error)) => return Err(error),
            Err(Stop::Lost(cause)) if run.is_final || backoff.tries() + 1 == MOST_ATTEMPTS => {
                return Err(Error::unavailable(format!(
                    "the statement lost a node half-way ({cause}); run it again"
                )));
            }
            Err(Stop::Lost(_)) => backoff.pause(&selects.env).await,
            Err(Stop::Surprised) => plans += 1,
        }
    }
    session.report(run.report.explain(), &run.missing);
    Ok(())
}

async fn unless_abandoned<T>(session: &Session, work: impl Future<Output = T>) -> Result<T, Error> {
    tokio::select! {
        biased;
        () = session.until_abandoned() => Err(session::gone()),
        result = work => Ok(result),
    }
}

impl<'a> Run<'a> {
    async fn attempt(
        &mut self,
        catalog: &mut Catalog,
    ) -> Result<(Attempt<'_, 'a>, Vec<Estimate>), Error> {
        let (selects, plan) = (self.selects, self.plan(catalog).await?);
        let own = selects.replication.own_snapshot();
        let arrange = move || {
            // A point query should not pay for a sample.
            let has_choices = plan.sources.len() > 1
                || plan.limit.is_some() && plan.sources.iter().any(|it| it.filter.is_some());
            let estimates = if has_choices { estimate(&plan, &own)? } else { Vec::new() };
            let order = join_order(&plan, &estimates);
            Ok::<_, Failure>((Program::new(plan, &order)?, order, estimates))
        };
        let (program, order, estimates) = selects.work(arrange).await?;
        let recipe = Recipe {
            planner: PLANNER,
            sql: self.select.sql.clone(),
            columns: catalog.columns(),
            order,
        };
        let budget = selects
            .memory
            .budget(self.select.memory_bytes.unwrap_or(limits::SELECT_MEMORY_BYTES as u64));
        let (id, gathering) = (selects.env.random(), budget.charge("the rows of a join"));
        let holding = Arc::new(Holding::new(selects.overlay.me.clone(), budget));
        selects.holdings.lock().insert(id, holding.clone());
        self.report.restart();
        let (gathered, holders, surprises, answer) = Default::default();
        let program = program.into();
        Ok((
            Attempt {
                run: self,
                id,
                recipe,
                program,
                holding,
                gathered,
                gathering,
                holders,
                sending: Semaphore::new(CONCURRENT_HOLDS),
                surprises,
                answer,
            },
            estimates,
        ))
    }

    /// When to go on without the shards that have not answered, or to fail.
    pub fn give_up(&self) -> Duration {
        self.selects.env.after(if self.select.allow_partial {
            self.patience / 2
        } else {
            self.patience
        })
    }

    /// It leaves time for a scan to take over.
    pub fn index_work(&self) -> Work {
        Work::new(self.selects.env.after(self.patience / 2))
    }

    pub fn catalog_work(&self) -> Work {
        Work::giving_up(
            self.selects.env.after(CATALOG_TIME),
            self.give_up(),
            self.select.allow_partial,
        )
    }

    pub async fn call(&self, node: &Peer, request: PeerRequest) -> Result<PeerResponse, Failure> {
        self.selects.call(self.selects.env.after(self.patience), node, request).await
    }

    pub fn go_without(&mut self, shards: Vec<Prefix>) -> Result<(), Error> {
        if let Some(gap) = shards.first().filter(|_| !self.select.allow_partial) {
            let cause = self.selects.replication.gateway.unavailable(gap.start());
            return Err(Error::unavailable(format!("the answer would be incomplete: {cause}")));
        }
        self.missing.extend(shards);
        Ok(())
    }

    pub async fn until_wanted(&self) {
        self.session.report(self.report.explain(), &self.missing);
        self.session.until_wanted().await;
    }
}

impl Attempt<'_, '_> {
    async fn answer(&mut self, estimates: &[Estimate]) -> Result<(), Stop> {
        let program = self.program.clone();
        if program.plan.limit == Some(0) {
            self.run.session.push(&program.plan.names, Vec::new());
            return Ok(());
        }
        let origin = self.prepare_joins(estimates).await?;
        let answer = self.start_answer(&origin);
        loop {
            let mut sweep = self.sweep(origin.clone(), program.steps.len(), Output::Nothing);
            while !sweep.is_done() && !answer.lock().is_complete() {
                (sweep.output, sweep.rows_wanted) = {
                    let answer = answer.lock();
                    (answer.output(), answer.rows_left().filter(|_| !answer.is_blocking()))
                };
                let (entries, shared) = (self.round(&mut sweep).await?, answer.clone());
                self.run.selects.work(move || shared.lock().take(entries)).await?;
                if !sweep.is_done() && !answer.lock().is_complete() {
                    self.deliver_early(&answer, &origin).await?;
                }
            }
            let mut has_more = true;
            while has_more {
                let shared = answer.clone();
                has_more = self.run.selects.work(move || shared.lock().drain()).await?;
                self.deliver(&answer)?;
                if has_more {
                    self.run.until_wanted().await;
                }
            }
            if !answer.lock().start_next_pass() {
                return Ok(());
            }
        }
    }

    fn start_answer(&mut self, origin: &Origin) -> Arc<Mutex<Answer>> {
        let (plan, report) = (&self.program.plan, &mut self.run.report);
        let keeps_key_order = match origin {
            Origin::Table { .. } => true,
            Origin::Piles { .. } => self.program.steps.len() == 1,
        };
        let is_ordered =
            plan.order.is_empty() || keeps_key_order && self.program.key_order().is_some();
        if let Some(grouping) = &plan.grouping {
            let terms: Vec<_> =
                grouping.values[..grouping.terms].iter().map(|it| plan.show(it)).collect();
            let by =
                if terms.is_empty() { String::new() } else { format!("by {}", terms.join(", ")) };
            report.begin(Stage::Group, "aggregate", shorten(by));
        }
        if !is_ordered {
            let first = plan.rows_wanted().map(|rows| format!("for the first {rows}"));
            report.begin(Stage::Sort, "sort", first.unwrap_or_default());
        }
        report.begin(
            Stage::Answer,
            "answer",
            if plan.is_distinct { "without repeats" } else { "" }.into(),
        );
        let is_streamed = is_ordered && !plan.is_distinct;
        let answer = Answer::new(self.program.clone(), is_streamed, &self.holding.budget);
        self.answer.insert(Arc::new(Mutex::new(answer))).clone()
    }

    /// Delivers rows while the first table is still being read.
    async fn deliver_early(&mut self, answer: &Mutex<Answer>, origin: &Origin) -> Result<(), Stop> {
        let ready_bytes = answer.lock().ready_bytes;
        let is_unsure = matches!(origin, Origin::Table { .. })
            && self.program.source(0).listed.is_some()
            && !self.run.is_final;
        if ready_bytes == 0 || is_unsure && ready_bytes < HELD_BACK_BYTES {
            return Ok(());
        }
        if is_unsure {
            self.sweep_all(origin.clone(), 1, Output::Nothing).await?;
        }
        self.deliver(answer)
    }

    fn deliver(&mut self, answer: &Mutex<Answer>) -> Result<(), Stop> {
        if !self.run.is_final && !self.surprises.is_empty() {
            return Err(Stop::Surprised);
        }
        for (table, columns) in &self.surprises {
            let source = &self.program.plan.sources[*table];
            if let Some(name) = columns.names.iter().find(|it| source.presumed_absent.contains(*it))
            {
                let (name, table) = (quote(name), quote(&source.label));
                let cause =
                    format!("{name} is ambiguous, since some rows of {table} have such a column");
                return Err(Error::invalid(format!(
                    "{cause}; put its table before it, or choose another alias"
                ))
                .into());
            }
        }
        let mut answer = answer.lock();
        let rows = std::mem::take(&mut answer.ready);
        answer.ready_bytes = 0;
        self.run.is_final = true;
        self.run.report.set(Stage::Group, answer.counts.grouped);
        self.run.report.set(Stage::Sort, answer.counts.sorted);
        self.run.report.set(Stage::Answer, answer.counts.answered);
        self.run.session.push(&self.program.plan.names, rows);
        Ok(())
    }

    pub fn note_surprises(&mut self, step: usize, names: Vec<String>) {
        for name in names {
            // What is noted by then is already more than the next plan can take.
            let _ = self.surprises.entry(self.program.steps[step].table).or_default().add(&name);
        }
    }

    pub async fn hold(&self, node: &Peer, pile: Pile, entries: &[Entry]) -> Result<(), Failure> {
        let _turn = if entries.is_empty() { None } else { Some(self.sending.acquire().await) };
        let entries = entries.to_vec();
        self.holders.lock().insert(node.id, node.clone());
        let (owner, memory_bytes) =
            (self.holding.owner.clone(), self.holding.budget.most_bytes as u64);
        self.run
            .call(node, PeerRequest::Hold { attempt: self.id, owner, memory_bytes, pile, entries })
            .await
            .map(drop)
    }

    /// Frees what it holds at every node, and gives the surprises.
    fn release(self) -> BTreeMap<usize, Listing> {
        let selects = self.run.selects;
        selects.holdings.lock().remove(&self.id);
        for node in self.holders.into_inner().values() {
            selects.overlay.tell(node, Request::Select(PeerRequest::Release(self.id)));
        }
        // A million rows take a while to free.
        let held = (self.answer, self.gathered, self.gathering, self.holding);
        selects.env.scheduler.spawn_blocking(Box::new(move || drop(held)));
        self.surprises
    }
}

//! Runs a query in a session, from its plan to its last row.
//!
//! Until the client has rows, an attempt can be thrown away for another: when a node that held rows is
//! lost, when its view is spoilt, when the keepers meet columns that the plan did not know of, or when a
//! sort outgrows the coordinator and must be left to the keepers.

use std::sync::Arc;

use kruh_messages::engine::Output;
use kruh_proto::{Error, select::Join};
use kruh_sql::{
    plan::{PhysicalPlan, PlanSpec, RecordQuery},
    quote,
};
use parking_lot::Mutex;

use super::{
    attempt::{Abort, Attempt},
    execution::Execution,
    joins,
    report::{Stage, shorten},
    scan::{Origin, Scan},
    session::Session,
};
use crate::{
    engine::{
        operators::{Answer, Arrival},
        planning::{Estimate, Observed, Schema, Verdict, check_columns, estimate, join_order},
    },
    platform::{Env, Failure},
    sync::Backoff,
};

const MAX_ATTEMPTS: u32 = 5;
const RETRY: Backoff = Backoff::millis(50, 1000);
/// The rows of a `*` are held back up to here. If there are more, the rest of the table is searched
/// for columns first, since none can be added once the client has rows.
const HELD_BACK_BYTES: usize = 4 << 20;

/// What a client has asked, with what has been learnt about it so far.
pub(crate) enum Subject {
    Statement { sql: String, join: Join, schema: Option<Schema> },
    Records(Box<RecordQuery>),
}

impl Subject {
    /// A new attempt, and an estimate for each table if the plan had a use for them.
    async fn plan<'a>(
        &mut self,
        execution: &'a mut Execution,
    ) -> Result<(Attempt<'a>, Vec<Estimate>), Error> {
        let (sql, known) = match self {
            Self::Statement { sql, schema, .. } => (sql.clone(), schema),
            Self::Records(query) => {
                return Ok((Attempt::for_records(execution, query)?, Vec::new()));
            }
        };
        let services = execution.services.clone();
        let schema = match known {
            Some(schema) => schema,
            None => {
                let sql = sql.clone();
                let own = services.replicas.own_snapshot();
                let schema = services.worker.compute(move || Schema::sample(&sql, &own)).await?;
                execution.report.totals.warnings = schema.comparisons.warnings();
                known.insert(schema)
            }
        };
        let plan = schema.plan(execution).await?;
        let own = services.replicas.own_snapshot();
        let arrange = move || {
            // A point query should not pay for a sample.
            let has_filter = plan.sources.iter().any(|source| source.filter.is_some());
            let has_choices = plan.sources.len() > 1 || (plan.limit.is_some() && has_filter);
            let estimates = if has_choices { estimate(&plan, &own)? } else { Vec::new() };
            let order = join_order(&plan, &estimates);
            Ok::<_, Failure>((PhysicalPlan::new(plan, &order)?, order, estimates))
        };
        let (physical, order, estimates) = services.worker.compute(arrange).await?;
        let spec = PlanSpec::Statement { sql, columns: schema.columns(), order };
        Ok((Attempt::new(execution, spec, physical.into()), estimates))
    }

    fn learn(&mut self, observed: &Observed) -> Result<(), Error> {
        if let Self::Statement { schema: Some(schema), .. } = self {
            for (table, columns) in &observed.columns {
                for name in &columns.names {
                    schema.learn(*table, name)?;
                }
            }
        }
        Ok(())
    }
}

pub(crate) async fn run(
    mut execution: Execution,
    mut subject: Subject,
    session: &Session,
) -> Result<(), Error> {
    let env = execution.services.env.clone();
    let mut backoff = RETRY;
    let mut plans = 1;
    let mut sorts_in_runs = false;
    loop {
        execution.report.restart();
        execution.until_wanted().await;
        let (attempt, estimates) = subject.plan(&mut execution).await?;
        // Only a table that keeps gaining columns while it is read comes to the last plan.
        let is_final = plans == MAX_ATTEMPTS;
        let (outcome, observed, is_final) = {
            let mut driver =
                Driver { attempt, subject: &mut subject, session, sorts_in_runs, is_final };
            let outcome = driver.run(&estimates).await;
            (outcome, std::mem::take(&mut driver.attempt.observed), driver.is_final)
        };
        subject.learn(&observed)?;
        match outcome {
            Ok(()) => break,
            Err(Abort::Lost(cause)) if is_final || backoff.tries() + 1 == MAX_ATTEMPTS => {
                return Err(Error::unavailable(format!(
                    "the query lost a node half-way ({cause}); run it again"
                )));
            }
            Err(Abort::Lost(_)) => backoff.pause(&env).await,
            Err(Abort::Failed(error)) if execution.view.check().is_ok() => return Err(error),
            Err(Abort::Failed(error)) if execution.view.is_lost() => {
                if backoff.tries() + 1 == MAX_ATTEMPTS {
                    return Err(error);
                }
                backoff.pause(&env).await;
            }
            Err(Abort::Failed(_)) => {}
            Err(Abort::Replan) => plans += 1,
            Err(Abort::Overflow) => sorts_in_runs = true,
        }
        execution.replace_spoilt_view().await?;
    }
    session.report(execution.report.explain(), &execution.missing);
    Ok(())
}

struct Driver<'a, 'e> {
    attempt: Attempt<'e>,
    subject: &'a mut Subject,
    session: &'a Session,
    sorts_in_runs: bool,
    /// The attempt can no longer be thrown away: the client has rows, or this is the last plan.
    is_final: bool,
}

/// The answer is worked on by other threads, and a million rows take a while to free.
struct SharedAnswer {
    answer: Arc<Mutex<Answer>>,
    env: Env,
}

impl Drop for SharedAnswer {
    fn drop(&mut self) {
        let last = self.answer.clone();
        self.env.scheduler.spawn_blocking(Box::new(move || last.lock().clear()));
    }
}

impl Driver<'_, '_> {
    async fn run(&mut self, estimates: &[Estimate]) -> Result<(), Abort> {
        let physical = self.attempt.physical.clone();
        let services = self.attempt.execution.services.clone();
        if !physical.steps.is_empty() && physical.plan.limit != Some(0) {
            self.attempt.execution.open_view().await;
            self.attempt.view = self.attempt.execution.view.clone();
        }
        let origin = match &*self.subject {
            _ if physical.plan.limit == Some(0) => Origin::NOTHING,
            Subject::Statement { join, .. } => {
                joins::prepare(&mut self.attempt, *join, estimates).await?
            }
            Subject::Records(_) => Origin::Table { step: 0, reverse: false },
        };
        let shared = SharedAnswer {
            answer: Arc::new(Mutex::new(self.start_answer(&origin))),
            env: services.env.clone(),
        };
        let answer = &shared.answer;
        let mut scan =
            Scan::new(&self.attempt, origin.clone(), physical.steps.len(), Output::Nothing);
        // A limit may be reached long before a stripe ends, and a run takes the whole table.
        let may_use_stripes = !self.sorts_in_runs && {
            let answer = answer.lock();
            answer.is_blocking() || answer.rows_left().is_none()
        };
        if let Subject::Records(query) = &*self.subject
            && query.is_top_k
            && !scan.is_done()
        {
            scan.start_by_fd(&mut self.attempt, query).await?;
        } else if may_use_stripes {
            scan.start_in_stripes(&self.attempt).await;
        }
        while !scan.is_done() && !answer.lock().is_complete() {
            {
                let answer = answer.lock();
                scan.output = answer.output(&self.attempt.owner);
                scan.rows_wanted = if answer.is_blocking() { None } else { answer.rows_left() };
            }
            let rows = scan.round(&mut self.attempt).await?;
            let taker = answer.clone();
            services.worker.compute(move || taker.lock().take(rows)).await?;
            if answer.lock().has_overflowed() {
                return Err(Abort::Overflow);
            }
            if !scan.is_done() && !answer.lock().is_complete() {
                self.deliver_early(answer, &origin).await?;
            }
        }
        loop {
            let drainer = answer.clone();
            let share_bytes = services.readers.share_bytes();
            let has_more =
                services.worker.compute(move || drainer.lock().drain(share_bytes)).await?;
            self.deliver(answer).await?;
            if !has_more {
                return Ok(());
            }
            self.attempt.execution.until_wanted().await;
        }
    }

    fn start_answer(&mut self, origin: &Origin) -> Answer {
        let Attempt { physical, execution, workspace, .. } = &mut self.attempt;
        let plan = &physical.plan;
        let report = &mut execution.report;
        let is_top_k = matches!(self.subject, Subject::Records(query) if query.is_top_k);
        let keeps_key_order = matches!(origin, Origin::Table { .. }) || physical.steps.len() == 1;
        let is_ordered =
            plan.order.is_empty() || (keeps_key_order && physical.key_order().is_some());
        if let Some(grouping) = &plan.grouping {
            let terms: Vec<_> =
                grouping.values[..grouping.terms].iter().map(|term| plan.show(term)).collect();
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
        let arrival = if is_top_k || self.sorts_in_runs {
            Arrival::FromRuns
        } else if is_ordered && !plan.is_distinct {
            Arrival::ByKey
        } else {
            Arrival::Unordered
        };
        Answer::new(physical.clone(), arrival, &workspace.budget)
    }

    /// Delivers rows while the first table is still being read.
    async fn deliver_early(
        &mut self,
        answer: &Mutex<Answer>,
        origin: &Origin,
    ) -> Result<(), Abort> {
        let ready_bytes = answer.lock().ready_bytes;
        // Runs have read their whole input before they give a row.
        let may_gain_columns = matches!(origin, Origin::Table { .. })
            && self.attempt.physical.source(0).listed.is_some()
            && !self.is_final
            && !self.sorts_in_runs;
        if ready_bytes == 0 || (may_gain_columns && ready_bytes < HELD_BACK_BYTES) {
            return Ok(());
        }
        if may_gain_columns {
            Scan::new(&self.attempt, origin.clone(), 1, Output::Nothing)
                .finish(&mut self.attempt)
                .await?;
        }
        self.deliver(answer).await
    }

    async fn deliver(&mut self, answer: &Mutex<Answer>) -> Result<(), Abort> {
        self.attempt.view.check()?;
        self.check_plan().await?;
        self.attempt.view.deliver()?;
        self.is_final = true;
        let mut answer = answer.lock();
        let report = &mut self.attempt.execution.report;
        report.set(Stage::Group, answer.counts.grouped);
        report.set(Stage::Sort, answer.counts.sorted);
        report.set(Stage::Answer, answer.counts.answered);
        answer.ready_bytes = 0;
        self.session.push(&self.attempt.physical.plan.names, std::mem::take(&mut answer.ready));
        Ok(())
    }

    /// Checks what the plan took for granted against the columns that have been met.
    async fn check_plan(&mut self) -> Result<(), Abort> {
        let Attempt { execution, physical, observed, .. } = &mut self.attempt;
        if let Subject::Records(query) = self.subject {
            if self.is_final {
                return Ok(());
            }
            let has_read_all = query.limit != Some(0) && !query.is_by_key()?;
            return match check_columns(execution, query, observed, has_read_all).await? {
                Verdict::Sound => Ok(()),
                Verdict::Wrong(error) => Err(error.into()),
                Verdict::ByIsColumn => {
                    query.take_by_for_column();
                    Err(Abort::Replan)
                }
            };
        }
        if !self.is_final && !observed.columns.is_empty() {
            return Err(Abort::Replan);
        }
        for (table, columns) in &observed.columns {
            let source = &physical.plan.sources[*table];
            let is_found =
                |name: &&String| columns.names.iter().any(|own| own.eq_ignore_ascii_case(name));
            if let Some(name) = source.watched.iter().find(is_found) {
                let name = quote(name);
                let table = quote(&source.label);
                return Err(Abort::Failed(Error::invalid(format!(
                    "{name} is ambiguous, since some rows of {table} have such a column; put its \
                     table before it, or choose another alias"
                ))));
            }
        }
        Ok(())
    }
}

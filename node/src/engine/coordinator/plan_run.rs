//! Runs one plan at the keepers, and merges what they send into its rows.

use std::sync::Arc;

use kruh_messages::engine::Output;
use kruh_proto::{
    Error,
    select::{Join, Tuple},
};
use kruh_sql::{plan::RecordQuery, quote, run::Spool};
use parking_lot::Mutex;

use super::{
    attempt::{Abort, Attempt},
    driver::Try,
    joins,
    report::{Stage, shorten},
    scan::{Origin, Scan},
    session::Session,
};
use crate::{
    engine::{
        operators::{Answer, Arrival},
        planning::{Estimate, Verdict, check_columns},
    },
    platform::Env,
};

/// The rows of a `*` are held back up to here. If there are more, the rest of the table is searched
/// for columns first, since none can be added once the client has rows.
const HELD_BACK_BYTES: usize = 4 << 20;

pub(super) struct PlanRun<'a> {
    pub attempt: Attempt<'a>,
    pub purpose: Purpose<'a>,
    pub destination: Destination<'a>,
    pub current_try: &'a mut Try,
}

pub(super) enum Purpose<'a> {
    Statement { join: Join, estimates: &'a [Estimate] },
    Records(&'a mut RecordQuery),
}

pub(super) enum Destination<'a> {
    Client {
        session: &'a Session,
        names: &'a [String],
    },
    /// The rows wait for later stages, unless they are the answer.
    Spool {
        spool: Arc<Mutex<Spool>>,
        is_answer: bool,
    },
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

impl PlanRun<'_> {
    pub async fn run(&mut self) -> Result<(), Abort> {
        let physical = self.attempt.physical.clone();
        let services = self.attempt.execution.services.clone();
        if physical.plan.limit != Some(0) {
            self.attempt.execution.open_view().await;
            self.attempt.view = self.attempt.execution.view.clone();
        }
        let origin = match &self.purpose {
            _ if physical.plan.limit == Some(0) => Origin::NOTHING,
            Purpose::Statement { join, estimates } => {
                joins::prepare(&mut self.attempt, *join, estimates).await?
            }
            Purpose::Records(_) => Origin::Table { step: 0, reverse: false },
        };
        let shared = SharedAnswer {
            answer: Arc::new(Mutex::new(self.start_answer(&origin))),
            env: services.env.clone(),
        };
        let answer = &shared.answer;
        let mut scan =
            Scan::new(&self.attempt, origin.clone(), physical.steps.len(), Output::Nothing);
        // A limit may be reached long before a stripe ends, and a run takes the whole table.
        let may_use_stripes = !self.sorts_in_runs() && {
            let answer = answer.lock();
            answer.is_blocking() || answer.rows_left().is_none()
        };
        if let Purpose::Records(query) = &self.purpose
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
            if !has_more || answer.lock().ready_bytes > 0 {
                self.deliver(answer).await?;
            }
            if !has_more {
                return self.check_plan().await;
            }
            self.attempt.execution.until_wanted().await;
        }
    }

    /// Only rows that have an order have the distinct sort keys that a run needs.
    fn sorts_in_runs(&self) -> bool {
        let plan = &self.attempt.physical.plan;
        self.current_try.sorts_in_runs && !plan.order.is_empty() && plan.grouping.is_none()
    }

    fn start_answer(&mut self, origin: &Origin) -> Answer {
        let sorts_in_runs = self.sorts_in_runs();
        let Attempt { physical, execution, .. } = &mut self.attempt;
        let plan = &physical.plan;
        let report = &mut execution.report;
        let is_top_k = matches!(&self.purpose, Purpose::Records(query) if query.is_top_k);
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
        let is_answer = !matches!(self.destination, Destination::Spool { is_answer: false, .. });
        report.begin_result(is_answer, if plan.is_distinct { "without repeats" } else { "" });
        let arrival = if is_top_k || sorts_in_runs {
            Arrival::FromRuns
        } else if is_ordered && !plan.is_distinct {
            Arrival::ByKey
        } else {
            Arrival::Unordered
        };
        Answer::new(physical.clone(), arrival, &execution.budget)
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
            && matches!(self.destination, Destination::Client { .. })
            && !self.current_try.is_final
            && !self.sorts_in_runs();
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
        if let Destination::Client { .. } = self.destination {
            self.attempt.view.check()?;
            self.check_plan().await?;
            self.attempt.view.deliver()?;
            self.current_try.is_final = true;
        }
        let rows = {
            let mut answer = answer.lock();
            let report = &mut self.attempt.execution.report;
            report.set(Stage::Group, answer.counts.grouped);
            report.set(Stage::Sort, answer.counts.sorted);
            report.set(Stage::Answer, answer.counts.answered);
            answer.ready_bytes = 0;
            std::mem::take(&mut answer.ready)
        };
        match &self.destination {
            Destination::Client { session, names } => session.push(names, rows),
            Destination::Spool { spool, .. } => {
                let spool = spool.clone();
                let keep = move || {
                    let mut spool = spool.lock();
                    rows.iter().try_for_each(|Tuple(row)| spool.push_encoded(row))
                };
                self.attempt.execution.services.worker.compute(keep).await?;
            }
        }
        Ok(())
    }

    /// Checks what the plan took for granted against the columns that have been met.
    async fn check_plan(&mut self) -> Result<(), Abort> {
        let Attempt { execution, physical, observed, .. } = &mut self.attempt;
        if let Purpose::Records(query) = &mut self.purpose {
            if self.current_try.is_final {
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
        if !self.current_try.is_final && !observed.columns.is_empty() {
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

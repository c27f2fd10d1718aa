//! Runs a statement's stages in order: the keepers those that read tables, and this node the others.

use std::sync::Arc;

use bytes::Bytes;
use kruh_proto::{
    Error,
    select::{Join, Tuple},
};
use kruh_sql::{
    plan::{Argument, PhysicalPlan, PlanSpec, Program, Stage, StageSpec, misfit},
    run::{self, Computed, Spool},
};
use parking_lot::Mutex;

use super::{
    attempt::{Abort, Attempt},
    driver::Try,
    execution::Execution,
    plan_run::{Destination, PlanRun, Purpose},
    session::{PAGE_ROWS, Session},
};
use crate::{
    engine::{
        operators::Scratch,
        planning::{Estimate, Schema, estimate, join_order},
    },
    platform::Failure,
    storage::Snapshot,
};

struct ProgramRun<'a> {
    execution: &'a mut Execution,
    schema: &'a mut Schema,
    join: Join,
    current_try: &'a mut Try,
    session: &'a Session,
    program: Arc<Program>,
    scratch: Scratch,
    /// The rows of the stages so far.
    stages: Vec<Arc<Spool>>,
}

/// A stage that is ready for the keepers.
struct Arranged {
    physical: PhysicalPlan,
    arguments: Vec<Argument>,
    order: Vec<u8>,
    /// One for each table, if the plan had a use for them.
    estimates: Vec<Estimate>,
}

pub(super) async fn run_statement(
    execution: &mut Execution,
    schema: &mut Schema,
    join: Join,
    current_try: &mut Try,
    session: &Session,
) -> Result<(), Abort> {
    let program = schema.program(execution, current_try.strategy).await?;
    let scratch = Scratch::new(execution.budget.clone(), execution.services.env.disk.clone());
    let mut run = ProgramRun {
        execution,
        schema,
        join,
        current_try,
        session,
        program: program.clone(),
        scratch,
        stages: Vec::new(),
    };
    for (number, stage) in program.stages.iter().enumerate() {
        run.execution.report.begin_program_stage(number);
        let rows = match stage {
            Stage::Fetch(_) => run.fetch().await?,
            Stage::Compute(_) => Some(run.compute().await?),
        };
        let Some(rows) = rows else { return Ok(()) };
        run.stages.push(rows.into());
    }
    Ok(run.deliver().await?)
}

impl ProgramRun<'_> {
    fn is_at_last_stage(&self) -> bool {
        self.stages.len() + 1 == self.program.stages.len()
    }

    /// `None` if the rows have gone straight to the client.
    async fn fetch(&mut self) -> Result<Option<Spool>, Abort> {
        let services = self.execution.services.clone();
        let (program, stages, own) =
            (self.program.clone(), self.stages.clone(), services.replicas.own_snapshot());
        let Arranged { physical, arguments, order, estimates } = services
            .worker
            .compute(move || arrange(&program, &stages, &own))
            .await
            .map_err(Error::from)?;
        let spec = StageSpec {
            sql: self.schema.sql.clone(),
            bindings: self.schema.bindings.clone(),
            stage: self.stages.len() as u32,
            arguments,
            order,
        };
        // The rows that `DISTINCT` has seen may outgrow the budget, and no other plan can take over once some are out.
        let streams = self.is_at_last_stage()
            && !(physical.plan.is_distinct && physical.plan.limit.is_none());
        let spool = Arc::new(Mutex::new(Spool::new(&self.scratch.resources())));
        let destination = if streams {
            Destination::Client { session: self.session, names: &self.program.names }
        } else {
            Destination::Spool { spool: spool.clone(), is_answer: self.is_at_last_stage() }
        };
        let physical = Arc::new(physical);
        let attempt = Attempt::new(self.execution, PlanSpec::Stage(spec.into()), physical.clone());
        let purpose = Purpose::Statement { join: self.join, estimates: &estimates };
        let mut run = PlanRun { attempt, purpose, destination, current_try: self.current_try };
        let outcome = run.run().await;
        for (table, columns) in &run.attempt.observed.columns {
            for name in &columns.names {
                self.schema.hear(&physical.plan.sources[*table].table, name)?;
            }
        }
        drop(run);
        outcome?;
        Ok((!streams)
            .then(|| std::mem::replace(&mut *spool.lock(), Spool::new(&self.scratch.resources()))))
    }

    async fn compute(&mut self) -> Result<Spool, Error> {
        self.execution.until_wanted().await;
        let (program, stages, resources) =
            (self.program.clone(), self.stages.clone(), self.scratch.resources());
        let compute = move || match &program.stages[stages.len()] {
            Stage::Compute(computation) => run::compute(&program, computation, &stages, &resources),
            Stage::Fetch(_) => Err(misfit()),
        };
        let Computed { rows, operators } = self.execution.services.worker.compute(compute).await?;
        let is_answer = self.is_at_last_stage();
        self.execution.report.computed(operators, rows.entries(), is_answer);
        Ok(rows)
    }

    /// Gives the client the rows of the last stage, no faster than it reads them.
    async fn deliver(&mut self) -> Result<(), Error> {
        let answer = self.stages.pop().ok_or_else(misfit)?;
        self.stages.clear();
        self.execution.view.deliver()?;
        self.current_try.is_final = true;
        let services = self.execution.services.clone();
        let mut offset = 0;
        loop {
            let (spool, max_bytes) = (answer.clone(), services.readers.share_bytes());
            let rows;
            (rows, offset) =
                services.worker.compute(move || read_rows(&spool, offset, max_bytes)).await?;
            self.session.push(&self.program.names, rows);
            if offset == answer.bytes() {
                return Ok(());
            }
            self.execution.until_wanted().await;
        }
    }
}

/// Plans the stage that follows `stages`.
fn arrange(program: &Program, stages: &[Arc<Spool>], own: &Snapshot) -> Result<Arranged, Failure> {
    let Stage::Fetch(fetch) = &program.stages[stages.len()] else { return Err(misfit().into()) };
    let needs = fetch.needs(program).into_iter();
    let arguments: Vec<_> =
        needs.map(|need| run::argument(need, stages)).collect::<Result<_, _>>()?;
    let plan = fetch.plan(program, &arguments)?;
    // A point query should not pay for a sample.
    let has_filter = plan.sources.iter().any(|source| source.filter.is_some());
    let has_choices = plan.sources.len() > 1 || (plan.limit.is_some() && has_filter);
    let estimates = if has_choices { estimate(&plan, own)? } else { Vec::new() };
    let order = join_order(&plan, &estimates);
    Ok(Arranged { physical: PhysicalPlan::new(plan, &order)?, arguments, order, estimates })
}

/// The rows from `offset` on that fit a page, and the offset of the next.
fn read_rows(spool: &Spool, offset: u64, max_bytes: usize) -> Result<(Vec<Tuple>, u64), Error> {
    let mut reader = spool.reader_of(offset..spool.bytes());
    let mut rows = Vec::new();
    while rows.len() < PAGE_ROWS
        && reader.offset() - offset < max_bytes as u64
        && let Some((_, row)) = reader.next_entry()?
    {
        rows.push(Tuple(Bytes::copy_from_slice(row)));
    }
    Ok((rows, reader.offset()))
}

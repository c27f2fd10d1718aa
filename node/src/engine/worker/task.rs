//! A task, together with the rows that it reads.

use std::{sync::Arc, time::Duration};

use kruh_messages::engine::{Batch, Input, Output, Position, Quota, RankArc, Relation, Task};
use kruh_proto::Prefix;
use kruh_sql::plan::{PhysicalPlan, PlanSpec, misfit};

use crate::{
    engine::operators::{JoinTable, KeyFilters, Pass, Sink},
    platform::{Env, Failure},
    storage::Snapshot,
};

pub(crate) struct ReadyTask {
    pub task: Task,
    pub rows: InputRows,
    /// The steps to take, each with its table's rows.
    pub joins: Vec<(usize, Arc<JoinTable>)>,
    /// The filters that the rows of a rehash must pass.
    pub filters: Option<Arc<JoinTable>>,
}

pub(crate) enum InputRows {
    /// Records, and the parts of the ring in which they are to be read.
    Stored(Snapshot, Vec<Prefix>),
    Held(Arc<JoinTable>),
}

impl ReadyTask {
    /// The task that FD's broadcast stands for at one keeper.
    pub fn ranking(rank: &RankArc, snapshot: Snapshot, covered: Vec<Prefix>) -> Self {
        let task = Task {
            attempt: rank.owner.attempt,
            plan: PlanSpec::Records(rank.query.clone()),
            input: Input::Table {
                pin: None,
                table: rank.query.table.clone(),
                step: 0,
                within: Vec::new(),
                reverse: false,
                last_key: None,
            },
            end_step: 1,
            output: Output::Run { owner: rank.owner.clone(), rows: rank.query.limit },
            start: Position::default(),
            quota: Quota { rows: u32::MAX, bytes: u32::MAX, slice_ms: rank.timeout_ms / 8 },
        };
        Self { task, rows: InputRows::Stored(snapshot, covered), joins: Vec::new(), filters: None }
    }

    pub fn covered(&self) -> &[Prefix] {
        match &self.rows {
            InputRows::Stored(_, covered) => covered,
            InputRows::Held(_) => &[],
        }
    }

    /// The relation that the task's rows are for, if they are for a join.
    pub fn output_relation(&self) -> Relation {
        match self.task.input {
            Input::Table { step: step @ 1.., .. } => Relation::Table(step),
            _ => Relation::Joined(self.task.end_step),
        }
    }

    /// Makes the task's one batch.
    pub fn run_once(&self, env: &Env) -> Result<Batch, Failure> {
        let quota = self.task.quota;
        let physical = PhysicalPlan::from_spec(&self.task.plan)?;
        let attempt = self.task.attempt;
        let filters = self.filters.as_deref().map(|filters| KeyFilters { attempt, filters });
        let sink = Sink::new(&physical, &self.task.output, self.output_relation(), filters, quota)?;
        self.pass(env, &physical, sink, &self.task.start, quota)
    }

    /// One slice of the work, from `start` on.
    pub fn pass(
        &self,
        env: &Env,
        physical: &PhysicalPlan,
        sink: Sink,
        start: &Position,
        quota: Quota,
    ) -> Result<Batch, Failure> {
        let end = env.after(Duration::from_millis(quota.slice_ms));
        let is_late = || env.now() > end;
        let pass = Pass::new(physical, &self.joins, sink, &is_late);
        match (&self.task.input, &self.rows) {
            (
                Input::Table { step, reverse, last_key, .. },
                InputRows::Stored(snapshot, covered),
            ) => pass.over_table(
                (*step).into(),
                snapshot,
                covered,
                start,
                last_key.as_deref(),
                *reverse,
            ),
            (_, InputRows::Held(rows)) => {
                Ok(pass.over_held(first_join(&self.task).into(), rows, start)?)
            }
            _ => Err(misfit().into()),
        }
    }
}

/// The first step whose table the task joins to its input.
pub(crate) fn first_join(task: &Task) -> u8 {
    match task.input {
        Input::Table { step: 0, .. } | Input::Held(Relation::Table(_) | Relation::Filters(_)) => 1,
        Input::Table { .. } => task.end_step,
        Input::Held(Relation::Joined(step)) => step,
    }
}

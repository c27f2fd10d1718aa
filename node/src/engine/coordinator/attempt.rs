//! One try at running a plan, and what it holds here and at other nodes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kruh_messages::engine::{
    Batch, HoldRows, KeyedRow, Output, Owner, Relation, Release, RunTask, Task, TaskOutcome,
};
use kruh_proto::{Error, ErrorKind, Id, Peer};
use kruh_sql::plan::{PhysicalPlan, PlanSpec, RecordQuery, misfit};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::execution::Execution;
use crate::{
    engine::{
        Services,
        access::IndexReader,
        operators::Charge,
        planning::Observed,
        view::View,
        worker::{Workspace, lost_rows},
    },
    platform::Failure,
};

/// Each broadcast is a message of up to 8 MiB, and every keeper may want one at the same moment.
const CONCURRENT_HOLDS: usize = 4;

/// Dropping an attempt frees what it holds at every node.
pub(crate) struct Attempt<'a> {
    pub execution: &'a mut Execution,
    pub view: Arc<View>,
    pub spec: PlanSpec,
    pub physical: Arc<PhysicalPlan>,
    pub owner: Owner,
    pub workspace: Arc<Workspace>,
    pub observed: Observed,
    /// The tables that have been brought here for a broadcast, and the memory for them.
    pub gathered: BTreeMap<Relation, Vec<KeyedRow>>,
    pub broadcast_memory: Charge,
    /// The nodes that may hold rows.
    holders: Mutex<BTreeMap<Id, Peer>>,
    sending: Semaphore,
}

/// Why an attempt ends early.
pub(crate) enum Abort {
    Failed(Error),
    /// A node that held rows for the attempt is gone.
    Lost(Error),
    /// The rows have columns that the plan did not know of, or took for something else.
    Replan,
    /// The rows are too many to sort at the coordinator.
    Overflow,
}

impl From<Error> for Abort {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Abort {
    pub fn lost(error: Error) -> Self {
        if error.kind() == ErrorKind::Unavailable { Self::Lost(error) } else { Self::Failed(error) }
    }
}

/// An attempt that only scans a table can do nothing but fail.
impl From<Abort> for Error {
    fn from(abort: Abort) -> Self {
        match abort {
            Abort::Failed(error) | Abort::Lost(error) => error,
            Abort::Replan | Abort::Overflow => misfit(),
        }
    }
}

impl<'a> Attempt<'a> {
    pub fn new(execution: &'a mut Execution, spec: PlanSpec, physical: Arc<PhysicalPlan>) -> Self {
        let Services { env, peers, worker, .. } = &*execution.services;
        let owner = Owner {
            attempt: env.random(),
            coordinator: peers.me.clone(),
            memory_bytes: execution.budget.max_bytes as u64,
        };
        let workspace = worker.workspaces.create(&owner, execution.budget.clone());
        Self {
            broadcast_memory: workspace.budget.charge("the rows of a join"),
            view: execution.view.clone(),
            execution,
            spec,
            physical,
            owner,
            workspace,
            observed: Observed::default(),
            gathered: BTreeMap::new(),
            holders: Mutex::default(),
            sending: Semaphore::new(CONCURRENT_HOLDS),
        }
    }

    pub fn for_records(execution: &'a mut Execution, query: &RecordQuery) -> Result<Self, Error> {
        let spec = PlanSpec::Records(query.clone().into());
        let physical = PhysicalPlan::from_spec(&spec)?;
        Ok(Self::new(execution, spec, physical.into()))
    }

    pub fn index_reader(&mut self, step: usize, deadline: Duration) -> IndexReader<'_> {
        IndexReader {
            services: &self.execution.services,
            view: &self.view,
            spec: &self.spec,
            physical: &self.physical,
            step,
            deadline,
            report: &mut self.execution.report,
            observed: &mut self.observed,
            table_rows: None,
        }
    }

    /// Runs a task at `node`, and first gives that any broadcast rows that it lacks.
    pub async fn run_at(&self, node: &Peer, task: Task) -> Result<Batch, Failure> {
        if let Output::Run { .. } = task.output {
            self.note_holder(node);
        }
        for _ in 0..=self.physical.steps.len() {
            match self.execution.call(node, || RunTask(task.clone().into())).await? {
                TaskOutcome::Ran(batch) => return Ok(*batch),
                TaskOutcome::Lacks(relation) => {
                    let rows = self.gathered.get(&relation).ok_or_else(lost_rows)?;
                    self.hold_at(node, relation, rows).await?;
                }
            }
        }
        Err(Failure::misfit())
    }

    pub async fn hold_at(
        &self,
        node: &Peer,
        relation: Relation,
        rows: &[KeyedRow],
    ) -> Result<(), Failure> {
        let _turn = if rows.is_empty() { None } else { Some(self.sending.acquire().await) };
        self.note_holder(node);
        self.execution
            .call(node, || HoldRows { owner: self.owner.clone(), relation, rows: rows.to_vec() })
            .await
    }

    pub fn note_holder(&self, node: &Peer) {
        self.holders.lock().insert(node.id, node.clone());
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        let Services { peers, worker, .. } = &*self.execution.services;
        worker.workspaces.release(self.owner.attempt);
        for node in self.holders.get_mut().values() {
            peers.tell(node, Release(self.owner.attempt));
        }
    }
}

//! What a node holds for queries between their tasks, and for how long.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kruh_messages::engine::{AttemptId, IsRunning, KeyedRow, Owner, Relation};
use kruh_proto::{Error, Id};
use kruh_sql::plan::misfit;
use parking_lot::Mutex;

use super::run::Run;
use crate::{
    engine::operators::{Budget, JoinTable, Pool},
    peers::Peers,
    platform::Env,
};

/// How often a node that holds rows for an attempt asks whether that still runs.
const ENQUIRY_INTERVAL: Duration = Duration::from_secs(5);
/// One lost answer must not end a query.
const MAX_UNANSWERED: u32 = 3;

/// The join tables and sorted runs of one attempt.
pub(crate) struct Workspace {
    pub budget: Arc<Budget>,
    coordinator: Id,
    relations: Mutex<BTreeMap<Relation, Arc<JoinTable>>>,
    runs: Mutex<Vec<Arc<Mutex<Run>>>>,
}

impl Workspace {
    pub fn hold(&self, relation: Relation, rows: &[KeyedRow]) -> Result<(), Error> {
        self.relations.lock().remove(&relation);
        let mut table = JoinTable::new(self.budget.charge("the rows of a join"));
        table.add(rows)?;
        self.relations.lock().insert(relation, table.into());
        Ok(())
    }

    pub fn append(&self, relation: Relation, rows: &[KeyedRow]) -> Result<(), Error> {
        let mut relations = self.relations.lock();
        relations.get_mut(&relation).and_then(Arc::get_mut).ok_or_else(misfit)?.add(rows)
    }

    pub fn relation(&self, relation: Relation) -> Option<Arc<JoinTable>> {
        self.relations.lock().get(&relation).cloned()
    }

    /// Returns the run's number, which is never zero.
    pub fn add_run(&self, run: Run) -> u64 {
        let mut runs = self.runs.lock();
        runs.push(Arc::new(Mutex::new(run)));
        runs.len() as u64
    }

    pub fn run(&self, number: u64) -> Option<Arc<Mutex<Run>>> {
        self.runs.lock().get(usize::try_from(number.checked_sub(1)?).ok()?).cloned()
    }
}

pub(crate) struct Workspaces {
    env: Env,
    peers: Arc<Peers>,
    pub memory: Arc<Pool>,
    open: Mutex<BTreeMap<AttemptId, Arc<Workspace>>>,
}

impl Workspaces {
    pub fn new(env: Env, peers: Arc<Peers>) -> Self {
        Self { env, peers, memory: Arc::default(), open: Mutex::default() }
    }

    pub fn find(&self, attempt: AttemptId) -> Option<Arc<Workspace>> {
        self.open.lock().get(&attempt).cloned()
    }

    /// Begins the workspace of an attempt. If this node coordinates that, it must also release it.
    pub fn create(&self, owner: &Owner, budget: Arc<Budget>) -> Arc<Workspace> {
        let workspace = Arc::new(Workspace {
            budget,
            coordinator: owner.coordinator.id,
            relations: Mutex::default(),
            runs: Mutex::default(),
        });
        self.open.lock().insert(owner.attempt, workspace.clone());
        workspace
    }

    /// The attempt's workspace. A new one lasts until it is released, or its coordinator is gone.
    pub fn open(self: &Arc<Self>, owner: Owner) -> Arc<Workspace> {
        if let Some(workspace) = self.find(owner.attempt) {
            return workspace;
        }
        let workspace = self.create(&owner, self.budget_for(&owner));
        self.env.spawn(self.clone().release_when_orphaned(owner));
        workspace
    }

    pub fn budget_for(&self, owner: &Owner) -> Arc<Budget> {
        self.memory.budget(owner.memory_bytes)
    }

    pub fn release(&self, attempt: AttemptId) {
        let Some(workspace) = self.open.lock().remove(&attempt) else { return };
        if !workspace.runs.lock().is_empty() {
            // The rows of a run take a while to free.
            self.env.scheduler.spawn_blocking(Box::new(move || drop(workspace)));
        }
    }

    pub fn is_coordinating(&self, attempt: AttemptId) -> bool {
        self.find(attempt).is_some_and(|workspace| workspace.coordinator == self.peers.me.id)
    }

    async fn release_when_orphaned(self: Arc<Self>, Owner { attempt, coordinator, .. }: Owner) {
        let mut unanswered = 0;
        // An attempt of this node has its workspace from the start, so one that had none has ended.
        while unanswered < MAX_UNANSWERED && coordinator.id != self.peers.me.id {
            self.env.sleep(ENQUIRY_INTERVAL).await;
            if self.find(attempt).is_none() {
                return;
            }
            let deadline = self.env.after(ENQUIRY_INTERVAL);
            match self.peers.call_until(deadline, &coordinator, IsRunning(attempt)).await {
                Ok(true) => unanswered = 0,
                Ok(false) => break,
                Err(_) => unanswered += 1,
            }
        }
        self.release(attempt);
    }
}

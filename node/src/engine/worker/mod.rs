//! A node's part in the queries that it, or another node, coordinates.

mod fetch;
mod run;
mod task;
mod workspace;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::join_all;
use kruh_messages::Refusal;
use kruh_messages::engine::{
    Append, AttemptId, Batch, CountTables, FetchRows, FetchedRows, FilterKeys, FindTableMark,
    HoldRows, Input, KeyedRow, Output, Position, RankArc, RankedRun, Ranking, ReadRun, Relation,
    TableMarkFound, TableSizes, Task, TaskOutcome, UnmarkTable,
};
use kruh_proto::{Error, Peer, Prefix, RecordKey, TableName, limits};
use kruh_sql::plan::{PhysicalPlan, misfit};
use tokio::sync::Semaphore;

pub(crate) use self::workspace::Workspace;
use self::{
    run::Run,
    task::{InputRows, ReadyTask, first_join},
    workspace::Workspaces,
};
use super::{
    fd,
    operators::{filter_of, meeting_node},
    planning::Observed,
};
use crate::{
    cut::Records,
    overlay::Overlay,
    peers::Peers,
    platform::{Env, Failure},
    replication::{Keeper, mark_key, marked_table},
};

/// Each piece of work takes a thread, as a commit does.
const MAX_THREADS: usize = 16;
/// What all top-k algorithms together may remember of the items that they have come across.
const LISTED_BYTES: usize = 384 << 20;

pub(crate) struct Worker {
    pub workspaces: Arc<Workspaces>,
    pub listed_bytes: Semaphore,
    env: Env,
    peers: Arc<Peers>,
    overlay: Arc<Overlay>,
    records: Arc<Records>,
    threads: Arc<Semaphore>,
}

impl Worker {
    pub fn new(env: Env, peers: Arc<Peers>, overlay: Arc<Overlay>, records: Arc<Records>) -> Self {
        let workspaces = Arc::new(Workspaces::new(env.clone(), peers.clone()));
        Self {
            workspaces,
            listed_bytes: Semaphore::new(LISTED_BYTES),
            env,
            peers,
            overlay,
            records,
            threads: Semaphore::new(MAX_THREADS).into(),
        }
    }

    /// Runs `job` on another thread, once one of those for queries is free.
    pub async fn compute<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let permit = self.threads.clone().acquire_owned().await;
        // The permit comes back with the result, or results would pile up while this thread is busy.
        let (result, _permit) = self.env.blocking(move || (job(), permit)).await;
        result
    }

    pub async fn run(&self, task: Task) -> Result<TaskOutcome, Failure> {
        let workspace = self.workspaces.find(task.attempt);
        let held = |relation| workspace.as_ref().and_then(|workspace| workspace.relation(relation));
        let mut joins = Vec::new();
        for step in first_join(&task)..task.end_step {
            match held(Relation::Table(step)) {
                Some(rows) => joins.push((step.into(), rows)),
                None => return Ok(TaskOutcome::Lacks(Relation::Table(step))),
            }
        }
        let mut filters = None;
        if let Output::Rehash { is_filtered: true, .. } = task.output {
            filters = held(Relation::Filters(task.end_step));
            if filters.is_none() {
                return Ok(TaskOutcome::Lacks(Relation::Filters(task.end_step)));
            }
        }
        let rows = match &task.input {
            Input::Table { pin, table, within, .. } => {
                let (snapshot, covered) = self.records.within(*pin, within, Some(table)).await?;
                InputRows::Stored(snapshot, covered)
            }
            Input::Held(relation) => InputRows::Held(held(*relation).ok_or_else(lost_rows)?),
        };
        let ready = ReadyTask { task, rows, joins, filters };
        let batch = match ready.task.output.clone() {
            // A node that keeps none of the shards opens no run.
            Output::Run { .. } if matches!(&ready.rows, InputRows::Stored(_, covered) if covered.is_empty()) => {
                Batch::default()
            }
            Output::Run { owner, rows } => {
                let covered = ready.covered().to_vec();
                let workspace = self.workspaces.open(owner);
                let budget = workspace.budget.clone();
                let run = self.compute(move || Run::new(ready, rows, &budget)).await?;
                let run = Some(workspace.add_run(run));
                Batch { covered, run, next: Some(Position::default()), ..Batch::default() }
            }
            Output::Rehash { nodes, .. } => {
                let attempt = ready.task.attempt;
                let relation = ready.output_relation();
                let mut batch = self.run_once(ready).await?;
                self.rehash(attempt, relation, std::mem::take(&mut batch.rows), &nodes).await?;
                batch
            }
            _ => self.run_once(ready).await?,
        };
        Ok(TaskOutcome::Ran(batch.into()))
    }

    async fn run_once(&self, ready: ReadyTask) -> Result<Batch, Failure> {
        let env = self.env.clone();
        self.compute(move || ready.run_once(&env)).await
    }

    /// Sends each row to the node at which all rows with its key meet.
    async fn rehash(
        &self,
        attempt: AttemptId,
        relation: Relation,
        rows: Vec<KeyedRow>,
        nodes: &[Peer],
    ) -> Result<(), Error> {
        let mut shares = vec![Vec::new(); nodes.len()];
        for keyed in rows {
            let node = meeting_node(&keyed.key, attempt, nodes.len()).ok_or_else(misfit)?;
            shares[node].push(keyed);
        }
        let mut sends = Vec::new();
        for (node, rows) in nodes.iter().zip(shares).filter(|(_, rows)| !rows.is_empty()) {
            let sent = self.peers.call(node, Append { attempt, relation, rows });
            sends.push(async move { sent.await.map_err(|failure| failure.at(node)) });
        }
        join_all(sends).await.into_iter().collect()
    }

    pub async fn read_run(
        &self,
        ReadRun { attempt, run, quota }: ReadRun,
    ) -> Result<Batch, Failure> {
        let run = self
            .workspaces
            .find(attempt)
            .and_then(|workspace| workspace.run(run))
            .ok_or_else(lost_rows)?;
        let env = self.env.clone();
        self.compute(move || run.lock().read(&env, quota)).await
    }

    /// FD's step at this node.
    pub async fn rank_arc(&self, rank: RankArc) -> Ranking {
        let timeout = Duration::from_millis(rank.timeout_ms);
        // The other half of the time is for the way back up the tree.
        let own = self.rank_own(&rank, self.env.after(timeout / 2));
        fd::rank_arc(&self.overlay, &rank, self.env.after(timeout), own).await
    }

    async fn rank_own(&self, rank: &RankArc, deadline: Duration) -> Result<Ranking, Failure> {
        let pin = rank
            .cut
            .map(|cut| self.records.pins.first_of(cut).ok_or(Refusal::Unpinned))
            .transpose()?;
        let (snapshot, covered) =
            self.records.within(pin, &[Prefix::RING], Some(&rank.query.table)).await?;
        let ready = ReadyTask::ranking(rank, snapshot, covered.clone());
        let budget = self.workspaces.budget_for(&rank.owner);
        let mut run = Run::new(ready, rank.query.limit, &budget)?;
        let mut observed = Observed::default();
        while run.is_sorting() && self.env.now() < deadline {
            let env = self.env.clone();
            let (sorted, same_run) = self.compute(move || (run.sort_on(&env, None), run)).await;
            run = same_run;
            observed.add(0, sorted?.examined);
        }
        let is_unfinished = run.is_sorting() || run.has_dropped_rows();
        let scores = if is_unfinished { Vec::new() } else { run.scores()? };
        let mut ranked =
            RankedRun { holder: self.peers.me.clone(), run: None, covered, scores, is_unfinished };
        if is_unfinished || !ranked.scores.is_empty() {
            ranked.run = Some(self.workspaces.open(rank.owner.clone()).add_run(run));
        }
        Ok(Ranking { runs: vec![ranked], examined: observed.to_examined() })
    }

    pub async fn fetch_rows(&self, mut request: FetchRows) -> Result<FetchedRows, Failure> {
        request.keys.truncate(limits::KEYS_IN_REQUEST);
        let keys: Vec<_> =
            request.keys.iter().map(|key| RecordKey::new(&request.table, key)).collect();
        let (snapshot, covered) = self.records.of_keys(request.pin, &Vec::from_iter(&keys)).await?;
        // A fetch is small, and must not wait for the threads that scans take.
        let read = move || {
            let physical = PhysicalPlan::from_spec(&request.plan)?;
            fetch::read(&physical, &request, &keys, &snapshot, &covered)
        };
        self.env.blocking(read).await
    }

    pub async fn hold(&self, HoldRows { owner, relation, rows }: HoldRows) -> Result<(), Error> {
        let workspace = self.workspaces.open(owner);
        self.compute(move || workspace.hold(relation, &rows)).await
    }

    pub async fn append(&self, Append { attempt, relation, rows }: Append) -> Result<(), Error> {
        let workspace = self.workspaces.find(attempt).ok_or_else(lost_rows)?;
        self.env.blocking(move || workspace.append(relation, &rows)).await
    }

    pub async fn filter_keys(
        &self,
        FilterKeys { attempt, step, max_bytes }: FilterKeys,
    ) -> Result<Bytes, Error> {
        let workspace = self.workspaces.find(attempt).ok_or_else(lost_rows)?;
        let table = workspace.relation(Relation::Table(step)).ok_or_else(lost_rows)?;
        let max_bytes = limits::BATCH_BYTES.min(max_bytes as usize);
        Ok(self.compute(move || filter_of(&table, max_bytes)).await)
    }

    /// Marks the table in the shard at its start, if this node keeps that.
    pub async fn mark_table(&self, table: &TableName) -> Result<(), Failure> {
        let mark = async |keeper: Arc<Keeper>| keeper.table_marks.add(&keeper, table).await;
        self.records.replicas.as_keeper(RecordKey::start_of(table).position(), mark).await
    }

    pub async fn find_table_mark(
        &self,
        FindTableMark { within, table }: FindTableMark,
    ) -> Result<TableMarkFound, Failure> {
        let (snapshot, covered) = self.records.within(None, &within, Some(&table)).await?;
        let find = move || {
            let mut is_marked = false;
            for replica in covered.iter().flat_map(|&part| snapshot.overlapping(part)) {
                is_marked |= snapshot.live(&mark_key(replica.shard.id.prefix, &table))?.is_some();
            }
            Ok(TableMarkFound { covered, is_marked })
        };
        self.env.blocking(find).await
    }

    /// Returns the parts of the ring in which the table now has no mark.
    pub async fn unmark_table(&self, UnmarkTable { within, table }: UnmarkTable) -> Vec<Prefix> {
        let table = &table;
        let keepers = self.records.replicas.keepers_within(&within).into_iter();
        let removals = keepers.map(|(keeper, part)| async move {
            keeper.table_marks.remove(&keeper, table).await.map(|()| part)
        });
        join_all(removals.collect::<Vec<_>>()).await.into_iter().flatten().collect()
    }

    pub async fn count_tables(
        &self,
        CountTables { pin, within, after }: CountTables,
    ) -> Result<TableSizes, Failure> {
        let (snapshot, covered) = self.records.within(pin, &within, None).await?;
        let count = move || {
            let mut sizes = BTreeMap::<TableName, (u64, u64)>::new();
            for entry in covered.iter().flat_map(|part| snapshot.stamps(part.span(), None)) {
                let (_, key, stamp) = entry?;
                let Some(value_bytes) = stamp.value_bytes else { continue };
                let row = key
                    .split()
                    .map(|(table, key)| (table, 1, key.len() as u64 + u64::from(value_bytes)));
                if let Some((table, rows, bytes)) =
                    row.or_else(|| Some((marked_table(&key)?, 0, 0)))
                    && after.as_ref().is_none_or(|after| table > *after)
                {
                    let total = sizes.entry(table).or_default();
                    *total = (total.0 + rows, total.1 + bytes);
                    if sizes.len() > limits::TABLES_IN_PAGE {
                        sizes.pop_last();
                    }
                }
            }
            let sizes = sizes.into_iter().map(|(table, (rows, bytes))| (table, rows, bytes));
            Ok(TableSizes { sizes: sizes.collect(), covered })
        };
        self.compute(count).await
    }
}

pub(crate) fn lost_rows() -> Error {
    Error::unavailable("it no longer holds the query's rows")
}

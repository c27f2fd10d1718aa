//! SQL's `SELECT`, after PIER (Huebsch et al. 2003).
//!
//! The node that is asked plans the statement and hands out tasks: bounded pieces of work that
//! filter, join, aggregate or sort rows where they are. Nothing runs that it has not just asked
//! for, so a statement goes no faster than its client reads, and stops when that leaves.
//!
//! Each record that goes into an answer was current at some moment during the statement, a row that
//! nobody writes meanwhile is answered exactly, and none comes twice. The shards that answered must
//! tile the ring. A task over a table can be repeated at any keeper, so it outlasts moves and
//! crashes. Rehashed rows are lost with their node; the statement then starts again, unless its
//! client already has rows.

mod accumulate;
mod answer;
mod attempt;
mod bind;
mod budget;
mod catalog;
mod estimate;
mod groups;
mod joins;
mod keys;
mod lookups;
mod pass;
mod piles;
mod plan;
mod reader;
mod report;
mod scope;
mod session;
mod shelf;
mod sink;
mod sweep;
mod worker;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kruh_proto::{
    Error,
    select::{Cursor, Page, Request, Select},
};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::{budget::Pool, piles::Holding, session::Session};
use crate::{overlay::Overlay, query::Queries, replication::Replication, seam::Env};

/// Statements that this node runs for clients. More wait their turn.
const MOST_RUNNING: usize = 64;
/// Each takes a thread, as commits do.
const CONCURRENT_TASKS: usize = 8;
/// When room is short, a statement that nobody has read for this long makes way.
const PAUSE_WHEN_CROWDED: Duration = Duration::from_secs(5);
const CROWD_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Selects {
    env: Env,
    overlay: Arc<Overlay>,
    replication: Arc<Replication>,
    queries: Arc<Queries>,
    sessions: Mutex<BTreeMap<u64, Arc<Session>>>,
    /// By attempt, of this node's statements and of others'.
    holdings: Mutex<BTreeMap<u64, Arc<Holding>>>,
    memory: Arc<Pool>,
    running: Arc<Semaphore>,
    working: Arc<Semaphore>,
}

impl Selects {
    pub fn new(
        env: Env,
        overlay: Arc<Overlay>,
        replication: Arc<Replication>,
        queries: Arc<Queries>,
    ) -> Self {
        let (sessions, holdings, memory) = Default::default();
        let running = Arc::new(Semaphore::new(MOST_RUNNING));
        let working = Arc::new(Semaphore::new(CONCURRENT_TASKS));
        Self { env, overlay, replication, queries, sessions, holdings, memory, running, working }
    }

    pub async fn page(
        self: &Arc<Self>,
        request: Request,
        deadline: Duration,
    ) -> Result<Page, Error> {
        let cursor = match request {
            Request::Start(select) => self.open(select, deadline).await?,
            Request::Next(cursor) => cursor,
            Request::Close(cursor) => {
                self.session(cursor).iter().for_each(|session| session.close());
                return Ok(Page::default());
            }
        };
        self.session(cursor).ok_or_else(session::gone)?.page(cursor, deadline).await
    }

    fn session(&self, cursor: Cursor) -> Option<Arc<Session>> {
        self.sessions.lock().get(&cursor.statement).cloned()
    }

    async fn open(self: &Arc<Self>, select: Select, deadline: Duration) -> Result<Cursor, Error> {
        budget::check(select.memory_bytes)?;
        let patience = deadline.saturating_sub(self.env.now());
        let turn = self.env.before(deadline, self.turn()).await.ok_or_else(|| {
            Error::unavailable(format!("this node is busy with {MOST_RUNNING} other statements"))
        })?;
        let statement = self.env.random();
        let session = Arc::new(Session::new(self.env.clone(), select.deadline_ms, turn));
        self.sessions.lock().insert(statement, session.clone());
        let this = self.clone();
        self.env.spawn(async move {
            session.end(attempt::run(&this, &select, &session, patience).await);
            session.until_abandoned().await;
            this.sessions.lock().remove(&statement);
        });
        Ok(Cursor { statement, page: 0 })
    }

    async fn turn(&self) -> OwnedSemaphorePermit {
        let mut acquire = std::pin::pin!(self.running.clone().acquire_owned());
        loop {
            if self.running.available_permits() == 0 || self.memory.is_crowded() {
                let sessions = self.sessions.lock();
                let paused = sessions.values().filter(|it| it.pause() >= PAUSE_WHEN_CROWDED);
                paused.max_by_key(|it| it.pause()).inspect(|longest| longest.close());
            }
            if let Some(Ok(turn)) =
                self.env.before(self.env.after(CROWD_INTERVAL), &mut acquire).await
            {
                return turn;
            }
        }
    }

    /// Runs `job` on another thread, once one of those for statements is free.
    async fn work<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let permit = self.working.clone().acquire_owned().await;
        let job = move || {
            let _permit = permit;
            job()
        };
        self.env.blocking(job).await
    }
}

//! The queries that this node runs for clients beyond a single request.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::FutureExt;
use kruh_proto::{
    Error,
    select::{Cursor, Page},
};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{driver, driver::Subject, execution::Execution, session, session::Session};
use crate::{engine::operators::Pool, platform::Env, sync::unless};

/// More statements than this wait their turn.
const MAX_STATEMENTS: usize = 64;
/// Sorted ranges and top-k queries have turns of their own, so that statements cannot keep them waiting.
const MAX_RECORD_QUERIES: usize = 256;
/// When room is short, a query that nobody has read for this long makes way.
pub(crate) const PAUSE_WHEN_CROWDED: Duration = Duration::from_secs(5);
const CROWD_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Sessions {
    env: Env,
    memory: Arc<Pool>,
    statements: Turns,
    record_queries: Turns,
}

/// The sessions of one kind of query.
struct Turns {
    kind: &'static str,
    count: usize,
    free: Arc<Semaphore>,
    open: Mutex<BTreeMap<u64, Arc<Session>>>,
}

impl Turns {
    fn new(kind: &'static str, count: usize) -> Self {
        Self { kind, count, free: Semaphore::new(count).into(), open: Mutex::default() }
    }

    fn close_longest_paused(&self) {
        let sessions = self.open.lock();
        if let Some(session) = sessions.values().max_by_key(|session| session.pause())
            && session.pause() >= PAUSE_WHEN_CROWDED
        {
            session.close();
        }
    }
}

impl Sessions {
    pub fn new(env: Env, memory: Arc<Pool>) -> Self {
        let statements = Turns::new("statements", MAX_STATEMENTS);
        let record_queries = Turns::new("sorted ranges and top-k queries", MAX_RECORD_QUERIES);
        Self { env, memory, statements, record_queries }
    }

    /// Starts the query, which may keep its client waiting for `allowed` in all.
    pub async fn open(
        self: &Arc<Self>,
        mut execution: Execution,
        subject: Subject,
        allowed: Duration,
    ) -> Result<Cursor, Error> {
        let is_statement = matches!(subject, Subject::Statement(..));
        let turns = self.turns(is_statement);
        let Some(turn) = self.env.before(execution.deadline, self.take_turn(turns)).await else {
            let Turns { count, kind, .. } = turns;
            return Err(Error::unavailable(format!("this node is busy with {count} other {kind}")));
        };
        let id = self.env.random();
        let session = Arc::new(Session::new(
            self.env.clone(),
            execution.services.readers.clone(),
            allowed,
            turn,
        ));
        turns.open.lock().insert(id, session.clone());
        execution.move_into(session.clone());
        let this = self.clone();
        self.env.spawn(async move {
            let run = driver::run(execution, subject, &session).boxed();
            let outcome = unless(session.until_abandoned(), run).await;
            session.end(outcome.unwrap_or_else(|| Err(session::gone())));
            session.until_abandoned().await;
            this.turns(is_statement).open.lock().remove(&id);
        });
        Ok(Cursor { session: id, page: 0 })
    }

    pub async fn page(&self, cursor: Cursor, deadline: Duration) -> Result<Page, Error> {
        self.find(cursor).ok_or_else(session::gone)?.page(cursor, deadline).await
    }

    pub fn close(&self, cursor: Cursor) {
        if let Some(session) = self.find(cursor) {
            session.close();
        }
    }

    pub fn lose_reader(&self, cursor: Cursor) {
        if let Some(session) = self.find(cursor) {
            session.lose_reader(cursor);
        }
    }

    fn turns(&self, is_statement: bool) -> &Turns {
        if is_statement { &self.statements } else { &self.record_queries }
    }

    fn find(&self, cursor: Cursor) -> Option<Arc<Session>> {
        let among = |turns: &Turns| turns.open.lock().get(&cursor.session).cloned();
        among(&self.statements).or_else(|| among(&self.record_queries))
    }

    async fn take_turn(&self, turns: &Turns) -> OwnedSemaphorePermit {
        let mut acquire = std::pin::pin!(turns.free.clone().acquire_owned());
        loop {
            if self.memory.is_crowded() {
                self.statements.close_longest_paused();
                self.record_queries.close_longest_paused();
            } else if turns.free.available_permits() == 0 {
                turns.close_longest_paused();
            }
            if let Some(Ok(turn)) =
                self.env.before(self.env.after(CROWD_INTERVAL), &mut acquire).await
            {
                return turn;
            }
        }
    }
}

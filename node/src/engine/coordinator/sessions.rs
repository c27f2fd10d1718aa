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

/// More queries than this wait their turn.
const MAX_RUNNING: usize = 64;
/// When room is short, a query that nobody has read for this long makes way.
const PAUSE_WHEN_CROWDED: Duration = Duration::from_secs(5);
const CROWD_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Sessions {
    env: Env,
    memory: Arc<Pool>,
    open: Mutex<BTreeMap<u64, Arc<Session>>>,
    turns: Arc<Semaphore>,
}

impl Sessions {
    pub fn new(env: Env, memory: Arc<Pool>) -> Self {
        Self { env, memory, open: Mutex::default(), turns: Semaphore::new(MAX_RUNNING).into() }
    }

    /// Starts the query, which may keep its client waiting for `allowed` in all.
    pub async fn open(
        self: &Arc<Self>,
        mut execution: Execution,
        subject: Subject,
        allowed: Duration,
    ) -> Result<Cursor, Error> {
        let busy =
            || Error::unavailable(format!("this node is busy with {MAX_RUNNING} other queries"));
        let turn = self.env.before(execution.deadline, self.turn()).await.ok_or_else(busy)?;
        let id = self.env.random();
        let session = Arc::new(Session::new(self.env.clone(), allowed, turn));
        self.open.lock().insert(id, session.clone());
        execution.move_into(session.clone());
        let this = self.clone();
        self.env.spawn(async move {
            let run = driver::run(execution, subject, &session).boxed();
            let outcome = unless(session.until_abandoned(), run).await;
            session.end(outcome.unwrap_or_else(|| Err(session::gone())));
            session.until_abandoned().await;
            this.open.lock().remove(&id);
        });
        Ok(Cursor { session: id, page: 0 })
    }

    pub async fn page(&self, cursor: Cursor, deadline: Duration) -> Result<Page, Error> {
        let session = self.open.lock().get(&cursor.session).cloned();
        session.ok_or_else(session::gone)?.page(cursor, deadline).await
    }

    pub fn close(&self, cursor: Cursor) {
        if let Some(session) = self.open.lock().get(&cursor.session) {
            session.close();
        }
    }

    async fn turn(&self) -> OwnedSemaphorePermit {
        let mut acquire = std::pin::pin!(self.turns.clone().acquire_owned());
        loop {
            if self.turns.available_permits() == 0 || self.memory.is_crowded() {
                let sessions = self.open.lock();
                let paused = sessions.values().filter(|it| it.pause() >= PAUSE_WHEN_CROWDED);
                if let Some(longest) = paused.max_by_key(|it| it.pause()) {
                    longest.close();
                }
            }
            if let Some(Ok(turn)) =
                self.env.before(self.env.after(CROWD_INTERVAL), &mut acquire).await
            {
                return turn;
            }
        }
    }
}

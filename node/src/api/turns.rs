//! Turns on a key, for clients that read it, compute, and write it on the condition that it has not changed.
//!
//! Without turns such clients keep undoing each other's work on a hot key, and the one nearest to its keeper always
//! wins. The keeper grants turns first come, first served. They are in its memory alone, and only speed and fairness
//! depend on them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kruh_messages::txn::{EndTurn, ReadInTurn};
use kruh_proto::{Error, Live, RecordKey, client::Turn};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    platform::{Env, Failure},
    replication::{Locks, MAX_LOCK_WAIT, Replicas},
    router::Routers,
};

/// A turn lapses after this long, since its client may have gone.
const MAX_TURN: Duration = Duration::from_millis(250);

pub(crate) struct Turns {
    env: Env,
    routers: Routers,
    replicas: Arc<Replicas>,
    /// These have nothing to do with the keepers' own locks.
    queues: Locks,
    /// The turns that have begun, by their tickets. Dropping a sender ends its turn.
    begun: Mutex<BTreeMap<u64, oneshot::Sender<()>>>,
}

impl Turns {
    pub fn new(env: Env, routers: Routers, replicas: Arc<Replicas>) -> Self {
        Self { env, routers, replicas, queues: Locks::default(), begun: Mutex::default() }
    }

    pub(super) async fn get(&self, turn: Turn, deadline: Duration) -> Result<Option<Live>, Error> {
        let Routers { reader, writer, .. } = &self.routers;
        let key = RecordKey::new(&turn.table, &turn.key);
        // A queue that is too long for the deadline leaves time to try without a turn.
        let request = |_| ReadInTurn {
            key: key.clone(),
            ticket: turn.ticket,
            timeout_ms: writer.keepers_timeout_ms(deadline) / 2,
        };
        match writer.call_keeper(key.position(), deadline, request).await {
            Ok(found) => Ok(found),
            Err(_) => reader.read(&key, deadline).await,
        }
    }

    pub(super) async fn end(&self, turn: Turn) {
        let position = RecordKey::position_in(&turn.table, &turn.key);
        let lapsed = self.env.after(MAX_TURN);
        let _ = self.routers.writer.call_keeper(position, lapsed, |_| EndTurn(turn.ticket)).await;
    }

    pub async fn read_as_keeper(
        self: &Arc<Self>,
        ReadInTurn { key, ticket, timeout_ms }: ReadInTurn,
    ) -> Result<Option<Live>, Failure> {
        if self.replicas.keeper_at(key.position()).is_none() {
            return Err(self.replicas.not_keeper(key.position()));
        }
        let deadline = self.env.after(Duration::from_millis(timeout_ms).min(MAX_LOCK_WAIT));
        let mut place = self.queues.guard();
        let waited = self.env.before(deadline, place.lock_keys([&key].into_iter())).await;
        waited.ok_or_else(|| Failure::unavailable("too many others wait for the key"))?;
        let found = self.routers.reader.read(&key, deadline).await?;

        let (end, ended) = oneshot::channel();
        self.begun.lock().insert(ticket, end);
        let turns = self.clone();
        self.env.spawn(async move {
            turns.env.before(turns.env.after(MAX_TURN), ended).await;
            turns.end_as_keeper(ticket);
            drop(place);
        });
        Ok(found)
    }

    pub fn end_as_keeper(&self, ticket: u64) {
        self.begun.lock().remove(&ticket);
    }
}

//! Keeps moves that only even out the load from taking the time that clients need.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::platform::Env;

/// With more requests a second than this, a node makes one such move at a time, and rests after each.
const BUSY: f64 = 200.0;
/// A rest is this many times as long as its move. Several keepers fill a joining node at once.
const REST: u32 = 6;
const MAX_REST: Duration = Duration::from_secs(10);
const SAMPLE: Duration = Duration::from_secs(1);

pub(crate) struct Pacing {
    env: Env,
    requests: AtomicU64,
    turn: Semaphore,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    was_busy: bool,
    rest_until: Duration,
}

/// The right to make one move. Dropping it starts the rest.
pub(crate) struct Turn<'a> {
    pacing: &'a Pacing,
    began: Duration,
    _permit: SemaphorePermit<'a>,
}

impl Pacing {
    pub fn new(env: Env) -> Self {
        Self { env, requests: AtomicU64::new(0), turn: Semaphore::new(1), state: Mutex::default() }
    }

    /// Notes a client's request, or a part of one that a peer passes on.
    pub fn count_request(&self) {
        self.requests.fetch_add(1, Relaxed);
    }

    pub async fn watch_load(&self) {
        loop {
            self.env.tick(SAMPLE).await;
            let requests = self.requests.swap(0, Relaxed);
            self.state.lock().was_busy = requests as f64 > BUSY * SAMPLE.as_secs_f64();
        }
    }

    /// `Ok(None)` if the node is not busy, and an error if it is and the move must wait. A shard that
    /// asks again has failed, so `last_turn` lets the others go first.
    pub fn try_turn(&self, last_turn: &mut Option<Duration>) -> Result<Option<Turn<'_>>, NotNow> {
        let (state, began) = (self.state.lock(), self.env.now());
        if !state.was_busy {
            return Ok(None);
        }
        if began < state.rest_until || last_turn.is_some_and(|last| began < last + 2 * MAX_REST) {
            return Err(NotNow);
        }
        let _permit = self.turn.try_acquire().map_err(|_| NotNow)?;
        *last_turn = Some(began);
        Ok(Some(Turn { pacing: self, began, _permit }))
    }
}

pub(crate) struct NotNow;

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let now = self.pacing.env.now();
        self.pacing.state.lock().rest_until = now + (REST * (now - self.began)).min(MAX_REST);
    }
}

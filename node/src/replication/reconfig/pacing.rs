//! Keeps moves that only even out the load from taking the time that clients need.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::platform::Env;

/// With more requests a second than this, a node makes one such move at a time, and rests after
/// each.
const BUSY_REQUESTS_A_SECOND: f64 = 200.0;
/// A rest is this many times as long as its move. Several keepers fill a joining node at once.
const REST_FACTOR: u32 = 6;
const MAX_REST: Duration = Duration::from_secs(10);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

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

    /// Notes clients' requests, or parts of them that a peer passes on.
    pub fn count_requests(&self, count: usize) {
        self.requests.fetch_add(count as _, Relaxed);
    }

    pub async fn keep_sampling_load(&self) {
        loop {
            self.env.tick(SAMPLE_INTERVAL).await;
            let requests = self.requests.swap(0, Relaxed);
            self.state.lock().was_busy =
                requests as f64 > BUSY_REQUESTS_A_SECOND * SAMPLE_INTERVAL.as_secs_f64();
        }
    }

    /// Asks for leave to move a shard. The answer is `Ok(None)` if the node is not busy, and an
    /// error if the move must wait. `last_turn` is when this shard last had a turn: its move has
    /// failed if it asks again, so other shards go first.
    pub fn try_turn(&self, last_turn: &mut Option<Duration>) -> Result<Option<Turn<'_>>, NotNow> {
        let state = self.state.lock();
        let began = self.env.now();
        if !state.was_busy {
            return Ok(None);
        }
        let had_recent_turn = last_turn.is_some_and(|last| began < last + 2 * MAX_REST);
        if began < state.rest_until || had_recent_turn {
            return Err(NotNow);
        }
        let permit = self.turn.try_acquire().map_err(|_| NotNow)?;
        *last_turn = Some(began);
        Ok(Some(Turn { pacing: self, began, _permit: permit }))
    }
}

pub(crate) struct NotNow;

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let now = self.pacing.env.now();
        self.pacing.state.lock().rest_until =
            now + (REST_FACTOR * (now - self.began)).min(MAX_REST);
    }
}

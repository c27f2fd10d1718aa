//! Holds: while one is open, this node's keepers report no write as chosen.
//!
//! Acknowledgements, reads, failed conditions and watches all wait for that report. So nothing that the
//! disk lacked when the hold began is revealed before it ends. Writes are still stamped and replicated.
//!
//! Holds that have kept writes waiting earn the node a rest, so each coordinator's holds take a bounded share of its time.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;

use crate::{platform::Env, sync::Signal};

/// A wait this short is within the noise of a write, and earns no rest.
const FREE_WAIT: Duration = Duration::from_millis(5);
/// A rest is this many times the wait, so one coordinator's holds take at most a quarter of the time.
const REST_IN_WAITS: u32 = 3;
pub(crate) const MAX_REST: Duration = Duration::from_secs(3);

pub(crate) struct Holds {
    env: Env,
    state: Mutex<State>,
    changed: Signal,
}

#[derive(Default)]
struct State {
    begun: u64,
    open: BTreeMap<u64, OpenHold>,
    rested_at: Duration,
}

struct OpenHold {
    /// After this time a write need not wait for the hold.
    lapses_at: Duration,
    /// When the first write began to wait.
    waited_since: Option<Duration>,
}

/// Dropping a hold ends it.
pub(crate) struct Hold {
    holds: Arc<Holds>,
    number: u64,
}

impl Holds {
    pub fn new(env: Env) -> Self {
        Self { env, state: Mutex::default(), changed: Signal::default() }
    }

    /// The hold lapses if a write is kept waiting beyond `limit` from now.
    pub fn begin(self: &Arc<Self>, limit: Duration) -> Hold {
        let mut state = self.state.lock();
        state.begun += 1;
        let number = state.begun;
        state
            .open
            .insert(number, OpenHold { lapses_at: self.env.after(limit), waited_since: None });
        Hold { holds: self.clone(), number }
    }

    /// How long this node would like to go without a new hold.
    pub fn rest(&self) -> Duration {
        self.state.lock().rested_at.saturating_sub(self.env.now())
    }

    pub(super) fn any_open(&self) -> bool {
        !self.state.lock().open.is_empty()
    }

    /// Waits for the holds that are open now, on behalf of a write that is on this node's disk. Later
    /// holds have that write, so it does not wait for them, and cannot starve.
    pub(super) async fn until_ended(&self) {
        let mut open = Vec::new();
        for (&number, hold) in &mut self.state.lock().open {
            hold.waited_since.get_or_insert(self.env.now());
            open.push((number, hold.lapses_at));
        }
        for (number, lapses_at) in open {
            let ended = self.changed.until(|| !self.state.lock().open.contains_key(&number));
            if self.env.before(lapses_at, ended).await.is_none() {
                self.env.metrics.lapsed_holds.inc();
                self.close(number);
            }
        }
    }

    fn close(&self, number: u64) {
        let mut state = self.state.lock();
        if let Some(OpenHold { waited_since: Some(since), .. }) = state.open.remove(&number) {
            let now = self.env.now();
            let earned = (now - since).saturating_sub(FREE_WAIT) * REST_IN_WAITS;
            state.rested_at = (state.rested_at.max(now) + earned).min(now + MAX_REST);
        }
        drop(state);
        self.changed.notify();
    }
}

impl Hold {
    pub fn has_lapsed(&self) -> bool {
        !self.holds.state.lock().open.contains_key(&self.number)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.holds.close(self.number);
    }
}

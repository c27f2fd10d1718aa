//! Holds: while one is open, this node's keepers report no write as chosen.
//!
//! Acknowledgements, reads, failed conditions and watches all wait for that report. So nothing that the
//! disk lacked when the hold began is revealed before it ends. Writes are still stamped and replicated.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;

use crate::{platform::Env, sync::Signal};

pub(crate) struct Holds {
    env: Env,
    state: Mutex<State>,
    changed: Signal,
}

#[derive(Default)]
struct State {
    begun: u64,
    /// The open holds by number, each with the time after which a write need not wait for it.
    open: BTreeMap<u64, Duration>,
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
        state.open.insert(number, self.env.after(limit));
        Hold { holds: self.clone(), number }
    }

    pub(super) fn any_open(&self) -> bool {
        !self.state.lock().open.is_empty()
    }

    /// Waits for the holds that are open now, on behalf of a write that is on this node's disk. Later
    /// holds have that write, so it does not wait for them, and cannot starve.
    pub(super) async fn until_ended(&self) {
        let open = self.state.lock().open.clone();
        for (number, lapses_at) in open {
            let ended = self.changed.until(|| !self.state.lock().open.contains_key(&number));
            if self.env.before(lapses_at, ended).await.is_none() {
                self.env.metrics.lapsed_holds.inc();
                self.close(number);
            }
        }
    }

    fn close(&self, number: u64) {
        self.state.lock().open.remove(&number);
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

//! Keeps a thread of the runtime looking for work, where it would otherwise sleep.
//!
//! Waking a core takes tens of microseconds, above all in a virtual machine, and a lone write has to wake one at
//! each of its steps.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// A core that comes back this late has other work, so it never sleeps, and yielding it only delays requests.
const LONG_YIELD: Duration = Duration::from_millis(1);
const REST: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Poller {
    /// `Some` while a task polls or rests.
    until: Mutex<Option<Instant>>,
}

impl Poller {
    pub fn poll_for(self: &Arc<Self>, period: Duration) {
        if self.until.lock().replace(Instant::now() + period).is_none() {
            tokio::spawn(self.clone().poll());
        }
    }

    async fn poll(self: Arc<Self>) {
        while self.until.lock().take_if(|until| *until <= Instant::now()).is_none() {
            // The first lets the runtime look at its sockets, and the second lets any other thread have the core.
            tokio::task::yield_now().await;
            let yielded_at = Instant::now();
            thread::yield_now();
            if yielded_at.elapsed() >= LONG_YIELD {
                tokio::time::sleep(REST).await;
            }
        }
    }
}

//! Real time, tasks and randomness.

use std::time::Duration;

use futures::{FutureExt, future::BoxFuture};
use kruh_node::seam::{Entropy, Scheduler};
use tokio::{runtime::Handle, time::Instant};

pub struct System {
    runtime: Handle,
    started: Instant,
}

impl System {
    pub fn new() -> Self {
        Self { runtime: Handle::current(), started: Instant::now() }
    }
}

impl Scheduler for System {
    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn sleep_until(&self, time: Duration) -> BoxFuture<'static, ()> {
        // Tokio's own `sleep` is the one that copes with a time too far off for the clock.
        tokio::time::sleep(time.saturating_sub(self.now())).boxed()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.runtime.spawn(task);
    }

    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) {
        self.runtime.spawn_blocking(job);
    }
}

impl Entropy for System {
    fn random(&self) -> u64 {
        rand::random()
    }
}

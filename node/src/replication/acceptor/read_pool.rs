//! Where a get reads its key. A write's condition is always read in place.
//!
//! A read from a cache takes less than handing it to another thread, so it runs in place.
//! But there a
//! read that waits for the disk holds up all others, and the heartbeats too. So while reads are slow
//! they go to the pool, several at a time.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::platform::Env;

/// A read is slow if it takes a few times what the handover to a thread costs.
const SLOW: Duration = Duration::from_micros(50);
/// The mean follows about this many reads.
const REMEMBERED: u32 = 256;
/// No read counts for more, so one that the system interrupted does not pass for a slow disk.
const MAX_COUNTED: Duration = Duration::from_millis(2);
/// Each read in the pool takes a thread.
const MAX_AT_ONCE: usize = 16;

pub(crate) struct ReadPool {
    env: Env,
    mean: Mutex<Duration>,
    threads: Arc<Semaphore>,
}

impl ReadPool {
    pub fn new(env: Env) -> Self {
        Self { env, mean: Mutex::default(), threads: Semaphore::new(MAX_AT_ONCE).into() }
    }

    pub async fn run<K: Clone + Send + 'static, T: Send + 'static>(
        &self,
        key: &K,
        read: impl FnOnce(&K) -> T + Send + 'static,
    ) -> T {
        let is_slow = *self.mean.lock() > SLOW;
        let (outcome, took) = if is_slow {
            let (env, key) = (self.env.clone(), key.clone());
            Box::pin(async {
                // The job holds the permit, since it keeps its thread even if the reader gives up.
                let permit = self.threads.clone().acquire_owned().await;
                self.env.blocking(move || (timed(&env, || read(&key)), permit)).await.0
            })
            .await
        } else {
            timed(&self.env, || read(key))
        };
        let mut mean = self.mean.lock();
        *mean = (*mean * (REMEMBERED - 1) + took.min(MAX_COUNTED)) / REMEMBERED;
        outcome
    }
}

fn timed<T>(env: &Env, job: impl FnOnce() -> T) -> (T, Duration) {
    let began = env.now();
    (job(), env.now().saturating_sub(began))
}

//! Where a get reads its key. A write's condition is always read in place.
//!
//! A read from a cache takes less than handing it to another thread, so reads normally run on the
//! protocol's thread. A read that waits for the disk there holds up all others, and the heartbeats
//! too. So while reads are slow they go to a pool of threads, several at a time.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::platform::Env;

/// A read is slow if it takes a few times what the handover to a thread costs.
const SLOW: Duration = Duration::from_micros(50);
/// The moving average of the reads' durations spans about this many reads.
const AVERAGED_READS: u32 = 256;
/// No read counts for more, so one that the system interrupted does not pass for a slow disk.
const MAX_COUNTED: Duration = Duration::from_millis(2);
/// Bounds the threads, of which each read in the pool takes one.
const MAX_POOLED_READS: usize = 16;

pub(crate) struct ReadPool {
    env: Env,
    mean: Mutex<Duration>,
    threads: Arc<Semaphore>,
}

impl ReadPool {
    pub fn new(env: Env) -> Self {
        Self { env, mean: Mutex::default(), threads: Semaphore::new(MAX_POOLED_READS).into() }
    }

    pub async fn run<K: Clone + Send + 'static, T: Send + 'static>(
        &self,
        key: &K,
        read: impl FnOnce(&K) -> T + Send + 'static,
    ) -> T {
        let is_slow = *self.mean.lock() > SLOW;
        let (outcome, took) = if is_slow {
            let env = self.env.clone();
            let key = key.clone();
            Box::pin(async {
                // The job holds the permit, since it keeps its thread even if the reader gives up.
                let permit = self.threads.clone().acquire_owned().await;
                let (timed_read, _permit) =
                    self.env.blocking(move || (timed(&env, || read(&key)), permit)).await;
                timed_read
            })
            .await
        } else {
            timed(&self.env, || read(key))
        };
        let mut mean = self.mean.lock();
        *mean = (*mean * (AVERAGED_READS - 1) + took.min(MAX_COUNTED)) / AVERAGED_READS;
        outcome
    }
}

fn timed<T>(env: &Env, job: impl FnOnce() -> T) -> (T, Duration) {
    let began = env.now();
    let outcome = job();
    (outcome, env.now().saturating_sub(began))
}

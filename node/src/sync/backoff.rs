//! Exponential backoff.

use std::time::Duration;

use crate::platform::Env;

/// Pauses between tries that double up to a bound, with jitter so that nodes fall out of step.
#[derive(Clone)]
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
    tries: u32,
}

impl Backoff {
    pub const fn millis(first: u64, longest: u64) -> Self {
        Self {
            first: Duration::from_millis(first),
            longest: Duration::from_millis(longest),
            tries: 0,
        }
    }

    pub fn tries(&self) -> u32 {
        self.tries
    }

    pub fn reset(&mut self) {
        self.tries = 0;
    }

    pub fn next(&mut self, env: &Env) -> Duration {
        let full = self.first.saturating_mul(1 << self.tries.min(20)).min(self.longest);
        self.tries = self.tries.saturating_add(1);
        full / 2 + full * (env.random() % 512) as u32 / 1024
    }

    pub async fn pause(&mut self, env: &Env) {
        env.sleep(self.next(env)).await;
    }
}

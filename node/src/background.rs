//! Makes background work that keeps failing visible, in the log and in the cluster's status.
//!
//! Single failures are normal while nodes come and go, so they are logged only at the debug level.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use kruh_messages::{Refusal, census::FailingJob};
use kruh_proto::Prefix;
use parking_lot::Mutex;

use crate::platform::{Env, Failure};

/// Longer than a takeover or a restart, either of which mends most failures.
const TOLERATED: Duration = Duration::from_secs(30);

/// The jobs of one node that failed at their last try.
pub(crate) struct Background {
    env: Env,
    jobs_made: AtomicU64,
    failing: Mutex<BTreeMap<JobId, Streak>>,
}

impl Background {
    pub fn new(env: Env) -> Self {
        Self { env, jobs_made: AtomicU64::new(0), failing: Mutex::default() }
    }

    /// `name` completes the sentence "the node keeps failing at …".
    pub fn job(self: &Arc<Self>, name: &'static str, shard: Option<Prefix>) -> Job {
        let number = self.jobs_made.fetch_add(1, Ordering::Relaxed);
        Job { background: self.clone(), id: JobId { name, shard, number } }
    }

    pub fn failing(&self) -> Vec<FailingJob> {
        let mut jobs = Vec::new();
        for (&JobId { name, shard, .. }, streak) in self.failing.lock().iter() {
            if streak.is_reported {
                jobs.push(FailingJob {
                    job: name.to_owned(),
                    shard,
                    failing_for_ms: (self.env.now() - streak.since).as_millis() as u64,
                    last_cause: streak.last_cause.clone(),
                });
            }
        }
        jobs
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct JobId {
    name: &'static str,
    shard: Option<Prefix>,
    /// Several tasks may do the same work in one shard, each for another member.
    number: u64,
}

/// Failures with no success between them.
struct Streak {
    since: Duration,
    last_cause: String,
    is_reported: bool,
}

/// A task's handle on its own record. Dropping it forgets the failures, since the work has ended.
pub(crate) struct Job {
    background: Arc<Background>,
    id: JobId,
}

impl Job {
    pub fn record<T>(&self, outcome: &Result<T, Failure>) {
        match outcome {
            Ok(_) => self.succeed(),
            // Waiting for a turn is no failure.
            Err(Failure::Refused(Refusal::Busy)) => {}
            Err(failure) => self.fail(failure),
        }
    }

    pub fn succeed(&self) {
        let streak = self.background.failing.lock().remove(&self.id);
        if streak.is_some_and(|streak| streak.is_reported) {
            tracing::info!("{} works again", self.subject());
        }
    }

    fn fail(&self, failure: &Failure) {
        let now = self.background.env.now();
        let mut failing = self.background.failing.lock();
        let streak = failing.entry(self.id).or_insert(Streak {
            since: now,
            last_cause: String::new(),
            is_reported: false,
        });
        streak.last_cause = failure.to_string();
        if !streak.is_reported && now >= streak.since + TOLERATED {
            streak.is_reported = true;
            tracing::warn!("{} keeps failing: {failure}", self.subject());
        } else {
            tracing::debug!("{} failed: {failure}", self.subject());
        }
    }

    fn subject(&self) -> String {
        match self.id.shard {
            Some(shard) => format!("{} in shard {shard}", self.id.name),
            None => self.id.name.to_owned(),
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.background.failing.lock().remove(&self.id);
    }
}

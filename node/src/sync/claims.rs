//! Keeps two tasks from doing the same job at once.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::Signal;

/// The jobs that are running, so that no second task starts one of them.
pub(crate) struct Claims<Job> {
    jobs: Mutex<BTreeSet<Job>>,
    released: Signal,
}

/// The right to run one job. Dropping the claim releases the job.
pub(crate) struct Claim<'a, Job: Ord> {
    claims: &'a Claims<Job>,
    job: Job,
}

impl<Job> Default for Claims<Job> {
    fn default() -> Self {
        Self { jobs: Mutex::default(), released: Signal::default() }
    }
}

impl<Job: Ord + Clone> Claims<Job> {
    /// `None` if another task has the job.
    pub fn claim(&self, job: Job) -> Option<Claim<'_, Job>> {
        let is_free = self.jobs.lock().insert(job.clone());
        if is_free { Some(Claim { claims: self, job }) } else { None }
    }

    pub async fn until_released(&self, job: &Job) {
        self.released.until(|| !self.jobs.lock().contains(job)).await;
    }
}

impl<Job: Ord> Drop for Claim<'_, Job> {
    fn drop(&mut self) {
        self.claims.jobs.lock().remove(&self.job);
        self.claims.released.notify();
    }
}

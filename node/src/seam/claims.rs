use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::Signal;

/// The jobs that some task is at, so that no second one starts them.
pub(crate) struct Claims<Job> {
    jobs: Mutex<BTreeSet<Job>>,
    released: Signal,
}

pub(crate) struct Claim<'a, Job: Ord>(&'a Claims<Job>, Job);

impl<Job> Default for Claims<Job> {
    fn default() -> Self {
        Self { jobs: Mutex::default(), released: Signal::default() }
    }
}

impl<Job: Ord + Clone> Claims<Job> {
    /// `None` if another task has the job.
    pub fn claim(&self, job: Job) -> Option<Claim<'_, Job>> {
        self.jobs.lock().insert(job.clone()).then(|| Claim(self, job))
    }

    pub async fn until_released(&self, job: &Job) {
        self.released.until(|| !self.jobs.lock().contains(job)).await;
    }
}

impl<Job: Ord> Drop for Claim<'_, Job> {
    fn drop(&mut self) {
        self.0.jobs.lock().remove(&self.1);
        self.0.released.notify();
    }
}

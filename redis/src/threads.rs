//! A bounded number of threads, for work that would hold up other connections.

use std::{sync::Arc, time::Duration};

use kruh_proto::Error;
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};

pub(crate) struct Threads {
    free: Arc<Semaphore>,
    /// What they work on, for the error when none is free.
    work: &'static str,
}

impl Threads {
    pub fn new(count: usize, work: &'static str) -> Self {
        Self { free: Semaphore::new(count).into(), work }
    }

    /// Runs `job`, if a thread is free within `patience`.
    pub async fn run<T: Send + 'static>(
        &self,
        patience: Duration,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let Ok(Ok(permit)) = timeout(patience, self.free.clone().acquire_owned()).await else {
            return Err(Error::unavailable(format!("this node is busy with other {}", self.work)));
        };
        let (result, _permit) =
            spawn_blocking(|| (job(), permit)).await.map_err(Error::unavailable)?;
        Ok(result)
    }
}

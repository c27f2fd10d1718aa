//! Where small reads run, so that the protocol's thread never waits for the disk.
//!
//! A read from a cache takes less than handing it to another thread. So a read is first tried in place,
//! with a snapshot that fails instead of waiting. Only then does it go to a pool of threads.

use std::{io, sync::Arc};

use tokio::sync::Semaphore;

use crate::{platform::Env, storage::Snapshot};

/// Bounds the threads, of which each read in the pool takes one.
const MAX_POOLED_READS: usize = 16;

pub(crate) struct ReadPool {
    env: Env,
    threads: Arc<Semaphore>,
}

impl ReadPool {
    pub fn new(env: Env) -> Self {
        Self { env, threads: Semaphore::new(MAX_POOLED_READS).into() }
    }

    /// `read` may run twice.
    pub async fn run<T: Send + 'static>(
        &self,
        snapshot: &Snapshot,
        read: impl Fn(&Snapshot) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        match read(&snapshot.without_waiting()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
        let snapshot = snapshot.clone();
        Box::pin(async {
            // The job holds the permit, since it keeps its thread even if the reader gives up.
            let permit = self.threads.clone().acquire_owned().await;
            let (outcome, _permit) = self.env.blocking(move || (read(&snapshot), permit)).await;
            outcome
        })
        .await
    }
}

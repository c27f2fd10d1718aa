//! One simulated process: its tasks, its clock and its randomness.

use std::{
    future::poll_fn,
    ops::Range,
    pin::pin,
    sync::{Arc, OnceLock},
    task::{Poll, Waker},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use kruh_node::{
    Node,
    seam::{Entropy, Scheduler},
};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::world::World;

/// How long a commit or a scan waits for its turn.
const DISK_MILLIS: Range<u64> = 0..4;

/// One start of the daemon.
#[derive(Clone)]
pub struct Process {
    pub world: World,
    pub host: usize,
    pub node: Arc<OnceLock<Arc<Node>>>,
    ended: CancellationToken,
    /// While it is paused: the tasks that would have run.
    paused: Arc<Mutex<Option<Vec<Waker>>>>,
}

impl Process {
    pub fn new(world: World, host: usize) -> Self {
        Self {
            world,
            host,
            node: Arc::default(),
            ended: CancellationToken::new(),
            paused: Arc::default(),
        }
    }

    /// Runs `task` in this process. It gives `None` if the process ends first.
    pub fn run<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        let (ended, paused, world) = (self.ended.clone(), self.paused.clone(), self.world.clone());
        let span = tracing::info_span!(parent: None, "node", host = self.host);
        tokio::spawn(async move {
            let mut task = pin!(task);
            let unless_paused = poll_fn(|context| {
                if let Some(waiting) = &mut *paused.lock() {
                    waiting.push(context.waker().clone());
                    return Poll::Pending;
                }
                let _panic = FailOnPanic(&world);
                span.in_scope(|| task.as_mut().poll(context))
            });
            tokio::select! {
                biased;
                () = ended.cancelled() => None,
                result = unless_paused => Some(result),
            }
        })
    }

    pub fn end(&self) {
        self.ended.cancel();
    }

    pub fn is_running(&self) -> bool {
        !self.ended.is_cancelled()
    }

    pub fn pause(&self) {
        self.paused.lock().get_or_insert_default();
    }

    pub fn resume(&self) {
        self.paused.lock().take().into_iter().flatten().for_each(Waker::wake);
    }
}

/// Tokio would keep a task's panic to itself.
struct FailOnPanic<'a>(&'a World);

impl Drop for FailOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.fail("a node panicked".to_owned());
        }
    }
}

impl Scheduler for Process {
    fn now(&self) -> Duration {
        self.world.now()
    }

    fn sleep_until(&self, time: Duration) -> BoxFuture<'static, ()> {
        tokio::time::sleep(time.saturating_sub(self.now())).boxed()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        if self.is_running() {
            self.run(task);
        }
    }

    /// A crash during the wait loses the job, as it would lose a commit that was not synced.
    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) {
        let wait = self.world.millis(DISK_MILLIS);
        self.spawn(tokio::time::sleep(wait).map(|()| job()).boxed());
    }
}

impl Entropy for Process {
    fn random(&self) -> u64 {
        self.world.random(0..u64::MAX)
    }
}

//! One simulated process: its tasks, its clock and its randomness.

use std::{
    future::poll_fn,
    ops::{Deref, Range},
    pin::pin,
    sync::{Arc, OnceLock, Weak},
    task::{Poll, Waker},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use kruh_node::{
    Lobby, Node,
    platform::{Entropy, Scheduler},
};
use kruh_proto::Id;
use parking_lot::Mutex;
use tokio::{sync::Notify, task::JoinHandle, time::sleep};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    disk::{FaultyDisk, Thread},
    world::World,
};

/// How long a commit or a scan waits for its turn.
const DISK_MILLIS: Range<u64> = 0..4;
/// The daemon gives the requests in progress as long.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

/// One start of the daemon.
#[derive(Clone)]
pub struct Process(Arc<State>);

pub struct State {
    pub world: World,
    pub host: usize,
    pub id: Id,
    pub lobby: Arc<Lobby>,
    pub disk: Arc<FaultyDisk>,
    /// Those of peers and clients. Once it is closed, new ones are turned away.
    pub requests: TaskTracker,
    /// Weak, since the node holds its process.
    node: OnceLock<Weak<Node>>,
    ended: CancellationToken,
    /// While it is paused: the tasks that would have run.
    paused: Mutex<Option<Vec<Waker>>>,
    /// How far its clock is ahead, besides what its rate makes.
    clock_offset: Mutex<Duration>,
    /// `None` for a clock that keeps time and never jumps.
    clock_percent: Option<u32>,
    clock_jumped: Notify,
    /// How far its time of day is set wrong.
    time_error_ms: Mutex<i64>,
    span: tracing::Span,
}

impl Deref for Process {
    type Target = State;

    fn deref(&self) -> &State {
        &self.0
    }
}

impl Process {
    pub fn new(world: World, host: usize, disk: Arc<FaultyDisk>) -> Self {
        let (lobby, node, requests, ended, paused, clock_jumped, time_error_ms) =
            Default::default();
        let id = disk.id(&world);
        Self(Arc::new(State {
            clock_offset: world.millis(0..1000).into(),
            clock_percent: world.settings().bad_clocks.then(|| world.random(70..140) as u32),
            span: tracing::info_span!(parent: None, "node", host),
            world,
            host,
            id,
            lobby,
            disk,
            node,
            requests,
            ended,
            paused,
            clock_jumped,
            time_error_ms,
        }))
    }

    pub fn node(&self) -> Option<Arc<Node>> {
        self.node.get()?.upgrade()
    }

    pub fn set_node(&self, node: &Arc<Node>) {
        self.node.set(Arc::downgrade(node)).unwrap();
    }

    pub fn run<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        // Boxed, or each layer of futures around it would hold room for a copy.
        let (process, task) = (self.clone(), Box::pin(task));
        tokio::spawn(async move { process.within(task).await })
    }

    /// Polls `task` as part of this process. It gives `None` if the process ends first.
    pub async fn within<T>(&self, task: impl Future<Output = T>) -> Option<T> {
        let mut task = pin!(task);
        let unless_paused = poll_fn(|context| {
            if !self.is_running() {
                return Poll::Ready(None);
            }
            if let Some(waiting) = &mut *self.paused.lock() {
                waiting.push(context.waker().clone());
                return Poll::Pending;
            }
            let _panic = FailOnPanic(&self.world);
            Thread::Protocol.run(|| self.span.in_scope(|| task.as_mut().poll(context))).map(Some)
        });
        tokio::select! {
            biased;
            result = unless_paused => result,
            () = self.ended.cancelled() => None,
        }
    }

    /// Takes no more requests, and lets those in progress finish.
    pub async fn drain(&self) {
        self.requests.close();
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, self.requests.wait()).await;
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

    pub fn set_time_wrong(&self, by_ms: i64) {
        *self.time_error_ms.lock() = by_ms;
    }

    /// The monotonic clock can jump only forward.
    pub fn jump_clock(&self, by: Duration) {
        *self.clock_offset.lock() += by;
        self.clock_jumped.notify_waiters();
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
        let (now, ahead) = (self.world.now(), *self.clock_offset.lock());
        self.clock_percent.map_or(now, |percent| now * percent / 100) + ahead
    }

    fn unix_ms(&self) -> u64 {
        self.world.unix_ms().saturating_add_signed(*self.time_error_ms.lock())
    }

    fn sleep_until(&self, time: Duration) -> BoxFuture<'static, ()> {
        let Some(percent) = self.clock_percent else {
            return sleep(time.saturating_sub(self.now())).boxed();
        };
        let process = self.clone();
        let wait = async move {
            while let Some(left) = time.checked_sub(process.now()).filter(|left| !left.is_zero()) {
                let real = (left.saturating_mul(100) / percent).max(Duration::from_millis(1));
                let _ = tokio::time::timeout(real, process.clock_jumped.notified()).await;
            }
        };
        wait.boxed()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        if self.is_running() {
            self.run(task);
        }
    }

    /// A crash during the wait loses the job, as it would lose a commit that was not synced.
    fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) {
        let wait = self.world.millis(DISK_MILLIS) + *self.disk.faults.delay.lock();
        self.spawn(sleep(wait).map(|()| Thread::Blocking.run(job)).boxed());
    }
}

impl Entropy for World {
    fn random(&self) -> u64 {
        World::random(self, 0..u64::MAX)
    }
}

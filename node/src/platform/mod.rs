//! All that protocol code can reach outside itself: the network, the disk, time and randomness.
//!
//! The daemon, the simulation and the lab each implement these traits. For a seed to replay,
//! protocol code also uses only ordered maps, `biased` selects, and a `Signal` to wake tasks.

mod failure;
mod memory;

use std::{io, sync::Arc, time::Duration};

pub use failure::Failure;
pub(crate) use failure::disk_refusal;
use futures::{FutureExt, future::BoxFuture};
use kruh_messages::{Request, Response};
use kruh_proto::{
    Address, Id, Peer,
    link::{Candidacy, DialError, Welcome},
};
use kruh_store::{Batch, Store, View};
pub use memory::MemoryDisk;
use tokio::sync::oneshot;

use crate::{metrics::Metrics, sync::unless};

/// Requests may be lost, late or reordered, but each arrives at most once.
pub trait Network: Send + Sync {
    /// Asks who is at `address`. With a candidacy, the greeting also asks an empty node there for
    /// its vote.
    fn greet<'a>(
        &'a self,
        address: &'a Address,
        candidacy: Option<Candidacy>,
    ) -> BoxFuture<'a, Result<Welcome, DialError>>;

    /// Sends `request` to exactly this node of this cluster. The call may wait for ever. Before the
    /// first request on a link, the two nodes [introduce](crate::Node::introduce) themselves.
    fn call<'a>(
        &'a self,
        peer: &'a Peer,
        request: &'a Request,
    ) -> BoxFuture<'a, Result<Response, Failure>>;

    /// Drops any connection to `node`, so that the next call dials afresh.
    fn hang_up(&self, node: Id);
}

/// A node's store, and the files around it. Only [`Self::view`] and [`Self::room`] never block.
pub trait Disk: Send + Sync {
    fn store(&self) -> &Store;

    /// The store as it is now. Later commits do not show in it.
    fn view(&self) -> View {
        self.store().view()
    }

    /// Applies all of `batch` or none, and returns once it would survive a power cut. After an
    /// error it is unknown which.
    fn commit(&self, batch: Batch) -> io::Result<()>;

    /// The room that would be left after commits of `bytes` more.
    fn room(&self, _bytes: usize) -> Room {
        Room::Enough
    }

    /// An empty file, which is gone once it is dropped or the process ends. Without a file system, it is memory.
    fn unnamed_file(&self) -> io::Result<Box<dyn UnnamedFile>> {
        Ok(Box::new(memory::MemoryFile::default()))
    }

    /// Counts `bytes` that are about to go into such a file, and tells the room that they leave.
    fn room_for_unnamed(&self, bytes: usize) -> Room {
        self.room(bytes)
    }

    /// Why the store's last merge failed, if it did.
    fn merge_failure(&self) -> Option<String> {
        None
    }

    /// Opens the store that this one replaced when the node was last found to be rolled back.
    fn open_set_aside(&self) -> io::Result<Option<View>> {
        Ok(None)
    }

    /// If the files of a damaged store are still kept: the last recovery that its node knew of.
    fn kept_damaged(&self) -> io::Result<Option<u64>> {
        Ok(None)
    }

    fn delete_damaged(&self) -> io::Result<()> {
        Ok(())
    }
}

pub trait UnnamedFile: Send + Sync {
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

/// How much free space a disk has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Room {
    /// What is left is for merges, without which no space would ever return.
    None,
    /// What is left besides is for deletes, and for the writes that are under way.
    Little,
    Enough,
}

pub type Job = Box<dyn FnOnce() + Send>;

/// Time and tasks. A crash drops every task, so any await may be the last.
pub trait Scheduler: Send + Sync {
    /// The time since some moment before this process started. This clock never goes back.
    fn now(&self) -> Duration;

    /// The time of day, in milliseconds of Unix time. This clock may be wrong, and may jump either
    /// way, so decisions go by the `ClusterClock`.
    fn unix_ms(&self) -> u64;

    fn sleep_until(&self, time: Duration) -> BoxFuture<'static, ()>;

    fn spawn(&self, task: BoxFuture<'static, ()>);

    /// Runs `job` where it cannot delay other tasks.
    fn spawn_blocking(&self, job: Job);

    /// Like [`Self::spawn_blocking`], for the group commits, which follow one another.
    fn spawn_commit(&self, job: Job) {
        self.spawn_blocking(job);
    }

    /// Runs a short job that never waits for the disk, and shares no state with tasks. It may run beside them.
    fn spawn_computation(&self, job: Job) {
        self.spawn(async { job() }.boxed());
    }

    /// Says that work is likely to come within `period`, so soon that a sleep would slow it down.
    fn stay_awake(&self, _period: Duration) {}

    /// How many jobs can make progress at once.
    fn cores(&self) -> usize {
        2
    }
}

pub trait Entropy: Send + Sync {
    /// The daemon's numbers must be cryptographically secure, since keys are made from them.
    fn random(&self) -> u64;
}

#[derive(Clone)]
pub struct Env {
    pub network: Arc<dyn Network>,
    pub disk: Arc<dyn Disk>,
    pub scheduler: Arc<dyn Scheduler>,
    pub entropy: Arc<dyn Entropy>,
    pub metrics: Arc<Metrics>,
}

impl Env {
    pub(crate) fn now(&self) -> Duration {
        self.scheduler.now()
    }

    pub(crate) fn unix_ms(&self) -> u64 {
        self.scheduler.unix_ms()
    }

    /// The time that is `duration` from now.
    pub(crate) fn after(&self, duration: Duration) -> Duration {
        self.now().saturating_add(duration)
    }

    pub(crate) async fn sleep(&self, duration: Duration) {
        self.scheduler.sleep_until(self.after(duration)).await;
    }

    /// Sleeps until the next multiple of `period`, so that an idle node's tasks wake together.
    pub(crate) async fn tick(&self, period: Duration) {
        let elapsed = Duration::from_nanos((self.now().as_nanos() % period.as_nanos()) as u64);
        self.sleep(period - elapsed).await;
    }

    /// The result of `work`, or `None` if `deadline` comes first.
    pub(crate) fn before<W: Future>(
        &self,
        deadline: Duration,
        work: W,
    ) -> impl Future<Output = Option<W::Output>> {
        unless(async move { self.scheduler.sleep_until(deadline).await }, work)
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.scheduler.spawn(task.boxed());
    }

    /// Runs `work` to its end even if the returned future is dropped.
    pub(crate) fn detach<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = T> + use<T, F> {
        let (sender, result) = oneshot::channel();
        self.spawn(work.map(|result| drop(sender.send(result))));
        outcome(result)
    }

    /// Runs work that reads much of the disk or writes to it.
    pub(crate) async fn blocking<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (job, result) = with_result(job);
        self.scheduler.spawn_blocking(job);
        outcome(result).await
    }

    /// Runs a short piece of work that never waits for the disk.
    pub(crate) async fn computing<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (job, result) = with_result(job);
        self.scheduler.spawn_computation(job);
        outcome(result).await
    }

    /// Like [`Self::blocking`], for a group commit.
    pub(crate) async fn committing<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (job, result) = with_result(job);
        self.scheduler.spawn_commit(job);
        outcome(result).await
    }

    /// Commits `changes` by themselves, outside the group commit.
    pub(crate) async fn store(&self, changes: impl Into<Batch>) -> io::Result<()> {
        let disk = self.disk.clone();
        let batch = changes.into();
        self.blocking(move || disk.commit(batch)).await
    }

    pub(crate) fn random(&self) -> u64 {
        self.entropy.random()
    }

    /// Rotates `items` so that a random one comes first.
    pub(crate) fn rotate<T>(&self, items: &mut [T]) {
        let first = self.random().checked_rem(items.len() as u64).unwrap_or(0);
        items.rotate_left(first as usize);
    }

    pub(crate) fn pick<'a, T>(&self, items: &'a [T]) -> Option<&'a T> {
        let index = self.random().checked_rem(items.len() as u64)?;
        items.get(index as usize)
    }
}

fn with_result<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> (Job, oneshot::Receiver<T>) {
    let (sender, result) = oneshot::channel();
    (Box::new(move || drop(sender.send(job()))), result)
}

/// Waits for the result of spawned work. Such work is dropped unfinished only when the process
/// ends, so a lost result needs no error.
async fn outcome<T>(result: oneshot::Receiver<T>) -> T {
    match result.await {
        Ok(value) => value,
        Err(_) => std::future::pending().await,
    }
}

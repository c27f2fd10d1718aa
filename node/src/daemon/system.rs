//! Real time, tasks and randomness.

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, SystemTime},
};

use futures::{FutureExt, future::BoxFuture};
use kruh_node::platform::{Entropy, Job, Scheduler};
use tokio::{runtime::Handle, time::Instant};

use crate::{allocator, poller::Poller, protocol::Protocol};

pub struct System {
    runtime: Handle,
    protocol: Arc<Protocol>,
    started: Instant,
    cores: usize,
    /// The queue of a thread that only commits, and so keeps its memory warm.
    commits: mpsc::Sender<Job>,
    poller: Option<Arc<Poller>>,
}

impl System {
    pub fn new(protocol: Arc<Protocol>, may_poll: bool) -> io::Result<Self> {
        let (commits, jobs) = mpsc::channel::<Job>();
        thread::Builder::new().name("commits".into()).spawn(|| {
            for job in jobs {
                job();
                allocator::return_free_memory();
            }
        })?;
        Ok(Self {
            runtime: Handle::current(),
            protocol,
            started: Instant::now(),
            cores: thread::available_parallelism()?.get(),
            commits,
            poller: may_poll.then(Arc::default),
        })
    }
}

impl Scheduler for System {
    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn unix_ms(&self) -> u64 {
        kruh_types::text::unix_ms(SystemTime::now())
    }

    fn sleep_until(&self, time: Duration) -> BoxFuture<'static, ()> {
        // Tokio's own `sleep` is the one that copes with a time too far off for the clock.
        tokio::time::sleep(time.saturating_sub(self.now())).boxed()
    }

    fn spawn(&self, task: BoxFuture<'static, ()>) {
        self.protocol.spawn(task).detach();
    }

    fn spawn_blocking(&self, job: Job) {
        self.runtime.spawn_blocking(|| {
            job();
            allocator::return_free_memory();
        });
    }

    fn spawn_computation(&self, job: Job) {
        self.runtime.spawn(async { job() });
    }

    fn stay_awake(&self, period: Duration) {
        if let Some(poller) = &self.poller {
            poller.poll_for(period);
        }
    }

    fn cores(&self) -> usize {
        self.cores
    }

    fn spawn_commit(&self, job: Job) {
        // The thread may take this one's core as it wakes. So the links first send what is ready, such as the
        // proposals that other members are to commit meanwhile.
        let commits = self.commits.clone();
        self.runtime.spawn(async move {
            commits.send(job).expect("a panic of that thread ends the process");
        });
    }
}

impl Entropy for System {
    fn random(&self) -> u64 {
        rand::random()
    }
}

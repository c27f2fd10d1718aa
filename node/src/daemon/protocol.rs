//! Runs the node's tasks one at a time, as the simulation does, on whichever of the runtime's threads is free.
//!
//! The node relies on nothing else of it happening between two awaits. Links, encryption, HTTP and
//! computations need no such order, and run beside it. The protocol has no thread of its own, so a lone request
//! stays on the thread that read it.

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use async_task::{Runnable, Task};
use futures::future::BoxFuture;
use kruh_node::Node;
use parking_lot::{Mutex, ReentrantMutex};

/// After so many polls the thread looks at its other work, which may be the sending of their answers.
const POLLS_IN_TURN: usize = 128;

#[derive(Default)]
pub struct Protocol {
    queue: Mutex<Queue>,
    /// Held while any of the node's code runs, other than its jobs.
    turn: ReentrantMutex<()>,
}

#[derive(Default)]
struct Queue {
    ready: VecDeque<Runnable>,
    /// Wakes [`Protocol::run`], if that has found the queue empty.
    idle: Option<Waker>,
}

impl Protocol {
    /// Starts `future` as one of the node's tasks. Dropping the result cancels it.
    pub fn spawn<F: Future<Output: Send> + Send + 'static>(
        self: &Arc<Self>,
        future: F,
    ) -> Task<F::Output> {
        let protocol = self.clone();
        let (runnable, task) =
            async_task::spawn(future, move |runnable| protocol.schedule(runnable));
        self.schedule(runnable);
        task
    }

    /// Runs the tasks for ever.
    pub async fn run(self: Arc<Self>) {
        // Tokio's budget would have this one task pay for all the others, and poll them in vain.
        tokio::task::unconstrained(poll_fn(|context| self.take_turn(context))).await
    }

    /// Lets none of the node's code run again, but on this thread.
    pub fn halt(&self) {
        std::mem::forget(self.turn.lock());
    }

    fn take_turn(&self, context: &mut Context) -> Poll<()> {
        let _turn = self.turn.lock();
        for _ in 0..POLLS_IN_TURN {
            let mut queue = self.queue.lock();
            let Some(runnable) = queue.ready.pop_front() else {
                queue.idle = Some(context.waker().clone());
                return Poll::Pending;
            };
            drop(queue);
            runnable.run();
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    fn schedule(&self, runnable: Runnable) {
        let mut queue = self.queue.lock();
        queue.ready.push_back(runnable);
        let idle = queue.idle.take();
        drop(queue);
        if let Some(idle) = idle {
            idle.wake();
        }
    }
}

/// The daemon's only way to its node, so that nothing can run beside the node's tasks.
#[derive(Clone)]
pub struct NodeHandle {
    node: Arc<Node>,
    protocol: Arc<Protocol>,
}

impl NodeHandle {
    pub fn new(node: Arc<Node>, protocol: Arc<Protocol>) -> Self {
        Self { node, protocol }
    }

    /// Makes a quick call between two turns.
    pub fn with<T>(&self, call: impl FnOnce(&Node) -> T) -> T {
        let _turn = self.protocol.turn.lock();
        call(&self.node)
    }

    /// Starts `call` as one of the node's tasks. Dropping the result cancels it.
    pub fn spawn<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Node) -> BoxFuture<T> + Send + 'static,
    ) -> Task<T> {
        let node = self.node.clone();
        self.protocol.spawn(async move { call(&node).await })
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn tasks_never_overlap_and_a_dropped_one_ends() {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    let protocol = Arc::<Protocol>::default();
    tokio::spawn(protocol.clone().run());
    let counter = Arc::new(AtomicU64::new(0));
    let count = |_| {
        let counter = counter.clone();
        protocol.spawn(async move {
            for _ in 0..100 {
                let seen = counter.load(Relaxed);
                std::thread::yield_now();
                counter.store(seen + 1, Relaxed);
                tokio::spawn(async {}).await.unwrap();
            }
        })
    };
    futures::future::join_all((0..20).map(count)).await;
    assert_eq!(counter.load(Relaxed), 2000);

    let (held, ended) = tokio::sync::oneshot::channel::<()>();
    drop(protocol.spawn(async move {
        let _held = held;
        std::future::pending::<()>().await
    }));
    assert!(ended.await.is_err());
}

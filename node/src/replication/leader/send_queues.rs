//! What waits to be sent to each peer, so that one message can carry it all.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::FutureExt;
use kruh_proto::Id;
use parking_lot::Mutex;

use crate::{platform::Env, sync::Signal};

/// A queue fills while its last message is unanswered, but no longer than this. So batching costs
/// nothing under a light load, and little with a slow or distant peer.
pub(crate) const MAX_BATCH_DELAY: Duration = Duration::from_millis(4);
/// How long an item that is not urgent waits for an urgent one to share a message with.
pub(crate) const STANDBY_WAIT: Duration = Duration::from_millis(4);

/// Runs `exchange` until it is answered, or leaves it to a task of its own when the next message is due.
pub(crate) async fn send_batch(env: &Env, exchange: impl Future<Output = ()> + Send + 'static) {
    let mut exchange = exchange.boxed();
    if env.before(env.after(MAX_BATCH_DELAY), &mut exchange).await.is_none() {
        env.scheduler.spawn(exchange);
    }
}

/// A peer has a queue while a task is sending to it.
pub(crate) struct SendQueues<T>(Mutex<BTreeMap<Id, Queue<T>>>);

struct Queue<T> {
    waiting: VecDeque<T>,
    is_urgent: bool,
    became_urgent: Arc<Signal>,
}

impl<T> Default for SendQueues<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> SendQueues<T> {
    /// If the peer has no task, `start` must spawn one, which calls [`Self::next`] until that
    /// returns `None`.
    pub fn push(&self, peer: Id, item: T, is_urgent: bool, start: impl FnOnce()) {
        let mut queues = self.0.lock();
        if !queues.contains_key(&peer) {
            start();
        }
        let new = || Queue { waiting: VecDeque::new(), is_urgent, became_urgent: Arc::default() };
        let queue = queues.entry(peer).or_insert_with(new);
        queue.waiting.push_back(item);
        if is_urgent && !queue.is_urgent {
            queue.is_urgent = true;
            queue.became_urgent.notify();
        }
    }

    /// Waits until the next message is due, and has `take` make it from the front of the queue.
    /// `None` means that the queue was empty and is gone, so the task must end.
    pub async fn next<M>(
        &self,
        env: &Env,
        peer: Id,
        take: impl FnOnce(&mut VecDeque<T>) -> M,
    ) -> Option<M> {
        let became_urgent = {
            let mut queues = self.0.lock();
            if queues.get(&peer)?.waiting.is_empty() {
                queues.remove(&peer);
                return None;
            }
            queues[&peer].became_urgent.clone()
        };
        let is_urgent = || self.0.lock()[&peer].is_urgent;
        env.before(env.after(STANDBY_WAIT), became_urgent.until(is_urgent)).await;
        let mut queues = self.0.lock();
        let queue = queues.get_mut(&peer)?;
        let message = take(&mut queue.waiting);
        queue.is_urgent = !queue.waiting.is_empty();
        Some(message)
    }
}

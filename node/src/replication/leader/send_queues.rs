//! What waits to be sent to each peer, so that one message can carry it all.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use kruh_proto::Id;
use parking_lot::Mutex;

use crate::{platform::Env, sync::Signal};

/// A queue gathers while its last message is unanswered, but no longer than this. So little
/// waits under a light load, and a slow or distant peer adds little.
pub(crate) const MAX_GATHERING: Duration = Duration::from_millis(4);
/// How long that which is not urgent waits for a message to go with.
pub(crate) const STANDBY_WAIT: Duration = Duration::from_millis(4);

/// A peer has a queue while a task is sending to it.
pub(crate) struct SendQueues<T>(Mutex<BTreeMap<Id, Queue<T>>>);

struct Queue<T> {
    waiting: VecDeque<T>,
    is_urgent: bool,
    hurried: Arc<Signal>,
}

impl<T> Default for SendQueues<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> SendQueues<T> {
    /// If the peer has no task, `start` must spawn one, which calls [`Self::next`] until that ends.
    pub fn push(&self, peer: Id, item: T, is_urgent: bool, start: impl FnOnce()) {
        let mut queues = self.0.lock();
        if !queues.contains_key(&peer) {
            start();
        }
        let new = || Queue { waiting: VecDeque::new(), is_urgent, hurried: Arc::default() };
        let queue = queues.entry(peer).or_insert_with(new);
        queue.waiting.push_back(item);
        if is_urgent && !queue.is_urgent {
            queue.is_urgent = true;
            queue.hurried.notify();
        }
    }

    /// When the next message is due, has `take` make it from the front of the queue.
    pub async fn next<M>(
        &self,
        env: &Env,
        peer: Id,
        take: impl FnOnce(&mut VecDeque<T>) -> M,
    ) -> Option<M> {
        let hurried = {
            let mut queues = self.0.lock();
            if queues.get(&peer)?.waiting.is_empty() {
                queues.remove(&peer);
                return None;
            }
            queues[&peer].hurried.clone()
        };
        env.before(env.after(STANDBY_WAIT), hurried.until(|| self.0.lock()[&peer].is_urgent)).await;
        let mut queues = self.0.lock();
        let queue = queues.get_mut(&peer)?;
        let message = take(&mut queue.waiting);
        queue.is_urgent = !queue.waiting.is_empty();
        Some(message)
    }
}

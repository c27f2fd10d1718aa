//! What waits to be sent to each peer, so that one message can carry it all.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use kruh_proto::Id;
use parking_lot::Mutex;

use crate::seam::{Env, Signal};

/// A line gathers while its last message is unanswered, but no longer than this. So little
/// waits under a light load, and a slow or distant peer adds little.
pub(super) const LONGEST_GATHERING: Duration = Duration::from_millis(4);
/// How long that which is not urgent waits for a message to go with.
pub(super) const STANDBY_WAIT: Duration = Duration::from_millis(4);

/// A peer has a line while a task is sending to it.
pub(super) struct Lines<T>(Mutex<BTreeMap<Id, Line<T>>>);

struct Line<T> {
    waiting: VecDeque<T>,
    is_urgent: bool,
    hurried: Arc<Signal>,
}

impl<T> Default for Lines<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Lines<T> {
    /// If the peer has no task, `start` must spawn one, which calls [`Self::next`] until that ends.
    pub fn push(&self, peer: Id, item: T, is_urgent: bool, start: impl FnOnce()) {
        let mut lines = self.0.lock();
        let line = lines.entry(peer).or_insert_with(|| {
            start();
            Line { waiting: VecDeque::new(), is_urgent, hurried: Arc::default() }
        });
        line.waiting.push_back(item);
        if is_urgent && !std::mem::replace(&mut line.is_urgent, true) {
            line.hurried.notify();
        }
    }

    /// When the next message is due, has `take` make it from the front of the line.
    pub async fn next<M>(
        &self,
        env: &Env,
        peer: Id,
        take: impl FnOnce(&mut VecDeque<T>) -> M,
    ) -> Option<M> {
        let hurried = {
            let mut lines = self.0.lock();
            if lines.get(&peer)?.waiting.is_empty() {
                lines.remove(&peer);
                return None;
            }
            lines[&peer].hurried.clone()
        };
        env.before(env.after(STANDBY_WAIT), hurried.until(|| self.0.lock()[&peer].is_urgent)).await;
        let mut lines = self.0.lock();
        let line = lines.get_mut(&peer)?;
        let message = take(&mut line.waiting);
        line.is_urgent = !line.waiting.is_empty();
        Some(message)
    }
}

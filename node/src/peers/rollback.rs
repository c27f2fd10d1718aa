//! Catches a data directory that was restored from a copy, before it votes.
//!
//! Such a node has forgotten promises and writes that it answered for. So each heartbeat tells how
//! far its sender has got, and close peers store that. Both ends of every new link say what they
//! remember of each other, and a node whose [`History`] lacks that point takes no further part. A
//! rollback stays unseen only while no peer that has seen the later state can be reached.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use kruh_proto::{Address, Id, Progress};
use parking_lot::Mutex;

use crate::{
    platform::Env,
    storage::{History, Profile},
    sync::Signal,
};

/// The peers' progress is stored at most this often, since it changes with every write and storing
/// it costs a sync.
const STORE_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct RollbackGuard {
    history: Arc<History>,
    witnessed: Mutex<BTreeMap<Id, Progress>>,
    witnessed_changed: Signal,
    /// The first peer that showed this node's data directory to be rolled back.
    caught_by: OnceLock<Address>,
}

impl RollbackGuard {
    pub fn new(history: Arc<History>, witnessed: BTreeMap<Id, Progress>) -> Self {
        Self {
            history,
            witnessed: Mutex::new(witnessed),
            witnessed_changed: Signal::default(),
            caught_by: OnceLock::new(),
        }
    }

    pub fn own_progress(&self) -> Progress {
        self.history.progress()
    }

    pub fn caught_by(&self) -> Option<&Address> {
        self.caught_by.get()
    }

    /// Compares what the peer at `witness` remembers of this node with what this node has.
    pub fn check(&self, witness: &Address, remembered: Progress) {
        if !self.history.includes(remembered) {
            self.caught_by.get_or_init(|| witness.clone());
        }
    }

    pub fn remembered(&self, peer: Id) -> Option<Progress> {
        self.witnessed.lock().get(&peer).copied()
    }

    /// `progress` must be from a peer that has passed its own check. Heartbeats can overtake each
    /// other, so only a higher count is news.
    pub fn witness(&self, peer: Id, progress: Progress) {
        let known_commits = self.remembered(peer).map_or(0, |known| known.commits);
        if progress.commits > known_commits {
            self.witnessed.lock().insert(peer, progress);
            self.witnessed_changed.notify();
        }
    }

    pub fn retain(&self, is_wanted: impl Fn(Id) -> bool) {
        self.witnessed.lock().retain(|&peer, _| is_wanted(peer));
    }

    /// Keeps the peers' progress on disk, since the whole cluster may restart around a rollback.
    pub async fn keep_stored(&self, env: &Env) {
        let mut stored = BTreeMap::new();
        loop {
            self.witnessed_changed.until(|| *self.witnessed.lock() != stored).await;
            let witnessed = self.witnessed.lock().clone();
            match env.store(Profile::witnessed_change(&witnessed)).await {
                Ok(()) => stored = witnessed,
                Err(error) => tracing::error!("cannot store how far the peers have got: {error}"),
            }
            env.sleep(STORE_PAUSE).await;
        }
    }
}

//! Watches over this node's disk: its room, and damage to its files.
//!
//! Whatever read finds damage, the node says so in its heartbeats, and leaves its shards to fitter keepers.
//! It has forgotten nothing, so it goes on voting until `api/mend.rs` has had it replaced.

mod scrubber;

use std::{sync::Arc, time::Duration};

pub(crate) use self::scrubber::Scrubber;
use crate::{
    background::Job,
    peers::Peers,
    platform::{Env, Failure, Room},
};

const WATCH_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct DiskHealth {
    env: Env,
    peers: Arc<Peers>,
}

impl DiskHealth {
    pub fn new(env: Env, peers: Arc<Peers>) -> Self {
        Self { env, peers }
    }

    pub fn damage(&self) -> Option<String> {
        self.env.disk.store().damage()
    }

    /// Brings what the heartbeats say of the disk up to date.
    pub fn update(&self) {
        self.peers.set_room(self.env.disk.room(0) == Room::Enough);
        let damage = self.damage();
        if damage.is_some() == self.peers.is_damaged() {
            return;
        }
        match &damage {
            Some(damage) => tracing::error!("this node's data is damaged: {damage}"),
            None => tracing::warn!(
                "a scrub has found this node's data whole, so its disk failed only for a time"
            ),
        }
        self.env.metrics.disk_damaged.set(damage.is_some().into());
        self.peers.set_damaged(damage.is_some());
    }

    pub async fn keep_watching(self: Arc<Self>, merging: Job) {
        loop {
            self.update();
            match self.env.disk.merge_failure() {
                Some(cause) => merging.record::<()>(&Err(Failure::unavailable(cause))),
                None => merging.succeed(),
            }
            self.env.tick(WATCH_INTERVAL).await;
        }
    }
}

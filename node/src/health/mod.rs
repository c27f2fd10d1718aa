//! Watches over this node's disk: its room, and damage to its files.
//!
//! Whatever read finds damage, the node says so in its heartbeats, and leaves its shards to fitter keepers.
//! It has forgotten nothing, so it goes on voting until `api/mend.rs` has had it replaced.

mod scrubber;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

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
    had_room: AtomicBool,
}

impl DiskHealth {
    pub fn new(env: Env, peers: Arc<Peers>) -> Self {
        Self { env, peers, had_room: true.into() }
    }

    pub fn damage(&self) -> Option<String> {
        self.env.disk.store().damage()
    }

    /// Brings what the heartbeats say of the disk up to date.
    pub fn update(&self) {
        let has_room = self.env.disk.room(0) == Room::Enough;
        self.peers.set_room(has_room);
        match (self.had_room.swap(has_room, Relaxed), has_room) {
            (true, false) => tracing::warn!("the disk is nearly full"),
            (false, true) => tracing::info!("the disk has room again"),
            _ => {}
        }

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

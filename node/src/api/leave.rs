//! A node's departure. The node only says that it is leaving: the keepers move its shards, as they would
//! for any other reason, and it watches until they are done.

use std::{sync::Arc, time::Duration};

use kruh_messages::{
    census::{KeeperReport, NodeReport},
    overlay::Mode,
};
use kruh_proto::{Error, Id, client::Answer};
use parking_lot::Mutex;

use super::{
    census::Reporter,
    status::{keepers, prefix_of, without_keeper},
};
use crate::{
    peers::{FailureDetector, Peers},
    platform::Env,
    sync::Signal,
};

const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// How long a client's request waits for the departure to end, before it is told the progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// The node stays this long after it has left, so that a polling client still gets its answer.
const LINGER: Duration = Duration::from_millis(500);

/// Why a node leaves.
#[derive(Clone)]
pub(crate) enum Reason {
    /// It is to stay away.
    Asked,
    /// It is to return as a new node.
    Damage(String),
}

pub(crate) struct Departure {
    env: Env,
    peers: Arc<Peers>,
    detector: Arc<FailureDetector>,
    reporter: Arc<Reporter>,
    /// The shards that are not safe elsewhere yet. `None` unless the node is leaving.
    remaining: Mutex<Option<u64>>,
    reason: Mutex<Reason>,
    changed: Signal,
}

impl Departure {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        detector: Arc<FailureDetector>,
        reporter: Arc<Reporter>,
    ) -> Self {
        Self {
            env,
            peers,
            detector,
            reporter,
            remaining: Mutex::default(),
            reason: Mutex::new(Reason::Asked),
            changed: Signal::default(),
        }
    }

    pub fn is_done(&self) -> bool {
        *self.remaining.lock() == Some(0)
    }

    async fn until_done(&self) {
        self.changed.until(|| self.is_done()).await;
    }

    /// Returns when the node has left and may exit.
    pub async fn until_left(&self) -> Reason {
        self.until_done().await;
        self.env.sleep(LINGER).await;
        self.reason.lock().clone()
    }

    /// Starts the departure, unless that was done during the census of `reports`.
    pub fn begin(self: &Arc<Self>, reason: Reason, reports: &[NodeReport]) {
        let held = reports[0].holds.len() as u64;
        if self.remaining.lock().is_none() {
            *self.remaining.lock() = Some(held.max(1));
            *self.reason.lock() = reason;
            tracing::info!("leaving: handing over {held} shards");
            self.detector.announce_mode(Mode::Leaving);
            self.env.spawn(self.clone().watch_departure());
        }
    }

    pub async fn leave(self: &Arc<Self>, force: bool, deadline: Duration) -> Result<Answer, Error> {
        if self.remaining.lock().is_none() {
            let reports = self.reporter.census(deadline).await?;
            self.check_may_leave(&reports, force)?;
            self.begin(Reason::Asked, &reports);
        }
        // A node that was leaving in order to be mended now stays away.
        *self.reason.lock() = Reason::Asked;
        let answer_at = deadline.min(self.env.after(PROGRESS_INTERVAL));
        self.env.before(answer_at, self.until_done()).await;
        Ok(match *self.remaining.lock() {
            Some(shards @ 1..) => Answer::Leaving { shards },
            _ => Answer::Done,
        })
    }

    /// `reports` starts with this node's own.
    fn check_may_leave(&self, reports: &[NodeReport], force: bool) -> Result<(), Error> {
        let others = reports[1..].iter().filter(|report| report.mode == Mode::Serving).count();
        if others == 0 {
            return Err(Error::invalid("no other node is up to take this one's data"));
        }
        let replicas = usize::from(self.peers.cluster.replicas);
        if others < replicas
            && !force
            && let Some((down, _)) = reports[0].down.first()
        {
            return Err(Error::invalid(format!(
                "node {} is down, so each record would be left with {others} of {replicas} \
                 copies; bring it back, add a node, or give --force",
                down.address
            )));
        }
        Ok(())
    }

    async fn watch_departure(self: Arc<Self>) {
        let me = self.peers.me.id;
        loop {
            let reports = self.reporter.census(Duration::MAX).await;
            // Keepers take a node that stops for one that will return, and may give it shards again.
            if self.peers.mode(me) != Mode::Leaving {
                return;
            }
            let remaining = reports.map_or(1, |reports| remaining(me, &reports));
            *self.remaining.lock() = Some(remaining);
            self.changed.notify();
            if remaining == 0 {
                return;
            }
            self.env.sleep(WATCH_INTERVAL).await;
        }
    }
}

/// Counts the shards that are not safe yet. A shard is safe once it serves without this node, and
/// each of its live members is complete. One that is changing or has no keeper may still have a plan
/// with this node in it.
fn remaining(me: Id, reports: &[NodeReport]) -> u64 {
    let is_up = |node: &Id| reports.iter().any(|report| report.peer.id == *node);
    let is_safe = |keeper: &KeeperReport| {
        !keeper.pointer.shard.members.includes(me)
            && !keeper.changing
            && !keeper.lagging.iter().any(is_up)
    };
    let keepers = keepers(reports);
    let mut remaining = without_keeper(&keepers);
    remaining.extend(keepers.into_iter().filter(|keeper| !is_safe(keeper)).map(prefix_of));
    // A damaged node deletes no replica.
    if reports[0].damage.is_none() {
        remaining.extend(reports[0].holds.iter().map(|held| held.shard.id.prefix));
    }
    remaining.len() as u64
}

//! Follower reads by digest: a node that holds every shard answers a range from its own replicas.
//! The keepers only say whether its digests are their own, and one such round serves all the ranges
//! that waited for it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_messages::{List, replication::MatchDigests};
use kruh_proto::{Id, Prefix};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::group_by_keeper;
use crate::{
    peers::Peers,
    platform::Env,
    replication::{Acceptor, Directory, MAX_BATCH_DELAY},
    storage::Snapshot,
};

/// After this, the keeper is left to scan its shards itself.
const TIMEOUT: Duration = Duration::from_millis(500);

/// This node's replicas, and what their keepers have said of them.
pub(crate) struct CheckedReplicas {
    pub snapshot: Snapshot,
    /// In these parts, which are sorted, each record was current at some moment since it was asked
    /// for.
    pub current: Vec<Prefix>,
    /// The rest of the ring.
    pub unsure: Vec<Prefix>,
    pub keepers: Vec<Id>,
    /// Dropping this tells the next round that all the scans of this one have ended.
    _in_use: oneshot::Sender<()>,
}

pub(crate) struct FollowerReads {
    env: Env,
    peers: Arc<Peers>,
    directory: Arc<Directory>,
    acceptor: Arc<Acceptor>,
    /// The ranges that wait for the next round. `None` while no task is running rounds.
    waiting: Mutex<Option<Vec<oneshot::Sender<Arc<CheckedReplicas>>>>>,
}

impl FollowerReads {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        directory: Arc<Directory>,
        acceptor: Arc<Acceptor>,
    ) -> Self {
        Self { env, peers, directory, acceptor, waiting: Mutex::default() }
    }

    /// Has the keepers check this node's replicas. The result is `None` unless this node holds
    /// every shard, since the keepers of the other shards would have to scan anyway.
    pub async fn checked_replicas(self: &Arc<Self>) -> Option<Arc<CheckedReplicas>> {
        let share: f64 =
            self.acceptor.snapshot().replicas().map(|own| own.shard.id.prefix.share()).sum();
        if share < 1.0 {
            return None;
        }
        let (waiter, checked) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            if waiting.is_none() {
                self.env.spawn(self.clone().run_rounds());
            }
            waiting.get_or_insert_default().push(waiter);
        }
        checked.await.ok()
    }

    /// A range that comes while a round is on its way waits for the next round. The next round also
    /// waits briefly for the scans of the last, since a round costs as much as several scans.
    async fn run_rounds(self: Arc<Self>) {
        loop {
            let waiters = {
                let mut waiting = self.waiting.lock();
                match waiting.take() {
                    Some(waiters) if !waiters.is_empty() => {
                        *waiting = Some(Vec::new());
                        waiters
                    }
                    _ => return,
                }
            };
            let (in_use, scanned) = oneshot::channel();
            let checked = Arc::new(self.ask_keepers(in_use).await);
            for waiter in waiters {
                let _ = waiter.send(checked.clone());
            }
            drop(checked);
            self.env.before(self.env.after(MAX_BATCH_DELAY), scanned).await;
        }
    }

    async fn ask_keepers(&self, in_use: oneshot::Sender<()>) -> CheckedReplicas {
        let snapshot = self.acceptor.snapshot();
        let mut digests = Vec::new();
        for own in snapshot.replicas() {
            let prefix = own.shard.id.prefix;
            let digest = (prefix, own.digests.total().digest);
            digests.push((digest, self.directory.find(prefix.start())));
        }
        let deadline = self.env.after(TIMEOUT);
        let mut keepers = Vec::new();
        let mut asks = Vec::new();
        for (keeper, digests) in group_by_keeper(&digests) {
            keepers.push(keeper.id);
            asks.push(async move {
                let mut asked: Vec<_> = digests.iter().map(|&(prefix, _)| prefix).collect();
                let reply =
                    self.peers.call_until(deadline, &keeper, MatchDigests(List(digests))).await;
                let equal = BTreeSet::from_iter(reply.map_or(Vec::new(), |List(equal)| equal));
                asked.retain(|prefix| equal.contains(prefix));
                asked
            });
        }
        let unsure = Prefix::RING.without(&join_all(asks).await.concat());
        let current = Prefix::RING.without(&unsure);
        CheckedReplicas { snapshot, current, unsure, keepers, _in_use: in_use }
    }
}

//! Lets a node that holds every shard answer a range from its own replicas. The keepers only say
//! whether its digests are their own, and one such round serves all the ranges that waited for it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use kruh_proto::{
    Id, Peer, Prefix,
    peer::{Digest, ReplicationRequest},
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Replication, lines::LONGEST_GATHERING, request};
use crate::{seam::answer, storage::Snapshot};

/// After this, the keeper is left to scan its shards itself.
const PATIENCE: Duration = Duration::from_millis(500);

/// `None` while no task is running rounds.
pub(super) type Waiting = Mutex<Option<Vec<oneshot::Sender<Arc<Vouched>>>>>;

/// This node's replicas.
pub(crate) struct Vouched {
    pub snapshot: Snapshot,
    /// In these, which are sorted, each record was current at some moment since it was asked for.
    pub current: Vec<Prefix>,
    /// The rest of the ring.
    pub unsure: Vec<Prefix>,
    pub keepers: Vec<Id>,
    /// Dropped when all who waited for the round have done their scans.
    _in_use: oneshot::Sender<()>,
}

impl Replication {
    /// `None` unless this node has a replica of every shard: the keepers of others must scan anyway.
    pub async fn vouched_replicas(self: &Arc<Self>) -> Option<Arc<Vouched>> {
        let share: f64 =
            self.own_snapshot().replicas().map(|own| own.shard.id.prefix.share()).sum();
        if share < 1.0 {
            return None;
        }
        let (waiter, vouched) = oneshot::channel();
        let start = || {
            self.env.spawn(self.clone().run_vouching_rounds());
            Vec::new()
        };
        self.vouching.lock().get_or_insert_with(start).push(waiter);
        vouched.await.ok()
    }

    /// Whoever comes while a round is on its way waits for the next. That gathers more while the
    /// last one's scans run, since a round costs as much as several scans.
    async fn run_vouching_rounds(self: Arc<Self>) {
        let next = || {
            let mut waiting = self.vouching.lock();
            let waiters = waiting.take().filter(|waiters| !waiters.is_empty())?;
            *waiting = Some(Vec::new());
            Some(waiters)
        };
        while let Some(waiters) = next() {
            let (in_use, scanned) = oneshot::channel();
            let vouched = Arc::new(self.ask_keepers(in_use).await);
            waiters.into_iter().for_each(move |waiter| drop(waiter.send(vouched.clone())));
            self.env.before(self.env.after(LONGEST_GATHERING), scanned).await;
        }
    }

    async fn ask_keepers(&self, _in_use: oneshot::Sender<()>) -> Vouched {
        let snapshot = self.own_snapshot();
        let mut by_keeper = BTreeMap::<Id, (Peer, Vec<_>)>::new();
        for own in snapshot.replicas() {
            let prefix = own.shard.id.prefix;
            if let Some(keeper) = self.pointer(prefix.start()).as_ref().and_then(|it| it.keeper()) {
                let (_, digests) =
                    by_keeper.entry(keeper.id).or_insert((keeper.clone(), Vec::new()));
                digests.push((prefix, own.tally.total().digest));
            }
        }
        let (mut asks, deadline) = (Vec::new(), self.env.after(PATIENCE));
        for (keeper, digests) in by_keeper.into_values() {
            asks.push(async move {
                let mut asked: Vec<_> = digests.iter().map(|&(prefix, _)| prefix).collect();
                let request = request(ReplicationRequest::Vouch(digests));
                let answer = self.overlay.call_until(deadline, &keeper, &request).await;
                let equal = BTreeSet::from_iter(answer!(answer, Vouched).unwrap_or_default());
                asked.retain(|prefix| equal.contains(prefix));
                (keeper.id, asked)
            });
        }
        let (mut current, mut keepers) = (Vec::new(), Vec::new());
        for (keeper, equal) in join_all(asks).await {
            current.extend(equal);
            keepers.push(keeper);
        }
        let unsure = Prefix::RING.without(&current);
        Vouched { snapshot, current: Prefix::RING.without(&unsure), unsure, keepers, _in_use }
    }

    /// Those of the shards that this node keeps whose current records have these digests.
    pub(super) async fn vouch(&self, digests: Vec<(Prefix, Digest)>) -> Vec<Prefix> {
        let (digests, own) = (BTreeMap::from_iter(digests), self.own_snapshot());
        let is_equal = |snapshot: &Snapshot, prefix: &Prefix| {
            let replica =
                snapshot.replica_covering(*prefix).filter(|it| it.shard.id.prefix == *prefix);
            replica.map(|replica| replica.tally.total().digest) == digests.get(prefix).copied()
        };
        let hopeful: Vec<_> =
            digests.keys().filter(|prefix| is_equal(&own, prefix)).copied().collect();
        let (snapshot, mut covered) = self.current_snapshot(&hopeful).await;
        covered.retain(|prefix| digests.contains_key(prefix) && is_equal(&snapshot, prefix));
        covered
    }
}

//! This node's role in each shard of which it holds a replica. Roles live in memory only, so a node
//! that restarts is nobody's keeper.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_proto::{
    Id, Pointer, Prefix, Shard, ShardId,
    peer::{Mode, Role},
};
use parking_lot::Mutex;

use super::{Replication, keeper::Keeper};
use crate::seam::Signal;

/// How long a stopping node stays to see its shards taken over.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(super) enum Office {
    Vacant,
    Follower {
        leader: Id,
    },
    /// Taking over, or finishing a plan.
    Candidate,
    Keeper(Arc<Keeper>),
}

pub(super) struct Seat {
    pub shard: Shard,
    pub office: Mutex<Office>,
    /// As of the last survey, some member is past this generation.
    pub is_superseded: Mutex<bool>,
    nudges: Mutex<u64>,
    nudged: Signal,
}

impl Seat {
    pub fn nudges(&self) -> u64 {
        *self.nudges.lock()
    }

    pub async fn until_nudged_since(&self, nudges: u64) {
        self.nudged.until(|| self.nudges() != nudges).await;
    }

    fn nudge(&self) {
        *self.nudges.lock() += 1;
        self.nudged.notify();
    }

    pub fn keeper(&self) -> Option<Arc<Keeper>> {
        match &*self.office.lock() {
            Office::Keeper(keeper) => Some(keeper.clone()),
            _ => None,
        }
    }
}

/// No two of the prefixes overlap.
#[derive(Default)]
pub(super) struct Seats(Mutex<BTreeMap<Prefix, Arc<Seat>>>);

impl Seats {
    pub fn keeper_at(&self, position: Id) -> Option<Arc<Keeper>> {
        self.covering(Prefix::around(position, Prefix::MAX_DEPTH))?.keeper()
    }

    /// The keepers of shards that overlap `within`, each with the part that it has of it.
    pub fn keepers_within(&self, within: Prefix) -> Vec<(Arc<Keeper>, Prefix)> {
        if let Some(seat) = self.covering(within) {
            return seat.keeper().map(|keeper| (keeper, within)).into_iter().collect();
        }
        let seats = self.0.lock();
        seats
            .range(within.subtree())
            .filter_map(|(&prefix, seat)| Some((seat.keeper()?, prefix)))
            .collect()
    }

    pub fn nudge(&self, shard: ShardId) {
        self.get(shard).inspect(|seat| seat.nudge());
    }

    pub fn nudge_unless_following(&self, shard: ShardId, keeper: Id) {
        if !matches!(self.office(shard), Office::Follower { leader } if leader == keeper) {
            self.nudge(shard);
        }
    }

    pub fn is_superseded(&self, shard: ShardId) -> bool {
        self.get(shard).is_some_and(|seat| *seat.is_superseded.lock())
    }

    fn office(&self, shard: ShardId) -> Office {
        self.get(shard).map_or(Office::Vacant, |seat| seat.office.lock().clone())
    }

    fn get(&self, shard: ShardId) -> Option<Arc<Seat>> {
        self.0.lock().get(&shard.prefix).filter(|seat| seat.shard.id == shard).cloned()
    }

    fn covering(&self, prefix: Prefix) -> Option<Arc<Seat>> {
        let seats = self.0.lock();
        let (outer, seat) = seats.range(..=prefix).next_back()?;
        outer.covers(prefix).then(|| seat.clone())
    }
}

impl Replication {
    pub(super) fn role(&self, shard: ShardId) -> Role {
        match self.seats.office(shard) {
            Office::Candidate | Office::Keeper(_) => Role::Leads,
            Office::Follower { leader } if !self.overlay.is_down(leader) => Role::Follows(leader),
            _ if !self.is_willing() => Role::Unwilling,
            _ => Role::Free,
        }
    }

    pub(super) fn is_willing(&self) -> bool {
        !self.is_stopping() && !self.member.is_stalled()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.overlay.mode(self.me()) == Mode::Stopping
    }

    /// Gives up every shard that this node keeps, and waits briefly for others to take them over.
    pub async fn stop(&self) {
        let kept = self.seats.keepers_within(Prefix::RING);
        self.overlay.set_mode(Mode::Stopping);
        let handed_over = kept.iter().map(|(keeper, prefix)| async {
            let term = &keeper.term;
            term.until_over().await;
            if term.others().any(|other| {
                !self.overlay.is_down(other.id) && self.overlay.mode(other.id) != Mode::Stopping
            }) {
                self.directory.until_newer(prefix.start(), Some(term.epoch())).await;
            }
        });
        self.env
            .before(self.env.after(HAND_OVER_TIMEOUT), join_all(handed_over.collect::<Vec<_>>()))
            .await;
    }

    /// Keeps one seat, with its task, for each replica on disk.
    pub(super) async fn fill_seats(self: Arc<Self>) {
        loop {
            let snapshot = self.member.snapshot();
            let shards: Vec<_> = snapshot.replicas().map(|replica| replica.shard.clone()).collect();
            drop(snapshot);
            let fellows = shards.iter().flat_map(|shard| shard.members.iter().cloned());
            self.overlay.set_fellows(fellows, self.tuning.heartbeat_pause);
            let seats = shards.iter().map(|shard| {
                (shard.id.prefix, self.seats.get(shard.id).unwrap_or_else(|| self.take_seat(shard)))
            });
            let seats = seats.collect();
            *self.seats.0.lock() = seats;
            let is_different = || {
                let snapshot = self.member.snapshot();
                !snapshot
                    .replicas()
                    .map(|replica| replica.shard.id)
                    .eq(shards.iter().map(|shard| shard.id))
            };
            self.member.changed.until(is_different).await;
        }
    }

    fn take_seat(self: &Arc<Self>, shard: &Shard) -> Arc<Seat> {
        self.learn(Pointer { shard: shard.clone(), keeper: None });
        self.overlay.hear_of_recovery(shard.id.recovery());
        let (is_superseded, nudges, nudged) = Default::default();
        let seat = Arc::new(Seat {
            shard: shard.clone(),
            office: Mutex::new(Office::Vacant),
            is_superseded,
            nudges,
            nudged,
        });
        self.env.spawn(self.clone().occupy(seat.clone()));
        seat
    }

    async fn occupy(self: Arc<Self>, seat: Arc<Seat>) {
        let shard = &seat.shard;
        let fellows =
            shard.members.others(self.me()).map(|fellow| self.install_fellow(shard, fellow));
        let fellows = join_all(fellows.collect::<Vec<_>>());
        tokio::select! {
            biased;
            () = self.member.changed.until(|| self.member.snapshot().replica(shard.id).is_none()) => {}
            _ = futures::future::join(self.keep_a_keeper(&seat), fellows) => {}
        }
    }
}

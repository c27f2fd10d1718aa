//! A node's part in `kruh recover`, the one step that may lose acknowledged writes.
//!
//! Each recovery has a number. Every node that is up stores that it attends, and only then are
//! shards rebuilt, in a generation made from that number. A node that hears of a recovery which it
//! did not attend must end: with others like it, it could still be a majority of a dead generation.

use std::collections::BTreeMap;

use kruh_proto::{Error, Shard, ShardId};
use parking_lot::Mutex;

use super::{
    Replication,
    compare::Listing,
    rules::{Install, InstallPart},
};
use crate::{
    seam::Failure,
    storage::{Profile, Tally},
};

pub(super) struct Attendance {
    /// What is on disk.
    last: Mutex<u64>,
    storing: tokio::sync::Mutex<()>,
}

impl Attendance {
    pub fn new(last: u64) -> Self {
        Self { last: Mutex::new(last), storing: Default::default() }
    }
}

impl Replication {
    pub fn attended(&self) -> u64 {
        *self.attendance.last.lock()
    }

    pub async fn until_given_up(&self) {
        self.overlay.changed.until(|| self.is_given_up()).await;
    }

    pub async fn attend(&self, recovery: u64) -> Result<(), Failure> {
        let _storing = self.attendance.storing.lock().await;
        if self.is_given_up() {
            return Err(Failure::unavailable("it has missed an earlier recovery"));
        }
        if recovery > self.attended() {
            let disk = self.env.disk.clone();
            self.env.blocking(move || disk.commit(Profile::attended_change(recovery))).await?;
            *self.attendance.last.lock() = recovery;
        }
        Ok(())
    }

    /// Relabels this node's records. Where several nodes survive, the first takeover merges theirs.
    pub(super) async fn rebuild(&self, mut shards: Vec<Shard>) -> Result<(), Failure> {
        shards.sort_by_key(|shard| shard.id);
        let is_valid = |shard: &Shard| {
            shard.members.includes(self.me())
                && (1..=self.attended()).contains(&shard.id.recovery())
        };
        let overlap = |pair: &[Shard]| pair[0].id.prefix.overlaps(pair[1].id.prefix);
        if !shards.iter().all(is_valid) || shards.windows(2).any(overlap) {
            return Err(Error::invalid("those shards cannot be rebuilt here").into());
        }
        let (snapshot, count) = (self.member.snapshot(), shards.len());
        let relabel = move || {
            let mut install = Install { parts: Vec::new(), changes: BTreeMap::new() };
            for shard in shards {
                let listing =
                    Listing::of_prefix(snapshot.clone(), shard.id.prefix)?.without_plan()?;
                install.changes.extend(listing.hidden.map(|plan| (plan, None)));
                install.parts.push(InstallPart::new(
                    shard,
                    Tally::clone(&listing.tally),
                    &snapshot,
                ));
            }
            Ok::<_, Failure>(install)
        };
        self.member.install(self.env.blocking(relabel).await?).await?;
        tracing::warn!("`kruh recover` has rebuilt {count} shards from what this node had");
        Ok(())
    }

    /// A recovery that this node missed must not delete what may be the only copy of some writes.
    pub(super) async fn retire(&self, successor: ShardId) -> Result<(), Failure> {
        if successor.recovery() > self.attended() {
            self.overlay.hear_of_recovery(successor.recovery());
            return Err(Failure::unavailable("it has missed a recovery"));
        }
        Ok(self.member.retire(successor).await?)
    }

    fn is_given_up(&self) -> bool {
        self.overlay.recovery() > self.attended()
    }
}

//! A node's part in `kruh recover`, the one step that may lose acknowledged writes.
//!
//! Each recovery has a number. Every node that is up stores that it attends, and only then are
//! shards rebuilt, in a generation made from that number. A node that hears of a recovery which it
//! did not attend must exit, since with others like it, it could still form a majority of a dead
//! generation.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use kruh_messages::{Shard, ShardId};
use kruh_proto::Error;
use parking_lot::Mutex;

use super::set_aside::{SetAside, read_records};
use crate::{
    peers::Peers,
    platform::{Env, Failure},
    replication::{
        acceptor::{
            Acceptor,
            rules::{Install, InstallPart, may_install},
        },
        repair::Listing,
    },
    storage::{Digests, Profile},
};

pub(crate) struct Recovery {
    env: Env,
    peers: Arc<Peers>,
    acceptor: Arc<Acceptor>,
    pub set_aside: SetAside,
    /// The recoveries that are on disk. Some of them may have been called off.
    attended: Mutex<BTreeSet<u64>>,
    storing: tokio::sync::Mutex<()>,
    /// A store that was set aside can be open only once.
    reading_set_aside: tokio::sync::Mutex<()>,
}

impl Recovery {
    pub fn new(
        env: Env,
        peers: Arc<Peers>,
        acceptor: Arc<Acceptor>,
        set_aside: SetAside,
        attended: BTreeSet<u64>,
    ) -> Self {
        Self {
            env,
            peers,
            acceptor,
            set_aside,
            attended: Mutex::new(attended),
            storing: tokio::sync::Mutex::default(),
            reading_set_aside: tokio::sync::Mutex::default(),
        }
    }

    pub fn last_attended(&self) -> u64 {
        self.attended.lock().last().copied().unwrap_or(0)
    }

    pub async fn until_given_up(&self) {
        self.peers.changed.until(|| self.is_given_up()).await;
    }

    pub async fn attend(&self, recovery: u64) -> Result<(), Failure> {
        let _storing = self.storing.lock().await;
        if self.is_given_up() {
            return Err(Failure::unavailable("it has missed an earlier recovery"));
        }
        let mut recoveries = self.attended.lock().clone();
        recoveries.retain(|&earlier| earlier >= self.peers.recovery());
        recoveries.insert(recovery);
        self.env.store(Profile::attended_change(&recoveries)).await?;
        *self.attended.lock() = recoveries;
        Ok(())
    }

    /// Relabels this node's records. Where several nodes survive, the first takeover merges theirs.
    pub async fn rebuild(&self, mut shards: Vec<Shard>) -> Result<(), Failure> {
        shards.sort_by_key(|shard| shard.id);
        let is_valid = |shard: &Shard| {
            shard.members.includes(self.peers.me.id)
                && shard.id.is_rebuilt()
                && self.has_attended(shard.id.recovery())
        };
        let overlap = |pair: &[Shard]| pair[0].id.prefix.overlaps(pair[1].id.prefix);
        if !shards.iter().all(is_valid) || shards.windows(2).any(overlap) {
            return Err(Error::invalid("those shards cannot be rebuilt here").into());
        }
        let snapshot = self.acceptor.snapshot();
        shards.retain(|shard| may_install(snapshot.mark(shard.id.prefix), shard.id));
        let count = shards.len();
        let is_only_set_aside = |shard: &mut Shard| {
            let prefix = shard.id.prefix;
            snapshot.overlapping(prefix).next().is_none() && self.set_aside.covers(prefix)
        };
        let only_set_aside = shards.extract_if(.., is_only_set_aside).collect();
        self.rebuild_from_set_aside(only_set_aside).await?;
        let relabel = move || {
            let mut install = Install { parts: Vec::new(), changes: BTreeMap::new() };
            for shard in shards {
                let listing =
                    Listing::of_prefix(snapshot.clone(), shard.id.prefix)?.without_plan()?;
                if let Some(plan) = listing.hidden {
                    install.changes.insert(plan, None);
                }
                let digests = Digests::clone(&listing.digests);
                install.parts.push(InstallPart::new(shard, digests, &snapshot));
            }
            Ok::<_, Failure>(install)
        };
        self.acceptor.install(self.env.blocking(relabel).await?).await?;
        if count > 0 {
            tracing::warn!("`kruh recover` has rebuilt {count} shards from what this node had");
        }
        Ok(())
    }

    /// Rebuilds one shard at a time, since the records pass through memory.
    async fn rebuild_from_set_aside(&self, shards: Vec<Shard>) -> Result<(), Failure> {
        if shards.is_empty() {
            return Ok(());
        }
        let _reading = self.reading_set_aside.lock().await;
        let old = self.set_aside.open(&self.env).await?;
        for shard in shards {
            let old = old.clone();
            let prefix = shard.id.prefix;
            let (changes, digests) = self.env.blocking(move || read_records(old, prefix)).await?;
            let parts = vec![InstallPart::new(shard, digests, &self.acceptor.snapshot())];
            self.acceptor.install(Install { parts, changes }).await?;
        }
        Ok(())
    }

    /// Deletes the replica that `successor` replaces, unless this node has missed a recovery. The
    /// replica may then be the only copy of some writes.
    pub async fn retire(&self, successor: ShardId) -> Result<(), Failure> {
        self.peers.hear_of_recovery(successor.recovery());
        if self.is_given_up() {
            return Err(Failure::unavailable("it has missed a recovery"));
        }
        // A damaged store is about to be set aside as it is, in case the other copies are damaged too.
        if self.peers.is_damaged() {
            return Ok(());
        }
        Ok(self.acceptor.retire(successor).await?)
    }

    /// Whether a recovery was carried out without this node.
    fn is_given_up(&self) -> bool {
        !self.has_attended(self.peers.recovery())
    }

    fn has_attended(&self, recovery: u64) -> bool {
        recovery == 0 || self.attended.lock().contains(&recovery)
    }
}

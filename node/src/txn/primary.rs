//! Commits a transaction by writing its first key's row, which saves the decision and its delete.
//!
//! That key is the **primary**, as in Percolator (Peng and Dabek, "Large-scale incremental processing using
//! distributed transactions and notifications", 2010). Its intent names the other keys' parts of the ring, so a
//! later keeper that finds the intent beside its row knows of the commit. The row is the only record of that, so
//! the key stays locked until the other rows are chosen, or else a decision is.

use std::{sync::Arc, time::Duration};

use kruh_proto::{Prefix, RecordKey};

use super::{
    held::Held,
    home::{Attempt, Decision, Home, Phase, commit_in_doubt},
    resolver::{IDLE_PATIENCE, PATIENCE, Resolver},
    shard::TxnShard,
};
use crate::{
    platform::{Failure, Room},
    replication::Deposed,
    sync::unless,
};

/// With more keys, a decision is a small part of the cost.
const MAX_OTHER_KEYS: usize = 16;
/// After this long a decision takes the primary's place, even if nobody waits for its key.
const APPLY_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Primary {
    pub home: Arc<Home>,
    pub shard: Arc<TxnShard>,
    /// Has the primary's lock and intent, and nothing else.
    pub held: Arc<Held>,
    /// The points of the transaction's other keys.
    pub others: Vec<Prefix>,
}

impl Primary {
    /// Has the first key become the primary, if its steps give it a value. This comes before the attempt's first
    /// lock, and `parts` has the point of each key. There is no primary if the home has other keys, since their
    /// readers would have to wait for the other shards.
    pub fn offer(
        home: &Arc<Home>,
        resolver: &Arc<Resolver>,
        attempt: &Attempt,
        parts: &[Prefix],
    ) -> Option<Self> {
        let Attempt { shard, txn } = attempt;
        let own = shard.keeper.shard().id.prefix;
        let others: Vec<_> = parts.iter().copied().filter(|&part| !own.covers(part)).collect();
        if others.len() + 1 != parts.len() || others.len() > MAX_OTHER_KEYS {
            return None;
        }
        let held = resolver.held(shard, *txn);
        held.unused_holdings().others = Some(others.clone());
        Some(Self { home: home.clone(), shard: shard.clone(), held, others })
    }

    /// Takes the place of [`Home::commit`], for an attempt that has no receipts.
    pub async fn commit(self, attempt: Attempt, parts: Vec<Prefix>) -> Result<(), Failure> {
        let row = self.held.holdings.lock().await.take_primary_row();
        let Some((key, draft)) = row else {
            return self.home.commit(attempt, parts, Vec::new()).await;
        };
        let keeper = &self.shard.keeper;
        let Ok(chosen) = keeper.issue_drafts(vec![(key.clone(), draft)]) else {
            self.home.abort(attempt, parts).await;
            return Err(Deposed.into());
        };
        self.shard.phases.lock().insert(attempt.txn, Phase::Deciding);
        self.held.gate.open();
        chosen.await.map_err(|Deposed| commit_in_doubt())?;
        keeper.drafts.remove(&key);
        self.finish_commit();
        Ok(())
    }

    /// Goes on from a row that is chosen. If this keeper stops, the next one finds the intent beside the row.
    pub fn finish_commit(self) {
        self.shard.phases.lock().insert(self.held.txn(), Phase::Deciding);
        self.home.env.clone().spawn(async move {
            unless(self.shard.keeper.until_over(), self.apply_others()).await;
        });
    }

    /// Goes on from an earlier keeper's intent without its row. That row may be in doubt, so nobody is told of
    /// the abort before the row is outranked.
    pub fn finish_abort(self, key: RecordKey) {
        self.shard.phases.lock().insert(self.held.txn(), Phase::Doubted);
        self.home.env.clone().spawn(async move {
            let keeper = &self.shard.keeper;
            let outrank = async {
                while !keeper.has_settled_doubts() && self.try_settling(&key).await.is_none() {
                    self.home.env.sleep(IDLE_PATIENCE).await;
                }
                self.end(false);
            };
            unless(keeper.until_over(), outrank).await;
        });
    }

    async fn try_settling(&self, key: &RecordKey) -> Option<()> {
        let keeper = &self.shard.keeper;
        let snapshot = keeper.snapshot().ok().filter(|_| self.has_room())?;
        keeper.settle_keys(&snapshot, vec![key.clone()]).await.ok()
    }

    async fn apply_others(&self) -> Result<(), Deposed> {
        let Self { home, shard, held, others } = self;
        let is_wanted = async {
            home.env.sleep(PATIENCE).await;
            while !held.is_wanted() {
                home.env.sleep(PATIENCE).await;
            }
        };
        let told = unless(is_wanted, home.tell(held.txn(), true, others.clone(), APPLY_WAIT)).await;
        let mut parts = told.unwrap_or_else(|| others.clone());
        while !parts.is_empty() && !self.has_room() {
            home.env.sleep(IDLE_PATIENCE).await;
            parts = home.tell(held.txn(), true, parts, APPLY_WAIT).await;
        }
        if parts.is_empty() {
            self.end(true);
            return Ok(());
        }
        let decision = Decision { txn: held.txn(), parts, receipts: Vec::new() };
        shard.store(vec![decision.to_write()])?;
        shard.keeper.until_chosen().await?;
        held.decide(true);
        home.carry_out(shard, decision)
    }

    /// A keeper whose own disk refuses a record stops, and would then serve no read either.
    fn has_room(&self) -> bool {
        self.home.env.disk.room(0) != Room::None
    }

    /// Frees the key, and forgets the transaction.
    fn end(&self, is_committed: bool) {
        self.held.decide(is_committed);
        self.shard.phases.lock().remove(&self.held.txn());
        self.shard.phase_changed.notify();
    }
}

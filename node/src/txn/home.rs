//! A transaction's home: the shard of its first key, whose keeper alone may commit it.
//!
//! A transaction has committed once its decision is chosen. An abort leaves no record. The decision is
//! deleted when no intent is left that needs it. Many transactions have a [primary](super::primary) in its place.

use std::{sync::Arc, time::Duration};

use kruh_messages::{
    List, Write,
    replication::WriteOutcome,
    txn::{Resolve, TxnId, Verdict},
};
use kruh_proto::{Content, Error, Id, Prefix};

use super::{
    forms::decision_key,
    receipt::{self, StoredReceipt},
    shard::{TxnShard, TxnShards},
};
use crate::{
    background::Background,
    peers::Peers,
    platform::{Env, Failure},
    replication::{Deposed, Keeper, Versions},
    router::Router,
    storage::Stored,
    sync::{Backoff, unless},
};

const APPLY_TIMEOUT: Duration = Duration::from_secs(10);
const APPLY_RETRY: Backoff = Backoff::millis(20, 1000);
/// A keeper that has not heard of an abort by then will ask.
const ABORT_TIMEOUT: Duration = Duration::from_secs(1);

/// The record of a commit.
pub(crate) struct Decision {
    pub(super) txn: TxnId,
    /// The parts of the ring in which the transaction has intents.
    pub(super) parts: Vec<Prefix>,
    /// These commit with the transaction, and become records of their own afterwards.
    pub(super) receipts: Vec<StoredReceipt>,
}

impl Decision {
    pub(super) fn to_write(&self) -> Write {
        Write::new(decision_key(self.txn), Content::Value(self.to_stored()))
    }
}

pub(super) fn commit_in_doubt() -> Failure {
    Error::outcome_unknown("its coordinator stepped down before the commit was chosen").into()
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Locking,
    /// The decision is stamped, or the [primary](super::primary)'s row. No intent at the home may end yet.
    Deciding,
    /// The decision is chosen, and its receipts are stamped.
    Committed,
    /// An earlier keeper may have left the primary's row in doubt, and that is not outranked yet.
    Doubted,
}

/// One try at a transaction. Dropping it aborts the transaction, unless that has been decided.
pub(super) struct Attempt {
    pub shard: Arc<TxnShard>,
    pub txn: TxnId,
}

impl Attempt {
    pub fn begin(shard: &Arc<TxnShard>, first_key: Id) -> Self {
        let txn = TxnId { home: first_key.top(), stamp: shard.keeper.next_version() };
        shard.phases.lock().insert(txn, Phase::Locking);
        Self { shard: shard.clone(), txn }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        let mut phases = self.shard.phases.lock();
        if phases.get(&self.txn) == Some(&Phase::Locking) {
            phases.remove(&self.txn);
        }
    }
}

pub(crate) struct Home {
    pub(super) env: Env,
    pub(super) peers: Arc<Peers>,
    pub(super) router: Arc<Router>,
    pub(super) shards: Arc<TxnShards>,
    pub(super) background: Arc<Background>,
    pub(super) max_bytes_for_receipts: u64,
}

impl Home {
    /// A receipt is never dropped early, so a shard that is full refuses new idempotency keys.
    pub(super) fn admit_receipts(&self, keeper: &Keeper) -> Result<(), Failure> {
        let snapshot = keeper.snapshot()?;
        let stored =
            snapshot.replica(keeper.shard().id).map_or(0, |replica| replica.digests.total().bytes);
        if stored >= self.max_bytes_for_receipts {
            return Err(Failure::unavailable(
                "the first key's shard has no room for more idempotency keys until older ones expire",
            ));
        }
        Ok(())
    }

    /// Commits a transaction whose intents are all chosen. The caller must be a task of its own, since
    /// dropping this future would leave the intents waiting until the term ends.
    pub(super) async fn commit(
        self: &Arc<Self>,
        attempt: Attempt,
        parts: Vec<Prefix>,
        receipts: Vec<StoredReceipt>,
    ) -> Result<(), Failure> {
        let Attempt { shard, txn } = &attempt;
        let decision = Decision { txn: *txn, parts, receipts };
        let Ok(outcomes) = shard.keeper.issue(vec![decision.to_write()], &Versions::default())
        else {
            self.abort(attempt, decision.parts).await;
            return Err(Deposed.into());
        };
        shard.phases.lock().insert(*txn, Phase::Deciding);
        if !matches!(outcomes.await[..], [WriteOutcome::Chosen(_)]) {
            return Err(commit_in_doubt());
        }
        // If this keeper has stopped, the next one finds the decision.
        let _ = self.carry_out(shard, decision);
        Ok(())
    }

    /// Stamps the receipts of a decision that is chosen, and has its intents applied.
    pub(super) fn carry_out(
        self: &Arc<Self>,
        shard: &Arc<TxnShard>,
        decision: Decision,
    ) -> Result<(), Deposed> {
        let Decision { txn, parts, receipts } = decision;
        receipt::issue(&shard.keeper, receipts)?;
        shard.phases.lock().insert(txn, Phase::Committed);
        shard.phase_changed.notify();
        let (home, shard) = (self.clone(), shard.clone());
        self.env.spawn(async move {
            unless(shard.keeper.until_over(), home.apply(&shard, txn, parts)).await;
        });
        Ok(())
    }

    async fn apply(
        &self,
        shard: &TxnShard,
        txn: TxnId,
        mut parts: Vec<Prefix>,
    ) -> Result<(), Deposed> {
        let job =
            self.background.job("applying a transaction", Some(shard.keeper.shard().id.prefix));
        let mut backoff = APPLY_RETRY;
        loop {
            parts = self.tell(txn, true, parts, APPLY_TIMEOUT).await;
            let Some(part) = parts.first() else { break };
            job.record::<()>(&Err(self.router.unavailable(part.start()).into()));
            backoff.pause(&self.env).await;
        }
        // The receipts must outlast the decision.
        shard.keeper.until_chosen().await?;
        shard.store(vec![Write::new(decision_key(txn), Content::Tombstone)])?;
        shard.phases.lock().remove(&txn);
        Ok(())
    }

    /// Ends the attempt, and waits briefly for its locks in `parts` to be freed.
    pub(super) async fn abort(&self, attempt: Attempt, parts: Vec<Prefix>) {
        let txn = attempt.txn;
        drop(attempt);
        self.tell(txn, false, parts, ABORT_TIMEOUT).await;
    }

    /// Takes the verdict to the keepers of `parts`. Returns the parts that may not have carried it out.
    pub(super) async fn tell(
        &self,
        txn: TxnId,
        is_committed: bool,
        parts: Vec<Prefix>,
        timeout: Duration,
    ) -> Vec<Prefix> {
        let give_up = self.env.after(timeout);
        let ask = |keeper, within| async move {
            let resolve = Resolve { txn, is_committed, within };
            let List(covered) = self.peers.call_until(give_up, &keeper, resolve).await?;
            Ok((covered, ()))
        };
        self.router
            .cover(parts.clone(), give_up, ask)
            .await
            .map_or(parts, |coverage| coverage.missing)
    }

    pub async fn verdict(&self, txn: TxnId) -> Result<Verdict, Failure> {
        self.shards.at(txn.position(), |shard| verdict_in(shard, txn)).await
    }
}

async fn verdict_in(shard: Arc<TxnShard>, txn: TxnId) -> Result<Verdict, Failure> {
    let keeper = &shard.keeper;
    let phase = || shard.phases.lock().get(&txn).copied();
    let decided =
        shard.phase_changed.until(|| !matches!(phase(), Some(Phase::Deciding | Phase::Doubted)));
    unless(keeper.until_over(), decided).await.ok_or(Deposed)?;
    let (epoch, _) = txn.stamp.parts();
    match phase() {
        Some(Phase::Locking) => Ok(Verdict::Undecided),
        Some(_) => Ok(Verdict::Committed),
        None if epoch > keeper.epoch() => Err(Deposed.into()),
        None if epoch == keeper.epoch() || keeper.has_settled_doubts() => Ok(Verdict::Aborted),
        // The earlier keeper may have left the commit in doubt. A tombstone of this epoch outranks that.
        None => {
            shard.store(vec![Write::new(decision_key(txn), Content::Tombstone)])?;
            keeper.until_chosen().await?;
            Ok(Verdict::Aborted)
        }
    }
}

//! Commits a transaction by writing its first key's row, which saves the decision and its delete.
//!
//! That key is the **primary**, as in Percolator (Peng and Dabek, "Large-scale incremental processing using
//! distributed transactions and notifications", 2010). Its intent names the other keys' parts of the ring, so a
//! later keeper that finds the intent beside its row knows of the commit. The row is the only record of that, so
//! the key stays locked until the other rows are chosen, or else a decision is.

use std::{sync::Arc, time::Duration};

use kruh_messages::{Record, txn::TxnId};
use kruh_proto::{Prefix, RecordKey};

use super::{
    held::Held,
    home::{Attempt, Decision, Home, Phase, commit_in_doubt},
    resolver::Resolver,
    shard::TxnShard,
};
use crate::{platform::Failure, replication::Deposed, sync::unless};

/// With more keys, a decision is a small part of the cost.
const MAX_OTHER_KEYS: usize = 16;
/// The primary stays locked for so long at most, before a decision takes its place.
const APPLY_WAIT: Duration = Duration::from_millis(50);

/// A first key that becomes the primary if its steps give it a value.
pub(super) struct Primary(Arc<Held>);

/// A primary whose intent is chosen.
pub(super) struct PrimaryRow {
    held: Arc<Held>,
    key: RecordKey,
    draft: Record,
    others: Vec<Prefix>,
}

impl Primary {
    /// Comes before the attempt's first lock. `parts` has the point of each key. There is no primary if the home has
    /// other keys, since their readers would have to wait for the other shards.
    pub fn offer(resolver: &Arc<Resolver>, attempt: &Attempt, parts: &[Prefix]) -> Option<Self> {
        let home = attempt.shard.keeper.shard().id.prefix;
        let others: Vec<_> = parts.iter().copied().filter(|&part| !home.covers(part)).collect();
        if others.len() + 1 != parts.len() || others.len() > MAX_OTHER_KEYS {
            return None;
        }
        let held = resolver.held(&attempt.shard, attempt.txn);
        held.unused_holdings().others = others;
        Some(Self(held))
    }

    /// Comes after the attempt's last lock.
    pub fn take_row(self) -> Option<PrimaryRow> {
        let mut holdings = self.0.holdings.try_lock().ok()?;
        let (key, draft) = holdings.take_primary()?;
        Some(PrimaryRow { held: self.0.clone(), key, draft, others: holdings.others.clone() })
    }
}

impl PrimaryRow {
    /// Takes the place of [`Home::commit`].
    pub async fn commit(
        self,
        home: &Arc<Home>,
        attempt: Attempt,
        parts: Vec<Prefix>,
    ) -> Result<(), Failure> {
        let (shard, txn) = (attempt.shard.clone(), attempt.txn);
        let Ok(chosen) = shard.keeper.issue_drafts(vec![(self.key.clone(), self.draft.clone())])
        else {
            home.abort(attempt, parts).await;
            return Err(Deposed.into());
        };
        shard.phases.lock().insert(txn, Phase::Deciding);
        self.held.gate.open();
        chosen.await.map_err(|Deposed| commit_in_doubt())?;
        shard.keeper.drafts.remove(&self.key);
        let own_home = home.clone();
        // If this keeper stops, the next one finds the intent and its row.
        home.env.spawn(async move {
            unless(shard.keeper.until_over(), self.apply_others(&own_home, &shard, txn)).await;
        });
        Ok(())
    }

    async fn apply_others(
        self,
        home: &Arc<Home>,
        shard: &Arc<TxnShard>,
        txn: TxnId,
    ) -> Result<(), Deposed> {
        let parts = home.tell(txn, true, self.others, APPLY_WAIT).await;
        if parts.is_empty() {
            self.held.decide(true);
            shard.phases.lock().remove(&txn);
            shard.phase_changed.notify();
            return Ok(());
        }
        let decision = Decision { txn, parts, receipts: Vec::new() };
        shard.store(vec![decision.to_write()])?;
        shard.keeper.until_chosen().await?;
        self.held.decide(true);
        home.carry_out(shard, decision)
    }
}

//! A new keeper takes up the locks and the decisions that its shard's records hold, before it serves.

use std::{collections::BTreeSet, io, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use kruh_messages::{TermId, Write, txn::TxnId};
use kruh_proto::{Content, OwnRecord, Prefix, RecordKey, TableName};

use super::{
    forms::{keys_in, row_of_intent, table_locks_key},
    held::Intent,
    home::{Decision, Home},
    resolver::Resolver,
    shard::{TxnShard, TxnShards},
};
use crate::{
    platform::{Env, Failure},
    replication::{Keeper, ShardObserver},
    storage::{Snapshot, Stored},
};

pub(crate) struct Takeover {
    pub(super) env: Env,
    pub(super) shards: Arc<TxnShards>,
    pub(super) resolver: Arc<Resolver>,
    pub(super) home: Arc<Home>,
}

impl ShardObserver for Takeover {
    fn took_over(self: Arc<Self>, keeper: Arc<Keeper>) -> BoxFuture<'static, Result<(), Failure>> {
        async move {
            let snapshot = keeper.snapshot()?;
            let (read, prefix) = (snapshot.clone(), keeper.shard().id.prefix);
            let mut found = self.env.blocking(move || Found::read(&read, prefix)).await?;
            let shard = TxnShard::new(keeper, self.shards.read_budget.clone());
            found.settle_primaries(&shard, &snapshot).await?;
            self.take_up(shard.into(), found)
        }
        .boxed()
    }

    fn term_ended(&self, term: TermId) {
        self.shards.remove(term);
    }

    /// A table stays locked in both halves of a shard.
    fn shard_record(&self, shard: Prefix) -> Option<RecordKey> {
        Some(table_locks_key(shard))
    }
}

impl Takeover {
    fn take_up(&self, shard: Arc<TxnShard>, found: Found) -> Result<(), Failure> {
        let keeper = &shard.keeper;
        if let Some(stored) = keeper.inherited(&table_locks_key(keeper.shard().id.prefix))? {
            let mut locks = Vec::<(TxnId, TableName)>::from_stored(stored)?;
            // A table lock that was granted is chosen after the end of every other intent in its table. So
            // one that meets such an intent was never granted, or has been given up.
            locks.retain(|(txn, table)| {
                let start = RecordKey::start_of(table);
                let is_in_the_way = |(key, intent): &(RecordKey, Intent)| {
                    intent.txn != *txn && key.bytes().starts_with(start.bytes())
                };
                !found.intents.iter().any(is_in_the_way)
                    && self
                        .resolver
                        .held(&shard, *txn)
                        .unused_holdings()
                        .guard
                        .try_lock_table(table)
            });
            shard.store_table_locks(locks)?;
        }
        for (key, Intent { txn, draft, .. }) in found.intents {
            self.resolver.held(&shard, txn).inherit_intent(keeper, key, draft);
        }
        shard.store(
            found.outdated.into_iter().map(|key| Write::new(key, Content::Tombstone)).collect(),
        )?;
        for decision in found.decisions {
            self.home.carry_out(&shard, decision)?;
        }
        self.shards.insert(shard);
        Ok(())
    }
}

#[derive(Default)]
struct Found {
    /// Each with the key of its row.
    intents: Vec<(RecordKey, Intent)>,
    /// The intents whose rows have been written since, by the transaction or after it.
    outdated: BTreeSet<RecordKey>,
    decisions: Vec<Decision>,
    /// The commits of which a primary's row is the only record.
    unrecorded: Vec<Decision>,
}

impl Found {
    fn read(snapshot: &Snapshot, shard: Prefix) -> io::Result<Self> {
        let mut found = Self::default();
        for entry in records(snapshot, OwnRecord::Decision, shard) {
            found.decisions.push(entry?.1);
        }
        let decided = BTreeSet::from_iter(found.decisions.iter().map(|decision| decision.txn));
        for entry in records::<Intent>(snapshot, OwnRecord::Intent, shard) {
            let (key, intent) = entry?;
            let row = row_of_intent(&key)?;
            let written = snapshot.stamp(&row)?.map(|stamp| stamp.rank.version);
            let drafted = intent.draft.as_ref().map(|draft| draft.rank.version);
            if drafted.is_none() || written < drafted {
                found.intents.push((row, intent));
                continue;
            }
            found.outdated.insert(key);
            let Intent { txn, others, .. } = intent;
            if written == drafted && !others.is_empty() && !decided.contains(&txn) {
                found.unrecorded.push(Decision { txn, parts: others, receipts: Vec::new() });
            }
        }
        Ok(found)
    }

    /// Makes the outcome final of each transaction that has a primary here. If its row is written, it gets a
    /// decision. Otherwise the row may be in doubt, and is outranked.
    async fn settle_primaries(
        &mut self,
        shard: &TxnShard,
        snapshot: &Snapshot,
    ) -> Result<(), Failure> {
        let primaries = self.intents.iter().filter(|(_, intent)| !intent.others.is_empty());
        shard.keeper.settle_keys(snapshot, primaries.map(|(key, _)| key.clone()).collect()).await?;
        shard.store(self.unrecorded.iter().map(Decision::to_write).collect())?;
        shard.keeper.until_chosen().await?;
        self.decisions.append(&mut self.unrecorded);
        Ok(())
    }
}

fn records<T: Stored>(
    snapshot: &Snapshot,
    kind: OwnRecord,
    shard: Prefix,
) -> impl Iterator<Item = io::Result<(RecordKey, T)>> {
    snapshot.live_keys(keys_in(kind, shard)).map(|entry| {
        let (_, key) = entry?;
        let value = snapshot.live(&key)?.map(|live| live.value).unwrap_or_default();
        Ok((key, T::from_stored(&value)?))
    })
}

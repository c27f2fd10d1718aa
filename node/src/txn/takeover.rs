//! A new keeper takes up the locks and the decisions that its shard's records hold, before it serves.

use std::{cmp::Ordering, collections::BTreeSet, io, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use kruh_messages::{TermId, Write, txn::TxnId};
use kruh_proto::{Content, OwnRecord, Prefix, RecordKey, TableName};

use super::{
    forms::{keys_in, row_of_intent, table_locks_key},
    held::Intent,
    home::{Decision, Home},
    primary::Primary,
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
            let prefix = keeper.shard().id.prefix;
            let found = self.env.blocking(move || Found::read(&snapshot, prefix)).await?;
            self.take_up(TxnShard::new(keeper, self.shards.read_budget.clone()).into(), found)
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
        for (key, intent) in found.intents {
            self.inherit(&shard, key, intent, &found.committed_by_row);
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

    fn inherit(
        &self,
        shard: &Arc<TxnShard>,
        key: RecordKey,
        intent: Intent,
        committed_by_row: &BTreeSet<TxnId>,
    ) {
        let Intent { txn, draft, others } = intent;
        let held = self.resolver.held(shard, txn);
        let Some(others) = others else { return held.inherit_intent(&shard.keeper, key, draft) };
        // A primary's draft is its row already, or else never will be.
        held.inherit_intent(&shard.keeper, key.clone(), None);
        let primary = Primary { home: self.home.clone(), shard: shard.clone(), held, others };
        if committed_by_row.contains(&txn) {
            primary.finish_commit();
        } else {
            primary.finish_abort(key);
        }
    }
}

#[derive(Default)]
struct Found {
    /// Each with the key of its row.
    intents: Vec<(RecordKey, Intent)>,
    /// The intents whose rows have been written since, by the transaction or after it.
    outdated: BTreeSet<RecordKey>,
    decisions: Vec<Decision>,
    /// The transactions whose primary's row is the only record of their commit.
    committed_by_row: BTreeSet<TxnId>,
}

impl Found {
    fn read(snapshot: &Snapshot, shard: Prefix) -> io::Result<Self> {
        let mut found = Self::default();
        for entry in records(snapshot, OwnRecord::Decision, shard) {
            found.decisions.push(entry?.1);
        }
        let decided = BTreeSet::from_iter(found.decisions.iter().map(|decision| decision.txn));
        for entry in records::<Intent>(snapshot, OwnRecord::Intent, shard) {
            let (key, mut intent) = entry?;
            // A decision takes the primary's place.
            intent.others.take_if(|_| decided.contains(&intent.txn));
            let row = row_of_intent(&key)?;
            let written = snapshot.stamp(&row)?.map(|stamp| stamp.rank.version);
            let drafted = intent.draft.as_ref().map(|draft| draft.rank.version);
            match written.zip(drafted).map(|(written, drafted)| written.cmp(&drafted)) {
                None | Some(Ordering::Less) => found.intents.push((row, intent)),
                Some(Ordering::Equal) if intent.others.is_some() => {
                    found.committed_by_row.insert(intent.txn);
                    found.intents.push((row, intent));
                }
                Some(_) => drop(found.outdated.insert(key)),
            }
        }
        Ok(found)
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

//! A new keeper takes up the locks and the decisions that its shard's records hold, before it serves.

use std::{cmp::Reverse, collections::BTreeSet, io, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use kruh_messages::{TermId, txn::TxnId};
use kruh_proto::{OwnRecord, Prefix, RecordKey, TableName, Version};

use super::{
    forms::{is_slot, keys_in, slot_key, table_locks_key},
    home::{Decision, Home},
    intents::{Intent, Intents, Purpose, SLOTS},
    primary::Primary,
    resolver::Resolver,
    shard::{TxnShard, TxnShards},
};
use crate::{
    platform::{Env, Failure},
    replication::{Deposed, Keeper, ShardObserver},
    storage::{Snapshot, Stored, damaged},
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
            let shard = TxnShard::new(self.env.clone(), keeper, self.shards.read_budget.clone());
            self.take_up(shard.into(), found)
        }
        .boxed()
    }

    fn stamp_deferred_deletes(&self, keeper: &Keeper) -> Result<(), Deposed> {
        self.shards.of(keeper)?.delete_spent_intents()
    }

    fn term_ended(&self, term: TermId) {
        self.shards.remove(term);
    }

    /// A table stays locked in both halves of a shard. Each half ignores the intents of the other's rows.
    fn shard_records(&self, shard: Prefix) -> Vec<RecordKey> {
        let slots = (0..SLOTS).map(|slot| slot_key(shard, slot));
        slots.chain([table_locks_key(shard)]).collect()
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
                let is_in_the_way = |(_, intents): &(RecordKey, Intents)| {
                    let is_in_table = |intent: &Intent| intent.row.is_in(table);
                    intents.txn != *txn && intents.rows.iter().any(is_in_table)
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
        for (key, Intents { txn, rows }) in found.intents {
            for intent in rows {
                self.inherit(&shard, txn, key.clone(), intent, &found.committed_by_row);
            }
        }
        shard.delete_intents(found.outdated)?;
        for decision in found.decisions {
            self.home.carry_out(&shard, decision)?;
        }
        self.shards.insert(shard);
        Ok(())
    }

    fn inherit(
        &self,
        shard: &Arc<TxnShard>,
        txn: TxnId,
        key: RecordKey,
        Intent { row, purpose }: Intent,
        committed_by_row: &BTreeSet<TxnId>,
    ) {
        let held = self.resolver.held(shard, txn);
        let others = match purpose {
            Purpose::Read => return held.inherit(shard, key, row, None),
            Purpose::Write(draft) => return held.inherit(shard, key, row, Some(draft)),
            Purpose::Primary { others, .. } => others,
        };
        // A primary's row is written already, or else never will be.
        held.inherit(shard, key, row.clone(), None);
        let primary = Primary { home: self.home.clone(), shard: shard.clone(), held, others };
        if committed_by_row.contains(&txn) {
            primary.finish_commit();
        } else {
            primary.finish_abort(row);
        }
    }
}

#[derive(Default)]
struct Found {
    /// Each with its own key.
    intents: Vec<(RecordKey, Intents)>,
    /// The keys of the intents that are no longer needed.
    outdated: Vec<RecordKey>,
    decisions: Vec<Decision>,
    /// The transactions whose primary's row is the only record of their commit.
    committed_by_row: BTreeSet<TxnId>,
}

impl Found {
    fn read(snapshot: &Snapshot, shard: Prefix) -> io::Result<Self> {
        let mut found = Self::default();
        for entry in records(snapshot, OwnRecord::Decision, shard) {
            let (_, _, decision) = entry?;
            found.decisions.push(decision);
        }
        let decided = BTreeSet::from_iter(found.decisions.iter().map(|decision| decision.txn));
        for (key, mut intents) in found.latest_intents(snapshot, shard)? {
            let mut is_needed = false;
            for Intent { row, purpose } in &mut intents.rows {
                let written = snapshot.stamp(row)?.map(|stamp| stamp.rank.version);
                match *purpose {
                    Purpose::Read => is_needed = true,
                    // While the record is needed for another row, this one stays locked. Otherwise it could be
                    // deleted and purged, and then the next takeover would apply its draft again.
                    Purpose::Write(ref draft) if written >= Some(draft.rank.version) => {
                        *purpose = Purpose::Read
                    }
                    Purpose::Write(_) => is_needed = true,
                    // A decision takes the primary's place.
                    Purpose::Primary { .. } if decided.contains(&intents.txn) => {}
                    Purpose::Primary { version, .. } => {
                        if written == Some(version) {
                            found.committed_by_row.insert(intents.txn);
                        }
                        is_needed |= written <= Some(version);
                    }
                }
            }
            if is_needed {
                found.intents.push((key, intents));
            } else {
                found.outdated.push(key);
            }
        }
        Ok(found)
    }

    /// The records that have the last intent of each of their rows in the shard. Any other had ended, for all its
    /// rows, before a later one got the lock on one of them.
    fn latest_intents(
        &mut self,
        snapshot: &Snapshot,
        shard: Prefix,
    ) -> io::Result<Vec<(RecordKey, Intents)>> {
        let mut all = Vec::new();
        for entry in records::<Intents>(snapshot, OwnRecord::Intent, shard) {
            let (key, version, mut intents) = entry?;
            intents.rows.retain(|intent| shard.contains(intent.row.position()));
            // A split that was cut short leaves copies of the slots in the middle of the shard.
            let is_copy = is_slot(&key) && key.position() != shard.start();
            if is_copy || intents.rows.is_empty() {
                self.outdated.push(key);
            } else {
                all.push((version, key, intents));
            }
        }
        all.sort_by_key(|(version, ..)| Reverse(*version));
        let mut seen = BTreeSet::new();
        let mut latest = Vec::new();
        for (_, key, intents) in all {
            let mut is_latest = true;
            for intent in &intents.rows {
                is_latest &= seen.insert(intent.row.clone());
            }
            if is_latest {
                latest.push((key, intents));
            } else {
                self.outdated.push(key);
            }
        }
        Ok(latest)
    }
}

fn records<T: Stored>(
    snapshot: &Snapshot,
    kind: OwnRecord,
    shard: Prefix,
) -> impl Iterator<Item = io::Result<(RecordKey, Version, T)>> {
    snapshot.live_keys(keys_in(kind, shard)).map(|entry| {
        let (_, key) = entry?;
        let live = snapshot.live(&key)?.ok_or_else(|| damaged("a listed record is missing"))?;
        Ok((key, live.version, T::from_stored(&live.value)?))
    })
}

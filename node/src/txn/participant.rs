//! A keeper's part in a transaction that another node, or this one, coordinates.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_messages::{
    Record, Refusal, Write,
    txn::{LockKeys, LockTable, Locked, LockedTable, Resolve},
};
use kruh_proto::{Error, Id, Key, KeyRange, Prefix, RecordKey, TableName, limits};

use super::{
    held::{End, Held},
    program::{ReadsTooMuch, Runner, needs_time},
    resolver::{PATIENCE, Resolver},
    rows::Rows,
    shard::{TxnShard, TxnShards},
};
use crate::{
    index::{Entered, IndexWriter},
    peers::ClusterClock,
    platform::{Env, Failure},
    replication::{Deposed, Keeper, Replicas},
    storage::Snapshot,
    sync::unless,
};

const SETTLING_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct Participant {
    pub(super) env: Env,
    pub(super) clock: Arc<ClusterClock>,
    pub(super) replicas: Arc<Replicas>,
    pub(super) shards: Arc<TxnShards>,
    pub(super) indexes: Arc<IndexWriter>,
    pub(super) resolver: Arc<Resolver>,
}

impl Participant {
    /// Two-phase commit's first phase. After an error, no intent was stamped.
    pub async fn lock_keys(&self, request: LockKeys) -> Result<Locked, Failure> {
        let keys = || request.programs.iter().map(|program| &program.key);
        let steps: usize = request.programs.iter().map(|program| program.steps.len()).sum();
        if !keys().all(RecordKey::is_users)
            || steps > limits::TXN_STEPS * (1 + limits::TXN_PREFIXES)
        {
            return Err(Error::invalid("no transaction has such steps").into());
        }
        let request = &request;
        let lock = |shard: Arc<TxnShard>| async move {
            // The shard may have split since the coordinator grouped the keys.
            if !keys().all(|key| shard.keeper.shard().id.prefix.contains(key.position())) {
                return Err(Deposed.into());
            }
            let held = self.resolver.held(&shard, request.txn);
            let prepared = unless(held.until_decided(), self.prepare(&shard, &held, request)).await;
            let locked = prepared.unwrap_or(Ok(Locked::Conflict))?;
            if matches!(locked, Locked::All { .. }) && shard.keeper.until_chosen().await.is_err() {
                return Ok(Locked::InDoubt);
            }
            Ok(locked)
        };
        self.shards.at(keys().next().ok_or_else(Failure::misfit)?.position(), lock).await
    }

    /// Locks the keys, runs their steps, and stamps their intents.
    async fn prepare(
        &self,
        shard: &TxnShard,
        held: &Held,
        request: &LockKeys,
    ) -> Result<Locked, Failure> {
        let LockKeys { programs, waits, read_bytes, timeout_ms, .. } = request;
        let keeper = &shard.keeper;
        let deadline = self.env.after(Duration::from_millis(*timeout_ms));
        let mut holdings = held.holdings.lock().await;
        if held.is_decided() {
            return Ok(Locked::Conflict);
        }
        let keys = programs.iter().map(|program| &program.key);
        if *waits {
            keeper.wait_for_locks(holdings.guard.lock_keys(keys), deadline).await?;
        } else {
            // A transaction that has had its verdict waits for no lock, so waiting for it cannot deadlock.
            let ending = shard.ending_with(keys.clone());
            let all_over = async {
                for holder in &ending {
                    holder.until_over().await;
                }
            };
            self.env.before(deadline.min(self.env.after(PATIENCE)), all_over).await;
            if !holdings.guard.try_lock_keys(keys) {
                return Ok(Locked::Conflict);
            }
        }

        let allowed = limits::TXN_BYTES.min(*read_bytes as usize);
        let Some(found) = Rows::read_settled(shard, programs, allowed).await? else {
            return Ok(Locked::ReadsTooMuch);
        };
        let mut time = None;
        if programs.iter().any(|program| needs_time(&program.steps)) {
            time = Some(self.clock.time_before(deadline).await?);
        }
        let mut runner =
            Runner { next_version: || keeper.next_version(), time, read_bytes_left: allowed };
        let mut results = Vec::new();
        let mut drafts = Vec::new();
        for (program, mut row) in programs.iter().zip(found) {
            match runner.run(&program.steps, &mut row) {
                Ok(result) => results.push(result),
                Err(ReadsTooMuch) => return Ok(Locked::ReadsTooMuch),
            }
            drafts.push((program.key.clone(), row.draft(keeper)));
        }
        let read_bytes = (allowed - runner.read_bytes_left) as u64;
        // The transaction will abort, so its writes need neither room nor index entries.
        if results.iter().any(|result| result.failure.is_some()) {
            drafts.iter_mut().for_each(|(_, draft)| *draft = None);
        }
        holdings.entries.push(admit(&self.indexes, keeper, &drafts, deadline).await?);
        held.intend(shard, &mut holdings, drafts)?;
        Ok(Locked::All { results, read_bytes })
    }

    /// `None` if another transaction is in the way, and the request does not wait.
    pub async fn lock_table(&self, request: LockTable) -> Result<Option<LockedTable>, Failure> {
        if request.prefixes.len() > limits::TXN_PREFIXES {
            return Err(Error::invalid("no transaction has so many prefixes").into());
        }
        let deadline = self.env.after(Duration::from_millis(request.timeout_ms));
        let kept = self.replicas.keepers_within(&request.within).into_iter();
        let keepers: BTreeMap<_, _> =
            kept.map(|(keeper, _)| (keeper.shard().id.prefix, keeper)).collect();
        let locks: Vec<_> =
            keepers.values().map(|keeper| self.lock_table_in(keeper, &request, deadline)).collect();
        let outcomes = join_all(locks).await;

        let snapshot = self.replicas.own_snapshot();
        let mut confirmations = Vec::new();
        for ((&prefix, keeper), outcome) in keepers.iter().zip(outcomes) {
            match outcome {
                Ok(true) => confirmations.push((prefix, keeper.confirm_snapshot(&snapshot))),
                Ok(false) => return Ok(None),
                Err(Failure::Refused(Refusal::NotKeeper(_))) => {}
                Err(failure) => return Err(failure),
            }
        }
        let mut covered = Vec::new();
        for (prefix, confirmed) in confirmations {
            if confirmed.await.is_ok() {
                covered.push(prefix);
            }
        }
        if covered.is_empty() {
            return Err(self
                .replicas
                .not_keeper(request.within.first().map_or(Id::ZERO, |part| part.start())));
        }
        let count = move || {
            let mut counts = Vec::new();
            for (prefix, most) in &request.prefixes {
                counts.push(count_keys(&snapshot, &request.table, prefix, &covered, *most)?);
            }
            Ok(Some(LockedTable { covered, counts }))
        };
        self.env.blocking(count).await
    }

    /// Tells whether the lock is chosen, as are all the writes before it.
    async fn lock_table_in(
        &self,
        keeper: &Arc<Keeper>,
        request: &LockTable,
        deadline: Duration,
    ) -> Result<bool, Failure> {
        let shard = self.shards.of(keeper)?;
        keeper.check_room(0)?;
        // A write in doubt would pass the lock, since the takeover that chooses it asks for none.
        let settling = async {
            while !keeper.has_settled_doubts() {
                keeper.settle_doubts();
                self.env.sleep(SETTLING_INTERVAL).await;
            }
        };
        keeper.wait_for_locks(settling, deadline).await?;
        let held = self.resolver.held(&shard, request.txn);
        let lock = async {
            let mut holdings = held.holdings.lock().await;
            if held.is_decided() {
                return Ok(false);
            }
            if request.waits {
                keeper.wait_for_locks(holdings.guard.lock_table(&request.table), deadline).await?;
            } else if !holdings.guard.try_lock_table(&request.table) {
                return Ok(false);
            }
            shard.store_table_locks(vec![(request.txn, request.table.clone())])?;
            Ok::<_, Failure>(true)
        };
        let is_locked = unless(held.until_decided(), lock).await.unwrap_or(Ok(false))?;
        keeper.until_chosen().await?;
        Ok(is_locked)
    }

    /// Two-phase commit's second phase. Returns the parts in which the transaction has nothing left to apply.
    pub async fn resolve(&self, Resolve { txn, is_committed, within }: Resolve) -> Vec<Prefix> {
        let mut resolutions = Vec::new();
        for (keeper, part) in self.replicas.keepers_within(&within) {
            resolutions.push(async move {
                let held = self.shards.of(&keeper)?.held.lock().get(&txn).cloned();
                let mut end = End::Otherwise;
                if let Some(held) = held {
                    held.decide(is_committed);
                    end = held.until_over().await;
                }
                // A later keeper may have intents that this one has never heard of. A write that was stamped after
                // the commit, and is chosen, proves that there was none. The intents' deletes need not be chosen
                // once the rows are, since a takeover drops an intent whose row is written.
                match end {
                    _ if !is_committed => {}
                    End::AppliedRows => {}
                    End::DeletedIntents => keeper.until_chosen().await?,
                    End::Otherwise => keeper.confirm().await?,
                }
                Ok::<_, Deposed>(part)
            });
        }
        join_all(resolutions).await.into_iter().flatten().collect()
    }
}

/// Sees to it that the drafts have room and index entries. They must be stamped without another await.
pub(super) async fn admit(
    indexes: &IndexWriter,
    keeper: &Arc<Keeper>,
    drafts: &[(RecordKey, Option<Record>)],
    deadline: Duration,
) -> Result<Entered, Failure> {
    let write = |(key, draft): &(RecordKey, Option<Record>)| {
        Some(Write::new(key.clone(), draft.as_ref()?.content.clone()))
    };
    let writes: Vec<_> = drafts.iter().filter_map(write).collect();
    // Every intent takes room, and a value is on disk twice: in its intent and in its row.
    keeper.check_room(2 * writes.iter().map(|write| write.content.size()).sum::<usize>())?;
    keeper.table_marks.before_deleting(keeper, &writes).await?;
    let mut entered = indexes.enter(keeper, &writes, deadline).await?;
    entered.note_drafted(&writes);
    Ok(entered)
}

fn count_keys(
    snapshot: &Snapshot,
    table: &TableName,
    prefix: &Key,
    covered: &[Prefix],
    most: u64,
) -> io::Result<u64> {
    let mut keys = KeyRange::default();
    keys.keep_prefix(prefix.bytes());
    let mut count = 0;
    for entry in snapshot.live_keys(Snapshot::keys_of(table, &keys)) {
        let (position, _) = entry?;
        count += u64::from(covered.iter().any(|shard| shard.contains(position)));
        if count >= most {
            break;
        }
    }
    Ok(count)
}

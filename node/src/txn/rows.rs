//! Reads the latest records of the keys that a transaction has locked.

use std::{collections::BTreeSet, sync::Arc};

use kruh_messages::{Stamp, txn::Program};
use kruh_proto::{Live, RecordKey};

use super::{
    program::{Row, is_blind, reads_value},
    shard::TxnShard,
};
use crate::{platform::Failure, replication::Keeper, storage::Snapshot};

/// The records may not be chosen yet.
pub(super) struct Rows {
    /// One for each key. A value that was not asked for is empty.
    found: Vec<Row>,
    doubts: Doubts,
}

/// The keys for which an earlier keeper may have left a write in doubt.
pub(super) struct Doubts {
    snapshot: Snapshot,
    keys: Vec<RecordKey>,
}

impl Rows {
    /// Each key comes with whether its value is wanted. `None` if those values exceed `max_bytes`.
    async fn read(
        shard: &TxnShard,
        keys: &[(RecordKey, bool)],
        max_bytes: usize,
    ) -> Result<Option<Self>, Failure> {
        let keeper = &shard.keeper;
        let has_doubts = !keeper.has_settled_doubts();
        let pin = keeper.pin(keys.iter().map(|(key, _)| key.clone()).collect())?;
        let stamps = pin.read(Snapshot::stamp).await?;
        let mut found = Vec::new();
        let mut last_writes = Vec::new();
        let mut doubted = Vec::new();
        let mut wanted = BTreeSet::new();
        let mut bytes = 0;
        for (key, wants_value) in keys {
            if let Some(record) = pin.written(key) {
                last_writes.push(record.rank.version);
                found.push(record.into_live());
                continue;
            }
            let stamp = stamps.get(key).copied().flatten();
            if has_doubts && stamp.is_none_or(|stamp| stamp.rank.accepted != keeper.epoch()) {
                doubted.push(key.clone());
            }
            if *wants_value && let Some(value_bytes) = stamp.and_then(|stamp| stamp.value_bytes) {
                bytes += value_bytes as usize;
                wanted.insert(key.clone());
            }
            last_writes.push(
                stamp.map_or_else(|| keeper.purge_horizon.of(key), |stamp| stamp.rank.version),
            );
            found.push(stamp.and_then(Stamp::without_value));
        }
        if bytes > max_bytes {
            return Ok(None);
        }
        if !wanted.is_empty() {
            let share = shard.read_budget.take(bytes).await?;
            let read = move |snapshot: &Snapshot, key: &RecordKey| {
                if wanted.contains(key) { snapshot.live(key) } else { Ok(None) }
            };
            let mut values = pin.read(read).await?;
            for ((key, _), found) in keys.iter().zip(&mut found) {
                if let Some(Some(live)) = values.remove(key) {
                    *found = Some(Live { value: share.attach(live.value), ..live });
                }
            }
        }
        let found = found
            .into_iter()
            .zip(last_writes)
            .map(|(live, last)| Row::new(live, Some(last)))
            .collect();
        Ok(Some(Self { found, doubts: Doubts { snapshot: pin.snapshot.clone(), keys: doubted } }))
    }

    /// The rows that `programs` begin with, which no write in doubt can replace any more. `None` if the values that
    /// they read exceed `max_bytes`.
    pub async fn read_settled(
        shard: &TxnShard,
        programs: &[Program],
        max_bytes: usize,
    ) -> Result<Option<Vec<Row>>, Failure> {
        let keeper = &shard.keeper;
        if programs.iter().all(|program| is_blind(&program.steps)) && keeper.has_settled_doubts() {
            return Ok(Some(vec![Row::new(None, None); programs.len()]));
        }
        let wanted = |program: &Program| (program.key.clone(), reads_value(&program.steps));
        let keys: Vec<_> = programs.iter().map(wanted).collect();
        let Some(Self { found, doubts }) = Self::read(shard, &keys, max_bytes).await? else {
            return Ok(None);
        };
        doubts.settle(keeper).await?;
        Ok(Some(found))
    }

    pub async fn read_one(
        shard: &TxnShard,
        key: &RecordKey,
        wants_value: bool,
    ) -> Result<(Row, Doubts), Failure> {
        let rows = Self::read(shard, &[(key.clone(), wants_value)], usize::MAX).await?;
        let Self { mut found, doubts } = rows.expect("no size exceeds the largest number");
        Ok((found.remove(0), doubts))
    }
}

impl Doubts {
    /// A lock keeps out only new writes. One in doubt could still be chosen by a later keeper, between
    /// the transaction's read and its commit.
    pub async fn settle(self, keeper: &Arc<Keeper>) -> Result<(), Failure> {
        keeper.settle_keys(&self.snapshot, self.keys).await
    }
}

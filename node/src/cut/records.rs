//! The records that a node reads for a query: those of a pin, or else the current ones of its shards.

use std::{io, sync::Arc};

use futures::future::join_all;
use kruh_messages::{
    Stamp,
    cut::{PinId, ReadKeys},
};
use kruh_proto::{Live, Prefix, RecordKey, TableName, limits};

use super::pins::Pins;
use crate::{
    platform::Failure,
    replication::{Gate, Keeper, Replicas},
    storage::Snapshot,
};

pub(crate) struct Records {
    pub pins: Arc<Pins>,
    pub replicas: Arc<Replicas>,
}

impl Records {
    /// Records, and the parts of `within` that they may be read in, in order. Without a pin, each record
    /// was current at some moment during this call, if it is of `table` or none is given.
    pub async fn within(
        &self,
        pin: Option<PinId>,
        within: &[Prefix],
        table: Option<&TableName>,
    ) -> Result<(Snapshot, Vec<Prefix>), Failure> {
        match pin {
            Some(pin) => self.pins.pinned(pin, within),
            None => {
                let start = table.map(|table| table.qualify(b"")).unwrap_or_default();
                Ok(self.current(within, |keeper| keeper.drafts.gates(&start)).await)
            }
        }
    }

    /// Like [`Self::within`], for some keys. Each comes with whether it may be read.
    pub async fn of_keys(
        &self,
        pin: Option<PinId>,
        keys: &[&RecordKey],
    ) -> Result<(Snapshot, Vec<bool>), Failure> {
        let positions: Vec<_> = keys.iter().map(|key| key.position()).collect();
        let (snapshot, covered) = match pin {
            Some(pin) => self.pins.pinned(pin, &[Prefix::RING])?,
            None => {
                let keepers =
                    positions.iter().filter_map(|position| self.replicas.keeper_at(*position));
                let shards: Vec<_> = keepers.map(|keeper| keeper.shard().id.prefix).collect();
                let gates = |keeper: &Keeper| {
                    keys.iter()
                        .filter_map(|key| keeper.drafts.get(key))
                        .map(|draft| draft.gate)
                        .collect()
                };
                self.current(&shards, gates).await
            }
        };
        let is_covered = |position: &_| covered.iter().any(|part| part.contains(*position));
        Ok((snapshot, positions.iter().map(is_covered).collect()))
    }

    pub async fn read_keys(&self, request: ReadKeys) -> Result<Vec<Option<Option<Live>>>, Failure> {
        let ReadKeys { pin, mut keys, bytes } = request;
        keys.truncate(limits::KEYS_IN_REQUEST);
        let (snapshot, covered) =
            self.of_keys(pin, &Vec::from_iter(keys.iter().map(|(key, _)| key))).await?;
        let read = move |snapshot: &Snapshot| {
            let mut bytes_left = (bytes as usize).clamp(1, limits::BATCH_BYTES);
            let mut records = Vec::new();
            for ((key, wants_value), is_covered) in keys.iter().zip(&covered) {
                if bytes_left == 0 {
                    break;
                }
                let record =
                    is_covered.then(|| read_key(snapshot, key, *wants_value)).transpose()?;
                let value_bytes = record.iter().flatten().map(|live| live.value.len()).sum();
                bytes_left = bytes_left.saturating_sub(value_bytes);
                records.push(record);
            }
            Ok(records)
        };
        Ok(self.replicas.read_stored(&snapshot, read).await?)
    }

    /// A transaction that has drafts may have been acknowledged, so its writes must reach the disk first.
    async fn current(
        &self,
        within: &[Prefix],
        gates: impl Fn(&Keeper) -> Vec<Arc<Gate>>,
    ) -> (Snapshot, Vec<Prefix>) {
        let mut waits = Vec::new();
        for (keeper, part) in self.replicas.keepers_within(within) {
            let gates = gates(&keeper);
            waits.push(async move {
                if !gates.is_empty() {
                    keeper.pass(gates).await?;
                    keeper.until_chosen().await?;
                }
                Ok::<_, Failure>((keeper, part))
            });
        }
        self.replicas.current_snapshot(join_all(waits).await.into_iter().flatten().collect()).await
    }
}

fn read_key(snapshot: &Snapshot, key: &RecordKey, wants_value: bool) -> io::Result<Option<Live>> {
    if wants_value {
        snapshot.live(key)
    } else {
        Ok(snapshot.stamp(key)?.and_then(Stamp::without_value))
    }
}

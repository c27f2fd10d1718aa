//! The writes that a keeper has stamped, for as long as its own disk may lack them.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use kruh_messages::{Rank, Record};
use kruh_proto::RecordKey;

use super::in_flight::InFlight;

/// A replica that is a few milliseconds behind a quiet shard lacks no more than so many writes.
const RECENT_KEYS: usize = 8;

#[derive(Default)]
pub(super) struct Issued {
    /// The latest write of each key with the number of its batch, until it is chosen and the key is not pinned.
    /// A chosen write is on this node's disk.
    latest: BTreeMap<RecordKey, (Record, u64)>,
    /// The keys that have a [`KeyPin`](super::KeyPin).
    pinned: BTreeMap<RecordKey, Pinned>,
    /// The batches that have not been reported as chosen, by their numbers.
    in_flight: BTreeMap<u64, Arc<InFlight>>,
    next_batch: u64,
    recent: VecDeque<RecordKey>,
}

#[derive(Default)]
struct Pinned {
    pins: usize,
    /// The last write that was chosen meanwhile, and is still among the latest ones only for the pins.
    chosen: Option<Rank>,
}

impl Issued {
    pub fn record(&self, key: &RecordKey) -> Option<&Record> {
        self.latest.get(key).map(|(record, _)| record)
    }

    /// The batch with the key's latest write, if that is in flight.
    pub fn batch_of(&self, key: &RecordKey) -> Option<Arc<InFlight>> {
        let (_, number) = self.latest.get(key)?;
        self.in_flight.get(number).cloned()
    }

    /// The oldest batch comes first.
    pub fn in_flight(&self) -> impl Iterator<Item = &Arc<InFlight>> {
        self.in_flight.values()
    }

    pub fn recent_keys(&self) -> Vec<RecordKey> {
        self.recent.iter().cloned().collect()
    }

    /// Notes a write that is to go into the next batch.
    pub fn insert(&mut self, key: RecordKey, record: Record) {
        self.latest.insert(key, (record, self.next_batch));
    }

    /// Has `propose` send the next batch, given its number.
    pub fn add_batch(&mut self, propose: impl FnOnce(u64) -> Arc<InFlight>) -> Arc<InFlight> {
        let batch = propose(self.next_batch);
        self.in_flight.insert(self.next_batch, batch.clone());
        self.next_batch += 1;
        for (key, _) in batch.proposal.records.iter().rev().take(RECENT_KEYS) {
            if self.recent.len() == RECENT_KEYS {
                self.recent.pop_front();
            }
            self.recent.push_back(key.clone());
        }
        batch
    }

    pub fn forget_batch(&mut self, number: u64) {
        let Some(batch) = self.in_flight.remove(&number) else { return };
        for (key, record) in &batch.proposal.records {
            self.forget_chosen(key, record.rank);
        }
    }

    pub fn pin(&mut self, key: RecordKey) {
        self.pinned.entry(key).or_default().pins += 1;
    }

    pub fn unpin(&mut self, key: &RecordKey) {
        let Some(pinned) = self.pinned.get_mut(key) else { return };
        pinned.pins -= 1;
        if pinned.pins == 0
            && let Some(Pinned { chosen: Some(rank), .. }) = self.pinned.remove(key)
        {
            self.forget_chosen(key, rank);
        }
    }

    fn forget_chosen(&mut self, key: &RecordKey, rank: Rank) {
        // Most writes are their key's latest, and then one search does.
        let Some((key, latest)) = self.latest.remove_entry(key) else { return };
        if latest.0.rank == rank {
            let Some(pinned) = self.pinned.get_mut(&key) else { return };
            pinned.chosen = Some(rank);
        }
        self.latest.insert(key, latest);
    }
}

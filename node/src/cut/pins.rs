//! A node's parts of the cuts that it, or another node, has taken. A pin stays where it was made, whatever
//! becomes of its shards.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use kruh_messages::{
    Refusal,
    cut::{CutId, EndHold, PinId, PinShards, PinnedShards, ReadKeys},
};
use kruh_proto::{Live, Peer, Prefix, RecordKey, limits};
use parking_lot::Mutex;

use super::rounds::MAX_HOLD;
use crate::{
    platform::{Env, Failure},
    replication::{Draft, Gate, Hold, Holds, Keeper, Replicas},
    storage::Snapshot,
    sync::Signal,
    txn::TxnShards,
};

/// More than all the nodes' readers can hold, unless the cluster is very large.
const MAX_PINS: usize = 1 << 14;

pub(crate) struct Pins {
    env: Env,
    replicas: Arc<Replicas>,
    holds: Arc<Holds>,
    transactions: Arc<TxnShards>,
    pub(super) pins: Mutex<BTreeMap<PinId, Pin>>,
    pub(super) changed: Signal,
}

pub(super) struct Pin {
    pub coordinator: Peer,
    pub snapshot: Snapshot,
    /// When the pin was made or last read.
    pub used_at: Duration,
    /// The shards that may be read, in order. There are none until the pin is known to be valid.
    covered: Vec<Prefix>,
    holding: Option<Holding>,
}

/// What a pin needs between the two rounds.
struct Holding {
    hold: Hold,
    keepers: Vec<Arc<Keeper>>,
    drafts: Vec<(RecordKey, Draft)>,
}

impl Pins {
    pub fn new(
        env: Env,
        replicas: Arc<Replicas>,
        holds: Arc<Holds>,
        transactions: Arc<TxnShards>,
    ) -> Self {
        Self {
            env,
            replicas,
            holds,
            transactions,
            pins: Mutex::default(),
            changed: Signal::default(),
        }
    }

    /// A cut's first round. Nothing here waits, so the records, the drafts and the commits are of one
    /// moment, from which the hold begins.
    pub fn pin(&self, request: PinShards) -> Result<PinnedShards, Failure> {
        let PinShards { pin, coordinator, within, hold_ms } = request;
        // A second pin under one name would not be the state that the first reply told of.
        if self.count() >= MAX_PINS || self.pins.lock().contains_key(&pin) {
            return Err(Refusal::Busy.into());
        }
        let kept = self.replicas.keepers_within(&within).into_iter();
        let kept: BTreeMap<_, _> =
            kept.map(|(keeper, _)| (keeper.shard().id.prefix, keeper)).collect();
        let snapshot = self.replicas.own_snapshot();
        let mut pinned =
            PinnedShards { shards: Vec::new(), writers: Vec::new(), commits: Vec::new() };
        let mut keepers = Vec::new();
        let mut drafts = Vec::new();
        for (prefix, keeper) in kept {
            let commits = keeper.snapshot().and_then(|_| self.transactions.commits(&keeper));
            let (Ok(commits), Some(replica)) = (commits, snapshot.replica(keeper.shard().id))
            else {
                continue;
            };
            let its_drafts = keeper.drafts.all();
            pinned
                .shards
                .push((prefix, its_drafts.is_empty().then(|| replica.digests.total().digest)));
            pinned.commits.extend(commits);
            drafts.extend(its_drafts);
            keepers.push(keeper);
        }
        pinned.writers.extend(BTreeSet::from_iter(drafts.iter().map(|(_, draft)| draft.gate.txn)));
        if !keepers.is_empty() {
            let hold = self.holds.begin(Duration::from_millis(hold_ms).min(MAX_HOLD));
            let holding = Some(Holding { hold, keepers, drafts });
            self.insert(
                pin,
                Pin {
                    coordinator,
                    snapshot,
                    used_at: self.env.now(),
                    covered: Vec::new(),
                    holding,
                },
            );
        }
        Ok(pinned)
    }

    /// A cut's second round. Tells whether nothing newer than the pin was revealed before this call, by this
    /// node or by a later keeper, and all that the pin has is chosen.
    pub async fn end_hold(&self, EndHold { pin, committed }: EndHold) -> Result<bool, Failure> {
        let take = |pin: &mut Pin| Some((pin.holding.take()?, pin.snapshot.clone()));
        let taken = self.pins.lock().get_mut(&pin).and_then(take);
        let Some((Holding { hold, keepers, drafts }, mut snapshot)) = taken else {
            // The request may have come before.
            return Ok(self.pinned(pin, &[]).is_ok());
        };
        if hold.has_lapsed() {
            return Ok(false);
        }
        drop(hold);
        let confirmations: Vec<_> =
            keepers.iter().map(|keeper| keeper.confirm_snapshot(&snapshot)).collect();

        let committed = BTreeSet::from_iter(committed);
        let drafts = drafts.into_iter().filter(|(_, draft)| committed.contains(&draft.gate.txn));
        let records: Vec<_> = drafts.map(|(key, draft)| (key, draft.record)).collect();
        if !records.is_empty() {
            let disk = self.env.disk.clone();
            snapshot = self.env.blocking(move || snapshot.overlaid(&*disk, &records)).await?;
        }
        if join_all(confirmations).await.iter().any(Result::is_err) {
            return Ok(false);
        }
        let mut pins = self.pins.lock();
        let Some(pin) = pins.get_mut(&pin) else { return Ok(false) };
        pin.snapshot = snapshot;
        pin.covered = keepers.iter().map(|keeper| keeper.shard().id.prefix).collect();
        Ok(true)
    }

    /// Makes a pin of this node's own replicas, which have the digests of their keepers' pins.
    pub(super) fn borrow(
        &self,
        pin: PinId,
        coordinator: Peer,
        snapshot: Snapshot,
        covered: Vec<Prefix>,
    ) {
        self.insert(
            pin,
            Pin { coordinator, snapshot, used_at: self.env.now(), covered, holding: None },
        );
    }

    pub fn drop_cut(&self, cut: CutId) {
        let dropped: Vec<_> = self.pins.lock().extract_if(pins_of(cut), |_, _| true).collect();
        drop(dropped);
        self.changed.notify();
    }

    pub fn count(&self) -> usize {
        self.pins.lock().len()
    }

    /// Returns when the pins that exist now have been dropped.
    pub async fn until_dropped(&self) {
        let present: Vec<_> = self.pins.lock().keys().copied().collect();
        for pin in present {
            self.changed.until(|| !self.pins.lock().contains_key(&pin)).await;
        }
    }

    /// This node's first part of a cut, as a keeper.
    pub fn first_of(&self, cut: CutId) -> Option<PinId> {
        let pins = self.pins.lock();
        let mut parts =
            pins.range(pins_of(cut)).filter(|(id, _)| id.number != super::taken::BORROWED);
        parts.find(|(_, pin)| !pin.covered.is_empty()).map(|(id, _)| *id)
    }

    /// Records, and the parts of `within` that they may be read in, in order. Without a pin, each record
    /// was current at some moment during this call.
    pub async fn records(
        &self,
        pin: Option<PinId>,
        within: &[Prefix],
    ) -> Result<(Snapshot, Vec<Prefix>), Failure> {
        match pin {
            Some(pin) => self.pinned(pin, within),
            None => Ok(self.current(within, |keeper| keeper.drafts.gates(&[])).await),
        }
    }

    /// Like [`Self::records`], for some keys. Each comes with whether it may be read.
    pub async fn records_of(
        &self,
        pin: Option<PinId>,
        keys: &[&RecordKey],
    ) -> Result<(Snapshot, Vec<bool>), Failure> {
        let positions: Vec<_> = keys.iter().map(|key| key.position()).collect();
        let (snapshot, covered) = match pin {
            Some(pin) => self.pinned(pin, &[Prefix::RING])?,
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
            self.records_of(pin, &Vec::from_iter(keys.iter().map(|(key, _)| key))).await?;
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

    fn insert(&self, id: PinId, pin: Pin) {
        self.pins.lock().insert(id, pin);
        self.changed.notify();
    }

    fn pinned(&self, pin: PinId, within: &[Prefix]) -> Result<(Snapshot, Vec<Prefix>), Failure> {
        let mut pins = self.pins.lock();
        let pin =
            pins.get_mut(&pin).filter(|pin| !pin.covered.is_empty()).ok_or(Refusal::Unpinned)?;
        pin.used_at = self.env.now();
        let mut within = within.to_vec();
        within.sort();
        within.dedup_by(|part, earlier| earlier.covers(*part));
        let mut covered = Vec::new();
        for part in within {
            let first =
                pin.covered.partition_point(|shard| shard.span().end() < part.span().start());
            let overlapping = pin.covered[first..].iter().take_while(|shard| shard.overlaps(part));
            covered.extend(overlapping.map(|&shard| if shard.covers(part) { part } else { shard }));
        }
        Ok((pin.snapshot.clone(), covered))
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

fn pins_of(cut: CutId) -> std::ops::RangeInclusive<PinId> {
    PinId { cut, number: 0 }..=PinId { cut, number: u32::MAX }
}

fn read_key(snapshot: &Snapshot, key: &RecordKey, wants_value: bool) -> io::Result<Option<Live>> {
    if wants_value {
        snapshot.live(key)
    } else {
        Ok(snapshot.stamp(key)?.and_then(kruh_messages::Stamp::without_value))
    }
}

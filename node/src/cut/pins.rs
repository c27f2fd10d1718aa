//! A node's parts of the cuts that it, or another node, has taken. A pin stays where it was made, whatever
//! becomes of its shards.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use kruh_messages::{
    Refusal,
    cut::{CutId, EndHold, HoldEnded, PinId, PinShards, PinnedShards},
    txn::TxnId,
};
use kruh_proto::{Peer, Prefix, RecordKey};
use parking_lot::Mutex;

use super::{catch_up, rounds::MAX_HOLD};
use crate::{
    platform::{Env, Failure},
    replication::{Draft, Hold, Holds, Keeper, Replicas},
    storage::Snapshot,
    sync::Signal,
    txn::TxnShards,
};

/// Past this, the pin that was read longest ago makes way.
const MAX_PINS: usize = 1 << 16;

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
    parts: Vec<Prefix>,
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
        if self.pins.lock().contains_key(&pin) {
            return Err(Refusal::Busy.into());
        }
        let mut kept = BTreeMap::new();
        for (keeper, part) in self.replicas.keepers_within(&within) {
            let (_, parts) =
                kept.entry(keeper.shard().id.prefix).or_insert((keeper, BTreeSet::new()));
            parts.insert(part);
        }
        let snapshot = self.replicas.own_snapshot();
        let mut pinned =
            PinnedShards { shards: Vec::new(), writers: Vec::new(), commits: Vec::new() };
        let mut keepers = Vec::new();
        let mut drafts = Vec::new();
        for (prefix, (keeper, asked)) in kept {
            let commits = keeper.snapshot().and_then(|_| self.transactions.commits(&keeper));
            let (Ok(commits), Some(replica)) = (commits, snapshot.replica(keeper.shard().id))
            else {
                continue;
            };
            let mut its_drafts = keeper.drafts.all();
            if drop_others_drafts(&mut its_drafts, &asked) {
                pinned.shards.extend(asked.into_iter().map(|part| (part, None)));
            } else {
                let digest = its_drafts.is_empty().then(|| replica.digests.total().digest);
                pinned.shards.push((prefix, digest));
            }
            pinned.commits.extend(commits);
            drafts.extend(its_drafts);
            keepers.push(keeper);
        }
        pinned.writers.extend(BTreeSet::from_iter(drafts.iter().map(|(_, draft)| draft.gate.txn)));
        if !keepers.is_empty() {
            let parts = pinned.shards.iter().map(|(part, _)| *part).collect();
            let hold = self.holds.begin(Duration::from_millis(hold_ms).min(MAX_HOLD));
            let holding = Some(Holding { hold, keepers, parts, drafts });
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

    /// A cut's second round.
    pub async fn end_hold(&self, request: EndHold) -> Result<HoldEnded, Failure> {
        let EndHold { pin, committed, differing } = request;
        let keys = catch_up::recent_keys(&self.replicas, &differing);
        let is_valid = self.validate(pin, committed).await?;
        let mut recent = Vec::new();
        if is_valid && !keys.is_empty() {
            let (snapshot, _) = self.pinned(pin, &[])?;
            recent = catch_up::small_records(&self.env, &self.replicas, &snapshot, keys).await;
        }
        Ok(HoldEnded { is_valid, rest_ms: self.holds.rest().as_millis() as u64, recent })
    }

    /// Ends the hold. Tells whether nothing newer than the pin was revealed before this call, by this
    /// node or by a later keeper, and all that the pin has is chosen.
    async fn validate(&self, pin: PinId, committed: Vec<TxnId>) -> Result<bool, Failure> {
        let take = |pin: &mut Pin| Some((pin.holding.take()?, pin.snapshot.clone()));
        let taken = self.pins.lock().get_mut(&pin).and_then(take);
        let Some((Holding { hold, keepers, parts, drafts }, mut snapshot)) = taken else {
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
        let records: Vec<_> = drafts.map(|(key, draft)| (key, Some(draft.record))).collect();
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
        pin.covered = parts;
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

    fn insert(&self, id: PinId, pin: Pin) {
        let mut pins = self.pins.lock();
        if pins.len() >= MAX_PINS
            && let Some((&oldest, _)) = pins.iter().min_by_key(|(_, pin)| pin.used_at)
        {
            pins.remove(&oldest);
        }
        pins.insert(id, pin);
        drop(pins);
        self.changed.notify();
    }

    /// A pin's records, and the parts of `within` that they may be read in, in order.
    pub(super) fn pinned(
        &self,
        pin: PinId,
        within: &[Prefix],
    ) -> Result<(Snapshot, Vec<Prefix>), Failure> {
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
}

/// A cut needs the home of each of its drafts, so a reader of a few positions is spared those of other keys.
/// Tells whether there were any.
fn drop_others_drafts(drafts: &mut Vec<(RecordKey, Draft)>, asked: &BTreeSet<Prefix>) -> bool {
    let count = drafts.len();
    if asked.iter().all(|part| *part == Prefix::point(part.start())) {
        drafts.retain(|(key, _)| asked.contains(&Prefix::point(key.position())));
    }
    drafts.len() < count
}

fn pins_of(cut: CutId) -> std::ops::RangeInclusive<PinId> {
    PinId { cut, number: 0 }..=PinId { cut, number: u32::MAX }
}

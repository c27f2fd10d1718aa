//! A cut as its coordinator has it: who holds each shard, and how requests reach them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use kruh_messages::{
    Digest, Refusal,
    cut::{CutId, DropCut, PinId},
};
use kruh_proto::{Error, Id, Peer, Prefix, link::CallError};
use parking_lot::Mutex;

use super::{catch_up, cutter::Cutter};
use crate::{platform::Failure, storage::Snapshot, sync::Backoff};

/// The number of the pin that a coordinator makes of its own replicas.
pub(super) const BORROWED: u32 = u32::MAX;
const RETRY: Backoff = Backoff::millis(5, 200);

/// Dropping a cut frees its pins at every node.
pub(crate) struct Cut {
    pub id: CutId,
    /// What it took to make the cut.
    pub rounds: u64,
    cutter: Arc<Cutter>,
    asked: Mutex<BTreeMap<Id, Peer>>,
    shards: BTreeMap<Prefix, Copies>,

    is_whole: bool,
    holds_every_shard: bool,
    /// This node's replicas, if they have the very same records as the whole ring.
    own_ring: Option<Holder>,
}

#[derive(Clone)]
pub(super) struct Holder {
    pub node: Peer,
    pub pin: PinId,
}

/// Where one shard can be read.
struct Copies {
    keeper: Holder,
    /// This node's replica, if that has the very same records.
    own: Option<Holder>,
}

/// Which copy of a shard to read, where there are two.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Preference {
    /// The keeper's, so that the work is spread.
    Keeper,
    Own,
}

/// What one holder has answered for some of a request's parts.
pub(crate) struct Reply<T> {
    pub node: Id,
    /// The places of those parts.
    pub places: Vec<usize>,
    pub answer: T,
}

/// Why a cut could not be read.
pub(crate) enum Unread {
    /// Some part has no copy left.
    Lost(Error),
    /// The request itself has failed, as it would at any node.
    Failed(Error),
}

impl Cut {
    pub(super) fn begin(cutter: &Arc<Cutter>) -> Self {
        let id = cutter.env.random();
        cutter.open.lock().insert(id);
        Self {
            id,
            rounds: 1,
            cutter: cutter.clone(),
            asked: Mutex::default(),
            shards: BTreeMap::new(),

            is_whole: false,
            holds_every_shard: false,
            own_ring: None,
        }
    }

    pub(super) fn note_asked(&self, node: &Peer) {
        self.asked.lock().insert(node.id, node.clone());
    }

    /// Takes the valid pins. A replica in `snapshot` that has a pin's digest has its records, however it got them.
    pub(super) fn complete(
        &mut self,
        holders: BTreeMap<Prefix, (Holder, Option<Digest>)>,
        snapshot: Snapshot,
    ) {
        let cutter = self.cutter.clone();
        let Cutter { peers, pins, .. } = &*cutter;
        let own = Holder { node: peers.me.clone(), pin: PinId { cut: self.id, number: BORROWED } };
        let mut borrowed = Vec::new();
        for (shard, (keeper, digest)) in holders {
            // A node that was asked twice may have given a position, and then its whole shard.
            if self.copies(shard).is_some() {
                continue;
            }
            let is_equal = catch_up::is_equal(&snapshot, shard, digest);
            if is_equal {
                borrowed.push(shard);
            }
            self.shards.insert(shard, Copies { keeper, own: is_equal.then(|| own.clone()) });
        }
        // The shards do not overlap, so they cover the ring if their sizes add up to it.
        let size = |shard: &Prefix| u128::from(shard.span().end() - shard.span().start()) + 1;
        self.is_whole = self.shards.keys().map(size).sum::<u128>() == 1 << u64::BITS;
        self.holds_every_shard =
            snapshot.replicas().map(|own| own.shard.id.prefix.share()).sum::<f64>() >= 1.0;
        if self.is_whole && borrowed.len() == self.shards.len() {
            borrowed = vec![Prefix::RING];
            self.own_ring = Some(own.clone());
        }
        if !borrowed.is_empty() {
            pins.borrow(own.pin, own.node, snapshot, borrowed);
        }
    }

    /// The nodes that were asked for the cut.
    pub fn nodes(&self) -> Vec<Id> {
        self.asked.lock().keys().copied().collect()
    }

    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Unless it does, the keepers of the other shards must pass over a table anyway.
    pub fn holds_every_shard(&self) -> bool {
        self.holds_every_shard
    }

    /// This node's records, if they are those of the whole ring.
    pub fn own_records(&self) -> Option<Snapshot> {
        let (snapshot, _) = self.cutter.pins.pinned(self.own_ring()?, &[]).ok()?;
        Some(snapshot)
    }

    /// This node's pin, if that has the whole ring.
    pub fn own_ring(&self) -> Option<PinId> {
        self.own_ring.as_ref().map(|own| own.pin)
    }

    pub fn has(&self, position: Id) -> bool {
        self.copies(Prefix::point(position)).is_some()
    }

    /// Cuts `part` where the cut's shards end.
    pub fn pieces(&self, part: Prefix) -> Vec<Prefix> {
        match self.copies(part) {
            Some(_) => vec![part],
            None => self.shards.range(part.subtree()).map(|(shard, _)| *shard).collect(),
        }
    }

    /// Has `ask` send each holder the parts at some places, of which each lies within one shard. A holder
    /// that does not answer is waited for until `patience` ends, unless another copy can stand in.
    pub async fn ask_holders<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        parts: &[Prefix],
        preference: Preference,
        patience: Duration,
        ask: impl Fn(Peer, PinId, &[usize]) -> F,
    ) -> Result<Vec<Reply<T>>, Unread> {
        let env = &self.cutter.env;
        let mut replies = Vec::new();
        let mut open: Vec<_> = (0..parts.len()).collect();
        let mut silent = BTreeSet::new();
        // Queries share a cut, and each has its own patience.
        let mut lost = BTreeSet::new();
        let mut cause = Error::unavailable("a node no longer holds its part of the snapshot");
        let mut backoff = RETRY;
        while !open.is_empty() {
            let mut groups = BTreeMap::new();
            for place in open.drain(..) {
                let holder = self.holder(parts[place], preference, &silent, &lost);
                let holder = holder.ok_or_else(|| Unread::Lost(cause.clone()))?;
                groups.entry(holder.pin).or_insert((holder, Vec::new())).1.push(place);
            }
            let asks: Vec<_> = groups
                .values()
                .map(|(holder, places)| ask(holder.node.clone(), holder.pin, places))
                .collect();
            let outcomes = join_all(asks).await;
            let mut is_repeated = false;
            for ((Holder { node, pin }, places), outcome) in groups.into_values().zip(outcomes) {
                let failure = match outcome {
                    Ok(answer) => {
                        replies.push(Reply { node: node.id, places, answer });
                        continue;
                    }
                    Err(failure @ Failure::Refused(Refusal::Failed(_))) => {
                        return Err(Unread::Failed(failure.at(node)));
                    }
                    Err(failure) => failure,
                };
                let is_silent = matches!(failure, Failure::Dial(_) | Failure::Call(_));
                let is_again = !silent.insert(pin.number);
                let is_busy = failure == CallError::Busy.into() && backoff.tries() < 3;
                is_repeated |= is_again;
                cause = failure.at(node);
                if !is_silent || (is_again && !is_busy && env.now() >= patience) {
                    lost.insert(pin.number);
                }
                open.extend(places);
            }
            open.sort_unstable();
            if is_repeated {
                backoff.pause(env).await;
            }
        }
        Ok(replies)
    }

    fn holder(
        &self,
        part: Prefix,
        preference: Preference,
        silent: &BTreeSet<u32>,
        lost: &BTreeSet<u32>,
    ) -> Option<&Holder> {
        let Copies { keeper, own } = self.copies(part)?;
        let mut holders = [Some(keeper), own.as_ref()];
        if preference == Preference::Own {
            holders.reverse();
        }

        let usable =
            holders.into_iter().flatten().filter(|holder| !lost.contains(&holder.pin.number));
        usable.min_by_key(|holder| silent.contains(&holder.pin.number))
    }

    fn copies(&self, part: Prefix) -> Option<&Copies> {
        let (shard, copies) = self.shards.range(..=part).next_back()?;
        shard.covers(part).then_some(copies)
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        let Cutter { peers, pins, open, changed, .. } = &*self.cutter;
        open.lock().remove(&self.id);
        changed.notify();
        pins.drop_cut(self.id);
        for node in self.asked.get_mut().values().filter(|node| node.id != peers.me.id) {
            peers.tell(node, DropCut(self.id));
        }
    }
}

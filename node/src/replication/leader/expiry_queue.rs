//! The soonest expiries of a keeper's shard.

use std::collections::BTreeSet;

use kruh_proto::RecordKey;
use parking_lot::Mutex;

use crate::sync::Signal;

/// A keeper holds only this many of the soonest expiries, and looks for more when they are used up.
pub(crate) const MAX_HELD: usize = 4096;

pub(crate) const KEYS_IN_BATCH: usize = 1024;

/// An expiry and its key, which may have been written again since.
type Due = (u64, RecordKey);

#[derive(Default)]
pub(crate) struct Soonest {
    held: BTreeSet<Due>,
    /// The earliest expiry for which there was no room. Only earlier ones are held.
    horizon: Option<Due>,
}

impl Soonest {
    pub fn add(&mut self, due: Due) {
        if self.horizon.as_ref().is_none_or(|horizon| due < *horizon) {
            self.held.insert(due);
        }
        if self.held.len() > MAX_HELD {
            self.horizon = self.held.pop_last();
        }
    }

    /// Merges in the expiries that a pass over the whole shard has found.
    pub fn complete_with(&mut self, other: Self) {
        self.horizon = match (self.horizon.take(), other.horizon) {
            (Some(ours), Some(theirs)) => Some(ours.min(theirs)),
            (ours, theirs) => ours.or(theirs),
        };
        self.held.retain(|due| self.horizon.as_ref().is_none_or(|horizon| due < horizon));
        for due in other.held {
            self.add(due);
        }
    }

    fn next_ms(&self) -> Option<u64> {
        self.held.first().or(self.horizon.as_ref()).map(|(at_ms, _)| *at_ms)
    }
}

#[derive(Default)]
pub(crate) struct ExpiryQueue {
    pub soonest: Mutex<Soonest>,
    pub changed: Signal,
}

impl ExpiryQueue {
    pub fn note(&self, at_ms: u64, key: &RecordKey) {
        let mut soonest = self.soonest.lock();
        let before = soonest.next_ms();
        soonest.add((at_ms, key.detached()));
        if soonest.next_ms() != before {
            self.changed.notify();
        }
    }

    pub fn next_ms(&self) -> Option<u64> {
        self.soonest.lock().next_ms()
    }

    pub fn take_due(&self, now_ms: u64) -> Vec<RecordKey> {
        let held = &mut self.soonest.lock().held;
        let mut keys = Vec::new();
        while keys.len() < KEYS_IN_BATCH && held.first().is_some_and(|(at_ms, _)| *at_ms <= now_ms)
        {
            if let Some((_, key)) = held.pop_first() {
                keys.push(key);
            }
        }
        keys
    }
}

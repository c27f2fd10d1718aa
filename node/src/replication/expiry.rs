//! Expiry is a delete that the keeper stamps when the cluster's time has certainly come. No current
//! read looks at a clock, so a key that anyone has found gone stays gone, whatever the clocks do.

use std::{collections::BTreeSet, io, ops::RangeInclusive, sync::Arc, time::Duration};

use kruh_proto::{
    Condition, Content, RecordKey, Write,
    peer::{Digest, WriteOutcome},
};
use parking_lot::Mutex;

use super::{Keeper, Latest, Replication, rules, term::Deposed};
use crate::{
    seam::{Backoff, Failure, Signal},
    storage::Snapshot,
};

/// A keeper holds only this many of the soonest expiries, and looks for more when they are used up.
const MOST_HELD: usize = 4096;
const KEYS_IN_BATCH: usize = 1024;
/// The time of day can jump, so it is read again this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
const RETRY: Backoff = Backoff::millis(20, 2000);

/// Is told of the keys that have expired, with their records as they were.
pub(crate) trait ExpiryListener: Send + Sync {
    fn expired(self: Arc<Self>, keeper: &Arc<Keeper>, keys: Vec<RecordKey>, before: Latest);
}

/// A key that may have been written again since.
type Due = (u64, RecordKey);

#[derive(Default)]
struct Soonest {
    held: BTreeSet<Due>,
    /// The first that there was no room for. Neither it nor a later one is held.
    horizon: Option<Due>,
    /// The shard's records have all been looked at.
    is_whole: bool,
}

/// A keeper's timetable, for its next term, and the digest of the records that it is for.
pub(super) struct Bequest(Soonest, Digest);

impl Soonest {
    fn add(&mut self, due: Due) {
        if self.horizon.as_ref().is_none_or(|horizon| due < *horizon) {
            self.held.insert(due);
        }
        if self.held.len() > MOST_HELD {
            self.horizon = self.held.pop_last();
        }
    }

    fn complete_with(&mut self, other: Self) {
        self.is_whole = true;
        self.horizon = self.horizon.take().into_iter().chain(other.horizon).min();
        self.held.retain(|due| self.horizon.as_ref().is_none_or(|horizon| due < horizon));
        other.held.into_iter().for_each(|due| self.add(due));
    }

    fn next_ms(&self) -> Option<u64> {
        self.held.first().or(self.horizon.as_ref()).map(|(at_ms, _)| *at_ms)
    }
}

#[derive(Default)]
pub(super) struct Timetable {
    soonest: Mutex<Soonest>,
    changed: Signal,
}

impl Timetable {
    pub fn note(&self, at_ms: u64, key: &RecordKey) {
        let mut soonest = self.soonest.lock();
        let before = soonest.next_ms();
        soonest.add((at_ms, key.clone()));
        if soonest.next_ms() != before {
            self.changed.notify();
        }
    }

    fn next_ms(&self) -> Option<u64> {
        self.soonest.lock().next_ms()
    }

    fn take_due(&self, now_ms: u64) -> Vec<RecordKey> {
        let held = &mut self.soonest.lock().held;
        let next = || {
            held.first().filter(|(at_ms, _)| *at_ms <= now_ms)?;
            held.pop_first().map(|(_, key)| key)
        };
        std::iter::from_fn(next).take(KEYS_IN_BATCH).collect()
    }
}

impl Keeper {
    /// It must be closed.
    pub(super) fn bequeath(&self) -> Option<Bequest> {
        let soonest = std::mem::take(&mut *self.timetable.soonest.lock());
        Some(Bequest(soonest, self.digest()?)).filter(|bequest| bequest.0.is_whole)
    }

    fn digest(&self) -> Option<Digest> {
        let snapshot = self.term.own_snapshot().ok()?;
        Some(rules::replica(&snapshot, self.shard().id).ok()?.tally.total().digest)
    }
}

impl Replication {
    /// Deletes what expired while the shard had no keeper. It must end before the new one serves.
    pub(super) async fn expire_overdue(
        &self,
        keeper: &Arc<Keeper>,
        bequest: Option<Bequest>,
    ) -> Result<(), Failure> {
        match bequest.filter(|bequest| keeper.digest() == Some(bequest.1)) {
            Some(Bequest(soonest, _)) => *keeper.timetable.soonest.lock() = soonest,
            None => self.sweep(keeper).await?,
        }
        self.expire_due(keeper).await
    }

    pub(super) async fn keep_expiring<Never>(&self, keeper: &Arc<Keeper>) -> Never {
        let timetable = &keeper.timetable;
        loop {
            let next_ms = timetable.next_ms();
            let is_changed = timetable.changed.until(|| timetable.next_ms() != next_ms);
            match next_ms {
                Some(at_ms) => {
                    let left =
                        Duration::from_millis(at_ms.saturating_sub(self.earliest_ms().await));
                    self.env.before(self.env.after(left.min(LONGEST_SLEEP)), is_changed).await;
                }
                None => is_changed.await,
            }
            let (mut outcome, mut backoff) = (self.expire_due(keeper).await, RETRY);
            while let Err(failure) = outcome {
                tracing::debug!(shard = ?keeper.shard().id, "keys did not expire: {failure}");
                timetable.soonest.lock().is_whole = false;
                backoff.pause(&self.env).await;
                outcome = self.expire_overdue(keeper, None).await;
            }
        }
    }

    /// The time of day, or less if the clocks leave a doubt.
    async fn earliest_ms(&self) -> u64 {
        self.overlay.until_cluster_time().await.earliest_ms
    }

    async fn expire_due(&self, keeper: &Arc<Keeper>) -> Result<(), Failure> {
        if keeper.timetable.next_ms().is_none() {
            return Ok(());
        }
        let now_ms = self.earliest_ms().await;
        while keeper.timetable.next_ms().is_some_and(|at_ms| at_ms <= now_ms) {
            match keeper.timetable.take_due(now_ms) {
                keys if keys.is_empty() => self.sweep(keeper).await?,
                keys => self.expire(keeper, keys, now_ms).await?,
            }
        }
        Ok(())
    }

    async fn expire(
        &self,
        keeper: &Arc<Keeper>,
        keys: Vec<RecordKey>,
        now_ms: u64,
    ) -> Result<(), Failure> {
        let (before, mut deletes) = (keeper.latest(&keys)?, Vec::new());
        for key in keys.into_iter().collect::<BTreeSet<_>>() {
            if let Some(stamp) = before.stamp(&key)?
                && stamp.expires_ms.is_some_and(|at_ms| at_ms <= now_ms)
            {
                let is_same = Condition::Version(stamp.rank.version);
                deletes.push(Write::new(key, Content::Tombstone).only_if(is_same));
            }
        }
        if deletes.is_empty() {
            return Ok(());
        }
        let keys: Vec<_> = deletes.iter().map(|delete| delete.key.clone()).collect();
        let is_open =
            |outcome: &_| matches!(outcome, WriteOutcome::NotStamped | WriteOutcome::Unknown);
        if keeper.issue(deletes)?.await.iter().any(is_open) {
            return Err(Deposed.into());
        }
        self.env.metrics.expired_keys.inc_by(keys.len() as u64);
        if let Some(listener) = self.expiry_listener.get().and_then(|it| it.upgrade()) {
            listener.expired(keeper, keys, before);
        }
        Ok(())
    }

    /// One pass over the shard, which expires what is due and fills the timetable with what is next.
    /// Writes that are stamped meanwhile enter that by themselves.
    async fn sweep(&self, keeper: &Arc<Keeper>) -> Result<(), Failure> {
        *keeper.timetable.soonest.lock() = Soonest::default();
        keeper.until_chosen().await?;
        let snapshot = keeper.term.own_snapshot()?;
        let tally = &rules::replica(&snapshot, keeper.shard().id)?.tally;
        let buckets = tally.buckets().filter(|(_, sums)| sums.expiring > 0);
        let spans = buckets.map(|(bucket, _)| tally.span(bucket..=bucket)).collect();
        let mut sweep = Sweep { snapshot, spans, later: Soonest::default() };
        while !sweep.spans.is_empty() {
            let now_ms = self.earliest_ms().await;
            let due;
            (due, sweep) = self.env.blocking(move || (sweep.next_due(now_ms), sweep)).await;
            for keys in due?.chunks(MOST_HELD) {
                self.expire(keeper, keys.to_vec(), now_ms).await?;
            }
        }
        keeper.timetable.soonest.lock().complete_with(sweep.later);
        Ok(())
    }
}

struct Sweep {
    snapshot: Snapshot,
    /// The positions that are still to be looked at.
    spans: Vec<RangeInclusive<u64>>,
    later: Soonest,
}

impl Sweep {
    /// About a batch of keys, or all that are left.
    fn next_due(&mut self, now_ms: u64) -> io::Result<Vec<RecordKey>> {
        let mut due = Vec::new();
        while let Some(span) = self.spans.pop_if(|_| due.len() < KEYS_IN_BATCH) {
            for entry in self.snapshot.stamps(span, None) {
                let (_, key, stamp) = entry?;
                match stamp.expires_ms {
                    Some(at_ms) if at_ms <= now_ms => due.push(key),
                    Some(at_ms) => self.later.add((at_ms, key)),
                    None => {}
                }
            }
        }
        Ok(due)
    }
}

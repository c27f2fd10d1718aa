//! Expiry is a delete that the keeper stamps when the cluster's time has certainly come. No current
//! read looks at a clock, so a key that anyone has found gone stays gone, whatever the clocks do.

use std::{io, ops::RangeInclusive, sync::Arc, time::Duration};

use kruh_messages::{Write, replication::WriteOutcome};
use kruh_proto::{Content, RecordKey};

use super::{
    Versions,
    expiry_queue::{KEYS_IN_BATCH, MAX_HELD, Soonest},
    keeper::Keeper,
    term::Deposed,
};
use crate::{
    background::Job, platform::Failure, replication::acceptor::rules, storage::Snapshot,
    sync::Backoff,
};

/// The time of day can jump, so it is read again this often.
const MAX_SLEEP: Duration = Duration::from_secs(1);

const RETRY: Backoff = Backoff::millis(20, 2000);

/// Deletes the keys of one keeper's shard when their time has come.
pub(crate) struct Expirer<'a> {
    pub keeper: &'a Arc<Keeper>,
}

impl Expirer<'_> {
    /// Deletes what expired while the shard had no keeper. This must end before the new keeper
    /// serves.
    pub async fn expire_overdue(&self) -> Result<(), Failure> {
        self.refill().await?;
        self.expire_due().await
    }

    pub async fn keep_expiring<Never>(&self, job: Job) -> Never {
        let env = &self.keeper.term.env;
        let expiries = &self.keeper.expiries;
        loop {
            let next_ms = expiries.next_ms();
            let is_changed = expiries.changed.until(|| expiries.next_ms() != next_ms);
            match next_ms {
                Some(at_ms) => {
                    let left =
                        Duration::from_millis(at_ms.saturating_sub(self.earliest_ms().await));
                    env.before(env.after(left.min(MAX_SLEEP)), is_changed).await;
                }
                None => is_changed.await,
            }
            let mut outcome = self.expire_due().await;
            let mut backoff = RETRY;
            while outcome.is_err() {
                job.record(&outcome);

                backoff.pause(env).await;
                outcome = self.expire_overdue().await;
            }
            job.succeed();
        }
    }

    /// The cluster's time, or its lower bound if the clocks disagree.
    async fn earliest_ms(&self) -> u64 {
        self.keeper.context.clock.until_time().await.earliest_ms
    }

    async fn expire_due(&self) -> Result<(), Failure> {
        if self.keeper.expiries.next_ms().is_none() {
            return Ok(());
        }
        let now_ms = self.earliest_ms().await;
        while self.keeper.expiries.next_ms().is_some_and(|at_ms| at_ms <= now_ms) {
            let keys = self.keeper.expiries.take_due(now_ms);
            if keys.is_empty() {
                self.refill().await?;
            } else {
                self.expire(keys, now_ms).await?;
            }
        }
        Ok(())
    }

    /// A key that is locked waits for its turn, and the others do not wait for it.
    async fn expire(&self, keys: Vec<RecordKey>, now_ms: u64) -> Result<(), Failure> {
        let is_free = |key: &RecordKey| self.keeper.locks.is_free(key);
        for key in self.delete_overdue(keys, now_ms, is_free).await? {
            self.keeper.term.env.spawn(expire_in_turn(self.keeper.clone(), key, now_ms));
        }
        Ok(())
    }

    /// Returns the keys that are overdue, but that `may_delete` spares.
    async fn delete_overdue(
        &self,
        keys: Vec<RecordKey>,
        now_ms: u64,
        may_delete: impl Fn(&RecordKey) -> bool,
    ) -> Result<Vec<RecordKey>, Failure> {
        let mut spared = Vec::new();
        let pin = self.keeper.pin(keys)?;
        let mut deletes = Vec::new();
        for (key, stored) in pin.read(Snapshot::stamp).await? {
            let stamp = pin.written(&key).map(|record| record.stamp()).or(stored);
            if stamp.and_then(|stamp| stamp.expires_ms).is_some_and(|at_ms| at_ms <= now_ms) {
                if may_delete(&key) {
                    deletes.push(Write::new(key, Content::Tombstone));
                } else {
                    spared.push(key);
                }
            }
        }
        if deletes.is_empty() {
            return Ok(spared);
        }
        // No await comes between the look at the stamps and the deletes, so no write does either.
        let keys: Vec<_> = deletes.iter().map(|delete| delete.key.clone()).collect();
        let before = self.keeper.latest(&keys)?;
        self.keeper.table_marks.mark(self.keeper, &keys)?;
        let outcomes = self.keeper.issue(deletes, &Versions::default())?;
        drop(pin);
        let outcomes = outcomes.await;
        let is_undecided =
            |outcome: &_| matches!(outcome, WriteOutcome::NotStamped | WriteOutcome::Unknown);
        if outcomes.iter().any(is_undecided) {
            return Err(Deposed.into());
        }
        let users_keys = keys.iter().filter(|key| key.is_users()).count();
        self.keeper.term.env.metrics.expired_keys.inc_by(users_keys as u64);
        for observer in &self.keeper.context.observers {
            observer.clone().expired(self.keeper, &keys, &before);
        }
        Ok(spared)
    }

    /// One pass over the shard, which expires what is due and fills the queue with what is next.
    /// Writes that are stamped meanwhile add their own expiries to the queue.
    async fn refill(&self) -> Result<(), Failure> {
        *self.keeper.expiries.soonest.lock() = Soonest::default();
        self.keeper.until_chosen().await?;
        let snapshot = self.keeper.term.own_snapshot()?;
        let digests = &rules::replica(&snapshot, self.keeper.shard().id)?.digests;
        let buckets = digests.buckets().filter(|(_, sums)| sums.expiring > 0);
        let spans = buckets.map(|(bucket, _)| digests.span(bucket..=bucket)).collect();
        let mut pass = Pass { snapshot, spans, later: Soonest::default() };
        while !pass.spans.is_empty() {
            let now_ms = self.earliest_ms().await;
            let due;
            (due, pass) =
                self.keeper.term.env.blocking(move || (pass.next_due(now_ms), pass)).await;
            for keys in due?.chunks(MAX_HELD) {
                self.expire(keys.to_vec(), now_ms).await?;
            }
        }
        self.keeper.expiries.soonest.lock().complete_with(pass.later);
        Ok(())
    }
}

/// Queues for the key's lock as any write does, so that a key expires however busy it is.
async fn expire_in_turn(keeper: Arc<Keeper>, key: RecordKey, now_ms: u64) {
    let Ok(_guard) = keeper.lock_keys([&key].into_iter(), Duration::MAX).await else { return };
    let expirer = Expirer { keeper: &keeper };
    if expirer.delete_overdue(vec![key.clone()], now_ms, |_| true).await.is_err() {
        keeper.expiries.note(now_ms, &key);
    }
}

/// A scan of the buckets that have records with an expiry.
struct Pass {
    snapshot: Snapshot,
    /// The positions that are still to be looked at.
    spans: Vec<RangeInclusive<u64>>,
    later: Soonest,
}

impl Pass {
    /// Scans on until about a batch of keys is due, or the shard ends. Later expiries go to
    /// `later`.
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

//! A keeper's service to clients: it stamps writes, and answers reads with chosen records only.

use std::{collections::BTreeMap, io, sync::Arc};

use futures::{FutureExt, future::Shared};
use kruh_proto::{Content, Rank, Record, RecordKey, Stamp, Version, Write, peer::WriteOutcome};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    confirm::Confirmer,
    member::{Found, found},
    term::{Deposed, Term},
};
use crate::storage::Snapshot;

/// Ends well when a batch of writes is chosen, and with an error when the term ends first.
type Choice = Shared<oneshot::Receiver<()>>;

#[derive(Default)]
struct State {
    is_closed: bool,
    is_changing: bool,
    /// The counter of the last write.
    counter: u64,
    /// The latest write of each key, until it is chosen. After that it is on this node's disk.
    issued: BTreeMap<RecordKey, (Record, Choice)>,
    /// The batches that are not chosen yet, by their last counter.
    in_flight: BTreeMap<u64, Choice>,
}

/// It exists only after a takeover has ended.
pub(super) struct Keeper {
    pub term: Arc<Term>,
    confirmer: Arc<Confirmer>,
    state: Mutex<State>,
}

impl Keeper {
    pub fn new(term: Arc<Term>, confirmer: Arc<Confirmer>) -> Self {
        Self { term, confirmer, state: Mutex::default() }
    }

    /// The key's latest record, once that is chosen and a majority has confirmed this term.
    pub async fn read(&self, key: &RecordKey) -> io::Result<Result<Found, Deposed>> {
        let (snapshot, issued) = {
            let state = self.state.lock();
            let Ok(snapshot) = self.serving(&state) else { return Ok(Err(Deposed)) };
            (snapshot, state.issued.get(key).cloned())
        };
        let (record, choice) = issued.unzip();
        if self.confirm_after(choice).await.is_err() {
            return Ok(Err(Deposed));
        }
        // Read last, so that waiting reads hold no values.
        let record = if record.is_some() { record } else { snapshot.record(key)? };
        Ok(Ok(found(record.as_ref())))
    }

    /// Succeeds if this shard's records in `snapshot`, which the caller has just taken, are all
    /// chosen and none was out of date when it was taken.
    pub async fn vouch_for(&self, snapshot: &Snapshot) -> Result<(), Deposed> {
        let in_flight: Vec<_> = {
            let state = self.state.lock();
            self.serving(&state)?;
            state.in_flight.values().cloned().collect()
        };
        self.term.check(snapshot)?;
        self.confirm_after(in_flight).await
    }

    /// This node's records, all of them chosen.
    pub async fn chosen_snapshot(&self) -> Result<Snapshot, Deposed> {
        let snapshot = self.term.own_snapshot()?;
        self.vouch_for(&snapshot).await.map(|()| snapshot)
    }

    /// Stamps those of `writes` whose conditions hold, in order. `Deposed` means that none was.
    pub async fn write(self: &Arc<Self>, writes: Vec<Write>) -> Result<Vec<WriteOutcome>, Deposed> {
        let (chosen, choice) = oneshot::channel();
        let choice = choice.shared();
        let (mut outcomes, mut records, mut seen) = (Vec::new(), Vec::new(), Vec::new());
        {
            let mut state = self.state.lock();
            let snapshot = self.serving(&state)?;
            for write in writes {
                let outcome =
                    self.judge(&state, &snapshot, &write, &mut seen).unwrap_or_else(|| {
                        let record = self.stamp(&mut state, write.content);
                        state.issued.insert(write.key.clone(), (record.clone(), choice.clone()));
                        let version = record.rank.version;
                        records.push((write.key, record));
                        WriteOutcome::Chosen(version)
                    });
                outcomes.push(outcome);
            }
            if !records.is_empty() {
                let batch = state.counter;
                state.in_flight.insert(batch, choice.clone());
                // In a task of its own: a stamped write goes on even if its client has gone.
                self.term.env.spawn(self.clone().replicate(batch, records, chosen));
            }
        }

        let has = |kind: fn(&WriteOutcome) -> bool| outcomes.iter().any(kind);
        let is_unknown =
            has(|outcome| matches!(outcome, WriteOutcome::Chosen(_))) && choice.await.is_err();
        // A failed condition is a read.
        let is_unconfirmed = has(|outcome| matches!(outcome, WriteOutcome::ConditionFailed(_)))
            && self.confirm_after(seen).await.is_err();
        let settle = |outcome| match outcome {
            WriteOutcome::Chosen(_) if is_unknown => WriteOutcome::Unknown,
            WriteOutcome::ConditionFailed(_) if is_unconfirmed => WriteOutcome::NotStamped,
            outcome => outcome,
        };
        Ok(outcomes.into_iter().map(settle).collect())
    }

    /// Stops serving, and lets the writes in flight be chosen.
    pub async fn close(&self) -> Result<(), Deposed> {
        let in_flight: Vec<_> = {
            let mut state = self.state.lock();
            state.is_closed = true;
            state.in_flight.values().cloned().collect()
        };
        all_chosen(in_flight).await?;
        self.term.own_snapshot().map(drop)
    }

    /// Closes, and has one last record chosen.
    pub async fn close_with(&self, key: RecordKey, content: Content) -> Result<(), Deposed> {
        self.close().await?;
        let record = self.stamp(&mut self.state.lock(), content);
        self.term.choose(vec![(key, record)]).await
    }

    pub fn is_changing(&self) -> bool {
        let state = self.state.lock();
        state.is_changing || state.is_closed
    }

    pub fn set_changing(&self, is_changing: bool) {
        self.state.lock().is_changing = is_changing;
    }

    fn serving(&self, state: &State) -> Result<Snapshot, Deposed> {
        if state.is_closed { Err(Deposed) } else { self.term.own_snapshot() }
    }

    /// Why `write` must not be stamped, if there is a reason. A failed condition adds to `seen` the
    /// choice of the write that it failed on.
    fn judge(
        &self,
        state: &State,
        snapshot: &Snapshot,
        write: &Write,
        seen: &mut Vec<Choice>,
    ) -> Option<WriteOutcome> {
        if !write.key.is_users() || !self.term.shard.id.prefix.contains(write.key.position()) {
            return Some(WriteOutcome::NotStamped);
        }
        let condition = write.condition?;
        let issued = state.issued.get(&write.key);
        let latest = issued
            .map_or_else(|| snapshot.stamp(&write.key), |(record, _)| Ok(Some(record.stamp())));
        let Ok(latest) =
            latest.inspect_err(|error| tracing::error!("cannot read a record: {error}"))
        else {
            return Some(WriteOutcome::NotStamped);
        };
        let current = latest.and_then(Stamp::live_version);
        (!condition.holds(current)).then(|| {
            seen.extend(issued.map(|(_, choice)| choice.clone()));
            WriteOutcome::ConditionFailed(current)
        })
    }

    /// UMS's `gen_ts`.
    fn stamp(&self, state: &mut State, content: Content) -> Record {
        state.counter += 1;
        let epoch = self.term.epoch();
        Record {
            rank: Rank { accepted: epoch, version: Version::new(epoch, state.counter) },
            content,
        }
    }

    async fn replicate(
        self: Arc<Self>,
        batch: u64,
        records: Vec<(RecordKey, Record)>,
        chosen: oneshot::Sender<()>,
    ) {
        // On failure the term is over, so nobody looks at what stays in `issued`.
        if self.term.choose(records.clone()).await.is_ok() {
            let mut state = self.state.lock();
            for (key, record) in records {
                if state.issued.get(&key).is_some_and(|(latest, _)| latest.rank == record.rank) {
                    state.issued.remove(&key);
                }
            }
            state.in_flight.remove(&batch);
            let _ = chosen.send(());
        }
    }

    async fn confirm_after(
        &self,
        choices: impl IntoIterator<Item = Choice>,
    ) -> Result<(), Deposed> {
        let choices = choices.into_iter().collect();
        futures::future::try_join(self.confirmer.confirm(&self.term), all_chosen(choices))
            .await
            .map(drop)
    }
}

async fn all_chosen(choices: Vec<Choice>) -> Result<(), Deposed> {
    for choice in choices {
        choice.await.map_err(|_| Deposed)?;
    }
    Ok(())
}

//! A keeper's service to clients: it stamps writes, and answers reads with chosen records only.

use std::{collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;
use futures::{
    FutureExt, TryFutureExt,
    future::{Shared, try_join},
};
use kruh_proto::{
    Content, Epoch, Expiry, Rank, Record, RecordKey, Shard, Stamp, Version, Write,
    peer::WriteOutcome,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    confirm::Confirmer,
    expiry::Timetable,
    journal::Journal,
    member::Found,
    term::{Deposed, Term},
};
use crate::{overlay::ClusterTime, storage::Snapshot};

/// Ends well when a batch of writes is chosen, and with an error when the term ends first.
type Choice = Shared<oneshot::Receiver<()>>;

#[derive(Default)]
struct State {
    is_closed: bool,
    is_changing: bool,
    wants_generation: bool,
    /// The counter of the last write.
    counter: u64,
    /// The latest write of each key, until it is chosen. After that it is on this node's disk.
    issued: BTreeMap<RecordKey, (Record, Choice)>,
    /// The batches that are not chosen yet, by their last counter.
    in_flight: BTreeMap<u64, Choice>,
}

/// Some of a shard's records at one moment, with the writes that were not chosen yet. None may be
/// shown to anyone before [`Keeper::confirm`].
pub(crate) struct Latest {
    snapshot: Snapshot,
    issued: BTreeMap<RecordKey, Record>,
    /// Every later write in the shard has a higher version.
    pub last_version: Version,
}

impl Latest {
    pub fn record(&self, key: &RecordKey) -> io::Result<Option<Record>> {
        self.issued
            .get(key)
            .map_or_else(|| self.snapshot.record(key), |record| Ok(Some(record.clone())))
    }

    pub fn stamp(&self, key: &RecordKey) -> io::Result<Option<Stamp>> {
        self.issued.get(key).map_or_else(|| self.snapshot.stamp(key), |it| Ok(Some(it.stamp())))
    }

    pub fn value(&self, key: &RecordKey) -> io::Result<Option<Bytes>> {
        Ok(self.record(key)?.and_then(|record| record.content.value().cloned()))
    }
}

pub(super) enum Read {
    Value(Found),
    /// The key is at the version that the reader has.
    Unchanged,
    Deposed,
}

/// It exists only after a takeover has ended.
pub(crate) struct Keeper {
    pub(super) term: Arc<Term>,
    pub(super) timetable: Timetable,
    pub journal: Journal,
    confirmer: Arc<Confirmer>,
    state: Mutex<State>,
}

impl Keeper {
    pub(super) fn new(term: Arc<Term>, confirmer: Arc<Confirmer>) -> Self {
        let (timetable, journal) = (Timetable::default(), Journal::new(term.clone()));
        Self { term, timetable, journal, confirmer, state: Mutex::default() }
    }

    pub fn shard(&self) -> &Shard {
        &self.term.shard
    }

    pub fn epoch(&self) -> Epoch {
        self.term.epoch()
    }

    pub fn is_over(&self) -> bool {
        self.term.is_over()
    }

    /// Whether a write that an earlier keeper left in doubt can no longer be chosen.
    pub fn has_settled_doubts(&self) -> bool {
        self.term.has_repaired_all()
    }

    /// Doubts are settled by repairing every member. While one is down, only a new generation does.
    pub fn settle_doubts(&self) {
        let is_blocked = self.term.others().any(|other| self.term.overlay.is_down(other.id));
        self.state.lock().wants_generation |= is_blocked;
    }

    pub(super) fn wants_generation(&self) -> bool {
        self.state.lock().wants_generation
    }

    pub fn latest<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a RecordKey>,
    ) -> Result<Latest, Deposed> {
        let state = self.state.lock();
        let issued = |key: &RecordKey| Some((key.clone(), state.issued.get(key)?.0.clone()));
        Ok(Latest {
            snapshot: self.serving(&state)?,
            issued: keys.into_iter().filter_map(issued).collect(),
            last_version: Version::new(self.term.epoch(), state.counter),
        })
    }

    /// Succeeds once all that has been issued is chosen, and a majority has confirmed this term.
    pub async fn confirm(&self) -> Result<(), Deposed> {
        self.chosen_snapshot().await.map(drop)
    }

    /// The key's latest record, once that is chosen and a majority has confirmed this term.
    pub(super) async fn read(&self, key: &RecordKey, have: Option<Version>) -> io::Result<Read> {
        let (snapshot, issued) = {
            let state = self.state.lock();
            let Ok(snapshot) = self.serving(&state) else { return Ok(Read::Deposed) };
            (snapshot, state.issued.get(key).cloned())
        };
        let (record, choice) = issued.unzip();
        if self.confirm_after(choice).await.is_err() {
            return Ok(Read::Deposed);
        }
        if let Some(record) = record {
            let is_unchanged = have.is_some() && record.stamp().live_version() == have;
            return Ok(if is_unchanged {
                Read::Unchanged
            } else {
                Read::Value(record.into_live())
            });
        }
        // Read last, so that waiting reads hold no values.
        let member = &self.term.member;
        if have.is_some() && member.read_version(snapshot.clone(), key).await? == have {
            return Ok(Read::Unchanged);
        }
        member.read_live(snapshot, key).await.map(Read::Value)
    }

    /// Succeeds if this shard's records in `snapshot`, which the caller has just taken, are all
    /// chosen and none was out of date when it was taken. It asks the members at once.
    pub fn vouch_for(
        &self,
        snapshot: &Snapshot,
    ) -> impl Future<Output = Result<(), Deposed>> + use<> {
        let state = self.state.lock();
        let is_serving = self.serving(&state).and_then(|_| self.term.check(snapshot));
        let in_flight: Vec<_> = state.in_flight.values().cloned().collect();
        let confirmed = is_serving.map(|()| self.confirm_after(in_flight));
        async { confirmed?.await }
    }

    /// This node's records, all of them chosen.
    pub async fn chosen_snapshot(&self) -> Result<Snapshot, Deposed> {
        let snapshot = self.term.own_snapshot()?;
        self.vouch_for(&snapshot).await.map(|()| snapshot)
    }

    /// Stamps those of `writes` whose conditions hold, in order and at once. They go on whether or
    /// not their outcomes are awaited.
    ///
    /// `Deposed` means that none was stamped, so all may be sent again. It is also the answer while a
    /// write has an expiry and the cluster's time is not known yet.
    pub fn issue(
        self: &Arc<Self>,
        writes: Vec<Write>,
    ) -> Result<impl Future<Output = Vec<WriteOutcome>> + use<>, Deposed> {
        let (chosen, choice) = oneshot::channel();
        let choice = choice.shared();
        let (mut outcomes, mut records, mut seen) = (Vec::new(), Vec::new(), Vec::new());
        let needs_time = writes.iter().any(|write| write.expiry.is_some());
        let time = if needs_time { self.term.overlay.cluster_time() } else { None };
        {
            let mut state = self.state.lock();
            let snapshot = self.serving(&state)?;
            // All or none, so that the writes keep their order when they are sent again.
            if needs_time && time.is_none() {
                return Err(Deposed);
            }
            for write in writes {
                let outcome =
                    self.judge(&state, &snapshot, &write, &mut seen).unwrap_or_else(|| {
                        let expiry = write.expiry.zip(time);
                        let record = self.stamp(&mut state, &write.key, write.content, expiry);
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
        Ok(self.clone().settle(outcomes, choice, seen))
    }

    async fn settle(
        self: Arc<Self>,
        outcomes: Vec<WriteOutcome>,
        choice: Choice,
        seen: Vec<Choice>,
    ) -> Vec<WriteOutcome> {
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
        outcomes.into_iter().map(settle).collect()
    }

    /// Succeeds once all that has been issued is chosen, and so on this node's disk.
    pub async fn until_chosen(&self) -> Result<(), Deposed> {
        let in_flight: Vec<_> = self.state.lock().in_flight.values().cloned().collect();
        all_chosen(in_flight).await
    }

    /// Stops serving, and lets the writes in flight be chosen.
    pub async fn close(&self) -> Result<(), Deposed> {
        self.state.lock().is_closed = true;
        self.until_chosen().await?;
        self.term.own_snapshot().map(drop)
    }

    /// Closes, and then has a record chosen.
    pub async fn close_with(&self, key: RecordKey, content: Content) -> Result<(), Deposed> {
        self.close().await?;
        let record = self.stamp(&mut self.state.lock(), &key, content, None);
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
        if write.key.is_plan() || !self.term.shard.id.prefix.contains(write.key.position()) {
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
    fn stamp(
        &self,
        state: &mut State,
        key: &RecordKey,
        content: Content,
        expiry: Option<(Expiry, ClusterTime)>,
    ) -> Record {
        state.counter += 1;
        let epoch = self.term.epoch();
        let (content, expires_ms) = match expiry.filter(|_| content != Content::Tombstone) {
            Some((expiry, time)) => match time.moment_of(expiry) {
                Some(at_ms) => (content, Some(at_ms)),
                None => (Content::Tombstone, None),
            },
            None => (content, None),
        };
        expires_ms.into_iter().for_each(|at_ms| self.timetable.note(at_ms, key));
        self.journal.note(state.counter, key);
        let rank = Rank { accepted: epoch, version: Version::new(epoch, state.counter) };
        Record { rank, content, expires_ms }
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

    fn confirm_after<C: IntoIterator<Item = Choice>>(
        &self,
        choices: C,
    ) -> impl Future<Output = Result<(), Deposed>> + use<C> {
        try_join(self.confirmer.confirm(&self.term), all_chosen(choices)).map_ok(drop)
    }
}

async fn all_chosen(choices: impl IntoIterator<Item = Choice>) -> Result<(), Deposed> {
    for choice in choices {
        choice.await.map_err(|_| Deposed)?;
    }
    Ok(())
}

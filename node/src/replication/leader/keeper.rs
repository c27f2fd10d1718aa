//! A keeper's service to clients: it stamps writes, and answers reads with chosen records only.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{
    TryFutureExt,
    future::{join_all, try_join},
};
use kruh_messages::{
    Rank, Record, Refusal, Shard, TermId, Write,
    replication::{Current, WriteOutcome},
};
use kruh_proto::{Content, Epoch, Expiry, OwnRecord, RecordKey, Version, limits};
use parking_lot::Mutex;

use super::{
    Gate, Holds, KeyPin, LockGuard, Versions,
    absence::PurgeHorizon,
    drafts::Drafts,
    expiry_queue::ExpiryQueue,
    in_flight::InFlight,
    issued::Issued,
    locks::Locks,
    pipeline::{Pipeline, all_chosen},
    proposer::Proposer,
    read_index::ReadIndex,
    table_marks::TableMarks,
    term::{Deposed, Term},
};
use crate::{
    peers::{ClusterClock, ClusterTime},
    platform::{Failure, Room},
    replication::{observer::ShardObserver, repair::Batches},
    storage::Snapshot,
    sync::unless,
};

/// A reader that has waited this long for a transaction is told so, and asks again.
const GATE_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    is_closed: bool,
    /// A move or split is being prepared.
    is_changing: bool,
    /// The shard should move to a new generation, even with the same members.
    wants_generation: bool,
    /// The counter of the last write.
    counter: u64,
}

/// Some of a shard's records at one moment, with the writes that were not chosen yet. None may be
/// shown to anyone before [`Keeper::confirm`], and reading them may wait for the disk.
#[derive(Clone)]
pub(crate) struct Latest {
    snapshot: Snapshot,
    issued: BTreeMap<RecordKey, Record>,
}

impl Latest {
    pub fn record(&self, key: &RecordKey) -> io::Result<Option<Record>> {
        match self.issued.get(key) {
            Some(record) => Ok(Some(record.clone())),
            None => self.snapshot.record(key),
        }
    }

    pub fn value(&self, key: &RecordKey) -> io::Result<Option<Bytes>> {
        Ok(self.record(key)?.and_then(|record| record.content.value().cloned()))
    }
}

/// What all the keepers of a node share.
pub(crate) struct KeeperContext {
    pub proposer: Arc<Proposer>,
    pub read_index: Arc<ReadIndex>,
    pub clock: Arc<ClusterClock>,
    pub holds: Arc<Holds>,
    pub observers: Vec<Arc<dyn ShardObserver>>,
}

/// A keeper exists only after its takeover has ended.
pub(crate) struct Keeper {
    pub(in crate::replication) term: Arc<Term>,
    pub(in crate::replication) context: Arc<KeeperContext>,
    pub(in crate::replication) expiries: ExpiryQueue,
    /// Whoever stamps a user's record must hold its lock, or find that free in the same step.
    pub locks: Locks,
    pub drafts: Drafts,
    pub table_marks: TableMarks,
    pub purge_horizon: PurgeHorizon,
    /// The values of the observers' shard records, as the takeover found them.
    inherited: BTreeMap<RecordKey, Bytes>,
    state: Mutex<State>,
    pipeline: Arc<Pipeline>,
}

impl Keeper {
    pub async fn new(term: Arc<Term>, context: Arc<KeeperContext>) -> Result<Self, Failure> {
        let snapshot = term.own_snapshot()?;
        let mut inherited = BTreeMap::new();
        for key in context
            .observers
            .iter()
            .flat_map(|observer| observer.shard_records(term.shard.id.prefix))
        {
            if let Some(live) = term.acceptor.read_live(snapshot.clone(), &key).await? {
                inherited.insert(key, live.value);
            }
        }
        let pipeline = Pipeline::new(term.clone(), context.proposer.clone(), context.holds.clone());
        Ok(Self {
            pipeline: pipeline.into(),
            purge_horizon: PurgeHorizon::new(term.epoch()),
            term,
            context,
            expiries: ExpiryQueue::default(),
            locks: Locks::default(),
            drafts: Drafts::default(),
            table_marks: TableMarks::default(),
            inherited,
            state: Mutex::default(),
        })
    }

    /// An observer's shard record as it was when the term began. This fails once the keeper has stopped.
    pub fn inherited(&self, key: &RecordKey) -> Result<Option<&Bytes>, Deposed> {
        self.check_serving(&self.state.lock())?;
        Ok(self.inherited.get(key))
    }

    pub fn term_id(&self) -> TermId {
        self.term.id()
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

    pub async fn until_over(&self) {
        self.term.until_over().await;
    }

    /// This node's records, unless the keeper has stopped. They may not be chosen.
    pub fn snapshot(&self) -> Result<Snapshot, Deposed> {
        if self.state.lock().is_closed { Err(Deposed) } else { self.term.own_snapshot() }
    }

    /// Whether a write that an earlier keeper left in doubt can no longer be chosen.
    pub fn has_settled_doubts(&self) -> bool {
        // A generation begins from one copy, and nobody keeps it before its first round.
        let is_first_keeper = self.term.round == 1 && !self.term.shard.id.is_rebuilt();
        is_first_keeper || self.term.has_repaired_all()
    }

    /// Makes sure that no write of an earlier keeper stays in doubt. Repairing every member does
    /// that, but while a member is down it takes a new generation.
    pub fn settle_doubts(&self) {
        if self.term.has_member_down() {
            self.state.lock().wants_generation = true;
        }
    }

    /// Has the records of `keys` accepted again in this epoch, so that no write in doubt can replace them
    /// later. The keys must be locked, and `snapshot` must have their latest records.
    pub async fn settle_keys(
        &self,
        snapshot: &Snapshot,
        keys: Vec<RecordKey>,
    ) -> Result<(), Failure> {
        let mut batches = Batches::new(snapshot, keys);
        while let Some(records) = batches.next_accepted_in(&self.term).await? {
            self.check_serving(&self.state.lock())?;
            self.pipeline.propose(records);
            self.until_chosen().await?;
        }
        Ok(())
    }

    pub fn wants_generation(&self) -> bool {
        self.state.lock().wants_generation
    }

    pub fn latest<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a RecordKey>,
    ) -> Result<Latest, Deposed> {
        let snapshot = self.snapshot()?;
        let mut issued = BTreeMap::new();
        for key in keys {
            if let Some(record) = self.issued(key) {
                issued.insert(key.clone(), record);
            }
        }
        Ok(Latest { snapshot, issued })
    }

    pub fn pin(self: &Arc<Self>, keys: Vec<RecordKey>) -> Result<KeyPin, Deposed> {
        let snapshot = self.snapshot()?;
        let mut issued = self.pipeline.issued.lock();
        for key in &keys {
            issued.pin(key.clone());
        }
        Ok(KeyPin { snapshot, keeper: self.clone(), keys: keys.into() })
    }

    pub(super) fn unpin(&self, keys: &[RecordKey]) {
        let mut issued = self.pipeline.issued.lock();
        for key in keys {
            issued.unpin(key);
        }
    }

    pub(super) fn issued(&self, key: &RecordKey) -> Option<Record> {
        self.pipeline.issued.lock().record(key).cloned()
    }

    /// The keys of the last few writes.
    pub fn recent_keys(&self) -> Vec<RecordKey> {
        self.pipeline.issued.lock().recent_keys()
    }

    /// Succeeds once all that has been issued is chosen, and a majority has confirmed this term.
    pub async fn confirm(&self) -> Result<(), Deposed> {
        self.chosen_snapshot().await.map(drop)
    }

    /// Waits for locks, for as long as this term lasts.
    pub async fn wait_for_locks(
        &self,
        locking: impl Future<Output = ()>,
        deadline: Duration,
    ) -> Result<(), Failure> {
        match self.term.env.before(deadline, unless(self.until_over(), locking)).await {
            Some(locked) => Ok(locked.ok_or(Deposed)?),
            None => Err(Self::locked_too_long()),
        }
    }

    pub fn locked_too_long() -> Failure {
        Failure::unavailable("a transaction or SQL statement kept a key or its table locked")
    }

    pub async fn lock_keys<'a>(
        &self,
        keys: impl Iterator<Item = &'a RecordKey>,
        deadline: Duration,
    ) -> Result<LockGuard, Failure> {
        let mut guard = self.locks.guard();
        self.wait_for_locks(guard.lock_keys(keys), deadline).await?;
        Ok(guard)
    }

    /// Returns once each of these transactions has had its writes stamped, or is known not to have
    /// committed before this call.
    pub async fn pass(&self, gates: Vec<Arc<Gate>>) -> Result<(), Failure> {
        let passes: Vec<_> = gates.iter().map(|gate| gate.pass()).collect();
        let passed = unless(self.until_over(), join_all(passes));
        match self.term.env.before(self.term.env.after(GATE_WAIT), passed).await {
            Some(passed) => Ok(passed.map(drop).ok_or(Deposed)?),
            None => Err(Refusal::Locked.into()),
        }
    }

    /// The key's latest record, once that is chosen and a majority has confirmed this term.
    pub async fn read(&self, key: &RecordKey, have: Option<Version>) -> Result<Current, Failure> {
        if let Some(draft) = self.drafts.get(key) {
            Box::pin(self.pass(vec![draft.gate])).await?;
        }
        let snapshot = self.snapshot()?;
        let record = self.issued(key);
        let batch = self.pipeline.issued.lock().batch_of(key);
        self.confirm_after(batch).await?;
        if let Some(record) = record {
            if have.is_some() && record.stamp().live_version() == have {
                return Ok(Current::Unchanged);
            }
            return Ok(Current::Value(record.into_live()));
        }
        // The disk is read last, so that waiting reads hold no values.
        let acceptor = &self.term.acceptor;
        if have.is_some() && acceptor.read_version(snapshot.clone(), key).await? == have {
            return Ok(Current::Unchanged);
        }
        Ok(Current::Value(acceptor.read_live(snapshot, key).await?))
    }

    /// Succeeds if this shard's records in `snapshot`, which the caller has just taken, are all
    /// chosen and none was out of date when it was taken. The members are asked at once.
    pub fn confirm_snapshot(
        &self,
        snapshot: &Snapshot,
    ) -> impl Future<Output = Result<(), Deposed>> + use<> {
        let is_serving =
            self.check_serving(&self.state.lock()).and_then(|()| self.term.check(snapshot));
        let confirmed = is_serving.map(|()| self.confirm_after(self.pipeline.in_flight()));
        async { confirmed?.await }
    }

    /// Whether the key's record on this node's disk is chosen, and no write that could replace it has
    /// begun.
    pub fn is_at_rest(&self, key: &RecordKey) -> bool {
        self.pipeline.issued.lock().record(key).is_none() && self.drafts.get(key).is_none()
    }

    /// Like [`Self::confirm_snapshot`], for only the keys that are [at rest](Self::is_at_rest) now.
    pub fn confirm_term(
        &self,
        snapshot: &Snapshot,
    ) -> impl Future<Output = Result<(), Deposed>> + use<> {
        let confirmed =
            self.check_term(snapshot).map(|()| self.context.read_index.confirm(&self.term));
        async { confirmed?.await }
    }

    /// This node's part of [`Self::confirm_term`].
    pub fn check_term(&self, snapshot: &Snapshot) -> Result<(), Deposed> {
        if self.state.lock().is_closed { Err(Deposed) } else { self.term.check(snapshot) }
    }

    /// This node's records, all of them chosen.
    pub async fn chosen_snapshot(&self) -> Result<Snapshot, Deposed> {
        let snapshot = self.term.own_snapshot()?;
        self.confirm_snapshot(&snapshot).await?;
        Ok(snapshot)
    }

    /// Stamps those of `writes` whose conditions hold, in order and at once. The stamped writes are
    /// replicated whether or not their outcomes are awaited.
    ///
    /// `Deposed` means that none was stamped, so all may be sent again. That is also the answer
    /// while a write has an expiry and the cluster's time is not known yet.
    pub fn issue(
        self: &Arc<Self>,
        mut writes: Vec<Write>,
        versions: &Versions,
    ) -> Result<impl Future<Output = Vec<WriteOutcome>> + use<>, Deposed> {
        self.issue_from(&mut writes, versions)
    }

    /// [`Self::issue`], which empties `writes` unless it fails.
    pub fn issue_from(
        self: &Arc<Self>,
        writes: &mut Vec<Write>,
        versions: &Versions,
    ) -> Result<impl Future<Output = Vec<WriteOutcome>> + use<>, Deposed> {
        // All are stamped or none, so that the writes keep their order when they are sent again.
        let mut time = None;
        if writes.iter().any(|write| write.expiry.is_some()) {
            time = Some(self.context.clock.time().ok_or(Deposed)?);
        }
        let mut state = self.state.lock();
        self.check_serving(&state)?;
        let mut outcomes = Vec::with_capacity(writes.len());
        let mut records = Vec::with_capacity(writes.len());
        // A failed condition reveals an earlier write, so that write must be chosen before the
        // answer.
        let mut revealed = Vec::new();
        let mut issued = self.pipeline.issued.lock();
        for write in writes.drain(..) {
            if let Some(outcome) = self.reason_not_to_stamp(&issued, versions, &write) {
                if let WriteOutcome::ConditionFailed(_) = outcome {
                    revealed.extend(issued.batch_of(&write.key));
                }
                outcomes.push(outcome);
                continue;
            }
            let record = self.stamp(&mut state, &write.key, write.content, write.expiry.zip(time));
            issued.insert(write.key.clone(), record.clone());
            outcomes.push(WriteOutcome::Chosen(record.rank.version));
            records.push((write.key, record));
        }
        drop(issued);
        let mut batch = None;
        if !records.is_empty() {
            self.announce(&state, &records);
            batch = Some(self.pipeline.propose(records));
        }
        Ok(self.clone().settle(outcomes, batch, revealed))
    }

    /// A timestamp that no write has had. Every write that is issued after this call has a later one.
    pub fn next_version(&self) -> Version {
        let mut state = self.state.lock();
        state.counter += 1;
        Version::new(self.term.epoch(), state.counter)
    }

    /// A record with the next timestamp, for [`Self::issue_drafts`].
    pub fn draft(&self, content: Content, expires_ms: Option<u64>) -> Record {
        let rank = Rank { accepted: self.term.epoch(), version: self.next_version() };
        Record { rank, content, expires_ms }
    }

    /// Stamps records that got their versions earlier, perhaps from another keeper. Their keys must have
    /// been locked ever since. The future succeeds once they are chosen.
    pub fn issue_drafts(
        &self,
        drafts: Vec<(RecordKey, Record)>,
    ) -> Result<impl Future<Output = Result<(), Deposed>> + use<>, Deposed> {
        let mut state = self.state.lock();
        self.check_serving(&state)?;
        let epoch = self.term.epoch();
        let size = |(key, draft): &(RecordKey, Record)| key.bytes().len() + draft.content.size();
        let mut batches = Vec::new();
        for mut records in limits::batches(drafts, size) {
            for (key, record) in &mut records {
                state.counter += 1;
                record.rank.accepted = epoch;
                // Nobody has been told a delete's version, and watches find deletes by theirs.
                if record.content == Content::Tombstone {
                    record.rank.version = Version::new(epoch, state.counter);
                }
                if let Some(at_ms) = record.expires_ms {
                    self.expiries.note(at_ms, key);
                }
                self.pipeline.issued.lock().insert(key.clone(), record.clone());
            }
            self.announce(&state, &records);
            batches.push(self.pipeline.propose(records));
        }
        Ok(all_chosen(batches))
    }

    /// Waits until the outcomes may be reported, and replaces those for which the term ended too
    /// early.
    async fn settle(
        self: Arc<Self>,
        outcomes: Vec<WriteOutcome>,
        batch: Option<Arc<InFlight>>,
        revealed: Vec<Arc<InFlight>>,
    ) -> Vec<WriteOutcome> {
        let is_unknown = all_chosen(batch).await.is_err();
        // A failed condition tells the client the key's version, so it is confirmed like a read. That may
        // be the version of a write in this very batch.
        let is_unconfirmed =
            outcomes.iter().any(|outcome| matches!(outcome, WriteOutcome::ConditionFailed(_)))
                && (is_unknown || Box::pin(self.confirm_after(revealed)).await.is_err());
        let settle = |outcome| match outcome {
            WriteOutcome::Chosen(_) if is_unknown => WriteOutcome::Unknown,
            WriteOutcome::ConditionFailed(_) if is_unconfirmed => WriteOutcome::NotStamped,
            outcome => outcome,
        };
        outcomes.into_iter().map(settle).collect()
    }

    /// Succeeds once all that has been issued is chosen, and so on this node's disk.
    pub async fn until_chosen(&self) -> Result<(), Deposed> {
        all_chosen(self.pipeline.in_flight()).await
    }

    /// Has the observers stamp the deletes that they have put off.
    pub fn stamp_deferred_deletes(&self) -> Result<(), Deposed> {
        self.context.observers.iter().try_for_each(|observer| observer.stamp_deferred_deletes(self))
    }

    /// Stops serving, and lets the writes in flight be chosen.
    pub async fn close(&self) -> Result<(), Deposed> {
        // A split gives the copies of the observers' records new versions, so it must copy no outdated one.
        if !self.state.lock().is_closed {
            self.stamp_deferred_deletes()?;
        }
        self.state.lock().is_closed = true;
        self.until_chosen().await?;
        self.term.check_own()
    }

    /// Closes, and then has some records chosen.
    pub async fn close_with(&self, contents: Vec<(RecordKey, Content)>) -> Result<(), Deposed> {
        self.close().await?;
        let mut records = Vec::new();
        for (key, content) in contents {
            let record = self.stamp(&mut self.state.lock(), &key, content, None);
            records.push((key, record));
        }
        self.context.proposer.choose(&self.term, self.term.proposal(records)).await
    }

    /// Fails if too few members have room for new values. Reads and deletes then go on.
    pub fn check_room(&self, bytes: usize) -> Result<(), Failure> {
        let peers = &self.term.peers;
        // The next heartbeat may be too late for a small disk.
        let own_room = self.term.env.disk.room(bytes + self.context.proposer.bytes_in_flight());
        let members = &self.term.shard.members;
        let mut with_room = 0;
        let mut full = Vec::new();
        for member in members.iter().filter(|member| !peers.is_down(member.id)) {
            if peers.has_room(member.id)
                && (member.id != self.term.me() || own_room == Room::Enough)
            {
                with_room += 1;
            } else {
                full.push(peers.latest(member).address.to_string());
            }
        }
        if full.is_empty() || with_room >= members.majority() {
            // Then this keeper is about to step down for one of those members, or its writes in flight
            // are about to end. Either way the write is worth sending again.
            return if own_room == Room::Enough { Ok(()) } else { Err(Deposed.into()) };
        }
        Err(Failure::unavailable(format!("the disk is nearly full at {}", full.join(", "))))
    }

    pub fn is_changing(&self) -> bool {
        let state = self.state.lock();
        state.is_changing || state.is_closed
    }

    pub fn set_changing(&self, is_changing: bool) {
        self.state.lock().is_changing = is_changing;
    }

    fn check_serving(&self, state: &State) -> Result<(), Deposed> {
        if state.is_closed { Err(Deposed) } else { self.term.check_own() }
    }

    /// Why `write` must not be stamped, if there is a reason.
    fn reason_not_to_stamp(
        &self,
        issued: &Issued,
        versions: &Versions,
        write: &Write,
    ) -> Option<WriteOutcome> {
        if write.key.is(OwnRecord::ShardPlan)
            || !self.term.shard.id.prefix.contains(write.key.coarse_position())
        {
            return Some(WriteOutcome::NotStamped);
        }
        let condition = write.condition?;
        let current = match (issued.record(&write.key), versions.stored.get(&write.key)) {
            (Some(record), _) => record.stamp().live_version(),
            (None, Some(stored)) => *stored,
            (None, None) => return Some(WriteOutcome::NotStamped),
        };
        if condition.holds(current) { None } else { Some(WriteOutcome::ConditionFailed(current)) }
    }

    /// Gives a write the next timestamp. This is UMS's `gen_ts`.
    fn stamp(
        &self,
        state: &mut State,
        key: &RecordKey,
        mut content: Content,
        expiry: Option<(Expiry, ClusterTime)>,
    ) -> Record {
        state.counter += 1;
        let epoch = self.term.epoch();
        let mut expires_ms = None;
        if let Some((expiry, time)) = expiry
            && content != Content::Tombstone
        {
            expires_ms = time.moment_of(expiry);
            match expires_ms {
                Some(at_ms) => self.expiries.note(at_ms, key),
                // A value that has expired already is a delete.
                None => content = Content::Tombstone,
            }
        }
        let rank = Rank { accepted: epoch, version: Version::new(epoch, state.counter) };
        Record { rank, content, expires_ms }
    }

    fn announce(&self, state: &State, records: &[(RecordKey, Record)]) {
        for observer in &self.context.observers {
            observer.stamped(self.term.id(), records, state.counter);
        }
    }

    /// Succeeds once `batches` are chosen and a majority has confirmed this term.
    fn confirm_after<B: IntoIterator<Item = Arc<InFlight>>>(
        &self,
        batches: B,
    ) -> impl Future<Output = Result<(), Deposed>> + use<B> {
        try_join(self.context.read_index.confirm(&self.term), all_chosen(batches)).map_ok(drop)
    }
}

//! A node as a member of its shards: one group commit for all of them, and no answer before what it
//! says is on disk.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use futures::future::join_all;
use kruh_proto::{
    Error, Live, Record, RecordKey, ShardId, Stamp, Version, limits,
    peer::{Fenced, Proposal, Refusal, Response},
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    compare::Listing,
    read_site::ReadSite,
    rules::{
        Decision, Denial, Install, {self},
    },
};
use crate::{
    seam::{Changes, Env, Failure, Signal},
    storage::{History, Snapshot, Transaction},
};

/// A commit takes no more decisions once it has this much, so that none waits for a huge one.
const GROUP_BYTES: usize = 16 << 20;
/// A node whose commit takes this long leaves its shards to others. Large ones on a busy disk take
/// a second or two.
const STALL: Duration = Duration::from_secs(4);

/// What a reader sees of a key.
pub(crate) type Found = Option<Live>;

/// One for each rule that was applied.
type Refusals = Vec<Option<Refusal>>;
type Rules = Box<dyn FnOnce(&mut Transaction) -> io::Result<Refusals> + Send>;
/// Used only once the rules' changes, and all before them, are durable and published.
type Reply = oneshot::Sender<(Refusals, Snapshot)>;

struct Pending {
    rules: Rules,
    bytes: usize,
    reply: Reply,
}

fn refusal(decision: Decision) -> io::Result<Option<Refusal>> {
    match decision {
        Ok(()) => Ok(None),
        Err(Denial::Refused(refusal)) => Ok(Some(refusal)),
        Err(Denial::Disk(error)) => Err(error),
    }
}

pub(super) struct Member {
    /// Fires when a promise rises, a replica comes or goes, or the disk stalls or resumes.
    pub changed: Signal,
    env: Env,
    reads: ReadSite,
    durable: Mutex<Snapshot>,
    history: Arc<History>,
    is_stalled: Mutex<bool>,
    queue: Mutex<VecDeque<Pending>>,
    queued: Signal,
}

impl Member {
    pub fn new(env: Env, stored: Snapshot, history: Arc<History>) -> Self {
        let (changed, is_stalled, queue, queued) = Default::default();
        let reads = ReadSite::new(env.clone());
        Self {
            changed,
            reads,
            env,
            durable: Mutex::new(stored),
            history,
            is_stalled,
            queue,
            queued,
        }
    }

    /// What is on disk. It has everything that this member has ever answered for.
    pub fn snapshot(&self) -> Snapshot {
        self.durable.lock().clone()
    }

    pub fn is_stalled(&self) -> bool {
        *self.is_stalled.lock()
    }

    /// The key as this node's replica has it, or `None` without a replica.
    pub async fn read_own(&self, key: &RecordKey) -> io::Result<Option<Found>> {
        let snapshot = self.snapshot();
        if snapshot.replica_at(key.position()).is_none() {
            return Ok(None);
        }
        self.read_live(snapshot, key).await.map(Some)
    }

    pub async fn read_live(&self, snapshot: Snapshot, key: &RecordKey) -> io::Result<Found> {
        let record = self.reads.run(key, move |key| snapshot.record(key)).await?;
        Ok(record.and_then(Record::into_live))
    }

    /// `None` unless the key has a value.
    pub async fn read_version(
        &self,
        snapshot: Snapshot,
        key: &RecordKey,
    ) -> io::Result<Option<Version>> {
        let stamp = self.reads.run(key, move |key| snapshot.stamp(key)).await?;
        Ok(stamp.and_then(Stamp::live_version))
    }

    pub async fn answer(
        &self,
        shard: ShardId,
        round: u64,
        request: Fenced,
    ) -> Result<Response, Failure> {
        let digest = |snapshot: Snapshot| {
            Ok(Response::Digest(rules::promised_to(&snapshot, shard, round)?.tally.total().digest))
        };
        match request {
            Fenced::Promise => {
                digest(self.decide(0, move |t| rules::promise(t, shard, round)).await?)
            }
            Fenced::Digest => digest(self.fenced(shard, round).await?),
            Fenced::Compare(compare) => {
                let snapshot = self.fenced(shard, round).await?;
                Listing::of_replica(snapshot, shard)?.answer(&self.env, compare).await
            }
            Fenced::Fetch(keys) => {
                let snapshot = self.fenced(shard, round).await?;
                Ok(Response::Records(self.env.blocking(move || read_batch(&snapshot, keys)).await?))
            }
            Fenced::Stamps(keys) => {
                let snapshot = self.fenced(shard, round).await?;
                let stamp =
                    move |key| snapshot.stamp(&key).map(|held| Some((key, held?))).transpose();
                let read = || keys.into_iter().filter_map(stamp).collect::<io::Result<_>>();
                Ok(Response::Stamps(self.env.blocking(read).await?))
            }
            Fenced::Accept(records) => {
                let refusals = self.accept(vec![Proposal { shard, round, records }.into()]).await?;
                refusals
                    .into_iter()
                    .flatten()
                    .next()
                    .map_or(Ok(Response::Done), |it| Err(it.into()))
            }
            Fenced::Purge(tombstones) => {
                self.decide(0, move |t| rules::purge(t, shard, round, &tombstones)).await?;
                Ok(Response::Done)
            }
        }
    }

    /// For each proposal, why it was not accepted, if so.
    pub async fn accept(
        &self,
        proposals: Vec<Arc<Proposal>>,
    ) -> Result<Vec<Option<Refusal>>, Failure> {
        let records = || proposals.iter().flat_map(|proposal| &proposal.records);
        records().try_for_each(|(_, record)| record.content.check_size())?;
        let bytes = records().map(record_bytes).sum();
        let accept_each = move |t: &mut Transaction| {
            let accept =
                |it: &Arc<Proposal>| refusal(rules::accept(t, it.shard, it.round, &it.records));
            proposals.iter().map(accept).collect()
        };
        Ok(self.commit(bytes, accept_each).await?.0)
    }

    /// For each term, why it is over, if it is.
    pub async fn confirm(&self, terms: Vec<(ShardId, u64)>) -> Vec<Option<Refusal>> {
        let (snapshot, mut refusals) = (self.snapshot(), vec![None; terms.len()]);
        let mut doubts = Vec::new();
        for ((shard, round), refusal) in terms.into_iter().zip(&mut refusals) {
            if rules::promised_to(&snapshot, shard, round).is_err() {
                doubts.push(async move { *refusal = self.fenced(shard, round).await.err() });
            }
        }
        join_all(doubts).await;
        refusals
    }

    pub async fn install(&self, install: Install) -> Result<(), Refusal> {
        let bytes = install.changes.values().flatten().map(|record| record.content.size()).sum();
        self.decide(bytes, move |t| rules::install(t, install)).await.map(drop)
    }

    pub async fn retire(&self, successor: ShardId) -> Result<(), Refusal> {
        self.decide(0, move |t| rules::retire(t, successor)).await.map(drop)
    }

    /// A snapshot in which the replica has promised `round`. Mostly it has already, and then
    /// nothing waits for the disk: a higher promise that is not durable yet has told nobody.
    async fn fenced(&self, shard: ShardId, round: u64) -> Result<Snapshot, Refusal> {
        let mut snapshot = self.snapshot();
        if rules::replica(&snapshot, shard)?.promised_round < round {
            snapshot = self.decide(0, move |t| rules::fence(t, shard, round)).await?;
        }
        rules::promised_to(&snapshot, shard, round)?;
        Ok(snapshot)
    }

    async fn decide(
        &self,
        bytes: usize,
        rule: impl FnOnce(&mut Transaction) -> Decision + Send + 'static,
    ) -> Result<Snapshot, Refusal> {
        let (refusals, snapshot) = self.commit(bytes, |t| Ok(vec![refusal(rule(t))?])).await?;
        refusals.into_iter().flatten().next().map_or(Ok(snapshot), Err)
    }

    async fn commit(
        &self,
        bytes: usize,
        rules: impl FnOnce(&mut Transaction) -> io::Result<Refusals> + Send + 'static,
    ) -> Result<(Refusals, Snapshot), Refusal> {
        // Callers give up and try again, so the queue would grow for as long as the stall lasts.
        if self.is_stalled() {
            return Err(Refusal::Failed(Error::unavailable("its disk has stalled")));
        }
        let (reply, decided) = oneshot::channel();
        self.queue.lock().push_back(Pending { rules: Box::new(rules), bytes, reply });
        self.queued.notify();
        match decided.await {
            Ok(decided) => Ok(decided),
            // The commit failed, so the node is about to exit. What reached the disk is unknown,
            // and silence is the only answer that is true either way.
            Err(_) => std::future::pending().await,
        }
    }

    /// Commits all waiting decisions together, over and over, until the disk fails.
    pub async fn run(&self) -> io::Error {
        loop {
            self.queued.until(|| !self.queue.lock().is_empty()).await;
            let (rules, replies) = self.take_group();
            let (disk, base) = (self.env.disk.clone(), self.snapshot());
            let history = self.history.clone();
            let commit = move || {
                let mut transaction = Transaction::new(base);
                let apply = |rules: Rules| rules(&mut transaction);
                let decisions = rules.into_iter().map(apply).collect::<io::Result<Vec<_>>>()?;
                let is_reshaped = transaction.is_reshaped();
                if transaction.is_empty() {
                    return Ok((
                        decisions,
                        is_reshaped,
                        transaction.commit(&*disk, Changes::new())?,
                    ));
                }
                let snapshot = transaction.commit(&*disk, history.next_commit())?;
                history.count_commit();
                Ok((decisions, is_reshaped, snapshot))
            };
            let began = self.env.now();
            let (decisions, is_reshaped, snapshot) =
                match self.watch(self.env.committing(commit)).await {
                    Ok(committed) => committed,
                    Err(error) => return error,
                };
            self.env.metrics.commit_seconds.observe((self.env.now() - began).as_secs_f64());
            *self.durable.lock() = snapshot.clone();
            if is_reshaped {
                self.changed.notify();
            }
            for (reply, refusals) in replies.into_iter().zip(decisions) {
                let _ = reply.send((refusals, snapshot.clone()));
            }
        }
    }

    async fn watch<T>(&self, commit: impl Future<Output = T>) -> T {
        let mut commit = std::pin::pin!(commit);
        if let Some(outcome) = self.env.before(self.env.after(STALL), &mut commit).await {
            return outcome;
        }
        tracing::warn!("the disk has stalled: a commit is taking over {STALL:?}");
        self.set_stalled(true);
        let outcome = commit.await;
        self.set_stalled(false);
        outcome
    }

    fn set_stalled(&self, is_stalled: bool) {
        *self.is_stalled.lock() = is_stalled;
        self.changed.notify();
    }

    fn take_group(&self) -> (Vec<Rules>, Vec<Reply>) {
        let (mut queue, mut bytes) = (self.queue.lock(), 0);
        let next = || {
            let pending = (bytes < GROUP_BYTES).then(|| queue.pop_front())??;
            bytes += pending.bytes;
            Some((pending.rules, pending.reply))
        };
        std::iter::from_fn(next).unzip()
    }
}

pub(super) fn record_bytes((key, record): &(RecordKey, Record)) -> usize {
    key.bytes().len() + record.content.size()
}

/// The records of as many of the first `keys` as fit one batch.
fn read_batch(
    snapshot: &Snapshot,
    keys: impl IntoIterator<Item = RecordKey>,
) -> io::Result<Vec<(RecordKey, Option<Record>)>> {
    let records = keys.into_iter().map(|key| snapshot.record(&key).map(|record| (key, record)));
    let size = |read: &io::Result<(RecordKey, Option<Record>)>| match read {
        Ok((key, record)) => {
            key.bytes().len() + record.as_ref().map_or(0, |held| held.content.size())
        }
        Err(_) => limits::BATCH_BYTES,
    };
    limits::batches(records, size).next().unwrap_or_default().into_iter().collect()
}

/// Reads the records of many keys from a snapshot, one message's worth at a time.
pub(super) struct Batches {
    snapshot: Snapshot,
    keys: std::vec::IntoIter<RecordKey>,
}

impl Batches {
    pub fn new(snapshot: &Snapshot, keys: Vec<RecordKey>) -> Self {
        Self { snapshot: snapshot.clone(), keys: keys.into_iter() }
    }

    pub async fn next(
        &mut self,
        env: &Env,
    ) -> io::Result<Option<Vec<(RecordKey, Option<Record>)>>> {
        if self.keys.len() == 0 {
            return Ok(None);
        }
        let (snapshot, mut keys) = (self.snapshot.clone(), std::mem::take(&mut self.keys));
        let (batch, left) = env.blocking(move || (read_batch(&snapshot, &mut keys), keys)).await;
        self.keys = left;
        batch.map(Some)
    }
}

//! Takes writes to their keepers, each at most once.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream::FuturesUnordered};
use kruh_messages::{
    Call, List, Refusal, Write,
    replication::{WriteBatch, WriteOutcome},
    txn::Transact,
};
use kruh_proto::{
    Condition, Content, Epoch, Error, ErrorKind, Id, Peer, Prefix, RecordKey, Version,
    txn::{Outcome, Transaction},
};

use super::{RETRY, Router, reads::Reader};
use crate::{
    peers::Peers,
    platform::{Env, Failure},
    sync::{Backoff, unless},
};

/// A keeper that stops refuses new connections while its last answers are still on their way.
const LAST_ANSWER_WAIT: Duration = Duration::from_millis(250);

const CONFLICT_RETRY: Backoff = Backoff::millis(2, 200);

/// Writes that are still to be sent, each with its place in the request.
type Unsent = Vec<(usize, Write)>;

/// What came of sending some writes once.
struct Sent {
    decided: Vec<(usize, Result<Version, Error>)>,
    /// The writes that were certainly not stamped.
    unsent: Unsent,
    backoff: Backoff,
}

impl Sent {
    fn failed(group: Unsent, error: Error) -> Self {
        let decided = group.into_iter().map(|(place, _)| (place, Err(error.clone()))).collect();
        Self { decided, unsent: Vec::new(), backoff: RETRY }
    }
}

pub(crate) struct Writer {
    env: Env,
    peers: Arc<Peers>,
    router: Arc<Router>,
    reader: Arc<Reader>,
}

impl Writer {
    pub fn new(env: Env, peers: Arc<Peers>, router: Arc<Router>, reader: Arc<Reader>) -> Self {
        Self { env, peers, router, reader }
    }

    /// [`Self::write`] for the frequent case, without the cost of grouping.
    pub async fn write_one(&self, write: Write, deadline: Duration) -> Result<Version, Error> {
        let mut sent = self.try_writes(vec![(0, write)], RETRY, deadline).await;
        loop {
            if let Some((_, outcome)) = sent.decided.pop() {
                return outcome;
            }
            sent = self.try_writes(sent.unsent, sent.backoff, deadline).await;
        }
    }

    /// The outcome of each write, in order. The writes for one shard travel together.
    pub async fn write(
        &self,
        writes: Vec<Write>,
        deadline: Duration,
    ) -> Vec<Result<Version, Error>> {
        let mut outcomes = Vec::new();
        let mut tries = FuturesUnordered::new();
        let mut unsent: Unsent = writes.into_iter().enumerate().collect();
        let mut backoff = RETRY;
        loop {
            let mut groups: BTreeMap<Prefix, Unsent> = BTreeMap::new();
            for (place, write) in unsent {
                let shard = self.router.group(write.key.coarse_position());
                groups.entry(shard).or_default().push((place, write));
            }
            for group in groups.into_values() {
                tries.push(self.try_writes(group, backoff.clone(), deadline));
            }
            let Some(sent) = tries.next().await else { break };
            outcomes.extend(sent.decided);
            unsent = sent.unsent;
            backoff = sent.backoff;
        }
        outcomes.sort_by_key(|(place, _)| *place);
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    }

    /// Changes a record by compare-and-swap.
    ///
    /// `change` gets the current value, and gives the next one if there is to be one. `change` is
    /// called again after a conflict or an unknown outcome, so it must not make its change twice.
    pub async fn update<T>(
        &self,
        key: RecordKey,
        deadline: Duration,
        mut change: impl FnMut(Option<&Bytes>) -> Result<(Option<Bytes>, T), Error>,
    ) -> Result<T, Error> {
        let mut backoff = CONFLICT_RETRY;
        let mut unknown_outcome = None;
        loop {
            let read = self.reader.read(&key, deadline).await;
            let found = read.map_err(|error| unknown_outcome.clone().unwrap_or(error))?;
            let (next, result) = change(found.as_ref().map(|live| &live.value))?;
            let Some(next) = next else { return Ok(result) };
            let is_same = found.map_or(Condition::Absent, |live| Condition::Version(live.version));
            let write = Write::new(key.clone(), Content::Value(next)).only_if(is_same);
            match self.write_one(write, deadline).await {
                Ok(_) => return Ok(result),
                Err(error) if error.kind() == ErrorKind::ConditionFailed => {}
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                    unknown_outcome = Some(error)
                }
                Err(error) => return Err(unknown_outcome.unwrap_or(error)),
            }
            backoff.pause(&self.env).await;
        }
    }

    /// Has a transaction run by the keeper of its first key. One with an idempotency key is also sent
    /// again after an unknown outcome.
    pub async fn transact(
        &self,
        transaction: &Transaction,
        deadline: Duration,
    ) -> Result<Vec<Outcome>, Error> {
        let position = transaction.first_key().ok_or_else(Failure::misfit)?.position();
        let request = |_| Transact {
            transaction: transaction.clone(),
            timeout_ms: self.keepers_timeout_ms(deadline),
        };
        let mut backoff = RETRY;
        let mut unknown_outcome = None;
        let outcome = loop {
            let error = match self.call_keeper(position, deadline, request).await {
                Ok(List(outcomes)) if outcomes.len() == transaction.steps.len() => {
                    break Ok(outcomes);
                }
                Ok(_) => Error::outcome_unknown(Failure::misfit()),
                Err(failure) if failure.is_in_doubt() => {
                    Error::outcome_unknown(format!("its keeper: {failure}"))
                }
                Err(failure) => failure.into(),
            };
            match error.kind() {
                ErrorKind::OutcomeUnknown if transaction.id.is_some() => {
                    unknown_outcome = Some(error)
                }
                ErrorKind::Unavailable => break Err(unknown_outcome.unwrap_or(error)),
                _ => break Err(error),
            }
            backoff.pause(&self.env).await;
        };
        for step in transaction.steps.iter().filter(|step| step.action.writes()) {
            self.reader.hot_keys.forget(&step.record_key());
        }
        outcome
    }

    /// Sends what `make` gives for the shard of `position` to its keeper, and sends it again only while it
    /// has certainly had no effect.
    pub async fn call_keeper<C: Call>(
        &self,
        position: Id,
        deadline: Duration,
        mut make: impl FnMut(Prefix) -> C,
    ) -> Result<C::Reply, Failure> {
        let mut backoff = RETRY;
        loop {
            let found = self.env.before(deadline, self.router.keeper(position, &mut backoff)).await;
            let Some((keeper, epoch)) = found.filter(|_| self.env.now() < deadline) else {
                return Err(self.router.unavailable(position).into());
            };
            let call = make(self.router.group(position));
            let failure = match self.send_once(&keeper, epoch, position, call, deadline).await {
                Err(failure @ Failure::Refused(Refusal::Failed(_))) => {
                    return Err(failure.at(&keeper).into());
                }
                Err(failure) if !failure.is_in_doubt() => failure,
                outcome => return outcome,
            };
            self.env
                .before(
                    deadline,
                    self.router.redirect(position, epoch, Some(failure), &mut backoff),
                )
                .await;
        }
    }

    /// [`Self::call_keeper`] for a call that may arrive twice, and so is also sent again after it was lost.
    pub async fn call_keeper_idempotent<C: Call + Clone>(
        &self,
        position: Id,
        deadline: Duration,
        call: C,
    ) -> Result<C::Reply, Failure> {
        let mut backoff = RETRY;
        loop {
            let call = call.clone();
            match self.call_keeper(position, deadline, move |_| call.clone()).await {
                Err(failure) if failure.is_in_doubt() => backoff.pause(&self.env).await,
                outcome => return outcome,
            }
        }
    }

    /// How long a keeper may take. A tenth of the time is kept for its answer, so that a timeout there is
    /// not reported as an unknown outcome.
    pub fn keepers_timeout_ms(&self, deadline: Duration) -> u64 {
        (deadline.saturating_sub(self.env.now()) / 10 * 9).as_millis() as u64
    }

    /// Sends `group` once, to the keeper of its first key.
    async fn try_writes(&self, group: Unsent, mut backoff: Backoff, deadline: Duration) -> Sent {
        let position = group[0].1.key.position();
        let found = self.env.before(deadline, self.router.keeper(position, &mut backoff)).await;
        let Some((keeper, epoch)) = found.filter(|_| self.env.now() < deadline) else {
            return Sent::failed(group, self.router.unavailable(position));
        };
        let writes = group.iter().map(|(_, write)| write.clone()).collect();
        let timeout_ms = self.keepers_timeout_ms(deadline);
        let reply = self
            .send_once(&keeper, epoch, position, WriteBatch { writes, timeout_ms }, deadline)
            .await;
        let unknown = |cause: &dyn std::fmt::Display| {
            Error::outcome_unknown(format!("its keeper {}: {cause}", keeper.address))
        };
        let (answers, failure) = match reply {
            Ok(List(answers)) if answers.len() == group.len() => (answers, None),
            Ok(_) => return Sent::failed(group, unknown(&Failure::misfit())),
            Err(failure) if failure.is_in_doubt() => return Sent::failed(group, unknown(&failure)),
            Err(failure @ Failure::Refused(Refusal::Failed(_))) => {
                return Sent::failed(group, failure.at(&keeper));
            }
            Err(failure) => (vec![WriteOutcome::NotStamped; group.len()], Some(failure)),
        };

        let mut decided = Vec::new();
        let mut unsent = Vec::new();
        for ((place, write), answer) in group.into_iter().zip(answers) {
            self.reader.hot_keys.forget(&write.key);
            match answer {
                WriteOutcome::Chosen(version) => decided.push((place, Ok(version))),
                WriteOutcome::ConditionFailed(current) => {
                    decided.push((place, Err(Condition::failure(current))))
                }
                WriteOutcome::Unknown => decided
                    .push((place, Err(unknown(&"its keeper stepped down before it was chosen")))),
                WriteOutcome::NotStamped => unsent.push((place, write)),
            }
        }
        if decided.is_empty() {
            self.env
                .before(deadline, self.router.redirect(position, epoch, failure, &mut backoff))
                .await;
        }
        Sent { decided, unsent, backoff }
    }

    /// A keeper that seems down may only be slow, and giving up makes the outcome unknown. So the
    /// wait ends early only once another keeper has taken its place.
    async fn send_once<C: Call>(
        &self,
        keeper: &Peer,
        epoch: Epoch,
        position: Id,
        call: C,
        deadline: Duration,
    ) -> Result<C::Reply, Failure> {
        let replaced = async {
            let mut backoff = RETRY;
            loop {
                self.peers.until_down(keeper.id).await;
                if self.router.directory.epoch(position) > Some(epoch) {
                    return self.env.sleep(LAST_ANSWER_WAIT).await;
                }
                self.router.directory.refresh(position, Some(epoch), &mut backoff).await;
            }
        };
        let sent = unless(
            self.env.before(deadline, replaced),
            self.peers.call_without_timeout(keeper, call),
        );
        sent.await.unwrap_or_else(|| Err(Failure::no_answer()))
    }
}

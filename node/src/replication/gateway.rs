//! Takes a client's request to the right keeper, and waits out takeovers and moves on the way.
//! A write is sent again only while it has certainly not been stamped.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use kruh_proto::{
    Epoch, Error, ErrorKind, Id, Peer, Pointer, Prefix, RecordKey, Version, Write,
    peer::{Refusal, Request, Response, WriteOutcome},
};

use super::{Tuning, copies::Copies, directory::Directory, member::Member};
use crate::{
    overlay::Overlay,
    seam::{Backoff, Env, Failure, answer, unless},
};

/// Between searches for a keeper. The longest pause is what a waiting request can lose.
pub(super) const RETRY: Backoff = Backoff::millis(2, 100);
/// A keeper that stops refuses new connections while its last answers are still on their way.
const LAST_ANSWER_WAIT: Duration = Duration::from_millis(250);

pub(crate) struct Gateway {
    pub(super) env: Env,
    pub(super) overlay: Arc<Overlay>,
    pub(super) directory: Arc<Directory>,
    pub(super) member: Arc<Member>,
    pub(super) copies: Copies,
}

/// Writes that have no outcome yet, each with its place in the request.
type Unsent = Vec<(usize, Write)>;
type Outcomes = Vec<(usize, Result<Version, Error>)>;

/// What the keepers of some parts of the ring answered.
pub(crate) struct Coverage<T> {
    pub answers: Vec<(Id, T)>,
    /// The parts for which no keeper answered in time.
    pub missing: Vec<Prefix>,
    pub rounds: u64,
}

impl Gateway {
    pub(super) fn new(
        env: Env,
        overlay: Arc<Overlay>,
        directory: Arc<Directory>,
        member: Arc<Member>,
        tuning: &Tuning,
    ) -> Self {
        Self { env, overlay, directory, member, copies: Copies::new(tuning.hot_cache_bytes) }
    }

    /// [`Self::write`] for the frequent case, without the cost of grouping.
    pub async fn write_one(&self, write: Write, deadline: Duration) -> Result<Version, Error> {
        let mut unsent = (vec![(0, write)], RETRY);
        loop {
            let (mut decided, left) = self.try_writes(unsent.0, unsent.1, deadline).await;
            match decided.pop() {
                Some((_, outcome)) => return outcome,
                None => unsent = left,
            }
        }
    }

    /// The outcome of each write, in order. Those for one shard travel together.
    pub async fn write(
        &self,
        writes: Vec<Write>,
        deadline: Duration,
    ) -> Vec<Result<Version, Error>> {
        let (mut outcomes, mut tries) = (Vec::new(), FuturesUnordered::new());
        let mut unsent = (writes.into_iter().enumerate().collect::<Unsent>(), RETRY);
        loop {
            let mut groups: BTreeMap<Prefix, Unsent> = BTreeMap::new();
            for (index, write) in unsent.0 {
                groups
                    .entry(self.directory.group(write.key.position()))
                    .or_default()
                    .push((index, write));
            }
            for group in groups.into_values() {
                tries.push(self.try_writes(group, unsent.1.clone(), deadline));
            }
            let Some((decided, left)) = tries.next().await else { break };
            outcomes.extend(decided);
            unsent = left;
        }
        outcomes.sort_by_key(|(index, _)| *index);
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    }

    /// Sends `group` once, to the keeper of its first key, and returns what is left to send.
    async fn try_writes(
        &self,
        group: Unsent,
        mut backoff: Backoff,
        deadline: Duration,
    ) -> (Outcomes, (Unsent, Backoff)) {
        let position = group[0].1.key.position();
        let fail_all = |group: Unsent, error: Error| {
            (
                group.into_iter().map(|(index, _)| (index, Err(error.clone()))).collect(),
                (Vec::new(), RETRY),
            )
        };
        let found = self.env.before(deadline, self.keeper(position, &mut backoff)).await;
        let Some((keeper, epoch)) = found.filter(|_| self.env.now() < deadline) else {
            return fail_all(group, self.unavailable(position));
        };
        let writes = group.iter().map(|(_, write)| write.clone()).collect();
        // The rest of the time is for the answer, which is worth more than "unknown".
        let patience_ms = (deadline.saturating_sub(self.env.now()) / 10 * 9).as_millis() as u64;
        let sent = self.send_once(
            &keeper,
            epoch,
            position,
            Request::Write { writes, patience_ms },
            deadline,
        );
        let unknown = |cause: &dyn std::fmt::Display| {
            Error::outcome_unknown(format!("its keeper {}: {cause}", keeper.address))
        };
        let (answers, failure) = match answer!(sent.await, Written) {
            Ok(answers) if answers.len() == group.len() => (answers, None),
            Ok(_) => return fail_all(group, unknown(&"its answer does not fit the request")),
            Err(failure) if failure.is_in_doubt() => return fail_all(group, unknown(&failure)),
            Err(Failure::Refused(Refusal::Failed(error))) => {
                return fail_all(group, at(&keeper, &error));
            }
            Err(failure) => (vec![WriteOutcome::NotStamped; group.len()], Some(failure)),
        };

        let (mut outcomes, mut left) = (Vec::new(), Vec::new());
        for ((index, write), answer) in group.into_iter().zip(answers) {
            self.copies.forget(&write.key);
            match answer {
                WriteOutcome::Chosen(version) => outcomes.push((index, Ok(version))),
                WriteOutcome::ConditionFailed(current) => {
                    outcomes.push((index, Err(condition_failed(current))))
                }
                WriteOutcome::Unknown => {
                    outcomes.push((index, Err(unknown(&"it lost its majority"))))
                }
                WriteOutcome::NotStamped => left.push((index, write)),
            }
        }
        if outcomes.is_empty() {
            self.env.before(deadline, self.redirect(position, epoch, failure, &mut backoff)).await;
        }
        (outcomes, (left, backoff))
    }

    /// A keeper that seems down may only be slow, and its answer is worth more than "unknown". So
    /// the wait ends only once another has taken its place.
    async fn send_once(
        &self,
        keeper: &Peer,
        epoch: Epoch,
        position: Id,
        request: Request,
        deadline: Duration,
    ) -> Result<Response, Failure> {
        let replaced = async {
            let mut backoff = RETRY;
            loop {
                self.overlay.until_down(keeper.id).await;
                if self.directory.epoch(position) > Some(epoch) {
                    return self.env.sleep(LAST_ANSWER_WAIT).await;
                }
                self.directory.refresh(position, Some(epoch), &mut backoff).await;
            }
        };
        let sent = unless(self.env.before(deadline, replaced), self.overlay.send(keeper, &request));
        sent.await.unwrap_or_else(|| Err(Failure::lost("it does not answer")))
    }

    /// Has `parts` answered by their keepers. `ask` gives the parts that a keeper did answer for,
    /// and the rest is looked up again until `give_up`.
    pub async fn cover<T, F>(
        &self,
        mut parts: Vec<Prefix>,
        give_up: Duration,
        ask: impl Fn(Peer, Vec<Prefix>) -> F,
    ) -> Result<Coverage<T>, Error>
    where
        F: Future<Output = Result<(Vec<Prefix>, T), Failure>>,
    {
        let (mut answers, mut rounds, mut backoff) = (Vec::new(), 0, RETRY);
        while !parts.is_empty() {
            let pieces: Vec<_> =
                parts.iter().flat_map(|&part| self.directory.pieces(part)).collect();
            let is_late = self.env.now() >= give_up;
            // Unknown shards are looked up first, so that each keeper is asked once for all of its own.
            let is_looking_up = !is_late
                && backoff.tries() == 0
                && pieces.iter().any(|(_, pointer)| pointer.is_none());
            let mut by_keeper: BTreeMap<Id, (&Peer, Vec<Prefix>)> = BTreeMap::new();
            for (piece, pointer) in pieces.iter().filter(|_| !is_looking_up) {
                if let Some(keeper) = pointer.as_ref().and_then(Pointer::keeper) {
                    by_keeper.entry(keeper.id).or_insert((keeper, Vec::new())).1.push(*piece);
                }
            }
            rounds += u64::from(!by_keeper.is_empty());
            let mut asks = Vec::new();
            for (keeper, within) in by_keeper.values() {
                asks.push(ask((*keeper).clone(), within.clone()));
            }
            let mut covered = Vec::new();
            for ((keeper, _), result) in by_keeper.values().zip(join_all(asks).await) {
                match result {
                    Ok((answered, answer)) if !answered.is_empty() => {
                        covered.extend(answered);
                        answers.push((keeper.id, answer));
                    }
                    Err(Failure::Refused(Refusal::Failed(error))) => {
                        return Err(at(keeper, &error));
                    }
                    _ => {}
                }
            }

            let (mut refreshes, mut stale) = (Vec::new(), Vec::new());
            for (piece, pointer) in &pieces {
                let epoch = pointer.as_ref().map(Pointer::epoch);
                stale.extend(piece.without(&covered).into_iter().map(|part| (part, epoch)));
            }
            parts = stale.iter().map(|&(part, _)| part).collect();
            if is_late {
                break;
            }
            for (part, epoch) in
                stale.into_iter().filter(|(_, epoch)| epoch.is_none() || !is_looking_up)
            {
                let mut backoff = backoff.clone();
                refreshes.push(async move {
                    self.directory.refresh(part.start(), epoch, &mut backoff).await;
                    backoff
                });
            }
            let paused = self.env.before(give_up, join_all(refreshes)).await.unwrap_or_default();
            backoff = paused.into_iter().max_by_key(Backoff::tries).unwrap_or(backoff);
        }
        Ok(Coverage { answers, missing: parts, rounds })
    }

    /// The pointer of the keeper that serves `key` now.
    pub async fn locate(&self, key: &RecordKey, deadline: Duration) -> Result<Pointer, Error> {
        let (position, mut backoff) = (key.position(), RETRY);
        let locate = async {
            loop {
                self.read(key, deadline).await?;
                // The read proves only the keeper, which may have stayed while the members changed.
                let (keeper, _) = self.keeper(position, &mut backoff).await;
                if keeper.id == self.overlay.me.id || self.directory.ask(&[keeper], position).await
                {
                    return Ok::<_, Error>(self.directory.find(position));
                }
                backoff.pause(&self.env).await;
            }
        };
        let found = self.env.before(deadline, locate).await.transpose()?.flatten();
        found.ok_or_else(|| self.unavailable(position))
    }

    /// The shard and keeper of `position`, as far as they are known, unless that is this node.
    pub fn shortcut(&self, position: Id) -> Option<(Prefix, Peer)> {
        let pointer = self.directory.find(position)?;
        let keeper = pointer.keeper().filter(|keeper| keeper.id != self.overlay.me.id)?;
        Some((pointer.shard.id.prefix, keeper.clone()))
    }

    /// Says why the shard at `position` does not serve, as far as this node can tell.
    pub fn unavailable(&self, position: Id) -> Error {
        let Some(Pointer { shard, .. }) = self.directory.find(position) else {
            return Error::unavailable("no node that holds the data can be reached");
        };
        let down = shard.members.iter().filter(|member| self.overlay.is_down(member.id));
        let down: Vec<_> =
            down.map(|member| self.overlay.latest(member).address.to_string()).collect();
        let (prefix, members) = (shard.id.prefix, shard.members.len());
        Error::unavailable(if members - down.len() < shard.members.majority() {
            format!(
                "shard {prefix} has no majority: {} of its {members} members down ({})",
                down.len(),
                down.join(", ")
            )
        } else {
            format!("no keeper of shard {prefix} answered in time")
        })
    }

    /// Waits until some keeper is known.
    pub(super) async fn keeper(&self, position: Id, backoff: &mut Backoff) -> (Peer, Epoch) {
        loop {
            let pointer = self.directory.find(position);
            if let Some(pointer) = &pointer
                && let Some(keeper) = pointer.keeper()
            {
                return (keeper.clone(), pointer.epoch());
            }
            self.directory.refresh(position, pointer.as_ref().map(Pointer::epoch), backoff).await;
        }
    }

    /// The keeper of `epoch` did not serve. Returns when it is worth trying again.
    pub(super) async fn redirect(
        &self,
        position: Id,
        epoch: Epoch,
        failure: Option<Failure>,
        backoff: &mut Backoff,
    ) {
        if let Some(Failure::Refused(Refusal::NotKeeper(Some(pointer)))) = failure {
            self.directory.learn(pointer);
        }
        self.directory.refresh(position, Some(epoch), backoff).await;
    }
}

/// Names the node in an error that is its own, not the request's.
pub(super) fn at(node: &Peer, error: &Error) -> Error {
    match error.kind() {
        ErrorKind::Unavailable => Error::unavailable(format!("{}: {error}", node.address)),
        _ => error.clone(),
    }
}

pub(super) fn condition_failed(current: Option<Version>) -> Error {
    let found = current.map_or("the key is absent".to_owned(), |version| {
        format!("the key is at version {version}")
    });
    Error::new(ErrorKind::ConditionFailed, format!("condition not met: {found}"))
}

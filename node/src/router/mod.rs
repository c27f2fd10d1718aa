//! Takes requests to the keepers of their keys, and waits out takeovers and moves on the way.
//!
//! A read or a query may be sent any number of times. A write without an idempotency key is sent
//! again only while it has certainly not been stamped. The router knows where shards are, and nothing of what their records
//! mean.

mod hot_keys;
mod reads;
mod writes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use kruh_messages::{List, Pointer, Refusal, cut::ConfirmKept};
use kruh_proto::{Epoch, Error, Id, Peer, Prefix, client::Shortcut, codec};
use serde::Serialize;

pub(crate) use self::{reads::Reader, writes::Writer};
use crate::{
    overlay::RingMember,
    peers::Peers,
    platform::{Env, Failure},
    replication::{Directory, Replication},
    sync::Backoff,
};

/// The router, reader and writer together, for callers that need all three.
#[derive(Clone)]
pub(crate) struct Routers {
    pub router: Arc<Router>,
    pub reader: Arc<Reader>,
    pub writer: Arc<Writer>,
}

impl Routers {
    pub fn new(
        env: &Env,
        ring: &RingMember,
        replication: &Replication,
        hot_cache_bytes: usize,
    ) -> Self {
        let Replication { acceptor, directory, replicas, .. } = replication;
        let router = Arc::new(Router::new(env.clone(), ring.peers.clone(), directory.clone()));
        let reader = Arc::new(Reader::new(
            env.clone(),
            ring.peers.clone(),
            ring.clock.clone(),
            router.clone(),
            acceptor.clone(),
            replicas.clone(),
            hot_cache_bytes,
        ));
        let writer =
            Arc::new(Writer::new(env.clone(), ring.peers.clone(), router.clone(), reader.clone()));
        Self { router, reader, writer }
    }
}

/// The pauses between searches for a keeper. The longest pause is what a waiting request can lose.
const RETRY: Backoff = Backoff::millis(2, 100);

/// What the keepers of some parts of the ring answered.
pub(crate) struct Coverage<T> {
    pub answers: Vec<(Id, T)>,
    /// The parts for which no keeper answered in time.
    pub missing: Vec<Prefix>,
    pub rounds: u64,
}

/// What some requests have cost.
#[derive(Debug, Default)]
pub struct Traffic {
    pub nodes: BTreeSet<Id>,
    pub rounds: u64,
    pub bytes: u64,
    /// The records and index entries that were examined.
    pub rows: u64,
}

pub(crate) struct Router {
    env: Env,
    peers: Arc<Peers>,
    directory: Arc<Directory>,
}

impl Router {
    pub fn new(env: Env, peers: Arc<Peers>, directory: Arc<Directory>) -> Self {
        Self { env, peers, directory }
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
        let mut answers = Vec::new();
        let mut rounds = 0;
        let mut backoff = RETRY;
        while !parts.is_empty() {
            let pieces: Vec<_> =
                parts.iter().flat_map(|&part| self.directory.pieces(part)).collect();
            let is_late = self.env.now() >= give_up;
            // Unknown shards are looked up first, so that each keeper is asked once for all of its
            // own.
            let is_looking_up = !is_late
                && backoff.tries() == 0
                && pieces.iter().any(|(_, pointer)| pointer.is_none());
            let by_keeper = if is_looking_up { Vec::new() } else { group_by_keeper(&pieces) };
            if !by_keeper.is_empty() {
                rounds += 1;
            }
            let mut asks = Vec::new();
            for (keeper, within) in &by_keeper {
                asks.push(ask(keeper.clone(), within.clone()));
            }
            let mut covered = Vec::new();
            for ((keeper, _), result) in by_keeper.iter().zip(join_all(asks).await) {
                match result {
                    Ok((answered, answer)) if !answered.is_empty() => {
                        covered.extend(answered);
                        answers.push((keeper.id, answer));
                    }
                    Err(failure @ Failure::Refused(Refusal::Failed(_))) => {
                        return Err(failure.at(keeper));
                    }
                    _ => {}
                }
            }

            parts.clear();
            let mut stale = Vec::new();
            for (piece, pointer) in &pieces {
                for part in piece.without(&covered) {
                    parts.push(part);
                    if pointer.is_none() || !is_looking_up {
                        stale.push((part.start(), pointer.as_ref().map(Pointer::epoch)));
                    }
                }
            }
            if is_late {
                break;
            }
            self.refresh_all(stale, give_up, &mut backoff).await;
        }
        Ok(Coverage { answers, missing: parts, rounds })
    }

    /// Waits until `parts` have keepers that a majority confirms. Returns those that have none by `give_up`.
    pub async fn probe(&self, parts: Vec<Prefix>, give_up: Duration) -> Vec<Prefix> {
        let ask = |keeper, within| async move {
            let List(covered) = self.peers.call(&keeper, ConfirmKept(List(within))).await?;
            Ok((covered, ()))
        };
        self.cover(parts, give_up, ask).await.map_or(Vec::new(), |coverage| coverage.missing)
    }

    /// Takes many small requests, which may safely be repeated, to the keepers of their positions.
    ///
    /// `ask` sends a keeper the requests at some places in `positions`. The keeper answers the
    /// first of those requests, with `None` where it is not the keeper, and such requests are sent
    /// again. The result has `None` where a keeper left an answer out for lack of room, which never
    /// happens to the first request.
    pub async fn scatter<T: Serialize, F>(
        &self,
        positions: &[Id],
        deadline: Duration,
        traffic: &mut Traffic,
        ask: impl Fn(Peer, &[usize]) -> F,
    ) -> Result<Vec<Option<T>>, Error>
    where
        F: Future<Output = Result<Vec<Option<T>>, Failure>>,
    {
        let mut answers: Vec<_> = positions.iter().map(|_| None).collect();
        let mut open: Vec<_> = (0..positions.len()).collect();
        let mut backoff = RETRY;
        while let Some(&first) = open.first() {
            let late = || self.unavailable(positions[first]);
            if self.env.now() >= deadline {
                return Err(late());
            }
            let mut pointers: Vec<_> =
                open.iter().map(|&place| (place, self.directory.find(positions[place]))).collect();
            let by_keeper = group_by_keeper(&pointers);
            if !by_keeper.is_empty() {
                traffic.rounds += 1;
            }
            let mut asks = Vec::new();
            for (keeper, places) in &by_keeper {
                asks.push(ask(keeper.clone(), places));
            }
            let results = self.env.before(deadline, join_all(asks)).await.ok_or_else(late)?;
            let mut unserved = BTreeSet::new();
            for ((keeper, places), result) in by_keeper.into_iter().zip(results) {
                match result {
                    Ok(answered) if !answered.is_empty() => {
                        traffic.nodes.insert(keeper.id);
                        traffic.bytes += codec::encoded_len(&answered) as u64;
                        for (place, answer) in places.into_iter().zip(answered) {
                            if answer.is_none() {
                                unserved.insert(place);
                            }
                            answers[place] = answer;
                        }
                    }
                    Err(failure @ Failure::Refused(Refusal::Failed(_))) => {
                        return Err(failure.at(&keeper));
                    }
                    _ => unserved.extend(places),
                }
            }

            pointers.retain(|(place, pointer)| {
                unserved.contains(place) || pointer.as_ref().and_then(Pointer::keeper).is_none()
            });
            let mut stale = BTreeMap::new();
            for (place, pointer) in &pointers {
                let position = positions[*place];
                let epoch = pointer.as_ref().map(Pointer::epoch);
                stale.entry(self.directory.group(position)).or_insert((position, epoch));
            }
            self.refresh_all(stale.into_values().collect(), deadline, &mut backoff).await;
            open = pointers.into_iter().map(|(place, _)| place).collect();
        }
        Ok(answers)
    }

    /// Searches concurrently for pointers that are newer than the `stale` epochs. `backoff` grows
    /// if any search pauses.
    async fn refresh_all(
        &self,
        stale: Vec<(Id, Option<Epoch>)>,
        deadline: Duration,
        backoff: &mut Backoff,
    ) {
        let mut refreshes = Vec::new();
        for (position, epoch) in stale {
            let mut own = backoff.clone();
            refreshes.push(async move {
                self.directory.refresh(position, epoch, &mut own).await;
                own
            });
        }
        let paused = self.env.before(deadline, join_all(refreshes)).await.unwrap_or_default();
        if let Some(longest) = paused.into_iter().max_by_key(Backoff::tries) {
            *backoff = longest;
        }
    }

    /// Where a client should go for `position`, as far as that is known.
    pub fn shortcut(&self, position: Id) -> Option<Shortcut> {
        let pointer = self.directory.find(position)?;
        let keeper = pointer.keeper()?.clone();
        let members = &pointer.shard.members;
        let others = members.others(keeper.id).filter(|other| !self.peers.is_down(other.id));
        let nearest = others.min_by_key(|other| keeper.id.distance_to(other.id));
        let witness = nearest.filter(|_| members.majority() == 2).cloned();
        Some(Shortcut { shard: pointer.shard.id.prefix, keeper, witness })
    }

    /// Says why the shard at `position` does not serve, as far as this node can tell.
    pub fn unavailable(&self, position: Id) -> Error {
        let Some(Pointer { shard, .. }) = self.directory.find(position) else {
            return Error::unavailable("no node that holds the data can be reached");
        };
        let down = shard.members.iter().filter(|member| self.peers.is_down(member.id));
        let down: Vec<_> =
            down.map(|member| self.peers.latest(member).address.to_string()).collect();
        let prefix = shard.id.prefix;
        let members = shard.members.len();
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

    /// Names a shard within `parts` whose keeper seems to be down, or else says that they were too slow.
    pub fn unavailable_among(&self, parts: &[Prefix]) -> Error {
        let is_served = |pointer: &Option<Pointer>| {
            pointer
                .as_ref()
                .and_then(Pointer::keeper)
                .is_some_and(|keeper| !self.peers.is_down(keeper.id))
        };
        let mut pieces = parts.iter().flat_map(|&part| self.directory.pieces(part));
        match pieces.find(|(_, pointer)| !is_served(pointer)) {
            Some((piece, _)) => self.unavailable(piece.start()),
            None => Error::unavailable("the keepers did not all answer in time for a snapshot"),
        }
    }

    /// The pieces of `parts` whose keeper, or whose majority, this node takes for down.
    pub fn down_among(&self, parts: &[Prefix]) -> Vec<Prefix> {
        let is_down = |pointer: &Pointer| {
            let members = &pointer.shard.members;
            let up = members.iter().filter(|member| !self.peers.is_down(member.id));
            up.count() < members.majority()
                || pointer.keeper().is_some_and(|keeper| self.peers.is_down(keeper.id))
        };
        let pieces = parts.iter().flat_map(|&part| self.directory.pieces(part));
        pieces
            .filter(|(_, pointer)| pointer.as_ref().is_some_and(is_down))
            .map(|(piece, _)| piece)
            .collect()
    }

    /// The shard of `position`, or a guess if none is known.
    pub fn group(&self, position: Id) -> Prefix {
        self.directory.group(position)
    }

    /// Waits until some keeper is known.
    async fn keeper(&self, position: Id, backoff: &mut Backoff) -> (Peer, Epoch) {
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

    /// Looks for a newer keeper after that of `epoch` did not serve. Returns when another try is
    /// worthwhile.
    async fn redirect(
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

/// The items whose keepers are known, in the order of those keepers' ids.
fn group_by_keeper<T: Clone>(items: &[(T, Option<Pointer>)]) -> Vec<(Peer, Vec<T>)> {
    let mut groups = BTreeMap::new();
    for (item, pointer) in items {
        if let Some(keeper) = pointer.as_ref().and_then(Pointer::keeper) {
            let (_, group) =
                groups.entry(keeper.id).or_insert_with(|| (keeper.clone(), Vec::new()));
            group.push(item.clone());
        }
    }
    groups.into_values().collect()
}

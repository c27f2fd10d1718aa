//! Which state of the records a query reads, and how its requests reach that state.
//!
//! In a small ring, a query reads a cut of the whole ring. In a large one, a query that looks up a few
//! rows must not ask every node. So it first *scouts*: it runs on the current records only to learn which
//! shards it needs, and then runs again on a cut of those.
//!
//! A view that has scouted, strayed beyond its cut or lost a part of it is *spoilt*. What has come out of
//! it is thrown away, and [`Views::after`] gives the next. So two states are never mixed in an answer.

mod leases;
mod tries;
mod views;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kruh_messages::{
    List, Refusal,
    cut::{CutId, PinId, ReadKeys},
    index::Index,
};
use kruh_proto::{Error, Id, Live, Peer, Prefix, RecordKey, codec, limits, txn::reads_too_much};
use parking_lot::Mutex;
use serde::Serialize;

use self::tries::ViewedTries;
pub(crate) use self::{leases::Leases, views::Views};
use crate::{
    cut::{Cut, Preference, Unread},
    platform::Failure,
    router::{Coverage, Traffic},
};

/// Even with very many keepers, each is asked for enough to be worth the message.
const MIN_ANSWER_BYTES: usize = 64 << 10;

pub(crate) struct View {
    views: Arc<Views>,
    source: Source,
    /// How many views the query has had before.
    number: u32,
    index_nodes: ViewedTries,
    state: Mutex<State>,
}

enum Source {
    /// The current records, which make no snapshot and are not meant to.
    Current,
    Scouting,
    Cut(Arc<Cut>),
}

#[derive(Default)]
struct State {
    /// Where keys have been read, unless the cut is whole.
    touched: BTreeSet<Prefix>,
    /// The indexes in which a page has left a cursor.
    resumable: Vec<Index>,
    keys_read: usize,
    has_strayed: bool,
    needs_ring: bool,
    is_lost: bool,
    /// A client has rows from this view, so no other can take its place.
    is_final: bool,
}

impl View {
    /// Whether all that has been read belongs to one state, or was not meant to.
    fn is_sound(&self) -> bool {
        let state = self.state.lock();
        // A single key's current record is a snapshot by itself.
        let is_mixed = match self.source {
            Source::Scouting => state.keys_read > 1,
            _ => state.has_strayed,
        };
        !is_mixed && !state.needs_ring && !state.is_lost
    }

    /// Fails if the view is spoilt, and another can take its place.
    pub fn check(&self) -> Result<(), Error> {
        if self.is_sound() || self.is_final() { Ok(()) } else { Err(spoilt()) }
    }

    /// Notes that a cursor has been given out that goes on in `index`.
    pub fn let_resume(&self, index: &Index) {
        if !self.may_resume(index) {
            self.state.lock().resumable.push(index.clone());
        }
    }

    pub fn may_resume(&self, index: &Index) -> bool {
        self.state.lock().resumable.contains(index)
    }

    /// Lets the view's rows go to the client, unless it is spoilt.
    pub fn deliver(&self) -> Result<(), Error> {
        self.check()?;
        self.state.lock().is_final = true;
        Ok(())
    }

    pub fn is_lost(&self) -> bool {
        self.state.lock().is_lost
    }

    pub fn is_final(&self) -> bool {
        self.state.lock().is_final
    }

    pub fn is_current(&self) -> bool {
        matches!(self.source, Source::Current)
    }

    pub fn is_unused(&self) -> bool {
        matches!(self.source, Source::Scouting) && self.state.lock().keys_read == 0
    }

    pub fn cut(&self) -> Option<&Cut> {
        match &self.source {
            Source::Cut(cut) => Some(cut),
            _ => None,
        }
    }

    /// Spoils the view unless every shard can be read in it. `None` stands for the current records.
    pub fn whole_ring(&self) -> Result<Option<CutId>, Error> {
        match &self.source {
            Source::Current => Ok(None),
            Source::Cut(cut) if cut.is_whole() => Ok(Some(cut.id)),
            _ => {
                self.state.lock().needs_ring = true;
                Err(spoilt())
            }
        }
    }

    /// Has `parts` answered, as [`Router::cover`](crate::router::Router::cover) does. In a cut, none is
    /// ever missing.
    pub async fn cover<T, F>(
        &self,
        parts: Vec<Prefix>,
        preference: Preference,
        give_up: Duration,
        ask: impl Fn(Peer, Option<PinId>, Vec<Prefix>) -> F,
    ) -> Result<Coverage<T>, Error>
    where
        F: Future<Output = Result<(Vec<Prefix>, T), Failure>>,
    {
        self.whole_ring()?;
        let Some(cut) = self.cut() else {
            return self
                .views
                .router
                .cover(parts, give_up, |keeper, within| ask(keeper, None, within))
                .await;
        };
        // With everything in one pin, the parts need not be cut up.
        if preference == Preference::Own
            && let Some(pin) = cut.own_ring()
        {
            let me = &self.views.peers.me;
            match ask(me.clone(), Some(pin), parts.clone()).await {
                Ok((_, answer)) => {
                    return Ok(Coverage {
                        answers: vec![(me.id, answer)],
                        missing: Vec::new(),
                        rounds: 0,
                    });
                }
                Err(failure @ Failure::Refused(Refusal::Failed(_))) => return Err(failure.at(me)),
                Err(_) => {}
            }
        }
        let pieces: Vec<_> = parts.into_iter().flat_map(|part| cut.pieces(part)).collect();
        let ask = |node, pin, places: &[usize]| {
            let within: Vec<_> = places.iter().map(|&place| pieces[place]).collect();
            let count = within.len();
            let reply = ask(node, Some(pin), within);
            async move {
                let (covered, answer) = reply.await?;
                if covered.len() == count { Ok(answer) } else { Err(Failure::misfit()) }
            }
        };
        let preference = if cut.holds_every_shard() { preference } else { Preference::Keeper };
        let replies = cut.ask_holders(&pieces, preference, self.patience(give_up), ask).await;
        let answers: Vec<_> = self
            .noting_loss(replies)?
            .into_iter()
            .map(|reply| (reply.node, reply.answer))
            .collect();
        let rounds = answers.iter().any(|(node, _)| *node != self.views.peers.me.id).into();
        Ok(Coverage { answers, missing: Vec::new(), rounds })
    }

    /// Takes many small requests to their positions, as [`Router::scatter`](crate::router::Router::scatter)
    /// does.
    pub async fn scatter<T: Serialize, F>(
        &self,
        positions: &[Id],
        deadline: Duration,
        traffic: &mut Traffic,
        ask: impl Fn(Peer, Option<PinId>, &[usize]) -> F,
    ) -> Result<Vec<Option<T>>, Error>
    where
        F: Future<Output = Result<Vec<Option<T>>, Failure>>,
    {
        let Some(cut) = self.cut_with(positions) else {
            let ask = |keeper, places: &[usize]| ask(keeper, None, places);
            return self.views.router.scatter(positions, deadline, traffic, ask).await;
        };
        let parts: Vec<_> = positions.iter().map(|&position| Prefix::point(position)).collect();
        let ask = |node, pin, places: &[usize]| ask(node, Some(pin), places);
        let asked = cut.ask_holders(&parts, Preference::Own, self.patience(deadline), ask);
        let late = || {
            Error::unavailable(
                "a node that holds a part of the query's snapshot did not answer in time; run it again",
            )
        };
        let replies =
            self.noting_loss(self.views.env.before(deadline, asked).await.ok_or_else(late)?)?;
        traffic.rounds +=
            u64::from(replies.iter().any(|reply| reply.node != self.views.peers.me.id));
        let mut answers: Vec<_> = positions.iter().map(|_| None).collect();
        for reply in replies {
            traffic.nodes.insert(reply.node);
            traffic.bytes += codec::encoded_len(&reply.answer) as u64;
            if !matches!(reply.answer.first(), Some(Some(_))) {
                return Err(Failure::misfit().into());
            }
            for (place, answer) in reply.places.into_iter().zip(reply.answer) {
                answers[place] = answer;
            }
        }
        Ok(answers)
    }

    /// The records of as many of the first keys as fit one round. Each key comes with whether its value is
    /// wanted. A later key's answer may be left out.
    pub async fn read_some(
        &self,
        keys: &[(RecordKey, bool)],
        deadline: Duration,
        traffic: &mut Traffic,
    ) -> Result<Vec<Option<Option<Live>>>, Error> {
        let positions: Vec<_> = keys.iter().map(|(key, _)| key.position()).collect();
        let ask = |node, pin, places: &[usize]| {
            let bytes = share_of_batch(places.len(), keys.len());
            let keys = places.iter().map(|&place| keys[place].clone()).collect();
            async move {
                let List(records) =
                    self.views.peers.call(&node, ReadKeys { pin, keys, bytes }).await?;
                Ok(records)
            }
        };
        self.scatter(&positions, deadline, traffic, ask).await
    }

    /// The record of each key. This fails once their values exceed what a transaction may read.
    pub async fn read_all(
        &self,
        keys: &[(RecordKey, bool)],
        deadline: Duration,
        traffic: &mut Traffic,
    ) -> Result<Vec<Option<Live>>, Error> {
        let mut records = vec![None; keys.len()];
        let mut bytes = 0;
        loop {
            let open = (0..keys.len()).filter(|&place| records[place].is_none());
            let places: Vec<_> = open.take(limits::KEYS_IN_REQUEST).collect();
            if places.is_empty() {
                return Ok(records.into_iter().flatten().collect());
            }
            let asked: Vec<_> = places.iter().map(|&place| keys[place].clone()).collect();
            for (place, record) in
                places.into_iter().zip(self.read_some(&asked, deadline, traffic).await?)
            {
                bytes += record.iter().flatten().map(|live| live.value.len()).sum::<usize>();
                records[place] = record;
            }
            if bytes > limits::TXN_BYTES {
                return Err(reads_too_much());
            }
        }
    }

    /// The cut, if these positions are to be read in it. Once one read has strayed, all the later ones
    /// scout, so that a walk never meets an older node after a newer one.
    fn cut_with(&self, positions: &[Id]) -> Option<&Cut> {
        let cut = self.cut();
        if self.is_current() || cut.is_some_and(Cut::is_whole) {
            return cut;
        }
        let mut state = self.state.lock();
        state.touched.extend(positions.iter().map(|&position| Prefix::point(position)));
        state.keys_read += positions.len();
        state.has_strayed |=
            cut.is_some_and(|cut| !positions.iter().all(|&position| cut.has(position)));
        cut.filter(|_| !state.has_strayed)
    }

    /// A new cut comes sooner than a silent holder, as long as it can still take this one's place.
    fn patience(&self, give_up: Duration) -> Duration {
        if self.is_final() { give_up } else { Duration::ZERO }
    }

    fn noting_loss<T>(&self, outcome: Result<T, Unread>) -> Result<T, Error> {
        outcome.map_err(|unread| match unread {
            Unread::Failed(error) => error,
            Unread::Lost(cause) => {
                self.state.lock().is_lost = true;
                Error::unavailable(format!(
                    "the query lost a part of its snapshot ({cause}); run it again, or without a snapshot"
                ))
            }
        })
    }
}

/// The room for the answers to `asked` of `all` keys.
pub(crate) fn share_of_batch(asked: usize, all: usize) -> u32 {
    (limits::BATCH_BYTES * asked / all).max(MIN_ANSWER_BYTES) as u32
}

fn spoilt() -> Error {
    Error::unavailable("the query did not get a snapshot of all that it reads in time")
}

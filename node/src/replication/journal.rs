//! The watched keys that a keeper has written lately, and whom to ring at the next one.
//!
//! It is bounded, and a write never waits for it. A watcher that it cannot serve lists the shard.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use kruh_proto::{Id, Peer, RecordKey, Version, peer::Request, watch::PeerRequest};
use parking_lot::Mutex;

use super::term::Term;

/// Some seconds of the shard's share of a cluster's top speed.
const MOST_BYTES: usize = 256 << 10;
const ENTRY_OVERHEAD_BYTES: usize = 48;
/// Further watches are not rung, and find their news when they next ask all shards.
const MOST_TOPICS: usize = 4096;
const MOST_BELLS: usize = 4096;
/// A watcher that keeps up asks several times within this.
const IDLE: Duration = Duration::from_secs(15);

/// A watch at the node that waits for it.
type Bell = (Id, u64);

struct Topic {
    /// The counter after which its keys were noted.
    since: u64,
    asked_at: Duration,
    /// Each is rung once. They have their node, and when they were hung up.
    bells: BTreeMap<Bell, (Peer, Duration)>,
}

#[derive(Default)]
struct State {
    counter: u64,
    /// By what their keys start with.
    topics: BTreeMap<Bytes, Topic>,
    bells: usize,
    written: VecDeque<(u64, RecordKey)>,
    bytes: usize,
    /// The counter of the last write that was dropped for room.
    dropped: u64,
}

pub(crate) struct Journal {
    term: Arc<Term>,
    state: Mutex<State>,
}

/// What a keeper had stamped at one moment.
pub(crate) struct Excerpt {
    pub last: Version,
    /// The topic's keys since the version that was asked for, if the journal reaches back to that.
    pub written: Option<Vec<(Version, RecordKey)>>,
}

impl Journal {
    pub(super) fn new(term: Arc<Term>) -> Self {
        Self { term, state: Mutex::default() }
    }

    pub(super) fn note(&self, counter: u64, key: &RecordKey) {
        let mut state = self.state.lock();
        state.counter = counter;
        let (mut rest, mut is_watched) = (&key.bytes()[..], false);
        while let Some((start, topic)) = (state.topics)
            .range_mut::<[u8], _>((Bound::Unbounded, Bound::Included(rest)))
            .next_back()
        {
            let shared = start.iter().zip(rest).take_while(|(left, right)| left == right).count();
            if shared < start.len() {
                rest = &rest[..shared];
                continue;
            }
            (rest, is_watched) = (&rest[..shared - 1], true);
            let bells = std::mem::take(&mut topic.bells);
            state.bells -= bells.len();
            self.ring(bells);
        }
        if is_watched {
            state.append(key);
        }
    }

    /// Also hangs up a bell, to be rung at the topic's next write or the end of the term.
    pub fn excerpt(
        &self,
        start: &Bytes,
        since: Option<Version>,
        (gateway, watch): (&Peer, u64),
    ) -> Excerpt {
        let (state, now, epoch) = (&mut *self.state.lock(), self.term.env.now(), self.term.epoch());
        if state.topics.len() < MOST_TOPICS {
            let new = Topic { since: state.counter, asked_at: now, bells: BTreeMap::new() };
            state.topics.entry(start.clone()).or_insert(new);
        }
        let mut reaches = state.counter;
        if let Some(topic) = state.topics.get_mut(start) {
            (topic.asked_at, reaches) = (now, topic.since.max(state.dropped));
            if state.bells < MOST_BELLS {
                let before = topic.bells.insert((gateway.id, watch), (gateway.clone(), now));
                state.bells += usize::from(before.is_none());
            }
        }
        let since =
            since.map(Version::parts).filter(|since| since.0 == epoch && since.1 >= reaches);
        let written = since.map(|(_, since)| {
            let first = state.written.partition_point(|(counter, _)| *counter <= since);
            (state.written.range(first..))
                .filter(|(_, key)| key.bytes().starts_with(start))
                .map(|(counter, key)| (Version::new(epoch, *counter), key.clone()))
                .collect()
        });
        Excerpt { last: Version::new(epoch, state.counter), written }
    }

    pub(super) fn forget_idle(&self) {
        let (state, now) = (&mut *self.state.lock(), self.term.env.now());
        state.topics.retain(|_, topic| {
            topic.bells.retain(|_, (_, hung_at)| now < *hung_at + IDLE);
            now < topic.asked_at + IDLE
        });
        state.bells = state.topics.values().map(|topic| topic.bells.len()).sum();
        if state.topics.is_empty() {
            (state.written, state.bytes) = Default::default();
        }
    }

    /// The term is over, so the watchers had better find the next keeper.
    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        let topics = std::mem::take(&mut state.topics);
        *state = State { counter: state.counter, ..State::default() };
        self.ring(topics.into_values().flat_map(|topic| topic.bells));
    }

    fn ring(&self, bells: impl IntoIterator<Item = (Bell, (Peer, Duration))>) {
        let mut by_node = BTreeMap::new();
        for ((node, watch), (peer, _)) in bells {
            by_node.entry(node).or_insert((peer, Vec::new())).1.push(watch);
        }
        for (peer, watches) in by_node.into_values() {
            let ring = PeerRequest::Ring { shard: self.term.shard.id.prefix, watches };
            self.term.overlay.tell(&peer, Request::Watch(ring));
        }
    }
}

impl State {
    fn append(&mut self, key: &RecordKey) {
        let size = |key: &RecordKey| ENTRY_OVERHEAD_BYTES + key.bytes().len();
        self.bytes += size(key);
        self.written.push_back((self.counter, key.clone()));
        while self.bytes > MOST_BYTES
            && let Some((counter, key)) = self.written.pop_front()
        {
            (self.dropped, self.bytes) = (counter, self.bytes - size(&key));
        }
    }
}

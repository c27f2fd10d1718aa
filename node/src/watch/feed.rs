//! The change feed of each shard that this node keeps: the watched keys that were written lately,
//! and whom to notify at the next write.
//!
//! A feed is bounded, and a write never waits for it. A watcher whose cursor is older than the feed
//! gets a listing of the shard.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use kruh_messages::{Record, TermId, watch::Notify};
use kruh_proto::{Epoch, Id, Peer, Prefix, RecordKey, Version};
use parking_lot::Mutex;

use crate::{
    peers::Peers,
    platform::Env,
    replication::{Keeper, ShardObserver},
};

/// A feed holds some seconds of a shard's share of a cluster's top speed.
const MAX_BYTES: usize = 256 << 10;
const ENTRY_OVERHEAD_BYTES: usize = 48;
/// Further watches are not notified, and find their news when they next ask all shards.
const MAX_TOPICS: usize = 4096;
const MAX_SUBSCRIPTIONS: usize = 4096;
/// A watcher that keeps up asks several times within this.
const IDLE: Duration = Duration::from_secs(15);
const CLEANING_INTERVAL: Duration = Duration::from_secs(1);

/// The subscriptions of watches, by the node that waits and the watch. Each is notified once.
type Subscriptions = BTreeMap<(Id, u64), Subscription>;

struct Subscription {
    subscriber: Peer,
    made_at: Duration,
}

struct Topic {
    /// The counter after which the topic's keys were noted.
    since: u64,
    asked_at: Duration,
    subscriptions: Subscriptions,
}

/// The feed of one keeper's term.
#[derive(Default)]
struct Feed {
    /// The counter of the last write.
    counter: u64,
    /// The topics, by what their keys start with.
    topics: BTreeMap<Bytes, Topic>,
    subscriptions: usize,
    written: VecDeque<(u64, RecordKey)>,
    bytes: usize,
    /// The counter of the last write that was dropped for room.
    dropped: u64,
}

/// What a keeper had stamped at one moment.
pub(crate) struct Excerpt {
    pub last: Version,
    /// The topic's keys since the version that was asked for, if the feed reaches back to that.
    pub written: Option<Vec<(Version, RecordKey)>>,
}

pub(crate) struct ChangeFeeds {
    env: Env,
    peers: Arc<Peers>,
    feeds: Mutex<BTreeMap<TermId, Feed>>,
}

impl ChangeFeeds {
    pub fn new(env: Env, peers: Arc<Peers>) -> Self {
        Self { env, peers, feeds: Mutex::default() }
    }

    /// Reads the feed for the keys that begin with `start`. This also subscribes the watch to the
    /// next write of such a key, or the end of the term.
    pub fn excerpt(
        &self,
        keeper: &Keeper,
        start: &Bytes,
        since: Option<Version>,
        subscriber: &Peer,
        watch: u64,
    ) -> Excerpt {
        let now = self.env.now();
        let epoch = keeper.epoch();
        let mut feeds = self.feeds.lock();
        if keeper.is_over() {
            // A feed made now would never be removed, and this keeper cannot confirm any answer.
            return Excerpt { last: Version::new(epoch, 0), written: None };
        }
        let feed = feeds.entry(keeper.term_id()).or_default();
        if feed.topics.len() < MAX_TOPICS {
            let new = Topic { since: feed.counter, asked_at: now, subscriptions: BTreeMap::new() };
            feed.topics.entry(start.clone()).or_insert(new);
        }
        // The feed has every write to the topic after this counter.
        let mut complete_since = feed.counter;
        if let Some(topic) = feed.topics.get_mut(start) {
            topic.asked_at = now;
            complete_since = topic.since.max(feed.dropped);
            if feed.subscriptions < MAX_SUBSCRIPTIONS {
                let subscription = Subscription { subscriber: subscriber.clone(), made_at: now };
                if topic.subscriptions.insert((subscriber.id, watch), subscription).is_none() {
                    feed.subscriptions += 1;
                }
            }
        }
        let written = match since.map(Version::parts) {
            Some((known_epoch, counter)) if known_epoch == epoch && counter >= complete_since => {
                Some(feed.written_since(epoch, counter, start))
            }
            _ => None,
        };
        Excerpt { last: Version::new(epoch, feed.counter), written }
    }

    pub async fn keep_forgetting_idle_topics(self: Arc<Self>) {
        loop {
            self.env.tick(CLEANING_INTERVAL).await;
            for feed in self.feeds.lock().values_mut() {
                feed.forget_idle(self.env.now());
            }
        }
    }

    fn notify(&self, shard: Prefix, subscriptions: Subscriptions) {
        let mut by_node = BTreeMap::new();
        for ((node, watch), subscription) in subscriptions {
            let (_, watches) = by_node.entry(node).or_insert((subscription.subscriber, Vec::new()));
            watches.push(watch);
        }
        for (subscriber, watches) in by_node.into_values() {
            self.peers.tell(&subscriber, Notify { shard, watches });
        }
    }
}

impl ShardObserver for ChangeFeeds {
    fn stamped(&self, term: TermId, records: &[(RecordKey, Record)], counter: u64) {
        let mut feeds = self.feeds.lock();
        let feed = feeds.entry(term).or_default();
        let mut due = Subscriptions::new();
        // A transaction's write got its version earlier, so versions do not give the feed's order.
        for (counter, (key, _)) in (counter + 1 - records.len() as u64..).zip(records) {
            feed.note(counter, key, &mut due);
        }
        self.notify(term.shard.prefix, due);
    }

    /// Notifies all subscribers, so that they look for the next keeper.
    fn term_ended(&self, term: TermId) {
        let Some(feed) = self.feeds.lock().remove(&term) else { return };
        let all = feed.topics.into_values().flat_map(|topic| topic.subscriptions);
        self.notify(term.shard.prefix, all.collect());
    }
}

impl Feed {
    /// Notes a write, and moves the subscriptions to its topics into `due`.
    fn note(&mut self, counter: u64, key: &RecordKey, due: &mut Subscriptions) {
        self.counter = counter;
        let mut is_watched = false;
        // Each turn finds the last topic at or before `rest`, which shrinks until no prefix is
        // left.
        let mut rest = &key.bytes()[..];
        while let Some((start, topic)) =
            self.topics.range_mut::<[u8], _>((Bound::Unbounded, Bound::Included(rest))).next_back()
        {
            let shared = start.iter().zip(rest).take_while(|(left, right)| left == right).count();
            if shared < start.len() {
                rest = &rest[..shared];
                continue;
            }
            rest = &rest[..shared - 1];
            is_watched = true;
            self.subscriptions -= topic.subscriptions.len();
            due.extend(std::mem::take(&mut topic.subscriptions));
        }
        if is_watched {
            self.append(key);
        }
    }

    fn append(&mut self, key: &RecordKey) {
        let size = |key: &RecordKey| ENTRY_OVERHEAD_BYTES + key.bytes().len();
        self.bytes += size(key);
        self.written.push_back((self.counter, key.detached()));
        while self.bytes > MAX_BYTES
            && let Some((counter, key)) = self.written.pop_front()
        {
            self.dropped = counter;
            self.bytes -= size(&key);
        }
    }

    fn written_since(&self, epoch: Epoch, since: u64, start: &Bytes) -> Vec<(Version, RecordKey)> {
        let first = self.written.partition_point(|(counter, _)| *counter <= since);
        let of_topic =
            self.written.range(first..).filter(|(_, key)| key.bytes().starts_with(start));
        of_topic.map(|(counter, key)| (Version::new(epoch, *counter), key.clone())).collect()
    }

    fn forget_idle(&mut self, now: Duration) {
        self.topics.retain(|_, topic| now < topic.asked_at + IDLE);
        self.subscriptions = 0;
        for topic in self.topics.values_mut() {
            topic.subscriptions.retain(|_, subscription| now < subscription.made_at + IDLE);
            self.subscriptions += topic.subscriptions.len();
        }
        if self.topics.is_empty() {
            self.written = VecDeque::new();
            self.bytes = 0;
        }
    }
}

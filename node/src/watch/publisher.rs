//! A keeper's answer to a watcher's cursors: from its change feed if that reaches back far enough,
//! or else from a listing of the shard. Either way it gives current records, all of them chosen.

use std::{collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;
use futures::future::join_all;
use kruh_messages::{Stamp, watch::FetchUpdates};
use kruh_proto::{
    Error, Id, KeyRange, Live, RecordKey, Version, limits,
    watch::{Cursor, Entry, Listing, State, Topic, Update},
};
use tokio::sync::Semaphore;

use super::feed::{ChangeFeeds, Excerpt};
use crate::{
    platform::{Env, Failure},
    replication::Replicas,
    storage::Snapshot,
};

/// A topic within this bound is read by key, which spares a pass over the shards' other keys.
const SMALL_TOPIC_KEYS: usize = 4096;

/// An answer ends after this many stamps even if none was the topic's.
const MAX_STAMPS: usize = 100_000;

type Stamps<'a> = Box<dyn Iterator<Item = io::Result<(Id, RecordKey, Stamp)>> + 'a>;

/// Bounds the memory for answers: one write can wake every watch, and each may read a value of the
/// largest size.
const CONCURRENT_READS: usize = 2;

pub(crate) struct Publisher {
    env: Env,
    replicas: Arc<Replicas>,
    feeds: Arc<ChangeFeeds>,
    reading: Semaphore,
}

impl Publisher {
    pub fn new(env: Env, replicas: Arc<Replicas>, feeds: Arc<ChangeFeeds>) -> Self {
        Self { env, replicas, feeds, reading: Semaphore::new(CONCURRENT_READS) }
    }

    pub async fn updates(&self, from: Id, fetch: FetchUpdates) -> Result<Vec<Update>, Failure> {
        let FetchUpdates { subscriber, poll, bytes } = fetch;
        if subscriber.id != from {
            return Err(Error::invalid("a node can subscribe only itself").into());
        }
        poll.check()?;
        let parts: Vec<_> = poll.cursors.iter().map(|cursor| cursor.part).collect();
        let start = poll.topic.qualified();
        let mut passes = Vec::new();
        for (keeper, part) in self.replicas.keepers_within(&parts) {
            let Some(cursor) = poll.cursor(part) else { continue };
            // A watch begins with the current records, which include those of every commit so far.
            let is_beginning = cursor.known.is_none() && cursor.listing.is_none();
            let gates = if is_beginning { keeper.drafts.gates(&start) } else { Vec::new() };
            passes.push(async move {
                let has_passed = gates.is_empty() || keeper.pass(gates).await.is_ok();
                has_passed.then_some((keeper, cursor))
            });
        }
        let mut keepers: Vec<_> = join_all(passes).await.into_iter().flatten().collect();
        // A busy shard must not always use up the room.
        self.env.rotate(&mut keepers);
        let mut kept = Vec::new();
        let mut deferred_updates = Vec::new();
        let mut excerpted = 0;
        for (keeper, cursor) in keepers {
            if excerpted >= MAX_STAMPS {
                deferred_updates.push(deferred(cursor));
                continue;
            }
            let since = if cursor.listing.is_none() { cursor.known } else { None };
            let excerpt = self.feeds.excerpt(&keeper, &start, since, &subscriber, poll.watch);
            excerpted += excerpt.written.as_ref().map_or(0, Vec::len);
            kept.push((keeper, cursor, excerpt));
        }
        // The snapshot must have all that the excerpts name, and nothing that is not chosen.
        let mut stored = Vec::new();
        for (keeper, cursor, excerpt) in kept {
            if keeper.until_chosen().await.is_ok() {
                stored.push((keeper, cursor, excerpt));
            }
        }
        let snapshot = self.replicas.own_snapshot();
        let mut current = Vec::new();
        let confirmations: Vec<_> =
            stored.iter().map(|(keeper, ..)| keeper.confirm_snapshot(&snapshot)).collect();
        for (confirmed, (_, cursor, excerpt)) in confirmations.into_iter().zip(stored) {
            if confirmed.await.is_ok() {
                current.push((cursor, excerpt));
            }
        }

        let is_idle =
            current.iter().all(|(_, excerpt)| excerpt.written.as_ref().is_some_and(Vec::is_empty));
        let bytes_left = (bytes as usize).clamp(1, limits::BATCH_BYTES);
        let mut reader = UpdateReader {
            snapshot,
            topic: poll.topic,
            start,
            bytes_left,
            stamps_left: MAX_STAMPS,
            lists_deletes: current.iter().any(|(cursor, _)| cursor.known.is_some()),
            small_topic: None,
        };
        let read = move || {
            let mut updates = Vec::new();
            for (cursor, excerpt) in current {
                updates.push(reader.update(cursor, excerpt)?);
            }
            updates.extend(deferred_updates);
            io::Result::Ok(updates)
        };
        if is_idle {
            return Ok(read()?);
        }
        let _turn = self.reading.acquire().await.map_err(Failure::unavailable)?;
        Ok(self.env.blocking(read).await?)
    }
}

/// An update without news, which has the watcher ask again at once.
fn deferred(cursor: Cursor) -> Update {
    Update { next: Cursor { is_behind: true, ..cursor }, listed: None, entries: Vec::new() }
}

struct UpdateReader {
    snapshot: Snapshot,
    topic: Topic,
    /// What the topic's keys start with.
    start: Bytes,
    bytes_left: usize,
    stamps_left: usize,
    /// Only a watcher that knows some keys needs to hear of tombstones.
    lists_deletes: bool,
    /// All the keys of the topic, by position. This is `None` until a listing needs it, and
    /// `Some(None)` if the topic is not small.
    small_topic: Option<Option<Vec<(u64, RecordKey)>>>,
}

impl UpdateReader {
    fn update(&mut self, cursor: Cursor, excerpt: Excerpt) -> io::Result<Update> {
        match excerpt.written {
            Some(written) => self.replay(cursor, written, excerpt.last),
            None if self.bytes_left == 0 || self.stamps_left == 0 => Ok(deferred(cursor)),
            None => self.list(cursor, excerpt.last),
        }
    }

    fn replay(
        &mut self,
        mut next: Cursor,
        written: Vec<(Version, RecordKey)>,
        last: Version,
    ) -> io::Result<Update> {
        let mut entries = Vec::new();
        let mut last_versions: BTreeMap<_, _> =
            written.iter().map(|(version, key)| (key, *version)).collect();
        for (version, key) in &written {
            if self.bytes_left == 0 {
                return Ok(Update { entries, ..deferred(next) });
            }
            if let Some(last_version) = last_versions.remove(key)
                && next.part.contains(key.position())
            {
                // A key that was written and has no record was deleted, and its tombstone is purged.
                let entry = self.read(key)?.or_else(|| entry(key, last_version, State::Deleted));
                self.bytes_left =
                    self.bytes_left.saturating_sub(entry.as_ref().map_or(0, Entry::size));
                entries.extend(entry);
            }
            next.known = Some(*version);
        }
        let next = Cursor { known: Some(last), is_behind: false, wants_values: false, ..next };
        Ok(Update { next, listed: None, entries })
    }

    fn list(&mut self, cursor: Cursor, last: Version) -> io::Result<Update> {
        if self.small_topic.is_none() {
            self.small_topic = Some(self.keys_if_few()?);
        }
        let span = cursor.part.span();
        let mut entries = Vec::new();
        let Listing { began, next } = cursor.listing.unwrap_or(Listing { began: last, next: 0 });
        let first = next.max(*span.start());
        let mut previous = None;
        let mut rest = None;
        let mut bytes_left = self.bytes_left;
        let mut stamps_left = self.stamps_left;
        for stamp in self.stamps(first, *span.end()) {
            let (position, key, stamp) = stamp?;
            // A page ends only between positions, since the next page starts at one.
            if (bytes_left == 0 || stamps_left == 0) && previous != Some(position.top()) {
                rest = Some(position.top());
                break;
            }
            previous = Some(position.top());
            stamps_left = stamps_left.saturating_sub(1);
            let entry = self.listed(&cursor, &key, stamp)?;
            bytes_left = bytes_left.saturating_sub(entry.as_ref().map_or(0, Entry::size));
            entries.extend(entry);
        }
        self.bytes_left = bytes_left;
        self.stamps_left = stamps_left;
        let (known, listing) = match rest {
            Some(next) => (cursor.known, Some(Listing { began, next })),
            None => (Some(began), None),
        };
        let is_behind = rest.is_some() || began != last;
        let next = Cursor { part: cursor.part, known, listing, wants_values: false, is_behind };
        let last_listed = rest.map_or(*span.end(), |next_page| next_page - 1);
        Ok(Update { next, listed: Some((first, last_listed)), entries })
    }

    /// What a listing says of a key. A listing names only the deletes since the cursor.
    fn listed(&self, cursor: &Cursor, key: &RecordKey, stamp: Stamp) -> io::Result<Option<Entry>> {
        let version = stamp.rank.version;
        let is_new = cursor.known.map(|known| version > known);
        match (stamp.value_bytes, is_new) {
            _ if !key.bytes().starts_with(&self.start) => Ok(None),
            (None, Some(true)) => Ok(entry(key, version, State::Deleted)),
            (None, _) => Ok(None),
            (Some(_), Some(false)) if !cursor.wants_values => Ok(entry(key, version, State::Known)),
            (Some(_), _) => self.read(key),
        }
    }

    fn read(&self, key: &RecordKey) -> io::Result<Option<Entry>> {
        let Some(record) = self.snapshot.record(key)? else { return Ok(None) };
        let version = record.rank.version;
        let state = match record.into_live() {
            Some(Live { value, expires_ms, .. }) => State::Value { value, expires_ms },
            None => State::Deleted,
        };
        Ok(entry(key, version, state))
    }

    /// The stamps between two positions, with at least those of the topic.
    fn stamps(&self, first: u64, last: u64) -> Stamps<'_> {
        let Some(Some(keys)) = &self.small_topic else {
            return Box::new(self.snapshot.stamps(first..=last, None));
        };
        let within = keys.iter().filter(move |(position, _)| (first..=last).contains(position));
        Box::new(within.filter_map(|(position, key)| {
            let placed = |stamp| (Id::from_top(*position), key.clone(), stamp);
            self.snapshot.stamp(key).map(|stamp| stamp.map(placed)).transpose()
        }))
    }

    fn keys_if_few(&self) -> io::Result<Option<Vec<(u64, RecordKey)>>> {
        let Topic { table, prefix } = &self.topic;
        let mut range = KeyRange::default();
        if let Some(prefix) = prefix {
            range.keep_prefix(prefix.bytes());
        }
        let range = Snapshot::keys_of(table, &range);
        let mut keys = Vec::new();
        for entry in self.snapshot.live_keys(range.clone()).take(SMALL_TOPIC_KEYS + 1) {
            let (position, key) = entry?;
            keys.push((position.top(), key));
        }
        if self.lists_deletes {
            for key in self.snapshot.deleted_keys(range).take(SMALL_TOPIC_KEYS + 1) {
                let key = key?;
                keys.push((key.position().top(), key));
            }
        }
        if keys.len() > SMALL_TOPIC_KEYS {
            return Ok(None);
        }
        keys.sort();
        Ok(Some(keys))
    }
}

fn entry(key: &RecordKey, version: Version, state: State) -> Option<Entry> {
    let (_, users_key) = key.split()?;
    Some(Entry { key: users_key.try_into().ok()?, version, state })
}

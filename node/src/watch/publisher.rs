//! A keeper's answer to a watcher's cursors: from its change feed if that reaches back far enough, or
//! else from a listing of the shard. Either way it gives current records, all of them chosen.

use std::{collections::BTreeSet, io, sync::Arc};

use bytes::Bytes;
use kruh_messages::{Record, Stamp, watch::FetchUpdates};
use kruh_proto::{
    Error, Id, Key, KeyRange, Live, RecordKey, Version, limits,
    watch::{Cursor, Entry, Listing, State, Topic, Update},
};
use tokio::sync::Semaphore;

use super::feed::{ChangeFeeds, Excerpt};
use crate::{
    platform::{Env, Failure},
    replication::Replicas,
    storage::Snapshot,
};

/// A topic within these is read by key, which spares a pass over the shards' other keys.
const SMALL_TOPIC_KEYS: usize = 4096;
const SMALL_TOPIC_BYTES: usize = 16 << 20;
/// An answer ends after this many stamps even if none was the topic's.
const MAX_STEPS: usize = 100_000;

type Stamps<'a> = Box<dyn Iterator<Item = io::Result<(Id, RecordKey, Stamp)>> + 'a>;

/// One write can wake every watch, and each may read a largest value.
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
        let mut keepers = self.replicas.keepers_within(&parts);
        // A busy shard must not always use up the room.
        self.env.rotate(&mut keepers);
        let (mut kept, mut updates, mut excerpted) = (Vec::new(), Vec::new(), 0);
        for (keeper, part) in keepers {
            let Some(cursor) = poll.cursor(part) else { continue };
            if excerpted >= MAX_STEPS {
                updates.push(put_off(cursor));
                continue;
            }
            let since = cursor.known.filter(|_| cursor.listing.is_none());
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
        let (snapshot, mut current) = (self.replicas.own_snapshot(), Vec::new());
        let confirmations: Vec<_> =
            stored.iter().map(|(keeper, ..)| keeper.confirm_snapshot(&snapshot)).collect();
        for (confirmed, (_, cursor, excerpt)) in confirmations.into_iter().zip(stored) {
            if confirmed.await.is_ok() {
                current.push((cursor, excerpt));
            }
        }

        let is_idle = current.iter().all(|(_, it)| it.written.as_ref().is_some_and(Vec::is_empty));
        let room = (bytes as usize).clamp(1, limits::BATCH_BYTES);
        let mut reader = UpdateReader {
            snapshot,
            topic: poll.topic,
            start,
            room,
            steps: MAX_STEPS,
            small: None,
        };
        let read = move || {
            let read = current.into_iter().map(|(cursor, it)| reader.update(cursor, it));
            read.chain(updates.into_iter().map(Ok)).collect::<io::Result<_>>()
        };
        if is_idle {
            return Ok(read()?);
        }
        let _turn = self.reading.acquire().await.map_err(Failure::unavailable)?;
        Ok(self.env.blocking(read).await?)
    }
}

fn put_off(cursor: Cursor) -> Update {
    Update { next: Cursor { is_behind: true, ..cursor }, listed: None, entries: Vec::new() }
}

struct UpdateReader {
    snapshot: Snapshot,
    topic: Topic,
    /// What the topic's keys start with.
    start: Bytes,
    room: usize,
    steps: usize,
    /// Once it has been looked for: all keys of a small topic, by position.
    small: Option<Option<Vec<(u64, RecordKey)>>>,
}

impl UpdateReader {
    fn update(&mut self, cursor: Cursor, excerpt: Excerpt) -> io::Result<Update> {
        match excerpt.written {
            Some(written) => self.replay(cursor, written, excerpt.last),
            None if self.room == 0 || self.steps == 0 => Ok(put_off(cursor)),
            None => self.list(cursor, excerpt.last),
        }
    }

    fn replay(
        &mut self,
        mut next: Cursor,
        written: Vec<(Version, RecordKey)>,
        last: Version,
    ) -> io::Result<Update> {
        let (mut entries, mut seen) = (Vec::new(), BTreeSet::new());
        for (version, key) in written {
            if self.room == 0 {
                return Ok(Update { entries, ..put_off(next) });
            }
            if next.part.contains(key.position()) && seen.insert(key.clone()) {
                let entry = self.read(&key)?;
                self.room = self.room.saturating_sub(entry.as_ref().map_or(0, Entry::size));
                entries.extend(entry);
            }
            next.known = Some(version);
        }
        let next = Cursor { known: Some(last), is_behind: false, wants_values: false, ..next };
        Ok(Update { next, listed: None, entries })
    }

    fn list(&mut self, cursor: Cursor, last: Version) -> io::Result<Update> {
        if self.small.is_none() {
            self.small = Some(self.keys_if_few()?);
        }
        let (span, mut entries) = (cursor.part.span(), Vec::new());
        let Listing { began, next } = cursor.listing.unwrap_or(Listing { began: last, next: 0 });
        let (first, mut previous, mut rest) = (next.max(*span.start()), None, None);
        let (mut room, mut steps) = (self.room, self.steps);
        for stamp in self.stamps(first, *span.end()) {
            let (position, key, stamp) = stamp?;
            if (room == 0 || steps == 0) && previous != Some(position.top()) {
                rest = Some(position.top());
                break;
            }
            (previous, steps) = (Some(position.top()), steps.saturating_sub(1));
            let entry = self.listed(&cursor, &key, stamp)?;
            room = room.saturating_sub(entry.as_ref().map_or(0, Entry::size));
            entries.extend(entry);
        }
        (self.room, self.steps) = (room, steps);
        let (known, listing) = match rest {
            Some(next) => (cursor.known, Some(Listing { began, next })),
            None => (Some(began), None),
        };
        let is_behind = rest.is_some() || began != last;
        let next = Cursor { part: cursor.part, known, listing, wants_values: false, is_behind };
        Ok(Update { next, listed: Some((first, rest.map_or(*span.end(), |it| it - 1))), entries })
    }

    /// What a listing says of a key. Of the deletes, it names only those since the cursor.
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
        let with_state = |record: Record| {
            let version = record.rank.version;
            let value = |Live { value, expires_ms, .. }| State::Value { value, expires_ms };
            entry(key, version, record.into_live().map_or(State::Deleted, value))
        };
        Ok(self.snapshot.record(key)?.and_then(with_state))
    }

    /// The stamps between two positions, with at least those of the topic.
    fn stamps(&self, first: u64, last: u64) -> Stamps<'_> {
        let Some(Some(keys)) = &self.small else {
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
        let mut keys = Vec::new();
        let mut bytes = 0;
        for scanned in self.snapshot.scan(table, &range, false) {
            let scanned = scanned?;
            bytes += scanned.stored_bytes();
            if keys.len() == SMALL_TOPIC_KEYS || bytes > SMALL_TOPIC_BYTES {
                return Ok(None);
            }
            let key = Key::new(scanned.key()).map(|key| RecordKey::new(table, &key));
            keys.extend(key.map(|key| (key.position().top(), key)));
        }
        keys.sort();
        Ok(Some(keys))
    }
}

fn entry(key: &RecordKey, version: Version, state: State) -> Option<Entry> {
    Some(Entry { key: key.split()?.1.try_into().ok()?, version, state })
}

//! Following a table's changes.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use kruh_proto::{
    client::{Answer, Operation},
    watch::{Change, Follower, Topic},
};
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

use crate::{
    Bytes, Error, ErrorKind, Record, Table, Version,
    session::{Session, unexpected_answer},
};

const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// What a [`Watch`] reports.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The key has this value.
    Put(Record),
    /// The key was deleted, or has expired.
    #[non_exhaustive]
    Delete {
        /// The key, which the watch may never have seen with a value.
        key: Bytes,
        /// The delete's version: above the key's earlier versions, and below its later ones.
        version: Version,
    },
    /// All the records that there were when the watch began have been reported. This event comes
    /// once.
    CaughtUp,
}

/// The current records under a prefix, and then their changes.
///
/// Each key's events come in the order of their versions. A value that was overwritten may be
/// skipped, but never the last one. Different keys come in no particular order. Only a
/// [recovery](crate::Client::recover) can take a key back to an older version.
///
/// A watch holds each watched key, without its value, in memory. The watch asks for changes only in
/// [`Self::next`], and catches up however late that is called.
#[derive(Debug)]
#[must_use = "a watch runs only when its events are read"]
pub struct Watch {
    session: Arc<Session>,
    follower: Follower,
    ready: VecDeque<Event>,
    /// The poll in flight. The task outlives a call that is dropped, since the node would give its
    /// news to nobody else.
    polling: Option<JoinHandle<Result<Answer, Error>>>,
    has_connected: bool,
    /// Since when some shard has been out of reach.
    unreachable_since: Option<Instant>,
}

impl Table {
    /// Watches the keys that start with `prefix`, or the whole table if that is empty.
    pub fn watch(&self, prefix: impl AsRef<[u8]>) -> Result<Watch, Error> {
        let topic = Topic::new(self.name.clone(), prefix.as_ref())?;
        Ok(Watch {
            session: self.session.clone(),
            follower: Follower::new(RandomState::new().hash_one(()), topic),
            ready: VecDeque::new(),
            polling: None,
            has_connected: false,
            unreachable_since: None,
        })
    }
}

impl Watch {
    /// Waits for the next event, and fails once a shard has been out of reach for the client's
    /// timeout. Nothing is lost if it fails or is dropped: the next call goes on from there.
    pub async fn next(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return Ok(event);
            }
            let obstacle = match self.poll().await {
                Ok(obstacle) => obstacle,
                Err(error) if error.kind() == ErrorKind::Unavailable && self.has_connected => {
                    Some(error)
                }
                Err(error) => return Err(error),
            };
            let Some(obstacle) = obstacle else {
                self.unreachable_since = None;
                continue;
            };
            let since = self.unreachable_since.get_or_insert_with(Instant::now);
            if self.ready.is_empty() && since.elapsed() >= self.session.timeout {
                self.unreachable_since = None;
                return Err(obstacle);
            }
        }
    }

    /// Whether [`Self::next`] would return at once.
    pub fn is_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Polls once, and queues the events. Returns why some shard could not be asked, if any.
    async fn poll(&mut self) -> Result<Option<Error>, Error> {
        let polling = self.polling.get_or_insert_with(|| {
            let session = self.session.clone();
            let poll = self.follower.poll();
            tokio::spawn(async move {
                let answer = session.request(Operation::Watch(poll), None).await;
                if answer.is_err() {
                    sleep(RETRY_PAUSE).await;
                }
                answer
            })
        });
        let answer = polling.await;
        self.polling = None;
        let Answer::News(news) = answer.map_err(Error::unavailable)?? else {
            return Err(unexpected_answer());
        };
        let was_behind = !self.follower.has_caught_up();
        let changes = self.follower.take(news.updates);
        self.ready.extend(changes.into_iter().map(|change| match change {
            Change::Put(key, live) => Event::Put(Record::new(key.bytes().clone(), live)),
            Change::Delete(key, version) => Event::Delete { key: key.bytes().clone(), version },
        }));
        if was_behind && self.follower.has_caught_up() {
            self.ready.push_back(Event::CaughtUp);
        }
        self.has_connected = true;
        Ok(news.obstacle)
    }
}

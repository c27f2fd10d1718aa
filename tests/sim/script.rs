//! Verbs for stories that decide the fate of single messages.

use std::sync::Arc;

use kruh_messages::{
    Request, Response,
    replication::{CopyId, GetBuckets, ListStamps},
};
use kruh_proto::ErrorKind;
use parking_lot::Mutex;

use crate::{network::Fate, world::World};

/// The kinds of request that stories tell apart.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Overlay,
    PreVote,
    Promise,
    Digest,
    Compare,
    Accept,
    Purge,
    Confirm,
    Pin,
    EndHold,
    Lock,
    LockTable,
    Resolve,
    AskVerdict,
    /// Of one key, current or stale.
    Read,
    Scan,
    Open,
    Stage,
    Install,
    Retire,
    Rebuild,
    /// Tells or asks where a shard is.
    Pointer,
    /// Reads or changes nodes of an index.
    Steps,
    Register,
    /// Tells a watch of news.
    Notify,
    Other,
}

impl Kind {
    pub fn of(request: &Request) -> Self {
        match request {
            Request::Heartbeat(_)
            | Request::Admit(_)
            | Request::GetLeaves(_)
            | Request::GetRows(_)
            | Request::Route(_) => Self::Overlay,
            Request::PreVote(_) => Self::PreVote,
            Request::Promise(_) => Self::Promise,
            Request::GetDigest(_) => Self::Digest,
            Request::GetBuckets(GetBuckets(CopyId::Replica(_)))
            | Request::ListStamps(ListStamps { copy: CopyId::Replica(_), .. }) => Self::Compare,
            Request::Propose(_) => Self::Accept,
            Request::Purge(_) => Self::Purge,
            Request::Confirm(_) => Self::Confirm,
            Request::PinShards(_) => Self::Pin,
            Request::EndHold(_) => Self::EndHold,
            Request::LockKeys(_) => Self::Lock,
            Request::LockTable(_) => Self::LockTable,
            Request::Resolve(_) => Self::Resolve,
            Request::AskVerdict(_) => Self::AskVerdict,
            Request::Read(_) | Request::ReadStale(_) => Self::Read,
            Request::RunTask(_) => Self::Scan,
            Request::OpenTransfer(_) => Self::Open,
            Request::Stage(_) => Self::Stage,
            Request::Install(_) => Self::Install,
            Request::Retire(_) => Self::Retire,
            Request::Rebuild(_) => Self::Rebuild,
            Request::FindPointer(_) | Request::Announce(_) => Self::Pointer,
            Request::TrieSteps(_) => Self::Steps,
            Request::Register(_) => Self::Register,
            Request::Notify(_) => Self::Notify,
            _ => Self::Other,
        }
    }
}

/// The requests that were sent while a script ran, with their senders and receivers.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<(usize, usize, Request)>>>);

impl Log {
    pub fn requests(&self, is_wanted: impl Fn(usize, usize, Kind) -> bool) -> Vec<Request> {
        let sent = self.0.lock();
        let wanted =
            sent.iter().filter(|(from, to, request)| is_wanted(*from, *to, Kind::of(request)));
        wanted.map(|(_, _, request)| request.clone()).collect()
    }

    pub fn count(&self, kind: Kind) -> usize {
        self.requests(|_, _, sent| sent == kind).len()
    }
}

impl World {
    /// Replaces the last script. A node's requests to itself do not pass through it.
    pub fn script(&self, mut fate: impl FnMut(usize, usize, Kind) -> Fate + Send + 'static) -> Log {
        let log = Log::default();
        let sent = log.clone();
        let script = move |from, to, request: &Request| {
            sent.0.lock().push((from, to, request.clone()));
            fate(from, to, Kind::of(request))
        };
        self.weather(|weather| weather.script = Some(Box::new(script)));
        log
    }

    pub fn lose(
        &self,
        mut is_lost: impl FnMut(usize, usize, Kind) -> bool + Send + 'static,
    ) -> Log {
        self.script(
            move |from, to, kind| {
                if is_lost(from, to, kind) { Fate::Lost } else { Fate::Delivered }
            },
        )
    }

    /// Proves that a story got as far as it was meant to.
    pub async fn until_sent(&self, log: &Log, is_awaited: impl Fn(usize, usize, Kind) -> bool) {
        self.until(async || log.requests(&is_awaited).pop().ok_or("the request was never sent"))
            .await;
    }

    /// Delivers a request that was sent long ago, or that a rival might send.
    pub async fn deliver(&self, host: usize, request: impl Into<Request>) -> Response {
        self.inspect(host, request.into()).await.unwrap()
    }

    /// Leaves `value` on the keeper's disk alone, and crashes the keeper.
    pub async fn leave_in_doubt(&self, keeper: usize, key: &str, value: &str) {
        self.lose(|_, _, kind| kind == Kind::Accept);
        assert_eq!(
            self.put(keeper, key, value).await.unwrap_err().kind(),
            ErrorKind::OutcomeUnknown
        );
        assert_eq!(self.stale(keeper, key).await.as_deref(), Some(value));
        self.crash(keeper);
        self.heal();
    }

    /// The key on this host's own disk, if it has a replica.
    pub async fn stale(&self, host: usize, key: &str) -> Option<String> {
        self.until(async || self.read(host, key, true).await).await.map(|(_, value)| value)
    }

    /// The key's value, as soon as there is a keeper.
    pub async fn served(&self, host: usize, key: &str) -> Option<String> {
        self.until(async || self.get(host, key).await).await
    }
}

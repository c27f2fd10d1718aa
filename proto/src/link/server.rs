//! The side of a link that answers requests.
//!
//! Past its bounds it answers `Busy`. Making requests wait could deadlock two nodes that each need
//! the other's answer.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use futures::FutureExt as _;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;
use tokio_util::{future::FutureExt as _, sync::CancellationToken};

use super::{
    Budget, Caller, Share,
    budget::SMALLEST_SHARE_BYTES,
    frame::{Frame, Header, Kind},
    lanes::{Link, Outbox},
};
use crate::{Id, access::TokenId, codec, limits};

/// What one link's requests and answers may take. It allows 4,096 small ones.
const CLIENT_BYTES: usize = 2 * limits::FRAME_BYTES;
/// A peer speaks for many clients.
const PEER_BYTES: usize = 4 * limits::FRAME_BYTES;
/// What a client's answers are taken to need until some have been seen.
const FIRST_ANSWER_BYTES: usize = 1 << 20;

pub trait Served: DeserializeOwned {
    /// Whether it must reach a keeper at most once. Any other can be told `Busy` even after it ran.
    fn writes(&self) -> bool;

    /// Whether it mostly waits, so that no room is to be held for its answer.
    fn waits(&self) -> bool {
        false
    }
}

/// A link whose other end has been let in.
pub struct Incoming {
    pub remote: Id,
    pub caller: Caller,
    /// A client that has proved only this may do only what its grant allows.
    pub token: Option<TokenId>,
    pub(super) link: Link,
}

struct Allowance {
    own: Arc<Semaphore>,
    /// What all clients share. A peer has none, so that no client can get in its way.
    clients: Option<Budget>,
    /// Follows the answers' size, so that a client's large reads are not all begun at once.
    answer_bytes: AtomicUsize,
}

impl Incoming {
    /// Answers each request in a task of its own, until the caller hangs up. It is asked to once
    /// `closing` is cancelled.
    pub async fn serve<Request: Served, F>(
        self,
        closing: &CancellationToken,
        clients: &Budget,
        handle: impl Fn(Request) -> F,
    ) -> io::Result<()>
    where
        F: Future<Output: Serialize + Send> + Send + 'static,
    {
        let (outbox, queues) = Outbox::new();
        let allowance = Arc::new(Allowance::new(&self.caller, clients));
        // A client chooses its timeouts, so its requests must not outlive it.
        let abandoned = CancellationToken::new();
        let _abandon = (!self.caller.is_peer()).then(|| abandoned.clone().drop_guard());
        let admit = |header: &Header| allowance.admit(header.payload_bytes);
        let start = |Frame { id, payload, .. }, admitted: Option<(Share, usize)>| {
            let (mut share, mut shared_bytes) =
                admitted.filter(|_| !closing.is_cancelled()).ok_or(Kind::Busy)?;
            let request: Request = codec::decode(&payload).map_err(|_| Kind::Unreadable)?;
            if request.waits() {
                drop(share);
                shared_bytes = payload.len().max(SMALLEST_SHARE_BYTES);
                share = allowance.take(0, shared_bytes).ok_or(Kind::Busy)?;
            }
            let (writes, answer) = (request.writes(), handle(request));
            let (outbox, allowance) = (outbox.clone(), allowance.clone());
            let reply = move |answer| {
                let length = codec::encoded_len(&answer);
                let more = allowance.extend(shared_bytes, length);
                let frame = if more.is_some() || writes {
                    Frame {
                        kind: Kind::Response,
                        id,
                        payload: codec::encode_measured(&answer, length),
                    }
                } else {
                    Frame::empty(Kind::Busy, id)
                };
                async move { outbox.send(frame, share.and(more.unwrap_or_default())).await }
            };
            tokio::spawn(answer.then(reply).with_cancellation_token_owned(abandoned.clone()));
            Ok(())
        };
        let receive = |frame: Frame, admitted| {
            let (id, outbox) = (frame.id, &outbox);
            let refusal =
                (frame.kind == Kind::Request).then(|| start(frame, admitted).err()).flatten();
            async move {
                if let Some(kind) = refusal {
                    outbox.send(Frame::empty(kind, id), Share::default()).await;
                }
                Ok(())
            }
        };
        let announce_closing = async {
            closing.cancelled().await;
            outbox.send(Frame::empty(Kind::Closing, 0), Share::default()).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            ended = self.link.run(queues, admit, receive) => ended,
            never = announce_closing => never,
        }
    }
}

impl Allowance {
    fn new(caller: &Caller, clients: &Budget) -> Self {
        let clients = (!caller.is_peer()).then(|| clients.clone());
        let own =
            Arc::new(Semaphore::new(if clients.is_some() { CLIENT_BYTES } else { PEER_BYTES }));
        Self { own, clients, answer_bytes: FIRST_ANSWER_BYTES.into() }
    }

    /// A request's share, and its size.
    fn admit(&self, request_bytes: usize) -> Option<(Share, usize)> {
        let mut bytes = request_bytes.max(SMALLEST_SHARE_BYTES);
        if self.clients.is_some() && !self.holds_only(0) {
            bytes = bytes.max(self.answer_bytes.load(Ordering::Relaxed));
        }
        Some((self.take(0, bytes)?, bytes))
    }

    /// What an answer needs beyond its request's share.
    fn extend(&self, held_bytes: usize, answer_bytes: usize) -> Option<Share> {
        let expected = self.answer_bytes.load(Ordering::Relaxed);
        self.answer_bytes.store(answer_bytes.max(expected - expected / 8), Ordering::Relaxed);
        match answer_bytes.saturating_sub(held_bytes) {
            _ if answer_bytes > limits::FRAME_BYTES => None,
            0 => Some(Share::default()),
            more => self.take(held_bytes, more),
        }
    }

    fn take(&self, held_bytes: usize, bytes: usize) -> Option<Share> {
        let shared = match &self.clients {
            Some(clients) if self.holds_only(held_bytes) => clients.take_alone(bytes)?,
            Some(clients) => clients.take(bytes)?,
            None => Share::default(),
        };
        Some(Share::of(&self.own, bytes)?.and(shared))
    }

    fn holds_only(&self, bytes: usize) -> bool {
        self.own.available_permits() + bytes == CLIENT_BYTES
    }
}

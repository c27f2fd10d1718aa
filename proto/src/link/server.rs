//! The side of a link that answers requests.
//!
//! Past its bounds, a server answers `Busy`. Making requests wait could deadlock two nodes that
//! each need the other's answer.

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
    budget::MIN_SHARE_BYTES,
    frame::{Frame, Header, Kind},
    lanes::Outbox,
    wire::Link,
};
use crate::{Id, access::TokenId, codec, limits};

/// What one link's requests and answers may take: enough for 4,096 small requests.
const CLIENT_BYTES: usize = 2 * limits::FRAME_BYTES;
/// A peer speaks for many clients.
const PEER_BYTES: usize = 4 * limits::FRAME_BYTES;
/// What a client's answers are taken to need until some have been seen.
const FIRST_ANSWER_BYTES: usize = 1 << 20;

pub trait Served: DeserializeOwned {
    /// Whether the request must reach a keeper at most once. Any other request can be told `Busy`
    /// even after it ran.
    fn writes(&self) -> bool;

    /// Whether a write's answer can be far larger than its request. Without memory for a large one, the
    /// caller is told only that the write may have run.
    fn writes_and_reads(&self) -> bool {
        false
    }

    /// Whether the request mostly waits, so that no memory is reserved for its answer.
    fn waits(&self) -> bool {
        false
    }
}

/// A link whose other end has been let in.
pub struct Incoming {
    pub remote: Id,
    pub caller: Caller,
    /// The token that a client has proved in place of the secret. The token's grant limits what the
    /// client may do.
    pub token: Option<TokenId>,
    pub(super) link: Link,
}

/// The memory that one link's requests and answers may take.
struct Allowance {
    own: Arc<Semaphore>,
    /// What all clients share. A peer has none, so that no client can get in its way.
    clients: Option<Budget>,
    /// Tracks the size of recent answers, so that a client's large reads are not all begun at once.
    answer_bytes: AtomicUsize,
}

impl Incoming {
    /// Answers each request in a task of its own, until the caller hangs up. The caller is asked to
    /// do so once `closing` is cancelled.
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
        // Spawns the task for a request, or gives the kind of frame that refuses it.
        let start = |Frame { id, payload, .. }, admitted: Option<(Share, usize)>| {
            let Some((mut share, mut shared_bytes)) = admitted else { return Err(Kind::Busy) };
            if closing.is_cancelled() {
                return Err(Kind::Busy);
            }
            let request: Request = codec::decode_frame(&payload).map_err(|_| Kind::Unreadable)?;
            if request.waits() {
                drop(share);
                shared_bytes = payload.len().max(MIN_SHARE_BYTES);
                share = allowance.take(0, shared_bytes).ok_or(Kind::Busy)?;
            }
            let writes = request.writes();
            let writes_and_reads = request.writes_and_reads();
            let answer = handle(request);
            let outbox = outbox.clone();
            let allowance = allowance.clone();
            let reply = move |answer| {
                let length = codec::encoded_len(&answer);
                let more = allowance.extend(shared_bytes, length);
                let is_too_large = writes_and_reads && length > limits::SMALL_FRAME_BYTES;
                let frame = if more.is_some() || (writes && !is_too_large) {
                    Frame {
                        kind: Kind::Response,
                        id,
                        payload: codec::encode_measured(&answer, length),
                    }
                } else {
                    Frame::empty(if writes { Kind::Unanswered } else { Kind::Busy }, id)
                };
                async move { outbox.send(frame, share.and(more.unwrap_or_default())).await }
            };
            tokio::spawn(answer.then(reply).with_cancellation_token_owned(abandoned.clone()));
            Ok(())
        };
        let receive = |frame: Frame, admitted| {
            let id = frame.id;
            let outbox = &outbox;
            let refusal =
                if frame.kind == Kind::Request { start(frame, admitted).err() } else { None };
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
        let own_bytes = if caller.is_peer() { PEER_BYTES } else { CLIENT_BYTES };
        Self {
            own: Arc::new(Semaphore::new(own_bytes)),
            clients: (!caller.is_peer()).then(|| clients.clone()),
            answer_bytes: FIRST_ANSWER_BYTES.into(),
        }
    }

    /// Takes the share for a new request, and tells the share's size.
    fn admit(&self, request_bytes: usize) -> Option<(Share, usize)> {
        let mut bytes = request_bytes.max(MIN_SHARE_BYTES);
        if self.clients.is_some() && !self.holds_only(0) {
            bytes = bytes.max(self.answer_bytes.load(Ordering::Relaxed));
        }
        Some((self.take(0, bytes)?, bytes))
    }

    /// Takes what an answer needs beyond its request's share.
    fn extend(&self, held_bytes: usize, answer_bytes: usize) -> Option<Share> {
        let expected = self.answer_bytes.load(Ordering::Relaxed);
        self.answer_bytes.store(answer_bytes.max(expected - expected / 8), Ordering::Relaxed);
        if answer_bytes > limits::FRAME_BYTES {
            return None;
        }
        match answer_bytes.saturating_sub(held_bytes) {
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

    /// Whether a client's link holds exactly `bytes`, and so has no other request in progress.
    fn holds_only(&self, bytes: usize) -> bool {
        self.own.available_permits() + bytes == CLIENT_BYTES
    }
}

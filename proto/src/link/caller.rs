//! The side of a link that sends requests.

use std::{collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Share,
    frame::{Frame, Kind},
    lanes::Outbox,
    wire::Link,
};
use crate::codec;

/// Why a request got no answer. Only after `Lost` may a write have had an effect.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    #[error("{0}")]
    Unreachable(String),
    #[error("it is overloaded or shutting down")]
    Busy,
    #[error("it does not understand the request; it may run an older release")]
    Unreadable,
    #[error("{0}")]
    Lost(String),
}

type Waiter = oneshot::Sender<Result<Bytes, CallError>>;

#[derive(Default)]
struct Calls {
    next_id: u64,
    waiting: BTreeMap<u64, Waiter>,
    closing: bool,
}

/// An open link to a node. Calls run concurrently. Dropping it closes the link.
pub struct Connection {
    outbox: Outbox,
    calls: Arc<Mutex<Calls>>,
    ended: CancellationToken,
    _end_on_drop: DropGuard,
}

impl Connection {
    pub(super) fn start(link: Link) -> Self {
        let (outbox, queues) = Outbox::new();
        let calls = Arc::new(Mutex::new(Calls::default()));
        let ended = CancellationToken::new();
        tokio::spawn({
            let calls = calls.clone();
            let ended = ended.clone();
            async move {
                let receive = |frame, _| std::future::ready(calls.lock().receive(frame));
                let run = link.run(queues, |_| Some(()), receive);
                ended.run_until_cancelled(run).await;
                *calls.lock() = Calls { closing: true, ..Calls::default() };
                ended.cancel();
            }
        });
        Self { outbox, calls, _end_on_drop: ended.clone().drop_guard(), ended }
    }

    /// Sends a request once, and waits for its answer for as long as the link is open.
    pub async fn call<R: DeserializeOwned>(
        &self,
        request: &impl Serialize,
    ) -> Result<R, CallError> {
        let closed = || CallError::Unreachable("the connection is closed".to_owned());
        let (waiter, answer) = oneshot::channel();
        let id = self.calls.lock().register(waiter).ok_or_else(closed)?;
        let _guard = CallGuard { calls: &self.calls, id };
        let frame = Frame { kind: Kind::Request, id, payload: codec::encode(request) };
        if self.outbox.is_congested_for(&frame) {
            return Err(CallError::Busy);
        }
        if !self.outbox.send(frame, Share::default()).await {
            return Err(closed());
        }
        let payload =
            answer.await.map_err(|_| CallError::Lost("the connection broke".into()))??;
        codec::decode(&payload).map_err(|error| CallError::Lost(format!("bad answer: {error}")))
    }

    /// Whether the link still takes requests.
    pub fn is_open(&self) -> bool {
        !self.calls.lock().closing
    }

    pub fn close(&self) {
        self.calls.lock().closing = true;
        self.ended.cancel();
    }

    /// Completes when the link has ended.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        self.ended.clone().cancelled_owned()
    }
}

impl Calls {
    fn register(&mut self, waiter: Waiter) -> Option<u64> {
        if self.closing {
            return None;
        }
        self.next_id += 1;
        self.waiting.insert(self.next_id, waiter);
        Some(self.next_id)
    }

    fn receive(&mut self, frame: Frame) -> io::Result<()> {
        let outcome = match frame.kind {
            Kind::Response => Some(Ok(frame.payload)),
            Kind::Busy => Some(Err(CallError::Busy)),
            Kind::Unreadable => Some(Err(CallError::Unreadable)),
            Kind::Unanswered => {
                Some(Err(CallError::Lost("it had no memory for the answer".to_owned())))
            }
            Kind::Closing => {
                self.closing = true;
                None
            }
            Kind::Open | Kind::Request | Kind::Piece => {
                return Err(io::ErrorKind::InvalidData.into());
            }
        };
        if let Some(outcome) = outcome
            && let Some(waiter) = self.waiting.remove(&frame.id)
        {
            let _ = waiter.send(outcome);
        }
        // The caller hangs up, since only it knows that no request is still on its way.
        if self.closing && self.waiting.is_empty() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(())
    }
}

/// Removes a call that its caller no longer waits for.
struct CallGuard<'a> {
    calls: &'a Mutex<Calls>,
    id: u64,
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.calls.lock().waiting.remove(&self.id);
    }
}

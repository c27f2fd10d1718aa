//! The side of a link that answers requests.

use std::{io, sync::Arc};

use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::{
    Caller,
    frame::{Frame, Kind},
    lanes::{Link, Outbox},
};
use crate::{Id, codec, limits};

/// The bytes of requests that one link may have in progress. More are answered with `Busy`:
/// making them wait could deadlock two nodes that each need the other's answer.
const IN_PROGRESS_BYTES: usize = 4 * limits::FRAME_BYTES;
/// The least that a request counts for, which allows 8,192 small ones.
const SMALLEST_REQUEST_BYTES: usize = 16 << 10;

/// A link whose other end has been let in.
pub struct Incoming {
    pub remote: Id,
    pub caller: Caller,
    pub(super) link: Link,
}

impl Incoming {
    /// Answers each request in a task of its own, until the caller hangs up. It is asked to once
    /// `closing` is cancelled.
    pub async fn serve<Request, F>(
        self,
        closing: &CancellationToken,
        handle: impl Fn(Request) -> F,
    ) -> io::Result<()>
    where
        Request: DeserializeOwned,
        F: Future<Output: Serialize> + Send + 'static,
    {
        let (outbox, queues) = Outbox::new();
        let room = Arc::new(Semaphore::new(IN_PROGRESS_BYTES));
        let start = |Frame { id, payload, .. }| {
            let cost = payload.len().max(SMALLEST_REQUEST_BYTES) as u32;
            let permit = room.clone().try_acquire_many_owned(cost).ok();
            let permit = permit.filter(|_| !closing.is_cancelled()).ok_or(Kind::Busy)?;
            let answer = handle(codec::decode(&payload).map_err(|_| Kind::Unreadable)?);
            let outbox = outbox.clone();
            tokio::spawn(async move {
                let payload = codec::encode(&answer.await);
                outbox.send(Frame { kind: Kind::Response, id, payload }).await;
                drop(permit);
            });
            Ok(())
        };
        let receive = |frame: Frame| {
            let (id, outbox) = (frame.id, &outbox);
            let refusal = (frame.kind == Kind::Request).then(|| start(frame).err()).flatten();
            async move {
                if let Some(kind) = refusal {
                    outbox.send(Frame::empty(kind, id)).await;
                }
                Ok(())
            }
        };
        let announce_closing = async {
            closing.cancelled().await;
            outbox.send(Frame::empty(Kind::Closing, 0)).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            ended = self.link.run(queues, receive) => ended,
            never = announce_closing => never,
        }
    }
}

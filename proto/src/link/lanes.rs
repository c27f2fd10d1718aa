//! The two streams of a link, and the bounded queues in front of them.

use std::{io, pin::pin, sync::Arc, time::Duration};

use futures::future::{poll_immediate, select, try_join};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, BufWriter},
    sync::{Semaphore, mpsc, oneshot},
    time::timeout,
};

use super::{
    Share,
    frame::{Frame, Header},
    transport::{Driver, Stream, WRITE_BYTES},
};
use crate::limits;

/// The index of the lane for small frames.
const SMALL: usize = 0;
/// The index of the lane for large frames.
const BULK: usize = 1;
/// The largest payload on each lane.
const PAYLOAD_BYTES: [usize; 2] = [limits::SMALL_FRAME_BYTES, limits::FRAME_BYTES];
/// The bytes that may wait for each lane.
const QUEUE_BYTES: [usize; 2] = [4 << 20, 2 * limits::FRAME_BYTES];
/// What a queued frame costs besides its payload.
const FRAME_OVERHEAD_BYTES: usize = 128;
/// A link ends if the other side takes this long over one frame. The largest needs 1 MiB/s.
const FRAME_TIMEOUT: Duration = Duration::from_secs(30);

type Queued = (Frame, Share);

/// A link whose handshake has ended.
pub(super) struct Link {
    pub driver: Driver,
    /// For small frames, then for large ones.
    pub lanes: [Stream; 2],
}

/// The sending side of a link.
#[derive(Clone)]
pub(super) struct Outbox(Arc<[LaneSender; 2]>);

struct LaneSender {
    queue: mpsc::UnboundedSender<Queued>,
    /// Bounds the queue, with one permit for each byte.
    free_bytes: Arc<Semaphore>,
}

pub(super) struct Queues([mpsc::UnboundedReceiver<Queued>; 2]);

impl Outbox {
    pub fn new() -> (Self, Queues) {
        let [(small, small_queue), (bulk, bulk_queue)] = QUEUE_BYTES.map(|bytes| {
            let (queue, receiver) = mpsc::unbounded_channel();
            (LaneSender { queue, free_bytes: Arc::new(Semaphore::new(bytes)) }, receiver)
        });
        (Self(Arc::new([small, bulk])), Queues([small_queue, bulk_queue]))
    }

    /// Queues a frame once there is room, and holds `share` until it is written. `false` means that
    /// it certainly was not sent.
    pub async fn send(&self, frame: Frame, share: Share) -> bool {
        let Some(lane) = lane_for(&frame) else { return false };
        let LaneSender { queue, free_bytes } = &self.0[lane];
        match free_bytes.clone().acquire_many_owned(cost(&frame) as u32).await {
            Ok(permit) => queue.send((frame, share.and(permit.into()))).is_ok(),
            Err(_) => false,
        }
    }

    /// Whether a large frame would have to wait. A small frame is always allowed to wait, since
    /// heartbeats are among them.
    pub fn is_congested_for(&self, frame: &Frame) -> bool {
        lane_for(frame) == Some(BULK) && self.0[BULK].free_bytes.available_permits() < cost(frame)
    }
}

fn lane_for(frame: &Frame) -> Option<usize> {
    PAYLOAD_BYTES.iter().position(|&max_bytes| frame.payload.len() <= max_bytes)
}

fn cost(frame: &Frame) -> usize {
    frame.payload.len() + FRAME_OVERHEAD_BYTES
}

impl Link {
    /// Sends what is queued and hands what arrives to `receive`, until either fails or the link
    /// closes. A payload is read only if `admit` returns `Some` for its header. While `receive`
    /// waits, its lane is not read.
    pub async fn run<T, F: Future<Output = io::Result<()>>>(
        self,
        queues: Queues,
        admit: impl Fn(&Header) -> Option<T>,
        receive: impl Fn(Frame, Option<T>) -> F,
    ) -> io::Result<()> {
        let [(small_in, small_out), (bulk_in, bulk_out)] = self.lanes.map(tokio::io::split);
        let [small_queue, bulk_queue] = queues.0;
        // When the socket closes, each lane is still read to its end.
        let read = try_join(
            read(small_in, PAYLOAD_BYTES[SMALL], &admit, &receive),
            read(bulk_in, PAYLOAD_BYTES[BULK], &admit, &receive),
        );
        let writers =
            select(Box::pin(write(small_out, small_queue)), Box::pin(write(bulk_out, bulk_queue)));
        // A failed write ends the link only after the lanes have given what they hold.
        let (written, write_end) = oneshot::channel();
        let keep_writing = async {
            let (ended, _) = writers.await.factor_first();
            let _ = written.send(ended);
            std::future::pending().await
        };
        // In this order one turn takes a frame from its queue to the socket, or from the socket to `receive`.
        tokio::select! {
            biased;
            never = keep_writing => never,
            error = self.driver => Err(error),
            ended = read => ended.map(drop),
            Ok(ended) = write_end => ended,
        }
    }
}

async fn read<T, F: Future<Output = io::Result<()>>>(
    stream: impl AsyncRead + Unpin,
    max_bytes: usize,
    admit: impl Fn(&Header) -> Option<T>,
    receive: impl Fn(Frame, Option<T>) -> F,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let header = match Header::read(&mut stream, max_bytes).await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            header => header?,
        };
        let admitted = admit(&header);
        let frame = match admitted {
            Some(_) => with_timeout(header.with_payload(&mut stream)).await?,
            None => header.without_payload(&mut stream).await?,
        };
        receive(frame, admitted).await?;
    }
}

async fn write(
    stream: impl AsyncWrite + Unpin,
    mut queue: mpsc::UnboundedReceiver<Queued>,
) -> io::Result<()> {
    let mut stream = BufWriter::with_capacity(WRITE_BYTES, stream);
    while let Some((frame, _share)) = queue.recv().await {
        with_timeout(frame.write(&mut stream)).await?;
        if queue.is_empty() {
            with_timeout(stream.flush()).await?;
        }
    }
    Ok(())
}

/// Applies [`FRAME_TIMEOUT`] only if `step` has to wait. Most frames only pass to or from a buffer,
/// which takes less time than setting a timer.
async fn with_timeout<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let mut step = pin!(step);
    match poll_immediate(&mut step).await {
        Some(result) => result,
        None => timeout(FRAME_TIMEOUT, step).await?,
    }
}

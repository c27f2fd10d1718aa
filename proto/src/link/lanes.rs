//! The two streams of a link, and the bounded queues in front of them.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{SinkExt, StreamExt, TryStreamExt};
use libp2p::yamux;
use tokio::{
    sync::{Semaphore, mpsc},
    time::timeout,
};
use tokio_util::{
    codec::{Framed, LengthDelimitedCodec},
    compat::{Compat, FuturesAsyncReadCompatExt},
};

use super::{Share, frame::Frame, transport::Driver};
use crate::limits;

/// Larger frames take the bulk lane.
const SMALL_FRAME_BYTES: usize = 32 << 10;
/// The bytes that may wait for each lane.
const QUEUE_BYTES: [usize; 2] = [4 << 20, 2 * limits::FRAME_BYTES];
/// What a queued frame costs besides its bytes.
const FRAME_OVERHEAD_BYTES: usize = 128;
/// A link ends if the other side takes this long to read a frame. The largest needs 1 MiB/s.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) type Lane = Framed<Compat<yamux::Stream>, LengthDelimitedCodec>;
type Queued = (Bytes, Share);

pub(super) fn lane(stream: yamux::Stream, frame_bytes: usize) -> Lane {
    LengthDelimitedCodec::builder().max_frame_length(frame_bytes).new_framed(stream.compat())
}

/// A link whose handshake has ended.
pub(super) struct Link {
    pub driver: Driver,
    /// For small frames, then for large ones.
    pub lanes: [Lane; 2],
}

/// The sending side of a link.
#[derive(Clone)]
pub(super) struct Outbox([(mpsc::UnboundedSender<Queued>, Arc<Semaphore>); 2]);

pub(super) struct Queues([mpsc::UnboundedReceiver<Queued>; 2]);

impl Outbox {
    pub fn new() -> (Self, Queues) {
        let [(small, small_queue), (bulk, bulk_queue)] = QUEUE_BYTES.map(|bytes| {
            let (sender, queue) = mpsc::unbounded_channel();
            ((sender, Arc::new(Semaphore::new(bytes))), queue)
        });
        (Self([small, bulk]), Queues([small_queue, bulk_queue]))
    }

    /// Queues a frame once there is room, and holds `share` until it is written. `false` means that
    /// it certainly was not sent.
    pub async fn send(&self, frame: Frame, share: Share) -> bool {
        let Some((sender, room, bytes)) = self.lane_for(&frame) else { return false };
        match room.clone().acquire_many_owned(bytes as u32).await {
            Ok(permit) => sender.send((frame.encode(), share.and(permit.into()))).is_ok(),
            Err(_) => false,
        }
    }

    /// Whether a large frame would have to wait. Small ones always may: heartbeats are among them.
    pub fn is_congested_for(&self, frame: &Frame) -> bool {
        self.lane_for(frame)
            .is_some_and(|(_, room, bytes)| is_large(frame) && room.available_permits() < bytes)
    }

    fn lane_for(
        &self,
        frame: &Frame,
    ) -> Option<(&mpsc::UnboundedSender<Queued>, &Arc<Semaphore>, usize)> {
        let length = Frame::HEADER_BYTES + frame.payload.len();
        let (sender, room) = &self.0[usize::from(is_large(frame))];
        (length <= limits::FRAME_BYTES).then_some((sender, room, length + FRAME_OVERHEAD_BYTES))
    }
}

fn is_large(frame: &Frame) -> bool {
    frame.payload.len() > SMALL_FRAME_BYTES
}

impl Link {
    /// Sends what is queued and hands what arrives to `receive`, until either fails or the link
    /// closes. While `receive` waits, its lane is not read.
    pub async fn run<F>(self, queues: Queues, receive: impl Fn(Frame) -> F) -> io::Result<()>
    where
        F: Future<Output = io::Result<()>>,
    {
        let [(small_sink, small_frames), (bulk_sink, bulk_frames)] = self.lanes.map(|mut lane| {
            lane.codec_mut().set_max_frame_length(limits::FRAME_BYTES);
            lane.split()
        });
        let [small_queue, bulk_queue] = queues.0;
        let read = async |mut frames: futures::stream::SplitStream<Lane>| {
            while let Some(bytes) = frames.try_next().await? {
                receive(Frame::decode(bytes.freeze())?).await?;
            }
            Ok(())
        };
        tokio::select! {
            biased;
            error = self.driver => Err(error),
            ended = futures::future::try_join(read(small_frames), read(bulk_frames)) => ended.map(drop),
            ended = write(small_sink, small_queue) => ended,
            ended = write(bulk_sink, bulk_queue) => ended,
        }
    }
}

async fn write(
    mut sink: futures::stream::SplitSink<Lane, Bytes>,
    mut queue: mpsc::UnboundedReceiver<Queued>,
) -> io::Result<()> {
    while let Some((first, _share)) = queue.recv().await {
        timeout(WRITE_TIMEOUT, sink.feed(first)).await??;
        while let Ok((next, _share)) = queue.try_recv() {
            timeout(WRITE_TIMEOUT, sink.feed(next)).await??;
        }
        timeout(WRITE_TIMEOUT, sink.flush()).await??;
    }
    Ok(())
}

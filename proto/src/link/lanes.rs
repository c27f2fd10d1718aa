//! The bounded queues in front of a link: one lane for small frames, and one for large ones.

use std::sync::Arc;

use tokio::sync::{Semaphore, mpsc};

use super::{Share, frame::Frame};
use crate::limits;

/// The index of the lane for large frames.
const BULK: usize = 1;
/// The largest payload on each lane.
const PAYLOAD_BYTES: [usize; 2] = [limits::SMALL_FRAME_BYTES, limits::FRAME_BYTES];
/// The bytes that may wait for each lane.
const QUEUE_BYTES: [usize; 2] = [4 << 20, 2 * limits::FRAME_BYTES];
/// What a queued frame costs besides its payload.
const FRAME_OVERHEAD_BYTES: usize = 128;

pub(super) type Queued = (Frame, Share);

/// The sending side of a link.
#[derive(Clone)]
pub(super) struct Outbox(Arc<[LaneSender; 2]>);

struct LaneSender {
    queue: mpsc::UnboundedSender<Queued>,
    /// Bounds the queue, with one permit for each byte.
    free_bytes: Arc<Semaphore>,
}

pub(super) struct Queues {
    pub small: mpsc::UnboundedReceiver<Queued>,
    pub bulk: mpsc::UnboundedReceiver<Queued>,
}

impl Outbox {
    pub fn new() -> (Self, Queues) {
        let [(small, small_queue), (bulk, bulk_queue)] = QUEUE_BYTES.map(|bytes| {
            let (queue, receiver) = mpsc::unbounded_channel();
            (LaneSender { queue, free_bytes: Arc::new(Semaphore::new(bytes)) }, receiver)
        });
        (Self(Arc::new([small, bulk])), Queues { small: small_queue, bulk: bulk_queue })
    }

    /// Queues a frame once there is room, and holds `share` until it leaves the queue whole. `false` means that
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

use std::future::ready;

use tokio::{
    io::{AsyncReadExt, DuplexStream, duplex},
    sync::mpsc,
    task::JoinHandle,
    time::sleep,
};

use super::*;
use crate::link::lanes::Outbox;

/// A request with this id is not admitted.
const REFUSED: u64 = 99;

struct End {
    outbox: Outbox,
    received: mpsc::UnboundedReceiver<Frame>,
    ended: JoinHandle<io::Result<()>>,
}

impl End {
    fn start(stream: DuplexStream) -> Self {
        let (outbox, queues) = Outbox::new();
        let (arrive, received) = mpsc::unbounded_channel();
        let admit = |header: &Header| (header.id != REFUSED).then_some(());
        let receive = move |frame, _| ready(arrive.send(frame).map_err(io::Error::other));
        Self { outbox, received, ended: tokio::spawn(Link(stream).run(queues, admit, receive)) }
    }

    async fn send(&self, id: u64, bytes: usize) {
        assert!(self.outbox.send(request(id, bytes), Share::default()).await);
    }

    async fn next(&mut self) -> Frame {
        self.received.recv().await.unwrap()
    }

    async fn failure(self) -> io::ErrorKind {
        self.ended.await.unwrap().unwrap_err().kind()
    }
}

fn request(id: u64, bytes: usize) -> Frame {
    let payload = (0..bytes).map(|at| ((at + id as usize) % 251) as u8).collect();
    Frame { kind: Kind::Request, id, payload }
}

fn pair() -> (End, End) {
    let (near, far) = duplex(4096);
    (End::start(near), End::start(far))
}

#[tokio::test]
async fn frames_of_all_sizes_arrive_whole() {
    let (sender, mut receiver) = pair();
    let edges = [1, SMALL_FRAME_BYTES, WRITE_BYTES, 5 * SMALL_FRAME_BYTES];
    let sizes = Vec::from_iter(edges.into_iter().flat_map(|edge| edge - 1..=edge + 1));
    for (id, &bytes) in (0..).zip(&sizes) {
        sender.send(id, bytes).await;
    }
    sender.send(REFUSED, 3 * SMALL_FRAME_BYTES + 7).await;
    sender.send(100, FRAME_BYTES).await;
    for (id, &bytes) in (0..).zip(&sizes).chain([(REFUSED, &0), (100, &FRAME_BYTES)]) {
        let frame = receiver.next().await;
        assert_eq!(frame.id, id);
        assert!(frame.payload == request(id, bytes).payload, "frame {id} has changed");
    }
}

#[tokio::test]
async fn a_small_frame_overtakes_a_large_one_that_has_begun() {
    let (sender, mut receiver) = pair();
    sender.send(1, 1 << 20).await;
    for id in 2..6 {
        sender.send(id, 10).await;
        assert_eq!(receiver.next().await.id, id);
    }
    assert_eq!(receiver.next().await.payload, request(1, 1 << 20).payload);
}

#[tokio::test]
async fn a_large_frame_gets_half_of_a_busy_link() {
    let (sender, mut receiver) = pair();
    for id in 100..160 {
        sender.send(id, SMALL_FRAME_BYTES).await;
    }
    sender.send(1, 4 * SMALL_FRAME_BYTES).await;
    let mut earlier = 0;
    while receiver.next().await.id != 1 {
        earlier += 1;
    }
    assert!(earlier <= 4, "{earlier} came first");
}

#[tokio::test(start_paused = true)]
async fn a_large_frame_that_overruns_or_never_ends_breaks_the_link() {
    let piece = Frame { kind: Kind::Piece, ..request(0, SMALL_FRAME_BYTES) };
    for (pieces, kind) in [(2, io::ErrorKind::InvalidData), (1, io::ErrorKind::TimedOut)] {
        let mut bytes = Vec::new();
        request(1, SMALL_FRAME_BYTES + 1).header().write(&mut bytes);
        (0..pieces).for_each(|_| piece.write(&mut bytes));
        let (mut near, far) = duplex(1 << 20);
        near.write_all(&bytes).await.unwrap();
        assert_eq!(End::start(far).failure().await, kind);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_dawdles_cannot_hold_a_large_frame_for_long() {
    let (near, mut far) = duplex(4096);
    let sender = End::start(near);
    sender.send(1, 8 << 20).await;
    tokio::spawn(async move {
        while far.read_exact(&mut [0; 4096]).await.is_ok() {
            sleep(Duration::from_millis(100)).await;
        }
    });
    let began = Instant::now();
    assert_eq!(sender.failure().await, io::ErrorKind::TimedOut);
    assert!(began.elapsed() <= 2 * FRAME_TIMEOUT);
}

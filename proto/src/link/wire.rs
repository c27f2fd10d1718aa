//! Moves the frames of both lanes over one stream.
//!
//! One large frame at a time is sent in pieces, and small frames pass between those.

use std::{io, pin::pin, time::Duration};

use bytes::Bytes;
use futures::future::poll_immediate;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader},
    sync::oneshot,
    time::{Instant, timeout},
};

use super::{
    Share,
    frame::{Frame, Header, Kind},
    lanes::{Queued, Queues},
    transport::Stream,
};
use crate::limits::{FRAME_BYTES, SMALL_FRAME_BYTES};

/// Frames that wait are gathered until they have this much, since each write costs a system call.
const WRITE_BYTES: usize = 64 << 10;
/// Reads and writes share their task's budget, so a writer whose socket never blocks must make room.
const WRITES_IN_TURN: u32 = 16;
/// A link ends if the other side takes this long over one frame. The largest needs 1 MiB/s, or twice that on a busy link.
const FRAME_TIMEOUT: Duration = Duration::from_secs(30);

/// A link whose handshake has ended.
pub(super) struct Link<S = Stream>(pub S);

impl<S: AsyncRead + AsyncWrite> Link<S> {
    /// Sends what is queued and hands what arrives to `receive`, until either fails or the link
    /// closes. A payload is read only if `admit` returns `Some` for its header. While `receive`
    /// waits, nothing is read.
    pub async fn run<T, F: Future<Output = io::Result<()>>>(
        self,
        queues: Queues,
        admit: impl Fn(&Header) -> Option<T>,
        receive: impl Fn(Frame, Option<T>) -> F,
    ) -> io::Result<()> {
        let (input, output) = tokio::io::split(self.0);
        let reader = Reader { stream: BufReader::new(input), admit, receive };
        let writer = Writer { queues, large: None, gathered: Vec::new() };
        // A failed write ends the link only after what has arrived is read.
        let (written, write_end) = oneshot::channel();
        let keep_writing = async {
            let _ = written.send(writer.run(output).await);
            std::future::pending().await
        };
        tokio::select! {
            biased;
            never = keep_writing => never,
            ended = reader.run() => ended,
            Ok(ended) = write_end => ended,
        }
    }
}

struct Reader<S, Admit, Receive> {
    stream: BufReader<S>,
    admit: Admit,
    receive: Receive,
}

impl<S, Admit, Receive, T, F> Reader<S, Admit, Receive>
where
    S: AsyncRead + Unpin,
    Admit: Fn(&Header) -> Option<T>,
    Receive: Fn(Frame, Option<T>) -> F,
    F: Future<Output = io::Result<()>>,
{
    async fn run(mut self) -> io::Result<()> {
        loop {
            let header = match Header::read(&mut self.stream, FRAME_BYTES).await {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                header => header?,
            };
            if header.payload_bytes <= SMALL_FRAME_BYTES {
                self.receive_small(header).await?;
            } else {
                with_timeout(self.receive_large(header)).await?;
            }
        }
    }

    async fn receive_small(&mut self, header: Header) -> io::Result<()> {
        let admitted = (self.admit)(&header);
        let frame = match admitted {
            Some(_) => with_timeout(header.with_payload(&mut self.stream)).await?,
            None => header.without_payload(&mut self.stream).await?,
        };
        (self.receive)(frame, admitted).await
    }

    async fn receive_large(&mut self, header: Header) -> io::Result<()> {
        let admitted = (self.admit)(&header);
        let mut missing = header.payload_bytes;
        let mut payload = Vec::with_capacity(if admitted.is_some() { missing } else { 0 });
        while missing > 0 {
            let next = Header::read(&mut self.stream, SMALL_FRAME_BYTES).await?;
            if next.kind != Kind::Piece {
                self.receive_small(next).await?;
                continue;
            }
            missing = missing.checked_sub(next.payload_bytes).ok_or_else(|| {
                io::Error::new(io::ErrorKind::InvalidData, "a piece is longer than its frame")
            })?;
            match admitted {
                Some(_) => next.append_payload(&mut self.stream, &mut payload).await?,
                None => drop(next.without_payload(&mut self.stream).await?),
            }
        }
        let frame = Frame { kind: header.kind, id: header.id, payload: payload.into() };
        (self.receive)(frame, admitted).await
    }
}

struct Writer {
    queues: Queues,
    large: Option<LargeFrame>,
    /// What the next write takes.
    gathered: Vec<u8>,
}

/// A frame whose header has been sent.
struct LargeFrame {
    unsent: Bytes,
    began: Instant,
    _share: Share,
}

impl Writer {
    async fn run(mut self, mut stream: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut writes = 0;
        loop {
            match &self.large {
                Some(large) if large.began.elapsed() > FRAME_TIMEOUT => {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                Some(_) => {}
                None => tokio::select! {
                    biased;
                    Some((frame, _)) = self.queues.small.recv() => frame.write(&mut self.gathered),
                    Some(queued) = self.queues.bulk.recv() => self.begin_large(queued),
                    else => return Ok(()),
                },
            }
            self.gather();
            with_timeout(stream.write_all(&self.gathered)).await?;
            with_timeout(stream.flush()).await?;
            self.gathered.clear();
            writes = (writes + 1) % WRITES_IN_TURN;
            if writes == 0 {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Small frames come first, and pieces then get as much room, so that neither lane starves the other.
    fn gather(&mut self) {
        while self.gathered.len() < WRITE_BYTES
            && let Ok((frame, _)) = self.queues.small.try_recv()
        {
            frame.write(&mut self.gathered);
        }
        let full = WRITE_BYTES.max(2 * self.gathered.len());
        while self.gathered.len() < full && self.gather_piece() {}
    }

    /// `false` if no large frame waits.
    fn gather_piece(&mut self) -> bool {
        if self.large.is_none()
            && let Ok(queued) = self.queues.bulk.try_recv()
        {
            self.begin_large(queued);
        }
        let Some(LargeFrame { unsent, .. }) = &mut self.large else { return false };
        let payload = unsent.split_to(unsent.len().min(SMALL_FRAME_BYTES));
        Frame { kind: Kind::Piece, id: 0, payload }.write(&mut self.gathered);
        self.large.take_if(|large| large.unsent.is_empty());
        true
    }

    fn begin_large(&mut self, (frame, share): Queued) {
        frame.header().write(&mut self.gathered);
        self.large =
            Some(LargeFrame { unsent: frame.payload, began: Instant::now(), _share: share });
    }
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

#[cfg(test)]
mod tests;

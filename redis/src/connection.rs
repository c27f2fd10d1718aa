//! Moves one connection's bytes.
//!
//! Many clients send a whole pipeline before they read any reply. So commands are read and served while replies wait,
//! for as long as there is memory for those.

use std::{collections::VecDeque, io, time::Duration};

use bytes::{Buf, BytesMut};
use futures::FutureExt;
use kruh_proto::{
    Error,
    link::{Budget, Share},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf},
    time::{Instant, sleep, timeout},
};

use crate::{
    flush::is_flush,
    reply::{Fault, Reply},
    request::{Limits, Parser, Refused, Request, footprint},
    session::Session,
};

const READ_BYTES: usize = 16 << 10;
/// A connection holds this much without a share of the budget, and takes a share in such steps.
const FREE_BYTES: usize = 64 << 10;
/// With so much unsent, no more commands are served.
const MAX_UNSENT_BYTES: usize = 64 << 20;
/// The replies to a long pipeline leave at least this often.
const SEND_INTERVAL: Duration = Duration::from_millis(20);
/// A client that holds a share of the budget, or has not logged in, may be silent for this long.
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// After the last reply, the client's bytes are dropped for this long. Closing at once could reset the connection
/// before the client has read why.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) struct Connection<S> {
    reader: ReadHalf<S>,
    sender: Sender<S>,
    session: Session,
    input: BytesMut,
    parser: Parser,
    waiting: VecDeque<Result<Request, Fault>>,
    /// The last reply, once it is known that no more commands will come.
    ending: Option<Option<Fault>>,
    /// One for each step beyond the free bytes.
    shares: Vec<Share>,
}

struct Sender<S> {
    writer: WriteHalf<S>,
    output: BytesMut,
    is_flushed: bool,
    tried_at: Instant,
}

impl<S: AsyncRead + AsyncWrite> Connection<S> {
    pub fn new(socket: S, session: Session) -> Self {
        let (reader, writer) = tokio::io::split(socket);
        let sender =
            Sender { writer, output: BytesMut::new(), is_flushed: true, tried_at: Instant::now() };
        Self {
            reader,
            sender,
            session,
            input: BytesMut::new(),
            parser: Parser::default(),
            waiting: VecDeque::new(),
            ending: None,
            shares: Vec::new(),
        }
    }

    pub async fn serve(mut self, mark_active: impl Fn()) -> io::Result<()> {
        while !self.session.has_quit() {
            self.parse();
            if !self.waiting.is_empty() {
                mark_active();
                self.serve_some().await?;
            } else if self.ending.is_none() {
                self.receive().await?;
            } else {
                break;
            }
        }
        if let Some(Some(fault)) = self.ending.take() {
            Reply::Error(fault).encode(self.session.protocol(), &mut self.sender.output);
        }
        self.sender.send().await?;
        self.sender.writer.shutdown().await?;
        let closing = &self.session.server().closing;
        let mut sink = tokio::io::sink();
        let linger = timeout(LINGER, tokio::io::copy(&mut self.reader, &mut sink));
        closing.run_until_cancelled(linger).await;
        Ok(())
    }

    /// Takes the whole commands off the input. A stranger's come one at a time, since one may log in.
    fn parse(&mut self) {
        let is_stranger = self.session.needs_token();
        let limits = if is_stranger { Limits::STRANGER } else { Limits::CLIENT };
        while !is_stranger || self.waiting.is_empty() {
            match self.parser.next(&mut self.input, limits) {
                Ok(Some(request)) => self.waiting.push_back(Ok(request)),
                Ok(None) => return,
                Err(Refused::TooLarge(_)) if is_stranger => {
                    self.waiting.push_back(Err(Fault::no_token()))
                }
                Err(Refused::TooLarge(cause)) => self.waiting.push_back(Err(Fault::new(cause))),
                Err(Refused::Malformed(cause)) => {
                    self.ending = Some(Some(Fault::new(format_args!("Protocol error: {cause}"))));
                    (self.input, self.parser) = Default::default();
                    return;
                }
            }
        }
    }

    async fn serve_some(&mut self) -> io::Result<()> {
        let flushes = self.waiting[0].as_ref().is_ok_and(is_flush);
        if flushes {
            // The earlier replies must not wait for a flush, or be lost with it.
            self.sender.send().now_or_never().unwrap_or(Ok(()))?;
        }
        let output = &mut self.sender.output;
        let timeout = self.session.server().timeout;
        // A client that only stops sending looks the same, so a flush first gets as long as any command.
        let abandoned = async {
            sleep(timeout).await;
            until_closed(&mut self.reader, &mut self.input).await;
        };
        tokio::select! {
            biased;
            () = abandoned, if flushes => return Err(io::ErrorKind::ConnectionAborted.into()),
            () = self.session.serve_some(&mut self.waiting, output) => {}
        }
        if output.len() > MAX_UNSENT_BYTES || !self.charge(Budget::take) {
            // The budget's reserve is for single requests. It pays for this one's reply, and no more are served meanwhile.
            self.charge(Budget::take_alone);
            self.sender.send().await
        } else if self.waiting.is_empty() || self.sender.tried_at.elapsed() >= SEND_INTERVAL {
            self.sender.send().now_or_never().unwrap_or(Ok(()))
        } else {
            Ok(())
        }
    }

    /// Waits for more input, and sends the replies meanwhile.
    async fn receive(&mut self) -> io::Result<()> {
        if !self.charge(Budget::take_alone) {
            self.sender.send().await?;
            if !self.charge(Budget::take_alone) {
                let overloaded = Fault::from(Error::unavailable("this node is overloaded"));
                self.session.give_up_multi(&overloaded);
                if self.parser.skip_command() {
                    self.waiting.push_back(Err(overloaded));
                    return Ok(());
                }
            }
        }
        if self.input.is_empty() && self.input.try_reclaim(FREE_BYTES) {
            self.input = BytesMut::new();
        }
        self.input.reserve(READ_BYTES);
        let mut room = (&mut self.reader).take(FREE_BYTES as u64);
        let is_timed = !self.shares.is_empty() || self.session.needs_token();
        tokio::select! {
            biased;
            sent = self.sender.send(), if !self.sender.is_idle() => sent?,
            // A command that has been served must be answered, but a client that goes on sending must not keep the node.
            () = self.session.server().closing.cancelled() => self.ending = Some(None),
            read = room.read_buf(&mut self.input) => {
                if read? == 0 {
                    self.ending = Some(None);
                }
            }
            () = async { sleep(MAX_SILENCE).await }, if is_timed => return Err(io::ErrorKind::TimedOut.into()),
        }
        Ok(())
    }

    /// Fits the shares to the memory that the connection holds. False if the budget has no room for that.
    fn charge(&mut self, take: fn(&Budget, usize) -> Option<Share>) -> bool {
        // Only the first command that waits can be larger than one read.
        let first = self.waiting.iter().flatten().next().map_or(0, |request| footprint(request));
        let bytes = self.input.len()
            + self.parser.held_bytes()
            + first
            + self.session.held_bytes()
            + self.sender.output.len();
        let steps = bytes / FREE_BYTES;
        self.shares.truncate(steps);
        // Whoever can connect must not be able to use up the budget of those who have a token.
        if steps > 0 && self.session.needs_token() {
            return false;
        }
        while self.shares.len() < steps {
            let Some(share) = take(self.session.budget(), FREE_BYTES) else { return false };
            self.shares.push(share);
        }
        true
    }
}

/// Reads ahead to learn that the client has left. That never shows if it has sent more than is free.
async fn until_closed(reader: &mut (impl AsyncRead + Unpin), input: &mut BytesMut) {
    let mut room = reader.take(FREE_BYTES as u64);
    while room.read_buf(input).await.is_ok_and(|bytes| bytes > 0) {
        if room.limit() == 0 {
            return std::future::pending().await;
        }
    }
}

impl<S: AsyncWrite> Sender<S> {
    fn is_idle(&self) -> bool {
        self.output.is_empty() && self.is_flushed
    }

    /// Sends all the output. It may be cancelled, and called again.
    async fn send(&mut self) -> io::Result<()> {
        self.tried_at = Instant::now();
        while self.output.has_remaining() {
            self.is_flushed = false;
            if self.writer.write_buf(&mut self.output).await? == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
        }
        self.writer.flush().await?;
        self.is_flushed = true;
        // A buffer that has grown large is not kept.
        if self.output.try_reclaim(FREE_BYTES) {
            self.output = BytesMut::new();
        }
        Ok(())
    }
}

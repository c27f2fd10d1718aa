//! Ends a connection so that an answer that failed half-way cannot be taken for a whole one.
//!
//! When a body fails, hyper drops the connection with whatever it has buffered, so the last rows and
//! the error line would be lost. Here the failure waits until they have been sent.
//!
//! In HTTP/1.1 the client then misses the last chunk. HTTP/1.0, which nginx speaks to its upstream by
//! default, ends a whole answer by closing the connection, so there only a TCP reset tells.

use std::{
    convert::Infallible,
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    body::{Body, HttpBody},
    http::Version,
};
use futures::StreamExt;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

/// Time to read the error line. A browser discards what it has not handed on when a connection breaks.
const PAUSE_BEFORE_BREAK: Duration = Duration::from_millis(250);

/// What the answers on a connection tell its socket.
#[derive(Default)]
pub struct Ending {
    /// Only the connection's end delimits the current answer.
    needs_reset: AtomicBool,
    has_failed: AtomicBool,
}

/// The socket lies beneath hyper and TLS, so a flush reaches it only when their buffers are empty.
pub struct Socket {
    stream: TcpStream,
    ending: Arc<Ending>,
    resets_on_close: bool,
}

impl Ending {
    /// The same body, whose failure breaks the connection after all that came before.
    pub fn wrap_body(self: Arc<Self>, body: Body, version: Version) -> Body {
        if body.size_hint().exact().is_some() {
            return body;
        }
        self.needs_reset.store(version == Version::HTTP_10, Relaxed);
        Body::from_stream(body.into_data_stream().then(move |chunk| {
            let ending = self.clone();
            async move {
                if let Ok(chunk) = chunk {
                    return Ok::<_, Infallible>(chunk);
                }
                ending.has_failed.store(true, Relaxed);
                // Hyper flushes whenever it is woken.
                tokio::task::yield_now().await;
                std::future::pending().await
            }
        }))
    }
}

impl Socket {
    pub fn new(stream: TcpStream, ending: Arc<Ending>) -> Self {
        Self { stream, ending, resets_on_close: false }
    }

    /// After a failed answer, waits until the client has had the time to read what was sent.
    pub async fn close(self) -> io::Result<()> {
        if !self.ending.has_failed.load(Relaxed) {
            return Ok(());
        }
        // A reset discards what the system has not sent. With this limit, the socket is writable only
        // when that is nothing, and registering it afresh makes Tokio ask.
        #[cfg(target_os = "linux")]
        SockRef::from(&self.stream).set_tcp_notsent_lowat(1)?;
        let stream = TcpStream::from_std(self.stream.into_std()?)?;
        stream.writable().await?;
        tokio::time::sleep(PAUSE_BEFORE_BREAK).await;
        Ok(())
    }

    /// The reset is prepared before the answer starts, so that it also follows a crash.
    fn for_writing(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        if self.ending.needs_reset.load(Relaxed) && !self.resets_on_close {
            SockRef::from(&self.stream).set_linger(Some(Duration::ZERO))?;
            self.resets_on_close = true;
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.for_writing()?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.for_writing()?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.ending.has_failed.load(Relaxed) {
            return Poll::Ready(Err(io::Error::other("the answer failed half-way")));
        }
        Pin::new(&mut self.stream).poll_flush(context)
    }

    /// Hyper shuts down only after a whole answer.
    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.resets_on_close {
            SockRef::from(&self.stream).set_linger(None)?;
        }
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

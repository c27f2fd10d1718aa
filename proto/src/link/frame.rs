//! A frame: the length of the rest (4 bytes), its kind (1 byte), a request id (8 bytes), and a
//! payload. Numbers are big-endian.

use std::io;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The kind and the id.
const HEADER_BYTES: usize = 9;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Part of the handshake. An empty one makes a stream known to the other side, which Yamux does
    /// only once it carries data.
    Open = 0,
    Request = 1,
    Response = 2,
    /// The server is overloaded or closing. If the request is a write, it was not looked at.
    Busy = 3,
    /// The request was not understood, as when it comes from a later release.
    Unreadable = 4,
    /// The server will answer the requests that it has, and wants no more.
    Closing = 5,
    /// The write has run, but there was no memory for its answer.
    Unanswered = 6,
}

#[derive(Debug)]
pub(super) struct Frame {
    pub kind: Kind,
    pub id: u64,
    pub payload: Bytes,
}

/// A frame whose payload has not been read, so that it can be refused before it takes any memory.
pub(super) struct Header {
    pub kind: Kind,
    pub id: u64,
    pub payload_bytes: usize,
}

impl Frame {
    pub fn empty(kind: Kind, id: u64) -> Self {
        Self { kind, id, payload: Bytes::new() }
    }

    pub async fn write(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let length = (HEADER_BYTES + self.payload.len()) as u32;
        let mut header = [0; 4 + HEADER_BYTES];
        header[..4].copy_from_slice(&length.to_be_bytes());
        header[4] = self.kind as u8;
        header[5..].copy_from_slice(&self.id.to_be_bytes());
        stream.write_all(&header).await?;
        stream.write_all(&self.payload).await
    }
}

impl Header {
    pub async fn read(stream: &mut (impl AsyncRead + Unpin), max_bytes: usize) -> io::Result<Self> {
        use Kind::*;
        let invalid = |cause| io::Error::new(io::ErrorKind::InvalidData, cause);
        let length = stream.read_u32().await? as usize;
        let payload_bytes = match length.checked_sub(HEADER_BYTES) {
            Some(bytes) if bytes <= max_bytes => bytes,
            _ => return Err(invalid("a frame is too short or too long")),
        };
        let code = stream.read_u8().await?;
        let kind = [Open, Request, Response, Busy, Unreadable, Closing, Unanswered]
            .into_iter()
            .find(|&kind| kind as u8 == code)
            .ok_or_else(|| invalid("unknown kind of frame"))?;
        let id = stream.read_u64().await?;
        Ok(Self { kind, id, payload_bytes })
    }

    pub async fn with_payload(self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
        let mut payload = vec![0; self.payload_bytes];
        stream.read_exact(&mut payload).await?;
        Ok(Frame { kind: self.kind, id: self.id, payload: payload.into() })
    }

    /// Reads past the payload without keeping it.
    pub async fn without_payload(self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
        tokio::io::copy(&mut stream.take(self.payload_bytes as u64), &mut tokio::io::sink())
            .await?;
        Ok(Frame::empty(self.kind, self.id))
    }
}

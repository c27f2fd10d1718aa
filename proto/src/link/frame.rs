//! A frame: the length of the rest (4 bytes), its kind (1 byte), a request id (8 bytes), and a
//! payload. Numbers are big-endian.
//!
//! The payload of a large frame does not follow its header directly, but comes in frames of the kind `Piece`.

use std::io;

use bytes::{BufMut, Bytes};
use tokio::io::{AsyncRead, AsyncReadExt};

/// The kind and the id.
const HEADER_BYTES: usize = 9;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Part of the handshake.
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
    /// The next part of the large frame that has been begun.
    Piece = 7,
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

    pub fn header(&self) -> Header {
        Header { kind: self.kind, id: self.id, payload_bytes: self.payload.len() }
    }

    pub fn write(&self, output: &mut Vec<u8>) {
        self.header().write(output);
        output.extend_from_slice(&self.payload);
    }
}

impl Header {
    pub fn write(&self, output: &mut Vec<u8>) {
        output.put_u32((HEADER_BYTES + self.payload_bytes) as u32);
        output.put_u8(self.kind as u8);
        output.put_u64(self.id);
    }

    pub async fn read(stream: &mut (impl AsyncRead + Unpin), max_bytes: usize) -> io::Result<Self> {
        use Kind::*;
        let invalid = |cause| io::Error::new(io::ErrorKind::InvalidData, cause);
        let length = stream.read_u32().await? as usize;
        let payload_bytes = match length.checked_sub(HEADER_BYTES) {
            Some(bytes) if bytes <= max_bytes => bytes,
            _ => return Err(invalid("a frame is too short or too long")),
        };
        let code = stream.read_u8().await?;
        let kind = [Open, Request, Response, Busy, Unreadable, Closing, Unanswered, Piece]
            .into_iter()
            .find(|&kind| kind as u8 == code)
            .ok_or_else(|| invalid("unknown kind of frame"))?;
        let id = stream.read_u64().await?;
        Ok(Self { kind, id, payload_bytes })
    }

    pub async fn with_payload(self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
        let mut payload = Vec::with_capacity(self.payload_bytes);
        self.append_payload(stream, &mut payload).await?;
        Ok(Frame { kind: self.kind, id: self.id, payload: payload.into() })
    }

    pub async fn append_payload(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        payload: &mut Vec<u8>,
    ) -> io::Result<()> {
        let mut rest = stream.take(self.payload_bytes as u64);
        while rest.limit() > 0 {
            if rest.read_buf(payload).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    /// Reads past the payload without keeping it.
    pub async fn without_payload(self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
        tokio::io::copy(&mut stream.take(self.payload_bytes as u64), &mut tokio::io::sink())
            .await?;
        Ok(Frame::empty(self.kind, self.id))
    }
}

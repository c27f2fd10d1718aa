//! A frame: its kind (1 byte), a request id (8 bytes, big-endian), and a payload.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Makes a stream known to the other side, which Yamux does only once it carries data.
    Open = 0,
    Request = 1,
    Response = 2,
    /// The server is overloaded or closing. If the request is a write, it was not looked at.
    Busy = 3,
    /// The request was not understood, as when it comes from a later release.
    Unreadable = 4,
    /// The server will answer what it has, and wants no more.
    Closing = 5,
}

#[derive(Debug)]
pub(super) struct Frame {
    pub kind: Kind,
    pub id: u64,
    pub payload: Bytes,
}

impl Frame {
    pub const HEADER_BYTES: usize = 9;

    pub fn empty(kind: Kind, id: u64) -> Self {
        Self { kind, id, payload: Bytes::new() }
    }

    pub fn encode(&self) -> Bytes {
        let mut bytes = BytesMut::with_capacity(Self::HEADER_BYTES + self.payload.len());
        bytes.put_u8(self.kind as u8);
        bytes.put_u64(self.id);
        bytes.put_slice(&self.payload);
        bytes.freeze()
    }

    pub fn decode(mut bytes: Bytes) -> io::Result<Self> {
        use Kind::*;
        let code = bytes.try_get_u8()?;
        let kind = [Open, Request, Response, Busy, Unreadable, Closing]
            .into_iter()
            .find(|&kind| kind as u8 == code)
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "unknown kind of frame"))?;
        Ok(Self { kind, id: bytes.try_get_u64()?, payload: bytes })
    }
}

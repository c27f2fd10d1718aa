//! Replies, and their bytes in RESP2 and RESP3.

use std::fmt::{Display, Write};

use bytes::{BufMut, Bytes, BytesMut};
use kruh_proto::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

/// What a reply takes in memory besides its bytes.
pub(crate) const REPLY_BYTES: usize = 48;
/// An error quotes no more than this of what a client has sent.
const QUOTED_BYTES: usize = 128;

/// A script's reply is the only one that nests deeply, and its depth is bounded where it is made.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reply {
    Status(Bytes),
    Error(Fault),
    Integer(i64),
    Bulk(Bytes),
    Null,
    /// RESP2 tells an absent array from an absent string.
    NullArray,
    Array(Vec<Reply>),
    /// Names and their values in turn.
    Map(Vec<Reply>),
}

/// An error as clients see it: a code in capitals, and a message.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fault(pub String);

pub(crate) type Outcome = Result<Reply, Fault>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    Resp2 = 2,
    Resp3 = 3,
}

impl Reply {
    pub const OK: Self = Self::status("OK");

    pub const fn status(text: &'static str) -> Self {
        Self::Status(Bytes::from_static(text.as_bytes()))
    }

    pub fn text(text: impl Into<Bytes>) -> Self {
        Self::Bulk(text.into())
    }

    pub fn or_null(value: Option<Bytes>) -> Self {
        value.map_or(Self::Null, Self::Bulk)
    }

    pub fn count(count: usize) -> Self {
        Self::Integer(count as i64)
    }

    pub fn flag(is_set: bool) -> Self {
        Self::Integer(is_set.into())
    }

    pub fn strings(strings: impl IntoIterator<Item = Bytes>) -> Self {
        Self::Array(strings.into_iter().map(Self::Bulk).collect())
    }

    pub fn footprint(&self) -> usize {
        REPLY_BYTES
            + match self {
                Self::Status(text) | Self::Bulk(text) => text.len(),
                Self::Error(Fault(text)) => text.len(),
                Self::Array(items) | Self::Map(items) => items.iter().map(Self::footprint).sum(),
                Self::Integer(_) | Self::Null | Self::NullArray => 0,
            }
    }

    pub fn encode(&self, protocol: Protocol, output: &mut BytesMut) {
        match (self, protocol) {
            (Self::Status(text), _) => put_line(b'+', text, output),
            (Self::Error(Fault(text)), _) => put_line(b'-', text.as_bytes(), output),
            (Self::Integer(integer), _) => put_number(':', integer, output),
            (Self::Bulk(bytes), _) => {
                put_number('$', bytes.len(), output);
                output.put_slice(bytes);
                output.put_slice(b"\r\n");
            }
            (Self::Null | Self::NullArray, Protocol::Resp3) => output.put_slice(b"_\r\n"),
            (Self::Null, Protocol::Resp2) => output.put_slice(b"$-1\r\n"),
            (Self::NullArray, Protocol::Resp2) => output.put_slice(b"*-1\r\n"),
            (Self::Array(items), _) | (Self::Map(items), Protocol::Resp2) => {
                put_number('*', items.len(), output);
                items.iter().for_each(|item| item.encode(protocol, output));
            }
            (Self::Map(items), Protocol::Resp3) => {
                put_number('%', items.len() / 2, output);
                items.iter().for_each(|item| item.encode(protocol, output));
            }
        }
    }
}

impl From<Outcome> for Reply {
    fn from(outcome: Outcome) -> Self {
        outcome.unwrap_or_else(Self::Error)
    }
}

/// A line may hold a client's text, which must neither end it nor reach a terminal as a control.
fn put_line(kind: u8, text: &[u8], output: &mut BytesMut) {
    output.put_u8(kind);
    output.extend(text.iter().map(|&byte| if byte.is_ascii_control() { b' ' } else { byte }));
    output.put_slice(b"\r\n");
}

fn put_number(kind: char, number: impl Display, output: &mut BytesMut) {
    write!(output, "{kind}{number}\r\n").expect("the buffer grows");
}

impl Fault {
    pub fn new(message: impl Display) -> Self {
        Self(format!("ERR {message}"))
    }

    pub fn no_token() -> Self {
        Self("NOAUTH Authentication required.".to_owned())
    }

    pub fn syntax() -> Self {
        Self::new("syntax error")
    }

    pub fn arity(command: &str) -> Self {
        Self::new(format_args!("wrong number of arguments for '{command}' command"))
    }

    pub fn unknown_subcommand(command: &str, subcommand: &[u8]) -> Self {
        Self::new(format_args!("unknown subcommand '{}' of '{command}'", quoted(subcommand)))
    }
}

/// Clients send a command again by themselves after `TRYAGAIN`, `LOADING`, `READONLY`, `CLUSTERDOWN` or `MASTERDOWN`,
/// and some send its whole pipeline again. No client knows the codes here, so none repeats what may have taken effect.
impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Unavailable => "UNAVAILABLE",
            ErrorKind::OutcomeUnknown => "UNKNOWN",
            ErrorKind::Denied => "NOPERM",
            _ => "ERR",
        };
        Self(format!("{code} {error}"))
    }
}

/// The start of a client's text, for an error's message.
pub(crate) fn quoted(text: &[u8]) -> impl Display {
    text[..text.len().min(QUOTED_BYTES)].escape_ascii()
}

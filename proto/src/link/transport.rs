//! Makes an encrypted stream of a socket.
//!
//! The two ends first name their encryption by multistream-select. That is how this release and the first, which has
//! libp2p's Noise, recognise each other.

use std::io;

use multistream_select::{Version, dialer_select_proto, listener_select_proto};
use tokio::{io::BufReader, net::TcpStream};
use tokio_rustls::TlsStream;
use tokio_util::compat::TokioAsyncReadCompatExt;

use super::{Identity, identity::PublicKey, tls};

const TLS: &str = "/kruh/tls";
pub(super) const NOISE: &str = "/noise";
/// Rustls asks for 4 KiB at a time, which would be a system call each.
const READ_BYTES: usize = 64 << 10;

/// A TCP stream, or memory in a test.
pub trait Socket: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin + 'static {}

impl<S: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin + 'static> Socket for S {}

pub(super) type Stream = Box<TlsStream<Buffered>>;

type Buffered = BufReader<Box<dyn Socket>>;

pub(super) enum Opened {
    /// The other end has proved that it holds this key.
    Secured(PublicKey, Stream),
    /// The other end runs the first release.
    FirstRelease(Buffered),
}

/// A small frame cannot overtake what the system has queued, which would take seconds on a slow network. Where the
/// system has no such limit, the link works without.
pub fn limit_unsent_bytes(_socket: &TcpStream) {
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(_socket).set_tcp_notsent_lowat(128 << 10);
}

pub(super) async fn outbound(socket: impl Socket, identity: &Identity) -> io::Result<Opened> {
    let mut socket = buffered(socket);
    // The first release declines the first offer and takes the second. So would any other program that is built on libp2p.
    if dialer_select_proto((&mut socket).compat(), [TLS, NOISE], Version::V1).await?.0 == NOISE {
        return Ok(Opened::FirstRelease(socket));
    }
    let (remote, stream) = tls::connect(socket, identity).await?;
    Ok(Opened::Secured(remote, stream.into()))
}

pub(super) async fn inbound(socket: impl Socket, identity: &Identity) -> io::Result<Opened> {
    let mut socket = buffered(socket);
    if listener_select_proto((&mut socket).compat(), [TLS, NOISE]).await?.0 == NOISE {
        return Ok(Opened::FirstRelease(socket));
    }
    let (remote, stream) = tls::accept(socket, identity).await?;
    Ok(Opened::Secured(remote, stream.into()))
}

fn buffered(socket: impl Socket) -> Buffered {
    BufReader::with_capacity(READ_BYTES, Box::new(socket))
}

//! Upgrades a TCP stream as libp2p does: multistream-select, Noise, then Yamux.
//!
//! The socket is our own, because libp2p's listener lets two daemons share a port. There is no
//! swarm either: a link needs two streams, and nothing else that a swarm offers.

use std::{future::poll_fn, io};

use futures::{AsyncRead, AsyncWrite, FutureExt, future::BoxFuture};
use libp2p::{
    PeerId,
    core::upgrade::{InboundConnectionUpgrade, OutboundConnectionUpgrade, UpgradeInfo},
    noise,
};
use multistream_select::{Negotiated, Version, dialer_select_proto, listener_select_proto};
use tokio::{io::BufReader, sync::mpsc};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};

use super::Identity;

const STREAMS: usize = 2;
const READ_BYTES: usize = 64 << 10;
const YAMUX: &str = "/yamux/1.0.0";
/// The most that a stream sends at once. Each piece costs a system call, and this fits one of Noise's messages.
pub(super) const WRITE_BYTES: usize = 60 << 10;

pub(super) type Stream = Compat<yamux::Stream>;

/// A TCP stream, or memory in a test.
pub trait Socket: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin + 'static {}

impl<S: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin + 'static> Socket for S {}

/// Moves bytes between the socket and the streams, for as long as it is polled. A driver never
/// ends: when the socket closes, the streams give what they have buffered and then end.
pub(super) type Driver = BoxFuture<'static, io::Error>;

pub(super) async fn outbound(
    socket: impl Socket,
    identity: &Identity,
) -> io::Result<(PeerId, Driver, [Stream; STREAMS])> {
    let (remote, secured) = propose(buffered(socket), noise_config(identity)?).await?;
    let (_, secured) = dialer_select_proto(secured, [YAMUX], Version::V1).await?;
    let mut muxer = yamux::Connection::new(secured, yamux_config(), yamux::Mode::Client);
    let first = poll_fn(|cx| muxer.poll_new_outbound(cx)).await.map_err(io::Error::other)?;
    let second = poll_fn(|cx| muxer.poll_new_outbound(cx)).await.map_err(io::Error::other)?;
    let driver = async move {
        while let Some(Ok(_)) = poll_fn(|cx| muxer.poll_next_inbound(cx)).await {}
        drop(muxer);
        std::future::pending().await
    };
    Ok((remote, driver.boxed(), [first.compat(), second.compat()]))
}

pub(super) async fn inbound(
    socket: impl Socket,
    identity: &Identity,
) -> io::Result<(PeerId, Driver, mpsc::Receiver<Stream>)> {
    let (remote, secured) = agree(buffered(socket), noise_config(identity)?).await?;
    let (_, secured) = listener_select_proto(secured, [YAMUX]).await?;
    let mut muxer = yamux::Connection::new(secured, yamux_config(), yamux::Mode::Server);
    let (opened, streams) = mpsc::channel(STREAMS);
    let driver = async move {
        while let Some(Ok(stream)) = poll_fn(|cx| muxer.poll_next_inbound(cx)).await {
            if opened.try_send(stream.compat()).is_err() {
                break;
            }
        }
        drop(muxer);
        drop(opened);
        std::future::pending().await
    };
    Ok((remote, driver.boxed(), streams))
}

/// Noise asks for 8 KiB at a time, which would be a system call each.
fn buffered<S: Socket>(socket: S) -> Compat<BufReader<S>> {
    BufReader::with_capacity(READ_BYTES, socket).compat()
}

fn noise_config(identity: &Identity) -> io::Result<noise::Config> {
    noise::Config::new(&identity.0).map_err(io::Error::other)
}

fn yamux_config() -> yamux::Config {
    let mut config = yamux::Config::default();
    config.set_max_num_streams(STREAMS).set_split_send_size(WRITE_BYTES);
    config
}

async fn propose<S, U>(stream: S, upgrade: U) -> io::Result<U::Output>
where
    S: AsyncRead + AsyncWrite + Unpin,
    U: OutboundConnectionUpgrade<Negotiated<S>> + UpgradeInfo<Info = &'static str>,
    U::Error: std::error::Error + Send + Sync + 'static,
{
    let protocols: Vec<_> = upgrade.protocol_info().into_iter().collect();
    let (protocol, stream) = dialer_select_proto(stream, protocols, Version::V1).await?;
    upgrade.upgrade_outbound(stream, protocol).await.map_err(io::Error::other)
}

async fn agree<S, U>(stream: S, upgrade: U) -> io::Result<U::Output>
where
    S: AsyncRead + AsyncWrite + Unpin,
    U: InboundConnectionUpgrade<Negotiated<S>> + UpgradeInfo<Info = &'static str>,
    U::Error: std::error::Error + Send + Sync + 'static,
{
    let protocols: Vec<_> = upgrade.protocol_info().into_iter().collect();
    let (protocol, stream) = listener_select_proto(stream, protocols).await?;
    upgrade.upgrade_inbound(stream, protocol).await.map_err(io::Error::other)
}

//! Tells a program of the first release that it must upgrade, in the only way that it can read: over Noise and Yamux.

use std::{future::poll_fn, io};

use libp2p::{core::upgrade::InboundConnectionUpgrade, identity::Keypair, noise};
use multistream_select::listener_select_proto;
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};

use super::{
    Identity, Rejection,
    handshake::reject,
    transport::{NOISE, Socket},
};

const YAMUX: &str = "/yamux/1.0.0";

/// The ends of `socket` must have agreed on Noise.
pub(super) async fn refuse(
    socket: impl Socket,
    identity: &Identity,
    rejection: &Rejection,
) -> io::Result<()> {
    // With another key, a peer would take this node for one of another cluster.
    let noise = noise_config(identity)?;
    let (_, secured) =
        noise.upgrade_inbound(socket.compat(), NOISE).await.map_err(io::Error::other)?;
    let (_, secured) = listener_select_proto(secured, [YAMUX]).await?;
    let mut config = yamux::Config::default();
    config.set_max_num_streams(2);
    let mut muxer = yamux::Connection::new(secured, config, yamux::Mode::Server);
    let mut next_stream = async || poll_fn(|cx| muxer.poll_next_inbound(cx)).await;
    let first = next_stream().await.ok_or(io::ErrorKind::UnexpectedEof)?;
    let mut first = first.map_err(io::Error::other)?.compat();
    // Bytes move only while the muxer is polled.
    tokio::select! {
        biased;
        rejected = reject(&mut first, rejection) => rejected,
        _ = next_stream() => Ok(()),
    }
}

fn noise_config(identity: &Identity) -> io::Result<noise::Config> {
    let key_pair = Keypair::ed25519_from_bytes(identity.seed).map_err(io::Error::other)?;
    noise::Config::new(&key_pair).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use futures::{AsyncReadExt, AsyncWriteExt, future::join};
    use libp2p::core::upgrade::OutboundConnectionUpgrade;
    use multistream_select::{Version, dialer_select_proto};
    use tokio::io::DuplexStream;

    use super::*;
    use crate::{Id, link::accept};

    /// Dials as the first release does. Returns the id that it would give the node, and the frame of the answer.
    async fn dial(socket: DuplexStream) -> (Id, [u8; 17]) {
        let (_, socket) = dialer_select_proto(socket.compat(), [NOISE], Version::V1).await.unwrap();
        let noise = noise_config(&Identity::from_seed([2; 32])).unwrap();
        let (node, secured) = noise.upgrade_outbound(socket, NOISE).await.unwrap();
        let (_, secured) = dialer_select_proto(secured, [YAMUX], Version::V1).await.unwrap();
        let mut muxer = yamux::Connection::new(secured, Default::default(), yamux::Mode::Client);
        let mut stream = poll_fn(|cx| muxer.poll_new_outbound(cx)).await.unwrap();
        let mut answer = [0; 17];
        let greet = async {
            stream.write_all(&[&[0, 0, 0, 13][..], &[0; 9], &[1, 1, 0, 0]].concat()).await?;
            stream.read_exact(&mut answer).await
        };
        tokio::select! {
            biased;
            greeted = greet => greeted.unwrap(),
            _ = poll_fn(|cx| muxer.poll_next_inbound(cx)) => panic!("the node has hung up"),
        }
        (Id::hash(node.as_ref().digest()), answer)
    }

    #[tokio::test]
    async fn it_knows_the_node_by_the_same_id_and_is_told_the_version() {
        let identity = Identity::from_seed([1; 32]);
        let (near, far) = tokio::io::duplex(1 << 16);
        let accepting = accept(far, &identity, None, |_, _| panic!("it was let in"));
        let ((id, answer), accepted) = join(dial(near), accepting).await;
        assert_eq!(id, identity.id());
        assert_eq!(answer[..], [&[0, 0, 0, 13][..], &[0; 9], &[0, 0, 9, 9]].concat());
        assert_eq!(accepted.unwrap().err(), Some(Rejection::Version(9, 9)));
    }
}

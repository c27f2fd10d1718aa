//! What the fuzzers in `fuzz/` run: a real listener in memory, fed with any bytes at each layer of
//! the protocol. The listener must end when the bytes do, without a panic.

use std::{fmt::Debug, time::Duration};

use futures::{FutureExt, future::join};
use serde::{Serialize, de::DeserializeOwned};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio_util::sync::CancellationToken;

use super::{
    Budget, Caller, Identity, Secret, Welcome, accept,
    frame::Header,
    transport::{self, Opened},
};
use crate::{Cluster, Peer, client, codec, limits};

const CLUSTER: Cluster = Cluster { id: 1, replicas: 3 };

pub trait Message: Serialize + DeserializeOwned + Debug {}

impl<T: Serialize + DeserializeOwned + Debug> Message for T {}

/// Reads one frame. Whatever it decodes to is a valid message, and so survives another round trip.
pub fn frame<PeerRequest: Message, PeerResponse: Message>(mut bytes: &[u8]) {
    fn round_trip<T: Message>(payload: &[u8]) {
        if let Ok(message) = codec::decode::<T>(payload) {
            let encoded = codec::encode(&message);
            assert_eq!(codec::encode(&codec::decode::<T>(&encoded).unwrap()), encoded);
        }
    }
    let read = async {
        Header::read(&mut bytes, limits::FRAME_BYTES).await?.with_payload(&mut bytes).await
    };
    if let Ok(payload) = read.now_or_never().unwrap().map(|frame| frame.payload) {
        round_trip::<client::Request>(&payload);
        round_trip::<client::Response>(&payload);
        round_trip::<PeerRequest>(&payload);
        round_trip::<PeerResponse>(&payload);
    }
}

/// The first byte says whether the listener has a secret, and whether the rest goes to the bare
/// socket or into the stream behind TLS. Returns whether the caller was let in.
pub fn handshake(bytes: &[u8]) -> bool {
    let Some((&choice, bytes)) = bytes.split_first() else { return false };
    let secret = (choice & 1 == 1).then(|| Secret::new("a secret of enough bytes").unwrap());
    let (near, far) = tokio::io::duplex(1 << 20);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let both = join(listen(far, secret.as_ref()), send(near, choice & 2 == 2, bytes));
    let (is_in, _) = runtime.enable_time().start_paused(true).build().unwrap().block_on(both);
    assert!(!is_in || secret.is_none(), "let in without the secret");
    is_in
}

async fn listen(socket: DuplexStream, secret: Option<&Secret>) -> bool {
    let identity = Identity::from_seed([1; 32]);
    let node = Peer { id: identity.id(), address: "a:1".parse().unwrap(), zone: None };
    let welcome = |_, _: &Caller| Ok(Welcome::new(node, CLUSTER));
    let Ok(Ok(incoming)) = accept(socket, &identity, secret, welcome).await else { return false };
    let closing = CancellationToken::new();
    let budget = Budget::new(1 << 20);
    let _ = incoming.serve(&closing, &budget, async |echo: client::Request| echo).await;
    true
}

async fn send(mut socket: DuplexStream, is_secured: bool, bytes: &[u8]) -> std::io::Result<()> {
    // The clock is paused, so this passes as soon as the listener has nothing left to do.
    let idle = || tokio::time::sleep(Duration::from_secs(1));
    if !is_secured {
        socket.write_all(bytes).await?;
        idle().await;
        return Ok(());
    }
    let opened = transport::outbound(socket, &Identity::from_seed([2; 32])).await?;
    let Opened::Secured(_, mut stream) = opened else { unreachable!("both are of this release") };
    stream.write_all(bytes).await?;
    stream.flush().await?;
    idle().await;
    Ok(())
}

#[test]
fn a_hello_gets_in_unless_it_is_damaged_or_lacks_the_secret() {
    let hello = |choice, newest| {
        handshake(&[&[choice, 0, 0, 0, 13][..], &[0; 9], &[1, newest, 0, 0]].concat())
    };
    assert!(hello(2, 9) && hello(2, 10));
    assert!(!hello(2, 8) && !hello(3, 9) && !hello(0, 9));
    // A length past the limit of a handshake's frames.
    assert!(!handshake(&[2, 0xff, 0xff, 0xff, 0xff]));
    frame::<u8, u8>(&[&[0, 0, 0, 12, 1][..], &[0; 8], &[9, 5, 0]].concat());
}

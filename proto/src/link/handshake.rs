//! The first exchange on a link. It settles the protocol version and the cluster, and each side
//! proves that it holds the secret, or the key of a token, which a node derives from the secret.

use std::{io, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream::FuturesUnordered};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    Caller, Connection, Identity, Incoming, Pass, Rejection, Secret, Welcome,
    credentials::Proof,
    frame::{Frame, Header, Kind},
    identity::PublicKey,
    transport::{self, Opened, Socket, Stream},
    wire::Link,
};
use crate::{Address, Id, access::TokenId, codec};

/// The oldest and the newest version of the protocol that this release speaks.
const VERSIONS: (u16, u16) = (9, 9);
const FIRST_VERSION: u16 = 1;
/// The most that a stranger can make a node read once the encryption is set up.
const HANDSHAKE_FRAME_BYTES: usize = 4096;
/// Four round trips, with time to spare on any network.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// TCP doubles its pauses while a host is away. A fresh try this often finds it as it returns.
const CONNECT_INTERVAL: Duration = Duration::from_secs(1);

const DIALER: &str = "kruh dialer";
const LISTENER: &str = "kruh listener";

#[derive(Serialize, Deserialize)]
enum Credential {
    None,
    Secret(Proof),
    Token(TokenId, Proof),
}

#[derive(Serialize, Deserialize)]
struct Hello {
    versions: (u16, u16),
    caller: Caller,
    credential: Credential,
}

#[derive(Serialize, Deserialize)]
enum Verdict {
    Rejected(Rejection),
    Welcome { version: u16, welcome: Welcome, credential: Credential },
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DialError {
    #[error("{0}")]
    Unreachable(String),
    #[error("another node answers there now")]
    OtherNode,
    #[error("a node of another cluster answers there now")]
    Stranger,
    #[error(transparent)]
    Rejected(#[from] Rejection),
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(match error.kind() {
            io::ErrorKind::ConnectionRefused => "connection refused".to_owned(),
            _ => error.to_string(),
        })
    }
}

/// Opens a link to the node at `address`, which must be `expected` if that is given.
pub async fn dial(
    address: &Address,
    expected: Option<Id>,
    identity: &Identity,
    pass: Option<&Pass>,
    caller: Caller,
) -> Result<(Connection, Welcome), DialError> {
    let dial = async {
        let socket = connect(address).await?;
        socket.set_nodelay(true)?;
        transport::limit_unsent_bytes(&socket);
        let opened = transport::outbound(socket, identity)
            .await
            .map_err(|error| io::Error::other(format!("no Kruh node answers there ({error})")))?;
        let Opened::Secured(remote, mut stream) = opened else {
            return Err(Rejection::Version(FIRST_VERSION, FIRST_VERSION).into());
        };
        let ends = Ends { local: identity.public_key, remote };
        let welcome = ends.greet(&mut stream, pass, caller).await;
        // A stranger is greeted too, so that both sides can log what is wrong. A node that cannot
        // open its store yet has a stand-in key.
        let is_stranger = expected.is_some_and(|id| id != remote.node_id());
        let welcome = match welcome {
            Err(DialError::Rejected(rejection)) if rejection.is_passing() => {
                return Err(rejection.into());
            }
            Err(DialError::Rejected(_)) if is_stranger => return Err(DialError::Stranger),
            _ if is_stranger => return Err(DialError::OtherNode),
            welcome => welcome?,
        };
        Ok((Connection::start(Link(stream)), welcome))
    };
    with_timeout(dial).await?
}

async fn connect(address: &Address) -> io::Result<TcpStream> {
    let mut tries = FuturesUnordered::new();
    loop {
        tries.push(TcpStream::connect(address.as_str()));
        if let Ok(Some(outcome)) = tokio::time::timeout(CONNECT_INTERVAL, tries.next()).await {
            return outcome;
        }
    }
}

/// Lets the other end of `socket` in, or tells it why not. `receive_caller` gets the caller's id
/// and its own account of itself, only after it has proved its right to call.
pub async fn accept(
    socket: impl Socket,
    identity: &Identity,
    secret: Option<&Secret>,
    receive_caller: impl FnOnce(Id, &Caller) -> Result<Welcome, Rejection>,
) -> io::Result<Result<Incoming, Rejection>> {
    let accept = async {
        let (remote, mut stream) = match transport::inbound(socket, identity).await? {
            Opened::Secured(remote, stream) => (remote, stream),
            Opened::FirstRelease(_socket) => {
                let rejection = Rejection::Version(VERSIONS.0, VERSIONS.1);
                #[cfg(feature = "first-release")]
                super::first_release::refuse(_socket, identity, &rejection).await?;
                return Ok(Err(rejection));
            }
        };
        let ends = Ends { local: identity.public_key, remote };
        let hello = receive(&mut stream).await?;
        match ends.judge(&hello, secret, receive_caller)? {
            Ok((caller, token, verdict)) => {
                send(&mut stream, &verdict).await?;
                Ok(Ok(Incoming { remote: remote.node_id(), caller, token, link: Link(stream) }))
            }
            Err(rejection) => {
                reject(&mut stream, &rejection).await?;
                Ok(Err(rejection))
            }
        }
    };
    with_timeout(accept).await?
}

/// Closing could lose the verdict, so this waits for the other end to hang up.
pub(super) async fn reject(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    rejection: &Rejection,
) -> io::Result<()> {
    send(stream, &Verdict::Rejected(rejection.clone())).await?;
    let mut rest = stream.take(2 * HANDSHAKE_FRAME_BYTES as u64);
    let _ = tokio::io::copy(&mut rest, &mut tokio::io::sink()).await;
    Ok(())
}

/// The two ends of a link, as TLS has authenticated them.
struct Ends {
    local: PublicKey,
    remote: PublicKey,
}

type Admission = (Caller, Option<TokenId>, Verdict);

impl Ends {
    async fn greet(
        &self,
        stream: &mut Stream,
        pass: Option<&Pass>,
        caller: Caller,
    ) -> Result<Welcome, DialError> {
        let hello = Hello { versions: VERSIONS, caller, credential: self.credential(pass, DIALER) };
        send(stream, &hello).await?;
        match decode(&receive(stream).await?)? {
            Verdict::Rejected(rejection) => Err(rejection.into()),
            Verdict::Welcome { version, welcome, credential } => {
                if common_version((version, version)).is_none() {
                    return Err(Rejection::Version(version, version).into());
                }
                self.check(pass, LISTENER, &credential).map_err(|_| Rejection::WrongSecret)?;
                if welcome.node.id != self.remote.node_id() {
                    return Err(DialError::OtherNode);
                }
                Ok(welcome)
            }
        }
    }

    /// Decides whether the sender of `hello` is let in. The versions come first and are read alone,
    /// since the rest may be of a later release.
    fn judge(
        &self,
        hello: &[u8],
        secret: Option<&Secret>,
        receive_caller: impl FnOnce(Id, &Caller) -> Result<Welcome, Rejection>,
    ) -> io::Result<Result<Admission, Rejection>> {
        let Some(version) = common_version(decode(hello)?) else {
            return Ok(Err(Rejection::Version(VERSIONS.0, VERSIONS.1)));
        };
        let Hello { caller, credential, .. } = decode(hello)?;
        let token = if let Credential::Token(id, _) = credential { Some(id) } else { None };
        let pass = secret.map(|secret| match token {
            Some(id) => Pass::from(secret.token(id)),
            None => secret.clone().into(),
        });
        if let Err(rejection) = self.check(pass.as_ref(), DIALER, &credential) {
            return Ok(Err(rejection));
        }
        if token.is_some() && caller != Caller::Client {
            return Ok(Err(Rejection::TokenOfPeer));
        }
        let welcome = match receive_caller(self.remote.node_id(), &caller) {
            Ok(welcome) => welcome,
            Err(rejection) => return Ok(Err(rejection)),
        };
        if let Caller::Peer(introduction) = &caller
            && introduction.cluster != welcome.cluster
        {
            return Ok(Err(Rejection::OtherCluster(welcome.cluster)));
        }
        let credential = self.credential(pass.as_ref(), LISTENER);
        Ok(Ok((caller, token, Verdict::Welcome { version, welcome, credential })))
    }

    fn credential(&self, pass: Option<&Pass>, side: &str) -> Credential {
        let Some(Pass { key, token }) = pass else { return Credential::None };
        let proof = key.prove(side, self.local, self.remote);
        match token {
            Some(id) => Credential::Token(*id, proof),
            None => Credential::Secret(proof),
        }
    }

    /// The other end must hold the key of `pass`, whatever kind of key it claims.
    fn check(
        &self,
        pass: Option<&Pass>,
        side: &str,
        credential: &Credential,
    ) -> Result<(), Rejection> {
        let (pass, proof, wrong) = match (pass, credential) {
            (None, Credential::None) => return Ok(()),
            (None, _) => return Err(Rejection::NoSecret),
            (Some(_), Credential::None) => return Err(Rejection::SecretNeeded),
            (Some(pass), Credential::Secret(proof)) => (pass, proof, Rejection::WrongSecret),
            (Some(pass), Credential::Token(_, proof)) => (pass, proof, Rejection::WrongToken),
        };
        if pass.key.verify(side, self.remote, self.local, proof) { Ok(()) } else { Err(wrong) }
    }
}

fn common_version((oldest, newest): (u16, u16)) -> Option<u16> {
    let version = newest.min(VERSIONS.1);
    (version >= oldest.max(VERSIONS.0)).then_some(version)
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let mut bytes = Vec::new();
    Frame { kind: Kind::Open, id: 0, payload: codec::encode(message) }.write(&mut bytes);
    stream.write_all(&bytes).await?;
    stream.flush().await
}

async fn receive(stream: &mut Stream) -> io::Result<Bytes> {
    let header = Header::read(stream, HANDSHAKE_FRAME_BYTES).await?;
    Ok(header.with_payload(stream).await?.payload)
}

/// Bytes after the message are ignored, so that a later release can add to its end.
fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let (message, _) = codec::decode_front(bytes).map_err(io::Error::other)?;
    Ok(message)
}

async fn with_timeout<T>(handshake: impl Future<Output = T>) -> io::Result<T> {
    tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake)
        .await
        .map_err(|_| io::Error::new(io::ErrorKind::TimedOut, "it does not answer"))
}

#[cfg(test)]
mod tests;

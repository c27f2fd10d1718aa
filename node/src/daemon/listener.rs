//! Accepts links from peers and clients, and passes their requests to the node.

use std::{sync::Arc, time::Duration};

use kruh_node::Node;
use kruh_proto::link::{self, Caller, Identity, Incoming, Rejection, Secret};
use parking_lot::Mutex;
use tokio::{net::TcpListener, sync::Semaphore, task::JoinSet, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::NodeSlot;

/// Sockets that have not proved anything yet. More are closed at once.
const MOST_HANDSHAKES: usize = 512;
/// As when the process is out of file descriptors.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);
/// Whoever is refused tends to try again, and must not flood the log.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

struct Door {
    identity: Identity,
    secret: Option<Secret>,
    node: NodeSlot,
    closing: CancellationToken,
    handshakes: Semaphore,
    last_warning: Mutex<Option<Instant>>,
}

/// Returns once `closing` is cancelled and every caller has hung up.
pub async fn serve(
    listener: TcpListener,
    identity: Identity,
    secret: Option<Secret>,
    node: NodeSlot,
    closing: CancellationToken,
) {
    let (handshakes, last_warning) = (Semaphore::new(MOST_HANDSHAKES), Mutex::default());
    let door = Arc::new(Door { identity, secret, node, closing, handshakes, last_warning });
    let mut links = JoinSet::new();
    while let Some(accepted) = door.closing.run_until_cancelled(listener.accept()).await {
        while links.try_join_next().is_some() {}
        match accepted {
            Ok((socket, from)) => drop(links.spawn(door.clone().admit(socket, from))),
            Err(error) => {
                door.warn(format_args!("cannot accept a connection: {error}"));
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
    drop(listener);
    links.join_all().await;
}

impl Door {
    async fn admit(self: Arc<Self>, socket: tokio::net::TcpStream, from: std::net::SocketAddr) {
        let Ok(permit) = self.handshakes.try_acquire() else {
            return self.warn(format_args!("too many handshakes at once; dropped one from {from}"));
        };
        let node = self.node.get();
        let welcome = node.map(|node| node.welcome());
        let accepted = link::accept(socket, &self.identity, self.secret.as_ref(), welcome).await;
        drop(permit);
        match (accepted, node) {
            (Ok(Ok(incoming)), Some(node)) => self.answer(incoming, node).await,
            (Ok(Ok(_) | Err(Rejection::Starting)), _) => {}
            (Ok(Err(rejection)), _) => {
                self.warn(format_args!("refused {from}: {}", fault(&rejection)))
            }
            (Err(error), _) => tracing::debug!("handshake with {from} failed: {error}"),
        }
    }

    async fn answer(&self, incoming: Incoming, node: &Arc<Node>) {
        let remote = incoming.remote;
        let ended = match incoming.caller {
            Caller::Client => {
                let serve = |request| {
                    let node = node.clone();
                    async move { node.serve_client(request).await }
                };
                incoming.serve(&self.closing, serve).await
            }
            Caller::Peer(_) => {
                let serve = |request| {
                    let node = node.clone();
                    async move { node.serve_peer(remote, request).await }
                };
                incoming.serve(&self.closing, serve).await
            }
        };
        if let Err(error) = ended {
            tracing::debug!("link from {remote:.8} broke: {error}");
        }
    }

    fn warn(&self, message: std::fmt::Arguments) {
        let mut last = self.last_warning.lock();
        if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!("{message}");
        }
    }
}

/// A rejection as seen from this side.
fn fault(rejection: &Rejection) -> &'static str {
    match rejection {
        Rejection::Version(..) => "it speaks no protocol version that this release does",
        Rejection::SecretNeeded => "it gave no secret",
        Rejection::WrongSecret => "it has a different secret",
        Rejection::NoSecret => "it expects a secret, and this node has none",
        Rejection::OtherCluster(_) => "it belongs to another cluster",
        Rejection::Starting => "this node has not joined a cluster yet",
    }
}

//! Accepts links from peers and clients, and passes their requests to the node.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use kruh_proto::link::{self, Caller, Incoming, Rejection};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    time::Instant,
};

use crate::{
    connection_limit::ConnectionLimit, open_cursors::OpenCursors, protocol::NodeHandle,
    shared::Shared, sockets::accept_all,
};

/// The limit on sockets whose callers are not authenticated yet.
const MAX_HANDSHAKES: usize = 512;
const MAX_CLIENTS: usize = 4096;
/// Whoever is refused tends to try again, and must not flood the log.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

struct Server {
    shared: Arc<Shared>,
    handshakes: ConnectionLimit,
    clients: ConnectionLimit,
    last_warning: Mutex<Option<Instant>>,
}

/// Returns once the daemon is closing and every caller has hung up.
pub async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    let server = Arc::new(Server {
        shared,
        handshakes: ConnectionLimit::new(MAX_HANDSHAKES),
        clients: ConnectionLimit::new(MAX_CLIENTS),
        last_warning: Mutex::default(),
    });
    accept_all(listener, &server.shared.closing, |socket, from| server.clone().admit(socket, from))
        .await;
}

impl Server {
    async fn admit(self: Arc<Self>, socket: TcpStream, from: SocketAddr) {
        link::limit_unsent_bytes(&socket);
        // A temporary key serves until the store is open, and a welcome must come with the node's own.
        let had_own_key = self.shared.identity.get().is_some();
        let receive = |from, caller: &Caller| match self.shared.receive(from, caller) {
            Ok(_) if !had_own_key => Err(Rejection::Starting),
            answer => answer,
        };
        let accept =
            link::accept(socket, self.shared.identity(), self.shared.secret.as_ref(), receive);
        let Some(accepted) = self.handshakes.enter().unless_evicted(accept).await else { return };
        match accepted {
            Ok(Ok(incoming)) => {
                if let Ok(node) = self.shared.node() {
                    self.answer(incoming, node).await;
                }
            }
            Ok(Err(rejection)) => self.warn(from, &rejection),
            Err(error) => tracing::debug!("handshake with {from} failed: {error}"),
        }
    }

    async fn answer(&self, incoming: Incoming, node: &NodeHandle) {
        let remote = incoming.remote;
        let Shared { closing, link_budget, .. } = &*self.shared;
        let ended = match incoming.caller {
            Caller::Client | Caller::Newcomer(_) => {
                let slot = self.clients.enter();
                let token = incoming.token;
                let cursors = Arc::new(OpenCursors::new(node.clone()));
                let serve = |request| {
                    slot.mark_active();
                    let cursors = cursors.clone();
                    let served = node.spawn(move |node| node.serve_client(request, token));
                    async move {
                        let response = served.await;
                        cursors.note(&response);
                        response
                    }
                };
                slot.unless_evicted(incoming.serve(closing, link_budget, serve))
                    .await
                    .unwrap_or(Ok(()))
            }
            Caller::Peer(_) => {
                let serve = |request| node.spawn(move |node| node.serve_peer(remote, request));
                incoming.serve(closing, link_budget, serve).await
            }
        };
        if let Err(error) = ended {
            tracing::debug!("link from {remote:.8} broke: {error}");
        }
    }

    /// Logs a rejection, worded for this node's operator rather than for the caller.
    fn warn(&self, from: SocketAddr, rejection: &Rejection) {
        let fault = match rejection {
            Rejection::Version(..) => "it speaks no protocol version that this release does",
            Rejection::SecretNeeded => "it gave no secret",
            Rejection::WrongSecret => "it has a different secret",
            Rejection::NoSecret => "it expects a secret, and this node has none",
            Rejection::WrongToken => "its token was not made with this cluster's secret",
            Rejection::TokenOfPeer => "it came as a peer, and has only a token",
            Rejection::OtherCluster(_) => {
                "it belongs to another cluster, which expects a node here. A node that has data or \
                 peers of its own stays apart; to join that cluster, it needs an empty directory"
            }
            Rejection::Starting | Rejection::DiskFull | Rejection::Expecting { .. } => return,
        };
        let mut last = self.last_warning.lock();
        if last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!("refused {from}: {fault}");
        }
    }
}

//! The Redis door: accepts connections, and gives `kruh_redis` the same way into the node that HTTP has.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use kruh_node::Node;
use kruh_proto::{
    Error,
    access::{Role, TokenId},
    client::{Answer, Operation},
    link::Budget,
};
use kruh_redis::{Backend, Server};
use tokio::net::{TcpListener, TcpStream};

use crate::{
    connection_limit::ConnectionLimit,
    shared::Shared,
    sockets::accept_all,
    tls::Certificate,
    visitor::{Visitor, node},
};

const MAX_CONNECTIONS: usize = 4096;

struct Door {
    server: Arc<Server>,
    shared: Arc<Shared>,
    tls: Option<Arc<Certificate>>,
    connections: ConnectionLimit,
}

/// Returns once the daemon is closing and the commands that have come are answered.
pub async fn serve(
    listener: TcpListener,
    tls: Option<Arc<Certificate>>,
    timeout: Duration,
    shared: Arc<Shared>,
) {
    let stranger = Arc::new(Visitor::new(shared.clone()));
    let server = Arc::new(Server::new(stranger, timeout, shared.closing.clone()));
    let connections = ConnectionLimit::new(MAX_CONNECTIONS);
    let door = Arc::new(Door { server, shared, tls, connections });
    accept_all(listener, &door.shared.closing, |socket, _| door.clone().admit(socket)).await;
}

impl Door {
    async fn admit(self: Arc<Self>, socket: TcpStream) {
        let slot = self.connections.enter();
        let mark_active = || slot.mark_active();
        let serve = async {
            let served = match &self.tls {
                None => self.server.serve(socket, mark_active).await,
                Some(certificate) => match certificate.accept(socket).await {
                    Some(secured) => self.server.serve(secured, mark_active).await,
                    None => Ok(()),
                },
            };
            if let Err(error) = served {
                tracing::debug!("a Redis connection broke: {error}");
            }
        };
        slot.unless_evicted(serve).await;
    }
}

impl Backend for Visitor {
    fn ask(&self, operation: Operation, timeout: Duration) -> BoxFuture<'_, Result<Answer, Error>> {
        Visitor::ask(self, operation, timeout).boxed()
    }

    fn token(&self) -> Option<TokenId> {
        self.token
    }

    fn needs_token(&self) -> bool {
        self.shared.secret.is_some() && self.token.is_none()
    }

    fn log_in<'a>(
        &'a self,
        token: &'a str,
        timeout: Duration,
    ) -> BoxFuture<'a, Result<Arc<dyn Backend>, Error>> {
        Box::pin(async move {
            let no_secret = || Error::invalid("this cluster has no secret, and so takes no token");
            let secret = self.shared.secret.as_ref().ok_or_else(no_secret)?;
            let admitted: Arc<dyn Backend> =
                Arc::new(self.with_token(secret, token, timeout).await?);
            Ok(admitted)
        })
    }

    fn check_role(&self, role: Role, timeout: Duration) -> BoxFuture<'_, Result<(), Error>> {
        Visitor::check_role(self, role, timeout).boxed()
    }

    fn unix_ms(&self) -> u64 {
        match node(&self.shared) {
            Ok(node) => node.with(Node::unix_ms),
            Err(_) => kruh_types::text::unix_ms(std::time::SystemTime::now()),
        }
    }

    fn budget(&self) -> &Budget {
        &self.budget
    }
}

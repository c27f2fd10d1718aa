//! The HTTP API, which translates to and from the requests that any client sends.

mod body;
mod bulk;
mod dashboard;
mod guard;
mod keys;
mod openapi;
mod parameters;
mod preconditions;
mod probes;
mod problem;
mod query;
mod range;
mod reports;
mod socket;
mod statement;
mod streams;
mod target;
mod txn;
mod watch;

use std::{sync::Arc, time::Duration};

use axum::{Router, http::StatusCode, middleware, routing};
use futures::TryFutureExt;
use hyper::{
    Request,
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
};
use tokio_util::io::InspectWriter;
use utoipa::OpenApi;
use utoipa_axum::{router::OpenApiRouter, routes};

pub use self::guard::Guard;
use self::{
    parameters::Parameters,
    problem::Problem,
    socket::{Ending, Socket},
};
use crate::{
    connection_limit::{ConnectionLimit, Slot},
    shared::Shared,
    sockets::accept_all,
    tls::Certificate,
    visitor::{self, Visitor},
};

const MAX_CONNECTIONS: usize = 4096;
/// How long a connection may wait before or between requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Room for a longest expression, percent-encoded, in a request's head.
const BUFFER_BYTES: usize = 256 << 10;

struct Server {
    shared: Arc<Shared>,
    router: Router,
    tls: Option<Arc<Certificate>>,
    connections: ConnectionLimit,
}

/// Returns once the daemon is closing and the requests in progress have been answered.
pub async fn serve(
    listener: TcpListener,
    tls: Option<Arc<Certificate>>,
    guard: Guard,
    shared: Arc<Shared>,
) {
    let router = router(guard, shared.clone());
    let connections = ConnectionLimit::new(MAX_CONNECTIONS);
    let server = Arc::new(Server { shared, router, tls, connections });
    accept_all(listener, &server.shared.closing, |socket, _| server.clone().admit(socket)).await;
}

impl Server {
    async fn admit(self: Arc<Self>, stream: TcpStream) {
        let slot = self.connections.enter();
        let ending = Arc::new(Ending::default());
        let mut socket = Socket::new(stream, ending.clone());
        let serve = async {
            match &self.tls {
                None => self.serve_requests(&mut socket, &slot, ending).await,
                Some(certificate) => {
                    if let Some(secured) = certificate.accept(&mut socket).await {
                        self.serve_requests(secured, &slot, ending).await;
                    }
                }
            }
            let _ = socket.close().await;
        };
        slot.unless_evicted(serve).await;
    }

    async fn serve_requests(
        &self,
        socket: impl AsyncRead + AsyncWrite + Unpin,
        slot: &Slot<'_>,
        ending: Arc<Ending>,
    ) {
        let routes = TowerToHyperService::new(self.router.clone());
        let service = service_fn(|request: Request<Incoming>| {
            slot.mark_active();
            let ending = ending.clone();
            let version = request.version();
            routes
                .call(request)
                .map_ok(move |response| response.map(|body| ending.wrap_body(body, version)))
        });
        // A stream, such as a watch, is in use for as long as it is read.
        let socket = InspectWriter::new(socket, |_| slot.mark_active());
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(BUFFER_BYTES);
        let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(socket), service));
        if self.shared.closing.run_until_cancelled(&mut connection).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

/// The handlers, with their description.
fn routes() -> OpenApiRouter<Arc<Shared>> {
    // OpenAPI has no parameter that may hold `/`, so a key's routes are described with `{key}` and
    // served with `{*key}`.
    let one_key = routes!(keys::get, keys::put, keys::patch, keys::delete);
    let mut description = openapi::BaseDocument::openapi();
    description.merge(OpenApiRouter::default().routes(one_key.clone()).into_openapi());
    let (_, _, key_methods) = one_key;
    OpenApiRouter::with_openapi(description)
        .route("/v1/tables/{table}/keys/{*key}", key_methods.clone())
        .route("/v1/tables/{table}/keys/", key_methods)
        .route(
            "/v1/tables/{table}/keys",
            routing::put(keys::put).patch(keys::patch).delete(keys::delete),
        )
        .routes(routes!(range::get, bulk::post))
        .routes(routes!(range::top_k))
        .routes(routes!(watch::get))
        .routes(routes!(query::get, query::post))
        .routes(routes!(txn::post))
        .routes(routes!(reports::status))
        .routes(routes!(reports::ring))
        .routes(routes!(reports::tables))
        .routes(routes!(reports::locate))
        .routes(routes!(probes::health))
        .routes(routes!(probes::ready))
        .routes(routes!(probes::metrics))
        .routes(routes!(openapi::get))
        .routes(routes!(dashboard::get))
}

fn router(guard: Guard, shared: Arc<Shared>) -> Router {
    Router::from(routes())
        .fallback(async || Problem::new(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async || {
            Problem::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "this route takes only the methods in `Allow`",
            )
        })
        .layer(middleware::from_fn(preconditions::on_reads))
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::check))
        .layer(middleware::from_fn(watch::keep_event_source_going))
        .with_state(shared)
}

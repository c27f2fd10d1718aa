//! The HTTP API. It translates to and from the requests that any client sends.

mod guard;
mod keys;
mod parameters;
mod problem;
mod query;

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, Uri},
    middleware,
    routing::{get, post},
};
use bytes::Bytes;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use kruh_node::Node;
use kruh_proto::{
    Error,
    client::{Answer, Operation, Request},
    link::Share,
    report::Status,
};
use tokio::net::{TcpListener, TcpStream};

pub use self::guard::Guard;
use self::{parameters::Parameters, problem::Problem};
use crate::{
    shared::Shared,
    sockets::{Crowd, accept_all},
};

const PROBES: [&str; 2] = ["/healthz", "/readyz"];
const MOST_CONNECTIONS: usize = 4096;
/// How long a connection may wait before or between requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Room for a longest expression, percent-encoded, in a request's head.
const BUFFER_BYTES: usize = 256 << 10;

/// Returns once the daemon is closing and the requests in progress have been answered.
pub async fn serve(listener: TcpListener, guard: Guard, shared: Arc<Shared>) {
    let (router, crowd) = (router(guard, shared.clone()), Arc::new(Crowd::new(MOST_CONNECTIONS)));
    let serve = |socket, _| converse(socket, router.clone(), crowd.clone(), shared.clone());
    accept_all(listener, &shared.closing, serve).await;
}

async fn converse(socket: TcpStream, router: Router, crowd: Arc<Crowd>, shared: Arc<Shared>) {
    let (place, routes) = (crowd.enter(), TowerToHyperService::new(router));
    let service = service_fn(|request| {
        place.mark_active();
        routes.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(BUFFER_BYTES);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(socket), service));
    let until_closed = async {
        if shared.closing.run_until_cancelled(&mut connection).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    };
    place.unless_evicted(until_closed).await;
}

fn router(guard: Guard, shared: Arc<Shared>) -> Router {
    let one_key = || get(keys::get).put(keys::put).delete(keys::delete);
    Router::new()
        .route(PROBES[0], get("ok\n"))
        .route(PROBES[1], get(ready))
        .route("/v1/query", post(query::post))
        .route("/v1/status", get(status))
        .route("/v1/tables/{table}/keys", one_key())
        .route("/v1/tables/{table}/keys/", one_key())
        .route("/v1/tables/{table}/keys/{*key}", one_key())
        .fallback(async || Problem::new(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async || {
            Problem::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "this route takes only the methods in `Allow`",
            )
        })
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::check))
        .with_state(shared)
}

async fn ready(State(shared): State<Arc<Shared>>) -> Result<&'static str, Problem> {
    node(&shared)?.readiness().map_err(Error::unavailable)?;
    Ok("ok\n")
}

async fn status(State(shared): State<Arc<Shared>>, uri: Uri) -> Result<Json<Status>, Problem> {
    let timeout = Parameters::parse(&uri)?.finish()?;
    match ask(&shared, Operation::Status, timeout).await? {
        Answer::Status(status) => Ok(Json(status.0)),
        _ => unreachable!("a status request is answered by a status"),
    }
}

fn node(shared: &Shared) -> Result<&Arc<Node>, Error> {
    shared.node().map_err(|why| Error::unavailable(format!("this node does not serve: {why}")))
}

async fn ask(shared: &Shared, operation: Operation, timeout: Duration) -> Result<Answer, Error> {
    let request = Request { timeout_ms: timeout.as_millis() as u64, operation };
    node(shared)?.serve_client(request).await.outcome
}

/// Counts `bytes` against the budget for as long as any part of them is in memory.
fn charged(shared: &Shared, bytes: Bytes) -> Result<Bytes, Error> {
    struct Charged(Bytes, #[expect(dead_code, reason = "only held")] Share);

    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    let share = take_share(shared, bytes.len())?;
    Ok(Bytes::from_owner(Charged(bytes, share)))
}

fn take_share(shared: &Shared, bytes: usize) -> Result<Share, Error> {
    shared
        .http_budget
        .take_alone(bytes)
        .ok_or_else(|| Error::unavailable("this node is overloaded"))
}

//! The HTTP API. It translates to and from the requests that any client sends.

mod guard;
mod keys;
mod parameters;
mod problem;

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, Uri},
    middleware,
    routing::get,
    serve::ListenerExt,
};
use kruh_proto::{
    Error,
    client::{Answer, Operation, Request},
    report::Status,
};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use self::guard::Guard;
use self::{parameters::Parameters, problem::Problem};
use crate::NodeSlot;

const PROBES: [&str; 2] = ["/healthz", "/readyz"];

/// Returns once `closing` is cancelled and the requests in progress have been answered.
pub async fn serve(
    listener: TcpListener,
    guard: Guard,
    node: NodeSlot,
    closing: CancellationToken,
) {
    let one_key = || get(keys::get).put(keys::put).delete(keys::delete);
    let router = Router::new()
        .route(PROBES[0], get("ok\n"))
        .route(PROBES[1], get(ready))
        .route("/v1/status", get(status))
        .route("/v1/tables/{table}/keys", one_key())
        .route("/v1/tables/{table}/keys/", one_key())
        .route("/v1/tables/{table}/keys/{*key}", one_key())
        .fallback(async || Problem::new(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async || {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method")
        })
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::check))
        .with_state(node);
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    if let Err(error) =
        axum::serve(listener, router).with_graceful_shutdown(closing.cancelled_owned()).await
    {
        tracing::error!("the HTTP server failed: {error}");
    }
}

async fn ready(State(node): State<NodeSlot>) -> Result<&'static str, Problem> {
    match node.get() {
        Some(node) if node.is_ready() => Ok("ok\n"),
        _ => Err(Error::unavailable("this node is joining, cut off, leaving or stopping").into()),
    }
}

async fn status(State(node): State<NodeSlot>, uri: Uri) -> Result<Json<Status>, Problem> {
    let timeout = Parameters::parse(&uri)?.finish()?;
    match ask(&node, Operation::Status, timeout).await? {
        Answer::Status(status) => Ok(Json(status.0)),
        _ => unreachable!("a status request is answered by a status"),
    }
}

async fn ask(node: &NodeSlot, operation: Operation, timeout: Duration) -> Result<Answer, Error> {
    let node =
        node.get().ok_or_else(|| Error::unavailable("this node has not joined a cluster yet"))?;
    node.serve_client(Request { timeout_ms: timeout.as_millis() as u64, operation }).await.outcome
}

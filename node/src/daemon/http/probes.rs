//! What a supervisor, a load balancer and Prometheus ask of one node.

use std::sync::Arc;

use axum::{extract::State, http::header::CONTENT_TYPE, response::IntoResponse};
use kruh_proto::Error;

use super::{Problem, visitor::node};
use crate::shared::Shared;

/// The routes that need no token.
pub const PROBES: [&str; 2] = ["/healthz", "/readyz"];

/// Whether the process runs
#[utoipa::path(get, path = "/healthz", tag = "node",
    responses((status = 200, description = "It runs", body = String)))]
pub async fn health() -> &'static str {
    "ok\n"
}

/// Whether clients should come to this node
///
/// The answer is 503 while the node joins, leaves or stops, or reaches none of its peers.
#[utoipa::path(get, path = "/readyz", tag = "node",
    responses((status = 200, description = "It serves", body = String)))]
pub async fn ready(State(shared): State<Arc<Shared>>) -> Result<&'static str, Problem> {
    node(&shared)?.with(|node| node.readiness()).map_err(Error::unavailable)?;
    Ok("ok\n")
}

/// This node's metrics, for Prometheus
#[utoipa::path(get, path = "/metrics", tag = "node",
    responses((status = 200, description = "The `kruh_*` metrics", content_type = "application/openmetrics-text", body = String)))]
pub async fn metrics(State(shared): State<Arc<Shared>>) -> impl IntoResponse {
    if let Some(node) = shared.node.get() {
        node.with(|node| node.update_gauges());
    }
    let format = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(CONTENT_TYPE, format)], shared.metrics.to_text())
}

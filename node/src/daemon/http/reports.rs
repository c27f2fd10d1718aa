//! What the cluster tells about itself.

use axum::{Extension, Json, http::Uri};
use kruh_proto::{
    client::{Answer, Operation},
    limits,
    report::{Location, Ring, Status, TableSize},
};

use super::{Parameters, Problem, Visitor, target::Target};

/// The nodes and the cluster's health
#[utoipa::path(get, path = "/v1/status", tag = "cluster",
    responses((status = 200, description = "Also when the cluster is not healthy", body = Status)))]
pub async fn status(
    Extension(visitor): Extension<Visitor>,
    uri: Uri,
) -> Result<Json<Status>, Problem> {
    let timeout = Parameters::parse(&uri)?.finish()?;
    match visitor.ask(Operation::Status, timeout).await? {
        Answer::Status(status) => Ok(Json(status.0)),
        _ => unreachable!("a status request is answered by a status"),
    }
}

/// The status, with every shard
#[utoipa::path(get, path = "/v1/ring", tag = "cluster",
    responses((status = 200, description = "What the dashboard draws", body = Ring)))]
pub async fn ring(Extension(visitor): Extension<Visitor>, uri: Uri) -> Result<Json<Ring>, Problem> {
    let timeout = Parameters::parse(&uri)?.finish()?;
    match visitor.ask(Operation::Ring, timeout).await? {
        Answer::Ring(ring) => Ok(Json(ring.0)),
        _ => unreachable!("a request for the ring is answered by it"),
    }
}

/// The tables that have records
///
/// Counting them takes a pass over all keys.
#[utoipa::path(get, path = "/v1/tables", tag = "cluster",
    responses((status = 200, description = "By name", body = Vec<TableSize>)))]
pub async fn tables(
    Extension(visitor): Extension<Visitor>,
    uri: Uri,
) -> Result<Json<Vec<TableSize>>, Problem> {
    let timeout = Parameters::parse(&uri)?.finish()?;
    let mut tables: Vec<TableSize> = Vec::new();
    loop {
        let after = tables.last().map(|last| last.table.parse()).transpose()?;
        let Answer::Tables(page) = visitor
            .ask(Operation::Tables { after, isolation: Default::default() }, timeout)
            .await?
        else {
            unreachable!("a request for tables is answered by some")
        };
        let is_last = page.0.len() < limits::TABLES_IN_PAGE;
        tables.extend(page.0);
        if is_last {
            return Ok(Json(tables));
        }
    }
}

/// The route to a key, and its replicas
#[utoipa::path(get, path = "/v1/tables/{table}/locate", tag = "cluster",
    params(("table" = String, Path), ("key" = String, Query, description = "It need not exist")),
    responses((status = 200, description = "Where the key lives", body = Location)))]
pub async fn locate(
    Extension(visitor): Extension<Visitor>,
    mut target: Target,
) -> Result<Json<Location>, Problem> {
    let operation = Operation::Locate { key: target.take_key()?, table: target.table };
    let timeout = target.parameters.finish()?;
    match visitor.ask(operation, timeout).await? {
        Answer::Location(location) => Ok(Json(location.0)),
        _ => unreachable!("a lookup is answered by a location"),
    }
}

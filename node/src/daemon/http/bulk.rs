//! The route that writes many records at once.

use axum::{Extension, Json, body::Body, http::HeaderMap};
use kruh_proto::{Error, client::Operation, limits, txn::json};
use serde_json::{Value, json};

use super::{
    Problem, Visitor,
    body::{check_is_plain, read_body},
    openapi::{Records, RowCount},
    target::Target,
};

/// Write many records, each by itself
///
/// This is much faster than a transaction, and is not atomic.
#[utoipa::path(post, path = "/v1/tables/{table}/keys", operation_id = "put_many", tag = "records",
    params(("table" = String, Path)),
    request_body(content = Records, content_type = "application/json",
        example = json!({"records": [{"key": "rysy", "value": {"metres": 2501}}]})),
    responses(
        (status = 200, description = "All are on disk at a majority", body = RowCount),
        (status = 413, description = "The request is past a limit, and nothing was written"),
        (status = 504, description = "Some may have been written"),
    ))]
pub async fn post(
    Extension(visitor): Extension<Visitor>,
    target: Target,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Value>, Problem> {
    let (body, _share) =
        read_body(&visitor, &headers, body, limits::TXN_JSON_BYTES, json::text_too_large).await?;
    check_is_plain(&headers)?;
    let (table, parameters) = target.without_key()?;
    let timeout = parameters.finish()?;
    if ["if-match", "if-none-match", "idempotency-key"]
        .iter()
        .any(|name| headers.contains_key(*name))
    {
        let cause =
            "a write of many records takes no condition or idempotency key; a transaction does";
        return Err(Error::invalid(cause).into());
    }
    let records = json::parse_records(&body)?;
    drop(body);
    let rows = records.len();
    visitor.ask(Operation::PutMany { table, records }, timeout).await?;
    Ok(Json(json!({"rows": rows})))
}

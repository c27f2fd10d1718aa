//! `/openapi.json`. Each handler describes itself, and this adds what all have in common.

#![expect(dead_code, reason = "these types only describe JSON that is built field by field")]

use std::sync::LazyLock;

use axum::{http::header::CONTENT_TYPE, response::IntoResponse};
use serde_json::{Value, json};
use utoipa::{IntoParams, OpenApi, ToSchema};

use super::{probes::PROBES, routes};

#[derive(OpenApi)]
#[openapi(
    info(title = "Kruh", description = "Any node serves any request."),
    components(schemas(Error))
)]
pub struct BaseDocument;

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub struct KeyPath {
    /// 1 to 64 of `A-Za-z0-9_-`, in either case
    table: String,
    /// 1 to 1,024 bytes, percent-encoded. It may hold `/`. The keys `.` and `..` go as
    /// `/v1/tables/{table}/keys?key=`
    key: String,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub struct Conditions {
    /// Only if the key is at one of these versions, or with `*` has any value. A weak ETag never matches
    #[param(rename = "If-Match", nullable = false)]
    if_match: Option<String>,
    /// Only if the key is at none of these versions, or with `*` has no value
    #[param(rename = "If-None-Match", nullable = false)]
    if_none_match: Option<String>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub struct Idempotency {
    /// 1 to 256 bytes. For an hour, a repeat through any node gets the first answer, and has no effect
    #[param(rename = "Idempotency-Key", nullable = false)]
    idempotency_key: Option<String>,
}

#[derive(ToSchema)]
pub struct Transaction {
    /// 1 to 10,000. They run in order, and each sees the earlier ones.
    steps: Vec<Step>,
}

/// A key, prefix or value that is not UTF-8 goes in base64. A step takes at most one condition.
#[derive(ToSchema)]
struct Step {
    /// `get`, `check`, `put`, `delete`, `add` or `expire`.
    op: String,
    /// By default `default`.
    table: Option<String>,
    key: Option<String>,
    key_base64: Option<String>,
    /// For a `check` with `if_absent`, in place of the key: no key may start with this.
    prefix: Option<String>,
    prefix_base64: Option<String>,
    /// For a `put`. JSON other than a string is stored as it is written.
    value: Option<Value>,
    value_base64: Option<String>,
    /// For a `put`, an `expire`, or an `add` that creates its key: a duration such as `30s`.
    ttl: Option<String>,
    if_version: Option<String>,
    if_absent: Option<bool>,
    if_present: Option<bool>,
    /// For an `add`. Integers are exact.
    by: Option<f64>,
    /// For an `add`: the row's column, unless the whole value is the number.
    field: Option<String>,
    /// For an `add`: a lower sum fails as a condition.
    min: Option<f64>,
    /// For an `add`: a higher sum fails as a condition.
    max: Option<f64>,
}

#[derive(ToSchema)]
pub struct Results {
    /// One for each step. A `get` of an absent key has `null`.
    results: Vec<Option<StepResult>>,
}

#[derive(ToSchema)]
struct StepResult {
    key: Option<String>,
    key_base64: Option<String>,
    prefix: Option<String>,
    prefix_base64: Option<String>,
    /// For a `get`.
    value: Option<String>,
    value_base64: Option<String>,
    #[schema(format = DateTime)]
    expires: Option<String>,
    /// For a `get`, `put`, `add` or `expire`.
    version: Option<String>,
    /// For an `add`: the sum.
    number: Option<f64>,
}

#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(Vec<u8>);

/// A key or value that is not UTF-8 comes in base64.
#[derive(ToSchema)]
pub struct Record {
    key: Option<String>,
    key_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
    /// Dot-separated integers, which compare from left to right and only grow for a key.
    version: String,
    /// When the key expires, if it does.
    #[schema(format = DateTime)]
    expires: Option<String>,
    /// With `by`: its place in that order, behind which the parameter `cursor` starts.
    cursor: Option<String>,
    /// In a top-k answer.
    score: Option<f64>,
}

#[derive(ToSchema)]
pub struct Records {
    /// At most 8,192, with 16 MiB of keys and values.
    records: Vec<NewRecord>,
}

/// A key or value that is not UTF-8 goes in base64.
#[derive(ToSchema)]
struct NewRecord {
    key: Option<String>,
    key_base64: Option<String>,
    /// JSON other than a string is stored as it is written.
    value: Option<Value>,
    value_base64: Option<String>,
    /// A duration such as `30s`.
    ttl: Option<String>,
}

#[derive(ToSchema)]
pub struct RowCount {
    rows: u64,
}

#[derive(ToSchema)]
pub struct Written {
    key: Option<String>,
    key_base64: Option<String>,
    /// The version that a put or patch has given the key.
    version: Option<String>,
}

#[derive(ToSchema)]
struct Error {
    error: Cause,
}

#[derive(ToSchema)]
struct Cause {
    /// `not_found`, `invalid`, `condition_failed`, `unavailable`, `outcome_unknown` or `not_allowed`.
    code: String,
    message: String,
    /// The step at which a transaction failed, counted from 0.
    step: Option<u32>,
}

static DOCUMENT: LazyLock<String> = LazyLock::new(|| {
    let mut document = json!(routes().into_openapi());
    document["components"]["securitySchemes"]["token"] = json!({
        "type": "http",
        "scheme": "bearer",
        "description": "From `kruh token create`. It is needed if the cluster has a secret.",
    });
    for (path, methods) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in methods.as_object_mut().into_iter().flatten() {
            complete(path, method, operation);
        }
    }
    format!("{document:#}\n")
});

/// This description
#[utoipa::path(get, path = "/openapi.json", operation_id = "openapi", tag = "node",
    responses((status = 200, description = "OpenAPI 3.1", body = Object)))]
pub async fn get() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], DOCUMENT.as_str())
}

/// Adds the security, the `timeout` parameter and the errors that an operation shares with others.
fn complete(path: &str, method: &str, operation: &mut Value) {
    let mut errors = vec![
        ("403", "The token's role is too low, or the Host or Origin is foreign"),
        ("503", "Unavailable; nothing was written"),
    ];
    if !PROBES.contains(&path) {
        operation["security"] = json!([{"token": []}, {}]);
        errors.push(("401", "No valid token"));
    }
    if path.starts_with("/v1/") {
        let timeout = json!({
            "name": "timeout",
            "in": "query",
            "description": "How long to go on without progress",
            "schema": {"type": "string", "default": "10s"},
        });
        let own = operation["parameters"].as_array().into_iter().flatten().cloned();
        operation["parameters"] = own.chain([timeout]).collect();
        errors.push(("400", "The request is wrong, and the message says how"));
    }
    if operation["requestBody"].is_object() {
        errors.push(("415", "The body has a Content-Encoding"));
        errors.push(("501", "The body has a Transfer-Encoding other than chunked"));
    }
    if method == "get" {
        errors.push(("412", "If-Match is not met"));
    }
    let responses = &mut operation["responses"];
    for (status, text) in errors {
        responses[status]["description"] = text.into();
    }
    for (status, response) in responses.as_object_mut().into_iter().flatten() {
        if status != "200" {
            response["content"]["application/json"]["schema"]["$ref"] =
                "#/components/schemas/Error".into();
        }
    }
    if method == "get" {
        responses["304"] = json!({"description": "If-None-Match has the current ETag, or is *"});
    }
}

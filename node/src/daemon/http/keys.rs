//! The routes for one key.

use axum::{
    Extension, Json,
    body::Body,
    http::{
        HeaderMap, HeaderName, StatusCode,
        header::{ETAG, IF_MATCH, IF_NONE_MATCH},
    },
    response::{IntoResponse, Response},
};
use kruh_proto::{
    Condition, Content, Error, Expiry, Live, Version,
    client::{Answer, Operation},
    text::{format_time, insert_bytes, parse_duration, time_at},
};
use serde_json::{Map, Value};

use super::{
    Problem, Visitor,
    body::read_value,
    openapi::{Binary, KeyPath, Written},
    target::Target,
};

const EXPIRES: HeaderName = HeaderName::from_static("kruh-expires");

/// Read a key's value
#[utoipa::path(get, path = "/v1/tables/{table}/keys/{key}", tag = "records",
    params(KeyPath, ("stale" = Option<bool>, Query, description = "Take any replica's value: it needs no majority, but may be out of date")),
    responses(
        (status = 200, description = "The value", content_type = "application/octet-stream", body = Binary, headers(
            ("ETag" = String, description = "The version, quoted"),
            ("Kruh-Expires" = String, description = "When the key expires, if it does"),
        )),
        (status = 404, description = "No such key"),
    ))]
pub async fn get(
    Extension(visitor): Extension<Visitor>,
    mut target: Target,
) -> Result<Response, Problem> {
    let (key, stale) = (target.take_key()?, target.parameters.take_flag("stale")?);
    let operation = Operation::Get { table: target.table, key, stale };
    match visitor.ask(operation, target.parameters.finish()?).await? {
        Answer::Value(Some(Live { version, value, expires_ms })) => {
            let expires = expires_ms.map(|at_ms| [(EXPIRES, format_time(time_at(at_ms)))]);
            Ok((etag(version), expires, visitor.charged(value)?).into_response())
        }
        _ => Err(Problem::new(StatusCode::NOT_FOUND, "no such key")),
    }
}

/// Set a key's value
#[utoipa::path(put, path = "/v1/tables/{table}/keys/{key}", tag = "records",
    params(
        KeyPath,
        ("ttl" = Option<String>, Query, description = "Delete the key after this long; a put without it clears any expiry", example = "30s"),
        ("If-Match" = Option<String>, Header, nullable = false, description = "Only if the key is at this version, or with `*` has any value"),
        ("If-None-Match" = Option<String>, Header, nullable = false, description = "`*`: only if the key has no value"),
    ),
    request_body(content = Binary, content_type = "application/octet-stream", description = "0 to 4 MiB"),
    responses(
        (status = 200, description = "On disk at a majority", body = Written, headers(("ETag" = String, description = "The new version, quoted"))),
        (status = 412, description = "The condition is not met"),
        (status = 413, description = "The value is too large"),
        (status = 504, description = "It may or may not have been written"),
    ))]
pub async fn put(
    Extension(visitor): Extension<Visitor>,
    target: Target,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let (value, _share) = read_value(&visitor, &headers, body).await?;
    let (version, mut answer) = write(&visitor, target, &headers, Content::Value(value)).await?;
    answer.insert("version".to_owned(), version.to_string().into());
    Ok((etag(version), Json(answer)).into_response())
}

/// Remove a key
#[utoipa::path(delete, path = "/v1/tables/{table}/keys/{key}", tag = "records",
    params(KeyPath, ("If-Match" = Option<String>, Header, nullable = false, description = "Only if the key is at this version, or with `*` has any value")),
    responses(
        (status = 200, description = "Also when the key was absent", body = Written),
        (status = 412, description = "The condition is not met"),
        (status = 504, description = "It may or may not have been removed"),
    ))]
pub async fn delete(
    Extension(visitor): Extension<Visitor>,
    target: Target,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    Ok(Json(write(&visitor, target, &headers, Content::Tombstone).await?.1).into_response())
}

async fn write(
    visitor: &Visitor,
    mut target: Target,
    headers: &HeaderMap,
    content: Content,
) -> Result<(Version, Map<String, Value>), Error> {
    let (key, Target { table, mut parameters, .. }) = (target.take_key()?, target);
    let mut answer = Map::new();
    insert_bytes(&mut answer, "key", key.bytes());
    let expiry = match content {
        Content::Value(_) => {
            parameters.take_parsed("ttl", |ttl| Expiry::after(parse_duration(ttl)?))?
        }
        Content::Tombstone => None,
    };
    let operation =
        Operation::Write { table, key, content, condition: condition(headers)?, expiry };
    match visitor.ask(operation, parameters.finish()?).await? {
        Answer::Written(version) => Ok((version, answer)),
        _ => unreachable!("a write is answered by its version"),
    }
}

fn condition(headers: &HeaderMap) -> Result<Option<Condition>, Error> {
    let values = |name| {
        headers.get_all(name).iter().map(|value| value.to_str().unwrap_or("")).collect::<Vec<_>>()
    };
    match (&values(IF_MATCH)[..], &values(IF_NONE_MATCH)[..]) {
        ([], []) => Ok(None),
        ([], ["*"]) => Ok(Some(Condition::Absent)),
        (["*"], []) => Ok(Some(Condition::Present)),
        ([tag], []) => match tag.trim_matches('"').parse() {
            Ok(version) => Ok(Some(Condition::Version(version))),
            Err(error) => Err(Error::invalid(format!("If-Match: {error}"))),
        },
        _ => Err(Error::invalid("a write takes one If-Match, or If-None-Match: *")),
    }
}

fn etag(version: Version) -> [(HeaderName, String); 1] {
    [(ETAG, format!("\"{version}\""))]
}

//! The routes for one key.

use axum::{
    Extension, Json,
    body::Body,
    http::{HeaderMap, HeaderName, StatusCode, header::ETAG},
    response::{IntoResponse, Response},
};
use kruh_proto::{
    Content, Error, ErrorKind, Expiry, Key, Live, Version,
    client::{Answer, Operation},
    limits::{VALUE_BYTES, value_too_large},
    txn::{Action, Outcome, Step, Transaction},
};
use kruh_types::text::{format_time, insert_bytes, parse_duration, time_at};
use serde_json::{Map, Value};

use super::{
    Problem, Visitor,
    body::{check_is_declared, check_is_plain, read_body},
    openapi::{Binary, Conditions, Idempotency, KeyPath, Written},
    preconditions::Preconditions,
    target::Target,
    txn::idempotency_key,
};

const EXPIRES: HeaderName = HeaderName::from_static("kruh-expires");

/// Read a key's value
#[utoipa::path(get, path = "/v1/tables/{table}/keys/{key}", tag = "records",
    params(KeyPath, Conditions, ("stale" = Option<bool>, Query, description = "Take any replica's value: it needs no majority, but may be out of date")),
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
    let key = target.take_key()?;
    let stale = target.parameters.take_flag("stale")?;
    let timeout = target.parameters.finish()?;
    let operation = Operation::Get { table: target.table, key, stale };
    match visitor.ask(operation, timeout).await? {
        Answer::Value(Some(Live { version, value, expires_ms })) => {
            let expires = expires_ms.map(|at_ms| [(EXPIRES, format_time(time_at(at_ms)))]);
            Ok((etag(version), expires, visitor.charged(value)?).into_response())
        }
        _ => Err(no_such_key()),
    }
}

/// Set a key's value
#[utoipa::path(put, path = "/v1/tables/{table}/keys/{key}", tag = "records",
    params(
        KeyPath,
        Conditions,
        Idempotency,
        ("ttl" = Option<String>, Query, description = "Delete the key after this long; a put without it clears any expiry", example = "30s"),
    ),
    request_body(content = Binary, content_type = "application/octet-stream", description = "0 to 4 MiB"),
    responses(
        (status = 200, description = "On disk at a majority", body = Written, headers(("ETag" = String, description = "The new version, quoted"))),
        (status = 411, description = "The request declares no body"),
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
    let (value, _share) = read_body(&visitor, &headers, body, VALUE_BYTES, value_too_large).await?;
    check_is_plain(&headers)?;
    check_is_declared(&headers)?;
    let (key, version) = write(&visitor, target, &headers, Content::Value(value)).await?;
    Ok(written(&key, version.expect("a put is answered by its version")))
}

/// Set or clear a key's expiry, and keep its value
#[utoipa::path(patch, path = "/v1/tables/{table}/keys/{key}", tag = "records",
    params(KeyPath, Conditions, Idempotency, ("ttl" = String, Query, description = "Delete the key after this long, or `never`", example = "30s")),
    responses(
        (status = 200, description = "On disk at a majority", body = Written, headers(("ETag" = String, description = "The new version, quoted"))),
        (status = 404, description = "No such key"),
        (status = 412, description = "The condition is not met"),
        (status = 504, description = "It may or may not have been changed"),
    ))]
pub async fn patch(
    Extension(visitor): Extension<Visitor>,
    mut target: Target,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let (body, _) = read_body(&visitor, &headers, body, VALUE_BYTES, value_too_large).await?;
    if !body.is_empty() {
        return Err(Error::invalid("PATCH changes only the expiry, and takes no body").into());
    }
    let key = target.take_key()?;
    let Target { table, mut parameters, .. } = target;
    let ttl = parameters.take_parsed("ttl", parse_ttl_or_never)?;
    let expiry =
        ttl.ok_or_else(|| Error::invalid("PATCH needs ?ttl= with a duration, or never"))?;
    let timeout = parameters.finish()?;
    let id = idempotency_key(&headers)?;
    let operation = |condition| {
        let step = Step {
            table: table.clone(),
            key: key.clone(),
            condition,
            action: Action::Expire(expiry),
        };
        Operation::Transact(Transaction::of_one(step, id.clone()))
    };
    match Preconditions::parse(&headers)?.write(&visitor, &table, &key, timeout, operation).await {
        Ok(answer) => Ok(written(&key, new_version(answer).ok_or_else(no_such_key)?)),
        // In HTTP, conditions count only where the request would succeed without them.
        Err(error) if error.kind() == ErrorKind::ConditionFailed => {
            match visitor.ask(Operation::Get { table, key, stale: false }, timeout).await {
                Ok(Answer::Value(None)) => Err(no_such_key()),
                _ => Err(error.into()),
            }
        }
        Err(error) => Err(error.into()),
    }
}

/// Remove a key
#[utoipa::path(delete, path = "/v1/tables/{table}/keys/{key}", tag = "records",
    params(KeyPath, Conditions, Idempotency),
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
    let (key, _) = write(&visitor, target, &headers, Content::Tombstone).await?;
    Ok(Json(key_json(&key)).into_response())
}

async fn write(
    visitor: &Visitor,
    mut target: Target,
    headers: &HeaderMap,
    content: Content,
) -> Result<(Key, Option<Version>), Error> {
    let key = target.take_key()?;
    let Target { table, mut parameters, .. } = target;
    let expiry = match content {
        Content::Value(_) if parameters.has("ttl") => {
            let expiry = parameters.take_parsed("ttl", parse_ttl)?;
            // An empty ttl may come from a variable that is not set, and would keep the key for good.
            Some(expiry.ok_or_else(|| Error::invalid("ttl is empty"))?)
        }
        _ => None,
    };
    let timeout = parameters.finish()?;
    let id = idempotency_key(headers)?;
    let operation = |condition| {
        let (table, key, content) = (table.clone(), key.clone(), content.clone());
        if id.is_none() {
            return Operation::Write { table, key, content, condition, expiry };
        }
        let step = Step { table, key, condition, action: Action::write(content, expiry) };
        Operation::Transact(Transaction::of_one(step, id.clone()))
    };
    let answer =
        Preconditions::parse(headers)?.write(visitor, &table, &key, timeout, operation).await?;
    Ok((key, new_version(answer)))
}

fn new_version(answer: Answer) -> Option<Version> {
    match answer {
        Answer::Written(version) => Some(version),
        Answer::Outcomes(outcomes) => outcomes.first().and_then(Outcome::version),
        _ => None,
    }
}

fn parse_ttl(text: &str) -> Result<Expiry, Error> {
    Expiry::after(parse_duration(text)?)
}

fn parse_ttl_or_never(text: &str) -> Result<Option<Expiry>, Error> {
    if text.eq_ignore_ascii_case("never") { Ok(None) } else { parse_ttl(text).map(Some) }
}

fn written(key: &Key, version: Version) -> Response {
    let mut answer = key_json(key);
    answer.insert("version".to_owned(), version.to_string().into());
    (etag(version), Json(answer)).into_response()
}

fn key_json(key: &Key) -> Map<String, Value> {
    let mut object = Map::new();
    insert_bytes(&mut object, "key", key.bytes());
    object
}

fn no_such_key() -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "no such key")
}

fn etag(version: Version) -> [(HeaderName, String); 1] {
    [(ETAG, format!("\"{version}\""))]
}

//! The routes under `/v1/tables/{table}/keys`.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Json,
    body::Body,
    extract::{FromRequestParts, State},
    http::{
        HeaderMap, HeaderName, StatusCode,
        header::{CONTENT_LENGTH, CONTENT_TYPE, ETAG, IF_MATCH, IF_NONE_MATCH},
        request::Parts,
    },
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use kruh_proto::{
    Condition, Content, Error, Key, TableName, Version,
    client::{Answer, Operation},
    limits,
    link::Share,
    query::{Page, Query, QueryKind, Range},
    text::{insert_bytes, record_json},
};
use serde_json::{Map, Value};
use tokio::time::{Instant, timeout_at};

use super::{Parameters, Problem, ask, charged, parameters::decode, take_share};
use crate::shared::Shared;

/// A body that is refused is read up to here, since many clients look for an answer only after
/// they have sent it all.
const DISCARDED_BYTES: usize = 4 * limits::VALUE_BYTES;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const CHARGE_STEP_BYTES: usize = 32 << 10;

/// What the path and the query string name. Axum's own extractors would insist on UTF-8.
pub struct Target {
    table: TableName,
    key: Option<Key>,
    parameters: Parameters,
}

impl<S: Sync> FromRequestParts<S> for Target {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        // "", "v1", "tables", the table, "keys", the key
        let mut segments = parts.uri.path().splitn(6, '/').map(decode);
        let table = String::from_utf8_lossy(&segments.nth(3).unwrap_or_default()).parse()?;
        let mut parameters = Parameters::parse(&parts.uri)?;
        let key = match (segments.nth(1), parameters.take("key")) {
            (Some(in_path), Some(_)) if !in_path.is_empty() => {
                return Err(Error::invalid("the key is given both in the path and as ?key=").into());
            }
            (in_path, as_parameter) => as_parameter.or(in_path).map(Key::try_from).transpose()?,
        };
        Ok(Self { table, key, parameters })
    }
}

pub async fn get(State(shared): State<Arc<Shared>>, target: Target) -> Result<Response, Problem> {
    let Target { table, key, mut parameters } = target;
    let Some(key) = key else { return range(shared, table, parameters).await };
    let stale = parameters.take_flag("stale")?;
    match ask(&shared, Operation::Get { table, key, stale }, parameters.finish()?).await? {
        Answer::Value(Some((version, value))) => {
            Ok((etag(version), charged(&shared, value)?).into_response())
        }
        _ => Err(Problem::new(StatusCode::NOT_FOUND, "no such key")),
    }
}

pub async fn put(
    State(shared): State<Arc<Shared>>,
    target: Target,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let (value, _share) = read_value(&shared, &headers, body).await?;
    let (version, mut answer) = write(&shared, target, &headers, Content::Value(value)).await?;
    answer.insert("version".to_owned(), version.to_string().into());
    Ok((etag(version), Json(answer)).into_response())
}

pub async fn delete(
    State(shared): State<Arc<Shared>>,
    target: Target,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    Ok(Json(write(&shared, target, &headers, Content::Tombstone).await?.1).into_response())
}

async fn write(
    shared: &Shared,
    Target { table, key, parameters }: Target,
    headers: &HeaderMap,
    content: Content,
) -> Result<(Version, Map<String, Value>), Error> {
    let key = key.ok_or_else(|| Error::invalid("no key is given"))?;
    let mut answer = Map::new();
    insert_bytes(&mut answer, "key", key.bytes());
    let operation = Operation::Write { table, key, content, condition: condition(headers)? };
    match ask(shared, operation, parameters.finish()?).await? {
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

pub(super) async fn read_value(
    shared: &Shared,
    headers: &HeaderMap,
    body: Body,
) -> Result<(Bytes, Share), Error> {
    let announced =
        headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let (mut chunks, mut value, mut received) = (body.into_data_stream(), Vec::new(), 0);
    let (mut share, deadline) = (Ok(Share::default()), Instant::now() + BODY_TIMEOUT);
    while announced.unwrap_or(received) <= DISCARDED_BYTES {
        let chunk = timeout_at(deadline, chunks.next()).await;
        let chunk = match chunk.map_err(|_| Error::invalid("the body did not come in time"))? {
            Some(chunk) => {
                chunk.map_err(|error| Error::invalid(format!("cannot read the body: {error}")))?
            }
            None if received <= limits::VALUE_BYTES => return Ok((value.into(), share?)),
            None => break,
        };
        // Charged as it comes, so that announcing a body costs nobody else anything.
        let steps = (received + chunk.len()) / CHARGE_STEP_BYTES - received / CHARGE_STEP_BYTES;
        received += chunk.len();
        share = share.and_then(|held| match received {
            ..=limits::VALUE_BYTES => Ok(held.and(take_share(shared, steps * CHARGE_STEP_BYTES)?)),
            _ => Err(Content::too_large()),
        });
        if share.is_ok() { value.extend_from_slice(&chunk) } else { value = Vec::new() }
    }
    Err(Content::too_large())
}

fn etag(version: Version) -> [(HeaderName, String); 1] {
    [(ETAG, format!("\"{version}\""))]
}

/// The first page decides the status. Each later one is fetched when the client has room for it.
async fn range(
    shared: Arc<Shared>,
    table: TableName,
    mut parameters: Parameters,
) -> Result<Response, Problem> {
    let text = |text: &str| Ok::<_, Infallible>(text.to_owned());
    let range = Range {
        by: parameters.take_parsed("by", text)?,
        from: parameters.take_filled("from"),
        to: parameters.take_filled("to"),
        prefix: parameters.take_filled("prefix"),
        text: parameters.take_flag("text")?,
        after: parameters.take_filled("after").map(Key::try_from).transpose()?,
        limit: parameters.take_parsed("limit", str::parse)?,
        reverse: parameters.take_flag("reverse")?,
    };
    let filter = parameters.take_parsed("where", text)?;
    let query =
        Box::new(Query { table, filter, allow_partial: false, kind: QueryKind::Range(range) });
    let timeout = parameters.finish()?;
    let fetch = move |cursor| {
        let (shared, operation) =
            (shared.clone(), Operation::Query { query: query.clone(), cursor });
        async move {
            match ask(&shared, operation, timeout).await? {
                Answer::Page(page) => {
                    Ok::<_, Problem>((charged(&shared, lines(&page).into())?, page.cursor))
                }
                _ => unreachable!("a query is answered by a page"),
            }
        }
    };
    let (first, cursor) = fetch(None).await?;
    let rest = stream::unfold(cursor, move |cursor: Option<Bytes>| {
        let page = cursor.map(|cursor| fetch(Some(cursor)));
        async move {
            Some(
                page?
                    .await
                    .unwrap_or_else(|problem| (format!("{}\n", problem.to_json()).into(), None)),
            )
        }
    });
    let body = Body::from_stream(stream::iter([first]).chain(rest).map(Ok::<_, Infallible>));
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], body).into_response())
}

fn lines(page: &Page) -> String {
    let records = page
        .rows
        .iter()
        .map(|row| Value::from(record_json(&row.place.key, &row.value, row.version)));
    records.map(|record| record.to_string() + "\n").collect()
}

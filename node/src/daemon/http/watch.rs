//! A watch as server-sent events. This node follows the keys on the client's behalf, and polls only
//! when the client has room for more.

use std::time::Duration;

use axum::{
    Extension,
    extract::Request,
    http::{
        StatusCode,
        header::{ACCEPT, CONTENT_TYPE},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use kruh_proto::{
    Error,
    client::{Answer, Operation},
    link::Share,
    watch::{Change, Follower, Topic},
};
use kruh_types::text::{deletion_json, record_json, time_at};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Problem, Visitor, streams, target::Target};

const EVENT_STREAM: &str = "text/event-stream";
/// The limit on what one watch remembers, so that it cannot take the memory of all others.
const MAX_REMEMBERED_BYTES: usize = 32 << 20;

struct Events {
    visitor: Visitor,
    timeout: Duration,
    follower: Follower,
    /// Pays for what the follower remembers.
    share: Share,
    /// Since when some shard has been out of reach.
    unreachable_since: Option<Instant>,
}

/// Follow a table's changes
///
/// The events are `start`, a `put` for each current record, `caught_up`, and then `put` and
/// `delete` as they happen. Each key's come in order. A value that was overwritten may be skipped,
/// but never the last one. After `error` the connection breaks, and a new stream starts over.
///
/// With `Accept: text/event-stream`, a 503 comes as a 200 with only that event.
#[utoipa::path(get, path = "/v1/tables/{table}/watch", operation_id = "watch", tag = "records",
    params(("table" = String, Path), ("prefix" = Option<String>, Query, description = "Only keys that start with this")),
    responses((status = 200, description = "Server-sent events, each with a JSON object", content_type = "text/event-stream", body = String)))]
pub async fn get(
    Extension(mut visitor): Extension<Visitor>,
    target: Target,
) -> Result<Response, Problem> {
    visitor.budget = visitor.shared.watch_budget.clone();
    let (table, mut parameters) = target.without_key()?;
    let topic = Topic::new(table, &parameters.take("prefix").unwrap_or_default())?;
    let follower = Follower::new(rand::random(), topic);
    let timeout = parameters.finish()?;
    let mut events =
        Events { visitor, timeout, follower, share: Share::default(), unreachable_since: None };
    let first = [event("start", json!({})).into(), events.next().await?];
    let rest = stream::try_unfold(events, async |mut events| {
        let chunk = events.next().await?;
        Ok(Some((chunk, events)))
    });
    let chunks = stream::iter(first.map(Ok)).chain(rest);
    Ok(streams::respond(EVENT_STREAM, chunks, |error| error_event(&error.into())))
}

/// An `EventSource` gives up for good at any status but 200, and reconnects when a stream ends. So it
/// gets a 503, the guard's included, as a stream of one `error` event.
pub async fn keep_event_source_going(request: Request, next: Next) -> Response {
    // The segments are "", "v1", "tables", the table and "watch".
    let is_watch = request.uri().path().split('/').nth(4) == Some("watch");
    let mut accepted =
        request.headers().get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok());
    let wants_events =
        is_watch && accepted.any(|types| types.to_ascii_lowercase().contains(EVENT_STREAM));
    let response = next.run(request).await;
    match response.extensions().get::<Problem>() {
        Some(problem) if wants_events && response.status() == StatusCode::SERVICE_UNAVAILABLE => {
            let headers = [(CONTENT_TYPE, EVENT_STREAM)];
            (headers, error_event(problem)).into_response()
        }
        _ => response,
    }
}

impl Events {
    async fn next(&mut self) -> Result<Bytes, Error> {
        let poll = self.visitor.ask(Operation::Watch(self.follower.poll()), self.timeout);
        let Some(answer) = self.visitor.shared.closing.run_until_cancelled(poll).await else {
            return Err(Error::unavailable("this node is stopping"));
        };
        let Answer::News(news) = answer? else { unreachable!("a poll is answered by news") };
        if let Some(obstacle) = news.obstacle {
            let since = self.unreachable_since.get_or_insert_with(Instant::now);
            if since.elapsed() >= self.timeout {
                return Err(obstacle);
            }
        } else {
            self.unreachable_since = None;
        }

        let was_behind = !self.follower.has_caught_up();
        let mut chunk: String = self.follower.take(news.updates).iter().map(change_event).collect();
        if was_behind && self.follower.has_caught_up() {
            chunk += &event("caught_up", json!({}));
        }
        if self.follower.bytes() > MAX_REMEMBERED_BYTES {
            return Err(Error::invalid(
                "a watch by HTTP follows about 200,000 keys at most; give a longer prefix, or use \
                 `kruh watch` or the client crate",
            ));
        }
        // The old share goes back first, so that the budget need not hold both.
        drop(std::mem::take(&mut self.share));
        self.share = self.visitor.take_share(self.follower.bytes())?;
        // A comment keeps proxies from closing a quiet stream.
        self.visitor.charged(if chunk.is_empty() { ":\n\n".into() } else { chunk.into() })
    }
}

fn change_event(change: &Change) -> String {
    match change {
        Change::Put(key, live) => {
            let expires = live.expires_ms.map(time_at);
            event("put", record_json(key.bytes(), &live.value, live.version, expires).into())
        }
        Change::Delete(key, version) => {
            event("delete", deletion_json(key.bytes(), *version).into())
        }
    }
}

fn error_event(problem: &Problem) -> String {
    event("error", problem.to_json())
}

/// JSON has no line breaks, so no value can start an event of its own.
fn event(name: &str, data: Value) -> String {
    format!("event: {name}\ndata: {data}\n\n")
}

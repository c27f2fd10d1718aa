//! `POST /v1/query`.

use std::time::Duration;

use axum::{
    Extension,
    body::Body,
    http::{HeaderMap, Uri},
    response::Response,
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use kruh_proto::{
    Error,
    client::{Answer, Operation},
    limits,
    select::{Join, Page, Request, Select, Tuple},
};
use kruh_types::{
    limits::sql_too_long,
    text::{parse_duration, parse_size, row_json, sql_text},
};
use serde_json::json;

use super::{
    Parameters, Problem, Visitor,
    body::{check_is_plain, read_body},
    streams::{self, error_line},
};

/// Every line repeats the columns' names, so a page is written out a little at a time.
const CHUNK_BYTES: usize = 64 << 10;

/// A statement's answer as lines. Dropping it, as when the client hangs up, stops the work.
struct Lines {
    visitor: Visitor,
    timeout: Duration,
    explains: bool,
    page: Page,
    /// How many of the page's rows have been written.
    written: usize,
    has_ended: bool,
}

/// Run a SQL SELECT
///
/// A failure after the first rows sends a line that is an `Error`, and breaks the connection.
#[utoipa::path(post, path = "/v1/query", operation_id = "query", tag = "records",
    params(
        ("explain" = Option<bool>, Query, description = "End with a line `{\"explain\": …}` that tells how it ran"),
        ("allow_partial" = Option<bool>, Query, description = "Give the rows that can be reached even if shards are missing"),
        ("snapshot" = Option<bool>, Query, description = "With `false`, read each record as it is at its turn, and go on through crashes"),
        ("join" = Option<String>, Query, description = "`auto`, `broadcast` or `rehash`", example = "auto"),
        ("memory" = Option<String>, Query, description = "The most that it may take at each node", example = "64MiB"),
        ("deadline" = Option<String>, Query, description = "The longest that it may run", example = "1m"),
    ),
    request_body(content = String, content_type = "text/plain", example = "SELECT count(*) FROM default"),
    responses((status = 200, description = "One row a line", content_type = "application/x-ndjson", body = Object, headers(("Kruh-Warning" = String, description = "A likely mistake in a condition, percent-encoded; one header for each")))))]
pub async fn post(
    Extension(visitor): Extension<Visitor>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let (body, _) = read_body(&visitor, &headers, body, limits::VALUE_BYTES, sql_too_long).await?;
    check_is_plain(&headers)?;
    let mut parameters = Parameters::parse(&uri)?;
    let select = Select {
        sql: sql_text(&body)?.to_owned(),
        allow_partial: parameters.take_flag("allow_partial")?,
        isolation: parameters.take_isolation()?,
        join: parameters.take_parsed("join", parse_join)?.unwrap_or_default(),
        memory_bytes: parameters.take_parsed("memory", parse_size)?,
        deadline_ms: parameters
            .take_parsed("deadline", parse_duration)?
            .map(|deadline| deadline.as_millis() as u64),
    };
    let explains = parameters.take_flag("explain")?;
    let timeout = parameters.finish()?;
    let mut lines =
        Lines { visitor, timeout, explains, page: Page::default(), written: 0, has_ended: false };
    lines.fetch(Request::Start(select)).await?;
    let first = lines.chunk().await?;
    let warnings = lines.page.explain.0.warnings.clone();
    let rest = stream::try_unfold(lines, async |mut lines| {
        if lines.has_ended {
            return Ok(None);
        }
        let chunk = lines.chunk().await?;
        Ok(Some((chunk, lines)))
    });
    Ok(streams::json_lines(stream::iter([Ok(first)]).chain(rest), &warnings))
}

fn parse_join(text: &str) -> Result<Join, &'static str> {
    match text {
        "auto" => Ok(Join::Auto),
        "broadcast" => Ok(Join::Broadcast),
        "rehash" => Ok(Join::Rehash),
        _ => Err("it is auto, broadcast or rehash"),
    }
}

impl Lines {
    async fn fetch(&mut self, request: Request) -> Result<(), Error> {
        let answer = self.visitor.ask(Operation::Select(request), self.timeout).await?;
        let Answer::Selected(page) = answer else {
            unreachable!("a statement is answered by a page")
        };
        self.page = page;
        self.written = 0;
        Ok(())
    }

    async fn chunk(&mut self) -> Result<Bytes, Error> {
        while self.written == self.page.rows.len()
            && let Some(cursor) = self.page.next
        {
            self.fetch(Request::Next(cursor)).await?;
        }
        let mut chunk = String::new();
        while chunk.len() < CHUNK_BYTES
            && let Some(Tuple(row)) = self.page.rows.get(self.written)
        {
            chunk += &format!("{}\n", row_json(&self.page.columns, Tuple::unpack(row)?));
            self.written += 1;
        }
        if self.page.next.is_none() && self.written == self.page.rows.len() {
            chunk += &self.last_lines();
            self.has_ended = true;
        }
        self.visitor.charged(chunk.into())
    }

    fn last_lines(&self) -> String {
        let mut lines = String::new();
        if self.explains {
            lines += &format!("{}\n", json!({"explain": self.page.explain.0}));
        }
        if !self.page.missing.is_empty() {
            let shards: Vec<_> = self.page.missing.iter().map(ToString::to_string).collect();
            lines += &error_line(Error::unavailable(format!(
                "the answer lacks the shards {}",
                shards.join(", ")
            )));
        }
        lines
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        if let Some(cursor) = self.page.next {
            self.visitor.close_session(cursor, self.timeout);
        }
    }
}

//! `/v1/query`.

use std::time::Duration;

use axum::{
    Extension,
    body::Body,
    http::{HeaderMap, Uri, header::ACCEPT},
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
    spreadsheet::csv_line,
    text::{cell_text, parse_duration, parse_size, row_array_json, row_json, sql_text},
};
use serde_json::json;

use super::{
    Parameters, Problem, Visitor,
    body::{check_is_plain, read_body},
    statement,
    streams::{self, error_line},
};

/// Every line repeats the columns' names, so a page is written out a little at a time.
const CHUNK_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Format {
    /// An object for each row.
    Json,
    /// An array of the columns' names, and then one for each row. So no row looks like an error.
    Arrays,
    Csv,
}

/// A statement's answer as lines. Dropping it, as when the client hangs up, stops the work.
struct Lines {
    visitor: Visitor,
    timeout: Duration,
    explains: bool,
    format: Format,
    /// No line has gone out yet.
    is_at_start: bool,
    page: Page,
    /// How many of the page's rows have been written.
    written: usize,
    has_ended: bool,
    has_changed_rows: bool,
}

/// Run a SQL SELECT that is in the URL
///
/// This is for programs that can only fetch a URL. It takes the options of `POST`, and changes no rows.
#[utoipa::path(get, path = "/v1/query", operation_id = "query_by_url", tag = "records",
    params(
        ("sql" = String, Query, description = "The statement", example = "SELECT 1"),
        ("parameters" = Option<String>, Query, description = "Its parameters, as a JSON array or object", example = "[]"),
        ("format" = Option<String>, Query, description = "`json`, `arrays` or `csv`, in place of `Accept`", example = "csv"),
    ),
    responses((status = 200, description = "One row a line", content((Object = "application/x-ndjson"), (String = "text/csv")))))]
pub async fn get(
    Extension(visitor): Extension<Visitor>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let mut parameters = Parameters::parse(&uri)?;
    let sql = parameters
        .take("sql")
        .ok_or_else(|| Error::invalid("the statement goes into the parameter \"sql\""))?;
    let mut select = Select { sql: sql_text(&sql)?.to_owned(), ..Select::default() };
    parameters.take_parsed("parameters", |json| statement::add_parameters(&mut select, json))?;
    answer(visitor, select, parameters, &headers, false).await
}

/// Run a SQL statement
///
/// As `application/json`, the body is `{"sql": "…", "parameters": […]}`. With `Accept: text/csv`, the answer is CSV. A failure after the first rows sends a line that is an `Error`, and breaks the connection.
#[utoipa::path(post, path = "/v1/query", operation_id = "query", tag = "records",
    params(
        ("explain" = Option<bool>, Query, description = "End with a line `{\"explain\": …}` that tells how it ran"),
        ("allow_partial" = Option<bool>, Query, description = "Give the rows that can be reached even if shards are missing"),
        ("snapshot" = Option<bool>, Query, description = "With `false`, read each record as it is at its turn, and go on through crashes"),
        ("join" = Option<String>, Query, description = "`auto`, `broadcast` or `rehash`", example = "auto"),
        ("memory" = Option<String>, Query, description = "The most that it may take at each node", example = "64MiB"),
        ("deadline" = Option<String>, Query, description = "The longest that it may run", example = "1m"),
        ("format" = Option<String>, Query, description = "`json`, `csv`, or `arrays` for an array of the columns and then one for each row, in place of `Accept`", example = "json"),
        ("read_only" = Option<bool>, Query, description = "Refuse a statement that changes rows"),
    ),
    request_body(content((String = "text/plain", example = "SELECT count(*) FROM default"), (Object = "application/json"))),
    responses((status = 200, description = "One row a line", content_type = "application/x-ndjson", body = Object, headers(("Kruh-Warning" = String, description = "A likely mistake in a condition, percent-encoded; one header for each")))))]
pub async fn post(
    Extension(visitor): Extension<Visitor>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let is_json = statement::is_json(&headers);
    let (body, _share) = if is_json {
        read_body(&visitor, &headers, body, statement::MAX_JSON_BYTES, statement::json_too_large)
            .await?
    } else {
        read_body(&visitor, &headers, body, limits::VALUE_BYTES, sql_too_long).await?
    };
    check_is_plain(&headers)?;
    answer(visitor, statement::read(&body, is_json)?, Parameters::parse(&uri)?, &headers, true)
        .await
}

async fn answer(
    visitor: Visitor,
    select: Select,
    mut parameters: Parameters,
    headers: &HeaderMap,
    may_change: bool,
) -> Result<Response, Problem> {
    let select = Select {
        allow_partial: parameters.take_flag("allow_partial")?,
        isolation: parameters.take_isolation()?,
        join: parameters.take_parsed("join", parse_join)?.unwrap_or_default(),
        memory_bytes: parameters.take_parsed("memory", parse_size)?,
        deadline_ms: parameters
            .take_parsed("deadline", parse_duration)?
            .map(|deadline| deadline.as_millis() as u64),
        ..select
    };
    let explains = parameters.take_flag("explain")?;
    let may_change = may_change & !parameters.take_flag("read_only")?;
    let accepted = if prefers_csv(headers) { Format::Csv } else { Format::Json };
    let format = parameters.take_parsed("format", parse_format)?.unwrap_or(accepted);
    if format == Format::Csv && (explains || select.allow_partial) {
        return Err(
            Error::invalid("CSV has no place for what explain and allow_partial tell").into()
        );
    }
    let timeout = parameters.finish()?;
    let page = Page::default();
    let mut lines = Lines {
        visitor,
        timeout,
        explains,
        format,
        is_at_start: true,
        page,
        written: 0,
        has_ended: false,
        has_changed_rows: false,
    };
    lines.fetch(Request::Start(select.clone())).await?;
    if lines.page.changes_rows {
        if !may_change {
            return Err(Error::invalid(
                "a statement that changes rows needs POST, without read_only",
            )
            .into());
        }
        lines.timeout = select.deadline_ms.map_or(timeout, Duration::from_millis);
        lines.fetch(Request::Change(select)).await?;
        lines.has_changed_rows = true;
    }
    let first = lines.chunk().await?;
    let warnings = lines.page.explain.0.warnings.clone();
    let rest = stream::try_unfold(lines, async |mut lines| {
        if lines.has_ended {
            return Ok(None);
        }
        let chunk = lines.chunk().await?;
        Ok(Some((chunk, lines)))
    });
    let chunks = stream::iter([Ok(first)]).chain(rest);
    Ok(if format == Format::Csv {
        streams::csv(chunks, &warnings)
    } else {
        streams::json_lines(chunks, &warnings)
    })
}

/// Whether CSV is the first type that the client accepts.
fn prefers_csv(headers: &HeaderMap) -> bool {
    let first = headers.get(ACCEPT).and_then(|types| types.to_str().ok()?.split([',', ';']).next());
    first.is_some_and(|first| first.trim().eq_ignore_ascii_case("text/csv"))
}

fn parse_format(format: &str) -> Result<Format, &'static str> {
    match format {
        "json" => Ok(Format::Json),
        "arrays" => Ok(Format::Arrays),
        "csv" => Ok(Format::Csv),
        _ => Err("it is json, arrays or csv"),
    }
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
        let mut chunk = Vec::new();
        if std::mem::take(&mut self.is_at_start) {
            chunk = match self.format {
                Format::Json => Vec::new(),
                Format::Arrays => format!("{}\n", json!(self.page.columns)).into(),
                Format::Csv => csv_line(&self.page.columns),
            };
        }
        while chunk.len() < CHUNK_BYTES
            && let Some(Tuple(row)) = self.page.rows.get(self.written)
        {
            let values = Tuple::unpack(row)?.into_iter();
            chunk.extend(match self.format {
                Format::Json => (row_json(&self.page.columns, values) + "\n").into(),
                Format::Arrays => (row_array_json(values) + "\n").into(),
                Format::Csv => csv_line(&Vec::from_iter(
                    values.map(|value| cell_text(value).unwrap_or_default()),
                )),
            });
            self.written += 1;
        }
        if self.page.next.is_none() && self.written == self.page.rows.len() {
            chunk.extend(self.last_lines().as_bytes());
            self.has_ended = true;
        }
        // A change has taken effect by now, so its answer is not refused for lack of room.
        if self.has_changed_rows { Ok(chunk.into()) } else { self.visitor.charged(chunk.into()) }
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

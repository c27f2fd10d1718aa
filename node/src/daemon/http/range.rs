//! A range or the best of the records, streamed as JSON Lines.

use std::{convert::Infallible, time::Duration};

use axum::{Extension, response::Response};
use bytes::Bytes;
use futures::{StreamExt, stream};
use kruh_node::Reading;
use kruh_proto::{
    Error, Key, TableName,
    client::{Answer, Operation},
    cursor::format_cursor,
    query::{Algorithm, Page, Query, QueryKind, Range, Row, TopK},
    select,
};
use kruh_types::text::{json_with_number, record_json, time_at};
use serde_json::Value;

use super::{
    Parameters, Problem, Visitor, keys, openapi::Record, streams, target::Target, visitor::node,
};

/// A range's answer, a page at a time.
struct Pages {
    visitor: Visitor,
    query: Query,
    timeout: Duration,
    /// The session in which this node holds the rest of the answer, if it does.
    session: Option<select::Cursor>,
    _reading: Reading,
}

/// List records in the order of their keys, or of a column
///
/// The answer is one snapshot. A later request with `after` or `cursor` is another.
///
/// A failure after the first records sends a line that is an `Error`, and breaks the connection.
#[utoipa::path(get, path = "/v1/tables/{table}/keys", operation_id = "range", tag = "records",
    params(
        ("table" = String, Path),
        ("from" = Option<String>, Query, description = "The lower bound, included"),
        ("to" = Option<String>, Query, description = "The upper bound, included"),
        ("prefix" = Option<String>, Query, description = "Only keys that start with this; with `by`, only such texts"),
        ("after" = Option<String>, Query, description = "Start behind this key; with `by`, use `cursor`"),
        ("cursor" = Option<String>, Query, description = "With `by`: start behind the record that had this `cursor`"),
        ("limit" = Option<u64>, Query, description = "At most this many records"),
        ("reverse" = Option<bool>, Query, description = "Go from the upper bound to the lower"),
        ("by" = Option<String>, Query, description = "A column or SQL expression to order by, to which the bounds then apply", example = "_value"),
        ("text" = Option<bool>, Query, description = "With `by`: take the bounds as text even if they spell numbers"),
        ("snapshot" = Option<bool>, Query, description = "With `false`, read each record as it is at its turn, and go on through crashes"),
        ("where" = Option<String>, Query, description = "A SQL condition", example = "_value > 1"),
    ),
    responses((status = 200, description = "One record a line", content_type = "application/x-ndjson", body = Record, headers(("Kruh-Warning" = String, description = "A likely mistake in a condition, percent-encoded; one header for each")))))]
pub async fn get(visitor: Extension<Visitor>, target: Target) -> Result<Response, Problem> {
    if target.key.is_some() {
        return keys::get(visitor, target).await;
    }
    range(visitor.0, target.table, target.parameters).await
}

/// List the records with the best scores
///
/// The highest come first, and ties go by key. Records whose score is no number are left out.
#[utoipa::path(get, path = "/v1/tables/{table}/topk", operation_id = "topk", tag = "records",
    params(
        ("table" = String, Path),
        ("k" = u32, Query, description = "How many records, up to 100,000"),
        ("by" = Option<String>, Query, description = "A column or SQL expression that is the score; by default `_value`", example = "_value"),
        ("asc" = Option<bool>, Query, description = "The lowest scores are the best"),
        ("snapshot" = Option<bool>, Query, description = "With `false`, read each record as it is at its turn, and go on through crashes"),
        ("where" = Option<String>, Query, description = "A SQL condition", example = "_value > 1"),
    ),
    responses((status = 200, description = "One record a line", content_type = "application/x-ndjson", body = Record)))]
pub async fn top_k(visitor: Extension<Visitor>, target: Target) -> Result<Response, Problem> {
    let (table, mut parameters) = target.without_key()?;
    let k = parameters.take_parsed("k", str::parse)?;
    let top_k = TopK {
        k: k.ok_or_else(|| {
            Error::invalid("the parameter \"k\" tells how many records are wanted")
        })?,
        by: parameters.take_parsed("by", text)?.unwrap_or_else(|| "_value".to_owned()),
        ascending: parameters.take_flag("asc")?,
        algorithm: Algorithm::Auto,
    };
    answer(visitor.0, table, QueryKind::TopK(top_k), parameters).await
}

fn text(text: &str) -> Result<String, Infallible> {
    Ok(text.to_owned())
}

async fn range(
    visitor: Visitor,
    table: TableName,
    mut parameters: Parameters,
) -> Result<Response, Problem> {
    let range = Range {
        by: parameters.take_parsed("by", text)?,
        from: parameters.take_non_empty("from"),
        to: parameters.take_non_empty("to"),
        prefix: parameters.take_non_empty("prefix"),
        text: parameters.take_flag("text")?,
        after: parameters.take_non_empty("after").map(Key::try_from).transpose()?,
        cursor: parameters.take_parsed("cursor", text)?,
        limit: parameters.take_parsed("limit", str::parse)?,
        reverse: parameters.take_flag("reverse")?,
    };
    answer(visitor, table, QueryKind::Range(range), parameters).await
}

/// The first page decides the status. Each later one is fetched when the client has room for it.
async fn answer(
    visitor: Visitor,
    table: TableName,
    kind: QueryKind,
    mut parameters: Parameters,
) -> Result<Response, Problem> {
    let filter = parameters.take_parsed("where", text)?;
    let isolation = parameters.take_isolation()?;
    let query = Query { table, filter, allow_partial: false, isolation, kind };
    let timeout = parameters.finish()?;
    let reading = node(&visitor.shared)?.with(|node| node.count_reader());
    let mut pages = Pages { visitor, query, timeout, session: None, _reading: reading };
    let mut page = pages.fetch(None).await?;
    let mut warnings = std::mem::take(&mut page.explain.0.warnings);
    // A sort may yet fail before its first row, and only a response that has not begun has a status.
    while page.rows.is_empty() && page.session.is_some() && page.cursor.is_some() {
        page = pages.fetch(page.cursor).await?;
        warnings.append(&mut page.explain.0.warnings);
    }
    let first = pages.lines(&page)?;
    let rest = stream::try_unfold((pages, page.cursor), async |(mut pages, cursor)| {
        if cursor.is_none() {
            return Ok(None);
        }
        let page = pages.fetch(cursor).await?;
        let lines = pages.lines(&page)?;
        Ok(Some((lines, (pages, page.cursor))))
    });
    Ok(streams::json_lines(stream::iter([Ok(first)]).chain(rest), &warnings))
}

impl Pages {
    async fn fetch(&mut self, cursor: Option<Bytes>) -> Result<Page<Vec<Row>>, Error> {
        let operation = Operation::Query { query: self.query.clone().into(), cursor };
        match self.visitor.ask(operation, self.timeout).await? {
            Answer::Page(page) => {
                self.session = page.session;
                page.unpack()
            }
            _ => unreachable!("a query is answered by a page"),
        }
    }

    fn lines(&self, page: &Page<Vec<Row>>) -> Result<Bytes, Error> {
        let mut lines = String::new();
        for row in &page.rows {
            let expires = row.expires_ms.map(time_at);
            let mut record = record_json(&row.place.key, &row.value, row.version, expires);
            if let QueryKind::Range(Range { by: Some(by), .. }) = &self.query.kind {
                record.insert("cursor".to_owned(), format_cursor(by, &row.place).into());
            }
            lines += &match (&self.query.kind, row.place.value.number_text()) {
                (QueryKind::TopK(_), Some(score)) => json_with_number(record, "score", &score),
                _ => Value::from(record).to_string(),
            };
            lines.push('\n');
        }
        lines.shrink_to_fit();
        self.visitor.charged(lines.into())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Some(cursor) = self.session {
            self.visitor.close_session(cursor, self.timeout);
        }
    }
}

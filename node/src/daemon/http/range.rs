//! A range of records, streamed as JSON Lines.

use std::convert::Infallible;

use axum::{
    Extension,
    body::Body,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use kruh_proto::{
    Key, TableName,
    client::{Answer, Operation},
    query::{Page, Query, QueryKind, Range},
    text::{record_json, time_at},
};
use serde_json::Value;

use super::{Parameters, Problem, Visitor, keys, openapi::Record, target::Target};

/// List records in the order of their keys, or of a column
///
/// A failure after the first records ends the answer with a line that is an `Error`.
#[utoipa::path(get, path = "/v1/tables/{table}/keys", operation_id = "range", tag = "records",
    params(
        ("table" = String, Path),
        ("from" = Option<String>, Query, description = "The lower bound, included"),
        ("to" = Option<String>, Query, description = "The upper bound, included"),
        ("prefix" = Option<String>, Query, description = "Only keys that start with this; with `by`, only such texts"),
        ("after" = Option<String>, Query, description = "Start behind the record with this key"),
        ("limit" = Option<u64>, Query, description = "At most this many records"),
        ("reverse" = Option<bool>, Query, description = "Go from the upper bound to the lower"),
        ("by" = Option<String>, Query, description = "A column or SQL expression to order by, to which the bounds then apply", example = "_value"),
        ("text" = Option<bool>, Query, description = "Take the bounds as text even if they spell numbers"),
        ("where" = Option<String>, Query, description = "A SQL condition", example = "_value > 1"),
    ),
    responses((status = 200, description = "One record a line", content_type = "application/x-ndjson", body = Record)))]
pub async fn get(visitor: Extension<Visitor>, target: Target) -> Result<Response, Problem> {
    match target.key {
        Some(_) => keys::get(visitor, target).await,
        None => range(visitor.0, target.table, target.parameters).await,
    }
}

/// The first page decides the status. Each later one is fetched when the client has room for it.
async fn range(
    visitor: Visitor,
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
        let (visitor, operation) =
            (visitor.clone(), Operation::Query { query: query.clone(), cursor });
        async move {
            match visitor.ask(operation, timeout).await? {
                Answer::Page(page) => {
                    Ok::<_, Problem>((visitor.charged(lines(&page).into())?, page.cursor))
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
    let records = page.rows.iter().map(|row| {
        Value::from(record_json(
            &row.place.key,
            &row.value,
            row.version,
            row.expires_ms.map(time_at),
        ))
    });
    records.map(|record| record.to_string() + "\n").collect()
}

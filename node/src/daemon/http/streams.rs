//! What the answers that are streamed have in common.

use std::io;

use axum::{
    body::Body,
    http::{HeaderName, HeaderValue, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use kruh_proto::Error;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::Problem;

/// With `no`, nginx passes each chunk on as it comes.
const BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");
const WARNING: HeaderName = HeaderName::from_static("kruh-warning");
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
/// By default, nginx takes 4 KiB of headers.
const MAX_WARNINGS_BYTES: usize = 3 << 10;

/// Streams `chunks`. The first error is sent in the words of `describe`, and then breaks the connection.
pub fn respond(
    content_type: &'static str,
    chunks: impl Stream<Item = Result<Bytes, Error>> + Send + 'static,
    describe: fn(Error) -> String,
) -> Response {
    let body = chunks.flat_map(move |chunk| {
        stream::iter(match chunk {
            Ok(chunk) => vec![Ok(chunk)],
            Err(error) => vec![Ok(describe(error.clone()).into()), Err(io::Error::other(error))],
        })
    });
    ([(CONTENT_TYPE, content_type), (BUFFERING, "no")], Body::from_stream(body)).into_response()
}

/// The answer to a query as JSON Lines.
pub fn json_lines(
    chunks: impl Stream<Item = Result<Bytes, Error>> + Send + 'static,
    warnings: &[String],
) -> Response {
    with_warnings(respond("application/x-ndjson", chunks, error_line), warnings)
}

/// The same as CSV. That has no place for an error, which only breaks the connection.
pub fn csv(
    chunks: impl Stream<Item = Result<Bytes, Error>> + Send + 'static,
    warnings: &[String],
) -> Response {
    with_warnings(respond("text/csv; charset=utf-8", chunks, |_| String::new()), warnings)
}

/// Warnings go into headers, where no reader takes them for rows.
fn with_warnings(mut response: Response, warnings: &[String]) -> Response {
    let mut bytes = 0;
    for warning in warnings {
        let escaped = utf8_percent_encode(warning, ESCAPED).to_string();
        bytes += WARNING.as_str().len() + escaped.len();
        if bytes > MAX_WARNINGS_BYTES {
            break;
        }
        let value = HeaderValue::try_from(escaped).expect("it is printable ASCII");
        response.headers_mut().append(WARNING, value);
    }
    response
}

pub fn error_line(error: Error) -> String {
    format!("{}\n", Problem::from(error).to_json())
}

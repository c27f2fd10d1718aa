//! Reads a request's body within the limits of size, time and memory.

use std::time::Duration;

use axum::{
    body::Body,
    http::{
        HeaderMap, HeaderName, StatusCode,
        header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, TRANSFER_ENCODING},
    },
};
use bytes::Bytes;
use futures::StreamExt;
use kruh_proto::{Error, limits, link::Share};
use tokio::time::{Instant, timeout_at};

use super::{Problem, Visitor};

/// A body that is refused is read on for this much, since many clients look for an answer only after
/// they have sent it all.
const MAX_EXCESS_BYTES: usize = 3 * limits::VALUE_BYTES;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const CHARGE_STEP_BYTES: usize = 32 << 10;

/// Refuses a body that is a fragment or is compressed, since it would be taken for the value itself.
pub fn check_is_plain(headers: &HeaderMap) -> Result<(), Problem> {
    if headers.contains_key(CONTENT_RANGE) {
        let cause = "Content-Range is not supported; send the whole body";
        return Err(Problem::new(StatusCode::BAD_REQUEST, cause));
    }
    if has_coding_besides(headers, CONTENT_ENCODING, "identity") {
        let cause = "Content-Encoding is not supported; send the body unpacked, or leave the \
                     header out to store packed bytes";
        return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, cause));
    }
    if has_coding_besides(headers, TRANSFER_ENCODING, "chunked") {
        let cause = "no Transfer-Encoding but chunked is supported";
        return Err(Problem::new(StatusCode::NOT_IMPLEMENTED, cause));
    }
    Ok(())
}

/// Refuses a request that declares no body, since `curl -X PUT …?ttl=1m` would blank the key.
pub fn check_is_declared(headers: &HeaderMap) -> Result<(), Problem> {
    if headers.contains_key(CONTENT_LENGTH) || headers.contains_key(TRANSFER_ENCODING) {
        return Ok(());
    }
    let cause = "the request has no body; PATCH changes only the expiry, and `Content-Length: 0` \
                 stores an empty value";
    Err(Problem::new(StatusCode::LENGTH_REQUIRED, cause))
}

fn has_coding_besides(headers: &HeaderMap, name: HeaderName, known: &str) -> bool {
    let lines = headers.get_all(name).into_iter();
    let codings = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    codings
        .map(<[u8]>::trim_ascii)
        .any(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case(known.as_bytes()))
}

/// Returns the body, and the share of the visitor's budget that pays for its memory.
pub async fn read_body(
    visitor: &Visitor,
    headers: &HeaderMap,
    body: Body,
    max_bytes: usize,
    too_large: fn() -> Error,
) -> Result<(Bytes, Share), Error> {
    let announced =
        headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let mut chunks = body.into_data_stream();
    let mut value = Vec::new();
    let mut received = 0;
    // After a refusal, `share` holds the error and the rest of the body is discarded.
    let mut share = Ok(Share::default());
    let deadline = Instant::now() + BODY_TIMEOUT;
    while announced.unwrap_or(received) <= max_bytes + MAX_EXCESS_BYTES {
        let chunk = match timeout_at(deadline, chunks.next()).await {
            Ok(Some(Ok(chunk))) => chunk,
            Ok(Some(Err(error))) => {
                return Err(Error::invalid(format!("cannot read the body: {error}")));
            }
            Ok(None) if received <= max_bytes => return Ok((value.into(), share?)),
            Ok(None) => break,
            Err(_) => return Err(Error::invalid("the body did not come in time")),
        };
        // The body is charged as it comes, so that announcing one costs nobody else anything.
        let steps = (received + chunk.len()) / CHARGE_STEP_BYTES - received / CHARGE_STEP_BYTES;
        received += chunk.len();
        if let Ok(held) = share {
            share = if received <= max_bytes {
                visitor.take_share(steps * CHARGE_STEP_BYTES).map(|more| held.and(more))
            } else {
                Err(too_large())
            };
        }
        if share.is_ok() {
            value.extend_from_slice(&chunk);
        } else {
            value = Vec::new();
        }
    }
    Err(too_large())
}

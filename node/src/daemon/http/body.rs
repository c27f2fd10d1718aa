//! Reads a request's body within the limits of size, time and memory.

use std::time::Duration;

use axum::{
    body::Body,
    http::{HeaderMap, header::CONTENT_LENGTH},
};
use bytes::Bytes;
use futures::StreamExt;
use kruh_proto::{Content, Error, limits, link::Share};
use tokio::time::{Instant, timeout_at};

use super::Visitor;

/// A body that is refused is read up to here, since many clients look for an answer only after
/// they have sent it all.
const DISCARDED_BYTES: usize = 4 * limits::VALUE_BYTES;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const CHARGE_STEP_BYTES: usize = 32 << 10;

pub async fn read_value(
    visitor: &Visitor,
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
            ..=limits::VALUE_BYTES => Ok(held.and(visitor.take_share(steps * CHARGE_STEP_BYTES)?)),
            _ => Err(Content::too_large()),
        });
        if share.is_ok() { value.extend_from_slice(&chunk) } else { value = Vec::new() }
    }
    Err(Content::too_large())
}

//! The route for transactions.

use axum::{
    Extension,
    body::Body,
    http::{HeaderMap, HeaderName, Uri, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use kruh_proto::{
    Error,
    client::{Answer, Operation},
    limits,
    txn::{RequestId, Transaction, json},
};

use super::{
    Parameters, Problem, Visitor,
    body::{check_is_plain, read_body},
    openapi::{self, Idempotency, Results},
};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// Run steps on any keys and tables, so that all take effect or none
#[utoipa::path(post, path = "/v1/txn", operation_id = "txn", tag = "records",
    params(Idempotency),
    request_body(content = openapi::Transaction, content_type = "application/json",
        example = json!({"steps": [{"op": "add", "key": "visits", "by": 1}, {"op": "get", "key": "name"}]})),
    responses(
        (status = 200, description = "Committed, and on disk at a majority", body = Results),
        (status = 412, description = "The condition of `step` is not met, and nothing was written"),
        (status = 413, description = "The transaction is past a limit, and nothing was written"),
        (status = 504, description = "It may or may not have been committed"),
    ))]
pub async fn post(
    Extension(visitor): Extension<Visitor>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let (body, _share) =
        read_body(&visitor, &headers, body, limits::TXN_JSON_BYTES, json::text_too_large).await?;
    check_is_plain(&headers)?;
    let timeout = Parameters::parse(&uri)?.finish()?;
    // An ignored `If-Match` would let a write through that was meant to be conditional.
    if headers.contains_key("if-match") || headers.contains_key("if-none-match") {
        return Err(Error::invalid(
            "a transaction has its conditions in its steps, not in headers",
        )
        .into());
    }
    let steps = json::parse_steps(&body, &"default".parse()?)?;
    drop(body);
    let transaction = Transaction { steps: steps.clone(), id: idempotency_key(&headers)? };
    let (only_reads, has_gets) = (transaction.only_reads(), transaction.has_gets());
    let Answer::Outcomes(outcomes) = visitor.ask(Operation::Transact(transaction), timeout).await?
    else {
        unreachable!("a transaction is answered by its outcomes")
    };
    let results = bytes::Bytes::from(json::format_results(&steps, &outcomes));
    // Being overloaded would say that nothing was written.
    let results = match visitor.charged(results.clone()) {
        Err(_) if !only_reads && has_gets && results.len() > limits::SMALL_FRAME_BYTES => {
            return Err(Error::outcome_unknown("this node had no memory for the answer").into());
        }
        Err(_) if !only_reads => results,
        charged => charged?,
    };
    Ok(([(CONTENT_TYPE, "application/json")], results).into_response())
}

/// The header may be in quotes, as its draft standard has it.
pub fn idempotency_key(headers: &HeaderMap) -> Result<Option<RequestId>, Error> {
    let mut lines = headers.get_all(IDEMPOTENCY_KEY).iter();
    let Some(line) = lines.next().map(|line| line.as_bytes()) else { return Ok(None) };
    if lines.next().is_some() {
        return Err(Error::invalid("Idempotency-Key is given twice"));
    }
    let unquoted = line.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
    RequestId::new(unquoted.unwrap_or(line)).map(Some)
}

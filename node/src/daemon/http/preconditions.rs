//! `If-Match` and `If-None-Match`, as in section 13 of RFC 9110.

use std::time::Duration;

use axum::{
    body::Body,
    extract::Request,
    http::{
        HeaderMap, HeaderName, Method, StatusCode,
        header::{CONTENT_LENGTH, CONTENT_TYPE, ETAG, IF_MATCH, IF_NONE_MATCH},
    },
    middleware::Next,
    response::Response,
};
use kruh_proto::{
    Condition, Error, ErrorKind, Key, TableName, Version,
    client::{Answer, Operation},
    txn::Transaction,
};
use tokio::time::Instant;

use super::{Problem, Visitor};

pub struct Preconditions {
    if_match: Option<Tags>,
    if_none_match: Option<Tags>,
}

#[derive(Debug, PartialEq)]
enum Tags {
    Any,
    List(Vec<Tag>),
}

#[derive(Debug, PartialEq)]
struct Tag {
    is_weak: bool,
    /// `None` for a tag that is not Kruh's, and so matches nothing.
    version: Option<Version>,
}

/// What a request's target is now.
#[derive(Clone, Copy)]
enum Current {
    Absent,
    /// Only keys have versions.
    Present(Option<Version>),
}

/// Applies the preconditions of a `GET` or `HEAD` to its answer, if that is a success.
pub async fn on_reads(request: Request, next: Next) -> Result<Response, Problem> {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        return Ok(next.run(request).await);
    }
    let preconditions = Preconditions::parse(request.headers())?;
    let mut response = next.run(request).await;
    if !response.status().is_success() {
        return Ok(response);
    }
    let etag = response.headers().get(ETAG).and_then(|etag| etag.to_str().ok());
    let current = Current::Present(etag.and_then(|etag| etag.trim_matches('"').parse().ok()));
    if !preconditions.passes_if_match(current) {
        return Err(not_met(IF_MATCH).into());
    }
    if !preconditions.passes_if_none_match(current) {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
        *response.body_mut() = Body::empty();
        response.headers_mut().remove(CONTENT_TYPE);
        response.headers_mut().remove(CONTENT_LENGTH);
    }
    Ok(response)
}

impl Preconditions {
    pub fn parse(headers: &HeaderMap) -> Result<Self, Error> {
        Ok(Self {
            if_match: Tags::parse(headers, IF_MATCH)?,
            if_none_match: Tags::parse(headers, IF_NONE_MATCH)?,
        })
    }

    /// Sends the write to `key` that `operation` makes, to take effect only if the preconditions hold.
    ///
    /// What no single [`Condition`] can say is checked against a read. The write then requires the
    /// version that was read, and both are repeated if another write came between.
    pub async fn write(
        &self,
        visitor: &Visitor,
        table: &TableName,
        key: &Key,
        timeout: Duration,
        operation: impl Fn(Option<Condition>) -> Operation,
    ) -> Result<Answer, Error> {
        match (&self.if_match, &self.if_none_match) {
            (None, None) => return visitor.ask(operation(None), timeout).await,
            (None, Some(Tags::Any)) => {
                return visitor.ask(operation(Some(Condition::Absent)), timeout).await;
            }
            (Some(tags), None) if tags.as_condition().is_some() => {
                return visitor.ask(operation(tags.as_condition()), timeout).await;
            }
            _ => {}
        }
        // A repeat would be judged by a read of its own, and so be another request.
        if matches!(operation(None), Operation::Transact(Transaction { id: Some(_), .. })) {
            return Err(Error::invalid(
                "Idempotency-Key goes only with If-Match of one version or *, or with If-None-Match of *",
            ));
        }
        let started = Instant::now();
        loop {
            let read = Operation::Get { table: table.clone(), key: key.clone(), stale: false };
            let (current, unchanged) = match visitor.ask(read, timeout).await? {
                Answer::Value(Some(live)) => {
                    (Current::Present(Some(live.version)), Condition::Version(live.version))
                }
                _ => (Current::Absent, Condition::Absent),
            };
            if !self.passes_if_match(current) {
                return Err(not_met(IF_MATCH));
            }
            if !self.passes_if_none_match(current) {
                return Err(not_met(IF_NONE_MATCH));
            }
            match visitor.ask(operation(Some(unchanged)), timeout).await {
                Err(error) if error.kind() == ErrorKind::ConditionFailed => {}
                outcome => return outcome,
            }
            if started.elapsed() >= timeout {
                return Err(Error::unavailable("other writes to the key kept coming between"));
            }
        }
    }

    /// `If-Match` compares strongly, so a weak tag never matches.
    fn passes_if_match(&self, current: Current) -> bool {
        self.if_match.as_ref().is_none_or(|tags| tags.matches(current, |tag| !tag.is_weak))
    }

    fn passes_if_none_match(&self, current: Current) -> bool {
        self.if_none_match.as_ref().is_none_or(|tags| !tags.matches(current, |_| true))
    }
}

impl Tags {
    /// The lines of one name count as one list.
    fn parse(headers: &HeaderMap, name: HeaderName) -> Result<Option<Self>, Error> {
        let lines = headers.get_all(&name).iter();
        let lines: Vec<_> = lines.map(|line| String::from_utf8_lossy(line.as_bytes())).collect();
        if lines.is_empty() {
            return Ok(None);
        }
        let tags = Self::parse_text(&lines.join(",")).ok_or_else(|| {
            Error::invalid(format!("{name} takes * or a list of ETags, such as \"2.1.7\""))
        })?;
        Ok(Some(tags))
    }

    fn parse_text(text: &str) -> Option<Self> {
        const SEPARATORS: [char; 3] = [',', ' ', '\t'];
        if text == "*" {
            return Some(Self::Any);
        }
        // A shell easily swallows the quotes.
        if let Ok(version) = text.parse() {
            return Some(Self::List(vec![Tag { is_weak: false, version: Some(version) }]));
        }
        let mut tags = Vec::new();
        let mut rest = text.trim_start_matches(SEPARATORS);
        while !rest.is_empty() {
            let is_weak = rest.starts_with("W/");
            let quoted = rest.strip_prefix("W/").unwrap_or(rest);
            let (opaque, behind) = quoted.strip_prefix('"')?.split_once('"')?;
            // Tags are compared as text, so "02.1.7" is not "2.1.7".
            let version =
                opaque.parse().ok().filter(|version: &Version| version.to_string() == opaque);
            tags.push(Tag { is_weak, version });
            rest = behind.trim_start_matches(SEPARATORS);
        }
        (!tags.is_empty()).then_some(Self::List(tags))
    }

    fn matches(&self, current: Current, counts: impl Fn(&Tag) -> bool) -> bool {
        match (self, current) {
            (Self::Any, Current::Present(_)) => true,
            (Self::List(tags), Current::Present(Some(version))) => {
                tags.iter().any(|tag| counts(tag) && tag.version == Some(version))
            }
            _ => false,
        }
    }

    /// The condition that says the same as an `If-Match` of these tags, if there is one.
    fn as_condition(&self) -> Option<Condition> {
        match self {
            Self::Any => Some(Condition::Present),
            Self::List(tags) => match tags[..] {
                [Tag { is_weak: false, version }] => version.map(Condition::Version),
                _ => None,
            },
        }
    }
}

fn not_met(header: HeaderName) -> Error {
    Error::new(ErrorKind::ConditionFailed, format!("the condition in {header} is not met"))
}

//! Reads a statement and its parameters from a request's body.

use std::collections::BTreeMap;

use axum::http::{HeaderMap, header::CONTENT_TYPE};
use kruh_proto::{Error, limits, select::Select};
use kruh_types::text::{parse_json_value, sql_text};
use serde::Deserialize;
use serde_json::value::RawValue;

/// JSON takes up to six bytes for one.
pub const MAX_JSON_BYTES: usize = 6 * limits::SQL_BYTES + 2 * limits::SQL_PARAMETER_BYTES;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"{"sql": "…", "parameters": […]}"#)]
struct Document<'a> {
    sql: String,
    #[serde(borrow)]
    parameters: Option<&'a RawValue>,
}

pub fn is_json(headers: &HeaderMap) -> bool {
    let media_type =
        headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("application/json"))
}

pub fn json_too_large() -> Error {
    Error::invalid(format!("a statement's JSON has at most {} MiB", MAX_JSON_BYTES >> 20))
}

/// No SQL starts with a brace, so plain SQL is read whatever type it is sent as.
pub fn read(body: &[u8], is_json: bool) -> Result<Select, Error> {
    let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    if !is_json || !json.trim_ascii_start().starts_with(b"{") {
        return Ok(Select { sql: sql_text(body)?.to_owned(), ..Select::default() });
    }
    let Document { sql, parameters } = serde_json::from_slice(json).map_err(unreadable)?;
    limits::check_sql_length(sql.as_bytes())?;
    let mut select = Select { sql, ..Select::default() };
    parameters.map_or(Ok(()), |parameters| add_parameters(&mut select, parameters.get()))?;
    Ok(select)
}

/// Takes an array of values, or an object of them by name.
pub fn add_parameters(select: &mut Select, json: &str) -> Result<(), Error> {
    let values: Vec<(_, &RawValue)> = match json.trim_start().chars().next() {
        Some('[') => serde_json::from_str::<Vec<_>>(json)
            .map_err(unreadable)?
            .into_iter()
            .map(|value| (None, value))
            .collect(),
        Some('{') => {
            let named: BTreeMap<String, _> = serde_json::from_str(json).map_err(unreadable)?;
            named.into_iter().map(|(name, value)| (Some(name), value)).collect()
        }
        _ => return Err(Error::invalid("parameters is a JSON array or object")),
    };
    limits::check_parameters(values.len(), 0)?;
    for (name, value) in values {
        select.parameters.push((name, parse_json_value(value.get())?));
    }
    Ok(())
}

fn unreadable(error: serde_json::Error) -> Error {
    Error::invalid(format!("cannot read the statement's JSON: {error}"))
}

//! The text forms that the CLI, the daemon's flags and the HTTP API share.

use std::{
    fmt::Display,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde_json::{Map, Value, value::RawValue};

use crate::{Error, Scalar, limits};

/// Longer than anyone waits, and short enough to add to any clock.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Reads `500ms`, `30s` or `2h`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    match duration {
        Some(duration) => Ok(duration.min(MAX_DURATION)),
        None => Err(Error::invalid("a duration is a number and a unit, such as 500ms, 30s or 2h")),
    }
}

/// Writes a duration as [`parse_duration`] reads it, to the millisecond.
pub fn format_duration(duration: Duration) -> String {
    let rounded = Duration::new(duration.as_secs(), duration.subsec_millis() * 1_000_000);
    humantime::format_duration(rounded).to_string()
}

/// Reads `512KiB`, `64MiB` or `1GiB`; the `iB` may be left out. A bare number is bytes.
pub fn parse_size(text: &str) -> Result<u64, Error> {
    let invalid =
        || Error::invalid("a size is a whole number of bytes, KiB, MiB or GiB, such as 64MiB");
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let unit_bytes = match unit.trim_start().to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "kib" => 1 << 10,
        "m" | "mib" => 1 << 20,
        "g" | "gib" => 1 << 30,
        _ => return Err(invalid()),
    };
    let number: u64 = digits.parse().map_err(|_| invalid())?;
    number.checked_mul(unit_bytes).ok_or_else(invalid)
}

/// Adds `bytes` as the field `name`, or as `name_base64` if they are not UTF-8.
pub fn insert_bytes(object: &mut Map<String, Value>, name: &str, bytes: &[u8]) {
    match std::str::from_utf8(bytes) {
        Ok(text) => object.insert(name.to_owned(), text.into()),
        Err(_) => object.insert(format!("{name}_base64"), BASE64_STANDARD.encode(bytes).into()),
    };
}

/// A record as JSON output shows it.
pub fn record_json(
    key: &[u8],
    value: &[u8],
    version: impl Display,
    expires: Option<SystemTime>,
) -> Map<String, Value> {
    let mut object = Map::new();
    insert_bytes(&mut object, "key", key);
    insert_bytes(&mut object, "value", value);
    object.insert("version".to_owned(), version.to_string().into());
    if let Some(time) = expires {
        object.insert("expires".to_owned(), format_time(time).into());
    }
    object
}

/// A delete as the JSON output of a watch shows it.
pub fn deletion_json(key: &[u8], version: impl Display) -> Map<String, Value> {
    let mut object = Map::new();
    insert_bytes(&mut object, "key", key);
    object.insert("version".to_owned(), version.to_string().into());
    object.insert("deleted".to_owned(), true.into());
    object
}

/// An object with a last member that is a number. The result is text, since a [`Value`] cannot hold
/// every number.
pub fn json_with_number(mut object: Map<String, Value>, name: &str, number: &str) -> String {
    object.insert(name.to_owned(), Value::Null);
    let line = Value::from(object).to_string();
    let front = line.strip_suffix("null}").expect("the new member is the last");
    format!("{front}{number}}}")
}

/// A statement that was read from a file or a request's body.
pub fn sql_text(sql: &[u8]) -> Result<&str, Error> {
    limits::check_sql_length(sql)?;
    let text = std::str::from_utf8(sql)
        .map_err(|cause| Error::invalid(format!("SQL must be UTF-8: {cause}")))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

/// A row as JSON output shows it. The result is text, since a [`Value`] cannot hold every number.
pub fn row_json(columns: &[String], values: impl IntoIterator<Item = Scalar>) -> String {
    let mut members = Vec::new();
    for (name, value) in columns.iter().zip(values) {
        if let Some(json) = json_on_one_line(&value) {
            members.push(member_json(name, json));
        } else if let Scalar::Text(text) | Scalar::Json(text) = &value {
            let mut object = Map::new();
            insert_bytes(&mut object, name, text);
            members.extend(object.into_iter().map(|(name, text)| member_json(&name, text)));
        }
    }
    format!("{{{}}}", members.join(","))
}

/// A row as a JSON array, in which text is always a [string](json_string).
pub fn row_array_json(values: impl IntoIterator<Item = Scalar>) -> String {
    let json = |value| {
        json_on_one_line(&value)
            .unwrap_or_else(|| json_string(&cell_text(value).unwrap_or_default()))
    };
    format!("[{}]", Vec::from_iter(values.into_iter().map(json)).join(","))
}

/// Any bytes as a JSON string. One that is not UTF-8 becomes a lone surrogate, as in Python's `surrogateescape`.
pub fn json_string(bytes: &[u8]) -> String {
    let mut json = String::from('"');
    for chunk in bytes.utf8_chunks() {
        let valid = Value::from(chunk.valid()).to_string();
        json += &valid[1..valid.len() - 1];
        json.extend(chunk.invalid().iter().map(|byte| format!("\\udc{byte:02x}")));
    }
    json.push('"');
    json
}

/// `None` for text, and for a stored object or array that is not strictly JSON.
fn json_on_one_line(value: &Scalar) -> Option<String> {
    match value {
        Scalar::Text(_) => None,
        Scalar::Null => Some("null".to_owned()),
        Scalar::Boolean(truth) => Some(truth.to_string()),
        Scalar::Json(json) => {
            Some(serde_json::from_slice::<&RawValue>(json).ok()?.get().replace(['\n', '\r'], ""))
        }
        number => number.number_text(),
    }
}

/// A value as a table or CSV shows it. `None` stands for null.
pub fn cell_text(value: Scalar) -> Option<Bytes> {
    match value {
        Scalar::Text(text) | Scalar::Json(text) => Some(text),
        Scalar::Boolean(truth) => Some(truth.to_string().into()),
        other => other.number_text().map(Bytes::from),
    }
}

/// The SQL value that some JSON spells.
pub fn parse_json_value(json: &str) -> Result<Scalar, Error> {
    let unreadable = |error| Error::invalid(format!("a value is not JSON: {error}"));
    let json = serde_json::from_str::<&RawValue>(json).map_err(unreadable)?.get();
    Ok(match json {
        "null" => Scalar::Null,
        "true" | "false" => Scalar::Boolean(json == "true"),
        _ if json.starts_with('"') => {
            Scalar::Text(serde_json::from_str::<String>(json).map_err(unreadable)?.into())
        }
        _ => {
            Scalar::number(json.as_bytes()).unwrap_or_else(|| Scalar::Json(json.to_owned().into()))
        }
    })
}

fn member_json(name: &str, json: impl Display) -> String {
    format!("{}:{json}", Value::from(name))
}

/// The moment of a Unix time, capped at [`limits::LATEST_UNIX_MS`].
pub fn time_at(unix_ms: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(unix_ms.min(limits::LATEST_UNIX_MS))
}

/// The reverse of [`time_at`].
pub fn unix_ms(time: SystemTime) -> u64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_millis().min(limits::LATEST_UNIX_MS.into()) as u64
}

/// RFC 3339 in UTC, to the millisecond.
pub fn format_time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_a_unit_or_are_bytes() {
        for (text, bytes) in [("7", 7), ("512KiB", 512 << 10), ("64 m", 64 << 20)] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "-1", "1.5MiB", "MiB", "99999999999GiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_take_a_unit_or_are_seconds() {
        for (text, millis) in [("500ms", 500), ("2", 2000), ("0.25", 250), ("2h", 7_200_000)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "-1", "soon", "inf", "NaN"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}

//! The form of an export, which `import` knows by its key column.
//!
//! A record is its row's fields, behind its key. The names here carry whatever fields cannot.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::value::RawValue;

pub const KEY: &str = "_key";
/// A key that is not UTF-8.
pub const KEY_BASE64: &str = "_key_base64";
/// The whole value, if it is no row, or a row that cannot be written as fields.
pub const VALUE: &str = "_value";
pub const VALUE_BASE64: &str = "_value_base64";
/// In CSV: the names of a row's fields, unless they are all the columns in their order.
pub const FIELDS: &str = "_fields";
/// In CSV: the names of the fields that are arrays or objects, whose cells hold JSON.
pub const JSON: &str = "_json";
pub const RESERVED: [&str; 6] = [KEY, KEY_BASE64, VALUE, VALUE_BASE64, FIELDS, JSON];

/// As many as a spreadsheet holds.
pub const MAX_COLUMNS: usize = 16_384;

pub type Field<'a> = (String, &'a RawValue);

pub fn is_reserved(name: &str) -> bool {
    RESERVED.contains(&name)
}

pub fn is_key(name: &str) -> bool {
    name == KEY || name == KEY_BASE64
}

/// The fields of a JSON object in their order, with their values as they are spelt. Of a repeated
/// name, the last counts.
pub fn fields(json: &str) -> serde_json::Result<Vec<Field<'_>>> {
    let mut fields = Vec::from_iter(serde_json::from_str::<BTreeMap<String, &RawValue>>(json)?);
    // Each value borrows from `json`, so its address gives the original order.
    fields.sort_unstable_by_key(|(_, value)| value.get().as_ptr());
    Ok(fields)
}

/// The fields of a value, if it is a row that uses none of the names above.
pub fn plain_row(value: &str) -> Option<Vec<Field<'_>>> {
    fields(value).ok().filter(|fields| !fields.iter().any(|(name, _)| is_reserved(name)))
}

/// The object `json` without one of its `fields`. All else keeps its spelling.
pub fn without_field(json: &str, fields: &[Field], index: usize) -> String {
    let end = |index: usize| {
        let value = fields[index].1.get();
        value.as_ptr().addr() - json.as_ptr().addr() + value.len()
    };
    let rest = &json[end(index)..];
    match index.checked_sub(1) {
        Some(previous) => [&json[..end(previous)], rest].concat(),
        None => ["{", rest.trim_ascii_start().strip_prefix(',').unwrap_or(rest)].concat(),
    }
}

pub fn to_base64(bytes: &[u8]) -> String {
    BASE64_STANDARD.encode(bytes)
}

pub fn from_base64(name: &str, text: &str) -> Result<Vec<u8>, String> {
    BASE64_STANDARD.decode(text).map_err(|error| format!("{name} is not base64: {error}"))
}

//! JSON Lines: one object a line, stored as it is written.

use std::{
    collections::BTreeMap,
    io::{BufRead, Read},
};

use kruh_proto::{Content, limits};
use serde_json::value::RawValue;

use super::{
    plan::{Row, find_column},
    source::{NOT_UTF8, Source},
};
use crate::failure::Failure;

/// The largest value, and a line end.
const LINE_BYTES: u64 = limits::VALUE_BYTES as u64 + 2;

pub fn is_json(source: &Source) -> bool {
    let sample = source.sample.trim_ascii_start();
    ["jsonl", "ndjson", "json"].iter().any(|extension| source.has_extension(extension))
        || sample.strip_prefix(b"[").unwrap_or(sample).trim_ascii_start().starts_with(b"{")
}

pub fn for_each_row(
    source: &Source,
    key: Option<&str>,
    mut take: impl FnMut(Row) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let (mut reader, mut offset, mut line) =
        (source.read_from(source.start)?, source.start, Vec::new());
    loop {
        offset += line.len() as u64;
        line.clear();
        match (&mut reader)
            .take(LINE_BYTES)
            .read_until(b'\n', &mut line)
            .map_err(|error| source.cannot_read(&error))?
        {
            0 => return Ok(()),
            bytes if bytes as u64 == LINE_BYTES && !line.ends_with(b"\n") => {
                return Err(source.error_at(offset, Content::too_large()));
            }
            _ => {}
        }
        let text = std::str::from_utf8(line.trim_ascii())
            .map_err(|_| source.error_at(offset, NOT_UTF8))?;
        if !text.is_empty() {
            let key_cells = key_cells(text, key).map_err(|cause| source.error_at(offset, cause))?;
            take(Row { offset, key_cells, json: text.into() })?;
        }
    }
}

fn key_cells(line: &str, key: Option<&str>) -> Result<Vec<String>, String> {
    if line.starts_with('[') {
        return Err("this is a JSON array; `jq -c '.[]'` makes JSON Lines of it".to_owned());
    }
    if !line.starts_with('{') {
        return Err("JSON Lines has one JSON object on each line, and this is none".to_owned());
    }
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(line).map_err(|error| {
        let cause = error.to_string().replace("line 1 ", "");
        format!("JSON Lines has one whole JSON object on each line: {cause}")
    })?;
    let cell = |wanted: &str| {
        let found = find_column(fields.keys().map(String::as_str), wanted);
        let json = found
            .and_then(|at| fields.values().nth(at))
            .ok_or(format!("there is no field {wanted:?} for --key"))?
            .get();
        match json.as_bytes()[0] {
            b'"' => serde_json::from_str(json).map_err(|error| error.to_string()),
            b'{' | b'[' | b'n' => {
                Err(format!("the key field {wanted:?} is neither text nor a number"))
            }
            _ => Ok(json.to_owned()),
        }
    };
    match key {
        None => Ok(Vec::new()),
        Some(key) if fields.contains_key(key) => Ok(vec![cell(key)?]),
        Some(key) => key.split(',').map(cell).collect(),
    }
}

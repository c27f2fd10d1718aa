//! Between Lua's values and commands and replies, by Redis's rules for RESP2.

use bytes::Bytes;
use kruh_proto::limits;
use mlua::{Lua, Table, Value};

use crate::{
    draft::MAX_BYTES,
    reply::{Fault, REPLY_BYTES, Reply},
    request::{Limits, Request, footprint},
};

const MAX_DEPTH: usize = 128;
const MESSAGE_BYTES: usize = 4 << 10;

/// Bounds a walk through a script's value. A table may hold itself, or hold another many times over.
pub(super) struct Walk {
    bytes_left: usize,
}

impl Walk {
    pub fn new() -> Self {
        Self { bytes_left: MAX_BYTES }
    }

    /// Counts one value, which has so many bytes and lies so deep.
    pub fn count(&mut self, bytes: usize, depth: usize) -> mlua::Result<()> {
        let left = self.bytes_left.checked_sub(REPLY_BYTES + bytes).filter(|_| depth <= MAX_DEPTH);
        self.bytes_left = left.ok_or_else(|| {
            mlua::Error::runtime(format!(
                "a script's value has at most {} MiB and {MAX_DEPTH} levels",
                MAX_BYTES >> 20
            ))
        })?;
        Ok(())
    }
}

pub(super) fn to_request(arguments: &[Value]) -> Result<Request, Fault> {
    let mut request = Vec::new();
    let mut bytes = 0;
    for argument in arguments {
        let argument: Bytes = match argument {
            Value::String(text) if text.as_bytes().len() > limits::VALUE_BYTES => {
                return Err(limits::value_too_large().into());
            }
            Value::String(text) => Bytes::copy_from_slice(&text.as_bytes()),
            Value::Integer(integer) => integer.to_string().into(),
            Value::Number(number) => number.to_string().into(),
            _ => {
                return Err(Fault::new(
                    "Lua redis lib command arguments must be strings or integers",
                ));
            }
        };
        bytes += footprint(std::slice::from_ref(&argument));
        if bytes > Limits::CLIENT.command_bytes {
            return Err(Fault::new("the command is too large"));
        }
        request.push(argument);
    }
    Ok(request)
}

pub(super) fn to_lua(lua: &Lua, reply: Reply) -> mlua::Result<Value> {
    let wrapped = |field, text: &[u8]| lua.create_table_from([(field, lua.create_string(text)?)]);
    Ok(match reply {
        Reply::Status(text) => Value::Table(wrapped("ok", &text)?),
        Reply::Error(Fault(text)) => Value::Table(wrapped("err", text.as_bytes())?),
        Reply::Integer(integer) => Value::Number(integer as f64),
        Reply::Bulk(bytes) => Value::String(lua.create_string(bytes)?),
        Reply::Null | Reply::NullArray => Value::Boolean(false),
        Reply::Array(items) | Reply::Map(items) => {
            let table = lua.create_table_with_capacity(items.len(), 0)?;
            for item in items {
                table.raw_push(to_lua(lua, item)?)?;
            }
            Value::Table(table)
        }
    })
}

pub(super) fn to_reply(value: Value) -> mlua::Result<Reply> {
    reply_within(value, &mut Walk::new(), 0)
}

fn reply_within(value: Value, walk: &mut Walk, depth: usize) -> mlua::Result<Reply> {
    walk.count(value.as_string().map_or(0, |text| text.as_bytes().len()), depth)?;
    Ok(match value {
        Value::Boolean(true) => Reply::Integer(1),
        Value::Integer(integer) => Reply::Integer(integer),
        Value::Number(number) => Reply::Integer(number as i64),
        Value::String(text) => Reply::Bulk(Bytes::copy_from_slice(&text.as_bytes())),
        Value::Table(table) => table_reply(&table, walk, depth)?,
        _ => Reply::Null,
    })
}

/// A table is an error, a status, one of RESP3's types, or else an array up to its first `nil`.
fn table_reply(table: &Table, walk: &mut Walk, depth: usize) -> mlua::Result<Reply> {
    if let Some(text) = message_in(table, "err") {
        walk.count(text.len(), depth)?;
        return Ok(Reply::Error(Fault(text.trim_start_matches('-').to_owned())));
    }
    if let Some(text) = message_in(table, "ok") {
        walk.count(text.len(), depth)?;
        return Ok(Reply::Status(text.into()));
    }
    if let Some(number) = table.raw_get::<Option<f64>>("double").ok().flatten() {
        return Ok(Reply::text(number.to_string()));
    }
    for field in ["map", "set"] {
        let Value::Table(members) = table.raw_get(field)? else { continue };
        let mut items = Vec::new();
        members.for_each(|name, value| {
            items.push(reply_within(name, walk, depth + 1)?);
            if field == "map" {
                items.push(reply_within(value, walk, depth + 1)?);
            }
            Ok(())
        })?;
        return Ok(if field == "map" { Reply::Map(items) } else { Reply::Array(items) });
    }
    let items = table.sequence_values().map(|item| reply_within(item?, walk, depth + 1));
    items.collect::<mlua::Result<_>>().map(Reply::Array)
}

fn message_in(table: &Table, field: &str) -> Option<String> {
    message(&table.raw_get(field).ok()?)
}

fn message(value: &Value) -> Option<String> {
    let text = value.as_string()?.as_bytes();
    Some(String::from_utf8_lossy(&text[..text.len().min(MESSAGE_BYTES)]).into_owned())
}

/// The error for what a script has raised. That of a failed call keeps its code.
pub(super) fn to_fault(raised: Value) -> Fault {
    let text = match &raised {
        Value::Table(table) => message_in(table, "err"),
        Value::Error(error) => Some(cause_of(error)),
        other => message(other),
    };
    let text = text.unwrap_or_else(|| format!("the script raised a {}", raised.type_name()));
    let has_code =
        |(code, _): (&str, _)| code.len() > 1 && code.bytes().all(|byte| byte.is_ascii_uppercase());
    if text.split_once(' ').is_some_and(has_code) { Fault(text) } else { Fault::new(text) }
}

/// The message without its traceback.
fn cause_of(error: &mlua::Error) -> String {
    match error {
        mlua::Error::CallbackError { cause, .. } => cause_of(cause),
        mlua::Error::RuntimeError(message) => message.clone(),
        other => other.to_string(),
    }
}

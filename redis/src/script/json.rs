//! The `cjson` that Redis gives scripts.

use kruh_proto::limits;
use mlua::{Lua, LuaString, Table, Value};
use serde_json::Value as Json;

use super::convert::Walk;

pub(super) fn library(lua: &Lua) -> mlua::Result<Table> {
    let encode = |_: &Lua, value| Ok(to_json(value, &mut Walk::new(), 0)?.to_string());
    let decode = |lua: &Lua, text: LuaString| {
        // The tree is built outside the script's own memory.
        if text.as_bytes().len() > limits::VALUE_BYTES {
            return Err(mlua::Error::runtime(limits::value_too_large()));
        }
        to_lua(lua, serde_json::from_slice(&text.as_bytes()).map_err(mlua::Error::runtime)?)
    };
    let library = lua.create_table()?;
    library.set("encode", lua.create_function(encode)?)?;
    library.set("decode", lua.create_function(decode)?)?;
    library.set("null", Value::NULL)?;
    Ok(library)
}

fn to_lua(lua: &Lua, json: Json) -> mlua::Result<Value> {
    Ok(match json {
        Json::Null => Value::NULL,
        Json::Bool(truth) => Value::Boolean(truth),
        Json::Number(number) => number.as_f64().map_or(Value::NULL, Value::Number),
        Json::String(text) => Value::String(lua.create_string(text)?),
        Json::Array(items) => {
            let table = lua.create_table()?;
            for item in items {
                table.raw_push(to_lua(lua, item)?)?;
            }
            Value::Table(table)
        }
        Json::Object(members) => {
            let table = lua.create_table()?;
            for (name, member) in members {
                table.raw_set(name, to_lua(lua, member)?)?;
            }
            Value::Table(table)
        }
    })
}

fn to_json(value: Value, walk: &mut Walk, depth: usize) -> mlua::Result<Json> {
    walk.count(value.as_string().map_or(0, |text| text.as_bytes().len()), depth)?;
    Ok(match value {
        Value::Nil | Value::LightUserData(_) => Json::Null,
        Value::Boolean(truth) => truth.into(),
        Value::Integer(integer) => integer.into(),
        Value::Number(number) if number.is_finite() => number.into(),
        Value::String(text) => Json::from(&*text.to_str()?),
        Value::Table(table) => table_to_json(&table, walk, depth + 1)?,
        other => {
            return Err(mlua::Error::runtime(format!("Cannot serialise {}", other.type_name())));
        }
    })
}

/// A table whose keys are 1 to n is an array. Any other is an object, also an empty one.
fn table_to_json(table: &Table, walk: &mut Walk, depth: usize) -> mlua::Result<Json> {
    let mut members = serde_json::Map::new();
    let mut is_array = true;
    table.for_each(|key: Value, value| {
        is_array &= key.as_usize() == Some(members.len() + 1);
        let name = match to_json(key, walk, depth)? {
            Json::String(name) => name,
            Json::Number(number) => number.to_string(),
            _ => return Err(mlua::Error::runtime("a table's key must be a number or a string")),
        };
        members.insert(name, to_json(value, walk, depth)?);
        Ok(())
    })?;
    if is_array && !members.is_empty() {
        return Ok(members.into_values().collect());
    }
    Ok(members.into())
}

//! The `cjson` that Redis gives scripts.

use mlua::{
    Lua, LuaString, Table, Value,
    serde::{SerializeOptions, Serializer},
};
use serde_json::Value as Json;

use super::convert::Walk;

/// An array that is longer than this may be at most half gaps.
const SPARSE_LENGTH: usize = 10;

pub(super) fn library(lua: &Lua) -> mlua::Result<Table> {
    let encode =
        |_: &Lua, value| Ok(to_json(value, &mut Walk::new(), 0)?.to_string().replace('/', "\\/"));
    let decode = |lua: &Lua, text: LuaString| {
        let text = text.as_bytes();
        let mut json = serde_json::Deserializer::from_slice(&text);
        let options = SerializeOptions::new().set_array_metatable(false);
        let value =
            serde_transcode::transcode(&mut json, Serializer::new_with_options(lua, options))?;
        json.end().map_err(mlua::Error::runtime)?;
        Ok(value)
    };
    let library = lua.create_table()?;
    library.set("encode", lua.create_function(encode)?)?;
    library.set("decode", lua.create_function(decode)?)?;
    library.set("null", Value::NULL)?;
    Ok(library)
}

fn to_json(value: Value, walk: &mut Walk, depth: usize) -> mlua::Result<Json> {
    walk.count(value.as_string().map_or(0, |text| most_bytes(&text.as_bytes())), depth)?;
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

/// The most that a text takes here and with its escapes in the output.
fn most_bytes(text: &[u8]) -> usize {
    2 * text.len() + 5 * text.iter().filter(|byte| byte.is_ascii_control()).count()
}

/// A table whose keys are all positive integers is an array, with null in its gaps. Any other is an object, also an
/// empty one.
fn table_to_json(table: &Table, walk: &mut Walk, depth: usize) -> mlua::Result<Json> {
    let (mut count, mut last_place) = (0, Some(0));
    table.for_each(|key: Value, _: Value| {
        count += 1;
        let place = key.as_usize().filter(|&place| place > 0);
        last_place = last_place.zip(place).map(|(last, place)| last.max(place));
        Ok(())
    })?;
    if let Some(length @ 1..) = last_place {
        if length > SPARSE_LENGTH.max(2 * count) {
            return Err(mlua::Error::runtime("Cannot serialise table: excessively sparse array"));
        }
        return (1..=length).map(|place| to_json(table.raw_get(place)?, walk, depth)).collect();
    }
    let mut members = serde_json::Map::new();
    table.for_each(|key: Value, value| {
        let name = match to_json(key, walk, depth)? {
            Json::String(name) => name,
            Json::Number(number) => number.to_string(),
            _ => return Err(mlua::Error::runtime("a table's key must be a number or a string")),
        };
        members.insert(name, to_json(value, walk, depth)?);
        Ok(())
    })?;
    Ok(members.into())
}

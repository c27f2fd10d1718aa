//! Runs one script in a Lua state of its own, with a limit on its memory.
//!
//! A script sees only the globals that are listed here. None of them reaches a file, the network, a loader of code or
//! another script.

use std::io;

use bytes::Bytes;
use mlua::{
    Function, Lua, LuaOptions, LuaString, MultiValue, StdLib, Table, Value, Variadic,
    chunk::{ChunkMode, Compiler},
};

use super::{bits, convert, json, sha1_hex};
use crate::{
    introspection::REDIS_VERSION,
    reply::{Fault, Reply},
    request::Request,
};

const MEMORY_BYTES: usize = 64 << 20;

const GLOBALS: [&str; 20] = [
    "assert",
    "error",
    "getmetatable",
    "ipairs",
    "math",
    "next",
    "pairs",
    "pcall",
    "rawequal",
    "rawget",
    "rawset",
    "select",
    "setmetatable",
    "string",
    "table",
    "tonumber",
    "tostring",
    "type",
    "unpack",
    "xpcall",
];

/// Makes `redis.call` of `redis.pcall`. An error that Rust raised would be no string to a script that catches it.
const RAISING: &str = "local attempt = ...
    return function(...)
        local reply = attempt(...)
        if type(reply) == 'table' and reply.err then error(reply.err, 0) end
        return reply
    end";

/// The bytecode, or an error.
pub(super) fn compile(source: &[u8]) -> Reply {
    // A first line that starts with `#!` has Redis's flags.
    let comment: &[u8] = if source.starts_with(b"#!") { b"--" } else { b"" };
    match Compiler::new().compile([comment, source].concat()) {
        Ok(bytecode) => Reply::text(bytecode),
        Err(error) => Reply::Error(Fault::new(format_args!("Error compiling script: {error}"))),
    }
}

/// `call` has the node run one of the script's commands.
pub(super) fn run(
    bytecode: &[u8],
    keys: Vec<Bytes>,
    arguments: Vec<Bytes>,
    call: impl Fn(Request) -> io::Result<Reply>,
) -> Reply {
    let run = || {
        let lua = Lua::new_with(StdLib::STRING | StdLib::TABLE | StdLib::MATH, LuaOptions::new())?;
        lua.set_memory_limit(MEMORY_BYTES)?;
        let globals = globals(&lua, keys, arguments)?;
        lua.scope(|scope| {
            let attempt = scope.create_function(|lua, arguments: Variadic<Value>| {
                let reply = match convert::to_request(&arguments) {
                    Ok(request) => call(request)?,
                    Err(fault) => Reply::Error(fault),
                };
                convert::to_lua(lua, reply)
            })?;
            let redis = redis_library(&lua, attempt)?;
            globals.set("redis", &redis)?;
            globals.set("server", redis)?;
            seal(&lua, &globals)?;
            let chunk = lua.load(bytecode).set_name("=user_script").set_mode(ChunkMode::Binary);
            let main = chunk.set_environment(globals.clone()).into_function()?;
            match lua.globals().get::<Function>("pcall")?.call(main)? {
                (true, result) => convert::to_reply(result),
                (false, raised) => Ok(Reply::Error(convert::to_fault(raised))),
            }
        })
    };
    run().unwrap_or_else(|error| Reply::Error(convert::to_fault(Value::Error(error.into()))))
}

fn globals(lua: &Lua, keys: Vec<Bytes>, arguments: Vec<Bytes>) -> mlua::Result<Table> {
    let globals = lua.create_table()?;
    for name in GLOBALS {
        globals.set(name, lua.globals().get::<Value>(name)?)?;
    }
    globals.set("KEYS", convert::to_lua(lua, Reply::strings(keys))?)?;
    globals.set("ARGV", convert::to_lua(lua, Reply::strings(arguments))?)?;
    globals.set("bit", bits::library(lua)?)?;
    globals.set("cjson", json::library(lua)?)?;
    globals.set("_G", &globals)?;
    Ok(globals)
}

/// As in Redis, a global that does not exist is an error, and none can be made.
fn seal(lua: &Lua, globals: &Table) -> mlua::Result<()> {
    let missing = lua.create_function(|_, (_, name): (Value, LuaString)| -> mlua::Result<()> {
        let name = name.to_string_lossy();
        Err(mlua::Error::runtime(format!(
            "Script attempted to access nonexistent global variable '{name:.64}'"
        )))
    })?;
    globals.set_metatable(Some(lua.create_table_from([("__index", missing)])?))?;
    globals.set_readonly(true);
    Ok(())
}

fn redis_library(lua: &Lua, attempt: Function) -> mlua::Result<Table> {
    let redis = lua.create_table()?;
    redis.set("call", lua.load(RAISING).set_name("=redis.call").call::<Function>(&attempt)?)?;
    redis.set("pcall", attempt)?;
    let status_reply = |lua: &Lua, text: LuaString| lua.create_table_from([("ok", text)]);
    redis.set("status_reply", lua.create_function(status_reply)?)?;
    let error_reply = |lua: &Lua, text: LuaString| {
        let text = text.to_string_lossy();
        let text = text.trim_start_matches('-');
        lua.create_table_from([(
            "err",
            if text.contains(' ') { text.to_owned() } else { Fault::new(text).0 },
        )])
    };
    redis.set("error_reply", lua.create_function(error_reply)?)?;
    redis.set("REDIS_VERSION", REDIS_VERSION)?;
    let sha1hex = |_: &Lua, text: LuaString| Ok(sha1_hex(&text.as_bytes()));
    redis.set("sha1hex", lua.create_function(sha1hex)?)?;
    // Older scripts ask for what Kruh always does: it replicates their effects, and not their text.
    redis.set("replicate_commands", lua.create_function(|_, ()| Ok(true))?)?;
    // A node's log is for its operator, so scripts do not write to it.
    redis.set("log", lua.create_function(|_, _: MultiValue| Ok(()))?)?;
    for (level, name) in
        ["LOG_DEBUG", "LOG_VERBOSE", "LOG_NOTICE", "LOG_WARNING"].iter().enumerate()
    {
        redis.set(*name, level)?;
    }
    Ok(redis)
}

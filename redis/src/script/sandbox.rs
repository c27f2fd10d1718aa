//! Runs one script in a Lua state of its own, with limits on its time and memory.
//!
//! A script sees only the globals that are listed here. None of them reaches a file, the network, a loader of code or
//! another script.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use kruh_proto::Error;
use mlua::{
    Function, Lua, LuaOptions, LuaString, MultiValue, StdLib, Table, Value, Variadic, VmState,
    chunk::ChunkMode,
};
use tokio::runtime::Handle;

use super::{bits, convert, json, sha1_hex};
use crate::{
    commands::{Call, name_of},
    draft::{Draft, Needs},
    reply::{Fault, Reply},
    session::is_sessions_own,
};

const MAX_TIME: Duration = Duration::from_secs(1);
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

/// What a script's calls go to.
struct Host<'a> {
    draft: &'a mut Draft,
    script: &'a Call,
    /// An error that ends the whole batch. A script cannot catch it.
    failure: Option<Error>,
    ends: Rc<Cell<Instant>>,
}

pub(super) fn run(
    draft: &mut Draft,
    script: &Call,
    bytecode: &[u8],
    key_count: usize,
) -> Result<Reply, Error> {
    let ends = Rc::new(Cell::new(Instant::now() + MAX_TIME));
    let host = RefCell::new(Host { draft, script, failure: None, ends: ends.clone() });
    let run = || {
        let lua = limited_state(ends.clone())?;
        let globals = globals(&lua, &script.arguments[2..], key_count)?;
        let reply = lua.scope(|scope| {
            let attempt = scope.create_function(|lua, arguments: Variadic<Value>| {
                let reply = host.borrow_mut().call(convert::to_request(&arguments));
                convert::to_lua(lua, reply)
            })?;
            globals.set("redis", redis_library(&lua, attempt)?)?;
            globals.set("server", globals.get::<Table>("redis")?)?;
            seal(&lua, &globals)?;
            let chunk = lua.load(bytecode).set_name("=user_script").set_mode(ChunkMode::Binary);
            let main = chunk.set_environment(globals.clone()).into_function()?;
            let (is_done, result) = lua.globals().get::<Function>("pcall")?.call(main)?;
            if is_done {
                convert::to_reply(result)
            } else {
                Ok(Reply::Error(convert::to_fault(result)))
            }
        });
        // The state must outlast the values that are converted.
        drop(lua);
        reply
    };
    let outcome: mlua::Result<Reply> = run();
    if let Some(failure) = host.into_inner().failure {
        return Err(failure);
    }
    Ok(match outcome {
        _ if Instant::now() >= ends.get() => Reply::Error(Fault::new(too_long())),
        Ok(reply) => reply,
        Err(error) => Reply::Error(convert::to_fault(Value::Error(error.into()))),
    })
}

fn too_long() -> String {
    format!("the script has run for {} s, and was stopped", MAX_TIME.as_secs())
}

fn limited_state(ends: Rc<Cell<Instant>>) -> mlua::Result<Lua> {
    let libraries = StdLib::STRING | StdLib::TABLE | StdLib::MATH;
    let lua = Lua::new_with(libraries, LuaOptions::new())?;
    lua.set_memory_limit(MEMORY_BYTES)?;
    // The error comes again in each loop and call, so a script that catches it gets no further.
    lua.set_interrupt(move |_| {
        if Instant::now() < ends.get() {
            Ok(VmState::Continue)
        } else {
            Err(mlua::Error::runtime(too_long()))
        }
    });
    Ok(lua)
}

fn globals(lua: &Lua, arguments: &[Bytes], key_count: usize) -> mlua::Result<Table> {
    let globals = lua.create_table()?;
    for name in GLOBALS {
        globals.set(name, lua.globals().get::<Value>(name)?)?;
    }
    let (keys, others) = arguments.split_at(key_count);
    for (name, strings) in [("KEYS", keys), ("ARGV", others)] {
        globals.set(name, convert::to_lua(lua, Reply::strings(strings.iter().cloned()))?)?;
    }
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
    redis.set("call", lua.load(RAISING).call::<Function>(&attempt)?)?;
    redis.set("pcall", attempt)?;
    for (name, field) in [("error_reply", "err"), ("status_reply", "ok")] {
        let wrap = move |lua: &Lua, text: LuaString| lua.create_table_from([(field, text)]);
        redis.set(name, lua.create_function(wrap)?)?;
    }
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

impl Host<'_> {
    fn call(&mut self, request: Result<Vec<Bytes>, Fault>) -> Reply {
        let call = match request.and_then(|request| self.allowed_call(request)) {
            Ok(call) => call,
            Err(fault) => return Reply::Error(fault),
        };
        self.run(&call).unwrap_or_else(|error| {
            self.ends.set(Instant::now());
            Reply::Error(self.failure.get_or_insert(error).clone().into())
        })
    }

    fn allowed_call(&self, request: Vec<Bytes>) -> Result<Call, Fault> {
        let refused = || Fault::new("This Redis command is not allowed from script");
        if is_sessions_own(&name_of(&request)) {
            return Err(refused());
        }
        match Call::new(&self.script.table, request)? {
            call if call.is_script() => Err(refused()),
            call if call.command.writes && !self.script.command.writes => {
                Err(Fault::new("Write commands are not allowed from read-only scripts."))
            }
            call => Ok(call),
        }
    }

    /// A key that the script has not declared is read now, and the commit checks that all reads hold together.
    fn run(&mut self, call: &Call) -> Result<Reply, Error> {
        let mut needs = Needs::default();
        call.add_needs(&mut needs);
        let began = Instant::now();
        Handle::current().block_on(self.draft.load(&needs))?;
        // Waiting for the cluster is bounded by the command's deadline, and is not the script's own time.
        self.ends.set(self.ends.get() + began.elapsed());
        let reply = call.run(self.draft)?;
        self.draft.check_size()?;
        Ok(reply)
    }
}

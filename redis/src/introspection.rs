//! What clients and tools ask about a server and their connection. Each node answers as one standalone server.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use bytes::Bytes;

use crate::{
    commands::{self, Command, is},
    glob::Glob,
    reply::{Fault, Outcome, Protocol, Reply},
};

/// The release of Redis whose commands these are. Clients choose among commands by it.
pub(crate) const REDIS_VERSION: &str = "7.2.0";
const NAME_BYTES: usize = 256;
const MAX_PATTERNS: usize = 64;

/// Redis's settings that come nearest to how Kruh behaves.
const SETTINGS: [(&str, &str); 7] = [
    ("appendfsync", "always"),
    ("appendonly", "yes"),
    ("databases", "16"),
    ("maxmemory", "0"),
    ("maxmemory-policy", "noeviction"),
    ("save", ""),
    ("timeout", "0"),
];

pub(crate) struct Identity {
    id: i64,
    name: Option<Bytes>,
}

impl Identity {
    pub fn new() -> Self {
        static NEXT_ID: AtomicI64 = AtomicI64::new(1);
        Self { id: NEXT_ID.fetch_add(1, Relaxed), name: None }
    }

    pub fn set_name(&mut self, name: &Bytes) -> Result<(), Fault> {
        if name.len() > NAME_BYTES || !name.iter().all(u8::is_ascii_graphic) {
            return Err(Fault::new(format_args!(
                "a client's name has at most {NAME_BYTES} characters, and no spaces or special ones"
            )));
        }
        self.name = Some(name.clone()).filter(|name| !name.is_empty());
        Ok(())
    }

    pub fn hello(&self, protocol: Protocol) -> Reply {
        let fields = [
            ("server", Reply::text("redis")),
            ("version", Reply::text(REDIS_VERSION)),
            ("proto", Reply::Integer(protocol as i64)),
            ("id", Reply::Integer(self.id)),
            ("mode", Reply::text("standalone")),
            ("role", Reply::text("master")),
            ("modules", Reply::Array(Vec::new())),
        ];
        Reply::Map(
            fields.into_iter().flat_map(|(name, value)| [Reply::text(name), value]).collect(),
        )
    }

    pub fn client(&mut self, subcommand: &[u8], arguments: &[Bytes]) -> Outcome {
        match (&subcommand.to_ascii_lowercase()[..], arguments) {
            (b"id", []) => Ok(Reply::Integer(self.id)),
            (b"getname", []) => Ok(Reply::or_null(self.name.clone())),
            (b"setname", [name]) => self.set_name(name).map(|()| Reply::OK),
            // Nothing lists clients, and no key is ever evicted.
            (b"setinfo", [_, _]) | (b"no-evict" | b"no-touch", [_]) => Ok(Reply::OK),
            _ => Err(Fault::unknown_subcommand("client", subcommand)),
        }
    }
}

pub(crate) fn info(wanted: &[Bytes]) -> Reply {
    let kruh_version = env!("CARGO_PKG_VERSION");
    let server = format!(
        "redis_version:{REDIS_VERSION}\r\nkruh_version:{kruh_version}\r\nredis_mode:standalone"
    );
    let sections = [
        ("Server", &*server),
        ("Memory", "maxmemory:0\r\nmaxmemory_policy:noeviction"),
        ("Persistence", "loading:0\r\naof_enabled:1"),
        ("Replication", "role:master\r\nconnected_slaves:0"),
        ("Cluster", "cluster_enabled:0"),
    ];
    let mut text = Vec::new();
    for (title, lines) in sections {
        let names = [title, "all", "default", "everything"];
        if wanted.is_empty() || wanted.iter().any(|word| names.iter().any(|name| is(word, name))) {
            text.push(format!("# {title}\r\n{lines}\r\n"));
        }
    }
    Reply::text(text.join("\r\n"))
}

pub(crate) fn role() -> Reply {
    Reply::Array(vec![Reply::text("master"), Reply::Integer(0), Reply::Array(Vec::new())])
}

pub(crate) fn config(subcommand: &[u8], patterns: &[Bytes]) -> Outcome {
    if !is(subcommand, "get") || patterns.is_empty() {
        return Err(Fault::new("only CONFIG GET is supported; kruhd's flags are its settings"));
    }
    if patterns.len() > MAX_PATTERNS {
        return Err(Fault::new(format_args!("CONFIG GET takes at most {MAX_PATTERNS} patterns")));
    }
    let globs: Vec<_> = patterns.iter().map(Glob::new).collect::<Result<_, _>>()?;
    let is_wanted = |(name, _): &(&str, _)| globs.iter().any(|glob| glob.matches(name.as_bytes()));
    let settings = SETTINGS.into_iter().filter(is_wanted);
    Ok(Reply::Map(settings.flat_map(|(name, value)| [name, value].map(Reply::text)).collect()))
}

/// Describes the commands that have keys or can be part of a transaction.
pub(crate) fn command(arguments: &[Bytes]) -> Outcome {
    let all = || commands::ALL.iter();
    let Some((subcommand, names)) = arguments.split_first() else {
        return Ok(Reply::Array(all().map(describe).collect()));
    };
    match (&subcommand.to_ascii_lowercase()[..], names) {
        (b"count", []) => Ok(Reply::count(all().count())),
        (b"list", []) => Ok(Reply::strings(all().map(|command| command.name.into()))),
        (b"info", []) => command(&[]),
        (b"info", names) if names.len() <= all().count() => {
            let describe = |name: &Bytes| commands::find(name).map_or(Reply::Null, describe);
            Ok(Reply::Array(names.iter().map(describe).collect()))
        }
        // After an error, `redis-cli` takes its hints from its own manual.
        _ => Err(Fault::unknown_subcommand("command", subcommand)),
    }
}

fn describe(command: &Command) -> Reply {
    let flag = Reply::status(if command.writes { "write" } else { "readonly" });
    let mut fields =
        vec![Reply::text(command.name), Reply::Integer(command.arity), Reply::Array(vec![flag])];
    fields.extend(command.keys.first_last_and_step().map(Reply::Integer));
    // Its categories, tips, key specifications and subcommands.
    fields.resize(fields.len() + 4, Reply::Array(Vec::new()));
    Reply::Array(fields)
}

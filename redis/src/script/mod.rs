//! Scripts: the ones that a node remembers, and `EVAL`.
//!
//! A script's calls go to the draft of its batch, so it is a transaction, and may run more than once before it takes
//! effect. One that ends with an error has written nothing.

mod bits;
mod convert;
mod json;
mod sandbox;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use kruh_proto::Error;
use mlua::chunk::Compiler;
use quick_cache::{Weighter, sync::Cache};
use sha1::{Digest, Sha1};
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};

use crate::{
    commands::{Call, integer, is},
    draft::Draft,
    reply::{Fault, Outcome, Reply},
};

const SOURCE_BYTES: usize = 256 << 10;
/// A node remembers this much of compiled scripts. Clients send one again that it has forgotten.
const CACHE_BYTES: u64 = 32 << 20;
const ENTRY_BYTES: u64 = 128;
/// Each thread may take a script's memory, and a draft's.
const THREADS: usize = 8;

pub(crate) struct Scripts {
    /// Bytecode, by the SHA-1 of its source. Only this node's compiler makes any, since the sandbox trusts it.
    compiled: Cache<String, Bytes, BySize>,
    threads: Arc<Semaphore>,
}

#[derive(Clone)]
struct BySize;

impl Weighter<String, Bytes> for BySize {
    fn weight(&self, _: &String, bytecode: &Bytes) -> u64 {
        ENTRY_BYTES + bytecode.len() as u64
    }
}

impl Default for Scripts {
    fn default() -> Self {
        let compiled = Cache::with_weighter(32, CACHE_BYTES, BySize);
        Self { compiled, threads: Semaphore::new(THREADS).into() }
    }
}

impl Scripts {
    /// Runs `job` on one of the threads for scripts and large values, if one is free within `patience`.
    pub async fn on_thread<T: Send + 'static>(
        &self,
        patience: Duration,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let Ok(Ok(permit)) = timeout(patience, self.threads.clone().acquire_owned()).await else {
            return Err(Error::unavailable("this node is busy with other scripts"));
        };
        let (result, _permit) =
            spawn_blocking(|| (job(), permit)).await.map_err(Error::unavailable)?;
        Ok(result)
    }

    /// `SCRIPT`.
    pub async fn command(
        &self,
        subcommand: &[u8],
        arguments: &[Bytes],
        patience: Duration,
    ) -> Outcome {
        match (&subcommand.to_ascii_lowercase()[..], arguments) {
            (b"load", [source]) => {
                let (hash, source) = (sha1_hex(source), source.clone());
                let bytecode = self.on_thread(patience, move || compile(&source)).await??;
                self.compiled.insert(hash.clone(), bytecode);
                Ok(Reply::text(hash))
            }
            (b"exists", [_, ..]) => {
                let exists = |hash: &Bytes| Reply::flag(self.find(hash).is_some());
                Ok(Reply::Array(arguments.iter().map(exists).collect()))
            }
            (b"flush", [] | [_]) => {
                if arguments.iter().any(|mode| !is(mode, "sync") && !is(mode, "async")) {
                    return Err(Fault::syntax());
                }
                self.compiled.clear();
                Ok(Reply::OK)
            }
            _ => Err(Fault::unknown_subcommand("script", subcommand)),
        }
    }

    fn find(&self, hash: &[u8]) -> Option<Bytes> {
        self.compiled.get(&std::str::from_utf8(hash).ok()?.to_ascii_lowercase())
    }

    fn bytecode_of(&self, call: &Call) -> Result<Bytes, Fault> {
        let given = &call.arguments[0];
        if call.command.name.starts_with("evalsha") {
            let unknown = || Fault("NOSCRIPT No matching script. Please use EVAL.".to_owned());
            return self.find(given).ok_or_else(unknown);
        }
        self.compiled.get_or_insert_with(&sha1_hex(given), || compile(given))
    }
}

/// How many of an `EVAL`'s arguments are keys.
pub(crate) fn key_count(call: &Call) -> Result<usize, Fault> {
    match usize::try_from(integer(&call.arguments[1])?) {
        Ok(count) if count <= call.arguments.len() - 2 => Ok(count),
        Ok(_) => Err(Fault::new("Number of keys can't be greater than number of args")),
        Err(_) => Err(Fault::new("Number of keys can't be negative")),
    }
}

/// `EVAL` and its like. This must run on a thread that may block.
pub(crate) fn eval(draft: &mut Draft, call: &Call) -> Result<Reply, Error> {
    let prepare = || Ok((key_count(call)?, draft.access.server.scripts.bytecode_of(call)?));
    let (key_count, bytecode) = match prepare() {
        Ok(prepared) => prepared,
        Err(fault) => return Ok(Reply::Error(fault)),
    };
    let savepoint = draft.savepoint();
    let reply = sandbox::run(draft, call, &bytecode, key_count)?;
    if let Reply::Error(_) = reply {
        draft.roll_back(savepoint);
    }
    Ok(reply)
}

fn compile(source: &[u8]) -> Result<Bytes, Fault> {
    if source.len() > SOURCE_BYTES {
        return Err(Fault::new(format_args!("a script has at most {} KiB", SOURCE_BYTES >> 10)));
    }
    // Redis's flags are on a first line that starts with `#!`. They concern its memory and its cluster.
    let comment: &[u8] = if source.starts_with(b"#!") { b"--" } else { b"" };
    match Compiler::new().compile([comment, source].concat()) {
        Ok(bytecode) => Ok(bytecode.into()),
        Err(error) => Err(Fault::new(format_args!("Error compiling script: {error}"))),
    }
}

fn sha1_hex(bytes: &[u8]) -> String {
    hex::encode(Sha1::digest(bytes))
}

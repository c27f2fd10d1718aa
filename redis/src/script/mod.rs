//! Scripts: the ones that a node remembers, and `EVAL`.
//!
//! A script's calls go to the draft of its batch, so it is a transaction, and may run more than once before it takes
//! effect. One that ends with an error has written nothing.
//!
//! Lua runs in processes of its own. No hook can stop one of its library's functions half-way, and a deep enough
//! expression overflows its compiler's stack. A process can be killed, and takes no node with it.

mod bits;
mod convert;
mod json;
mod sandbox;
mod worker;

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use kruh_proto::{Error, TableName};
use parking_lot::Mutex;
use quick_cache::{Weighter, sync::Cache};
use sha1::{Digest, Sha1};
use tokio::runtime::Handle;

use self::worker::{FromWorker, ToWorker, Worker};
pub use self::worker::{WORKER_FLAG, run_worker};
use crate::{
    commands::{Call, integer, is, name_of},
    draft::{Draft, Needs},
    misfit,
    reply::{Fault, Outcome, Reply},
    request::Request,
    session::is_sessions_own,
    threads::Threads,
};

const MAX_TIME: Duration = Duration::from_secs(1);
const SOURCE_BYTES: usize = 256 << 10;
/// A node remembers this much of compiled scripts. Clients send one again that it has forgotten.
const CACHE_BYTES: u64 = 32 << 20;
const ENTRY_BYTES: u64 = 128;
/// Each has a worker, and may take a script's memory and a draft's.
const THREADS: usize = 4;

pub(crate) struct Scripts {
    pub threads: Threads,
    /// Bytecode, by the SHA-1 of its source. Only this node's workers make any, since the sandbox trusts it.
    compiled: Cache<String, Script, BySize>,
    idle_workers: Mutex<Vec<Worker>>,
}

#[derive(Clone)]
struct Script {
    bytecode: Bytes,
    may_write: bool,
}

#[derive(Clone)]
struct BySize;

impl Weighter<String, Script> for BySize {
    fn weight(&self, _: &String, script: &Script) -> u64 {
        ENTRY_BYTES + script.bytecode.len() as u64
    }
}

impl Default for Scripts {
    fn default() -> Self {
        Self {
            threads: Threads::new(THREADS, "scripts"),
            compiled: Cache::with_weighter(32, CACHE_BYTES, BySize),
            idle_workers: Mutex::default(),
        }
    }
}

impl Scripts {
    /// `SCRIPT`.
    pub async fn command(
        self: &Arc<Self>,
        subcommand: &[u8],
        arguments: &[Bytes],
        patience: Duration,
    ) -> Outcome {
        match (&subcommand.to_ascii_lowercase()[..], arguments) {
            (b"load", [source]) => {
                let (scripts, source, hash) = (self.clone(), source.clone(), sha1_hex(source));
                self.threads.run(patience, move || scripts.compile(&source, patience)).await???;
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

    fn find(&self, hash: &[u8]) -> Option<Script> {
        self.compiled.get(&std::str::from_utf8(hash).ok()?.to_ascii_lowercase())
    }

    /// The compiled script, which is remembered, or what is wrong with it.
    fn compile(&self, source: &Bytes, patience: Duration) -> Result<Result<Script, Fault>, Error> {
        if source.len() > SOURCE_BYTES {
            let most = SOURCE_BYTES >> 10;
            return Ok(Err(Fault::new(format_args!("a script has at most {most} KiB"))));
        }
        let hash = sha1_hex(source);
        if let Some(script) = self.compiled.get(&hash) {
            return Ok(Ok(script));
        }
        let mut worker = self.take_worker(patience)?;
        let reply = match worker.ask(&ToWorker::Compile(source.clone()), MAX_TIME) {
            Ok(FromWorker::Done(reply)) => reply,
            other => return Ok(Err(why_ended(other.err()))),
        };
        self.idle_workers.lock().push(worker);
        match reply {
            Reply::Bulk(bytecode) => {
                let script = Script { bytecode, may_write: !has_flag(source, b"no-writes") };
                self.compiled.insert(hash, script.clone());
                Ok(Ok(script))
            }
            Reply::Error(fault) => Ok(Err(fault)),
            _ => Err(misfit()),
        }
    }

    fn take_worker(&self, patience: Duration) -> Result<Worker, Error> {
        while let Some(mut worker) = self.idle_workers.lock().pop() {
            if worker.is_running() {
                return Ok(worker);
            }
        }
        Worker::start(patience).map_err(|error| {
            Error::unavailable(format!("cannot start a sandbox for scripts: {error}"))
        })
    }

    /// `EVAL` and its like. This must run on one of the scripts' threads.
    pub fn eval(&self, draft: &mut Draft, call: &Call) -> Result<Reply, Error> {
        let key_count = match key_count(call) {
            Ok(count) => count,
            Err(fault) => return Ok(Reply::Error(fault)),
        };
        let script = if call.command.name.starts_with("evalsha") {
            let unknown = || Fault("NOSCRIPT No matching script. Please use EVAL.".to_owned());
            self.find(&call.arguments[0]).ok_or_else(unknown)
        } else {
            self.compile(&call.arguments[0], draft.access.time_left())?
        };
        let savepoint = draft.savepoint();
        let (keys, arguments) = call.arguments[2..].split_at(key_count);
        let reply = match script {
            Ok(Script { bytecode, may_write }) => {
                let run =
                    ToWorker::Run { bytecode, keys: keys.into(), arguments: arguments.into() };
                self.run(draft, &call.table, may_write && call.command.writes, run)?
            }
            Err(fault) => Reply::Error(fault),
        };
        if let Reply::Error(_) = reply {
            draft.roll_back(savepoint);
        }
        Ok(reply)
    }

    /// Has a worker run the script, and serves its calls. A worker that is dropped half-way is killed.
    fn run(
        &self,
        draft: &mut Draft,
        table: &TableName,
        may_write: bool,
        mut next: ToWorker,
    ) -> Result<Reply, Error> {
        let mut worker = self.take_worker(draft.access.time_left())?;
        let mut ends = Instant::now() + MAX_TIME;
        loop {
            let request = match worker.ask(&next, ends.saturating_duration_since(Instant::now())) {
                Ok(FromWorker::Call(request)) => request,
                Ok(FromWorker::Done(reply)) => {
                    self.idle_workers.lock().push(worker);
                    return Ok(reply);
                }
                other => return Ok(Reply::Error(why_ended(other.err()))),
            };
            let reply = match allowed_call(table, may_write, request) {
                Ok(call) => {
                    // Waiting for the cluster is bounded by the command's deadline, and is not the script's own time.
                    ends += load_undeclared(draft, &call)?;
                    call.run(draft)?
                }
                Err(fault) => Reply::Error(fault),
            };
            draft.check_size()?;
            draft.access.check_reply_bytes(reply.footprint())?;
            next = ToWorker::Reply(reply);
        }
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

fn allowed_call(table: &TableName, may_write: bool, request: Request) -> Result<Call, Fault> {
    let refused = || Fault::new("This Redis command is not allowed from script");
    if request.is_empty() {
        return Err(Fault::new("Please specify at least one argument for this redis lib call"));
    }
    if is_sessions_own(&name_of(&request)) {
        return Err(refused());
    }
    match Call::new(table, request)? {
        call if call.is_script() => Err(refused()),
        call if call.command.writes && !may_write => {
            Err(Fault::new("Write commands are not allowed from read-only scripts."))
        }
        call => Ok(call),
    }
}

/// Reads the keys that the script has not declared, and tells how long that took. The commit checks that all
/// reads hold together.
fn load_undeclared(draft: &mut Draft, call: &Call) -> Result<Duration, Error> {
    let mut needs = Needs::default();
    call.add_needs(&mut needs);
    if draft.has_loaded(&needs) {
        return Ok(Duration::ZERO);
    }
    let began = Instant::now();
    Handle::current().block_on(draft.load(&needs))?;
    Ok(began.elapsed())
}

/// A script's flags are on a first line such as `#!lua flags=no-writes,allow-oom`. The others concern only Redis.
fn has_flag(source: &[u8], flag: &[u8]) -> bool {
    let first_line =
        source.split(|&byte| byte == b'\n').next().filter(|line| line.starts_with(b"#!"));
    first_line
        .is_some_and(|line| line.split(|byte| b"=, \r".contains(byte)).any(|word| word == flag))
}

fn why_ended(error: Option<io::Error>) -> Fault {
    match error.map(|error| error.kind()) {
        Some(io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock) => Fault::new(format_args!(
            "the script has run for {} s, and was stopped",
            MAX_TIME.as_secs()
        )),
        _ => Fault::new(
            "the script's sandbox has ended, as it does when a script is nested too deeply",
        ),
    }
}

fn sha1_hex(bytes: &[u8]) -> String {
    hex::encode(Sha1::digest(bytes))
}

//! Redis's protocol, RESP2 and RESP3, translated into a node's own operations.
//!
//! Each command is atomic and linearizable, but for `SCAN` and the flushes, and a connection's commands take effect
//! in order. A command is a plain function over a `Draft`: the keys that it has read, and what it makes of them. The draft is
//! committed as one transaction, on the condition that none of those keys has changed, and else made again. So a single command, a
//! pipeline, a `MULTI` and a script differ only in how many commands share a draft.
//!
//! | Module | Job |
//! |---|---|
//! | `request`, `reply`, `connection` | bytes to commands, and replies to bytes |
//! | `session`, `introspection` | a connection's state, and what clients ask as they connect |
//! | `batch`, `draft` | run commands as one transaction |
//! | `blind_writes` | commits the drafts of several connections together, if they only write |
//! | `commands`, `keyspace`, `flush` | what each command means |
//! | `hash` | a hash as a row of JSON |
//! | `script` | `EVAL`, in a sandbox with a process of its own |
//!
//! This crate knows nothing of the ring, and is internal to Kruh: its Rust API is not stable.

#[cfg(panic = "abort")]
compile_error!(
    "a script's errors unwind through Rust's frames, so with `panic = \"abort\"` any would end its sandbox"
);

mod batch;
mod blind_writes;
mod commands;
mod connection;
mod draft;
mod entry;
mod flush;
mod glob;
mod hash;
mod introspection;
mod keyspace;
mod reply;
mod request;
mod script;
mod session;
mod threads;
mod watched;

use std::{
    io,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use futures::future::BoxFuture;
use kruh_proto::{
    Error,
    access::{Role, TokenId},
    client::{Answer, Operation},
    link::Budget,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;

pub use self::script::{WORKER_FLAG, run_worker};
use self::{
    blind_writes::BlindWrites, connection::Connection, flush::Flushes, script::Scripts,
    session::Session, threads::Threads,
};

/// Each may take a draft's memory.
const VALUE_THREADS: usize = 4;

/// A node, as one client may use it.
pub trait Backend: Send + Sync {
    fn ask(&self, operation: Operation, timeout: Duration) -> BoxFuture<'_, Result<Answer, Error>>;

    /// The token that the client has logged in with.
    fn token(&self) -> Option<TokenId>;

    /// Whether the client may do nothing before it has logged in.
    fn needs_token(&self) -> bool;

    /// The node as the holder of `token` may use it.
    fn log_in<'a>(
        &'a self,
        token: &'a str,
        timeout: Duration,
    ) -> BoxFuture<'a, Result<Arc<dyn Backend>, Error>>;

    /// Fails unless the client's token is still valid, and has `role` or a higher one. Each operation checks that too.
    fn check_role(&self, role: Role, timeout: Duration) -> BoxFuture<'_, Result<(), Error>>;

    /// The time of day from which a time to live is counted.
    fn unix_ms(&self) -> u64;

    /// Bounds the memory of all clients' commands and replies.
    fn budget(&self) -> &Budget;
}

/// What a node's connections share.
pub struct Server {
    /// The backend of a client that has not logged in.
    stranger: Arc<dyn Backend>,
    /// How long one command, or one batch of them, may take.
    timeout: Duration,
    closing: CancellationToken,
    scripts: Arc<Scripts>,
    blind_writes: Arc<BlindWrites>,
    /// For commands on large values.
    threads: Threads,
    flushes: Flushes,
    /// How many connections have further commands waiting.
    pipelines: AtomicUsize,
}

impl Server {
    pub fn new(stranger: Arc<dyn Backend>, timeout: Duration, closing: CancellationToken) -> Self {
        Self {
            stranger,
            timeout,
            closing,
            scripts: Arc::default(),
            blind_writes: Arc::default(),
            threads: Threads::new(VALUE_THREADS, "large values"),
            flushes: Flushes::default(),
            pipelines: 0.into(),
        }
    }

    /// Serves one connection until its client leaves, or the server is closing and has answered what has come.
    pub async fn serve(
        self: &Arc<Self>,
        socket: impl AsyncRead + AsyncWrite,
        mark_active: impl Fn(),
    ) -> io::Result<()> {
        Connection::new(socket, Session::new(self.clone())).serve(mark_active).await
    }
}

/// The error for an answer of another kind than the operation has.
fn misfit() -> Error {
    Error::unavailable("the node's answer does not fit the request")
}

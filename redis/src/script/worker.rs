//! A process that compiles and runs scripts, one at a time, and the node's handle on it.
//!
//! The worker is the node's own program. Its stdout is a socket for frames in both directions, and it ends when its
//! stdin does, so it never outlives the node.

use std::{
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{self, Child, Command, Stdio},
    thread,
    time::Duration,
};

use bytes::Bytes;
use kruh_proto::codec;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::sandbox;
use crate::{draft::MAX_BYTES, reply::Reply, request::Request};

/// The program must call [`run_worker`] if this is its argument.
pub const WORKER_FLAG: &str = "--script-worker";

#[derive(Serialize, Deserialize)]
pub(super) enum ToWorker {
    Compile(Bytes),
    Run {
        bytecode: Bytes,
        keys: Vec<Bytes>,
        arguments: Vec<Bytes>,
    },
    /// To the script's last call.
    Reply(Reply),
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromWorker {
    Started,
    Call(Request),
    /// A script's result, or its bytecode.
    Done(Reply),
}

/// Dropping it kills the process.
pub(super) struct Worker {
    process: Child,
    socket: UnixStream,
}

impl Worker {
    pub fn start(patience: Duration) -> io::Result<Self> {
        // On Linux this is still the running release after an upgrade has replaced its file.
        let program = if cfg!(target_os = "linux") {
            "/proc/self/exe".into()
        } else {
            std::env::current_exe()?
        };
        let (socket, workers_end) = UnixStream::pair()?;
        let process = Command::new(program)
            .arg0("kruhd")
            .arg(WORKER_FLAG)
            .stdin(Stdio::piped())
            .stdout(OwnedFd::from(workers_end))
            .stderr(Stdio::null())
            // A terminal's Ctrl-C is for the node, which first answers the commands that it has.
            .process_group(0)
            .spawn()?;
        let worker = Self { process, socket };
        worker.set_patience(patience)?;
        receive::<FromWorker>(&worker.socket)?;
        Ok(worker)
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    pub fn ask(&mut self, message: &ToWorker, patience: Duration) -> io::Result<FromWorker> {
        self.set_patience(patience)?;
        send(&self.socket, message)?;
        receive(&self.socket)
    }

    fn set_patience(&self, patience: Duration) -> io::Result<()> {
        if patience.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.socket.set_read_timeout(Some(patience))?;
        self.socket.set_write_timeout(Some(patience))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// The whole life of a worker.
pub fn run_worker() -> io::Result<()> {
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0)
    });
    let socket = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let call = |request| {
        send(&socket, &FromWorker::Call(request))?;
        match receive(&socket)? {
            ToWorker::Reply(reply) => Ok(reply),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    };
    send(&socket, &FromWorker::Started)?;
    loop {
        let reply = match receive(&socket)? {
            ToWorker::Compile(source) => sandbox::compile(&source),
            ToWorker::Run { bytecode, keys, arguments } => {
                sandbox::run(&bytecode, keys, arguments, call)
            }
            ToWorker::Reply(_) => return Err(io::ErrorKind::InvalidData.into()),
        };
        send(&socket, &FromWorker::Done(reply))?;
    }
}

/// A frame is its length and its message.
fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut frame = Vec::from((codec::encoded_len(message) as u64).to_le_bytes());
    codec::encode_into(message, &mut frame);
    socket.write_all(&frame)
}

fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let mut length = [0; 8];
    socket.read_exact(&mut length)?;
    let mut message = vec![0; u64::from_le_bytes(length).min(MAX_BYTES as u64) as usize];
    socket.read_exact(&mut message)?;
    codec::decode(&message).map_err(io::Error::other)
}

//! `kruhd`: plugs the operating system into the node's platform, and runs it until it is told to stop.

#![expect(clippy::disallowed_methods, reason = "this is the real side of the platform")]

mod allocator;
mod args;
mod connection_limit;
mod data_dir;
mod disk_guard;
mod http;
mod lifeline;
mod listener;
mod network;
mod open_cursors;
mod poller;
mod protocol;
mod redis;
mod set_aside;
mod shared;
mod sockets;
mod space;
mod system;
mod tls;
mod upgrade;
mod visitor;

use std::{
    io::{IsTerminal, Write},
    net::SocketAddr,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::Path,
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use kruh_node::{Config, Fatal, Node, Tuning, platform::Env};
use kruh_proto::{Address, Peer, link::Secret};
use rustix::process::Signal;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use self::{
    args::{Args, LogFormat},
    data_dir::DataDir,
    network::Links,
    protocol::NodeHandle,
    set_aside::Intent,
    shared::Shared,
    system::System,
    tls::Certificate,
};
use crate::{lifeline::Lifeline, set_aside::Shelf};

/// How long the requests in progress get to finish once the node has handed its shards over.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const DEFAULT_REPLICAS: u8 = 3;

/// The most deeply nested statements take much of the usual 2 MiB. Only the pages that are used take memory.
const STACK_BYTES: usize = 16 << 20;

fn main() -> ExitCode {
    if std::env::args_os().nth(1).is_some_and(|flag| flag == kruh_redis::WORKER_FLAG) {
        return kruh_redis::run_worker().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let args = Args::read();
    if let Some(written) = args.write_shell_help() {
        written.unwrap_or_else(|error| args::usage_error(error));
        return ExitCode::SUCCESS;
    }
    start_logging(&args);

    if data_dir::has_left(&args.data_dir) {
        tracing::warn!(
            "this node has left its cluster, so it stays stopped. To use it again, empty {}",
            args.data_dir.display()
        );
        return ExitCode::SUCCESS;
    }

    sockets::raise_file_limit();
    let started = Instant::now();
    let program = std::env::current_exe();

    let shared = Arc::new(Shared::new(read_secret(&args)));
    let Err(mut error) = run_on_threads(&args, shared.clone()) else { return ExitCode::SUCCESS };
    if let Some((shelf, lifeline)) = replacement(&error, &args.data_dir, &shared)
        && let Ok(program) = &program
    {
        error = start_as_new_node(program, &args.data_dir, &format!("{error:#}"), shelf, lifeline);
    } else if disk_guard::is_damage(&error) {
        error = anyhow!("{error:#}. {}", disk_guard::DAMAGE_ADVICE);
    }
    if disk_guard::is_full(&error) {
        tracing::error!("{error:#}; the disk is full, so this node waits for room");
        let cause = match program {
            Ok(program) => disk_guard::start_again(&program, started.elapsed()),
            Err(cause) => cause,
        };
        error = error.context(format!("cannot start again ({cause})"));
    }
    if let Some(Fatal::GivenUp) = error.downcast_ref()
        && let Err(cause) = data_dir::mark_given_up(&args.data_dir)
    {
        tracing::error!("cannot mark the data directory: {cause}");
    }
    match args.log_format {
        // Unlike `eprintln`, this does not panic if the log is on the full disk.
        LogFormat::Text => drop(writeln!(std::io::stderr(), "kruhd: {error:#}")),
        LogFormat::Json => tracing::error!("{error:#}"),
    }
    ExitCode::FAILURE
}

fn start_logging(args: &Args) {
    let logs = tracing_subscriber::fmt().with_env_filter(&args.log).with_writer(std::io::stderr);
    let logs = logs.log_internal_errors(false);
    match args.log_format {
        LogFormat::Text => {
            logs.with_ansi(std::io::stderr().is_terminal()).with_target(false).init()
        }
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

/// Commits, merges and scans have threads besides these.
fn run_on_threads(args: &Args, shared: Arc<Shared>) -> Result<()> {
    let runtime = match args.threads() {
        1 => tokio::runtime::Builder::new_current_thread()
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()?,
        threads => tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()?,
    };
    let outcome = runtime.block_on(run(args, shared.clone()));
    shared.protocol.halt();
    // Everything acknowledged is on disk, so there is nothing to wait for.
    std::mem::forget(runtime);
    outcome
}

/// If `error` calls for a new node in this one's place: where the store goes, and what that node needs.
fn replacement(
    error: &anyhow::Error,
    data_dir: &Path,
    shared: &Shared,
) -> Option<(Shelf, Lifeline)> {
    let recovery = shared.node.get().map_or(0, |node| node.with(Node::recovery));
    let lifeline = |rejoin| Lifeline::new(shared.identity().id(), rejoin, recovery);
    match error.downcast_ref() {
        Some(Fatal::MustRejoin { rejoin, .. }) => Some((Shelf::RolledBack, lifeline(rejoin))),
        Some(Fatal::Damaged { rejoin, .. }) => Some((Shelf::Damaged, lifeline(rejoin))),
        // A store that cannot be opened may have forgotten promises, so its node must never vote again.
        _ if disk_guard::is_damage(error) => {
            let lifeline = Lifeline::read(data_dir).ok().filter(Lifeline::has_copies_elsewhere)?;
            Some((Shelf::Damaged, lifeline))
        }
        _ => None,
    }
}

/// Replaces this process by one that sets the store aside. Returns only if that fails.
fn start_as_new_node(
    program: &Path,
    data_dir: &Path,
    cause: &str,
    shelf: Shelf,
    lifeline: Lifeline,
) -> anyhow::Error {
    let failure = match Intent::record(data_dir, shelf, lifeline) {
        Ok(folder) => {
            let folder = folder.display();
            tracing::warn!(
                "{cause}. Its data is set aside in {folder}, and it joins as a new node"
            );
            disk_guard::same_command(program).exec()
        }
        Err(error) => error,
    };
    anyhow!(failure).context(format!("{cause}, and it cannot start again as a new node"))
}

async fn run(args: &Args, shared: Arc<Shared>) -> Result<()> {
    let mut stop_requested = std::pin::pin!(stop_signal()?);

    let tls = load_tls(args);
    if let Some(certificate) = tls.clone() {
        tokio::spawn(certificate.keep_renewing(signal(SignalKind::hangup())?));
    }
    for key_file in [&args.secret_file, &args.tls_key].into_iter().flatten() {
        warn_if_public(key_file);
    }
    args.warn_of_a_low_expect();
    let links = bind(&args.listen, "--listen", args).await?;
    let advertised = args.advertised(links.local_addr()?);
    let http_listener = bind_door(args.http.0.as_ref(), "--http", args).await?;
    let redis_listener = bind_door(args.redis.as_ref(), "--redis", args).await?;
    let http_address = http_listener.as_ref().map(TcpListener::local_addr).transpose()?;
    let http_address = http_address.map_or("off".to_owned(), |address| address.to_string());
    tracing::info!("listening at {}, HTTP {http_address}", links.local_addr()?);
    let guard = http::Guard::new(shared.clone(), &advertised, &args.http_host);
    let mut servers = vec![tokio::spawn(listener::serve(links, shared.clone()))];
    if let Some(listener) = redis_listener {
        tracing::info!("Redis at {}", listener.local_addr()?);
        let serve = redis::serve(listener, tls.clone(), args.redis_timeout, shared.clone());
        servers.push(tokio::spawn(serve));
    }
    if let Some(http_listener) = http_listener {
        servers.push(tokio::spawn(http::serve(http_listener, tls, guard, shared.clone())));
    }

    let in_data_dir = || format!("data directory {}", args.data_dir.display());
    let open = async {
        let (claim, disk) = disk_guard::open(args, &shared).await.with_context(in_data_dir)?;
        let disk = Arc::new(disk);
        abort_on_panic();
        let node = open_node(args, advertised, disk.clone(), &shared).await?;
        anyhow::Ok((node, disk, claim))
    };
    let (node, disk, claim) = tokio::select! {
        opened = open => opened?,
        () = &mut stop_requested => return Ok(()),
    };
    // The store's threads run until the process ends, so the lock must last as long.
    std::mem::forget(claim);
    let drain = async || {
        shared.closing.cancel();
        let closed = futures::future::join_all(servers);
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, closed).await;
    };
    let mut running = std::pin::pin!(async {
        tokio::select! {
            biased;
            failure = disk_guard::watch(&args.data_dir, &disk, &node, &shared) => Err(failure).with_context(in_data_dir),
            left = node.spawn(Node::run) => {
                left?;
                data_dir::mark_left(&args.data_dir).with_context(in_data_dir)
            }
        }
    });
    tokio::select! {
        left = &mut running => {
            left?;
            tracing::info!("left the cluster");
            drain().await;
        }
        () = stop_requested => {
            tracing::info!("stopping");
            tokio::select! {
                // Only the error's text is kept, or a full disk would restart a daemon that was told to stop.
                left = running => left.map_err(|error| anyhow!("{error:#}"))?,
                () = async { node.spawn(Node::stop).await; drain().await } => {}
            }
        }
    }
    Ok(())
}

/// Exits if the secret's file is given and unusable.
fn read_secret(args: &Args) -> Option<Secret> {
    let path = args.secret_file.as_ref()?;
    Some(Secret::read(path).unwrap_or_else(|error| args::usage_error(error)))
}

/// Exits if the certificate and its key are given and unusable.
fn load_tls(args: &Args) -> Option<Arc<Certificate>> {
    let loaded = Certificate::load(args.tls_cert.clone()?, args.tls_key.clone()?);
    Some(loaded.unwrap_or_else(|error| args::usage_error(format!("{error:#}"))).into())
}

async fn open_node(
    args: &Args,
    advertised: Address,
    disk: Arc<DataDir>,
    shared: &Arc<Shared>,
) -> Result<NodeHandle> {
    let protocol = shared.protocol.clone();
    tokio::spawn(protocol.clone().run());
    let system = Arc::new(System::new(protocol.clone(), args.may_poll())?);
    let (own_disk, entropy) = (disk.clone(), system.clone());
    let identity =
        tokio::task::spawn_blocking(move || kruh_node::identity(&*own_disk, &*entropy)).await?;
    let identity = identity.context("the data directory failed")?;
    let me = Peer { id: identity.id(), address: advertised, zone: args.zone.clone() };
    tracing::info!("this is node {:.8}, advertised as {}", me.id, me.address);
    let _ = shared.identity.set(identity);
    let config = Config {
        me,
        join: args.join.clone(),
        expect: args.expect.map(usize::from),
        lobby: shared.lobby.clone(),
        replicas: args.replicas.unwrap_or(DEFAULT_REPLICAS),
        routing: args.routing.into(),
        tuning: Tuning {
            replace_after: args.replace_after,
            hot_cache_bytes: args.hot_cache_size as usize,
            ..Tuning::default()
        },
        secret: shared.secret.clone(),
    };
    let env = Env {
        network: Arc::new(Links::new(shared.clone())),
        disk,
        scheduler: system.clone(),
        entropy: system,
        metrics: shared.metrics.clone(),
    };
    let node = NodeHandle::new(protocol.spawn(Node::open(env, config)).await?, protocol);
    let replicas = node.with(|node| node.cluster().replicas);
    if args.replicas.is_some_and(|asked| asked != replicas) {
        tracing::warn!("--replicas is ignored: the founding node fixed it at {replicas}");
    }
    Ok(shared.node.get_or_init(|| node).clone())
}

/// A node with a dead task would limp on. Exiting is a crash, which the protocol is built for.
fn abort_on_panic() {
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));
}

async fn bind(address: &Address, flag: &str, args: &Args) -> Result<TcpListener> {
    let cannot_listen = || format!("cannot listen at {address} ({flag})");
    let resolved: Vec<_> =
        tokio::net::lookup_host(address.as_str()).await.with_context(cannot_listen)?.collect();
    if resolved.iter().any(is_exposed) && args.secret_file.is_none() && !args.insecure {
        args::usage_error(format!(
            "{flag} {address} can be reached from other machines; give --secret-file, or --insecure to let anyone in"
        ));
    }
    TcpListener::bind(&resolved[..]).await.with_context(cannot_listen)
}

/// Listens for HTTP or Redis, if that has an address. Unlike links, those are not encrypted by themselves.
async fn bind_door(
    address: Option<&Address>,
    flag: &str,
    args: &Args,
) -> Result<Option<TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    let listener = bind(address, flag, args).await?;
    if args.tls_cert.is_none() && args.secret_file.is_some() && is_exposed(&listener.local_addr()?)
    {
        tracing::warn!(
            "without --tls-cert, tokens and data cross the network in the clear at {flag}"
        );
    }
    Ok(Some(listener))
}

fn is_exposed(socket: &SocketAddr) -> bool {
    !socket.ip().to_canonical().is_loopback()
}

/// Only a warning, since a container's secrets are mounted readable by all.
fn warn_if_public(key_file: &Path) {
    if key_file.metadata().is_ok_and(|file| file.mode() & 0o004 != 0) {
        tracing::warn!("any user here can read {0}; run `chmod o-r {0}`", key_file.display());
    }
}

/// The handlers are installed at once, so that a signal during start-up is not fatal.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // With a handler for SIGXFSZ, a write past the limit on file sizes fails instead of killing.
    let _ = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
    // A closed terminal or a rotation of logs must not end the node.
    let _ = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

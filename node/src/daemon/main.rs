//! `kruhd`: plugs the operating system into the node's platform, and runs it until it is told to stop.

#![expect(clippy::disallowed_methods, reason = "this is the real side of the platform")]

mod args;
mod connection_limit;
mod data_dir;
mod disk_guard;
mod http;
mod listener;
mod network;
mod safety_copy;
mod set_aside;
mod shared;
mod sockets;
mod store;
mod system;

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
use kruh_node::{Config, Fatal, Node, Rejoin, Tuning, platform::Env};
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
    set_aside::Intent,
    shared::Shared,
    system::System,
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How long the requests in progress get to finish once the node has handed its shards over.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const DEFAULT_REPLICAS: u8 = 3;

fn main() -> ExitCode {
    let args = Args::read();
    if let Some(written) = args.describe() {
        written.unwrap_or_else(|error| args::usage_error(error));
        return ExitCode::SUCCESS;
    }
    let logs = tracing_subscriber::fmt().with_env_filter(&args.log).with_writer(std::io::stderr);
    let logs = logs.log_internal_errors(false);
    match args.log_format {
        LogFormat::Text => {
            logs.with_ansi(std::io::stderr().is_terminal()).with_target(false).init()
        }
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }

    if data_dir::has_left(&args.data_dir) {
        tracing::warn!(
            "this node has left its cluster, so it stays stopped. To use it again, empty {}",
            args.data_dir.display()
        );
        return ExitCode::SUCCESS;
    }

    sockets::raise_file_limit();
    let (started, program) = (Instant::now(), std::env::current_exe());

    // One thread runs the protocol, as in the simulation. Commits and scans have their own.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(&args));
        // Everything acknowledged is on disk, so there is nothing to wait for.
        std::mem::forget(runtime);
        outcome
    });
    let Err(mut error) = outcome else { return ExitCode::SUCCESS };
    if let (Some(Fatal::MustRejoin { cause, rejoin }), Ok(program)) =
        (error.downcast_ref(), &program)
    {
        error = start_as_new_node(program, &args.data_dir, cause, rejoin.clone());
    }
    if disk_guard::is_full(&error, &args.data_dir) {
        tracing::error!("{error:#}; the disk is full, so this node waits for room");
        let cause = program.map_or_else(
            |error| error,
            |program| disk_guard::start_again(&program, started.elapsed()),
        );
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

/// Replaces this process by one that sets the store aside. It returns only if that fails.
fn start_as_new_node(
    program: &Path,
    data_dir: &Path,
    cause: &str,
    rejoin: Rejoin,
) -> anyhow::Error {
    let failure = match Intent::record(data_dir, rejoin) {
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

async fn run(args: &Args) -> Result<()> {
    let mut stop_requested = std::pin::pin!(stop_signal()?);
    let secret = args.secret_file.as_ref().map(Secret::read).transpose();
    let shared = Arc::new(Shared::new(secret.unwrap_or_else(|error| args::usage_error(error))));
    let tls =
        args.tls_cert.as_deref().zip(args.tls_key.as_deref()).map(http::tls::load).transpose();
    let tls = tls.unwrap_or_else(|error| args::usage_error(format!("{error:#}")));
    [&args.secret_file, &args.tls_key].into_iter().flatten().for_each(|path| warn_if_public(path));
    args.warn_of_a_low_expect();
    let links = bind(&args.listen, "--listen", args).await?;
    let advertised = args.advertised(links.local_addr()?);
    let web = match &args.http.0 {
        Some(address) => Some(bind(address, "--http", args).await?),
        None => None,
    };
    let http_address = web.as_ref().map(TcpListener::local_addr).transpose()?;
    if tls.is_none() && shared.secret.is_some() && http_address.as_ref().is_some_and(is_exposed) {
        tracing::warn!(
            "without --tls-cert, tokens and data cross the network in the clear by HTTP"
        );
    }
    let http_address = http_address.map_or("off".to_owned(), |address| address.to_string());
    tracing::info!("listening at {}, HTTP {http_address}", links.local_addr()?);
    let guard = http::Guard::new(shared.clone(), &advertised, &args.http_host);
    let servers = [
        Some(tokio::spawn(listener::serve(links, shared.clone()))),
        web.map(|web| tokio::spawn(http::serve(web, tls, guard, shared.clone()))),
    ];

    let in_data_dir = || format!("data directory {}", args.data_dir.display());
    let open = async {
        let disk = Arc::new(disk_guard::open(args, &shared).await.with_context(in_data_dir)?);
        abort_on_panic();
        anyhow::Ok((open_node(args, advertised, disk.clone(), &shared).await?, disk))
    };
    let (node, disk) = tokio::select! {
        opened = open => opened?,
        () = &mut stop_requested => return Ok(()),
    };
    tokio::spawn(disk_guard::watch(
        args.data_dir.clone(),
        disk.clone(),
        node.clone(),
        shared.metrics.clone(),
    ));

    let drain = async || {
        shared.closing.cancel();
        let closed = futures::future::join_all(servers.into_iter().flatten());
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, closed).await;
    };
    let mut running = std::pin::pin!(async {
        tokio::select! {
            biased;
            failure = disk.failure() => Err(failure).with_context(in_data_dir),
            left = node.run() => {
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
                // A full disk must not start again a daemon that was told to stop.
                left = running => left.map_err(|error| anyhow!("{error:#}"))?,
                () = async { node.stop().await; drain().await } => {}
            }
        }
    }
    Ok(())
}

async fn open_node(
    args: &Args,
    advertised: Address,
    disk: Arc<DataDir>,
    shared: &Arc<Shared>,
) -> Result<Arc<Node>> {
    let system = Arc::new(System::new()?);
    let identity = kruh_node::identity(&*disk, &*system).context("the data directory failed")?;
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
    let (network, metrics) = (Arc::new(Links::new(shared.clone())), shared.metrics.clone());
    let env = Env { network, disk, scheduler: system.clone(), entropy: system, metrics };
    let node = Node::open(env, config).await?;
    let replicas = node.cluster().replicas;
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
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Once handled, it no longer kills, and the write past a limit on file sizes fails instead.
    let _ = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
    // Nor must a closed terminal or a rotation of logs end the node.
    let _ = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

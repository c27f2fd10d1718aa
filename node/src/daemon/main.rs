//! `kruhd`: plugs the operating system into the node's seam, and runs it until it is told to stop.

#![expect(clippy::disallowed_methods, reason = "this is the real side of the seam")]

mod args;
mod data_dir;
mod http;
mod listener;
mod network;
mod system;

use std::{
    io::IsTerminal,
    process::ExitCode,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Parser;
use kruh_node::{Config, Node, Tuning, seam::Env};
use kruh_proto::{Address, Peer, link::Secret};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;

use self::{args::Args, data_dir::DataDir, network::Links, system::System};

/// How long the requests in progress get to finish once the node has handed its shards over.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const DEFAULT_REPLICAS: u8 = 3;

/// Empty until the node knows its cluster. Listeners answer "not yet" meanwhile.
type NodeSlot = Arc<OnceLock<Arc<Node>>>;

fn main() -> ExitCode {
    let args = Args::parse();
    let is_terminal = std::io::stderr().is_terminal();
    let logs = tracing_subscriber::fmt().with_env_filter(&args.log).with_writer(std::io::stderr);
    logs.with_ansi(is_terminal).with_target(false).log_internal_errors(false).init();

    // A node with a dead task would limp on. Exiting is a crash, which the protocol is built for.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));

    // One thread runs the protocol, as in the simulation. Commits and scans have their own.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(args));
        // Everything acknowledged is on disk, so there is nothing to wait for.
        std::mem::forget(runtime);
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kruhd: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(args: Args) -> Result<()> {
    let stop_requested = stop_signal()?;
    let secret = args
        .secret_file
        .as_ref()
        .map(Secret::read)
        .transpose()
        .unwrap_or_else(|error| args::usage_error(error));
    let links = bind(&args.listen, "--listen", &args).await?;
    let advertised = args.advertised(links.local_addr()?);
    let web = match &args.http.0 {
        Some(address) => Some(bind(address, "--http", &args).await?),
        None => None,
    };

    let in_data_dir = || format!("data directory {}", args.data_dir.display());
    let disk = Arc::new(DataDir::open(&args.data_dir).with_context(in_data_dir)?);
    let system = Arc::new(System::new());
    let identity = kruh_node::identity(&*disk, &*system).with_context(in_data_dir)?;
    let me = Peer { id: identity.id(), address: advertised, zone: args.zone.clone() };

    let (slot, closing) = (NodeSlot::default(), CancellationToken::new());
    let network = Arc::new(Links::new(identity.clone(), secret.clone(), slot.clone()));
    let http_address = web.as_ref().map(TcpListener::local_addr).transpose()?;
    let http_address = http_address.map_or("off".to_owned(), |address| address.to_string());
    tracing::info!("node {:.8} is listening at {}, HTTP {http_address}", me.id, me.address);
    let guard = http::Guard::new(secret.is_some(), &me.address, &args.http_host);
    let servers = [
        Some(tokio::spawn(listener::serve(links, identity, secret, slot.clone(), closing.clone()))),
        web.map(|web| tokio::spawn(http::serve(web, guard, slot.clone(), closing.clone()))),
    ];

    let config = Config {
        me,
        join: args.join.clone(),
        replicas: args.replicas.unwrap_or(DEFAULT_REPLICAS),
        routing: args.routing.into(),
        tuning: Tuning { replace_after: args.replace_after, ..Tuning::default() },
    };
    let env = Env { network, disk, scheduler: system.clone(), entropy: system };
    let mut stop_requested = std::pin::pin!(stop_requested);
    let node = tokio::select! {
        node = Node::open(env, config) => node?,
        () = &mut stop_requested => return Ok(()),
    };
    let replicas = node.welcome().cluster.replicas;
    if args.replicas.is_some_and(|asked| asked != replicas) {
        tracing::warn!("--replicas is ignored: the founding node fixed it at {replicas}");
    }
    let _ = slot.set(node.clone());

    let drain = async || {
        closing.cancel();
        let _ = tokio::time::timeout(
            DRAIN_TIMEOUT,
            futures::future::join_all(servers.into_iter().flatten()),
        )
        .await;
    };
    let mut running = std::pin::pin!(node.run());
    tokio::select! {
        left = &mut running => {
            left?;
            tracing::info!("left the cluster");
            drain().await;
        }
        () = stop_requested => {
            tracing::info!("stopping");
            tokio::select! {
                left = running => left?,
                () = async { node.stop().await; drain().await } => {}
            }
        }
    }
    Ok(())
}

async fn bind(address: &Address, flag: &str, args: &Args) -> Result<TcpListener> {
    let cannot_listen = || format!("cannot listen at {address} ({flag})");
    let resolved: Vec<_> =
        tokio::net::lookup_host(address.as_str()).await.with_context(cannot_listen)?.collect();
    let is_exposed = resolved.iter().any(|socket| !socket.ip().to_canonical().is_loopback());
    if is_exposed && args.secret_file.is_none() && !args.insecure {
        args::usage_error(format!(
            "{flag} {address} can be reached from other machines; give --secret-file, or --insecure to let anyone in"
        ));
    }
    TcpListener::bind(&resolved[..]).await.with_context(cannot_listen)
}

/// The handlers are installed at once, so that a signal during start-up is not fatal.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

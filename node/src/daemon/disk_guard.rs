//! The disk guard: it lets a node outlast a full disk.
//!
//! After a failed commit the store takes no more until it is opened again. So the daemon replaces
//! itself with a new process, which to the protocol is a crash, and that one waits for room.

use std::{
    collections::BTreeSet,
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Result, bail};
use futures::future::join_all;
use kruh_node::{
    Node,
    platform::{Disk, Network},
};
use kruh_proto::{
    Address,
    link::{DialError, Rejection},
};
use tokio::{runtime::Handle, task::spawn_blocking, time::sleep};

use crate::{
    args::Args,
    data_dir::{Claim, DataDir},
    lifeline::Lifeline,
    network::Links,
    shared::Shared,
    space::Space,
    upgrade,
};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How long a process that has been started again waits before it opens its store.
const PAUSE_VARIABLE: &str = "KRUHD_PAUSE_MILLIS";
/// The pause doubles up to this while the store keeps failing soon after it is opened.
const MAX_PAUSE: Duration = Duration::from_secs(8);
/// The free space that a start needs. With less, the node would fail again at its first large commit.
const MIN_STARTING_BYTES: u64 = 24 << 20;

/// Whether a full disk is what caused `error`.
pub fn is_full(error: &anyhow::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};

    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge))
}

/// Opens the data directory, as soon as its disk has room.
pub async fn open(args: &Args, shared: &Arc<Shared>) -> Result<(Claim, DataDir)> {
    if let Some(pause) = pause() {
        shared.is_disk_full.store(true, Ordering::Relaxed);
        sleep(pause).await;
    }
    loop {
        let path = args.data_dir.clone();
        let cache_bytes = args.cache_size;
        let find_old_peers = old_peer_finder(args, shared);
        let open = move || {
            if !can_start(&path) {
                bail!(io::Error::from(io::ErrorKind::StorageFull));
            }
            let claim = Claim::new(&path)?;
            upgrade::upgrade(&claim, find_old_peers)?;
            let data_dir = DataDir::open(&path, cache_bytes)?;
            upgrade::remove_old_store(&path)?;
            Ok((claim, data_dir))
        };
        match spawn_blocking(open).await? {
            Err(error) if is_full(&error) => {
                let was_full = shared.is_disk_full.swap(true, Ordering::Relaxed);
                if !was_full {
                    tracing::error!("the disk is full ({error:#}); this node waits for room");
                }
                sleep(CHECK_INTERVAL).await;
            }
            opened => {
                let was_full = shared.is_disk_full.swap(false, Ordering::Relaxed);
                if was_full && opened.is_ok() {
                    tracing::info!("the disk has room again");
                }
                return opened;
            }
        }
    }
}

/// For a blocking job: finds the nodes that speak the first protocol, among some and those of `--join`.
fn old_peer_finder(
    args: &Args,
    shared: &Arc<Shared>,
) -> impl FnOnce(Vec<Address>) -> Vec<Address> + use<> {
    let links = Links::new(shared.clone());
    let mut addresses = BTreeSet::from_iter(args.join.clone());
    move |remembered| {
        addresses.extend(remembered);
        let greetings = Handle::current()
            .block_on(join_all(addresses.iter().map(|address| links.greet(address, None))));
        let is_old = |greeting: &Result<_, _>| {
            matches!(greeting, Err(DialError::Rejected(Rejection::Version(_, 1))))
        };
        addresses
            .into_iter()
            .zip(greetings)
            .filter(|(_, greeting)| is_old(greeting))
            .map(|(address, _)| address)
            .collect()
    }
}

/// Keeps the disk's metrics and the lifeline current. Returns when a write of the store has failed.
pub async fn watch(path: &Path, disk: &Arc<DataDir>, node: &Node, shared: &Shared) -> io::Error {
    let mut stored = None;
    loop {
        let lifeline = Lifeline::new(shared.identity().id(), &node.rejoin(), node.recovery());
        let path = path.to_owned();
        let disk = disk.clone();
        let metrics = shared.metrics.clone();
        let check = move || {
            disk.store().check()?;
            let used_bytes = disk.gauge().measure_use();
            metrics.disk_used_bytes.set(used_bytes as i64);
            if let Some(Space { free_bytes, .. }) = disk.gauge().measure() {
                metrics.disk_free_bytes.set(free_bytes as i64);
                // A busy store lets its garbage grow to half of its data.
                disk.store().set_short_of_space(free_bytes < used_bytes);
            }
            // A write that fails is tried again at the next check.
            let is_stored = stored.as_ref() == Some(&lifeline) || lifeline.write(&path).is_ok();
            Ok(is_stored.then_some(lifeline))
        };
        match spawn_blocking(check).await.unwrap_or_else(|error| Err(error.into())) {
            Ok(lifeline) => stored = lifeline,
            Err(error) => return error,
        }
        sleep(CHECK_INTERVAL).await;
    }
}

/// Replaces this process by one that pauses before it opens the store. Returns only if that fails.
pub fn start_again(program: &Path, uptime: Duration) -> io::Error {
    let pause = match pause() {
        Some(last) if uptime < last + MAX_PAUSE => MAX_PAUSE.min(2 * last),
        _ => CHECK_INTERVAL,
    };
    same_command(program).env(PAUSE_VARIABLE, pause.as_millis().to_string()).exec()
}

/// This daemon's command line, to be started with no pause.
pub fn same_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(std::env::args_os().skip(1)).env_remove(PAUSE_VARIABLE);
    command
}

/// The pause that the previous process asked for, if this one is a restart.
fn pause() -> Option<Duration> {
    let millis = std::env::var(PAUSE_VARIABLE).ok()?.parse().ok()?;
    Some(Duration::from_millis(millis).min(MAX_PAUSE))
}

/// A small disk needs only a tenth of its space. One that does not report its space counts as having room.
fn can_start(path: &Path) -> bool {
    Space::of(path)
        .is_none_or(|space| space.free_bytes >= MIN_STARTING_BYTES.min(space.total_bytes / 10))
}

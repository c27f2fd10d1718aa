//! The disk guard: it opens the data directory, watches it, and lets a node outlast a full disk.
//!
//! After a failed commit the store takes no more until it is opened again. So the daemon replaces
//! itself with a new process, which to the protocol is a crash, and that one waits for room.

use std::{
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::Result;
use kruh_node::platform::Disk;
use tokio::{task::spawn_blocking, time::sleep};

use crate::{
    allocator,
    args::Args,
    data_dir::{Claim, DataDir},
    lifeline::Lifeline,
    protocol::NodeHandle,
    set_aside,
    shared::Shared,
    space::{self, DiskSpace},
    upgrade,
};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How long a process that has been started again waits before it opens its store.
const PAUSE_VARIABLE: &str = "KRUHD_PAUSE_MILLIS";
/// The pause doubles up to this while the store keeps failing soon after it is opened.
const MAX_PAUSE: Duration = Duration::from_secs(8);
/// A node that starts must be able to write this much, or it would fail again at once.
const TRIAL_BYTES: usize = 512 << 10;

pub const DAMAGE_ADVICE: &str = "The directory is damaged, and was left as it is. If other nodes hold its shards, \
    move it away and join as a new node. Otherwise restore a backup";

/// Whether a full disk is what caused `error`.
pub fn is_full(error: &anyhow::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};

    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge))
}

pub fn is_damage(error: &anyhow::Error) -> bool {
    error.chain().filter_map(|cause| cause.downcast_ref()).any(kruh_store::is_damage)
}

/// Opens the data directory, as soon as its disk has room.
pub async fn open(args: &Args, shared: &Arc<Shared>) -> Result<(Claim, DataDir)> {
    if let Some(pause) = pause() {
        shared.is_disk_full.store(true, Ordering::Relaxed);
        sleep(pause).await;
    }
    let mut has_met_damage = false;
    loop {
        let path = args.data_dir.clone();
        let cache_bytes = args.cache_size;
        let find_old_peers = upgrade::old_peer_finder(args, shared);
        let open = move || {
            let claim = Claim::new(&path)?;
            upgrade::upgrade(&claim, find_old_peers)?;
            let data_dir = DataDir::open(&path, cache_bytes)?;
            upgrade::remove_old_store(&path)?;
            // This comes last, since opening the store deletes what an unfinished write has left.
            try_writing(&path)?;
            Ok((claim, data_dir))
        };
        match spawn_blocking(open).await? {
            Err(error) if is_full(&error) => {
                let was_full = shared.is_disk_full.swap(true, Ordering::Relaxed);
                if !was_full {
                    tracing::error!("the disk is full ({error:#}); this node waits for room");
                }
                shared.metrics.disk_used_bytes.set(space::used_bytes(&args.data_dir) as i64);
                shared.metrics.disk_free_bytes.set(DiskSpace::of(&args.data_dir).free_bytes as i64);
                sleep(CHECK_INTERVAL).await;
            }
            // Damage costs the node its identity, so a failed read gets a second try.
            Err(error) if is_damage(&error) && !has_met_damage => {
                has_met_damage = true;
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

/// Keeps the disk's metrics and the lifeline current. Returns when a write of the store has failed.
pub async fn watch(
    path: &Path,
    disk: &Arc<DataDir>,
    node: &NodeHandle,
    shared: &Shared,
) -> io::Error {
    shared.metrics.disk_mended_timestamp_seconds.set(set_aside::last_mended(path).unwrap_or(0));
    let mut stored = None;
    loop {
        let lifeline = node
            .with(|node| Lifeline::new(shared.identity().id(), &node.rejoin(), node.recovery()));
        let path = path.to_owned();
        let disk = disk.clone();
        let metrics = shared.metrics.clone();
        let check = move || {
            allocator::return_free_memory();
            disk.store().check()?;
            let (used_bytes, free_bytes) = disk.measure();
            metrics.disk_used_bytes.set(used_bytes as i64);
            metrics.disk_free_bytes.set(free_bytes as i64);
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

/// A trial write also finds a used-up quota, which the free space does not show.
fn try_writing(data_dir: &Path) -> io::Result<()> {
    let path = data_dir.join("room");
    let written = std::fs::write(&path, vec![1; TRIAL_BYTES]);
    let _ = std::fs::remove_file(path);
    written
}

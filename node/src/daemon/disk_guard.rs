//! The disk guard: it lets a node outlast a full disk.
//!
//! After a failed commit the store takes no more until it is opened again. So the daemon replaces
//! itself with a new process, which to the protocol is a crash, and that one waits for room.

use std::{
    fs, io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::Result;
use kruh_node::{Metrics, Node};
use tokio::{task::spawn_blocking, time::sleep};

use crate::{args::Args, data_dir::DataDir, shared::Shared};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How long a process that has been started again waits before it opens its store.
const PAUSE_VARIABLE: &str = "KRUHD_PAUSE_MILLIS";
/// The pause doubles up to this while the store keeps failing soon after it is opened.
const MAX_PAUSE: Duration = Duration::from_secs(8);
/// A disk is nearly full unless it has this much free, on top of the store's working space.
const RESERVE_BYTES: u64 = 64 << 20;
/// The cap on the working space, since the store merges only a part of its files at a time.
const MAX_WORKING_BYTES: u64 = 2 << 30;
/// The free space that a start needs. With less, the node would fail again at its first large commit.
const MIN_STARTING_BYTES: u64 = 24 << 20;

struct Space {
    free_bytes: u64,
    total_bytes: u64,
}

/// Whether a full disk is what caused `error`.
pub fn is_full(error: &anyhow::Error, data_dir: &Path) -> bool {
    use io::ErrorKind::{FileTooLarge, Other, QuotaExceeded, StorageFull};
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => true,
        // The store does not say why its work in the background failed.
        Other => !has_free(data_dir, 0, RESERVE_BYTES) || !can_write_file(data_dir),
        _ => false,
    })
}

/// Opens the data directory, as soon as its disk has room.
pub async fn open(args: &Args, shared: &Shared) -> Result<DataDir> {
    let path = &args.data_dir;
    let cache_bytes = args.cache_size;
    if let Some(pause) = pause() {
        shared.is_disk_full.store(true, Ordering::Relaxed);
        sleep(pause).await;
    }
    loop {
        let owned = path.to_owned();
        let open = move || {
            if has_free(&owned, 0, MIN_STARTING_BYTES) {
                DataDir::open(&owned, cache_bytes)
            } else {
                Err(io::Error::from(io::ErrorKind::StorageFull).into())
            }
        };
        match spawn_blocking(open).await? {
            Err(error) if is_full(&error, path) => {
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

/// Keeps the disk's metrics current, and tells the node whether the disk has room.
pub async fn watch(path: PathBuf, disk: Arc<DataDir>, node: Arc<Node>, metrics: Arc<Metrics>) {
    loop {
        let path = path.clone();
        let disk = disk.clone();
        let metrics = metrics.clone();
        let check = move || {
            disk.check();
            metrics.disk_used_bytes.set(disk.used_bytes() as i64);
            metrics.disk_free_bytes.set(space(&path).map_or(0, |space| space.free_bytes as i64));
            has_free(&path, disk.working_bytes().min(MAX_WORKING_BYTES), RESERVE_BYTES)
        };
        node.set_room(spawn_blocking(check).await.unwrap_or(true));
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

/// A trial write finds a used-up quota, which the free space does not show.
fn can_write_file(data_dir: &Path) -> bool {
    let path = data_dir.join("room");
    let written = fs::write(&path, vec![0; MIN_STARTING_BYTES as usize]);
    let _ = fs::remove_file(path);
    written.is_ok()
}

/// The margin is at most a tenth of the disk. A disk that does not report its space counts as having room.
fn has_free(path: &Path, bytes: u64, margin_bytes: u64) -> bool {
    let Some(Space { free_bytes, total_bytes }) = space(path) else { return true };
    free_bytes >= bytes + margin_bytes.min(total_bytes / 10)
}

/// The space of the disk that `path` is on.
fn space(path: &Path) -> Option<Space> {
    let disk = rustix::fs::statvfs(path).ok()?;
    Some(Space {
        free_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
        total_bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
    })
}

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
/// A disk is nearly full with less free than the store may need for its work, and this much more.
const RESERVE_BYTES: u64 = 64 << 20;
/// The store merges only a part of its files at a time.
const MAX_WORKING_BYTES: u64 = 2 << 30;
/// With less, the node would only fail again at its first large commit.
const STARTING_BYTES: u64 = 24 << 20;

pub fn is_full(error: &anyhow::Error, data_dir: &Path) -> bool {
    use io::ErrorKind::{FileTooLarge, Other, QuotaExceeded, StorageFull};
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => true,
        // The store does not say why its work in the background failed.
        Other => !has_free(data_dir, 0, RESERVE_BYTES) || !takes_a_file(data_dir),
        _ => false,
    })
}

/// Opens the data directory, as soon as its disk has room.
pub async fn open(args: &Args, shared: &Shared) -> Result<DataDir> {
    let (path, cache_bytes) = (&args.data_dir, args.cache_size);
    if let Some(pause) = pause() {
        shared.is_disk_full.store(true, Ordering::Relaxed);
        sleep(pause).await;
    }
    loop {
        let owned = path.to_owned();
        let open = move || match has_free(&owned, 0, STARTING_BYTES) {
            true => DataDir::open(&owned, cache_bytes),
            false => Err(io::Error::from(io::ErrorKind::StorageFull).into()),
        };
        match spawn_blocking(open).await? {
            Err(error) if is_full(&error, path) => {
                if !shared.is_disk_full.swap(true, Ordering::Relaxed) {
                    tracing::error!("the disk is full ({error:#}); this node waits for room");
                }
                sleep(CHECK_INTERVAL).await;
            }
            opened => {
                if shared.is_disk_full.swap(false, Ordering::Relaxed) && opened.is_ok() {
                    tracing::info!("the disk has room again");
                }
                return opened;
            }
        }
    }
}

pub async fn watch(path: PathBuf, disk: Arc<DataDir>, node: Arc<Node>, metrics: Arc<Metrics>) {
    loop {
        let (path, disk, metrics) = (path.clone(), disk.clone(), metrics.clone());
        let check = move || {
            disk.check();
            metrics.disk_used_bytes.set(disk.used_bytes() as i64);
            metrics.disk_free_bytes.set(space(&path).map_or(0, |[free, _]| free as i64));
            has_free(&path, disk.working_bytes().min(MAX_WORKING_BYTES), RESERVE_BYTES)
        };
        node.set_room(spawn_blocking(check).await.unwrap_or(true));
        sleep(CHECK_INTERVAL).await;
    }
}

/// Returns only if it fails.
pub fn start_again(program: &Path, uptime: Duration) -> io::Error {
    let last = pause().filter(|&last| uptime < last + MAX_PAUSE);
    let pause = last.map_or(CHECK_INTERVAL, |last| MAX_PAUSE.min(2 * last));
    same_command(program).env(PAUSE_VARIABLE, pause.as_millis().to_string()).exec()
}

/// This daemon's command line, to be started with no pause.
pub fn same_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(std::env::args_os().skip(1)).env_remove(PAUSE_VARIABLE);
    command
}

fn pause() -> Option<Duration> {
    Some(Duration::from_millis(std::env::var(PAUSE_VARIABLE).ok()?.parse().ok()?).min(MAX_PAUSE))
}

/// Finds a quota, which the free space does not show.
fn takes_a_file(data_dir: &Path) -> bool {
    let path = data_dir.join("room");
    let written = fs::write(&path, vec![0; STARTING_BYTES as usize]);
    let _ = fs::remove_file(path);
    written.is_ok()
}

/// The margin is at most a tenth of the disk. One that does not tell is left to fail by itself.
fn has_free(path: &Path, bytes: u64, margin_bytes: u64) -> bool {
    space(path).is_none_or(|[free, size]| free >= bytes + margin_bytes.min(size / 10))
}

/// The free bytes and all bytes of the disk that `path` is on.
fn space(path: &Path) -> Option<[u64; 2]> {
    let disk = rustix::fs::statvfs(path).ok()?;
    Some([disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize)))
}

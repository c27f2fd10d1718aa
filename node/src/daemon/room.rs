//! Outlasts a full disk.
//!
//! After a failed commit the store takes no more until it is opened again. So the daemon replaces
//! itself with a new process, which to the protocol is a crash, and that one waits for room.

use std::{
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::Result;
use kruh_node::Node;
use tokio::{task::spawn_blocking, time::sleep};

use crate::{data_dir::DataDir, shared::Shared};

pub const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A disk is nearly full with less than this free, or a tenth of it if it is small. The store
/// needs room to merge its files.
const RESERVE_BYTES: u64 = 256 << 20;
/// With less, the node would only fail again at its first large commit.
const STARTING_BYTES: u64 = 24 << 20;

pub fn is_full(error: &anyhow::Error, data_dir: &Path) -> bool {
    use io::ErrorKind::{FileTooLarge, Other, QuotaExceeded, StorageFull};
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => true,
        // The store does not say why its work in the background failed.
        Other => !has_free(data_dir, RESERVE_BYTES),
        _ => false,
    })
}

/// Opens the data directory, as soon as its disk has room.
pub async fn open(path: &Path, shared: &Shared) -> Result<DataDir> {
    loop {
        let owned = path.to_owned();
        let open = move || match has_free(&owned, STARTING_BYTES) {
            true => DataDir::open(&owned),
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

pub async fn watch(path: PathBuf, node: Arc<Node>) {
    loop {
        let path = path.clone();
        node.set_room(spawn_blocking(move || has_free(&path, RESERVE_BYTES)).await.unwrap_or(true));
        sleep(CHECK_INTERVAL).await;
    }
}

/// Returns only if it fails.
pub fn start_again(program: &Path) -> io::Error {
    Command::new(program).args(std::env::args_os().skip(1)).exec()
}

/// A disk that does not tell is left to fail by itself.
fn has_free(path: &Path, bytes: u64) -> bool {
    rustix::fs::statvfs(path).map_or(true, |disk| {
        let [free, size] =
            [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
        free >= bytes.min(size / 10)
    })
}

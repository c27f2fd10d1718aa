//! Brings a data directory of format 1 to the current format.
//!
//! The old store is only read, through a copy of hard links. The new one is filled beside it. One byte
//! in the file `format` then decides which of them counts, so a crash at any point leaves one whole
//! store. Until that byte changes, the earlier release can still use the directory.

use std::{
    fs, io,
    os::unix::fs::FileExt,
    panic,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use kruh_node::format_1::{self, Amount, Reader};
use kruh_proto::Address;

use crate::{
    data_dir::{Claim, DataDir, FORMAT, STORE, create_private, sync},
    space::{RoomGauge, Space, reserve_bytes},
};

pub const OLD_STORE: &str = "store";
const OLD_COMMITS: &str = "commits";
const COPY: &str = "store.copy";
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// Does nothing to a directory of the current format. `old_peers` tells which of some addresses
/// answer in the protocol that went with format 1.
pub fn upgrade(claim: &Claim, old_peers: impl FnOnce(Vec<Address>) -> Vec<Address>) -> Result<()> {
    let path = &claim.path;
    if claim.format == 1 {
        remove(&path.join(COPY))?;
        let copied = copy_store(path, old_peers);
        remove(&path.join(COPY))?;
        if copied.is_err() {
            remove(&path.join(STORE))?;
        }
        copied?;
        claim.file.write_all_at(FORMAT.to_string().as_bytes(), 0)?;
        claim.file.sync_all()?;
        tracing::info!("upgraded the data directory from format 1 to {FORMAT}");
    } else if fs::exists(path.join(OLD_STORE))? && !fs::exists(path.join(STORE))? {
        bail!(
            "it has a folder `{OLD_STORE}` of format 1, and its file `format` says {FORMAT}; write 1 into that"
        );
    }
    Ok(())
}

/// Call this only once the new store has been opened.
pub fn remove_old_store(path: &Path) -> io::Result<()> {
    remove(&path.join(OLD_COMMITS))?;
    remove(&path.join(OLD_STORE))
}

fn copy_store(path: &Path, old_peers: impl FnOnce(Vec<Address>) -> Vec<Address>) -> Result<()> {
    remove(&path.join(STORE))?;
    let commits = format_1::commit_number(&fs::read(path.join(OLD_COMMITS)).unwrap_or_default());
    // The earlier release may have been stopped before it had made its store.
    if commits == 0 && !fs::exists(path.join(OLD_STORE))? {
        return Ok(());
    }
    mirror(&path.join(OLD_STORE), &path.join(COPY)).context("cannot copy its store of format 1")?;
    let reader = exit_on_panic(path, || Reader::open(&path.join(COPY), commits))?;

    let running = old_peers(reader.peers()?.into_iter().map(|peer| peer.address).collect());
    if !running.is_empty() {
        let running: Vec<_> = running.iter().map(Address::as_str).collect();
        bail!(
            "it has format 1, and the earlier release still runs at {}. This upgrade cannot go one node \
             at a time: stop all nodes, and then start them all with this release. The directory is unchanged",
            running.join(", ")
        );
    }

    let total = reader.amount()?;
    check_room(path, total)?;
    tracing::info!("upgrading the data directory to format {FORMAT}: {} records", total.records);
    let mut shown_at = Instant::now();
    let show = |copied: Amount| {
        if shown_at.elapsed() >= PROGRESS_INTERVAL {
            shown_at = Instant::now();
            tracing::info!(
                "upgrading the data directory: {}% done",
                copied.bytes * 100 / total.bytes.max(1)
            );
        }
    };
    let copied = reader.copy_to(&DataDir::create(path, 0)?, show)?;
    if copied != total {
        let cause = format!("it lists {} records, and holds {}", total.records, copied.records);
        bail!(io::Error::new(io::ErrorKind::InvalidData, cause));
    }
    Ok(sync(path)?)
}

fn check_room(path: &Path, total: Amount) -> Result<()> {
    let Some(space) = Space::of(path) else { return Ok(()) };
    let needed_bytes =
        total.bytes + reserve_bytes(&space, total.bytes, &RoomGauge::new(path, 0).options);
    if space.free_bytes < needed_bytes {
        bail!(
            "upgrading it from format 1 needs {} MiB of free space for a while, and its disk has {}. \
             The directory is unchanged",
            needed_bytes.div_ceil(1 << 20),
            space.free_bytes >> 20
        );
    }
    Ok(())
}

/// Fjall changes only its journals in place, so hard links do for all other files.
fn mirror(from: &Path, to: &Path) -> io::Result<()> {
    create_private(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let from = entry.path();
        let to = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            mirror(&from, &to)?;
        } else if from.extension().is_some_and(|extension| extension == "jnl") {
            fs::copy(from, to)?;
        } else {
            fs::hard_link(from, to)?;
        }
    }
    Ok(())
}

/// Reports a panic in `open` as damage, and exits. Fjall asserts on some of what it reads, also
/// where a panic cannot be caught.
fn exit_on_panic<T>(path: &Path, open: impl FnOnce() -> T) -> T {
    let report_panic = panic::take_hook();
    let path = path.to_owned();
    panic::set_hook(Box::new(move |panic| {
        tracing::debug!("{panic}");
        let _ = remove(&path.join(COPY));
        tracing::error!(
            "the data directory {} is damaged: its store of format 1 cannot be read",
            path.display()
        );
        std::process::exit(1);
    }));
    let opened = open();
    panic::set_hook(report_panic);
    opened
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

//! Brings a data directory of format 1 to the current format.
//!
//! The old store is only read, through a copy of hard links. The new one is filled beside it. One byte
//! in the file `format` then decides which of them counts, so a crash at any point leaves one whole
//! store. Until that byte changes, the earlier release can still use the directory.

use std::{
    collections::BTreeSet,
    fs,
    fs::File,
    io,
    io::Read,
    os::unix::fs::{FileExt, MetadataExt},
    panic,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use futures::future::join_all;
use kruh_node::{
    format_1::{self, Amount, Reader},
    platform::Network,
};
use kruh_proto::{
    Address,
    link::{DialError, Rejection},
};
use tokio::runtime::Handle;

use crate::{
    args::Args,
    data_dir::{Claim, DataDir, FORMAT, STORE, create_private, sync},
    disk_guard::DAMAGE_ADVICE,
    lifeline::Lifeline,
    network::Links,
    shared::Shared,
    space::DiskSpace,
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
        // Only a node that has run on the new store has a lifeline.
        if Lifeline::exists(path)
            || (fs::exists(path.join(STORE))? && !fs::exists(path.join(OLD_STORE))?)
        {
            bail!(
                "its file `format` says 1, and it has a store of format {FORMAT} in `{STORE}`. To use that, write \
                 {FORMAT} into the file. To use a copy of format 1, put it into an empty directory"
            );
        }
        remove(&path.join(COPY))?;
        let copied = copy_store(path, old_peers);
        remove(&path.join(COPY))?;
        if copied.is_err() {
            remove(&path.join(STORE))?;
        }
        copied.map_err(with_advice)?;
        claim.file.write_all_at(FORMAT.to_string().as_bytes(), 0)?;
        claim.file.sync_all()?;
        tracing::info!("upgraded the data directory from format 1 to {FORMAT}");
    } else if fs::exists(path.join(OLD_STORE))? && !fs::exists(path.join(STORE))? {
        bail!(
            "its file `format` says {FORMAT}, and it has only a folder `{OLD_STORE}`, which that format lacks"
        );
    }
    Ok(())
}

fn with_advice(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(io::ErrorKind::InvalidData) => {
            anyhow::anyhow!("its folder `{OLD_STORE}` holds {error:#}. {DAMAGE_ADVICE}")
        }
        _ => error,
    }
}

/// For a blocking job: finds the nodes that speak the first protocol, among some and those of `--join`.
pub fn old_peer_finder(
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

/// Call this only once the new store has been opened.
pub fn remove_old_store(path: &Path) -> io::Result<()> {
    // If the node has run since its upgrade, these are none of its own.
    if !Lifeline::exists(path) {
        for name in [OLD_COMMITS, "store.before", "store.new", OLD_STORE] {
            remove(&path.join(name))?;
        }
    }
    Ok(())
}

fn copy_store(path: &Path, old_peers: impl FnOnce(Vec<Address>) -> Vec<Address>) -> Result<()> {
    remove(&path.join(STORE))?;
    let commits = match fs::read(path.join(OLD_COMMITS)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => 0,
        read => format_1::commit_number(&read.context("cannot read its file `commits`")?),
    };
    // The earlier release may have been stopped before it had made its store.
    if commits == 0 && !fs::exists(path.join(OLD_STORE))? {
        return Ok(());
    }
    let space = DiskSpace::of(path);
    let journal_bytes =
        journal_bytes(&path.join(OLD_STORE)).context("cannot read its store of format 1")?;
    // The records can be counted only in the copy, so this is the least that is needed.
    check_room(space, "over", journal_bytes + space.reserve_bytes(0))?;
    mirror(&path.join(OLD_STORE), &path.join(COPY)).context("cannot copy its store of format 1")?;
    File::options().append(true).create(true).open(path.join(COPY).join("lock"))?;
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
    check_room(space, "about", journal_bytes + total.bytes + space.reserve_bytes(total.bytes))?;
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
        bail!("it lists {} records, and holds {}. {DAMAGE_ADVICE}", total.records, copied.records);
    }
    Ok(sync(path)?)
}

fn check_room(space: DiskSpace, how_near: &str, needed_bytes: u64) -> Result<()> {
    if space.free_bytes < needed_bytes {
        bail!(
            "upgrading it from format 1 needs {how_near} {} MiB of free space for a while, and its disk has {}. \
             The directory is unchanged",
            needed_bytes.div_ceil(1 << 20),
            space.free_bytes >> 20
        );
    }
    Ok(())
}

fn is_journal(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "jnl")
}

fn journal_bytes(store: &Path) -> io::Result<u64> {
    let mut bytes = 0;
    for entry in fs::read_dir(store)? {
        let entry = entry?;
        if is_journal(&entry.path()) {
            bytes += entry.metadata()?.blocks() * 512;
        }
    }
    Ok(bytes)
}

/// Fjall changes only its journals in place, so hard links do for all other files, where there are any.
fn mirror(from: &Path, to: &Path) -> io::Result<()> {
    create_private(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let from = entry.path();
        let to = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            mirror(&from, &to)?;
        } else if is_journal(&from) || fs::hard_link(&from, &to).is_err() {
            copy_sparsely(&from, &to)?;
        }
    }
    Ok(())
}

/// A journal is 64 MiB long, and mostly a hole.
fn copy_sparsely(from: &Path, to: &Path) -> io::Result<()> {
    let mut from = File::open(from)?;
    let to = File::create(to)?;
    let zeros = vec![0; 64 << 10];
    let mut chunk = zeros.clone();
    let mut offset = 0;
    while let length @ 1.. = from.read(&mut chunk)? {
        if chunk[..length] != zeros[..length] {
            to.write_all_at(&chunk[..length], offset)?;
        }
        offset += length as u64;
    }
    to.set_len(offset)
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
            "data directory {}: its store of format 1 cannot be read. {DAMAGE_ADVICE}",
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

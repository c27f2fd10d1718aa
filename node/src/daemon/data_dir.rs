//! The data directory, and the store in it.
//!
//! | Entry | Holds |
//! |---|---|
//! | `format` | the version of the data format; also the lock against a second daemon |
//! | `data/` | the store |
//! | `lifeline` | [what a new node would need](crate::lifeline) to take this one's place |
//! | `given-up` | exists if `kruh recover` has given this node up |
//! | `mended` | has the time at which a damaged store was last set aside |
//! | `left` | exists if this node has left its cluster |
//! | `set-aside/`, `damaged/`, `rejoin` | [earlier stores](crate::set_aside), and the intent to add one |

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Read, Write},
    os::unix::fs::DirBuilderExt,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail};
use kruh_node::{
    Fatal,
    platform::{Disk, Room, UnnamedFile},
};
use kruh_store::{Batch, OsDirectory, Store, View, Workers};

use crate::{
    lifeline::Lifeline,
    set_aside::{Intent, Shelf},
    space::{DiskSpace, RoomGauge},
    upgrade::OLD_STORE,
};

pub const FORMAT: u32 = 2;
pub const STORE: &str = "data";
const GIVEN_UP: &str = "given-up";
const LEFT: &str = "left";

/// A directory that no other daemon can use meanwhile.
pub struct Claim {
    pub path: PathBuf,
    pub format: u32,
    /// The file `format`, which is locked.
    pub file: File,
}

impl Claim {
    /// A new directory gets the current format.
    pub fn new(path: &Path) -> Result<Self> {
        create_private(path).context("cannot create it")?;
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        let mut file = options.open(path.join("format")).context("cannot write to it")?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("it is in use by another kruhd"),
            locked => locked.context("cannot lock it")?,
        }
        if fs::exists(path.join(GIVEN_UP))? {
            bail!(Fatal::GivenUp);
        }
        let mut text = Vec::new();
        file.read_to_end(&mut text).context("cannot read its format")?;
        let has_store = fs::exists(path.join(STORE))? || fs::exists(path.join(OLD_STORE))?;
        let format = match String::from_utf8_lossy(&text).trim().parse() {
            _ if text.is_empty() && !has_store => {
                writeln!(file, "{FORMAT}")?;
                file.sync_all()?;
                sync(path)?;
                FORMAT
            }
            Ok(format @ 1..=FORMAT) => format,
            Ok(newer) if newer > FORMAT => {
                bail!(
                    "it has format {newer}, and this release reads up to {FORMAT}; use a newer kruhd"
                )
            }
            _ => {
                let is_old = fs::exists(path.join(OLD_STORE))? && !Lifeline::exists(path);
                let format = if is_old { 1 } else { FORMAT };
                bail!(
                    "its file `format` is missing or damaged. Its store has format {format}, so write {format} into that file"
                )
            }
        };
        Ok(Self { path: path.to_owned(), format, file })
    }
}

pub struct DataDir {
    path: PathBuf,
    store: Arc<Store>,
    gauge: RoomGauge,
    workers: Workers,
}

impl DataDir {
    /// `path` must be claimed, and of the current format.
    pub fn open(path: &Path, cache_bytes: u64) -> Result<Self> {
        let intent = Intent::read(path).context("cannot read its file `rejoin`")?;
        if let Some(intent) = &intent {
            intent.move_store(path).context("cannot set its store aside")?;
        }
        let files = OsDirectory(path.join(STORE));
        let is_new = !fs::exists(&files.0)? || !Store::exists(&files)?;
        if is_new && Lifeline::exists(path) {
            bail!(kruh_store::damaged(
                "data/manifest",
                "is missing, with all the rest of the store"
            ));
        }
        let opened = if is_new {
            Self::create(path, cache_bytes)?
        } else {
            Self::open_store(path, cache_bytes)?
        };
        if let Some(intent) = intent {
            intent.lifeline.rejoin()?.store(&opened, intent.lifeline.node())?;
            Intent::clear(path)?;
        }
        Ok(opened)
    }

    /// Opens an empty store, in place of whatever the directory has as its store.
    pub fn create(path: &Path, cache_bytes: u64) -> io::Result<Self> {
        create_private(&path.join(STORE))?;
        Store::create(&OsDirectory(path.join(STORE)))?;
        sync(path)?;
        // A parent that cannot be read was not made by this process.
        if let Ok(parent) = File::open(path.join("..")) {
            parent.sync_all()?;
        }
        Self::open_store(path, cache_bytes)
    }

    fn open_store(path: &Path, cache_bytes: u64) -> io::Result<Self> {
        let options = DiskSpace::of(path).store_options(cache_bytes);
        let store = Arc::new(Store::open(Arc::new(OsDirectory(path.join(STORE))), options)?);
        let gauge = RoomGauge::new(path);
        gauge.measure(store.unflushed_bytes());
        Ok(Self { path: path.to_owned(), workers: Workers::start(store.clone())?, store, gauge })
    }

    /// The bytes that the directory takes, and those that are free. The store hears if those are few.
    pub fn measure(&self) -> (u64, u64) {
        let used_bytes = self.gauge.measure_use();
        let free_bytes = self.gauge.measure(self.store.unflushed_bytes()).free_bytes;
        // A busy store lets its garbage grow to half of its data, and merges need room besides.
        self.store.set_short_of_space(free_bytes < used_bytes);
        (used_bytes, free_bytes)
    }
}

impl Disk for DataDir {
    fn store(&self) -> &Store {
        &self.store
    }

    fn commit(&self, batch: Batch) -> io::Result<()> {
        let bytes = batch.bytes();
        self.store.commit(batch)?;
        // A small disk can fill between two of the guard's looks.
        if bytes.is_none_or(|bytes| self.gauge.is_stale_after(bytes)) {
            self.gauge.measure(self.store.unflushed_bytes());
        }
        Ok(())
    }

    fn room(&self, bytes: usize) -> Room {
        self.gauge.room(bytes)
    }

    fn unnamed_file(&self) -> io::Result<Box<dyn UnnamedFile>> {
        Ok(Box::new(TemporaryFile(tempfile::tempfile_in(&self.path)?)))
    }

    fn room_for_unnamed(&self, bytes: usize) -> Room {
        if self.gauge.is_stale_after(bytes) {
            self.gauge.measure(self.store.unflushed_bytes());
        }
        self.gauge.room(bytes)
    }

    fn merge_failure(&self) -> Option<String> {
        self.workers.merge_failure()
    }

    fn open_set_aside(&self) -> io::Result<Option<View>> {
        let Some(path) = Shelf::RolledBack.newest(&self.path)? else { return Ok(None) };
        let options = DiskSpace::of(&path).store_options(0);
        match Store::read_only(Arc::new(OsDirectory(path.join(STORE))), options) {
            Ok(old) => Ok(Some(old)),
            Err(error) => Err(io::Error::other(format!("{}: {error}", path.display()))),
        }
    }

    fn kept_damaged(&self) -> io::Result<Option<u64>> {
        let Some(path) = Shelf::Damaged.newest(&self.path)? else { return Ok(None) };
        Ok(Some(Lifeline::read(&path).map_or(0, |lifeline| lifeline.recovery)))
    }

    fn delete_damaged(&self) -> io::Result<()> {
        Shelf::Damaged.delete_newest(&self.path)
    }
}

struct TemporaryFile(File);

impl UnnamedFile for TemporaryFile {
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(buffer, offset)
    }
}

/// Keeps the node from starting again where it might not hear of the recovery.
pub fn mark_given_up(path: &Path) -> io::Result<()> {
    mark(path, GIVEN_UP)
}

/// Keeps the node from joining again when a supervisor or a reboot starts it.
pub fn mark_left(path: &Path) -> io::Result<()> {
    mark(path, LEFT)
}

pub fn has_left(path: &Path) -> bool {
    path.join(LEFT).exists()
}

fn mark(path: &Path, name: &str) -> io::Result<()> {
    File::create(path.join(name))?;
    sync(path)
}

/// Replaces a small file in one durable step.
pub fn write_whole(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let draft = folder.join(name).with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(draft, folder.join(name))?;
    sync(folder)
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Private, since the store holds the node's key.
pub fn create_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

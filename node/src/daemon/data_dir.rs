//! The data directory, and whether what it holds can be trusted.
//!
//! | Entry | Holds |
//! |---|---|
//! | `format` | the version of the data format; also the lock against a second daemon |
//! | `store/` | fjall's files |
//! | `commits` | how many commits the store has had, at least; it tells if the store has lost its last ones |
//! | `store.damaged/` | the store as it was before the first start that found it damaged |
//! | `given-up` | exists if `kruh recover` has given this node up |
//! | `left` | exists if this node has left its cluster |
//! | `set-aside/`, `rejoin` | [earlier stores](crate::set_aside), and the intent to add one |

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, FileExt},
    panic,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail};
use fjall::PersistMode;
use kruh_node::{
    Fatal,
    platform::{Changes, Disk, View},
};
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::{
    safety_copy::SafetyCopy,
    set_aside::{self, Intent},
    store::{Store, commit_number},
};

/// A store of format 1 opens as it is. What format 2 adds, the node writes as it runs.
const FORMAT: u32 = 2;
const GIVEN_UP: &str = "given-up";
const LEFT: &str = "left";
const DAMAGE_ADVICE: &str = "If other nodes hold its shards, move it away and join as a new node";

pub struct DataDir {
    path: PathBuf,
    store: Store,
    /// Locked for the whole of a commit.
    commits: Mutex<Commits>,
    failure: Arc<FirstFailure>,
    _lock: File,
}

struct Commits {
    count: u64,
    /// The file `commits`, which trails `count`.
    file: File,
}

/// A store that has failed once, even to read, is not trusted again.
pub struct FirstFailure(SetOnce<(io::ErrorKind, String)>);

impl DataDir {
    pub fn open(path: &Path, cache_bytes: u64) -> Result<Self> {
        create_private(path).context("cannot create it")?;
        let (lock, format) = claim(path)?;
        if fs::exists(path.join(GIVEN_UP))? {
            bail!(Fatal::GivenUp);
        }
        let intent = Intent::read(path).context("cannot read its file `rejoin`")?;
        if let Some(intent) = &intent {
            intent.move_store(path).context("cannot set its store aside")?;
        }
        let mut file = open_or_create(&path.join("commits"))?;
        let mut recorded = Vec::new();
        file.read_to_end(&mut recorded)?;
        let expected_commits = commit_number(&recorded);
        let store_path = path.join("store");
        if recorded.is_empty() && !fs::exists(&store_path)? {
            create_store(&store_path).context("cannot create its store")?;
        }
        let (store, count) = open_store(&store_path, cache_bytes, expected_commits)?;
        if expected_commits == 0 && count > 0 {
            tracing::warn!("the file `commits` is missing or empty, so lost writes go unnoticed");
        }
        // A process that was killed may have left a commit that can be read but was never synced.
        store.persist(PersistMode::SyncAll).map_err(io_error)?;
        for directory in [path, &path.join("..")] {
            // A parent that cannot be read was not made by this process.
            if let Ok(directory) = File::open(directory) {
                directory.sync_all()?;
            }
        }
        if format < FORMAT {
            // One byte changes, so a crash leaves either number.
            lock.write_all_at(FORMAT.to_string().as_bytes(), 0)?;
            lock.sync_all()?;
            tracing::info!("upgraded the data directory from format {format} to {FORMAT}");
        }
        let opened = Self {
            path: path.to_owned(),
            store,
            commits: Mutex::new(Commits { count, file }),
            failure: Arc::new(FirstFailure(SetOnce::new())),
            _lock: lock,
        };
        // A node that cannot write had better find out before it takes part.
        opened.commit(Changes::new())?;
        if let Some(intent) = intent {
            intent.rejoin()?.store(&opened)?;
            Intent::clear(path)?;
        }
        Ok(opened)
    }

    pub fn used_bytes(&self) -> u64 {
        self.store.used_bytes()
    }

    /// What the store may need on top of what it has, to write out and merge its files.
    pub fn working_bytes(&self) -> u64 {
        self.store.working_bytes()
    }

    /// Asks the store whether its background work has failed, since a commit could wait for ever for it.
    pub fn check(&self) {
        if let Err(error) = self.store.persist(PersistMode::Buffer) {
            self.failure.note_store(error);
        }
    }

    /// Waits until a read or a commit has failed.
    pub async fn failure(&self) -> io::Error {
        let (kind, message) = self.failure.0.wait().await;
        io::Error::new(*kind, message.clone())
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
    File::open(path)?.sync_all()
}

/// Private, since the store holds the node's key.
fn create_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The store gets its name only when it is whole, so that an interrupted first start leaves no damage.
fn create_store(path: &Path) -> io::Result<()> {
    let draft = path.with_extension("new");
    if fs::exists(&draft)? {
        fs::remove_dir_all(&draft)?;
    }
    create_private(&draft)?;
    Store::open(&draft, 0).map_err(io_error)?;
    fs::rename(draft, path)
}

/// Returns the store and the number of its commits, and refuses a store that is damaged.
fn open_store(path: &Path, cache_bytes: u64, expected_commits: u64) -> Result<(Store, u64)> {
    let open = || {
        // Without this file, fjall would start a new store among the files of the old one.
        fs::metadata(path.join("version"))?;
        open_or_create(&path.join("lock"))?;
        let store = Store::open(path, cache_bytes)?;
        fjall::Result::Ok((store.last_commit()?, store))
    };
    let copy = SafetyCopy::make(path);
    let damage = match exit_on_panic(path, &copy, open).map_err(io_error) {
        Ok((Some(commits), store)) if commits >= expected_commits => {
            copy.discard();
            return Ok((store, commits));
        }
        Ok((Some(commits), _)) => {
            format!("its store has {commits} commits, and should have {expected_commits}")
        }
        Ok((None, _)) => "its store has lost some commits".to_owned(),
        Err(error) if is_damage(&error) => format!("its store cannot be read: {error}"),
        Err(error) => {
            copy.discard();
            return Err(error).context("cannot open its store");
        }
    };
    copy.keep();
    bail!("it is damaged ({damage}). {DAMAGE_ADVICE}")
}

/// Reports a panic in `open` as damage, and exits. Fjall asserts on some of what it reads, also
/// where a panic cannot be caught.
fn exit_on_panic<T>(store: &Path, copy: &SafetyCopy, open: impl FnOnce() -> T) -> T {
    let report_panic = panic::take_hook();
    let copy = copy.clone();
    let directory = store.parent().unwrap_or(store).display().to_string();
    panic::set_hook(Box::new(move |panic| {
        tracing::debug!("{panic}");
        copy.keep();
        tracing::error!(
            "the data directory {directory} is damaged (its store cannot be read). {DAMAGE_ADVICE}"
        );
        std::process::exit(1);
    }));
    let opened = open();
    panic::set_hook(report_panic);
    opened
}

fn is_damage(error: &io::Error) -> bool {
    use io::ErrorKind::{AlreadyExists, InvalidData, InvalidInput, NotFound, UnexpectedEof};
    matches!(error.kind(), AlreadyExists | InvalidData | InvalidInput | NotFound | UnexpectedEof)
}

/// Locks the directory, and returns the lock and the data format. A new directory gets the current one.
fn claim(path: &Path) -> Result<(File, u32)> {
    let mut file = open_or_create(&path.join("format")).context("cannot write to it")?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("it is in use by another kruhd"),
        locked => locked.context("cannot lock it")?,
    }
    let mut text = Vec::new();
    file.read_to_end(&mut text).context("cannot read its format")?;
    if text.is_empty() && !fs::exists(path.join("store"))? {
        writeln!(file, "{FORMAT}")?;
        file.sync_all()?;
        return Ok((file, FORMAT));
    }
    match String::from_utf8_lossy(&text).trim().parse() {
        Ok(format @ 1..=FORMAT) => Ok((file, format)),
        Ok(newer) if newer > FORMAT => {
            bail!("it has format {newer}, and this release reads up to {FORMAT}; use a newer kruhd")
        }
        _ => bail!("its `format` file is missing or damaged; this release writes {FORMAT} into it"),
    }
}

fn open_or_create(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

fn io_error(error: fjall::Error) -> io::Error {
    match error {
        fjall::Error::Io(error) | fjall::Error::Storage(fjall::LsmError::Io(error)) => error,
        fjall::Error::Poisoned => io::Error::other("a write in the background failed"),
        fjall::Error::Storage(fjall::LsmError::ChecksumMismatch { .. }) => {
            io::Error::new(io::ErrorKind::InvalidData, "a block fails its checksum")
        }
        other => io::Error::new(io::ErrorKind::InvalidData, other),
    }
}

impl FirstFailure {
    fn note(&self, error: io::Error) -> io::Error {
        let message = if is_damage(&error) {
            format!("it is damaged ({error}). {DAMAGE_ADVICE}")
        } else {
            error.to_string()
        };
        let _ = self.0.set((error.kind(), message));
        error
    }

    pub fn note_store(&self, error: fjall::Error) -> io::Error {
        self.note(io_error(error))
    }
}

impl Disk for DataDir {
    fn view(&self) -> Arc<dyn View> {
        self.store.view(self.failure.clone())
    }

    fn commit(&self, changes: Changes) -> io::Result<()> {
        let Commits { count, file } = &mut *self.commits.lock();
        *count += 1;
        self.store.commit(changes, *count).map_err(|error| self.failure.note_store(error))?;
        // The file is not synced: after a power cut it can only be behind, which raises no false alarm.
        file.write_all_at(&count.to_be_bytes(), 0).map_err(|error| self.failure.note(error))
    }

    fn open_set_aside(&self) -> io::Result<Option<Arc<dyn Disk>>> {
        let Some(path) = set_aside::newest(&self.path)? else { return Ok(None) };
        match Self::open(&path, 0) {
            Ok(old) => Ok(Some(Arc::new(old))),
            Err(error) => Err(io::Error::other(format!("{}: {error:#}", path.display()))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_start_that_was_cut_short_leaves_no_damage() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("store.new")).unwrap();
        fs::write(folder.path().join("store.new/0.jnl"), "").unwrap();
        DataDir::open(folder.path(), 0).unwrap();
    }

    #[test]
    fn a_store_that_lacks_its_first_commits_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), 0).unwrap();
        store.commit(Changes::new(), 7).unwrap();
        assert_eq!(store.last_commit().unwrap(), None);
    }

    #[test]
    fn a_gap_among_the_commits_is_damage() {
        let folder = tempfile::tempdir().unwrap();
        let data_dir = DataDir::open(folder.path(), 0).unwrap();
        // As if the commits in between had been cut from an older journal.
        data_dir.commits.lock().count += 3;
        data_dir.commit(Changes::new()).unwrap();
        drop(data_dir);
        let refusal = DataDir::open(folder.path(), 0).err().unwrap();
        assert!(refusal.to_string().contains("lost some commits"), "{refusal}");
    }
}

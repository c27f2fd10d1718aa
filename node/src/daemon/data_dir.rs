//! The data directory, with fjall as the seam's disk.
//!
//! | Entry | Holds |
//! |---|---|
//! | `format` | the version of the data format; also the lock against a second daemon |
//! | `store/` | fjall's files, with one keyspace |
//! | `commits` | how many commits the store has had, at least |
//!
//! Fjall cuts its journal short at a damaged block without saying so. A member that has forgotten
//! a write must not vote, so the store counts its commits and the count is also kept outside it.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Read, Write},
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use fjall::{Database, Keyspace, KeyspaceCreateOptions, PersistMode, Readable};
use kruh_node::seam::{Changes, Disk, Entries, View};
use parking_lot::Mutex;

const FORMAT: u32 = 1;
/// The node's own keys all start with a letter.
const COMMITS_KEY: &[u8] = b"#commits";
const CACHE_BYTES: u64 = 32 << 20;
const MEMTABLE_BYTES: u64 = 32 << 20;

pub struct DataDir {
    database: Database,
    keyspace: Keyspace,
    /// The count, and the file that trails it. Locked for the whole of a commit.
    commits: Mutex<(u64, File)>,
    _lock: File,
}

impl DataDir {
    pub fn open(path: &Path) -> Result<Self> {
        // Private, since the store holds the node's key.
        let create_private =
            |path: &Path| DirBuilder::new().recursive(true).mode(0o700).create(path);
        create_private(path).context("cannot create it")?;
        let lock = claim(path)?;
        let store = path.join("store");
        create_private(&store)?;
        let database = Database::builder(&store)
            .cache_size(CACHE_BYTES)
            .open()
            .map_err(io_error)
            .context("cannot open its store")?;
        let options = || KeyspaceCreateOptions::default().max_memtable_size(MEMTABLE_BYTES);
        let keyspace = database.keyspace("kruh", options).map_err(io_error)?;

        let mut file = open_or_create(&path.join("commits"))?;
        let mut outside = Vec::new();
        file.read_to_end(&mut outside)?;
        let inside = keyspace.get(COMMITS_KEY).map_err(io_error)?;
        let (inside, outside) = (count(&inside.unwrap_or_default()), count(&outside));
        ensure!(
            inside >= outside,
            "it is damaged: its store has lost {} of {outside} commits, so this node must not take part. \
             Move the directory away and join as a new node; the others will refill it",
            outside - inside
        );
        // A process that was killed may have left a commit that can be read but was never synced.
        database.persist(PersistMode::SyncAll).map_err(io_error)?;
        for directory in [path, &path.join("..")] {
            // A parent that cannot be read was not made by this process.
            File::open(directory).map_or(Ok(()), |directory| directory.sync_all())?;
        }
        Ok(Self { database, keyspace, commits: Mutex::new((inside, file)), _lock: lock })
    }
}

/// Locks the directory, and checks or sets its format.
fn claim(path: &Path) -> Result<File> {
    let mut file = open_or_create(&path.join("format")).context("cannot write to it")?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("it is in use by another kruhd"),
        locked => locked.context("cannot lock it")?,
    }
    let text = io::read_to_string(&file).context("cannot read its format")?;
    if text.is_empty() && !fs::exists(path.join("store"))? {
        writeln!(file, "{FORMAT}")?;
        file.sync_all()?;
        return Ok(file);
    }
    match text.trim().parse() {
        Ok(FORMAT) => Ok(file),
        Ok(newer) if newer > FORMAT => {
            bail!("it has format {newer}, and this release reads up to {FORMAT}; use a newer kruhd")
        }
        _ => bail!("its `format` file is missing or damaged"),
    }
}

fn open_or_create(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

fn count(bytes: &[u8]) -> u64 {
    bytes.first_chunk().map_or(0, |count| u64::from_be_bytes(*count))
}

fn io_error(error: fjall::Error) -> io::Error {
    match error {
        fjall::Error::Io(error) | fjall::Error::Storage(fjall::LsmError::Io(error)) => error,
        fjall::Error::Poisoned => io::Error::other("an earlier write failed; the disk may be full"),
        other => io::Error::other(other),
    }
}

impl Disk for DataDir {
    fn view(&self) -> Arc<dyn View> {
        Arc::new(StoreView { snapshot: self.database.snapshot(), keyspace: self.keyspace.clone() })
    }

    fn commit(&self, changes: Changes) -> io::Result<()> {
        // Fjall does not sync unless it is asked to.
        let mut batch = self.database.batch().durability(Some(PersistMode::SyncData));
        for (key, value) in changes {
            match value {
                Some(value) => batch.insert(&self.keyspace, key, value),
                None => batch.remove(&self.keyspace, key),
            }
        }
        let (count, file) = &mut *self.commits.lock();
        *count += 1;
        batch.insert(&self.keyspace, COMMITS_KEY, count.to_be_bytes());
        batch.commit().map_err(io_error)?;
        // Not synced: after a power cut it can only be behind, which raises no false alarm.
        file.write_all_at(&count.to_be_bytes(), 0)
    }
}

struct StoreView {
    snapshot: fjall::Snapshot,
    keyspace: Keyspace,
}

impl View for StoreView {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        Ok(self.snapshot.get(&self.keyspace, key).map_err(io_error)?.map(Bytes::from))
    }

    fn range(&self, keys: Range<Vec<u8>>) -> Entries<'_> {
        Box::new(self.snapshot.range(&self.keyspace, keys).map(|entry| {
            let (key, value) = entry.into_inner().map_err(io_error)?;
            Ok((key.into(), value.into()))
        }))
    }
}

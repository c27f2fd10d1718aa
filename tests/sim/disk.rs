//! The real store on files in memory, which can be slow, fail, decay and lose power.

use std::{
    cell::Cell,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use kruh_node::{
    Rejoin,
    platform::{Disk, Entropy, Room},
};
use kruh_proto::{Id, OwnRecord, RecordKey};
use kruh_store::{Access, Batch, MemoryDirectory, Options, Store, View};
use parking_lot::Mutex;
use tokio::sync::Notify;

/// With no cache and a small buffer, most reads come to the files.
const OPTIONS: Options = Options { buffer_bytes: 128 << 10, cache_bytes: 0 };

/// EIO.
const BAD_SECTOR: i32 = 5;

/// On whose behalf the simulation's one thread is running.
#[derive(Clone, Copy, PartialEq)]
pub enum Thread {
    /// No fault gets in the way.
    Test,
    /// It must never wait for the disk.
    Protocol,
    Blocking,
}

thread_local!(static THREAD: Cell<Thread> = const { Cell::new(Thread::Test) });

impl Thread {
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        let before = THREAD.replace(self);
        let outcome = work();
        THREAD.set(before);
        outcome
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Commits {
    #[default]
    Succeed,
    /// As when the disk is full, or the power goes before the sync. Any part of the commit may stay.
    Fail,
    /// As when the power goes between the sync and its report.
    FailAfterSync,
}

#[derive(Default)]
pub struct Faults {
    pub commits: Mutex<Commits>,
    /// Added to each commit and scan.
    pub delay: Mutex<Duration>,
    /// While reads are failing, one in seven does.
    pub are_reads_failing: AtomicBool,
    /// Whether the page cache has nothing. Otherwise it lacks one page in sixteen.
    pub is_cold: AtomicBool,
    pub room: Mutex<Option<Room>>,
    reads: AtomicU64,
}

/// A host's disk, which outlasts its processes.
pub struct FaultyDisk {
    pub faults: Arc<Faults>,
    opened: Mutex<(MemoryDirectory, Arc<Store>)>,
    set_aside: Option<Arc<FaultyDisk>>,
    /// The recovery as of which a damaged store is kept.
    damaged: Mutex<Option<u64>>,
}

/// The disk as one process has it open.
pub struct OpenDisk {
    disk: Arc<FaultyDisk>,
    store: Arc<Store>,
    /// The daemon exits after a failed write.
    pub has_failed: Notify,
}

impl Default for FaultyDisk {
    fn default() -> Self {
        let files = MemoryDirectory::default();
        Store::create(&files).unwrap();
        Self::with_files(files)
    }
}

impl FaultyDisk {
    fn with_files(files: MemoryDirectory) -> Self {
        let faults = Arc::<Faults>::default();
        Self {
            opened: Mutex::new(faults.open(files)),
            faults,
            set_aside: None,
            damaged: Mutex::default(),
        }
    }

    /// Every start follows a power cut, which keeps what `survives` says of all that was not synced.
    pub fn restart(self: &Arc<Self>, survives: impl FnMut() -> bool) -> OpenDisk {
        let files = self.opened.lock().0.after_power_cut(survives);
        *self.opened.lock() = self.faults.open(files);
        self.as_open()
    }

    fn as_open(self: &Arc<Self>) -> OpenDisk {
        OpenDisk {
            disk: self.clone(),
            store: self.opened.lock().1.clone(),
            has_failed: Notify::new(),
        }
    }

    /// The node's id, which is made on first use.
    pub fn id(self: &Arc<Self>, entropy: &dyn Entropy) -> Id {
        Thread::Test.run(|| kruh_node::identity(&self.as_open(), entropy).unwrap().id())
    }

    pub fn copy(&self) -> Arc<Self> {
        Self::with_files(self.opened.lock().0.after_power_cut(|| true)).into()
    }

    /// The empty disk that takes the place of this one of the node `former`, which was rolled back.
    pub fn set_aside(self: Arc<Self>, rejoin: Rejoin, former: Id) -> Arc<Self> {
        Self { set_aside: Some(self), ..Self::default() }.rejoining(rejoin, former)
    }

    /// The empty disk that takes the place of a damaged one.
    pub fn after_damage(rejoin: Rejoin, former: Id, recovery: u64) -> Arc<Self> {
        Self { damaged: Mutex::new(Some(recovery)), ..Self::default() }.rejoining(rejoin, former)
    }

    fn rejoining(self, rejoin: Rejoin, former: Id) -> Arc<Self> {
        let disk = Arc::new(self);
        Thread::Test.run(|| rejoin.store(&disk.as_open(), former)).unwrap();
        disk
    }

    pub fn has_set_aside(&self) -> bool {
        self.set_aside.is_some()
    }

    pub fn keeps_damaged_files(&self) -> bool {
        self.damaged.lock().is_some()
    }

    /// Flushes the store, and flips a bit in `text` wherever a table has that.
    pub fn flip_a_bit_in(&self, text: &str) {
        let (files, store) = self.opened.lock().clone();
        store.scrub().unwrap();
        let mut flipped = 0;
        for name in files.sizes().keys() {
            files.damage(name, |bytes| {
                if let Some(place) =
                    bytes.windows(text.len()).position(|bytes| bytes == text.as_bytes())
                {
                    bytes[place] ^= 1;
                    flipped += 1;
                }
            });
        }
        assert!(flipped > 0, "no file has {text}");
    }

    /// Users' records in the store, whether or not any replica owns them.
    pub fn stored_records(&self) -> u64 {
        self.stored_keys().iter().filter(|key| key.is_users()).count() as u64
    }

    pub fn stored_trie_nodes(&self) -> usize {
        self.stored_keys().iter().filter(|key| key.is(OwnRecord::TrieNode)).count()
    }

    pub fn stored_keys(&self) -> Vec<RecordKey> {
        let view = self.opened.lock().1.view();
        Thread::Test.run(|| kruh_node::stored_keys(view)).unwrap()
    }
}

impl Faults {
    fn open(self: &Arc<Self>, files: MemoryDirectory) -> (MemoryDirectory, Arc<Store>) {
        let store = Store::open(Arc::new(files.clone()), OPTIONS).unwrap();
        let faults = self.clone();
        files.set_hook(move |_, access| faults.strike(access));
        (files, store.into())
    }

    fn strike(&self, access: Access) -> io::Result<()> {
        let is_one_in = |odds| self.reads.fetch_add(1, Relaxed) % odds == odds - 1;
        match (THREAD.get(), access) {
            (Thread::Test, _) => Ok(()),
            (_, Access::CachedRead) if self.is_cold.load(Relaxed) || is_one_in(16) => {
                Err(io::ErrorKind::WouldBlock.into())
            }
            (_, Access::CachedRead) => Ok(()),
            (Thread::Protocol, _) => panic!("the protocol's thread waits for the disk: {access:?}"),
            (_, Access::Read) if self.are_reads_failing.load(Relaxed) && is_one_in(7) => {
                Err(io::Error::from_raw_os_error(BAD_SECTOR))
            }
            (_, Access::Sync) if *self.commits.lock() == Commits::Fail => {
                Err(io::ErrorKind::StorageFull.into())
            }
            _ => Ok(()),
        }
    }
}

impl Disk for OpenDisk {
    fn store(&self) -> &Store {
        &self.store
    }

    fn commit(&self, batch: Batch) -> io::Result<()> {
        let mut outcome = self.store.commit(batch);
        if THREAD.get() != Thread::Test
            && *self.disk.faults.commits.lock() == Commits::FailAfterSync
        {
            outcome = Err(io::Error::other("no power"));
        }
        if outcome.is_err() {
            self.has_failed.notify_one();
        }
        // As in the daemon, a merge that fails is tried again later.
        let _ = self.store.tidy();
        outcome
    }

    fn room(&self, _bytes: usize) -> Room {
        self.disk.faults.room.lock().unwrap_or(Room::Enough)
    }

    fn open_set_aside(&self) -> io::Result<Option<View>> {
        Ok(self.disk.set_aside.as_ref().map(|old| old.opened.lock().1.view()))
    }

    fn kept_damaged(&self) -> io::Result<Option<u64>> {
        Ok(*self.disk.damaged.lock())
    }

    fn delete_damaged(&self) -> io::Result<()> {
        *self.disk.damaged.lock() = None;
        Ok(())
    }
}

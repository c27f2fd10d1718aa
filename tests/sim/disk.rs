//! A disk in memory that can be slow, fail, or lose power in the middle of a commit.

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use kruh_node::{
    Rejoin,
    platform::{ByteView, Changes, Disk, Entries, Entropy, MemoryDisk, View},
};
use kruh_proto::Id;
use parking_lot::Mutex;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Commits {
    #[default]
    Succeed,
    /// As when the disk is full, or the power goes before the sync.
    Fail,
    /// As when the power goes between the sync and its report.
    FailAfterSync,
}

#[derive(Default)]
pub struct FaultyDisk {
    pub commits: Mutex<Commits>,
    /// Added to each commit and scan.
    pub delay: Mutex<Duration>,
    pub reads: Arc<Reads>,
    memory: MemoryDisk,
    set_aside: Option<Arc<FaultyDisk>>,
}

#[derive(Default)]
pub struct Reads {
    pub are_failing: AtomicBool,
    /// What each read of a key takes. It holds the node up, so all that it has waited is on its clock.
    pub duration: Mutex<Duration>,
    pub waited: Mutex<Duration>,
    count: AtomicU64,
}

struct FaultyView(Arc<dyn View>, Arc<Reads>);

impl FaultyDisk {
    /// The node's id, which is made on first use. No fault gets in the way.
    pub fn id(&self, entropy: &dyn Entropy) -> Id {
        kruh_node::identity(&self.memory, entropy).unwrap().id()
    }

    pub fn copy(&self) -> Arc<Self> {
        let (view, copy) = (self.memory.view(), Self::default());
        let entries = view.range(vec![0]..vec![u8::MAX]).map(Result::unwrap);
        let changes = entries.map(|(key, value)| (key.to_vec(), Some(value.to_vec().into())));
        copy.commit(changes.collect()).unwrap();
        copy.into()
    }

    /// The empty disk that takes this one's place, as in the daemon.
    pub fn set_aside(self: Arc<Self>, rejoin: Rejoin) -> Arc<Self> {
        let empty = Self { set_aside: Some(self), ..Self::default() };
        rejoin.store(&empty).unwrap();
        empty.into()
    }

    pub fn has_set_aside(&self) -> bool {
        self.set_aside.is_some()
    }

    /// Users' records in the store, whether or not any replica owns them.
    pub fn stored_records(&self) -> u64 {
        self.memory.view().range(b"r-".to_vec()..b"s".to_vec()).count() as u64
    }

    pub fn stored_trie_nodes(&self) -> usize {
        self.memory.view().range(b"r\x02".to_vec()..b"r\x03".to_vec()).count()
    }
}

impl Disk for FaultyDisk {
    fn view(&self) -> Arc<dyn View> {
        Arc::new(FaultyView(self.memory.view(), self.reads.clone()))
    }

    fn commit(&self, changes: Changes) -> io::Result<()> {
        match *self.commits.lock() {
            Commits::Succeed => self.memory.commit(changes),
            Commits::Fail => Err(io::ErrorKind::StorageFull.into()),
            Commits::FailAfterSync => {
                self.memory.commit(changes).and(Err(io::Error::other("no power")))
            }
        }
    }

    fn open_set_aside(&self) -> io::Result<Option<Arc<dyn Disk>>> {
        Ok(self.set_aside.clone().map(|old| old as Arc<dyn Disk>))
    }
}

impl Reads {
    /// While they are failing, one in seven does.
    fn next(&self) -> io::Result<()> {
        match self.are_failing.load(Relaxed) && self.count.fetch_add(1, Relaxed).is_multiple_of(7) {
            true => Err(io::Error::other("a bad block")),
            false => Ok(()),
        }
    }
}

impl View for FaultyView {
    fn get(&self, key: &[u8]) -> io::Result<Option<ByteView>> {
        *self.1.waited.lock() += *self.1.duration.lock();
        self.1.next().and_then(|()| self.0.get(key))
    }

    fn range(&self, keys: Range<Vec<u8>>) -> Entries<'_> {
        Box::new(self.0.range(keys).map(|entry| self.1.next().and(entry)))
    }
}

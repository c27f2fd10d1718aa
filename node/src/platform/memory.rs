//! A disk in memory, for tests and simulations.

use std::{io, ops::Range, sync::Arc};

use parking_lot::Mutex;
use rpds::RedBlackTreeMapSync;

use super::{ByteView, Changes, Disk, Entries, View};

#[derive(Default, Clone)]
struct Map(RedBlackTreeMapSync<Vec<u8>, ByteView>);

#[derive(Default)]
pub struct MemoryDisk(Mutex<Map>);

impl Disk for MemoryDisk {
    fn view(&self) -> Arc<dyn View> {
        Arc::new(self.0.lock().clone())
    }

    fn commit(&self, changes: Changes) -> io::Result<()> {
        let Map(map) = &mut *self.0.lock();
        for (key, value) in changes {
            match value {
                Some(value) => map.insert_mut(key, ByteView::new(&value)),
                None => _ = map.remove_mut(&key),
            }
        }
        Ok(())
    }
}

impl View for Map {
    fn get(&self, key: &[u8]) -> io::Result<Option<ByteView>> {
        Ok(self.0.get(key).cloned())
    }

    fn range(&self, keys: Range<Vec<u8>>) -> Entries<'_> {
        assert!(keys.start < keys.end, "the platform promises ranges that are not empty");
        Box::new(self.0.range(keys).map(|(key, value)| Ok((ByteView::new(key), value.clone()))))
    }
}

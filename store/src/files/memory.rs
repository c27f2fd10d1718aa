//! Files in memory that can lose power, for tests and simulations.

use std::{collections::BTreeMap, io, sync::Arc};

use parking_lot::Mutex;

use super::{Directory, File, SECTOR_BYTES};

/// What the store is about to do to its files.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// A read that must not wait for the disk.
    CachedRead,
    /// A write of this many bytes, or a change of names.
    Write(usize),
    Sync,
}

type Hook = Arc<dyn Fn(&MemoryDirectory, Access) -> io::Result<()> + Send + Sync>;
type Names = BTreeMap<String, Arc<Mutex<Content>>>;

/// A clone is another handle on the same files.
#[derive(Clone, Default)]
pub struct MemoryDirectory(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    names: Names,
    synced_names: Names,
    unsynced: Vec<NameChange>,
    hook: Option<Hook>,
    capacity_bytes: Option<u64>,
}

/// A creation, a removal, or both at once for a rename.
struct NameChange {
    removed: Option<String>,
    added: Option<(String, Arc<Mutex<Content>>)>,
}

#[derive(Default)]
struct Content {
    bytes: Vec<u8>,
    synced_size: usize,
    /// The sectors that were written since the last sync, as they were then.
    synced_sectors: BTreeMap<usize, Vec<u8>>,
}

struct MemoryFile {
    directory: MemoryDirectory,
    content: Arc<Mutex<Content>>,
}

impl MemoryDirectory {
    /// Calls `hook` before each access. An error from it fails the access.
    pub fn set_hook(&self, hook: impl Fn(&Self, Access) -> io::Result<()> + Send + Sync + 'static) {
        self.0.lock().hook = Some(Arc::new(hook));
    }

    /// Has writes fail once the files would take more than this.
    pub fn set_capacity(&self, bytes: u64) {
        self.0.lock().capacity_bytes = Some(bytes);
    }

    /// What a power cut might leave now. `survives` is asked about each change of a name, each size
    /// and each sector that is not synced, so those are dropped, torn and reordered.
    pub fn after_power_cut(&self, mut survives: impl FnMut() -> bool) -> Self {
        let state = self.0.lock();
        let mut names = state.synced_names.clone();
        for change in &state.unsynced {
            if survives() {
                change.apply(&mut names);
            }
        }
        for content in names.values_mut() {
            let left = content.lock().after_power_cut(&mut survives);
            *content = Arc::new(Mutex::new(left));
        }
        let state = State { synced_names: names.clone(), names, ..State::default() };
        Self(Arc::new(Mutex::new(state)))
    }

    /// The size of each file.
    pub fn sizes(&self) -> BTreeMap<String, usize> {
        let names = &self.0.lock().names;
        names.iter().map(|(name, content)| (name.clone(), content.lock().bytes.len())).collect()
    }

    /// Changes a file behind the store's back.
    pub fn damage(&self, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
        change(&mut self.0.lock().names[name].lock().bytes);
    }

    fn allow(&self, access: Access) -> io::Result<()> {
        let hook = self.0.lock().hook.clone();
        hook.map_or(Ok(()), |hook| hook(self, access))
    }

    fn content(&self, name: &str) -> io::Result<Arc<Mutex<Content>>> {
        Ok(self.0.lock().names.get(name).cloned().ok_or(io::ErrorKind::NotFound)?)
    }

    fn change(&self, change: NameChange) -> io::Result<()> {
        self.allow(Access::Write(0))?;
        let mut state = self.0.lock();
        change.apply(&mut state.names);
        state.unsynced.push(change);
        Ok(())
    }
}

impl Directory for MemoryDirectory {
    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        let content = Arc::<Mutex<Content>>::default();
        self.change(NameChange { removed: None, added: Some((name.into(), content.clone())) })?;
        Ok(Box::new(MemoryFile { directory: self.clone(), content }))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        Ok(Box::new(MemoryFile { directory: self.clone(), content: self.content(name)? }))
    }

    fn names(&self) -> io::Result<Vec<String>> {
        Ok(self.0.lock().names.keys().cloned().collect())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let added = Some((to.into(), self.content(from)?));
        self.change(NameChange { removed: Some(from.into()), added })
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.content(name)?;
        self.change(NameChange { removed: Some(name.into()), added: None })
    }

    fn sync(&self) -> io::Result<()> {
        self.allow(Access::Sync)?;
        let mut state = self.0.lock();
        state.synced_names = state.names.clone();
        state.unsynced.clear();
        Ok(())
    }

    fn free_bytes(&self) -> u64 {
        let Some(capacity_bytes) = self.0.lock().capacity_bytes else { return u64::MAX };
        capacity_bytes.saturating_sub(self.sizes().values().sum::<usize>() as u64)
    }
}

impl NameChange {
    fn apply(&self, names: &mut Names) {
        if let Some(name) = &self.removed {
            names.remove(name);
        }
        names.extend(self.added.clone());
    }
}

impl Content {
    fn after_power_cut(&self, survives: &mut impl FnMut() -> bool) -> Self {
        let mut bytes = self.bytes.clone();
        let mut size = self.synced_size;
        for (&sector, synced) in &self.synced_sectors {
            let start = sector * SECTOR_BYTES;
            let end = bytes.len().min(start + SECTOR_BYTES);
            if !survives() {
                bytes[start..end].fill(0);
                bytes[start..start + synced.len()].copy_from_slice(synced);
            }
            if survives() {
                size = size.max(end);
            }
        }
        bytes.truncate(size);
        Self { synced_size: bytes.len(), bytes, synced_sectors: BTreeMap::new() }
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let held = self.bytes.get(offset as usize..offset as usize + buffer.len());
        buffer.copy_from_slice(held.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }
}

impl File for MemoryFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.content.lock().bytes.len() as u64)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.directory.allow(Access::Read)?;
        self.content.lock().read_at(buffer, offset)
    }

    fn read_cached_at(&self, buffer: &mut [u8], offset: u64) -> bool {
        self.directory.allow(Access::CachedRead).is_ok()
            && self.content.lock().read_at(buffer, offset).is_ok()
    }

    fn evict(&self, _offset: u64, _length: u64) {}

    fn bypass_cache(&self) -> usize {
        SECTOR_BYTES
    }

    fn write_at(&self, written: &[u8], offset: u64) -> io::Result<()> {
        self.directory.allow(Access::Write(written.len()))?;
        if (offset + written.len() as u64).saturating_sub(self.size()?)
            > self.directory.free_bytes()
        {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let Content { bytes, synced_sectors, .. } = &mut *self.content.lock();
        let start = offset as usize;
        let end = start + written.len();
        for sector in start / SECTOR_BYTES..end.div_ceil(SECTOR_BYTES) {
            let rest = bytes.get(sector * SECTOR_BYTES..).unwrap_or_default();
            synced_sectors
                .entry(sector)
                .or_insert_with(|| rest[..rest.len().min(SECTOR_BYTES)].to_vec());
        }
        bytes.resize(bytes.len().max(end), 0);
        bytes[start..end].copy_from_slice(written);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.directory.allow(Access::Sync)?;
        let mut content = self.content.lock();
        content.synced_size = content.bytes.len();
        content.synced_sectors.clear();
        Ok(())
    }
}

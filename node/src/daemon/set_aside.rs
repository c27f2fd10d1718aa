//! Moves a node's store out of the way, so that it can join its cluster as a new node.
//!
//! The file `rejoin` holds the intent until the new store does, so after a crash at any step the
//! next start finishes the move. Each store goes to a numbered folder, which is a whole data directory.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    data_dir::{STORE, create_private, sync, write_whole},
    lifeline::{self, Lifeline},
};

const INTENT: &str = "rejoin";
/// An empty file, whose time is that of the last damage. A disk that keeps failing shows by it.
const MENDED: &str = "mended";

/// When a damaged store was last set aside, in Unix seconds.
pub fn last_mended(data_dir: &Path) -> Option<i64> {
    fs::metadata(data_dir.join(MENDED)).ok().map(|file| file.mtime())
}

/// Where a store goes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Shelf {
    /// These are never deleted, and `kruh recover` uses the newest.
    RolledBack,
    /// These are deleted once the cluster is whole.
    Damaged,
}

impl Shelf {
    /// The data directory that was put here last, unless that has been deleted.
    pub fn newest(self, data_dir: &Path) -> io::Result<Option<PathBuf>> {
        Ok(self.newest_number(data_dir)?.map(|number| self.folder(data_dir, number)))
    }

    pub fn delete_newest(self, data_dir: &Path) -> io::Result<()> {
        if let Some(newest) = self.newest(data_dir)? {
            // The lifeline goes last. After a crash half-way, it tells the next start that the rest may go.
            if fs::exists(newest.join(STORE))? {
                fs::remove_dir_all(newest.join(STORE))?;
            }
            fs::remove_dir_all(newest)?;
        }
        // This fails if there are older ones.
        let _ = fs::remove_dir(self.path(data_dir));
        Ok(())
    }

    fn newest_number(self, data_dir: &Path) -> io::Result<Option<u64>> {
        if !fs::exists(self.path(data_dir))? {
            return Ok(None);
        }
        let mut newest = None;
        for entry in fs::read_dir(self.path(data_dir))? {
            let number = entry?.file_name().to_str().and_then(|name| name.parse::<u32>().ok());
            newest = newest.max(number.map(u64::from));
        }
        Ok(newest)
    }

    fn folder(self, data_dir: &Path, number: u64) -> PathBuf {
        self.path(data_dir).join(number.to_string())
    }

    fn path(self, data_dir: &Path) -> PathBuf {
        data_dir.join(match self {
            Self::RolledBack => "set-aside",
            Self::Damaged => "damaged",
        })
    }
}

/// The file has these fields as JSON.
#[derive(Serialize, Deserialize)]
pub struct Intent {
    shelf: Shelf,
    /// The name of the folder that the store goes to.
    number: u64,
    pub lifeline: Lifeline,
}

impl Intent {
    /// Leaves the work to the next start, since the store is open. Returns where the store will go.
    pub fn record(data_dir: &Path, shelf: Shelf, lifeline: Lifeline) -> io::Result<PathBuf> {
        if let Shelf::Damaged = shelf {
            write_whole(data_dir, MENDED, &[])?;
        }
        let number = shelf.newest_number(data_dir)?.unwrap_or(0) + 1;
        write_whole(data_dir, INTENT, &serde_json::to_vec(&Self { shelf, number, lifeline })?)?;
        Ok(shelf.folder(data_dir, number))
    }

    pub fn read(data_dir: &Path) -> io::Result<Option<Self>> {
        match fs::read(data_dir.join(INTENT)) {
            Ok(bytes) => Ok(Some(serde_json::from_slice(&bytes)?)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Safe to repeat. The store moves last, so once the target has it, whatever is in the data
    /// directory is new.
    pub fn move_store(&self, data_dir: &Path) -> io::Result<()> {
        let target = self.shelf.folder(data_dir, self.number);
        if !fs::exists(target.join(STORE))? {
            fs::create_dir_all(&target)?;
            write_whole(&target, "format", &fs::read(data_dir.join("format"))?)?;
            self.lifeline.write(&target)?;
            sync(&self.shelf.path(data_dir))?;
            if Lifeline::exists(data_dir) {
                fs::remove_file(data_dir.join(lifeline::NAME))?;
            }
            // The damage may be that the store is gone.
            create_private(&data_dir.join(STORE))?;
            sync(data_dir)?;
            fs::rename(data_dir.join(STORE), target.join(STORE))?;
        }
        sync(&target)?;
        sync(data_dir)
    }

    /// Call this once the new store says which cluster to join.
    pub fn clear(data_dir: &Path) -> io::Result<()> {
        fs::remove_file(data_dir.join(INTENT))?;
        sync(data_dir)
    }
}

#[cfg(test)]
mod tests {
    use kruh_node::{Rejoin, platform::Disk};
    use kruh_proto::{Cluster, Id};
    use kruh_store::Batch;

    use super::*;
    use crate::data_dir::{Claim, DataDir};

    #[test]
    fn a_crash_at_any_step_loses_nothing_and_keeps_nothing_old_in_use() {
        for steps_done in 0..4 {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path();
            Claim::new(path).unwrap();
            let mut batch = Batch::default();
            batch.set(0, b"x", Some(b"old"), None);
            DataDir::open(path, 0).unwrap().commit(batch).unwrap();
            let rejoin = Rejoin { cluster: Cluster { id: 1, replicas: 3 }, through: Vec::new() };
            let lifeline = Lifeline::new(Id::ZERO, &rejoin, 0);
            lifeline.write(path).unwrap();
            let target = Intent::record(path, Shelf::RolledBack, lifeline).unwrap();
            let intent = fs::read(path.join(INTENT)).unwrap();
            match steps_done {
                0 => {}
                1 => {
                    fs::create_dir_all(&target).unwrap();
                    fs::remove_file(path.join(lifeline::NAME)).unwrap();
                }
                2 => Intent::read(path).unwrap().unwrap().move_store(path).unwrap(),
                _ => {
                    DataDir::open(path, 0).unwrap();
                    fs::write(path.join(INTENT), intent).unwrap();
                }
            }
            let new = DataDir::open(path, 0).unwrap();
            assert_eq!(new.view().get(0, b"x").unwrap(), None);
            assert!(new.view().get(0, b"c").unwrap().is_some(), "it does not know its cluster");
            let old = new.open_set_aside().unwrap().unwrap();
            assert_eq!(old.get(0, b"x").unwrap().unwrap(), "old");
            assert!(Intent::read(path).unwrap().is_none());
        }
    }
}

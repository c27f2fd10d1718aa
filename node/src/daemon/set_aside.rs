//! Moves a node's store out of the way, so that it can join its cluster as a new node.
//!
//! The file `rejoin` holds the intent until the new store does, so after a crash at any step the
//! next start finishes the move. Each folder in `set-aside/` is a whole data directory, and none is
//! ever deleted.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use kruh_node::Rejoin;
use kruh_proto::Cluster;
use serde::{Deserialize, Serialize};

const INTENT: &str = "rejoin";
const FOLDER: &str = "set-aside";

/// The file has these fields as JSON. They are plain values, since data format 2 fixes them.
#[derive(Serialize, Deserialize)]
pub struct Intent {
    /// The name of the folder that the store goes to.
    number: u64,
    cluster_id: u64,
    replicas: u8,
    through: Vec<String>,
}

impl Intent {
    /// Leaves the work to the next start, since the store is open. Returns where the store will go.
    pub fn record(data_dir: &Path, rejoin: Rejoin) -> io::Result<PathBuf> {
        let number = newest_number(data_dir)?.unwrap_or(0) + 1;
        let Rejoin { cluster, through } = rejoin;
        let through = through.iter().map(ToString::to_string).collect();
        let intent = Self { number, cluster_id: cluster.id, replicas: cluster.replicas, through };
        let draft = data_dir.join(INTENT).with_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(&intent)?)?;
        file.sync_all()?;
        fs::rename(draft, data_dir.join(INTENT))?;
        sync(data_dir)?;
        Ok(folder(data_dir, intent.number))
    }

    pub fn read(data_dir: &Path) -> io::Result<Option<Self>> {
        match fs::read(data_dir.join(INTENT)) {
            Ok(bytes) => Ok(Some(serde_json::from_slice(&bytes)?)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn rejoin(&self) -> io::Result<Rejoin> {
        let cluster = Cluster { id: self.cluster_id, replicas: self.replicas };
        let through: Result<_, _> = self.through.iter().map(|address| address.parse()).collect();
        Ok(Rejoin { cluster, through: through.map_err(io::Error::other)? })
    }

    /// Safe to repeat. The store moves last, so once the target has it, whatever is in the data
    /// directory is new.
    pub fn move_store(&self, data_dir: &Path) -> io::Result<()> {
        let target = folder(data_dir, self.number);
        if !fs::exists(target.join("store"))? {
            fs::create_dir_all(&target)?;
            fs::copy(data_dir.join("format"), target.join("format"))?;
            sync(&target.join("format"))?;
            sync(&data_dir.join(FOLDER))?;
            sync(data_dir)?;
            if fs::exists(data_dir.join("commits"))? {
                fs::rename(data_dir.join("commits"), target.join("commits"))?;
                sync(data_dir)?;
            }
            fs::rename(data_dir.join("store"), target.join("store"))?;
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

/// The data directory that was set aside last, unless the operator has deleted it.
pub fn newest(data_dir: &Path) -> io::Result<Option<PathBuf>> {
    Ok(newest_number(data_dir)?.map(|number| folder(data_dir, number)))
}

fn newest_number(data_dir: &Path) -> io::Result<Option<u64>> {
    if !fs::exists(data_dir.join(FOLDER))? {
        return Ok(None);
    }
    let mut newest = None;
    for entry in fs::read_dir(data_dir.join(FOLDER))? {
        let number = entry?.file_name().to_str().and_then(|name| name.parse::<u32>().ok());
        newest = newest.max(number.map(u64::from));
    }
    Ok(newest)
}

fn folder(data_dir: &Path, number: u64) -> PathBuf {
    data_dir.join(FOLDER).join(number.to_string())
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

#[cfg(test)]
mod tests {
    use kruh_node::platform::Disk;

    use super::*;
    use crate::data_dir::DataDir;

    #[test]
    fn a_crash_at_any_step_loses_nothing_and_keeps_nothing_old_in_use() {
        for steps_done in 0..4 {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path();
            let old = DataDir::open(path, 0).unwrap();
            old.commit([(b"x".to_vec(), Some("old".into()))].into()).unwrap();
            drop(old);
            let rejoin = Rejoin { cluster: Cluster { id: 1, replicas: 3 }, through: Vec::new() };
            let target = Intent::record(path, rejoin).unwrap();
            let intent = fs::read(path.join(INTENT)).unwrap();
            match steps_done {
                0 => {}
                1 => {
                    fs::create_dir_all(&target).unwrap();
                    fs::rename(path.join("commits"), target.join("commits")).unwrap();
                }
                2 => Intent::read(path).unwrap().unwrap().move_store(path).unwrap(),
                _ => {
                    DataDir::open(path, 0).unwrap();
                    fs::write(path.join(INTENT), intent).unwrap();
                }
            }

            let new = DataDir::open(path, 0).unwrap();
            assert_eq!(new.view().get(b"x").unwrap(), None);
            assert!(new.view().get(b"c").unwrap().is_some(), "it does not know its cluster");
            let old = new.open_set_aside().unwrap().unwrap();
            assert_eq!(old.view().get(b"x").unwrap().as_deref(), Some(&b"old"[..]));
            assert!(Intent::read(path).unwrap().is_none());
        }
    }
}

//! Fjall deletes what it takes for leftovers as it opens a store, and in a damaged one that can be
//! all of the data. So the files are kept aside until the store has proved whole.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

#[derive(Clone)]
pub struct SafetyCopy(PathBuf);

impl SafetyCopy {
    /// A failure to copy is no error, since a node whose disk has no room for a copy must still start.
    pub fn make(store: &Path) -> Self {
        let copy = Self(store.with_extension("before"));
        copy.discard();
        if let Err(error) = mirror(store, &copy.0) {
            tracing::debug!("the store is opened without a safety copy: {error}");
            copy.discard();
        }
        copy
    }

    pub fn discard(&self) {
        let _ = fs::remove_dir_all(&self.0);
    }

    /// Keeps the copy as `store.damaged`. An earlier one wins, since later starts find less data.
    pub fn keep(&self) {
        if fs::rename(&self.0, self.0.with_extension("damaged")).is_err() {
            self.discard();
        }
    }
}

/// Only journals are changed in place, so hard links do for all other files.
fn mirror(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    fs::set_permissions(to, fs::metadata(from)?.permissions())?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let from = entry.path();
        let to = to.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            mirror(&from, &to)?;
        } else if from.extension().is_some_and(|extension| extension == "jnl") {
            fs::copy(from, to)?;
        } else {
            fs::hard_link(from, to)?;
        }
    }
    Ok(())
}

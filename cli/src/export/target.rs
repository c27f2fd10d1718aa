//! The file that an export goes to. An old one is replaced only by a complete export.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

use tempfile::{Builder, TempPath};

use crate::failure::Failure;

pub struct Target {
    path: PathBuf,
    file: BufWriter<File>,
    /// `None` for a device or a pipe, which is written in place.
    draft: Option<TempPath>,
}

impl Target {
    pub fn create(path: &Path) -> Result<Self, Failure> {
        Self::open(path).map_err(|error| cannot_write(path, &error))
    }

    pub fn write(&mut self, text: &str) -> Result<(), Failure> {
        self.file.write_all(text.as_bytes()).map_err(|error| cannot_write(&self.path, &error))
    }

    pub fn finish(mut self) -> Result<(), Failure> {
        let finished = self.file.flush().and_then(|()| {
            let Some(draft) = self.draft else { return Ok(()) };
            self.file.get_ref().sync_all()?;
            draft.persist(&self.path).map_err(|failed| failed.error)?;
            self.path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
        });
        finished.map_err(|error| cannot_write(&self.path, &error))
    }

    fn open(path: &Path) -> io::Result<Self> {
        let old = fs::metadata(path).ok();
        // Such a name stands for a file that the shell has opened, perhaps to append to it.
        let is_open = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"]
            .iter()
            .any(|name| path.starts_with(name));
        if is_open || old.as_ref().is_some_and(|old| !old.is_file()) {
            let file = BufWriter::new(File::options().append(true).open(path)?);
            return Ok(Self { path: path.to_owned(), file, draft: None });
        }
        // A symbolic link stays, and the file behind it is replaced.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().unwrap_or(&path);
        let draft =
            Builder::new().prefix(".kruh-export-").make_in(folder, |at| File::create_new(at));
        let (file, draft) = draft?.into_parts();
        if let Some(old) = old {
            file.set_permissions(old.permissions())?;
        }
        Ok(Self { path, file: BufWriter::new(file), draft: Some(draft) })
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> Failure {
    Failure::input(format!("cannot write {}: {error}", path.display()))
}

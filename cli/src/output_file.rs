//! The file that an export or a backup goes to. An old one is replaced only by a complete one.

use std::{
    fs::{self, File, Permissions},
    io::{self, BufWriter, Write},
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use tempfile::{Builder, TempPath};

use crate::{
    failure::{Exit, Failure},
    interrupt::Interrupt,
    output::Output,
};

pub struct OutputFile {
    path: PathBuf,
    file: BufWriter<File>,
    /// The temporary file that replaces `path` at the end. `None` for a device or a pipe, which is
    /// written in place.
    temporary: Option<TempPath>,
}

impl OutputFile {
    pub fn create(path: &Path) -> Result<Self, Failure> {
        Self::open(path, 0o666).map_err(|error| cannot_write(path, &error))
    }

    /// Only the owner can read the file, also if it replaces one that others could read.
    pub fn create_private(path: &Path) -> Result<Self, Failure> {
        Self::open(path, 0o600).map_err(|error| cannot_write(path, &error))
    }

    /// Whether nobody sees the content before [`Self::finish`].
    pub fn is_replaced_whole(&self) -> bool {
        self.temporary.is_some()
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.file.write_all(bytes).map_err(|error| cannot_write(&self.path, &error))
    }

    pub fn finish(mut self, output: &mut Output) -> Result<(), Failure> {
        if self.is_stdout() {
            output.reserve_for_file();
        }
        self.commit().map_err(|error| cannot_write(&self.path, &error))
    }

    fn is_stdout(&self) -> bool {
        let inode =
            |file: &File| file.metadata().map(|metadata| (metadata.dev(), metadata.ino())).ok();
        let stdout = io::stdout().as_fd().try_clone_to_owned().map(File::from);
        stdout.is_ok_and(|stdout| inode(&stdout) == inode(self.file.get_ref()))
    }

    /// Makes the temporary file durable, and renames it into place.
    fn commit(&mut self) -> io::Result<()> {
        self.file.flush()?;
        let Some(temporary) = self.temporary.take() else { return Ok(()) };
        self.file.get_ref().sync_all()?;
        temporary.persist(&self.path).map_err(|failed| failed.error)?;
        if let Some(folder) = self.path.parent() {
            File::open(folder)?.sync_all()?;
        }
        Ok(())
    }

    fn open(path: &Path, mode: u32) -> io::Result<Self> {
        let old = fs::metadata(path).ok();
        // Such a name stands for a file that the shell has opened, perhaps to append to it.
        let is_open = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"]
            .iter()
            .any(|name| path.starts_with(name));
        if is_open || old.as_ref().is_some_and(|old| !old.is_file()) {
            let file = BufWriter::new(File::options().append(true).open(path)?);
            return Ok(Self { path: path.to_owned(), file, temporary: None });
        }
        // A symbolic link stays, and the file behind it is replaced.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().unwrap_or(&path);
        let create = |at: &Path| File::options().write(true).create_new(true).mode(mode).open(at);
        let interrupt = Interrupt::listen()?;
        let temporary = Builder::new().prefix(".kruh-draft-").make_in(folder, create);
        let (file, temporary) = temporary?.into_parts();
        remove_on_interrupt(interrupt, temporary.to_path_buf());
        if let Some(old) = old {
            file.set_permissions(Permissions::from_mode(
                old.permissions().mode() & (mode | 0o111),
            ))?;
        }
        Ok(Self { path, file: BufWriter::new(file), temporary: Some(temporary) })
    }
}

fn remove_on_interrupt(interrupt: Interrupt, temporary: PathBuf) {
    tokio::spawn(async move {
        interrupt.wait().await;
        let _ = fs::remove_file(temporary);
        std::process::exit(Exit::Interrupted as i32)
    });
}

pub fn cannot_write(path: &Path, error: &io::Error) -> Failure {
    Failure::input(format!("cannot write {}: {error}", path.display()))
}

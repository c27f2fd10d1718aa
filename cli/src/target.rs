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
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{
    failure::{Exit, Failure},
    output::Output,
};

pub struct Target {
    path: PathBuf,
    file: BufWriter<File>,
    /// `None` for a device or a pipe, which is written in place.
    draft: Option<TempPath>,
}

impl Target {
    pub fn create(path: &Path) -> Result<Self, Failure> {
        Self::open(path, 0o666).map_err(|error| cannot_write(path, &error))
    }

    /// Only its owner can read it, also if it replaces another.
    pub fn create_private(path: &Path) -> Result<Self, Failure> {
        Self::open(path, 0o600).map_err(|error| cannot_write(path, &error))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.file.write_all(bytes).map_err(|error| cannot_write(&self.path, &error))
    }

    pub fn finish(mut self, output: &mut Output) -> Result<(), Failure> {
        let identity = |file: &File| file.metadata().map(|it| (it.dev(), it.ino())).ok();
        let stdout = io::stdout().as_fd().try_clone_to_owned().map(File::from);
        if stdout.is_ok_and(|stdout| identity(&stdout) == identity(self.file.get_ref())) {
            output.keep_for_data();
        }
        let finished = self.file.flush().and_then(|()| {
            let Some(draft) = self.draft else { return Ok(()) };
            self.file.get_ref().sync_all()?;
            draft.persist(&self.path).map_err(|failed| failed.error)?;
            self.path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
        });
        finished.map_err(|error| cannot_write(&self.path, &error))
    }

    fn open(path: &Path, mode: u32) -> io::Result<Self> {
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
        let create = |at: &Path| File::options().write(true).create_new(true).mode(mode).open(at);
        let signals = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
        let draft = Builder::new().prefix(".kruh-draft-").make_in(folder, create);
        let (file, draft) = draft?.into_parts();
        remove_at(signals, draft.to_path_buf());
        if let Some(old) = old {
            file.set_permissions(Permissions::from_mode(
                old.permissions().mode() & (mode | 0o111),
            ))?;
        }
        Ok(Self { path, file: BufWriter::new(file), draft: Some(draft) })
    }
}

fn remove_at([mut interrupt, mut terminate]: [Signal; 2], draft: PathBuf) {
    tokio::spawn(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        let _ = fs::remove_file(draft);
        std::process::exit(Exit::Interrupted as i32)
    });
}

pub fn cannot_write(path: &Path, error: &io::Error) -> Failure {
    Failure::input(format!("cannot write {}: {error}", path.display()))
}

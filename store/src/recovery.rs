//! What a start finds: the manifest's tables, and the commits in the logs. Finding them changes nothing, so a
//! damaged store stays as it was found.

use std::{collections::BTreeSet, io, sync::Arc};

use bytes::{Buf, BufMut, Bytes};

use crate::{
    Directory, Options, SPACES, Staged, damaged,
    files::Numbered,
    log::{self, CommitCount},
    maintenance::Buffer,
    manifest::Manifest,
    table::{Shared, Table},
    tree::{Run, Stack},
};

pub(crate) struct Found {
    pub manifest: Manifest,
    /// The commits that follow the manifest's.
    pub buffer: Buffer,
    pub last_commit: u64,
}

impl Found {
    /// Deletes the logs that are flushed, and the tables that only a view or an unfinished write had.
    pub fn delete_leftovers(&self, directory: &dyn Directory) -> io::Result<()> {
        // A process that was killed may have left a manifest that can be read but is not on the disk.
        directory.sync()?;
        let stacks = self.manifest.layer.iter().chain(self.buffer.layer.iter());
        let needed: BTreeSet<_> = stacks
            .flat_map(Stack::slices)
            .filter(|slice| slice.table.in_memory().is_none())
            .map(|slice| slice.table.id)
            .collect();
        for table in Numbered::Table.among(&directory.names()?) {
            if !needed.contains(&table) {
                directory.remove(&Numbered::Table.name(table))?;
            }
        }
        log::delete_up_to(directory, self.manifest.last_commit)
    }
}

pub(crate) fn find(shared: &Arc<Shared>, options: &Options) -> io::Result<Found> {
    let directory = &*shared.directory;
    let names = directory.names()?;
    for id in Numbered::Table.among(&names) {
        shared.note_taken(id);
    }
    let manifest = Manifest::load(shared)?;
    let first_commit = manifest.last_commit + 1;
    // A log is made before the manifest that it follows, so the first one must exist.
    let later_logs = Numbered::Log.among(&names).into_iter().filter(|&log| log > first_commit);
    let mut commits = Vec::new();
    for log in std::iter::once(first_commit).chain(later_logs) {
        let name = Numbered::Log.name(log);
        if log != first_commit + commits.len() as u64 {
            return Err(damaged(&name, "follows commits that are lost"));
        }
        for payload in log::read(directory, log)? {
            commits.push(decode_commit(shared, payload, &name)?);
        }
    }
    let found = manifest.last_commit + commits.len() as u64;
    let expected = CommitCount::read(directory);
    if found < expected {
        return Err(damaged(
            "commits",
            format_args!("counts {expected} commits, and only {found} are there"),
        ));
    }
    let mut buffer = Buffer::default();
    for commit in commits {
        buffer.add(commit);
        buffer.merge_all(shared, options)?;
    }
    Ok(Found { manifest, buffer, last_commit: found })
}

/// A commit's payload is its runs. Each is its space, the number of its files, and then either their
/// numbers or, if there are none, the size and the bytes of its one table.
pub(crate) fn encode_commit(commit: &Staged) -> Vec<Bytes> {
    let mut parts = Vec::new();
    for (space, run) in &commit.0 {
        let mut header = vec![*space as u8];
        let in_memory = run.0[0].table.in_memory();
        if let Some(bytes) = &in_memory {
            header.put_u32_le(0);
            header.put_u64_le(bytes.len() as u64);
        } else {
            header.put_u32_le(run.0.len() as u32);
            for slice in run.0.iter() {
                header.put_u64_le(slice.table.id);
            }
        }
        parts.push(header.into());
        parts.extend(in_memory);
    }
    parts
}

fn decode_commit(shared: &Arc<Shared>, mut payload: Bytes, log: &str) -> io::Result<Staged> {
    let malformed = || damaged(log, "has a malformed commit");
    let mut runs = Vec::new();
    while let Ok(space) = payload.try_get_u8() {
        let mut tables = Vec::new();
        for _ in 0..payload.try_get_u32_le().map_err(|_| malformed())? {
            tables.push(Table::open(shared, payload.try_get_u64_le().map_err(|_| malformed())?)?);
        }
        if tables.is_empty() {
            let size = payload.try_get_u64_le().ok().filter(|&size| size <= payload.len() as u64);
            let bytes = payload.split_to(size.ok_or_else(malformed)? as usize);
            let table = Table::from_bytes(shared, bytes).ok_or_else(malformed)?;
            shared.note_taken(table.id);
            tables.push(table);
        }
        if usize::from(space) >= SPACES {
            return Err(malformed());
        }
        runs.push((space.into(), Run::of(tables)));
    }
    Ok(Staged(runs))
}

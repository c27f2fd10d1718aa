//! What a start finds: the manifest's tables, and the commits in the logs. Nothing is changed here, so a
//! damaged store stays as it was found.

use std::{io, sync::Arc};

use bytes::{Buf, BufMut, Bytes};

use crate::{
    SPACES, Staged, damaged,
    files::Numbered,
    log::{self, Witness},
    manifest::Manifest,
    table::{Pool, Table},
    tree::Run,
};

pub(crate) struct Found {
    pub manifest: Manifest,
    /// The commits that follow the manifest's, in order.
    pub commits: Vec<Staged>,
}

pub(crate) fn find(pool: &Arc<Pool>) -> io::Result<Found> {
    let directory = &*pool.directory;
    let names = directory.names()?;
    for id in Numbered::Table.among(&names) {
        pool.note_taken(id);
    }
    let manifest = Manifest::load(pool)?;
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
            commits.push(decode_commit(pool, payload, &name)?);
        }
    }
    let found = manifest.last_commit + commits.len() as u64;
    let expected = Witness::read(directory);
    if found < expected {
        return Err(damaged(
            "commits",
            format_args!("counts {expected} commits, and only {found} are there"),
        ));
    }
    Ok(Found { manifest, commits })
}

/// A commit's payload is its runs. Each is its space, the number of its files, and then either their
/// numbers or, if there are none, the size and the bytes of its one table.
pub(crate) fn encode_commit(commit: &Staged, payload: &mut Vec<u8>) {
    for (space, run) in &commit.0 {
        payload.put_u8(*space as u8);
        if let Some(bytes) = run.0[0].table.in_memory() {
            payload.put_u32_le(0);
            payload.put_u64_le(bytes.len() as u64);
            payload.put_slice(&bytes);
        } else {
            payload.put_u32_le(run.0.len() as u32);
            for slice in run.0.iter() {
                payload.put_u64_le(slice.table.id);
            }
        }
    }
}

fn decode_commit(pool: &Arc<Pool>, mut payload: Bytes, log: &str) -> io::Result<Staged> {
    let malformed = || damaged(log, "has a malformed commit");
    let mut runs = Vec::new();
    while let Ok(space) = payload.try_get_u8() {
        let mut tables = Vec::new();
        for _ in 0..payload.try_get_u32_le().map_err(|_| malformed())? {
            tables.push(Table::open(pool, payload.try_get_u64_le().map_err(|_| malformed())?)?);
        }
        if tables.is_empty() {
            let size = payload.try_get_u64_le().ok().filter(|&size| size <= payload.len() as u64);
            let bytes = payload.split_to(size.ok_or_else(malformed)? as usize);
            let table = Table::from_bytes(pool, bytes).ok_or_else(malformed)?;
            pool.note_taken(table.id);
            tables.push(table);
        }
        if usize::from(space) >= SPACES {
            return Err(malformed());
        }
        runs.push((space.into(), Run::of(tables)));
    }
    Ok(Staged(runs))
}

//! A few ordered maps of bytes on disk. A commit is atomic, and survives a power cut once it has
//! returned. A read gives what was committed, or an error if a file is damaged.
//!
//! The store is a log-structured merge tree (O'Neil, Cheng, Gawlick and O'Neil, "The
//! log-structured merge-tree", 1996). A commit is appended to a log, and becomes sorted tables in
//! memory. Those are flushed to files, and the files are merged. No table ever changes, so a
//! [`View`] is only a list of tables, and holds on to nothing that is written later.
//!
//! One thing is unusual: each change says what it replaces. Kruh's writer has always just read
//! that, so it costs nothing, and the store knows where its garbage is without looking for it.
//!
//! The store knows nothing of records or shards. `docs/internals/store.md` has its files, and the
//! reasons for its design.

mod batch;
mod damage;
mod files;
mod log;
mod maintenance;
mod manifest;
mod read;
mod recovery;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod tree;

pub use self::{
    batch::{Batch, Staged},
    damage::{damaged, damaged_keys, describe_damage, is_damage},
    files::{Access, Directory, File, MemoryDirectory, OsDirectory},
    maintenance::{Scrub, Workers},
    read::{Cursor, View},
    store::{Options, Store},
    table::{KeyHash, build_filter},
};

/// The number of one of a store's maps. Each has tables of its own, so merging one rewrites no other.
pub type Space = usize;

/// How many maps a store has.
pub const SPACES: usize = 4;

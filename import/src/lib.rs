//! Reads files as people save them, and turns their rows into records. The crate also writes the
//! forms that it reads back without loss, and knows nothing of clusters.
//!
//! A [`Source`] decodes a file. [`Plan::check`] then finds its dialect, its header and the types of
//! its columns, and checks every record, so that a bad file is refused before anything is written.
//!
//! This crate is internal to Kruh: its Rust API is not stable.

pub mod export;

mod args;
mod classifier;
mod column;
mod delimited;
mod exported;
mod header;
mod json;
mod keys;
mod layout;
mod left_out;
mod line_reader;
mod names;
mod numbers;
mod plan;
mod rows;
mod signatures;
mod source;
mod summary;
#[cfg(test)]
mod tests;
mod types;

pub use self::{args::Import, plan::Plan, source::Source};

/// What is wrong with a file, or with the flags that it is read by.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct FileError(String);

impl FileError {
    pub fn new(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }
}

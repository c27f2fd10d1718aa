//! A file that has been checked from end to end, and the records that it stands for.

use std::collections::HashMap;

use kruh_proto::{Content, Key, limits};
use sha2::{Digest, Sha256};

use super::{delimited::Delimited, json_lines, source::Source};
use crate::{failure::Failure, import::Import, output::printable};

pub struct Row {
    /// Where it starts in the file.
    pub offset: u64,
    pub key_cells: Vec<String>,
    pub json: Vec<u8>,
}

pub struct Plan {
    pub rows: u64,
    source: Source,
    /// `None` for JSON Lines.
    delimited: Option<Delimited>,
    key: Option<String>,
    /// A hash of all rows. Without `--key` it starts every key, so that the same file again writes
    /// the same keys and another file writes others.
    fingerprint: u64,
}

impl Plan {
    /// Fails on anything that would stop the import half-way.
    pub fn check(source: Source, import: &Import) -> Result<Self, Failure> {
        let delimited = (!json_lines::is_json(&source))
            .then(|| Delimited::survey(&source, import))
            .transpose()?;
        let mut plan = Self { rows: 0, source, delimited, key: import.key.clone(), fingerprint: 0 };
        // Keys are remembered by a hash, so that memory does not grow with their length.
        let (mut rows, mut contents, mut seen) =
            (0, Sha256::new(), HashMap::<[u8; 16], u64>::new());
        plan.for_each_row(|row| {
            let fail = |cause: &dyn std::fmt::Display| Err(plan.source.error_at(row.offset, cause));
            rows += 1;
            if row.json.len() > limits::VALUE_BYTES {
                return fail(&Content::too_large());
            }
            if plan.key.is_none() {
                contents.update(&row.json);
                return Ok(());
            }
            let key = join_key(row.key_cells);
            if let Err(error) = Key::new(&key) {
                return fail(&format!("--key {}: {error}", plan.key.as_deref().unwrap_or("")));
            }
            match seen.insert(leading(&Sha256::digest(&key)), row.offset) {
                None => Ok(()),
                Some(first) => {
                    let (key, line) = (printable(&key), plan.source.line_of(first));
                    fail(&format!(
                        "the key \"{key}\" is also that of line {line}; nothing was written"
                    ))
                }
            }
        })?;
        (plan.rows, plan.fingerprint) = (rows, u64::from_be_bytes(leading(&contents.finalize())));
        Ok(plan)
    }

    /// What was assumed about the file, where that may be a surprise.
    pub fn remarks(&self) -> &[String] {
        self.delimited.as_ref().map_or(&[], |delimited| &delimited.remarks)
    }

    pub fn for_each_record(
        &self,
        mut take: impl FnMut(Vec<u8>, Vec<u8>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (digits, mut number) = (self.rows.to_string().len(), 0);
        self.for_each_row(|row| {
            number += 1;
            let key = match self.key {
                Some(_) => join_key(row.key_cells),
                None => format!("{:016x}-{number:0digits$}", self.fingerprint).into_bytes(),
            };
            take(key, row.json)
        })
    }

    fn for_each_row(&self, take: impl FnMut(Row) -> Result<(), Failure>) -> Result<(), Failure> {
        match &self.delimited {
            Some(delimited) => delimited.for_each_row(&self.source, take),
            None => json_lines::for_each_row(&self.source, self.key.as_deref(), take),
        }
    }
}

/// The column of exactly this name, or else one that differs only in case or outer space.
pub fn find_column<'a>(
    mut names: impl Iterator<Item = &'a str> + Clone,
    wanted: &str,
) -> Option<usize> {
    let exact = names.clone().position(|name| name == wanted);
    exact.or_else(|| names.position(|name| name.to_lowercase() == wanted.trim().to_lowercase()))
}

/// One cell is the key as it is. Several are joined so that no two lists give the same key.
fn join_key(mut cells: Vec<String>) -> Vec<u8> {
    if cells.len() > 1 {
        cells.iter_mut().for_each(|cell| *cell = cell.replace('%', "%25").replace('/', "%2F"));
    }
    cells.join("/").into_bytes()
}

fn leading<const N: usize>(hash: &[u8]) -> [u8; N] {
    *hash.first_chunk().expect("SHA-256 has 32 bytes")
}

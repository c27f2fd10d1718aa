//! Makes keys of cells, and finds those that repeat.

use sha2::{Digest, Sha256};

/// One cell is the key as it is. Several are joined so that no two lists give the same key.
pub fn join(cells: &[impl AsRef<str>]) -> Vec<u8> {
    let encoded = |cell: &str| cell.replace('%', "%25").replace('/', "%2F");
    match cells {
        [cell] => cell.as_ref().into(),
        _ => cells.iter().map(|cell| encoded(cell.as_ref())).collect::<Vec<_>>().join("/").into(),
    }
}

/// Keys are remembered by a hash, so a row takes 24 bytes however long its key is.
#[derive(Default)]
pub struct SeenKeys(Vec<SeenKey>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SeenKey {
    hash: [u8; 16],
    line: u64,
}

pub struct Repeat {
    pub line: u64,
    pub first_line: u64,
    /// How many rows repeat an earlier key.
    pub rows: u64,
}

impl SeenKeys {
    pub fn add(&mut self, key: &[u8], line: u64) {
        self.0.push(SeenKey { hash: leading(&Sha256::digest(key)), line });
    }

    pub fn first_repeat(mut self) -> Option<Repeat> {
        self.0.sort_unstable();
        let repeats = self.0.windows(2).filter(|pair| pair[0].hash == pair[1].hash);
        let (line, first_line) = repeats.clone().map(|pair| (pair[1].line, pair[0].line)).min()?;
        Some(Repeat { line, first_line, rows: repeats.count() as u64 })
    }
}

pub fn leading<const N: usize>(hash: &[u8]) -> [u8; N] {
    *hash.first_chunk().expect("SHA-256 has 32 bytes")
}

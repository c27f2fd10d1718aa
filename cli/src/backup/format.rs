//! Backup format 1.
//!
//! A file is [`MAGIC`], the format as two bytes, and then blocks. A block is its length as four
//! bytes, a [`Block`] in the codec's encoding, and the SHA-256 of the previous checksum and that
//! encoding. Numbers are big-endian. So a block cannot be changed, moved or left out unnoticed.

use std::io::{self, Read};

use kruh_client::Bytes;
use kruh_proto::{Content, Key, TableName, codec, limits};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const MAGIC: &[u8; 12] = b"kruh backup\n";
const FORMAT: u16 = 1;
/// A block is closed once it has this much, so it can exceed that by one record.
pub const BLOCK_BYTES: usize = 1 << 20;
const MAX_BLOCK_BYTES: usize = 4 * limits::VALUE_BYTES;

/// A key, its value, and when it expires in Unix time.
pub type Entry = (Key, Bytes, Option<u64>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Block {
    Start {
        cluster: String,
        began_ms: u64,
    },
    Table {
        name: TableName,
        #[serde(deserialize_with = "codec::list")]
        indexed_columns: Vec<String>,
    },
    /// Records of the table that the latest `Table` block names. A table without rows has an empty one.
    Records(#[serde(deserialize_with = "codec::list")] Vec<Entry>),
    End,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it is not a backup made by `kruh backup`; a compressed one must be unpacked first")]
    NotBackup,
    #[error(
        "it has format {0}, and this release reads format {FORMAT}; restore it with a later one"
    )]
    Format(u16),
    #[error("it is cut short or damaged: it ends in the middle, in the block at byte {0}")]
    CutShort(u64),
    #[error("it is damaged in the block at byte {0}")]
    Damaged(u64),
    #[error("it is damaged: there are more bytes after its end")]
    Overlong,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The running checksum, which covers every block so far.
#[derive(Default)]
struct Chain([u8; 32]);

impl Chain {
    fn extend(&mut self, encoded: &[u8]) -> [u8; 32] {
        self.0 = Sha256::new().chain_update(self.0).chain_update(encoded).finalize().into();
        self.0
    }
}

#[derive(Default)]
pub struct Encoder(Chain);

impl Encoder {
    pub fn head() -> Vec<u8> {
        [&MAGIC[..], &FORMAT.to_be_bytes()].concat()
    }

    pub fn block(&mut self, block: &Block) -> Vec<u8> {
        let encoded = codec::encode(block);
        let length = (encoded.len() as u32).to_be_bytes();
        let checksum = self.0.extend(&encoded);
        [&length[..], &encoded, &checksum].concat()
    }
}

pub struct Decoder<R> {
    input: R,
    chain: Chain,
    /// The bytes read so far.
    pub offset: u64,
    has_table: bool,
}

impl<R: Read> Decoder<R> {
    pub fn new(mut input: R) -> Result<Self, ReadError> {
        let mut head = Vec::new();
        input.by_ref().take(MAGIC.len() as u64 + 2).read_to_end(&mut head)?;
        let Some(&[high, low]) = head.strip_prefix(MAGIC) else {
            return Err(ReadError::NotBackup);
        };
        let format = u16::from_be_bytes([high, low]);
        if format != FORMAT {
            return Err(ReadError::Format(format));
        }
        Ok(Self { input, chain: Chain::default(), offset: head.len() as u64, has_table: false })
    }

    /// The next block. [`Block::End`] comes only if the input ends there too.
    pub fn block(&mut self) -> Result<Block, ReadError> {
        let start = self.offset;
        let mut length = [0; 4];
        self.fill(&mut length, start)?;
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_BLOCK_BYTES {
            return Err(ReadError::Damaged(start));
        }
        let mut encoded = vec![0; length];
        self.fill(&mut encoded, start)?;
        let mut checksum = [0; 32];
        self.fill(&mut checksum, start)?;
        let block = codec::decode(&encoded).map_err(|_| ReadError::Damaged(start))?;
        if self.chain.extend(&encoded) != checksum {
            return Err(ReadError::Damaged(start));
        }
        let fits = |(_, value, _): &Entry| Content::check_value(value).is_ok();
        match &block {
            Block::Table { .. } => self.has_table = true,
            Block::Records(entries) if !self.has_table || !entries.iter().all(fits) => {
                return Err(ReadError::Damaged(start));
            }
            Block::End if self.input.read(&mut [0])? > 0 => return Err(ReadError::Overlong),
            _ => {}
        }
        Ok(block)
    }

    fn fill(&mut self, buffer: &mut [u8], block_start: u64) -> Result<(), ReadError> {
        self.offset += buffer.len() as u64;
        self.input.read_exact(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => ReadError::CutShort(block_start),
            _ => error.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blocks() -> Vec<Block> {
        let entry =
            |key: &str, expires_ms| (Key::new(key.as_bytes()).unwrap(), "v".into(), expires_ms);
        vec![
            Block::Start { cluster: "c".into(), began_ms: 1 },
            Block::Table { name: "t".parse().unwrap(), indexed_columns: vec!["n".into()] },
            Block::Records(vec![entry("a", None)]),
            Block::Records(vec![entry("b", Some(2))]),
            Block::End,
        ]
    }

    fn pieces() -> Vec<Vec<u8>> {
        let mut encoder = Encoder::default();
        [Encoder::head()]
            .into_iter()
            .chain(blocks().iter().map(|block| encoder.block(block)))
            .collect()
    }

    fn read(file: &[u8]) -> Result<Vec<Block>, ReadError> {
        let mut decoder = Decoder::new(file)?;
        let mut blocks = Vec::new();
        while blocks.last() != Some(&Block::End) {
            blocks.push(decoder.block()?);
        }
        Ok(blocks)
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let file = pieces().concat();
        assert_eq!(read(&file).unwrap(), blocks());
        for at in 0..file.len() {
            assert!(read(&file[..at]).is_err(), "cut at {at}");
            for bit in 0..8 {
                let mut damaged = file.clone();
                damaged[at] ^= 1 << bit;
                assert!(read(&damaged).is_err(), "bit {bit} of byte {at}");
            }
        }
        assert!(matches!(read(&[&file[..], b"\n"].concat()), Err(ReadError::Overlong)));
    }

    #[test]
    fn whole_blocks_cannot_be_dropped_or_swapped() {
        let mut swapped = pieces();
        let mut dropped = pieces();
        swapped.swap(3, 4);
        dropped.remove(3);
        for pieces in [swapped, dropped] {
            assert!(matches!(read(&pieces.concat()), Err(ReadError::Damaged(_))));
        }
    }
}

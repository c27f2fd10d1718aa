//! A page: the bytes that are read together, a byte that says whether they are compressed, and an
//! XXH3 checksum of both. The checksum is seeded with the page's place, so a page that was written
//! to the wrong one fails it too.

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const PLAIN: u8 = 0;
const LZ4: u8 = 1;
const CHECKSUM_BYTES: usize = 8;

pub(crate) fn seed(table: u64, offset: u64) -> u64 {
    table.rotate_left(40) ^ offset
}

/// Makes a page of what `buffer` has from `start` on.
pub(crate) fn seal(buffer: &mut Vec<u8>, start: usize, seed: u64, may_compress: bool) {
    let mut encoding = PLAIN;
    if may_compress {
        let compressed = lz4_flex::compress_prepend_size(&buffer[start..]);
        // A small gain is not worth the time at each read.
        if compressed.len() < (buffer.len() - start) * 7 / 8 {
            buffer.truncate(start);
            buffer.extend_from_slice(&compressed);
            encoding = LZ4;
        }
    }
    buffer.push(encoding);
    let checksum = xxh3_64_with_seed(&buffer[start..], seed);
    buffer.extend_from_slice(&checksum.to_le_bytes());
}

/// What the page holds, or `None` if it is damaged.
pub(crate) fn open(page: Bytes, seed: u64) -> Option<Bytes> {
    let (checked, checksum) = page.split_last_chunk::<CHECKSUM_BYTES>()?;
    if xxh3_64_with_seed(checked, seed) != u64::from_le_bytes(*checksum) {
        return None;
    }
    match checked.split_last()? {
        (&PLAIN, _) => Some(open_trusted(page)),
        (&LZ4, compressed) => Some(lz4_flex::decompress_size_prepended(compressed).ok()?.into()),
        _ => None,
    }
}

/// What a plain page holds. It has never left memory, or has been checked.
pub(crate) fn open_trusted(mut page: Bytes) -> Bytes {
    page.truncate(page.len() - CHECKSUM_BYTES - 1);
    page
}

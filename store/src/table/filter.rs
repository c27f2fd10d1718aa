//! A blocked Bloom filter (Putze, Sanders and Singler, "Cache-, hash- and space-efficient Bloom
//! filters", 2007), which is searched in the stored bytes. All of a key's bits lie in one line.

use xxhash_rust::xxh3::xxh3_64;

const LINE_BYTES: usize = 64;
/// These let about one absent key in a hundred through.
const BITS_A_KEY: usize = 10;
const PROBES: u32 = 6;

#[derive(Clone, Copy)]
pub struct KeyHash(pub(crate) u64);

impl KeyHash {
    pub fn of(key: &[u8]) -> Self {
        Self(xxh3_64(key))
    }

    /// A filter without a whole line lets every key through.
    pub fn may_be_in(self, filter: &[u8]) -> bool {
        if filter.len() < LINE_BYTES {
            return true;
        }
        // Without a branch on the filter's bytes, the processor goes on to the next key while it waits for them.
        self.bits(filter.len()).fold(0, |missing, (byte, mask)| missing | (mask & !filter[byte]))
            == 0
    }

    fn bits(self, filter_bytes: usize) -> impl Iterator<Item = (usize, u8)> {
        let lines = (filter_bytes / LINE_BYTES) as u64;
        let line = (((self.0 >> 32) * lines) >> 32) as usize;
        let mixed = self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (0..PROBES).map(move |probe| {
            let bit = (mixed >> (9 * probe)) as usize % (8 * LINE_BYTES);
            (line * LINE_BYTES + bit / 8, 1 << (bit % 8))
        })
    }
}

pub fn build_filter(hashes: &[KeyHash]) -> Vec<u8> {
    let mut filter = vec![0; (hashes.len() * BITS_A_KEY).div_ceil(8 * LINE_BYTES) * LINE_BYTES];
    for hash in hashes {
        for (byte, mask) in hash.bits(filter.len()) {
            filter[byte] |= mask;
        }
    }
    filter
}

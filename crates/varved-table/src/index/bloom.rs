//! A bloom filter whose 16 bits for a key all lie in one cache line.
//!
//! A classic filter of the same accuracy takes 29 bits a key, not 40, but touches 20 cache lines for each. Those reads
//! would take a sixteenth of all the time spent on a stream of updates.

/// This gives about one false positive in a million.
const BITS_PER_KEY: usize = 40;
const WORDS: usize = 8;
const BLOCK_BYTES: usize = WORDS * 8;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Block([u64; WORDS]);

pub struct Bloom(Vec<Block>);

/// A key's bits: two in each word of its block. The hash's high bits have chosen the block, so the hash is mixed first.
#[inline]
fn pattern(hash: u64) -> [u64; WORDS] {
    let mix = |factor: u64| (hash ^ hash >> 32).wrapping_mul(factor) >> 16;
    let first = mix(0x9e37_79b9_7f4a_7c15);
    let second = mix(0xc2b2_ae3d_27d4_eb4f);
    std::array::from_fn(|word| 1 << (first >> (6 * word) & 63) | 1 << (second >> (6 * word) & 63))
}

impl Bloom {
    /// The bits of `noise` are set in every word from the start, so that a test can force false positives.
    pub fn of(hashes: &[u64], noise: u64) -> Self {
        let blocks = (hashes.len() * BITS_PER_KEY).div_ceil(BLOCK_BYTES * 8).max(1);
        let mut bloom = Self(vec![Block([noise; WORDS]); blocks]);
        for &hash in hashes {
            let block = bloom.block_of(hash);
            for (word, bits) in bloom.0[block].0.iter_mut().zip(pattern(hash)) {
                *word |= bits;
            }
        }
        bloom
    }

    #[inline]
    fn block_of(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.0.len() as u128) >> 64) as usize
    }

    #[inline]
    pub fn may_hold(&self, hash: u64) -> bool {
        let words = &self.0[self.block_of(hash)].0;
        let missing = words.iter().zip(pattern(hash)).fold(0, |missing, (word, bits)| missing | bits & !word);
        missing == 0
    }

    pub fn bytes(&self) -> usize {
        self.0.len() * BLOCK_BYTES
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        for word in self.0.iter().flat_map(|block| block.0) {
            out.extend_from_slice(&word.to_le_bytes());
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (blocks @ [_, ..], []) = bytes.as_chunks::<BLOCK_BYTES>() else { return None };
        let block = |bytes: &[u8; BLOCK_BYTES]| {
            Block(std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word])))
        };
        Some(Self(blocks.iter().map(block).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_its_keys_and_hardly_any_others() {
        let hash = |number: u32| xxhash_rust::xxh3::xxh3_64(&number.to_le_bytes());
        let keys: Vec<u64> = (0..100_000).map(hash).collect();
        let mut stored = Vec::new();
        Bloom::of(&keys, 0).encode(&mut stored);
        let bloom = Bloom::decode(&stored).unwrap();
        assert!(keys.iter().all(|&key| bloom.may_hold(key)));
        let claimed = (100_000..2_100_000).filter(|&number| bloom.may_hold(hash(number))).count();
        assert!(claimed <= 8, "{claimed} false positives in two million");
    }
}

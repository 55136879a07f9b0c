//! Compressing pages of plain values as Snappy, which every reader of Parquet knows.
//!
//! Snappy is a run of *literals*, which hold bytes, and *copies*, which point back to earlier bytes. The library looks
//! for a copy at every byte, and that would be most of a compaction's time. But in many columns what repeats is in the
//! same place in each value:
//!
//! ```text
//! customer81234@example.com
//! customer10975@example.com
//! ^^^^^^^^     ^^^^^^^^^^^^
//! ```
//!
//! So [`by_value`] compares each value with just one earlier value, 32 bytes at a time. A sample of each column chunk
//! shows whether that does nearly as well as the library, or whether neither is worth the time.

use parquet::basic::Compression;
use parquet::errors::Result;
use varved_core::varint::write_unsigned;
use wide::u8x32;

use super::plain::PlainValues;

const WINDOW: usize = 32;
/// A copy takes three bytes, and the literal after it one more.
const MIN_COPY: usize = 5;
const MAX_COPY: usize = 64;

/// How the pages of one column chunk are compressed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Compressor {
    None,
    ByValue,
    Library,
}

impl Compressor {
    /// Tries both compressors on the start of a chunk's first page.
    pub fn for_values_like(values: &PlainValues) -> Result<Self> {
        let sample_bytes = (values.bytes.len() / 8).clamp(2 << 10, 16 << 10).min(values.bytes.len());
        let by_library = snap::raw::Encoder::new().compress_vec(&values.bytes[..sample_bytes])?.len();
        // Saving less than a fifth does not pay for the time that every reader would spend.
        if by_library * 5 > sample_bytes * 4 && sample_bytes > 0 {
            return Ok(Self::None);
        }
        let does_as_well =
            sample_bytes > 0 && by_value(&[], values, sample_bytes).len() <= by_library + sample_bytes / 8;
        Ok(if does_as_well { Self::ByValue } else { Self::Library })
    }

    pub fn codec(self) -> Compression {
        if self == Self::None { Compression::UNCOMPRESSED } else { Compression::SNAPPY }
    }

    /// Compresses a page that consists of `head` and then `values`.
    pub fn compress(self, head: &[u8], values: &PlainValues) -> Result<Vec<u8>> {
        Ok(match self {
            Self::None => [head, &values.bytes].concat(),
            Self::ByValue => by_value(head, values, values.bytes.len()),
            Self::Library => snap::raw::Encoder::new().compress_vec(&[head, &values.bytes].concat())?,
        })
    }
}

/// Compresses `head`, and the first `length` bytes of the values.
fn by_value(head: &[u8], values: &PlainValues, length: usize) -> Vec<u8> {
    let bytes = &values.bytes[..length];
    let mut out = Vec::with_capacity(head.len() + length + 2 * WINDOW);
    write_unsigned(&mut out, (head.len() + length) as u64);
    write_literal(&mut out, head, head.len());
    let mut earlier = EarlierValues::new();
    let mut written = 0;
    for value in values.spans().take_while(|value| value.start < length) {
        let distance = value.start - earlier.most_like(&bytes[value.start..], value.start, value.len());
        let Ok(distance @ 1..) = u16::try_from(distance) else { continue };
        let mut at = written.max(value.start);
        while at < value.end
            && let Some(equal) = equal_bytes(bytes, at, distance)
        {
            let copy_starts = (1..MIN_COPY).fold(equal, |starts, next| starts & equal >> next);
            if copy_starts == 0 {
                at += WINDOW - MIN_COPY + 1;
                continue;
            }
            let skipped = copy_starts.trailing_zeros() as usize;
            let start = at + skipped;
            // The next value may have a better match than this one's.
            if start >= value.end {
                break;
            }
            let mut end = start + (equal >> skipped).trailing_ones() as usize;
            while end == at + WINDOW
                && let Some(equal) = equal_bytes(bytes, end, distance)
            {
                at = end;
                end += equal.trailing_ones() as usize;
            }
            write_literal(&mut out, &bytes[written..], start - written);
            write_copy(&mut out, distance, end - start);
            written = end;
            at = end;
        }
    }
    write_literal(&mut out, &bytes[written..], length - written);
    out
}

/// A bit for each byte of a window, set if the byte `distance` before it is the same. `None` near the end.
#[inline(always)]
fn equal_bytes(bytes: &[u8], at: usize, distance: u16) -> Option<u32> {
    let window = |start: usize| bytes.get(start..)?.first_chunk().copied().map(u8x32::from_array);
    Some(window(at)?.simd_eq(window(at - usize::from(distance))?).to_bitmask())
}

/// Where recent values start, by what they have in common with a new one.
struct EarlierValues {
    by_length: [u32; 256],
    /// With each start, the hash of the value's first bytes.
    by_beginning: [(u32, u64); 256],
}

impl EarlierValues {
    fn new() -> Self {
        Self { by_length: [0; 256], by_beginning: [(0, 0); 256] }
    }

    /// The start of the last value that begins as this one does, or else of the last of its length. `rest` is the page
    /// from this value on. The answer is only a guess, which the caller checks byte by byte.
    #[inline(always)]
    fn most_like(&mut self, rest: &[u8], start: usize, length: usize) -> usize {
        let of_same_length = std::mem::replace(&mut self.by_length[length % 256], start as u32);
        let Some(beginning) = rest.first_chunk::<24>() else { return of_same_length as usize };
        let mix = |hash: u64, word: &[u8; 8]| (hash ^ u64::from_le_bytes(*word)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = beginning.as_chunks().0.iter().fold(0, mix);
        let (other, its_hash) = std::mem::replace(&mut self.by_beginning[(hash >> 56) as usize], (start as u32, hash));
        (if its_hash == hash { other } else { of_same_length }) as usize
    }
}

/// Writes the first `length` bytes of `rest`.
#[inline(always)]
fn write_literal(out: &mut Vec<u8>, rest: &[u8], length: usize) {
    const LENGTH_IN_FOUR_BYTES: u8 = 63 << 2;
    match length {
        0 => return,
        1..=60 => out.push((length as u8 - 1) << 2),
        _ => {
            out.push(LENGTH_IN_FOUR_BYTES);
            out.extend_from_slice(&(length as u32 - 1).to_le_bytes());
        }
    }
    // Copying a fixed number of bytes takes two instructions, where any other number takes a call.
    if length <= WINDOW
        && let Some(window) = rest.first_chunk::<WINDOW>()
    {
        out.extend_from_slice(window);
        out.truncate(out.len() - WINDOW + length);
    } else {
        out.extend_from_slice(&rest[..length]);
    }
}

#[inline(always)]
fn write_copy(out: &mut Vec<u8>, distance: u16, mut length: usize) {
    const DISTANCE_IN_TWO_BYTES: u8 = 2;
    let [low, high] = distance.to_le_bytes();
    while length > 0 {
        let part = length.min(MAX_COPY);
        out.extend_from_slice(&[(part as u8 - 1) << 2 | DISTANCE_IN_TWO_BYTES, low, high]);
        length -= part;
    }
}

#[cfg(test)]
mod tests {
    use parquet::basic::Type;
    use xxhash_rust::xxh3::xxh3_64;

    use super::*;

    fn page(count: u64, text: impl Fn(u64) -> String) -> PlainValues {
        let mut values = PlainValues::new(Type::BYTE_ARRAY);
        (0..count).for_each(|row| values.push(text(xxh3_64(&row.to_le_bytes())).as_bytes()));
        values
    }

    fn prose(random: u64) -> String {
        let words = ["parcel ", "neighbour ", "the ", "leave it ", "doorstep ", "Tuesday ", "fragile ", "ring twice "];
        (0..12).map(|word| words[(random >> (3 * word)) as usize % 8]).collect()
    }

    #[test]
    fn the_library_reads_back_whatever_is_compressed_by_value() {
        let texts: [fn(u64) -> String; 7] = [
            |random| format!("customer{}@example.com", random % 200_000),
            |random| format!("{random:x}"),
            |random| "a".repeat(random as usize % 300),
            |random| "ab".repeat(if random % 97 == 0 { 40_000 } else { 3 }),
            |_| String::new(),
            |_| "the same text in every row, and longer than one copy can be, by a little".into(),
            prose,
        ];
        for text in texts {
            for count in [0, 1, 2, 3, 9, 1000] {
                let values = page(count, text);
                let compressed = Compressor::ByValue.compress(b"levels", &values).unwrap();
                let restored = snap::raw::Decoder::new().decompress_vec(&compressed).unwrap();
                assert_eq!(restored, [b"levels", &values.bytes[..]].concat());
            }
        }
    }

    #[test]
    fn each_column_gets_the_compressor_that_suits_it() {
        let choice = |text: fn(u64) -> String| Compressor::for_values_like(&page(4000, text)).unwrap();
        assert_eq!(choice(|random| format!("customer{}@example.com", random % 200_000)), Compressor::ByValue);
        assert_eq!(choice(|random| format!("{random:016x}{:016x}", random.rotate_left(7))), Compressor::None);
        assert_eq!(choice(prose), Compressor::Library);
    }
}

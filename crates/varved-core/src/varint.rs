//! Avro's encodings of numbers and of bytes, which both Kafka's messages and Hudi's logs use.

#[inline]
pub fn write_long(out: &mut Vec<u8>, value: i64) {
    write_unsigned(out, ((value << 1) ^ (value >> 63)) as u64);
}

/// Writes seven bits to a byte, the lowest first. Parquet and Snappy spell their lengths like this too.
#[inline]
pub fn write_unsigned(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
pub fn write_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    write_long(out, bytes.len() as i64);
    out.extend_from_slice(bytes);
}

/// Takes a number off the front of the input.
#[inline]
pub fn read_long(input: &mut &[u8]) -> Option<i64> {
    // Most lengths, and many numbers, take one byte.
    if let [byte @ ..0x80, rest @ ..] = *input {
        *input = rest;
        return Some(i64::from(byte >> 1) ^ -i64::from(byte & 1));
    }
    let mut zigzag = 0u64;
    for (at, &byte) in input.iter().enumerate().take(10) {
        zigzag |= u64::from(byte & 0x7f) << (7 * at);
        if byte < 0x80 {
            *input = &input[at + 1..];
            // The tenth byte has room for only one bit.
            let fits = at < 9 || byte < 2;
            return fits.then_some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    None
}

/// Takes a length, and that many bytes, off the front of the input.
#[inline]
pub fn read_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(read_long(input)?).ok()?;
    input.split_off(..length)
}

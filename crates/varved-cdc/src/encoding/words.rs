//! Scanning JSON eight bytes at a time. A loop over single bytes ends at a place that the CPU cannot foresee.

/// A word with 1 in every byte.
const ONES: u64 = u64::MAX / 255;
const HIGH_BITS: u64 = ONES * 0x80;

/// How many bytes come before the first quote, backslash or control character.
#[inline(always)]
pub(crate) fn plain_text_length(text: &[u8]) -> usize {
    // Sets the high bit of the first byte that is below `limit`. XOR turns a wanted byte into 0, which is below 1.
    let below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word & HIGH_BITS;
    let (words, last_bytes) = text.as_chunks();
    for (at, &word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(word);
        let hits =
            below(word ^ (ONES * u64::from(b'"')), 1) | below(word ^ (ONES * u64::from(b'\\')), 1) | below(word, b' ');
        if hits != 0 {
            return at * 8 + hits.trailing_zeros() as usize / 8;
        }
    }
    words.len() * 8 + last_bytes.iter().take_while(|&&byte| byte >= b' ' && byte != b'"' && byte != b'\\').count()
}

/// The value of the digits at the start of a text, which may have wrapped, and their count.
#[inline(always)]
pub(crate) fn leading_digits(text: &[u8]) -> (u64, usize) {
    const POWERS_OF_TEN: [u64; 9] = [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000];
    let mut value = 0u64;
    let (words, last_bytes) = text.as_chunks();
    for (at, &word) in words.iter().enumerate() {
        // A digit becomes its value, and any other byte becomes 10 or more.
        let digits = u64::from_le_bytes(word) ^ (ONES * u64::from(b'0'));
        let others = (digits.wrapping_add(ONES * (0x80 - 10)) | digits) & HIGH_BITS;
        let count = others.trailing_zeros() as usize / 8;
        // The shift drops what follows the digits, and puts zeros before them.
        let number = value_of_eight(digits.unbounded_shl(64 - 8 * count as u32));
        value = value.wrapping_mul(POWERS_OF_TEN[count]).wrapping_add(number);
        if count < 8 {
            return (value, at * 8 + count);
        }
    }
    let digits = last_bytes.iter().take_while(|byte| byte.is_ascii_digit());
    digits.fold((value, words.len() * 8), |(value, count), digit| {
        (value.wrapping_mul(10).wrapping_add((digit - b'0').into()), count + 1)
    })
}

/// The number that eight digits spell, the first in the lowest byte. Each step joins neighbours.
#[inline(always)]
fn value_of_eight(digits: u64) -> u64 {
    let pairs = (digits * 10 + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    (fours * 10_000 + (fours >> 32)) & 0xffff_ffff
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digits_end_at_any_other_byte_in_any_place() {
        let all = "9876543210999999999";
        for count in 0..=all.len() {
            for next in (0..=u8::MAX).filter(|byte| !byte.is_ascii_digit()) {
                for after in ["", "12", "1234567890123456"] {
                    let text = [&all.as_bytes()[..count], &[next], after.as_bytes()].concat();
                    assert_eq!(leading_digits(&text), (all[..count].parse().unwrap_or(0), count));
                }
            }
            assert_eq!(leading_digits(&all.as_bytes()[..count]), (all[..count].parse().unwrap_or(0), count));
        }
    }
}

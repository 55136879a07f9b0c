//! Parquet's hybrid of run-length encoding and bit packing, in which pages hold their nulls and dictionary indexes.

use varved_core::varint::write_unsigned;

/// Bits are packed in groups of this many numbers.
const GROUP: usize = 8;
/// A shorter run would save too little to be worth its header.
const MIN_RUN: usize = 24;

/// Writes numbers that each fit in `width` bits.
pub(super) fn write(out: &mut Vec<u8>, numbers: &[u32], width: usize) {
    let mut written = 0;
    let mut at = 0;
    while let Some(&number) = numbers.get(at) {
        let run = numbers[at..].iter().take_while(|&&next| next == number).count();
        if run < MIN_RUN {
            at += GROUP;
            continue;
        }
        write_packed(out, &numbers[written..at], width);
        write_run(out, number, run, width);
        at += run;
        written = at;
    }
    write_packed(out, &numbers[written..], width);
}

pub(super) fn write_run(out: &mut Vec<u8>, number: u32, count: usize, width: usize) {
    write_unsigned(out, (count as u64) << 1);
    out.extend_from_slice(&number.to_le_bytes()[..width.div_ceil(8)]);
}

/// The last group is filled up with zeros, so only the last numbers of a page may be fewer than a whole group.
fn write_packed(out: &mut Vec<u8>, numbers: &[u32], width: usize) {
    if numbers.is_empty() {
        return;
    }
    let groups = numbers.len().div_ceil(GROUP);
    write_unsigned(out, (groups as u64) << 1 | 1);
    let end = out.len() + groups * width;
    let mut bits = 0u64;
    let mut bit_count = 0;
    for &number in numbers {
        bits |= u64::from(number) << bit_count;
        bit_count += width;
        if bit_count >= 32 {
            out.extend_from_slice(&(bits as u32).to_le_bytes());
            bits >>= 32;
            bit_count -= 32;
        }
    }
    out.extend_from_slice(&bits.to_le_bytes());
    out.resize(end, 0);
}

/// The start of a data page: the definition level of each row, which is 0 for a null and otherwise 1.
pub(super) fn definition_levels(rows: usize, null_rows: &[usize]) -> Vec<u8> {
    let mut levels = Vec::new();
    if null_rows.is_empty() {
        write_run(&mut levels, 1, rows, 1);
    } else {
        let mut numbers = vec![1; rows];
        for &row in null_rows {
            numbers[row] = 0;
        }
        write(&mut levels, &numbers, 1);
    }
    [&(levels.len() as u32).to_le_bytes(), &levels[..]].concat()
}

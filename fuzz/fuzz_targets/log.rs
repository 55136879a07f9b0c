//! The input is a log file.

#![no_main]

use varved_table::hudi::log::{BlockReader, block_length};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut rest, mut reader) = (input, BlockReader::default());
    while let Some(block) = block_length(rest).ok().and_then(|length| rest.split_off(..length)) {
        let _ = reader.decode(&block.to_vec().into());
    }
});

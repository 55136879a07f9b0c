//! Reading a small text file that a person has saved, perhaps with a Windows editor.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Reads a whole file without its byte order mark, and converts it to UTF-8 if the mark says that it is UTF-16.
///
/// Any other file passes through unchecked, so that the caller can say where it is not UTF-8.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut reader = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(File::open(path)?);
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes)?;
    Ok(bytes)
}

//! Reading a file that a person has written.

use anyhow::{Result, ensure};
use std::fs::File;
use std::io::Read;
use std::path::Path;

/// A file for the largest job is well below this, and `/dev/zero` is not.
const LONGEST: u64 = 64 << 20;

/// The file's text, from UTF-8 or whatever its byte-order mark names.
pub fn read(path: &Path) -> Result<String> {
    Ok(encoding_rs::UTF_8.decode(&read_bytes(path)?).0.into_owned())
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LONGEST + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LONGEST, "it is too long: the limit is {} MiB", LONGEST >> 20);
    Ok(bytes)
}

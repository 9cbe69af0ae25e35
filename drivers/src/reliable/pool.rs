//! Packet buffers, reused so that the steady state allocates nothing.

use crate::AlignedBytes;

/// Spare buffers past this many are freed.
const MOST_SPARE: usize = 1024;

/// A buffer and how much of it is in use.
#[derive(Debug, Default)]
pub struct Filled {
    pub bytes: AlignedBytes,
    pub len: usize,
}

#[derive(Debug)]
pub struct Pool {
    buffer_bytes: usize,
    spare: Vec<AlignedBytes>,
}

impl Pool {
    pub fn new(buffer_bytes: usize) -> Self {
        Self { buffer_bytes, spare: Vec::with_capacity(MOST_SPARE) }
    }

    #[inline]
    pub fn take(&mut self) -> AlignedBytes {
        self.spare.pop().unwrap_or_else(|| AlignedBytes::zeroed(self.buffer_bytes))
    }

    #[inline]
    pub fn give(&mut self, buffer: AlignedBytes) {
        if self.spare.len() < MOST_SPARE {
            self.spare.push(buffer);
        }
    }
}

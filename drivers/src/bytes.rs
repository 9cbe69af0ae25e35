//! Heap bytes that can be read in place as any primitive type.

use std::ops::{Deref, DerefMut};
use zerocopy::IntoBytes;

/// Bytes of a fixed size, aligned to 8.
#[derive(Debug, Default)]
pub struct AlignedBytes(Box<[u64]>);

impl AlignedBytes {
    /// At least `len` zero bytes.
    pub fn zeroed(len: usize) -> Self {
        Self(vec![0; len.div_ceil(8)].into())
    }

    /// `bytes`, padded with zeros.
    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut copy = Self::zeroed(bytes.len());
        copy[..bytes.len()].copy_from_slice(bytes);
        copy
    }
}

impl Deref for AlignedBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl DerefMut for AlignedBytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.as_mut_bytes()
    }
}

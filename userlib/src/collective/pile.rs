//! Memory that grows as an operation needs it, and is kept for the next.

use std::ops::Range;
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// Bytes aligned to 64, and for a concatenation where each member's lie.
#[derive(Clone, Default)]
pub struct Pile {
    lines: Vec<Line>,
    pub spans: Vec<Range<usize>>,
}

impl std::fmt::Debug for Pile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.spans.fmt(f)
    }
}

impl Pile {
    /// An operation's memory is kept for the next up to this size, as fresh pages are slow.
    pub const MOST_KEPT: usize = 64 << 20;

    /// At least `len` bytes, with whatever they held.
    #[inline]
    pub fn room(&mut self, len: usize) -> *mut u8 {
        if self.capacity() < len {
            self.lines.resize(len.div_ceil(64), Line([0; 64]));
        }
        self.lines.as_mut_ptr().cast()
    }

    /// The same, for a length that other members have named.
    pub fn try_room(&mut self, len: usize) -> Option<*mut u8> {
        self.lines.try_reserve(len.div_ceil(64).saturating_sub(self.lines.len())).ok()?;
        Some(self.room(len))
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.lines.len() * 64
    }

    pub fn bytes(&self) -> &[u8] {
        self.lines.as_bytes()
    }
}

//! Moving an operation's bytes to and from memory that is not one run, or is too short.

use super::op::{Op, copy};
use std::ptr::NonNull;

/// Where a message's bytes lie, relative to a start address. The library copies them piece by
/// piece, in any order and on any thread, straight between that memory and the device.
pub trait Layout: Sync {
    /// Fills `into` with the message's bytes from `offset` on.
    ///
    /// # Safety
    /// The memory laid out at `start` must be valid for reads, and hold those bytes.
    unsafe fn gather(&self, start: *const u8, offset: usize, into: &mut [u8]);

    /// Stores `bytes` as the message's bytes from `offset` on.
    ///
    /// # Safety
    /// The memory laid out at `start` must be valid for writes, and hold those bytes.
    unsafe fn scatter(&self, start: *mut u8, offset: usize, bytes: &[u8]);
}

/// An operation's layout, which lives as long as its region. `None` for one run of bytes.
pub type LayoutRef = Option<NonNull<dyn Layout>>;

impl Op {
    /// Whether the whole message has its place in the region as one run.
    #[inline]
    pub(super) fn is_direct(&self) -> bool {
        self.layout.is_none() && self.len <= self.region.len
    }

    /// Stores a piece of the message that a receive has matched.
    ///
    /// # Safety
    /// The receive must not be done, and the piece must lie within the message.
    #[inline]
    pub(super) unsafe fn store(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `start_receive`'s contract, and the caller's promise.
        unsafe {
            if self.is_direct() {
                self.region.put(offset, bytes)
            } else {
                self.store_indirectly(offset, bytes)
            }
        }
    }

    #[inline(never)]
    unsafe fn store_indirectly(&self, offset: usize, bytes: &[u8]) {
        let kept = &bytes[..bytes.len().min(self.region.len.saturating_sub(offset))];
        // SAFETY: `start_receive`'s contract, and the region holds what is kept.
        unsafe {
            match self.layout {
                _ if kept.is_empty() => {}
                Some(layout) => layout.as_ref().scatter(self.region.start, offset, kept),
                None => self.region.put(offset, kept),
            }
        }
    }

    /// What fills a frame with a send's bytes from `offset` on.
    ///
    /// # Safety
    /// The send must not be done when the result is called, and must have as many bytes as it asks for.
    #[inline]
    pub(super) unsafe fn loader(&self, offset: usize) -> impl FnOnce(&mut [u8]) + use<> {
        let (region, layout) = (self.region, self.layout);
        // SAFETY: `start_send`'s contract, and the caller's promise.
        move |room| unsafe {
            match layout {
                Some(layout) => layout.as_ref().gather(region.start, offset, room),
                None => copy(room, region.get(offset, room.len())),
            }
        }
    }
}

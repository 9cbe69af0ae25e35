//! A memfd cut into equal blocks, which pass between ranks without being copied.

use crate::memory::{Mapping, Memory};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use unisono_uapi::Rank;
use unisono_uapi::shm::{SEGMENT_ALIGN, SEGMENT_FREED, SEGMENT_LINKS, SEGMENT_RELEASES};

/// Blocks of one size. Whoever holds a block frees it; the segment's maker reuses it.
#[derive(Debug)]
pub struct Segment {
    id: u64,
    blocks: u32,
    block_bytes: usize,
    mapping: Mapping,
    /// Kept so that any holder can pass a block on to a third rank.
    file: OwnedFd,
    /// The peer that first passed it here, unless it was made here.
    pub(super) sender: Option<Rank>,
}

fn first_block(blocks: u32) -> usize {
    (SEGMENT_LINKS + blocks as usize * 4).next_multiple_of(SEGMENT_ALIGN)
}

fn total_bytes(blocks: u32, block_bytes: usize) -> io::Result<usize> {
    (block_bytes.checked_mul(blocks as usize))
        .and_then(|bytes| bytes.checked_add(first_block(blocks)))
        .filter(|_| block_bytes.is_power_of_two() && block_bytes >= 64)
        .ok_or_else(|| {
            io::Error::other(format!("no segment has {blocks} blocks of {block_bytes} bytes"))
        })
}

impl Segment {
    /// A new segment, which takes memory only as it is touched.
    pub fn create(blocks: u32, block_bytes: usize) -> io::Result<Self> {
        let (mapping, file) =
            Mapping::create("unisono-buffers", total_bytes(blocks, block_bytes)?)?;
        let id = u64::from_le_bytes(crate::random()?) | 1;
        Ok(Self { id, blocks, block_bytes, mapping, file, sender: None })
    }

    pub(super) fn adopt(
        sender: Rank,
        id: u64,
        blocks: u32,
        block_bytes: u64,
        file: OwnedFd,
    ) -> io::Result<Self> {
        let block_bytes = usize::try_from(block_bytes).map_err(io::Error::other)?;
        let mapping = Mapping::adopt(file.as_fd(), total_bytes(blocks, block_bytes)?)?;
        Ok(Self { id, blocks, block_bytes, mapping, file, sender: Some(sender) })
    }

    /// The id by which all ranks know it. Never 0.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The number of blocks.
    pub fn blocks(&self) -> u32 {
        self.blocks
    }

    /// The size of a block.
    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    pub(super) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The address of the mapping in this process.
    pub fn address(&self) -> usize {
        self.mapping.base().addr()
    }

    /// The first of `len` bytes at `offset`, if they all lie in blocks.
    #[inline]
    pub fn bytes_at(&self, offset: u64, len: usize) -> Option<*mut u8> {
        let offset = usize::try_from(offset).ok()?;
        (offset >= first_block(self.blocks) && offset.checked_add(len)? <= self.mapping.size())
            .then(|| self.mapping.base().wrapping_add(offset))
    }

    #[inline]
    fn offset_of(&self, index: u32) -> usize {
        first_block(self.blocks) + index as usize * self.block_bytes
    }

    fn link(&self, index: u32) -> &AtomicU32 {
        self.mapping.word(SEGMENT_LINKS + index as usize * 4)
    }

    /// Starts to fetch the list of freed blocks, which the last rank to touch it has.
    #[inline]
    pub(super) fn claim_free_list(&self) {
        self.mapping.claim(SEGMENT_FREED);
    }

    /// For the maker: shows `reclaim` each block freed since the last call, until it returns
    /// false. The list is in shared memory, so `reclaim` must refuse blocks that are not lent.
    pub(super) fn take_freed(&self, mut reclaim: impl FnMut(u32) -> bool) {
        let head = self.mapping.word(SEGMENT_FREED);
        // The swap pairs with the Release update in `Block::drop`.
        let mut next = head.swap(0, Acquire);
        while (1..=self.blocks).contains(&next) && reclaim(next - 1) {
            next = self.link(next - 1).load(Relaxed);
        }
    }

    /// Returns a block's pages to the system. It reads as zeros afterwards.
    pub(super) fn release_pages(&self, index: u32) {
        use rustix::fs::FallocateFlags;
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // On failure the pages stay, and are reused with the block.
        let _ = rustix::fs::fallocate(
            &self.file,
            punch,
            self.offset_of(index) as u64,
            self.block_bytes as u64,
        );
        // Whoever next holds the block gets it from this thread, by a path that orders this too.
        self.mapping.word(SEGMENT_RELEASES).fetch_add(1, Relaxed);
    }

    /// Changes whenever some block has lost its pages.
    pub(crate) fn releases(&self) -> u32 {
        self.mapping.word(SEGMENT_RELEASES).load(Relaxed)
    }

    /// The start of the block that holds all `len` bytes at `start`, if one does.
    pub(crate) fn block_around(&self, start: *mut u8, len: usize) -> Option<*mut u8> {
        let offset = start.addr().checked_sub(self.address())?;
        let within = offset.checked_sub(first_block(self.blocks))? % self.block_bytes;
        self.bytes_at((offset - within) as u64, self.block_bytes)
            .filter(|_| len <= self.block_bytes - within)
    }
}

/// The ownership of one block, which dropping gives back to the segment's maker.
#[derive(Debug)]
pub struct Block {
    /// `None` once handed over.
    segment: Option<Arc<Segment>>,
    index: u32,
    start: *mut u8,
}

// SAFETY: a block owns its bytes, and its segment is shared only through atomics.
unsafe impl Send for Block {}
// SAFETY: as above; `&Block` gives out only a raw pointer.
unsafe impl Sync for Block {}

impl Block {
    #[inline]
    pub(super) fn new(segment: Arc<Segment>, index: u32) -> Self {
        let start = segment.mapping.base().wrapping_add(segment.offset_of(index));
        Self { segment: Some(segment), index, start }
    }

    /// Takes over the block at `offset` that a peer gave up, if there is one that holds `len`.
    #[inline]
    pub fn take_over(segment: &Arc<Segment>, offset: u64, len: u64) -> Option<Self> {
        let past_first = offset.checked_sub(first_block(segment.blocks) as u64)?;
        let index = past_first >> segment.block_bytes.trailing_zeros();
        let is_valid = index < segment.blocks.into()
            && segment.offset_of(index as u32) as u64 == offset
            && len <= segment.block_bytes as u64;
        // Freeing the block will write there.
        segment.claim_free_list();
        is_valid.then(|| Self::new(segment.clone(), index as u32))
    }

    /// Gives the block up without freeing it, as a peer takes it over.
    #[inline]
    pub fn hand_over(mut self) {
        self.segment = None;
    }

    /// The segment that it lies in.
    #[inline]
    pub fn segment(&self) -> &Arc<Segment> {
        self.segment.as_ref().expect("only `hand_over` takes the segment")
    }

    /// Its offset in the segment.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.segment().offset_of(self.index) as u64
    }

    /// Its first byte, aligned to at least 64.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        let Some(segment) = &self.segment else { return };
        // Pairs with the Acquire swap in `take_freed`.
        segment.mapping.word(SEGMENT_FREED).update(Release, Relaxed, |head| {
            segment.link(self.index).store(head, Relaxed);
            self.index + 1
        });
    }
}

//! The module of one host: shared memory in which each member writes its own cell and reads all.
//!
//! Nobody serves it, so a round ends as soon as the last member has written, whatever the others
//! are doing. Others may write anything at any time: nothing read here is used as an index.

use crate::shm::{Block, Heap, Segment};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use unisono_uapi::Rank;
use unisono_uapi::group::*;

/// What the areas of all members come to, unless that makes one too small or too large.
const AREAS_BYTES: usize = 4 << 20;
const LARGEST_AREA: usize = 64 << 10;
/// Keeps the starts of the areas in different sets of the cache.
const AREA_SKEW: usize = 5 * 128;
const STAMP_SHIFT: u32 = Signature::BITS + 4;

/// Where things lie on a board for so many members.
#[derive(Clone, Copy, Debug)]
struct Layout {
    members: usize,
    cells: usize,
    /// The cells of one bank lie together, as they are read together.
    bank_cells: usize,
    areas: usize,
    area_bytes: usize,
}

impl Layout {
    fn new(members: usize) -> Self {
        let cells = (BOARD_ASLEEP + 4 * members).next_multiple_of(128);
        let bank_cells = (members * CELL_BYTES).next_multiple_of(128);
        let share = AREAS_BYTES / BANKS / members.next_power_of_two();
        let area_bytes = share.clamp(16 << 10, LARGEST_AREA).max(64 * members);
        Self { members, cells, bank_cells, areas: cells + BANKS * bank_cells, area_bytes }
    }

    fn bytes(self) -> usize {
        self.areas + self.members * BANKS * (self.area_bytes + AREA_SKEW)
    }
}

/// One member's hold on a board. The last to drop its own frees the memory.
#[derive(Debug)]
pub struct Board {
    segment: Arc<Segment>,
    offset: u64,
    base: *mut u8,
    layout: Layout,
    own: usize,
}

// SAFETY: the memory is shared anyway, and `segment` keeps it mapped.
unsafe impl Send for Board {}

#[inline(always)]
fn stamp(round: u64) -> u64 {
    // Zeroed memory is no round's, and a bank's last round is never its next.
    (round / BANKS as u64 + 1) << STAMP_SHIFT
}

impl Board {
    /// The most members of a board.
    pub const MOST_MEMBERS: usize = 512;
    /// The longest payload that lies in a cell.
    pub const INLINE_BYTES: usize = 8;

    /// A new board, for its first member.
    pub fn create(heap: &mut Heap, members: usize) -> io::Result<Self> {
        let layout = Layout::new(members);
        let block = heap.alloc(layout.bytes())?;
        // SAFETY: the block is ours, and longer than this.
        unsafe { block.start().write_bytes(0, layout.areas) };
        let (segment, offset, base) = (block.segment().clone(), block.offset(), block.start());
        block.hand_over();
        Ok(Self { segment, offset, base, layout, own: 0 })
    }

    /// The board that the first member made at `offset`, if one can lie there.
    pub fn join(segment: &Arc<Segment>, offset: u64, members: usize, own: usize) -> Option<Self> {
        let layout = Layout::new(members);
        let base =
            segment.bytes_at(offset, layout.bytes()).filter(|_| offset.is_multiple_of(64))?;
        (own < members).then(|| Self { segment: segment.clone(), offset, base, layout, own })
    }

    /// Where it lies.
    pub fn place(&self) -> (&Arc<Segment>, u64) {
        (&self.segment, self.offset)
    }

    /// What a member can contribute to one round.
    #[inline(always)]
    pub fn area_bytes(&self) -> usize {
        self.layout.area_bytes
    }

    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: callers name words of the header, which is aligned and mapped.
        unsafe { AtomicU32::from_ptr(self.base.add(offset).cast()) }
    }

    /// Every member's cell for `round`.
    #[inline(always)]
    fn cells(&self, round: u64) -> &[[AtomicU64; 2]] {
        let Layout { cells, bank_cells, members, .. } = self.layout;
        // SAFETY: the layout has them there, aligned and mapped.
        unsafe {
            let first = self.base.add(cells + round as usize % BANKS * bank_cells);
            std::slice::from_raw_parts(first.cast(), members)
        }
    }

    /// The room for a payload of `member` in `round`: 8 bytes if `is_inline`, and else its area.
    ///
    /// A member may write its own once it has read all it needs of the round [`SLOTS`] before.
    #[inline(always)]
    pub fn room(&self, round: u64, member: usize, is_inline: bool) -> *mut u8 {
        let cell = &self.cells(round)[member];
        if is_inline {
            return cell[1].as_ptr().cast();
        }
        let Layout { areas, area_bytes, .. } = self.layout;
        let index = member * BANKS + round as usize % BANKS;
        self.base.wrapping_add(areas + index * (area_bytes + AREA_SKEW))
    }

    /// Contributes what lies in this member's room, which is inline only if `declared` is short.
    #[inline(always)]
    pub fn post(&self, round: u64, signature: Signature, declared: u64) {
        let [head, rest] = &self.cells(round)[self.own];
        let is_long = declared > Self::INLINE_BYTES as u64;
        if is_long {
            rest.store(declared, Relaxed);
        }
        let code = if is_long { CELL_LONG } else { declared };
        // Pairs with the Acquire load in `has_posted`.
        head.store(stamp(round) | code << Signature::BITS | signature.0, Release);
    }

    /// Whether `member` has contributed to `round`.
    #[inline(always)]
    pub fn has_posted(&self, round: u64, member: usize) -> bool {
        // Pairs with the Release store in `post`.
        (self.cells(round)[member][0].load(Acquire) ^ stamp(round)) >> STAMP_SHIFT == 0
    }

    /// Whether all have contributed to `round`. `seen` counts those known to, and starts at 0.
    #[inline(always)]
    pub fn is_complete(&self, round: u64, seen: &mut usize) -> bool {
        while *seen < self.layout.members && self.has_posted(round, *seen) {
            *seen += 1;
        }
        *seen == self.layout.members
    }

    /// What `member` has posted for a complete round: its signature and its declared length.
    #[inline(always)]
    pub fn entry(&self, round: u64, member: usize) -> (Signature, u64) {
        let [head, rest] = &self.cells(round)[member];
        let head = head.load(Relaxed);
        let code = head >> Signature::BITS & 15;
        let signature = Signature(head & ((1 << Signature::BITS) - 1));
        (signature, if code == CELL_LONG { rest.load(Relaxed) } else { code })
    }

    #[inline(always)]
    fn failure(&self) -> &AtomicU64 {
        // SAFETY: it lies in the header, which is aligned and mapped.
        unsafe { AtomicU64::from_ptr(self.base.add(BOARD_FAILURE).cast()) }
    }

    /// Tells the others that this member has given up at `round`, for the loss of `culprit`.
    pub fn blame(&self, round: u64, culprit: Rank) {
        let failure = round << 32 | (u64::from(culprit.0) + 1);
        // The first to say so stands.
        let _ = self.failure().compare_exchange(0, failure, Relaxed, Relaxed);
    }

    /// The culprit, if a member has given up at `round` or before.
    #[inline(always)]
    pub fn culprit(&self, round: u64) -> Option<Rank> {
        let failure = self.failure().load(Relaxed);
        let rank = (failure as u32).checked_sub(1)?;
        ((round as u32).wrapping_sub((failure >> 32) as u32) as i32 >= 0).then_some(Rank(rank))
    }

    /// Asks to be woken when a round ends. Returns whether the request is new: a waker runs no
    /// fence and may then miss it, so the first sleep must be short.
    pub fn request_wake(&self) -> bool {
        let words = [BOARD_ASLEEP + 4 * self.own, BOARD_ANY_ASLEEP];
        // Pairs with the swaps in `wake`.
        let were_set = words.map(|word| self.word(word).swap(1, AcqRel));
        fence(SeqCst);
        were_set.contains(&0)
    }

    /// Shows `each` the other members that have asked to be woken.
    #[inline(always)]
    pub fn wake(&self, each: impl FnMut(usize)) {
        if self.word(BOARD_ANY_ASLEEP).load(Relaxed) != 0 {
            self.wake_sleepers(each);
        }
    }

    #[cold]
    fn wake_sleepers(&self, each: impl FnMut(usize)) {
        // Pairs with the swaps in `request_wake`.
        let take = |word| self.word(word).swap(0, AcqRel) != 0;
        if take(BOARD_ANY_ASLEEP) {
            let sleepers =
                (0..self.layout.members).filter(|member| take(BOARD_ASLEEP + 4 * member));
            sleepers.filter(|&member| member != self.own).for_each(each);
        }
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // Pairs with itself, so that all have finished reading before the memory is used again.
        if self.word(BOARD_LEFT).fetch_add(1, AcqRel) as usize + 1 == self.layout.members {
            drop(Block::take_over(&self.segment, self.offset, 0));
        }
    }
}

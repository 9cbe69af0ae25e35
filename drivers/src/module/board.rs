//! The module of one host: shared memory in which each member writes its own cell and reads all.
//!
//! Nobody serves it, so a round ends as soon as the last member has written, whatever the others
//! are doing. Others may write anything at any time: nothing read here is used as an index.

use crate::memory::{claim, scrub, should_scrub};
use crate::shm::{Block, Heap, Segment};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use unisono_uapi::Rank;
use unisono_uapi::group::*;

/// What the areas of all members come to, unless that makes one too small or too large.
const AREAS_BYTES: usize = 4 << 20;
/// The reader copies one round's area out while the writer fills the next.
const PIPELINED_AREA: usize = 32 << 10;
/// A scatter of parts this long takes one round, as far as the areas' total allows.
const PART_BYTES: usize = 2 << 10;
const MOST_AREAS_BYTES: usize = 32 << 20;
const CLAIMED_BYTES: usize = 256;
/// Keeps the starts of the areas in different sets of the cache.
const AREA_SKEW: usize = 5 * 128;
const STAMP_SHIFT: u32 = Signature::BITS + 4;

/// Where things lie on a board for so many members.
#[derive(Clone, Copy, Debug)]
struct Layout {
    members: usize,
    cells: usize,
    areas: usize,
    area_bytes: usize,
}

impl Layout {
    fn new(members: usize) -> Self {
        let cells = (BOARD_ASLEEP + 8 * members).next_multiple_of(128);
        let share_of = |total: usize| total / BANKS / members.next_power_of_two();
        let for_parts = (PART_BYTES * members).min(share_of(MOST_AREAS_BYTES)).max(64 * members);
        let area_bytes = share_of(AREAS_BYTES).clamp(16 << 10, PIPELINED_AREA).max(for_parts);
        Self { members, cells, areas: cells + BANKS * members * CELL_BYTES, area_bytes }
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
    scrubs: bool,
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
        Ok(Self { segment, offset, base, layout, own: 0, scrubs: should_scrub() })
    }

    /// The board that the first member made at `offset`, if one can lie there.
    pub fn join(segment: &Arc<Segment>, offset: u64, members: usize, own: usize) -> Option<Self> {
        let layout = Layout::new(members);
        let base =
            segment.bytes_at(offset, layout.bytes()).filter(|_| offset.is_multiple_of(64))?;
        (own < members).then(|| Self {
            segment: segment.clone(),
            offset,
            base,
            layout,
            own,
            scrubs: should_scrub(),
        })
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

    /// A member's cell for `round`.
    #[inline(always)]
    fn cell(&self, round: u64, member: usize) -> &[AtomicU64; 2] {
        let Layout { cells, members, .. } = self.layout;
        assert!(member < members);
        // With no gaps, whoever takes a line to write its cell gets its neighbours' with it.
        let index = round as usize % BANKS * members + member;
        // SAFETY: the layout has it there, aligned and mapped.
        unsafe { &*self.base.add(cells + index * CELL_BYTES).cast() }
    }

    /// The room for a payload of `member` in `round`: 8 bytes if `is_inline`, and else its area.
    ///
    /// A member may write its own once it has read all it needs of the round [`SLOTS`] before.
    #[inline(always)]
    pub fn room(&self, round: u64, member: usize, is_inline: bool) -> *mut u8 {
        let cell = self.cell(round, member);
        if is_inline {
            return cell[1].as_ptr().cast();
        }
        let Layout { areas, area_bytes, .. } = self.layout;
        let index = member * BANKS + round as usize % BANKS;
        self.base.wrapping_add(areas + index * (area_bytes + AREA_SKEW))
    }

    /// Whether so many bytes for several readers, who cannot scrub them, are best written past the cache.
    #[inline(always)]
    pub fn favours_memory(&self, len: usize) -> bool {
        self.scrubs && len >= 8 << 10
    }

    /// Readies `range` of `member`'s area for its next writer. It must have posted the round, and no
    /// member may have a further use for those bytes.
    #[inline(always)]
    pub fn scrub(&self, round: u64, member: usize, range: Range<usize>) {
        if self.scrubs && range.start < range.end && range.end <= self.area_bytes() {
            // SAFETY: the range lies in an area, which is only ever read as plain bytes.
            unsafe { scrub(self.room(round, member, false).add(range.start), range.len()) };
        }
    }

    /// Contributes what lies in this member's room, which is inline only if `declared` is short.
    #[inline(always)]
    pub fn post(&self, round: u64, signature: Signature, declared: u64) {
        let [head, rest] = self.cell(round, self.own);
        let is_long = declared > Self::INLINE_BYTES as u64;
        if is_long {
            rest.store(declared, Relaxed);
        }
        let code = if is_long { CELL_LONG } else { declared };
        // Pairs with the Acquire load in `has_posted`.
        head.store(stamp(round) | code << Signature::BITS | signature.0, Release);
        if is_long {
            // The next round is likely as long, and its cell would wait for these lines.
            let next = self.room(round + 1, self.own, false);
            (0..CLAIMED_BYTES.min(declared as usize))
                .step_by(64)
                .for_each(|at| claim(next.wrapping_add(at)));
        }
    }

    /// Whether `member` has contributed to `round`.
    #[inline(always)]
    pub fn has_posted(&self, round: u64, member: usize) -> bool {
        // Pairs with the Release store in `post`.
        (self.cell(round, member)[0].load(Acquire) ^ stamp(round)) >> STAMP_SHIFT == 0
    }

    /// Whether all others have contributed to `round`. `seen` counts those known to, and starts at 0.
    #[inline(always)]
    pub fn is_complete(&self, round: u64, seen: &mut usize) -> bool {
        while *seen < self.layout.members && (*seen == self.own || self.has_posted(round, *seen)) {
            *seen += 1;
        }
        *seen == self.layout.members
    }

    /// Whether what `members` have posted for `round` is `signature`, and `declared` if given.
    #[inline(always)]
    pub fn all_say(
        &self,
        round: u64,
        members: Range<usize>,
        signature: Signature,
        declared: Option<u64>,
    ) -> bool {
        let mut agree = true;
        for member in members {
            if member != self.own {
                let (theirs, length) = self.entry(round, member);
                agree &= theirs == signature && declared.is_none_or(|declared| declared == length);
            }
        }
        agree
    }

    /// What `member` has posted for `round`: its signature and its declared length.
    #[inline(always)]
    pub fn entry(&self, round: u64, member: usize) -> (Signature, u64) {
        let [head, rest] = self.cell(round, member);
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

    /// Whether a member that `round` waits for has last run on this thread's CPU, which is then
    /// worth giving up. Those `among` these are looked at.
    #[inline]
    pub fn awaits_this_cpu(&self, round: u64, among: Range<usize>) -> bool {
        // SAFETY: it has no preconditions. A failure is one more CPU, which all would share.
        let cpu = unsafe { libc::sched_getcpu() }.wrapping_add(2) as u32;
        let cpu_of = |member| self.word(BOARD_ASLEEP + 4 * (self.layout.members + member));
        if cpu_of(self.own).load(Relaxed) != cpu {
            cpu_of(self.own).store(cpu, Relaxed);
        }
        let is_here = |member| [0, cpu].contains(&cpu_of(member).load(Relaxed));
        (among.start..among.end.min(self.layout.members))
            .any(|member| is_here(member) && !self.has_posted(round, member))
    }

    /// Asks to be woken when `round` ends. Returns whether the request is new: a waker runs no
    /// fence and may then miss it, so the first sleep must be short.
    pub fn request_wake(&self, round: u64) -> bool {
        // These pair with the updates in `wake_sleepers`.
        let was_asked =
            self.word(BOARD_ASLEEP + 4 * self.own).swap(request(round), AcqRel) == request(round);
        let was_announced = self.word(BOARD_ANY_ASLEEP).swap(1, AcqRel) == 1;
        fence(SeqCst);
        !(was_asked && was_announced)
    }

    /// Whether a member may be asleep until some round ends.
    #[inline(always)]
    pub fn has_sleepers(&self) -> bool {
        self.word(BOARD_ANY_ASLEEP).load(Relaxed) != 0
    }

    /// Shows `each` up to `most` members that sleep until `round` ends. They pass it on, so that no
    /// one member is charged for all: the scheduler would make the rest spin for as long each.
    #[inline(always)]
    pub fn wake(&self, round: u64, most: usize, each: impl FnMut(usize)) {
        if self.has_sleepers() {
            self.wake_sleepers(round, most, each);
        }
    }

    #[cold]
    fn wake_sleepers(&self, round: u64, mut most: usize, mut each: impl FnMut(usize)) {
        let Layout { members, .. } = self.layout;
        let any = self.word(BOARD_ANY_ASLEEP);
        let words =
            (self.own..members).chain(0..self.own).map(|it| (it, self.word(BOARD_ASLEEP + 4 * it)));
        for (member, word) in words.clone() {
            let asked = word.load(Relaxed);
            let is_due = asked != 0 && request(round).wrapping_sub(asked) as i32 >= 0;
            if is_due
                && most > 0
                && word.compare_exchange(asked, 0, AcqRel, Relaxed).is_ok()
                && member != self.own
            {
                most -= 1;
                each(member);
            }
        }
        let is_anyone_left = || words.clone().any(|(_, word)| word.load(Acquire) != 0);
        // These pair with the swaps in `request_wake`.
        if !is_anyone_left() && any.swap(0, AcqRel) != 0 && is_anyone_left() {
            any.swap(1, AcqRel);
        }
    }
}

/// What a member that sleeps until `round` ends has in its word. Never 0.
fn request(round: u64) -> u32 {
    (round as u32) << 1 | 1
}

impl Drop for Board {
    fn drop(&mut self) {
        // Pairs with itself, so that all have finished reading before the memory is used again.
        if self.word(BOARD_LEFT).fetch_add(1, AcqRel) as usize + 1 == self.layout.members {
            drop(Block::take_over(&self.segment, self.offset, 0));
        }
    }
}

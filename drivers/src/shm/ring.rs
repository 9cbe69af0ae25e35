//! A ring of frames from one producer to one consumer. The layout is in [`unisono_uapi::shm`].
//!
//! The consumer polls the very line that will hold the next short frame, so a hand-over moves
//! one cache line. Cells never hold bulk data, so stale payload cannot pass for a stamp.

use crate::memory::Memory;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use unisono_uapi::shm::*;

/// How far ahead of its position the producer takes cells out of the consumer's cache.
const CLAIM_CELLS_AHEAD: u32 = 8;

/// A ring's dimensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    cells: u32,
    data_bytes: u32,
}

impl Geometry {
    /// A geometry, if both are powers of two in a sane range.
    pub fn new(cells: u32, data_bytes: u64) -> Option<Self> {
        let is_sane = cells.is_power_of_two()
            && data_bytes.is_power_of_two()
            && (2..=1 << 16).contains(&cells)
            && (512..=1 << 24).contains(&data_bytes);
        is_sane.then_some(Self { cells, data_bytes: data_bytes as u32 })
    }

    /// The number of cells.
    pub fn cells(self) -> u32 {
        self.cells
    }

    /// The size of the data area.
    pub fn data_bytes(self) -> u32 {
        self.data_bytes
    }

    /// The memory that the ring needs.
    pub fn total_bytes(self) -> usize {
        self.shuttle_start(SHUTTLES)
    }

    #[inline]
    fn shuttle_start(self, index: u8) -> usize {
        let shuttle_bytes =
            (self.data_bytes as usize / usize::from(SHUTTLES)).max(LINE_BYTES) + 2 * LINE_BYTES;
        self.data_start() + self.data_bytes as usize + usize::from(index) * shuttle_bytes
    }

    /// Where a frame of `len` bytes lies in a shuttle, if there is that shuttle and the frame fits.
    #[inline]
    pub fn shuttle(self, index: u8, len: usize) -> Option<usize> {
        let offset = self.shuttle_start(index) + DATA_SKEW;
        (index < SHUTTLES && len <= self.shuttle_start(index + 1) - offset).then_some(offset)
    }

    /// The largest frame. With under a quarter of the data area consumed but unreported, and one
    /// frame's worth skipped at the wrap, it always comes to fit.
    #[inline]
    pub fn frame_limit(self) -> usize {
        self.data_bytes as usize / 4 - DATA_SKEW
    }

    #[inline]
    fn cell(self, position: u32) -> usize {
        RING_HEADER_BYTES + (position & (self.cells - 1)) as usize * LINE_BYTES
    }

    #[inline]
    fn data_start(self) -> usize {
        RING_HEADER_BYTES + self.cells as usize * LINE_BYTES
    }

    /// Where a frame of `len` bytes lies if the last one ended at `position`, and where it ends.
    #[inline]
    fn place(self, position: u32, len: usize) -> (usize, u32) {
        let span = (DATA_SKEW + len).next_multiple_of(LINE_BYTES) as u32;
        let offset = position & (self.data_bytes - 1);
        let (offset, skipped) = if offset + span <= self.data_bytes {
            (offset, 0)
        } else {
            (0, self.data_bytes - offset)
        };
        (self.data_start() + offset as usize + DATA_SKEW, position.wrapping_add(skipped + span))
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Position {
    cell: u32,
    byte: u32,
}

/// The writing end.
#[derive(Debug)]
pub struct Producer<M> {
    memory: M,
    geometry: Geometry,
    next: Position,
    consumed: Position,
}

impl<M: Memory> Producer<M> {
    /// The producer of a fresh ring.
    ///
    /// # Safety
    /// `memory` must hold [`Geometry::total_bytes`] and have no other producer.
    pub unsafe fn new(memory: M, geometry: Geometry) -> Self {
        Self { memory, geometry, next: Position::default(), consumed: Position::default() }
    }

    /// Has `fill` write a frame of `len` bytes, and publishes it. Returns false if there is no room.
    ///
    /// # Panics
    /// If `len` is over the [limit](Geometry::frame_limit).
    #[inline(always)]
    pub fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let (offset, end) = if len <= INLINE_BYTES {
            (self.geometry.cell(self.next.cell) + CELL_FRAME, self.next.byte)
        } else {
            assert!(len <= self.geometry.frame_limit());
            self.geometry.place(self.next.byte, len)
        };
        if !self.fits(end) && !self.fits_after_refresh(end) {
            return false;
        }
        // SAFETY: the geometry keeps the range inside the ring, and the consumer has left it.
        unsafe { self.memory.write(offset, len, fill) };
        self.next.byte = end;
        self.publish(len as u32);
        if len > INLINE_BYTES {
            self.claim_data_ahead(len);
        }
        true
    }

    /// The ring's memory and geometry.
    #[inline]
    pub fn parts(&self) -> (&M, Geometry) {
        (&self.memory, self.geometry)
    }

    /// The cells published so far, wrapping.
    #[inline]
    pub fn cells_sent(&self) -> u32 {
        self.next.cell
    }

    /// Whether there is room for a mark, or for word of a shuttle.
    #[inline]
    pub fn has_cell(&mut self) -> bool {
        self.fits(self.next.byte) || self.fits_after_refresh(self.next.byte)
    }

    /// Like [`has_cell`](Self::has_cell), and starts to take the cell from the consumer, which
    /// then overlaps with writing the frame.
    #[inline]
    pub fn claim_cell(&mut self) -> bool {
        self.memory.claim(self.geometry.cell(self.next.cell));
        self.has_cell()
    }

    /// Publishes a mark, which holds no frame. Returns false if there is no room.
    pub fn push_mark(&mut self) -> bool {
        self.push_word(LETTER_MARK)
    }

    /// Passes on a shuttle that holds a frame of `len` bytes. Returns false if there is no room.
    #[inline]
    pub fn push_shuttle(&mut self, name: u8, len: usize) -> bool {
        self.push_word((u32::from(name) + 1) << SHUTTLE_SHIFT | len as u32)
    }

    #[inline]
    fn push_word(&mut self, word: u32) -> bool {
        let has_cell = self.has_cell();
        if has_cell {
            self.publish(word);
        }
        has_cell
    }

    /// Whether a frame of any size would fit.
    pub fn has_room(&mut self) -> bool {
        self.fits_after_refresh(self.geometry.place(self.next.byte, self.geometry.frame_limit()).1)
    }

    #[inline(always)]
    fn publish(&mut self, len: u32) {
        let cell = self.geometry.cell(self.next.cell);
        self.next.cell = self.next.cell.wrapping_add(1);
        // SAFETY: both words lie in a cell.
        unsafe {
            self.memory.store(cell + CELL_LEN, len, Relaxed);
            // Pairs with the Acquire load in `Consumer::is_ready`.
            self.memory.store(cell, self.next.cell, Release);
        }
        self.memory.claim(self.geometry.cell(self.next.cell.wrapping_add(CLAIM_CELLS_AHEAD)));
    }

    /// The next frame is likely as long as the last. Owning its lines beforehand takes a round
    /// trip between the cores off its path.
    #[inline]
    fn claim_data_ahead(&self, len: usize) {
        let (offset, end) = self.geometry.place(self.next.byte, len);
        if self.fits(end) {
            self.memory.claim_short(offset, len);
        }
    }

    #[inline(always)]
    fn fits(&self, data_end: u32) -> bool {
        self.next.cell.wrapping_sub(self.consumed.cell) < self.geometry.cells
            && data_end.wrapping_sub(self.consumed.byte) <= self.geometry.data_bytes
    }

    #[inline(never)]
    fn fits_after_refresh(&mut self, data_end: u32) -> bool {
        // SAFETY: header words. Both loads pair with the Release stores in `Consumer::report`.
        unsafe {
            self.consumed.cell = self.memory.load(CELLS_CONSUMED, Acquire);
            self.consumed.byte = self.memory.load(BYTES_CONSUMED, Acquire);
        }
        self.fits(data_end)
    }

    /// Whether the consumer asked for the doorbell. Clears the request.
    #[inline(always)]
    pub fn take_doorbell_request(&self) -> bool {
        // SAFETY: a header word.
        unsafe { take_flag(&self.memory, CONSUMER_ASLEEP) }
    }

    /// Asks for the doorbell when there is room, or stops asking. Returns whether that is a change.
    pub fn request_doorbell(&self, wanted: bool) -> bool {
        // SAFETY: a header word.
        unsafe { set_flag(&self.memory, PRODUCER_ASLEEP, wanted) }
    }

    /// Tells the consumer that memory offered through this ring may change.
    pub fn leave(&self) {
        // SAFETY: a header word.
        unsafe { self.memory.store(PRODUCER_LEFT, 1, Relaxed) }
        // Pairs with the fence in `Consumer::producer_has_left`.
        std::sync::atomic::fence(Release);
    }
}

/// No fence orders a flag against the frame or report just stored: it would cost the fast path
/// more than all else. A sleeper makes up for that by looking again soon after it asks.
#[inline(always)]
unsafe fn take_flag(memory: &impl Memory, offset: usize) -> bool {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
    // SAFETY: the caller names a header word.
    unsafe {
        let is_set = memory.load(offset, Relaxed) != 0;
        if is_set {
            memory.store(offset, 0, Relaxed);
        }
        is_set
    }
}

unsafe fn set_flag(memory: &impl Memory, offset: usize, value: bool) -> bool {
    // SAFETY: the caller names a header word.
    let differs = unsafe { memory.load(offset, Relaxed) } != u32::from(value);
    if differs {
        // SAFETY: as above.
        unsafe { memory.store(offset, value.into(), Relaxed) };
    }
    differs
}

/// What [`Consumer::pop`] found.
#[derive(Debug, PartialEq, Eq)]
pub enum Popped {
    /// Nothing yet.
    Empty,
    /// A frame, which lies within the ring's memory.
    Frame {
        /// Where it starts.
        offset: usize,
        /// Its length.
        len: usize,
    },
    /// A shuttle with a frame, neither of them checked.
    Shuttle {
        /// The producer's name for it.
        name: u8,
        /// The frame's length.
        len: usize,
    },
    /// A mark.
    Mark,
    /// An impossible length.
    Corrupt,
}

/// The reading end.
#[derive(Debug)]
pub struct Consumer<M> {
    memory: M,
    geometry: Geometry,
    next: Position,
    reported: Position,
}

impl<M: Memory> Consumer<M> {
    /// The consumer of a fresh ring.
    ///
    /// # Safety
    /// `memory` must hold [`Geometry::total_bytes`] and have no other consumer.
    pub unsafe fn new(memory: M, geometry: Geometry) -> Self {
        Self { memory, geometry, next: Position::default(), reported: Position::default() }
    }

    /// The ring's memory and geometry.
    #[inline]
    pub fn parts(&self) -> (&M, Geometry) {
        (&self.memory, self.geometry)
    }

    /// Whether there is something to pop.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        // SAFETY: a cell's stamp. Pairs with the Release store in `Producer::publish`.
        let stamp = unsafe { self.memory.load(self.geometry.cell(self.next.cell), Acquire) };
        stamp == self.next.cell.wrapping_add(1)
    }

    /// Takes the next cell. A frame stays in place until the next [`report`](Self::report).
    #[inline(always)]
    pub fn pop(&mut self) -> Popped {
        if !self.is_ready() {
            return Popped::Empty;
        }
        let cell = self.geometry.cell(self.next.cell);
        // SAFETY: a cell's length, ordered by its stamp.
        let len = unsafe { self.memory.load(cell + CELL_LEN, Relaxed) } as usize;
        self.next.cell = self.next.cell.wrapping_add(1);
        if len <= INLINE_BYTES {
            return Popped::Frame { offset: cell + CELL_FRAME, len };
        }
        if len <= self.geometry.frame_limit() {
            let offset;
            (offset, self.next.byte) = self.geometry.place(self.next.byte, len);
            return Popped::Frame { offset, len };
        }
        match (len >> SHUTTLE_SHIFT) as u8 {
            0 => Popped::Corrupt,
            u8::MAX => Popped::Mark,
            name => Popped::Shuttle { name: name - 1, len: len & ((1 << SHUTTLE_SHIFT) - 1) },
        }
    }

    /// Writes the cell that was popped last, before it is reported, for the same reason as
    /// [`scrub`](crate::memory::scrub).
    #[inline(always)]
    pub fn scrub_last_cell(&self) {
        let cell = self.geometry.cell(self.next.cell.wrapping_sub(1));
        // SAFETY: a cell's length, which the producer writes again only after the report.
        unsafe { self.memory.store(cell + CELL_LEN, 0, Relaxed) };
    }

    /// Gives consumed room back, a quarter of the ring at a time so that the counters' line
    /// seldom moves. Returns whether the producer asked for the doorbell.
    #[inline(always)]
    pub fn report(&mut self) -> bool {
        if self.next.cell.wrapping_sub(self.reported.cell) <= (self.geometry.cells - 1) / 4
            && self.next.byte.wrapping_sub(self.reported.byte) < self.geometry.data_bytes / 4
        {
            return false;
        }
        self.reported = self.next;
        // SAFETY: header words. Both stores pair with the loads in `fits_after_refresh`.
        unsafe {
            self.memory.store(BYTES_CONSUMED, self.next.byte, Release);
            self.memory.store(CELLS_CONSUMED, self.next.cell, Release);
            take_flag(&self.memory, PRODUCER_ASLEEP)
        }
    }

    /// Asks for the doorbell at the next frame, or stops asking. Returns whether that is a change.
    pub fn request_doorbell(&self, wanted: bool) -> bool {
        // SAFETY: a header word.
        unsafe { set_flag(&self.memory, CONSUMER_ASLEEP, wanted) }
    }

    /// Whether the producer called [`Producer::leave`] before what this side has read so far.
    pub fn producer_has_left(&self) -> bool {
        // Pairs with the fence in `Producer::leave`.
        std::sync::atomic::fence(Acquire);
        // SAFETY: a header word.
        unsafe { self.memory.load(PRODUCER_LEFT, Relaxed) != 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Mapping, model::Model};
    use std::os::fd::AsFd;

    fn pop_copy(consumer: &mut Consumer<impl Memory>) -> Option<Vec<u8>> {
        let Popped::Frame { offset, len } = consumer.pop() else { return None };
        // SAFETY: the ring gave the range, and it is not yet reported.
        Some(unsafe { consumer.memory.read(offset, len, <[u8]>::to_vec) })
    }

    fn check_under_loom(cells: u32, lens: &'static [usize]) {
        let mut checker = loom::model::Builder::new();
        checker.preemption_bound = Some(3);
        checker.check(move || {
            let geometry = Geometry::new(cells, 512).unwrap();
            let stamps = (0..cells).flat_map(|i| [geometry.cell(i), geometry.cell(i) + CELL_LEN]);
            let words = stamps.chain([CELLS_CONSUMED, BYTES_CONSUMED, PRODUCER_ASLEEP]);
            let memory = Model::new(geometry.total_bytes(), words);
            // SAFETY: the memory has the geometry's size, and one end of each kind.
            let (mut producer, mut consumer) = unsafe {
                (Producer::new(memory.clone(), geometry), Consumer::new(memory, geometry))
            };
            let writer = loom::thread::spawn(move || {
                for (i, &len) in lens.iter().enumerate() {
                    while !producer.push(len, |frame| frame.fill(i as u8 + 1)) {
                        loom::thread::yield_now();
                    }
                }
            });
            for (i, &len) in lens.iter().enumerate() {
                while !consumer.is_ready() {
                    loom::thread::yield_now();
                }
                assert_eq!(pop_copy(&mut consumer), Some(vec![i as u8 + 1; len]));
                consumer.report();
            }
            writer.join().unwrap();
        });
    }

    #[test]
    fn loom_finds_no_race_when_cells_are_reused() {
        check_under_loom(2, &[8, 56, 0, 16]);
    }

    #[test]
    fn loom_finds_no_race_when_the_data_area_is_reused() {
        check_under_loom(8, &[80, 57, 80, 80, 64]);
    }

    fn mapped(geometry: Geometry) -> (Producer<Mapping>, Consumer<Mapping>) {
        let (ours, file) = Mapping::create("test", geometry.total_bytes()).unwrap();
        let theirs = Mapping::adopt(file.as_fd(), geometry.total_bytes()).unwrap();
        // SAFETY: the memory has the geometry's size, and one end of each kind.
        unsafe { (Producer::new(ours, geometry), Consumer::new(theirs, geometry)) }
    }

    #[test]
    fn frames_of_any_size_pass_in_order_across_the_counters_wrap() {
        let geometry = Geometry::new(16, 4096).unwrap();
        let (mut producer, mut consumer) = mapped(geometry);
        let start = Position { cell: u32::MAX - 40, byte: 0u32.wrapping_sub(8192) };
        (producer.next, producer.consumed) = (start, start);
        (consumer.next, consumer.reported) = (start, start);
        producer.memory.word(CELLS_CONSUMED).store(start.cell, Relaxed);
        producer.memory.word(BYTES_CONSUMED).store(start.byte, Relaxed);
        let mut rng = fastrand::Rng::with_seed(1);
        let mut waiting = std::collections::VecDeque::new();
        for _ in 0..100_000 {
            if rng.bool() {
                let most = if rng.bool() { 70 } else { geometry.frame_limit() };
                let frame = vec![rng.u8(..); rng.usize(..=most)];
                if producer.push(frame.len(), |room| room.copy_from_slice(&frame)) {
                    waiting.push_back(frame);
                } else {
                    assert!(!waiting.is_empty(), "an empty ring refused a frame");
                }
            } else {
                assert_eq!(pop_copy(&mut consumer), waiting.pop_front());
                consumer.report();
            }
        }
    }

    #[test]
    fn a_length_past_the_limit_is_reported_and_never_read() {
        let geometry = Geometry::new(16, 4096).unwrap();
        let (mut producer, mut consumer) = mapped(geometry);
        producer.publish(geometry.frame_limit() as u32 + 1);
        assert_eq!(consumer.pop(), Popped::Corrupt);
    }
}

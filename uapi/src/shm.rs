//! Layouts shared by ranks on one host: rings, buffer segments, and the letters that pass them.
//!
//! A ring is a header, then cells, then a data area, then shuttles. A cell is one cache line:
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..4 | stamp: the cell's position plus one, written last |
//! | 4..8 | the frame's length and any shuttle (see [`SHUTTLE_SHIFT`]), or [`LETTER_MARK`] |
//! | 8..64 | the frame, if it fits; otherwise it is in the shuttle, or next in the data area |

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The size of a cell.
pub const LINE_BYTES: usize = 64;
/// Offset of the length in a cell.
pub const CELL_LEN: usize = 4;
/// Offset of an inline frame in a cell.
pub const CELL_FRAME: usize = 8;
/// The largest frame that travels in its cell.
pub const INLINE_BYTES: usize = LINE_BYTES - CELL_FRAME;
/// A frame in the data area starts this far into a line, which aligns its payload to the next.
pub const DATA_SKEW: usize = LINE_BYTES - crate::frame::PAYLOAD_OFFSET;
/// The shuttles in one ring's memory: frame buffers that pass to whoever is sent them.
pub const SHUTTLES: u8 = 16;
/// From this bit on, a cell's length word holds 0 or one more than the number of the frame's
/// shuttle. The numbers from [`SHUTTLES`] on are those of the ring in the other direction.
pub const SHUTTLE_SHIFT: u32 = 24;
/// In place of a length: read the socket before the next frame.
pub const LETTER_MARK: u32 = u32::MAX;

/// Header word: cells that the consumer has finished with.
pub const CELLS_CONSUMED: usize = 0;
/// Header word: bytes of the data area that the consumer has finished with.
pub const BYTES_CONSUMED: usize = 4;
/// Header word: the consumer wants the doorbell rung for the next frame. Two lines from the
/// counters, as processors fetch lines in pairs.
pub const CONSUMER_ASLEEP: usize = 128;
/// Header word: the producer wants the doorbell rung when there is room.
pub const PRODUCER_ASLEEP: usize = 132;
/// Header word: the producer no longer stands by the memory it has offered.
pub const PRODUCER_LEFT: usize = 136;
/// Offset of the first cell.
pub const RING_HEADER_BYTES: usize = 256;

/// Segment word: one more than the index of the block freed last, or 0. A word for each block
/// follows at [`SEGMENT_LINKS`] and names the block freed before it in the same way.
pub const SEGMENT_FREED: usize = 0;
/// Segment word: how often a block's pages have been given back, which outdates registrations.
pub const SEGMENT_RELEASES: usize = 4;
/// Offset of a segment's per-block words.
pub const SEGMENT_LINKS: usize = 8;
/// A segment's blocks start at the first multiple of this after its words.
pub const SEGMENT_ALIGN: usize = 64 << 10;

/// [`Letter::kind`]: the first letter on a connection, with the sender's ring.
pub const LETTER_RING: u8 = 1;
/// [`Letter::kind`]: a segment of library buffers.
pub const LETTER_SEGMENT: u8 = 2;
/// [`Letter::kind`]: the file of a shared [segment](crate::segment).
pub const LETTER_FILE: u8 = 3;

/// A packet on the Unix socket between two ranks that passes a memfd. A one-byte packet is the
/// doorbell.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Letter {
    /// [`WIRE_VERSION`](crate::WIRE_VERSION).
    pub version: u8,
    /// [`LETTER_RING`], [`LETTER_SEGMENT`] or [`LETTER_FILE`].
    pub kind: u8,
    /// The sender's rank.
    pub rank: U32,
    /// The sender's incarnation.
    pub incarnation: U64,
    /// The job's id for a ring; else the segment's.
    pub id: U64,
    /// The number of cells or blocks.
    pub count: U32,
    /// The size of the data area, of one block, or of the file.
    pub bytes: U64,
}

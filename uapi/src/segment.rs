//! Shared segments: the frames between a user and an owner, and the words of locks and semaphores.
//!
//! All frames are of kind `Segment`, and so take effect in the order sent. An owner numbers each
//! peer's [`Request`]s from 0. An [`Answer`] to one also says that those before it are done.

use crate::Rank;
use crate::frame::{Lead, Location};
use crate::group::{Element, Op};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

/// The most that one rank's unanswered requests to another may [cost](cost_of).
pub const WINDOW: usize = 2 << 20;
/// The most bytes that one request moves.
pub const LONGEST_PIECE: usize = WINDOW / 4;
/// The widest element of an update.
pub const WIDEST_ELEMENT: usize = 32;
/// The most waits that one rank may have in one owner's queues.
pub const MOST_WAITS: usize = 4096;

/// A segment's file starts with this many bytes, and its data follows.
pub const HEADER_BYTES: usize = 4096;
/// Header word: not 0 once the owner has dropped the segment, or has ended.
pub const HEADER_CLOSED: usize = 0;

/// The share of the [`WINDOW`] that a request takes, if it and its answer carry `bytes` together.
#[inline]
pub fn cost_of(bytes: usize) -> usize {
    bytes + 64
}

/// What a frame is. It is the byte after the lead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Verb {
    /// A [`Request`] for an [`Opening`]. On one host, the segment's memory is passed before it.
    Open,
    /// A [`Request`] to store the payload.
    Put,
    /// A [`Request`] for `len` bytes.
    Get,
    /// A [`Request`] to update `len` bytes by the [`Update`] in `code`, with the payload's operands.
    Update,
    /// The same, answered by the bytes as they were.
    FetchUpdate,
    /// A [`Request`] for nothing but an answer.
    Flush,
    /// A [`Request`] for the [`Want`] in `unit`. A `Verdict` quotes `code`. It waits unless `len` is 0.
    Take,
    /// A [`Request`] that gives back the [`Want`] in `unit`, `code` times.
    Give,
    /// A [`Request`] to look at a word's queue, as the sender has changed the word.
    Wake,
    /// A [`Request`] to end the wait of the `Take` with this `code`.
    Cancel,
    /// A [`Request`] for `Keys`.
    AskKeys,
    /// A [`Request`] that follows the last use of keys that were `Revoked`.
    DropKeys,
    /// An [`Answer`] to the request `number`, with the next part of what it asked for.
    Answer,
    /// An [`Answer`] that ends the `Take` whose code is `number`. The payload is a rank.
    Verdict,
    /// An [`Answer`] with the [`Location`] of the segment `number`, for RDMA.
    Keys,
    /// An [`Answer`] that says that the segment `number` is gone.
    Revoked,
}

/// How a request has fared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Status {
    /// As asked.
    Done,
    /// The owner has no such segment.
    Closed,
    /// The bytes lie outside the segment.
    OutOfRange,
    /// The owner does not know the update.
    BadUpdate,
    /// The word is misaligned, or does not hold what the request takes it for.
    BadWord,
    /// The lock is the sender's, and the rank named had held it when it ended.
    Inherited,
    /// It is not to be had now, and the sender does not wait.
    Busy,
    /// The sender holds the lock itself.
    Deadlock,
    /// The rank named is gone, and the wait may have depended on it.
    Lost,
}

/// From a user to an owner.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Request {
    /// Kind and sequence number.
    pub lead: Lead,
    /// A [`Verb`].
    pub verb: u8,
    /// Not 0 if it is to be answered even if it succeeds and asks for no bytes.
    pub wants_answer: u8,
    /// An element's size, or a [`Want`].
    pub unit: u8,
    /// Zero.
    pub reserved: u8,
    /// The segment's id.
    pub segment: U64,
    /// Where in the segment.
    pub offset: U64,
    /// How many of its bytes.
    pub len: U32,
    /// As the verb says.
    pub code: U32,
}

/// From an owner to a user.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Answer {
    /// Kind and sequence number.
    pub lead: Lead,
    /// A [`Verb`].
    pub verb: u8,
    /// A [`Status`].
    pub status: u8,
    /// Zero.
    pub reserved: [u8; 2],
    /// As the verb says.
    pub number: U64,
}

/// What an opener learns of a segment.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Opening {
    /// Its length in bytes.
    pub len: U64,
    /// What the opener writes into a lock that it takes: see [`word::holder`].
    pub holder: U64,
    /// Where it lies, if it is part of a library buffer.
    pub location: Location,
}

/// What an update does to each element, as one atomic step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    /// Nothing. It has no operand.
    Read,
    /// Stores the operand.
    Replace,
    /// Stores the first of two operands, if the element has the bits of the second.
    CompareAndSwap,
    /// Overlays the operand.
    Overlay(Op, Element),
    /// Applies the operator that the job's front end knows by this number, which has 24 bits.
    Foreign(u32),
}

impl Update {
    /// Its form in a request.
    #[inline]
    pub fn code(self) -> u32 {
        match self {
            Self::Read => 0,
            Self::Replace => 1,
            Self::CompareAndSwap => 2,
            Self::Overlay(op, element) => u32::from_le_bytes([3, op as u8, element as u8, 0]),
            Self::Foreign(number) => number << 8 | 4,
        }
    }

    /// The update with this [`code`](Self::code).
    pub fn from_code(code: u32) -> Option<Self> {
        Some(match code.to_le_bytes() {
            [0, ..] => Self::Read,
            [1, ..] => Self::Replace,
            [2, ..] => Self::CompareAndSwap,
            [3, op, element, _] => Self::Overlay(Op::from_code(op)?, Element::from_code(element)?),
            [4, ..] => Self::Foreign(code >> 8),
            _ => return None,
        })
    }

    /// How many operands it takes for each element.
    #[inline]
    pub fn operands(self) -> usize {
        match self {
            Self::Read => 0,
            Self::CompareAndSwap => 2,
            _ => 1,
        }
    }
}

/// What can be taken from a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Want {
    /// A lock, alone.
    Exclusive,
    /// A lock, beside others who share it.
    Shared,
    /// One of a semaphore's permits.
    Permit,
}

/// The 64 bits of a lock or a semaphore. All zero is a free lock, and a semaphore without permits.
pub mod word {
    use super::{Rank, Want};

    /// The owner has a queue for the word. Whoever frees something sends it a `Wake`.
    pub const QUEUED: u64 = 1 << 63;
    /// The lock is shared, and the low bits count by how many.
    pub const SHARED: u64 = 1 << 62;
    /// The lock's holder has left it in the middle of things, as if it had ended.
    pub const ABANDONED: u64 = 1 << 61;
    /// The most permits of a semaphore.
    pub const MOST_PERMITS: u64 = SHARED - 1;

    /// The word of a lock that `rank` holds alone. The owner counts the processes that have had
    /// that rank, so that none passes for an earlier one.
    #[inline]
    pub fn holder(rank: Rank, process: u32) -> u64 {
        u64::from(process & 0xff_ffff) << 33 | (u64::from(rank.0) + 1)
    }

    /// The rank that holds a lock alone, if one does.
    pub fn rank_of(word: u64) -> Option<Rank> {
        let rank = (word & ((1 << 33) - 1)).checked_sub(1).filter(|_| word & SHARED == 0)?;
        u32::try_from(rank).ok().map(Rank)
    }

    /// Whether it is a lock that is shared.
    #[inline]
    pub fn is_shared(word: u64) -> bool {
        (word & !QUEUED) >> 32 == SHARED >> 32
    }

    /// The word once `holder` has taken what it wants, if that is to be had.
    #[inline]
    pub fn take(word: u64, want: Want, holder: u64) -> Option<u64> {
        match (want, word & !QUEUED) {
            (Want::Exclusive, 0) => Some(word | holder),
            (Want::Shared, 0) => Some(word | SHARED | 1),
            (Want::Shared, _) if is_shared(word) => Some(word + 1),
            (Want::Permit, 1..=MOST_PERMITS) => Some(word - 1),
            _ => None,
        }
    }

    /// The word once `holder` has given back a lock, or added `permits`, if it can. A lock that
    /// is given 0 times is abandoned.
    #[inline]
    pub fn give(word: u64, want: Want, holder: u64, permits: u32) -> Option<u64> {
        match (want, word & !QUEUED) {
            (Want::Exclusive, state) if state == holder => {
                Some(if permits == 0 { word | ABANDONED } else { word & QUEUED })
            }
            (Want::Shared, state) if state == SHARED | 1 => Some(word & QUEUED),
            (Want::Shared, state) if is_shared(word) && state != SHARED => Some(word - 1),
            (Want::Permit, state) if state <= MOST_PERMITS - u64::from(permits) => {
                Some(word + u64::from(permits))
            }
            _ => None,
        }
    }
}

const _: () = assert!(size_of::<Request>() + 2 * 8 <= crate::shm::INLINE_BYTES);
const _: () = assert!(size_of::<Answer>() == crate::frame::PAYLOAD_OFFSET);

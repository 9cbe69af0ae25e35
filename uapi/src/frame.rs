//! Frames of the messaging protocol, the same on every transport.
//!
//! A frame opens with a word that holds its kind and a 24-bit sequence number. Frames that
//! [are sequenced](Kind::is_sequenced) take effect in that order, whichever lane brought them.

use crate::{Context, Tag};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

/// Credit that a sender starts with for each peer, in bytes.
pub const CREDIT_WINDOW: u32 = 512 << 10;
/// The largest message sent on credit, without asking the receiver.
pub const EAGER_LIMIT: usize = 256 << 10;
/// Sequence numbers wrap at this mask.
pub const SEQUENCE_MASK: u32 = (1 << 24) - 1;
/// In place of a handle: the sender wants no answer.
pub const NO_HANDLE: u32 = u32::MAX;
/// Bytes before the payload of a `Short`, `More` or `Data` frame.
pub const PAYLOAD_OFFSET: usize = size_of::<Envelope>();
/// Bytes before the payload of a `Begin` frame: a cache line more, to keep the alignment.
pub const BEGIN_OFFSET: usize = PAYLOAD_OFFSET + 64;

/// The credit that a message of `len` bytes takes: its payload and the receiver's bookkeeping.
#[inline]
pub fn credit_for(len: usize) -> u32 {
    len.min(EAGER_LIMIT) as u32 + 64
}

/// What a frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Kind {
    /// An [`Envelope`] and a whole message, on credit.
    Short = 1,
    /// An [`Offer`] on credit, and from [`BEGIN_OFFSET`] the payload that `More` frames continue.
    Begin,
    /// A [`Chunk`] of the message last begun.
    More,
    /// An [`Offer`] whose payload stays with the sender until the receiver asks for it.
    Announce,
    /// An [`Offer`] that passes ownership of a library buffer. On credit if it has no handle.
    Handover,
    /// An [`Offer`] that the sender wants back, if it is still unmatched.
    Retract,
    /// A request or an answer about a shared [segment](crate::segment).
    Segment,
    /// A [`Reply`] to `Announce`: send the payload to `value`, the receiver's handle.
    Grant,
    /// A [`Chunk`] of a granted message.
    Data,
    /// A [`Reply`]: the offer was received.
    Received,
    /// A [`Reply`]: the offer was taken back unmatched.
    Retracted,
    /// A [`Reply`]: the receiver discarded the offer.
    Refused,
    /// A [`Reply`] to `Grant`: the sender's deadline passed, and no payload will come.
    Withdrawn,
    /// A [`Reply`] that returns `value` bytes of credit.
    Credit,
    /// A note of a [group](crate::group), or a part of one.
    Group,
}

impl Kind {
    /// Whether frames of this kind carry a sequence number.
    #[inline]
    pub fn is_sequenced(self) -> bool {
        self as u8 <= Kind::Segment as u8
    }
}

/// The word that opens every frame.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(transparent)]
pub struct Lead(U32);

impl Lead {
    /// A lead with the low 24 bits of `sequence`.
    #[inline]
    pub fn new(kind: Kind, sequence: u32) -> Self {
        Self(U32::new(sequence << 8 | kind as u32))
    }

    /// The kind, unless it is unknown.
    #[inline]
    pub fn kind(self) -> Option<Kind> {
        Kind::try_read_from_bytes(&[self.0.get() as u8]).ok()
    }

    /// The sequence number.
    #[inline]
    pub fn sequence(self) -> u32 {
        self.0.get() >> 8
    }
}

/// What a receive matches against.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Envelope {
    /// Kind and sequence number.
    pub lead: Lead,
    /// The message's context.
    pub context: U32,
    /// The message's tag.
    pub tag: U64,
}

impl Envelope {
    /// An envelope.
    #[inline]
    pub fn new(lead: Lead, context: Context, tag: Tag) -> Self {
        Self { lead, context: context.0.into(), tag: tag.0.into() }
    }
}

/// Where a receiver on the same host, or with RDMA, finds a payload. All zero: nowhere.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(C)]
pub struct Location {
    /// A shared segment's id, or 0 for the sender's address space. Over RDMA, the
    /// [keys](crate::verbs::Keys).
    pub segment: U64,
    /// The offset in that segment or address space.
    pub offset: U64,
}

/// A message whose payload is not in the frame.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Offer {
    /// What a receive matches against.
    pub envelope: Envelope,
    /// The payload's length in bytes.
    pub len: U64,
    /// Where the payload can be read directly.
    pub location: Location,
    /// The sender's name for the message, quoted in the reply, or [`NO_HANDLE`].
    pub handle: U32,
}

/// The header of a piece of payload.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Chunk {
    /// Kind and, for `More`, sequence number.
    pub lead: Lead,
    /// For `Data`, the receiver's handle.
    pub handle: U32,
    /// Where in the message the piece belongs.
    pub offset: U64,
}

/// An answer to an offer or a grant, or returned credit.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Reply {
    /// The kind.
    pub lead: Lead,
    /// The handle that the frame's receiver chose.
    pub handle: U32,
    /// As the kind says.
    pub value: U32,
}

impl Reply {
    /// A reply.
    pub fn new(kind: Kind, handle: u32, value: u32) -> Self {
        Self { lead: Lead::new(kind, 0), handle: handle.into(), value: value.into() }
    }
}

const _: () = assert!(size_of::<Chunk>() == PAYLOAD_OFFSET);
const _: () = assert!(size_of::<Offer>() <= crate::shm::INLINE_BYTES);

//! The datagram that carries frames between hosts.
//!
//! A packet is a [`Header`], which is authenticated but readable, a body, which is sealed, and a
//! trailer: the seal's tag, or a CRC. The body is zero or more records, then the selective
//! acknowledgement. A record is a 64-bit length and a frame, padded to 8 bytes.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The most segments that a sender has unacknowledged with one peer.
pub const WINDOW: usize = 256;
/// The most words in a selective acknowledgement. Bit `i` says that segment `ack + i` arrived.
pub const SACK_WORDS: usize = WINDOW / 64;
/// The size of a [`Header`].
pub const HEADER_BYTES: usize = size_of::<Header>();
/// The trailer of a sealed packet.
pub const TAG_BYTES: usize = 16;
/// The trailer of an unsealed packet.
pub const CRC_BYTES: usize = 4;
/// The most bytes of a packet that are not records.
pub const OVERHEAD_BYTES: usize = HEADER_BYTES + SACK_WORDS * 8 + TAG_BYTES;
/// The length field of a record.
pub const RECORD_PREFIX: usize = 8;
/// The smallest datagram that a link must carry: what fits IPv4's 576 bytes.
pub const MIN_DATAGRAM: usize = 548;
/// The largest datagram: what fits a 9000-byte MTU.
pub const MAX_DATAGRAM: usize = 8972;

/// [`Header::flags`]: the number of words of selective acknowledgement.
pub const SACK_MASK: u8 = 0b111;
/// [`Header::flags`]: the sender is waiting, so acknowledge without delay.
pub const ACK_NOW: u8 = 1 << 3;
/// [`Header::flags`]: the sender has met silence, so answer by the way that this packet came.
pub const PROBE: u8 = 1 << 4;

/// The opening of every packet.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    /// [`WIRE_VERSION`](crate::WIRE_VERSION).
    pub version: u8,
    /// [`SACK_MASK`], [`ACK_NOW`] and [`PROBE`].
    pub flags: u8,
    /// The low bytes of the job's id.
    pub job: [u8; 6],
    /// The sending rank.
    pub source: U32,
    /// The receiving rank.
    pub destination: U32,
    /// Counts every packet to this peer, retransmissions too. It is the nonce.
    pub number: U64,
    /// The segment that the records make up, if there are any.
    pub segment: U32,
    /// Every segment before this one has arrived.
    pub ack: U32,
}

/// The part of a job's id that packets carry.
#[inline]
pub fn job_on_wire(job: u64) -> [u8; 6] {
    let [low @ .., _, _] = job.to_le_bytes();
    low
}

/// The room that a frame of `len` bytes takes in a body.
#[inline]
pub fn record_bytes(len: usize) -> usize {
    RECORD_PREFIX + len.next_multiple_of(8)
}

/// Splits the first frame from `records`, unless its length overruns them.
#[inline]
pub fn split_record(records: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = U64::read_from_prefix(records).ok()?;
    let frame = rest.get(..usize::try_from(len.get()).ok()?)?;
    Some((frame, rest.get(frame.len().next_multiple_of(8)..)?))
}

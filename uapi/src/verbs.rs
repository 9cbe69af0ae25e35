//! How ranks find and talk to each other over RDMA.
//!
//! A rank's card lists its [ports](RdmaPort). [`Letter`]s, on the sealed network lanes, set up the
//! queue pairs. A packet on a queue pair is a body and then a [`Trailer`]. The body of
//! [`Content::Frames`] is records, as in a [datagram](crate::packet).

use serde::{Deserialize, Serialize};
use std::net::Ipv6Addr;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

/// The largest packet, which is the size of a receive buffer.
pub const PACKET_BYTES: usize = 8 << 10;
/// The size of a [`Trailer`].
pub const TRAILER_BYTES: usize = size_of::<Trailer>();
/// The most packets of frames that a sender has out, and that its peer has not consumed.
pub const WINDOW: u16 = 32;
/// A ring has [`WINDOW`] slots of this size. Packet `n` ends where slot `n % WINDOW` ends.
pub const SLOT_BYTES: usize = 512;
/// The most pairs of ports that join two ranks.
pub const RAILS: usize = 2;
/// The most ports on a card.
pub const MOST_PORTS: usize = 4;
/// The most addresses of one port.
pub const MOST_GIDS: usize = 8;
/// Opens a network frame that holds a [`Letter`] as a [control message](crate::control). No frame of
/// the [protocol](crate::frame) starts with a zero.
pub const LETTER_MARK: [u8; 8] = *b"\0verbs\0\0";

/// An active port of an RDMA device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RdmaPort {
    /// The device's name and the port's number, as in `mlx5_0:1`.
    pub name: String,
    /// Its InfiniBand addresses, or `None` for RoCE v2.
    pub infiniband: Option<Subnet>,
    /// Its GIDs. Those of RoCE v2 are IP addresses, with IPv4 mapped.
    pub gids: Vec<Ipv6Addr>,
    /// The partition key, whose top bit means full membership.
    pub partition: u16,
    /// The largest path MTU that it takes, in bytes.
    pub mtu: u16,
}

/// A port's place in an InfiniBand subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subnet {
    /// The port's local identifier.
    pub lid: u16,
    /// That of the subnet manager.
    pub manager: u16,
    /// Whether the port takes only packets with a global route header.
    pub needs_route: bool,
}

/// One end of a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueAddress {
    /// The queue pair's number.
    pub number: u32,
    /// The sequence number of the first packet that it sends.
    pub first_packet: u32,
    /// The most reads that it serves at a time.
    pub reads_served: u8,
}

/// What ranks tell each other apart from their queue pairs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Letter {
    /// The sender's end of the rail with this index, or why it has none. Either side may be first.
    Offer(u8, Result<QueueAddress, String>),
    /// The sender has connected that end, which now answers, or why it could not.
    Ready(u8, Result<(), String>),
    /// Why the sender has given up. It is answered in kind.
    Failed(String),
}

/// What a packet holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Content {
    /// Records. Only these packets are numbered, take credit, or go into a ring.
    Frames = 1,
    /// Nothing but the trailer's credit.
    Credit,
    /// A [`RingAddress`], to which short packets may be written from now on.
    OpenRing,
    /// Nothing: stop writing to the ring.
    CloseRing,
    /// Nothing: no later packet is written to the ring.
    RingClosed,
}

/// The end of every packet.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Trailer {
    /// The packets of frames sent before this one.
    pub sequence: U16,
    /// The packets of frames that the sender has consumed.
    pub consumed: U16,
    /// The length of the body.
    pub len: U16,
    /// Zero.
    pub reserved: u8,
    /// A [`Content`]. It is the last byte, and never 0, so in a ring it shows the packet whole.
    pub content: u8,
}

impl Trailer {
    /// The content, unless it is unknown.
    #[inline]
    pub fn content(self) -> Option<Content> {
        Content::try_read_from_bytes(&[self.content]).ok()
    }
}

/// Where a ring is.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct RingAddress {
    /// Its first byte.
    pub address: U64,
    /// The key that opens it, on the rail by which the writer sends.
    pub key: U32,
    /// Zero.
    pub reserved: U32,
}

/// The keys of an offered buffer, one for each rail or else 0, as [`Location::segment`] holds them.
///
/// [`Location::segment`]: crate::frame::Location::segment
pub type Keys = [U32; RAILS];

/// What a rank has asked of its RDMA devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RdmaCounters {
    /// Calls that posted to a send queue, each of one or more work requests.
    pub posts: u64,
    /// Work requests in those.
    pub requests: u64,
    /// Those that asked for a completion.
    pub signalled: u64,
    /// Those that carried their packet inline.
    pub inline: u64,
    /// Those that wrote a packet into a ring.
    pub ring_writes: u64,
    /// Payload read straight from peers' buffers and segments.
    pub bytes_read: u64,
    /// Payload written straight into peers' segments.
    pub bytes_written: u64,
    /// Memory regions registered, after start-up.
    pub registrations: u64,
    /// Rails that have failed.
    pub rails_failed: u64,
}

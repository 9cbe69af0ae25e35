//! What crosses a TCP connection between two ranks.
//!
//! The caller sends a [`Hello`], and the callee answers with one, or with [`VACANT`]. On a tether
//! only single bytes follow: [`PING`] from the caller, which the callee echoes. On a data
//! connection each side then sends parcels: a [`Header`], a sealed body of
//! [records](crate::packet), and the seal's tag. Unsealed parcels have no trailer.
//!
//! A gateway reads the hello, calls the next machine, and from then on passes bytes both ways. A
//! *conduit* ends at the gateway: after its hello, which gets no answer, each side sends
//! [datagrams](crate::packet), each after its 16-bit length.

use crate::packet::{HEADER_BYTES, TAG_BYTES};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The largest body of a parcel.
pub const MAX_BODY: usize = 256 << 10;
/// The most parcels that a sender has unacknowledged with one peer.
pub const WINDOW: usize = 64;
/// A [`Hello`] and its tag. Hellos are authenticated even where sealing is off.
pub const HELLO_BYTES: usize = HEADER_BYTES + TAG_BYTES;
/// In place of an answer: the endpoint called is not at this port.
pub const VACANT: u8 = 0;
/// From the last gateway on a tether: the callee's host has accepted the call.
pub const THROUGH: u8 = 1;
/// Asks a tether's callee to show that it runs.
pub const PING: u8 = 0xff;

/// [`Hello::purpose`]: the connection carries parcels.
pub const FOR_DATA: u8 = 1;
/// [`Hello::purpose`]: the connection stays idle, so that the kernels' keepalives show life.
pub const FOR_TETHER: u8 = 2;
/// [`Hello::purpose`]: a conduit from a rank. The callee is a machine, and the incarnation the caller's.
pub const FOR_CONDUIT: u8 = 3;
/// [`Hello::purpose`]: a conduit between gateways. Caller and callee are machines.
pub const FOR_TRUNK: u8 = 4;

/// [`Header::flags`]: the sender's window is filling, so acknowledge without delay.
pub const ACK_NOW: u8 = 1;
/// [`Header::flags`]: each record is a [datagram](crate::packet) that UDP could not deliver.
pub const TUNNELLED: u8 = 2;

/// The opening of a connection, and its answer.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Hello {
    /// [`WIRE_VERSION`](crate::WIRE_VERSION).
    pub version: u8,
    /// [`FOR_DATA`], [`FOR_TETHER`], [`FOR_CONDUIT`] or [`FOR_TRUNK`].
    pub purpose: u8,
    /// The low bytes of the job's id.
    pub job: [u8; 6],
    /// The calling rank.
    pub caller: U32,
    /// The rank called.
    pub callee: U32,
    /// The incarnation called.
    pub incarnation: U64,
    /// Counts the caller's calls to this peer. It is the nonce.
    pub number: U64,
}

/// The opening of a parcel.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    /// [`ACK_NOW`] and [`TUNNELLED`].
    pub flags: u8,
    /// Zero.
    pub reserved: [u8; 11],
    /// The body's length, a multiple of 8. A parcel with none is only an acknowledgement.
    pub len: U32,
    /// Counts the parcels sealed for this peer, on all connections. It is the nonce.
    pub number: U64,
    /// The body's place in the order of bodies.
    pub segment: U32,
    /// Every segment before this one has arrived.
    pub ack: U32,
}

const _: () = assert!(size_of::<Hello>() == HEADER_BYTES && size_of::<Header>() == HEADER_BYTES);

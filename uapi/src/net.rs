//! How a rank is reached over the network, and the terms on which it holds a NIC queue.

use crate::verbs::RdmaPort;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

/// A way for messages to travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Driver {
    /// Shared memory.
    #[default]
    Shm,
    /// AF_XDP.
    Xdp,
    /// A UDP socket.
    Udp,
    /// TCP connections.
    Tcp,
    /// RDMA, on InfiniBand or RoCE v2.
    Verbs,
}

impl std::fmt::Display for Driver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Shm => "shm",
            Self::Xdp => "xdp",
            Self::Udp => "udp",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
        })
    }
}

/// One of a host's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostAddress {
    /// The address.
    pub ip: IpAddr,
    /// The largest datagram that the rank takes there.
    pub datagram_limit: u16,
}

/// How to reach a rank over the network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetCard {
    /// Its host's name, for messages.
    pub host: String,
    /// Its addresses, the preferred one first.
    pub addresses: Vec<HostAddress>,
    /// Its port, for UDP and TCP alike.
    pub port: u16,
    /// Whether it seals what it sends.
    pub sealed: bool,
    /// Whether it takes frames in datagrams.
    pub has_datagrams: bool,
    /// Whether it takes frames on TCP.
    pub has_streams: bool,
    /// Whether its port may be redirected to AF_XDP, which loses a segmentation offload's batch.
    pub may_bypass: bool,
    /// Whether it talks to the ranks of its own host over the network too.
    pub is_for_neighbours: bool,
    /// The RDMA ports that it has opened, the preferred one first.
    pub rdma_ports: Vec<RdmaPort>,
}

/// How far AF_XDP reaches into an interface's driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum XdpMode {
    /// The kernel runs the program after the driver. It works anywhere and resets nothing.
    #[default]
    Generic,
    /// The driver runs the program.
    Native,
    /// As `Native`, and the NIC reads and writes the socket's own frames.
    ZeroCopy,
}

impl std::fmt::Display for XdpMode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Generic => "generic",
            Self::Native => "native",
            Self::ZeroCopy => "zero-copy",
        })
    }
}

/// What comes with a bound AF_XDP socket and its frame memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueTerms {
    /// The interface's name.
    pub interface: String,
    /// The queue's number.
    pub queue: u32,
    /// The size of a frame.
    pub frame_bytes: u32,
    /// The mode in effect.
    pub mode: XdpMode,
    /// Whether the holder drives the queue by system calls, in place of interrupts.
    pub is_busy_polled: bool,
    /// Whether the NIC steers the port's packets to this queue.
    pub is_steered: bool,
    /// Each thing that the operator asked for and the interface refused, with the reason.
    pub shortfalls: Vec<String>,
}

/// What a rank knows of its network lanes to one peer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneReport {
    /// The driver that carries short messages.
    pub driver: Driver,
    /// The peer's address that datagrams go to, once one is chosen.
    pub address: Option<IpAddr>,
    /// The gateways of the route that short messages take. None inside one network.
    pub gateways: Vec<String>,
    /// Datagrams sent.
    pub packets_sent: u64,
    /// Authentic datagrams received.
    pub packets_received: u64,
    /// Segments sent again, in datagrams or on another connection.
    pub retransmits: u64,
    /// The datagrams' smoothed round trip, or 0 if not measured.
    pub round_trip_ns: u64,
    /// Each open TCP connection: the peer's address, and the bytes sent there.
    pub streams: Vec<(IpAddr, u64)>,
    /// Each working RDMA rail: this side's port, and the payload read through it.
    pub rails: Vec<(String, u64)>,
}

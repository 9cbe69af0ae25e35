//! The kernel-bypass link: UDP packets written to and read from an interface's queue.
//!
//! A [`Broker`], which needs privilege, binds a queue. The rank that adopts it needs none.

mod broker;
mod headers;
mod program;
mod ring;
mod socket;
mod steering;

pub use broker::{Broker, Grant, Lease, Options};
#[doc(hidden)]
pub use headers::split;

use crate::net::{Interface, Netlink, Way};
use crate::{Doing, Nanos};
use headers::{Station, Template};
use socket::Socket;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use unisono_uapi::Rank;
use unisono_uapi::net::QueueTerms;

/// The largest datagram that fits the largest frame.
pub const DATAGRAM_LIMIT: usize = socket::LARGEST_PACKET - headers::IPV6_BYTES;
const ETHERNET_BYTES: usize = 14;
const FIRST_RETRY: Nanos = 20_000;
const LONGEST_RETRY: Nanos = 1_000_000_000;

/// Why this process could never be a [`Broker`], if that is plain without touching an interface.
pub fn probe() -> io::Result<()> {
    socket::open().map(drop)
}

#[derive(Clone, Debug)]
enum Path {
    /// The next hop's address is not known. The UDP socket serves, which makes the kernel ask.
    Unresolved {
        retry_at: Nanos,
        pause: Nanos,
    },
    Direct(Box<(SocketAddr, Template)>),
}

const UNRESOLVED: Path = Path::Unresolved { retry_at: 0, pause: FIRST_RETRY };

/// A queue of an interface, and the packets for one UDP port that arrive on it.
#[derive(Debug)]
pub(crate) struct Queue {
    socket: Socket,
    paths: Vec<Path>,
    /// The largest Ethernet frame that both the interface and the socket take.
    packet_limit: usize,
    interface: Interface,
    port: u16,
    netlink: Netlink,
    terms: QueueTerms,
}

impl Queue {
    /// Takes over a queue granted for `port`, in a job of `ranks`.
    pub fn adopt(grant: Grant, port: u16, ranks: usize) -> io::Result<Self> {
        let Grant { socket, frames, terms } = grant;
        let netlink = Netlink::open()?;
        let interface = netlink.interface(&terms.interface).doing(&terms.interface)?;
        let socket = Socket::adopt(socket, frames.as_fd(), &terms)
            .doing("mapping the AF_XDP socket, which needs Linux 6.4 or later")?;
        let packet_limit = socket.packet_limit().min(interface.mtu + ETHERNET_BYTES);
        Ok(Self {
            socket,
            paths: vec![UNRESOLVED; ranks],
            packet_limit,
            interface,
            port,
            netlink,
            terms,
        })
    }

    pub fn grow(&mut self, ranks: usize) {
        self.paths.resize(ranks, UNRESOLVED);
    }

    pub fn terms(&self) -> &QueueTerms {
        &self.terms
    }

    /// Whether datagrams of `len` bytes that go `way` can leave through this queue.
    #[inline]
    pub fn serves(&self, way: &Way, len: usize) -> bool {
        way.interface == self.interface.index
            && headers::bytes_for(way.address.ip()) + len <= self.packet_limit
    }

    /// Whether a datagram for `peer` can be [sent](Self::send) now.
    #[inline]
    pub fn reaches(&mut self, peer: Rank, way: &Way, len: usize) -> bool {
        self.serves(way, len)
            && (matches!(&self.paths[peer.index()], Path::Direct(it) if it.0 == way.address)
                || self.resolve(peer, way.address))
    }

    #[cold]
    fn resolve(&mut self, peer: Rank, address: SocketAddr) -> bool {
        let now = crate::now();
        let pause = match self.paths[peer.index()] {
            Path::Unresolved { retry_at, .. } if now < retry_at => return false,
            Path::Unresolved { pause, .. } => pause,
            Path::Direct(_) => FIRST_RETRY,
        };
        let template = self.template_for(address);
        let is_resolved = template.is_some();
        self.paths[peer.index()] = match template {
            Some(template) => Path::Direct(Box::new((address, template))),
            None => {
                Path::Unresolved { retry_at: now + pause, pause: (pause * 2).min(LONGEST_RETRY) }
            }
        };
        is_resolved
    }

    fn template_for(&self, address: SocketAddr) -> Option<Template> {
        let route =
            self.netlink.route(address.ip()).filter(|it| it.interface == self.interface.index)?;
        let mac = self.netlink.neighbour(route.interface, route.gateway.unwrap_or(address.ip()))?;
        let own = Station { mac: self.interface.mac?, address: (route.source?, self.port).into() };
        Template::new(own, Station { mac, address })
    }

    /// Leaves the next packets for `peer` to the kernel, which checks a stale neighbour.
    pub fn doubt(&mut self, peer: Rank) {
        self.paths[peer.index()] =
            Path::Unresolved { retry_at: crate::now() + FIRST_RETRY, pause: FIRST_RETRY };
    }

    /// Lends `len` bytes for a datagram to a peer that the queue [reaches](Self::reaches).
    #[inline]
    pub fn send(&mut self, peer: Rank, len: usize, fill: impl FnOnce(&mut [u8])) {
        if let Path::Direct(direct) = &mut self.paths[peer.index()] {
            let template = &mut direct.1;
            self.socket.send(template.bytes() + len, |packet| template.write(packet, fill));
        }
    }

    /// Rings the doorbell.
    #[inline]
    pub fn flush(&mut self) {
        self.socket.flush();
    }

    /// Shows `read` the next datagram and its source.
    #[inline]
    pub fn recv<R>(&mut self, read: impl FnOnce(IpAddr, &[u8]) -> R) -> Option<R> {
        self.socket.recv(|packet| {
            let (source, datagram) = split(packet).unwrap_or((Ipv4Addr::UNSPECIFIED.into(), &[]));
            read(source, datagram)
        })
    }

    /// Keeps the descriptor from being readable on account of datagrams already taken.
    pub fn arm(&mut self) {
        self.socket.refill();
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.fd()
    }
}

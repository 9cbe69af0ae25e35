//! The kernel-bypass link: UDP packets written to and read from an interface's queue.

mod headers;
mod program;
mod ring;
mod socket;

use crate::Nanos;
use crate::net::{Interface, Netlink};
use headers::{Station, Template};
use program::Redirect;
use socket::Socket;
use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, RawFd};
use unisono_uapi::Rank;

/// The largest datagram that fits a frame.
pub const DATAGRAM_LIMIT: usize = socket::PACKET_LIMIT - headers::BYTES;
/// Generic attach receives here on a veth. Packets on other queues reach the UDP socket.
const QUEUE: u32 = 0;
const FIRST_RETRY: Nanos = 20_000;
const LONGEST_RETRY: Nanos = 1_000_000_000;

#[derive(Clone, Debug)]
enum Path {
    /// The next hop's address is not known. The UDP socket serves, which makes the kernel ask.
    Unresolved {
        retry_at: Nanos,
        pause: Nanos,
    },
    Direct(Template),
    /// The route leaves by another interface.
    Elsewhere,
}

const UNRESOLVED: Path = Path::Unresolved { retry_at: 0, pause: FIRST_RETRY };

/// A queue of an interface, and the packets for one UDP port that arrive on it.
#[derive(Debug)]
pub struct Queue {
    socket: Socket,
    paths: Vec<Path>,
    station: Station,
    interface: u32,
    netlink: Netlink,
    _redirect: Redirect,
}

impl Queue {
    /// Takes the packets for `port`, which the caller must hold as a UDP socket.
    pub fn open(interface: &Interface, port: u16, ranks: usize) -> io::Result<Self> {
        let mac = interface.mac.ok_or_else(|| io::Error::other("it is not an Ethernet device"))?;
        let address = SocketAddrV4::new(interface.ip, port);
        let redirect = Redirect::attach(interface.index, address)?;
        let socket = Socket::open(interface.index, QUEUE)?;
        redirect.serve(QUEUE, socket.fd())?;
        Ok(Self {
            socket,
            paths: vec![UNRESOLVED; ranks],
            station: Station { mac, address },
            interface: interface.index,
            netlink: Netlink::open()?,
            _redirect: redirect,
        })
    }

    /// Whether `peer`, at `address`, can be sent to through this queue.
    #[inline]
    pub fn reaches(&mut self, peer: Rank, address: SocketAddrV4) -> bool {
        if let Path::Unresolved { retry_at, pause } = self.paths[peer.index()] {
            self.resolve(peer, address, retry_at, pause);
        }
        matches!(self.paths[peer.index()], Path::Direct(_))
    }

    /// Whether `peer`'s route is known to leave by another interface.
    pub fn misses(&self, peer: Rank) -> bool {
        matches!(self.paths[peer.index()], Path::Elsewhere)
    }

    #[cold]
    fn resolve(&mut self, peer: Rank, address: SocketAddrV4, retry_at: Nanos, pause: Nanos) {
        let now = crate::now();
        if now < retry_at {
            return;
        }
        let route = self.netlink.route(*address.ip());
        self.paths[peer.index()] = if route.is_some_and(|route| route.interface != self.interface) {
            Path::Elsewhere
        } else {
            let next_hop = route.map(|route| route.gateway.unwrap_or(*address.ip()));
            match next_hop.and_then(|ip| self.netlink.neighbour(self.interface, ip)) {
                Some(mac) => Path::Direct(Template::new(self.station, Station { mac, address })),
                None => Path::Unresolved {
                    retry_at: now + pause,
                    pause: (pause * 2).min(LONGEST_RETRY),
                },
            }
        };
    }

    /// Leaves the next packets for `peer` to the kernel, which checks a stale neighbour.
    pub fn doubt(&mut self, peer: Rank) {
        self.paths[peer.index()] =
            Path::Unresolved { retry_at: crate::now() + FIRST_RETRY, pause: FIRST_RETRY };
    }

    /// Lends `len` bytes for a datagram to a peer that the queue [reaches](Self::reaches).
    #[inline]
    pub fn send(&mut self, peer: Rank, len: usize, fill: impl FnOnce(&mut [u8])) {
        if let Path::Direct(template) = &mut self.paths[peer.index()] {
            self.socket.send(headers::BYTES + len, |packet| fill(template.write(packet)));
        }
    }

    /// Rings the doorbell.
    #[inline]
    pub fn flush(&mut self) {
        self.socket.flush();
    }

    /// Shows `read` the next datagram.
    #[inline]
    pub fn recv<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        self.socket.recv(|packet| read(headers::payload(packet)))
    }

    /// Keeps the descriptor from being readable on account of datagrams already taken.
    pub fn arm(&mut self) {
        self.socket.refill();
    }

    /// The descriptor that turns readable when a datagram arrives.
    pub fn descriptor(&self) -> RawFd {
        self.socket.fd().as_raw_fd()
    }
}

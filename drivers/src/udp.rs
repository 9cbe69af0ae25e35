//! The link that needs no privilege: a plain UDP socket.

use crate::{Doing, Link};
use rustix::net::{
    self, MMsgHdr, RecvFlags, SendAncillaryBuffer, SendFlags, SocketAddrAny, sockopt,
};
use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::{AsRawFd, RawFd};
use unisono_uapi::Rank;
use unisono_uapi::packet::{MAX_DATAGRAM, MIN_DATAGRAM};

const SEND_BATCH: usize = 16;
/// Enough for several peers' full windows. The kernel caps it at `net.core.rmem_max`.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// Where a peer's datagrams go.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    /// Its address and port.
    pub address: SocketAddrV4,
    /// The largest datagram that both ends take.
    pub datagram_limit: usize,
}

/// A UDP socket and the peers that it reaches.
#[derive(Debug)]
pub struct UdpLink {
    socket: UdpSocket,
    destinations: Vec<Option<Destination>>,
    /// Datagrams waiting for the flush, one every [`MAX_DATAGRAM`] bytes.
    outgoing: Box<[u8]>,
    queued: Vec<(SocketAddrV4, usize)>,
    incoming: Box<[u8]>,
}

impl UdpLink {
    /// Binds a free port at `ip`.
    pub fn bind(ip: Ipv4Addr) -> io::Result<Self> {
        let socket = UdpSocket::bind((ip, 0)).doing("opening a UDP socket")?;
        socket.set_nonblocking(true)?;
        sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
        sockopt::set_socket_recv_buffer_size_force(&socket, SOCKET_BUFFER_BYTES)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, SOCKET_BUFFER_BYTES))?;
        // A narrower hop on the way then costs fragments, not the packet.
        sockopt::set_ip_mtu_discover(&socket, sockopt::Ipv4PathMtuDiscovery::DONT)?;
        Ok(Self {
            socket,
            destinations: Vec::new(),
            outgoing: vec![0; SEND_BATCH * MAX_DATAGRAM].into(),
            queued: Vec::with_capacity(SEND_BATCH),
            incoming: vec![0; MAX_DATAGRAM + 1].into(),
        })
    }

    /// The port.
    pub fn port(&self) -> io::Result<u16> {
        Ok(self.socket.local_addr()?.port())
    }

    /// Says where `peer` is.
    pub fn add_peer(&mut self, peer: Rank, destination: Destination) {
        if self.destinations.len() <= peer.index() {
            self.destinations.resize(peer.index() + 1, None);
        }
        self.destinations[peer.index()] = Some(destination);
    }

    /// Where `peer` is, if it was added.
    #[inline]
    pub fn destination(&self, peer: Rank) -> Option<&Destination> {
        self.destinations.get(peer.index())?.as_ref()
    }

    /// Takes the next datagram from the socket, and returns its length.
    #[inline]
    pub(crate) fn fetch(&mut self) -> Option<usize> {
        net::recv(&self.socket, &mut self.incoming[..], RecvFlags::empty()).ok().map(|(len, _)| len)
    }

    /// The datagram last fetched.
    #[inline]
    pub(crate) fn fetched(&self, len: usize) -> &[u8] {
        &self.incoming[..len]
    }

    fn send_batch(&self) {
        let count = self.queued.len();
        let entry = |i: usize| (i % count, self.queued[i % count]);
        let addresses: [SocketAddrAny; SEND_BATCH] = std::array::from_fn(|i| entry(i).1.0.into());
        let payloads: [[IoSlice<'_>; 1]; SEND_BATCH] = std::array::from_fn(|i| {
            let (slot, (_, len)) = entry(i);
            [IoSlice::new(&self.outgoing[slot * MAX_DATAGRAM..][..len])]
        });
        let mut controls: [SendAncillaryBuffer<'_, '_, '_>; SEND_BATCH] = Default::default();
        let mut index = 0..;
        let mut messages = controls.each_mut().map(|control| {
            let i = index.next().unwrap_or(0);
            MMsgHdr::new_with_addr(&addresses[i], &payloads[i], control)
        });
        let mut done = 0;
        while done < count {
            // The kernel stops at a datagram that it refuses. That one is lost, as any may be.
            let sent = net::sendmmsg(&self.socket, &mut messages[done..count], SendFlags::empty());
            done += sent.unwrap_or(1).max(1);
        }
    }
}

impl Link for UdpLink {
    #[inline]
    fn datagram_limit(&self, peer: Rank) -> usize {
        self.destination(peer).map_or(MIN_DATAGRAM, |destination| destination.datagram_limit)
    }

    #[inline]
    fn send(&mut self, peer: Rank, len: usize, fill: impl FnOnce(&mut [u8])) {
        let Some(&Destination { address, .. }) = self.destination(peer) else { return };
        fill(&mut self.outgoing[self.queued.len() * MAX_DATAGRAM..][..MAX_DATAGRAM][..len]);
        self.queued.push((address, len));
        if self.queued.len() == SEND_BATCH {
            self.flush();
        }
    }

    #[inline]
    fn flush(&mut self) {
        match self.queued[..] {
            [] => return,
            // A datagram that the kernel refuses is lost, as any may be.
            [(address, len)] => {
                let _ =
                    net::sendto(&self.socket, &self.outgoing[..len], SendFlags::empty(), &address);
            }
            _ => self.send_batch(),
        }
        self.queued.clear();
    }

    #[inline]
    fn recv<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        self.fetch().map(|len| read(self.fetched(len)))
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.socket.as_raw_fd()]
    }
}

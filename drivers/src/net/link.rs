//! An endpoint's link to other hosts: a UDP socket, with an AF_XDP queue in front where it has one.

use crate::Link;
use crate::udp::UdpLink;
use crate::xdp::Queue;
use std::os::fd::RawFd;
use unisono_uapi::Rank;

/// Empty polls for which the socket is still read after it last held a datagram.
const SOCKET_WARMTH: u32 = 256;

/// The link. A datagram that misses the queue reaches the socket: slower, but not lost.
#[derive(Debug)]
pub struct NetLink {
    udp: UdpLink,
    queue: Option<Queue>,
    /// Polls that still include the socket. It costs a system call, so it is skipped while cold.
    socket_polls: u32,
    bypassed: u64,
}

impl NetLink {
    pub(super) fn new(udp: UdpLink, queue: Option<Queue>) -> Self {
        Self { udp, queue, socket_polls: 0, bypassed: 0 }
    }

    /// Whether datagrams for `peer` leave through AF_XDP, once its address is resolved.
    pub fn bypasses_kernel(&self, peer: Rank) -> bool {
        self.queue.as_ref().is_some_and(|queue| !queue.misses(peer))
    }

    /// The datagrams received through AF_XDP.
    pub fn bypassed(&self) -> u64 {
        self.bypassed
    }
}

impl Link for NetLink {
    #[inline]
    fn datagram_limit(&self, peer: Rank) -> usize {
        self.udp.datagram_limit(peer)
    }

    #[inline]
    fn send(&mut self, peer: Rank, len: usize, fill: impl FnOnce(&mut [u8])) {
        if let (Some(queue), Some(destination)) = (&mut self.queue, self.udp.destination(peer))
            && queue.reaches(peer, destination.address)
        {
            queue.send(peer, len, fill);
        } else {
            self.udp.send(peer, len, fill);
        }
    }

    #[inline]
    fn flush(&mut self) {
        if let Some(queue) = &mut self.queue {
            queue.flush();
        }
        self.udp.flush();
    }

    #[inline]
    fn recv<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let Some(queue) = &mut self.queue else { return self.udp.recv(read) };
        if self.socket_polls > 0 {
            self.socket_polls -= 1;
            if let Some(len) = self.udp.fetch() {
                self.socket_polls = SOCKET_WARMTH;
                return Some(read(self.udp.fetched(len)));
            }
        }
        queue.recv(read).inspect(|_| self.bypassed += 1)
    }

    fn attend(&mut self) {
        self.socket_polls = self.socket_polls.max(1);
        self.flush();
    }

    fn doubt(&mut self, peer: Rank) {
        if let Some(queue) = &mut self.queue {
            queue.doubt(peer);
        }
    }

    fn arm(&mut self) {
        if let Some(queue) = &mut self.queue {
            queue.arm();
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        let mut descriptors = self.udp.descriptors();
        descriptors.extend(self.queue.as_ref().map(Queue::descriptor));
        descriptors
    }
}

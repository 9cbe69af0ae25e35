//! An AF_XDP socket: its frame memory (UMEM) and its four rings.

use super::ring::{Layout, Ring};
use crate::Doing;
use crate::memory::{Mapping, Memory};
use rustix::io::Errno;
use rustix::net::xdp::*;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const FRAME_BYTES: usize = 2048;
/// The kernel keeps this much free before a received packet.
const KERNEL_HEADROOM: usize = 256;
/// The largest Ethernet frame.
pub const PACKET_LIMIT: usize = FRAME_BYTES - KERNEL_HEADROOM;
const RX_FRAMES: u32 = 1024;
const TX_FRAMES: u32 = 256;
/// Received frames go back to the kernel this many at a time.
const REFILL_BATCH: u32 = 32;
/// A packet with a short message.
const LIKELY_BYTES: usize = 128;
/// A queue stays busy for tens of milliseconds after its last socket closed.
const BIND_PATIENCE: Duration = Duration::from_secs(2);

/// `struct xdp_desc`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Descriptor {
    address: u64,
    len: u32,
    options: u32,
}

/// A socket bound to one queue of an interface, in copy mode.
#[derive(Debug)]
pub struct Socket {
    rx: Ring<Mapping, Descriptor>,
    tx: Ring<Mapping, Descriptor>,
    fill: Ring<Mapping, u64>,
    completion: Ring<Mapping, u64>,
    umem: Mapping,
    free_tx: Vec<u64>,
    /// Frames received since the last refill.
    unreturned: u32,
    /// Where the next packet probably lies.
    likely_next: usize,
    has_unsent: bool,
    fd: OwnedFd,
}

fn map_ring<T: FromBytes + IntoBytes + Immutable>(
    socket: &OwnedFd,
    page: u64,
    offsets: XdpRingOffset,
    capacity: u32,
) -> io::Result<Ring<Mapping, T>> {
    let [producer, consumer, entries] =
        [offsets.producer, offsets.consumer, offsets.desc].map(|at| at as usize);
    let memory = Mapping::of_device(socket, page, entries + capacity as usize * size_of::<T>())?;
    // SAFETY: the kernel gave the layout, the mapping covers it, and the kernel is the other end.
    Ok(unsafe { Ring::new(memory, Layout { producer, consumer, entries, capacity }) })
}

impl Socket {
    /// Opens a socket on `queue` of an interface.
    pub fn open(interface: u32, queue: u32) -> io::Result<Self> {
        let fd = net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)
            .doing("opening an AF_XDP socket, which needs CAP_NET_RAW")?;
        let umem_bytes = (RX_FRAMES + TX_FRAMES) as usize * FRAME_BYTES;
        let (umem, _) = Mapping::create("unisono-umem", umem_bytes)?;
        let registration = XdpUmemReg {
            addr: umem.base().expose_provenance() as u64,
            len: umem_bytes as u64,
            chunk_size: FRAME_BYTES as u32,
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        sockopt::set_xdp_umem_reg(&fd, registration)
            .doing(format_args!("locking {} KiB for frames (see `ulimit -l`)", umem_bytes >> 10))?;
        sockopt::set_xdp_umem_fill_ring_size(&fd, RX_FRAMES)?;
        sockopt::set_xdp_umem_completion_ring_size(&fd, TX_FRAMES)?;
        sockopt::set_xdp_rx_ring_size(&fd, RX_FRAMES)?;
        sockopt::set_xdp_tx_ring_size(&fd, TX_FRAMES)?;
        let offsets = sockopt::xdp_mmap_offsets(&fd)?;
        let frame = |index: u32| u64::from(index) * FRAME_BYTES as u64;
        let mut socket = Self {
            rx: map_ring(&fd, XDP_PGOFF_RX_RING, offsets.rx, RX_FRAMES)?,
            tx: map_ring(&fd, XDP_PGOFF_TX_RING, offsets.tx, TX_FRAMES)?,
            fill: map_ring(&fd, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, RX_FRAMES)?,
            completion: map_ring(&fd, XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, TX_FRAMES)?,
            umem,
            free_tx: (RX_FRAMES..RX_FRAMES + TX_FRAMES).map(frame).collect(),
            unreturned: 0,
            likely_next: 0,
            has_unsent: false,
            fd,
        };
        for index in 0..RX_FRAMES {
            socket.fill.push(frame(index));
        }
        socket.fill.publish();
        let address = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_COPY, interface, queue);
        let start = Instant::now();
        loop {
            match net::bind(&socket.fd, &address) {
                Err(Errno::BUSY) if start.elapsed() < BIND_PATIENCE => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                result => {
                    return result.map(|()| socket).doing(format_args!("binding queue {queue}"));
                }
            }
        }
    }

    /// The socket's descriptor.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Lends a frame for `fill` to write an Ethernet packet in. With none free, the packet is lost.
    #[inline]
    pub fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        assert!(len <= PACKET_LIMIT);
        if self.free_tx.is_empty() {
            self.has_unsent = true;
            self.flush();
        }
        let Some(address) = self.free_tx.pop() else { return };
        // SAFETY: a free frame of the UMEM, which the kernel does not touch.
        unsafe { self.umem.write(address as usize, len, fill) };
        // The ring has a slot for every frame.
        self.tx.push(Descriptor { address, len: len as u32, options: 0 });
        self.has_unsent = true;
    }

    /// Has the kernel send the packets queued.
    #[inline]
    pub fn flush(&mut self) {
        if !self.has_unsent {
            return;
        }
        self.tx.publish();
        // In copy mode one call sends a few dozen packets at most, and none while the device is
        // congested. What is left then goes with the next flush.
        let mut pending = u32::MAX;
        loop {
            let _ = net::send(&self.fd, &[], SendFlags::DONTWAIT);
            let before = std::mem::replace(&mut pending, self.tx.pending());
            if pending == 0 || pending == before {
                break;
            }
        }
        self.has_unsent = pending > 0;
        while let Some(address) = self.completion.pop() {
            self.free_tx.push(address);
        }
        self.completion.release();
    }

    /// Shows `read` the next Ethernet packet.
    #[inline]
    pub fn recv<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        if !self.rx.is_ready() {
            return None;
        }
        // The kernel fills frames in the order given, so the packet's first lines can be on their
        // way while its descriptor is.
        self.umem.claim_short(self.likely_next, LIKELY_BYTES);
        let Descriptor { address, len, .. } = self.rx.pop()?;
        let (offset, len) = (address as usize, len as usize);
        self.umem.claim_short(offset, len);
        self.likely_next = (offset + FRAME_BYTES) % (RX_FRAMES as usize * FRAME_BYTES);
        assert!(offset + len <= self.umem.size(), "the kernel named a frame outside the UMEM");
        // SAFETY: inside the UMEM, and the kernel leaves the frame alone until it is refilled.
        let result = unsafe { self.umem.read(offset, len, read) };
        self.fill.push(address);
        self.unreturned += 1;
        if self.unreturned == REFILL_BATCH {
            self.refill();
        }
        Some(result)
    }

    /// Gives the frames read so far back to the kernel.
    #[inline]
    pub fn refill(&mut self) {
        self.unreturned = 0;
        self.rx.release();
        self.fill.publish();
    }
}

//! An AF_XDP socket: its frame memory (UMEM) and its four rings.

use super::ring::{Layout, Ring};
use crate::Doing;
use crate::memory::{Mapping, Memory};
use rustix::net::xdp::*;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use unisono_uapi::net::{QueueTerms, XdpMode};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The sizes of frame that the kernel takes.
const FRAME_SIZES: [usize; 2] = [2048, 4096];
/// The kernel keeps this much free before a received packet.
const KERNEL_HEADROOM: usize = 256;
/// The largest Ethernet frame of any socket.
pub const LARGEST_PACKET: usize = FRAME_SIZES[1] - KERNEL_HEADROOM;
const RX_FRAMES: u32 = 1024;
const TX_FRAMES: u32 = 256;
/// Received frames go back to the kernel this many at a time.
const REFILL_BATCH: u32 = 32;
/// A packet with a short message.
const LIKELY_BYTES: usize = 128;
/// How long one busy-polling call may spin, and the packets that it may take.
const BUSY_POLL_MICROSECONDS: i32 = 20;
const BUSY_POLL_BUDGET: i32 = 64;

/// `struct xdp_desc`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Descriptor {
    address: u64,
    len: u32,
    options: u32,
}

/// A socket bound to one queue of an interface.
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
    frame_bytes: usize,
    /// Whether the driver sends in the background, and may stop until it is woken.
    is_zero_copy: bool,
    is_busy_polled: bool,
    fd: OwnedFd,
}

fn map_ring<T: FromBytes + IntoBytes + Immutable>(
    socket: &OwnedFd,
    page: u64,
    offsets: XdpRingOffset,
    capacity: u32,
) -> io::Result<Ring<Mapping, T>> {
    let flags = offsets.flags.ok_or(io::ErrorKind::Unsupported)?;
    let [producer, consumer, entries, flags] =
        [offsets.producer, offsets.consumer, offsets.desc, flags].map(|at| at as usize);
    let memory = Mapping::of_device(socket, page, entries + capacity as usize * size_of::<T>())?;
    // SAFETY: the kernel gave the layout, the mapping covers it, and the kernel is the other end.
    Ok(unsafe { Ring::new(memory, Layout { producer, consumer, entries, flags, capacity }) })
}

pub fn open() -> io::Result<OwnedFd> {
    net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)
        .doing("opening an AF_XDP socket, which needs CAP_NET_RAW")
}

/// A socket with its memory and rings, in the hands of a broker.
#[derive(Debug)]
pub struct Unbound {
    fd: OwnedFd,
    frames: OwnedFd,
    pub frame_bytes: usize,
}

impl Unbound {
    /// A socket whose frames suit `mtu`, ready to receive.
    pub fn open(mtu: usize) -> io::Result<Self> {
        let fd = open()?;
        let frame_bytes = FRAME_SIZES
            [usize::from(KERNEL_HEADROOM + super::ETHERNET_BYTES + mtu > FRAME_SIZES[0])];
        let umem_bytes = (RX_FRAMES + TX_FRAMES) as usize * frame_bytes;
        // The kernel pins the pages, so the mapping need not last.
        let (umem, frames) = Mapping::create("unisono-umem", umem_bytes)?;
        let registration = XdpUmemReg {
            addr: umem.base().expose_provenance() as u64,
            len: umem_bytes as u64,
            chunk_size: frame_bytes as u32,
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
        let mut fill = map_ring(&fd, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, RX_FRAMES)?;
        for index in 0..u64::from(RX_FRAMES) {
            fill.push(index * frame_bytes as u64);
        }
        fill.publish();
        Ok(Self { fd, frames, frame_bytes })
    }

    pub fn bind(&self, interface: u32, queue: u32, may_zero_copy: bool) -> rustix::io::Result<()> {
        let flags = if may_zero_copy {
            SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP
        } else {
            SocketAddrXdpFlags::XDP_COPY
        };
        net::bind(&self.fd, &SocketAddrXdp::new(flags, interface, queue))
    }

    pub fn is_zero_copy(&self) -> bool {
        sockopt::xdp_options(&self.fd)
            .is_ok_and(|it| it.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY))
    }

    pub fn prefer_busy_polling(&self) -> io::Result<()> {
        let options = [
            (libc::SO_PREFER_BUSY_POLL, 1),
            (libc::SO_BUSY_POLL, BUSY_POLL_MICROSECONDS),
            (libc::SO_BUSY_POLL_BUDGET, BUSY_POLL_BUDGET),
        ];
        options.into_iter().try_for_each(|(name, value)| {
            crate::unix::set_option(&self.fd, libc::SOL_SOCKET, name, value)
        })
    }

    /// The socket, and the memfd with its frames.
    pub fn into_descriptors(self) -> (OwnedFd, OwnedFd) {
        (self.fd, self.frames)
    }
}

impl Socket {
    /// Takes over a socket that a broker has bound, and that nobody has used.
    pub fn adopt(fd: OwnedFd, frames: BorrowedFd<'_>, terms: &QueueTerms) -> io::Result<Self> {
        let frame_bytes = terms.frame_bytes as usize;
        if !FRAME_SIZES.contains(&frame_bytes) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let offsets = sockopt::xdp_mmap_offsets(&fd)?;
        let frame = |index: u32| u64::from(index) * frame_bytes as u64;
        Ok(Self {
            rx: map_ring(&fd, XDP_PGOFF_RX_RING, offsets.rx, RX_FRAMES)?,
            tx: map_ring(&fd, XDP_PGOFF_TX_RING, offsets.tx, TX_FRAMES)?,
            fill: map_ring(&fd, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, RX_FRAMES)?.after(RX_FRAMES),
            completion: map_ring(&fd, XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, TX_FRAMES)?,
            umem: Mapping::adopt(frames, (RX_FRAMES + TX_FRAMES) as usize * frame_bytes)?,
            free_tx: (RX_FRAMES..RX_FRAMES + TX_FRAMES).map(frame).collect(),
            unreturned: 0,
            likely_next: 0,
            has_unsent: false,
            frame_bytes,
            is_zero_copy: terms.mode == XdpMode::ZeroCopy,
            is_busy_polled: terms.is_busy_polled,
            fd,
        })
    }

    /// The largest Ethernet frame.
    #[inline]
    pub fn packet_limit(&self) -> usize {
        self.frame_bytes - KERNEL_HEADROOM
    }

    /// The socket's descriptor.
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Lends a frame for `fill` to write an Ethernet packet in. With none free, the packet is lost.
    #[inline]
    pub fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        assert!(len <= self.packet_limit());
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
        let mut pending = if self.is_zero_copy { 0 } else { u32::MAX };
        while !self.is_zero_copy || self.is_busy_polled || self.tx.needs_wakeup() {
            let _ = net::send(&self.fd, &[], SendFlags::DONTWAIT);
            let before = std::mem::replace(&mut pending, self.tx.pending());
            if self.is_zero_copy || pending == 0 || pending == before {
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
            if self.is_busy_polled || self.is_zero_copy && self.fill.needs_wakeup() {
                // It receives nothing, and has the driver run.
                let _ = net::recv(&self.fd, &mut [0u8; 0], net::RecvFlags::DONTWAIT);
            }
            return None;
        }
        // The kernel fills frames in the order given, so the packet's first lines can be on their
        // way while its descriptor is.
        self.umem.claim_short(self.likely_next, LIKELY_BYTES);
        let Descriptor { address, len, .. } = self.rx.pop()?;
        let (offset, len) = (address as usize, len as usize);
        self.umem.claim_short(offset, len);
        self.likely_next =
            (offset + self.frame_bytes) & (RX_FRAMES as usize * self.frame_bytes - 1);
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

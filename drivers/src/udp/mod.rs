//! The UDP socket, which needs no privilege.

mod favourite;

use crate::uring::{Receiver, Sign};
use favourite::Favourite;
use rustix::net::{self, SendFlags, SocketAddrAny, sockopt};
use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use unisono_uapi::packet::MAX_DATAGRAM;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Messages in one system call.
const MOST_BATCHES: usize = 16;
/// What the kernel segments in one piece: `UDP_MAX_SEGMENTS`, and what fits an IP packet.
const MOST_SEGMENTS: usize = 64;
const MOST_BATCH_BYTES: usize = 65_000;
/// Empty polls for which the main socket is still asked after it last held a datagram.
const WARMTH: u32 = 256;
/// Beside a favourite, the main socket is asked first this often.
const POLLS_PER_MAIN_TURN: u32 = 16;
const OUTGOING_BYTES: usize = 128 << 10;
/// Enough for several peers' full windows. The kernel caps it at `net.core.rmem_max`.
pub const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// A control message with the size of a batch's segments.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SegmentSize {
    len: usize,
    level: i32,
    kind: i32,
    /// 16 bits when sent, and 32 when received.
    value: [u8; 8],
}

impl SegmentSize {
    fn to_send(size: usize) -> Self {
        let mut value = [0; 8];
        value[..2].copy_from_slice(&(size as u16).to_ne_bytes());
        Self {
            len: size_of::<libc::cmsghdr>() + 2,
            level: libc::SOL_UDP,
            kind: libc::UDP_SEGMENT,
            value,
        }
    }

    fn received(control: &[u8]) -> Option<usize> {
        let (Self { level, kind, value, .. }, _) = Self::read_from_prefix(control).ok()?;
        let size = u32::from_ne_bytes(*value.first_chunk()?) as usize;
        ((level, kind) == (libc::SOL_UDP, libc::UDP_GRO) && size > 0).then_some(size)
    }
}

/// The address in a `sockaddr_in` or `sockaddr_in6`.
fn ip_in(name: &[u8]) -> Option<IpAddr> {
    Some(if i32::from(u16::from_ne_bytes(*name.first_chunk()?)) == libc::AF_INET {
        IpAddr::from(*name.get(4..)?.first_chunk::<4>()?)
    } else {
        IpAddr::from(*name.get(8..)?.first_chunk::<16>()?).to_canonical()
    })
}

/// Datagrams for one address, all but the last of one size.
#[derive(Debug)]
struct Batch {
    to: SocketAddr,
    bytes: Range<usize>,
    segment: usize,
}

/// What the last receive brought: one datagram, or a batch.
#[derive(Debug)]
struct Arrival {
    from: IpAddr,
    len: usize,
    segment: usize,
    /// The datagram that is current.
    at: Range<usize>,
    is_in_ring: bool,
}

/// A socket, with its queues.
#[derive(Debug)]
pub struct Udp {
    ring: Option<Receiver>,
    socket: OwnedFd,
    favourite: Favourite,
    /// Whether no other device is polled before this one.
    is_quickest: bool,
    /// Polls that still ask the main socket, though it is not the one most used.
    warmth: u32,
    polls: u32,
    outgoing: Box<[u8]>,
    queued: Vec<Batch>,
    can_segment: bool,
    incoming: Box<[u8]>,
    arrival: Arrival,
}

fn tune(socket: &OwnedFd) -> rustix::io::Result<()> {
    sockopt::set_socket_send_buffer_size(socket, SOCKET_BUFFER_BYTES)?;
    sockopt::set_socket_recv_buffer_size_force(socket, SOCKET_BUFFER_BYTES)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(socket, SOCKET_BUFFER_BYTES))?;
    // A narrower hop on the way then costs fragments, not the packet.
    sockopt::set_ip_mtu_discover(socket, sockopt::Ipv4PathMtuDiscovery::DONT)
}

impl Udp {
    /// Takes over a bound, non-blocking socket. With `takes_batches` it receives them whole.
    pub fn new(socket: OwnedFd, takes_batches: bool) -> io::Result<Self> {
        tune(&socket)?;
        let takes_batches = takes_batches
            && crate::unix::set_option(&socket, libc::SOL_UDP, libc::UDP_GRO, 1).is_ok();
        let from = Ipv4Addr::UNSPECIFIED.into();
        Ok(Self {
            ring: None,
            favourite: Favourite::new()?,
            is_quickest: true,
            warmth: 0,
            polls: 0,
            socket,
            outgoing: vec![0; OUTGOING_BYTES].into(),
            queued: Vec::with_capacity(MOST_BATCHES),
            can_segment: true,
            incoming: vec![0; if takes_batches { 1 << 16 } else { MAX_DATAGRAM + 1 }].into(),
            arrival: Arrival { from, len: 0, segment: 0, at: 0..0, is_in_ring: false },
        })
    }

    /// Says whether this is the quickest device, whose polls may all be system calls.
    pub fn set_quickest(&mut self, is_quickest: bool) {
        self.is_quickest = is_quickest;
        self.favourite.dismiss();
    }

    /// Has the next fetch ask the socket, even if it is cold.
    pub fn expect(&mut self) {
        self.warmth = self.warmth.max(1);
    }

    /// The descriptors that turn readable when a datagram arrives.
    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.socket.as_raw_fd(), self.favourite.as_fd().as_raw_fd()]
    }

    /// Receives through io_uring from now on, where that is allowed.
    pub fn use_ring(&mut self) {
        if self.ring.is_none() {
            self.ring = Receiver::new(self.incoming.len(), size_of::<SegmentSize>()).ok();
        }
    }

    /// Lends `len` bytes for `fill` to write a datagram in. With `may_batch` the kernel may carry
    /// it in one piece with those before it.
    #[inline]
    pub fn send(
        &mut self,
        to: SocketAddr,
        len: usize,
        may_batch: bool,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let end = |queued: &[Batch]| queued.last().map_or(0, |last| last.bytes.end);
        if self.queued.len() == MOST_BATCHES || end(&self.queued) + len > OUTGOING_BYTES {
            self.flush();
        }
        let start = end(&self.queued);
        fill(&mut self.outgoing[start..][..len]);
        let can_join = |last: &&mut Batch| {
            let held = last.bytes.len();
            last.to == to
                && (1..=last.segment).contains(&len)
                && held.is_multiple_of(last.segment)
                && held + len <= MOST_BATCH_BYTES.min(MOST_SEGMENTS * last.segment)
        };
        match self.queued.last_mut().filter(|_| may_batch && self.can_segment).filter(can_join) {
            Some(last) => last.bytes.end += len,
            None => self.queued.push(Batch { to, bytes: start..start + len, segment: len }),
        }
    }

    /// Sends what is queued. A datagram that the kernel refuses is lost, as any may be.
    #[inline]
    pub fn flush(&mut self) {
        match &self.queued[..] {
            [] => return,
            &[Batch { to, ref bytes, segment }] if bytes.len() == segment => {
                let bytes = &self.outgoing[bytes.clone()];
                let _ = match self.favourite.address == Some(to) {
                    true => net::send(&self.favourite, bytes, SendFlags::empty()),
                    false => net::sendto(&self.socket, bytes, SendFlags::empty(), &to),
                };
                if self.is_quickest && self.favourite.is_earned_by(to) {
                    // Without it, all goes on through the main socket.
                    let _ = self.favourite.connect(&self.socket, to);
                }
            }
            _ => self.send_batches(),
        }
        self.queued.clear();
    }

    fn send_batches(&mut self) {
        let mut parts = [const { MaybeUninit::uninit() }; MOST_BATCHES];
        // SAFETY: zeros are a valid `mmsghdr`.
        let mut messages: [libc::mmsghdr; MOST_BATCHES] = unsafe { std::mem::zeroed() };
        for ((batch, parts), message) in self.queued.iter().zip(&mut parts).zip(&mut messages) {
            let bytes = &self.outgoing[batch.bytes.clone()];
            let (name, payload, control) = parts.write((
                SocketAddrAny::from(batch.to),
                libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() },
                SegmentSize::to_send(batch.segment),
            ));
            let header = &mut message.msg_hdr;
            (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), name.addr_len());
            (header.msg_iov, header.msg_iovlen) = (payload, 1);
            if bytes.len() > batch.segment {
                header.msg_control = std::ptr::from_mut(control).cast();
                header.msg_controllen = size_of::<SegmentSize>() as _;
            }
        }
        let mut done = 0;
        while let rest @ [_, ..] = &mut messages[done..self.queued.len()] {
            // SAFETY: each message points into `parts` and `outgoing`.
            let sent = unsafe {
                libc::sendmmsg(self.socket.as_raw_fd(), rest.as_mut_ptr(), rest.len() as _, 0)
            };
            if sent < 0 && rest[0].msg_hdr.msg_controllen != 0 {
                // The device has no checksum offload, or the path is narrower than a segment.
                let errno = io::Error::last_os_error().raw_os_error();
                self.can_segment &=
                    !matches!(errno, Some(libc::EIO | libc::EINVAL | libc::EMSGSIZE));
            }
            done += sent.max(1) as usize;
        }
    }

    /// Takes the next datagram, for [`fetched`](Self::fetched). A cold socket beside a quicker
    /// device is asked only after [`expect`](Self::expect), unless io_uring watches it.
    #[inline]
    pub fn fetch(&mut self) -> bool {
        let Arrival { len, segment, at, .. } = &mut self.arrival;
        if at.end < *len {
            *at = at.end..(at.end + *segment).min(*len);
            return true;
        }
        let may_call = self.warmth > 0 || self.is_quickest && self.favourite.address.is_none();
        let arrival = self.receive_from_favourite().or_else(|| self.receive_from_main(may_call));
        arrival.map(|arrival| self.arrival = arrival).is_some()
    }

    #[inline]
    fn receive_from_favourite(&mut self) -> Option<Arrival> {
        let from = self.favourite.address?.ip();
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_MAIN_TURN)
            && let Some(arrival) = self.receive_from_main(true)
        {
            return Some(arrival);
        }
        let arrival = if self.favourite.takes_batches {
            self.receive(self.favourite.as_fd().as_raw_fd())?
        } else {
            let (len, _) =
                net::recv(&self.favourite, &mut self.incoming[..], net::RecvFlags::empty()).ok()?;
            Arrival { from, len, segment: len, at: 0..len, is_in_ring: false }
        };
        if self.incoming.len() > MOST_BATCH_BYTES {
            self.favourite.note_receive(arrival.len);
        }
        Some(arrival)
    }

    #[inline]
    fn receive_from_main(&mut self, may_call: bool) -> Option<Arrival> {
        let socket = self.socket.as_raw_fd();
        let arrival = match self.ring.as_mut().map_or(Sign::Unknown, |ring| ring.look(socket)) {
            Sign::Quiet => None,
            Sign::Rung(()) => self.ring.as_ref().and_then(Receiver::received).and_then(|it| {
                Arrival::new(it.name_data(), it.control_data(), it.payload_data().len(), true)
            }),
            Sign::Unknown => may_call.then(|| self.receive(socket)).flatten(),
        };
        self.warmth = if arrival.is_some() { WARMTH } else { self.warmth.saturating_sub(1) };
        arrival
    }

    #[inline]
    fn receive(&mut self, socket: RawFd) -> Option<Arrival> {
        let (mut name, mut control) = ([0u32; 7], SegmentSize::default());
        let mut payload = libc::iovec {
            iov_base: self.incoming.as_mut_ptr().cast(),
            iov_len: self.incoming.len(),
        };
        // SAFETY: zeros are a valid `msghdr`.
        let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
        (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), size_of_val(&name) as _);
        (header.msg_iov, header.msg_iovlen) = (&raw mut payload, 1);
        header.msg_control = (&raw mut control).cast();
        header.msg_controllen = size_of_val(&control) as _;
        // SAFETY: the header points at this function's own memory. libc's wrapper would add the
        // atomics of a cancellation point to every poll.
        let len = unsafe { libc::syscall(libc::SYS_recvmsg, socket, &raw mut header, 0) };
        Arrival::new(name.as_bytes(), control.as_bytes(), len.try_into().ok()?, false)
    }

    /// The datagram last fetched, and its source.
    #[inline]
    pub fn fetched(&self) -> (IpAddr, &[u8]) {
        let Arrival { from, at, is_in_ring, .. } = &self.arrival;
        let all = match &self.ring {
            Some(ring) if *is_in_ring => ring.payload(),
            _ => &self.incoming,
        };
        (*from, &all[at.clone()])
    }

    /// Whether datagrams have left the socket that [`fetch`](Self::fetch) has yet to take.
    pub fn has_backlog(&mut self) -> bool {
        self.arrival.at.end < self.arrival.len
            || self.ring.as_mut().is_some_and(Receiver::has_backlog)
    }
}

impl Arrival {
    #[inline]
    fn new(name: &[u8], control: &[u8], len: usize, is_in_ring: bool) -> Option<Self> {
        let segment = SegmentSize::received(control).map_or(len, |size| size.min(len));
        Some(Self { from: ip_in(name)?, len, segment, at: 0..segment, is_in_ring })
    }
}

impl AsFd for Udp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

//! TCP sockets with the options that the lane needs, and the set that watches them.

use crate::{Doing, Nanos, unix};
use linux_raw_sys::net::{TCP_DELACK_MAX_US, TCP_RTO_MAX_MS, TCP_RTO_MIN_US, tcp_info};
use rustix::event::{Timespec, epoll};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;
use unisono_uapi::Rank;

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Least retransmission timeouts to ask for, in microseconds. The kernel wants two of its ticks.
const LEAST_TIMEOUTS: [i32; 4] = [2_000, 7_000, 8_000, 20_000];
/// 64 KiB, less the room that the kernel keeps for headers.
const MOST_PACKET_BYTES: usize = 65_200;
/// Unanswered keepalives, a second apart, after which the kernel ends a connection.
const KEEPALIVES: u32 = 120;

/// A listener's connections inherit these.
fn tune(socket: &OwnedFd) -> Result<()> {
    sockopt::set_tcp_nodelay(socket, true)?;
    // BBR's pacing halves the bandwidth of a short path. Any other default is the operator's.
    if sockopt::tcp_congestion(socket)?.starts_with("bbr") {
        sockopt::set_tcp_congestion(socket, "cubic")
            .or_else(|_| sockopt::set_tcp_congestion(socket, "reno"))?;
    }
    // Linux has these from 6.15 on. Before that, a lost tail costs 200 ms.
    let set = |name, value| unix::set_option(socket, libc::IPPROTO_TCP, name as i32, value).is_ok();
    if let Some(least) = LEAST_TIMEOUTS.into_iter().find(|&least| set(TCP_RTO_MIN_US, least)) {
        set(TCP_DELACK_MAX_US, least);
        set(TCP_RTO_MAX_MS, 1000);
    }
    Ok(())
}

/// Makes a bound socket the lane's listener.
pub fn listen(socket: &OwnedFd) -> Result<()> {
    tune(socket)?;
    net::listen(socket, i32::MAX)
}

/// Starts to connect.
pub fn dial(address: SocketAddr) -> Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
    tune(&socket)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(errno) => Err(errno),
    }
}

pub fn keep_alive(socket: &OwnedFd) -> Result<()> {
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(1))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(1))?;
    sockopt::set_tcp_keepcnt(socket, KEEPALIVES)?;
    sockopt::set_socket_keepalive(socket, true)
}

#[inline]
pub fn send(socket: &OwnedFd, bytes: &[u8]) -> Result<usize> {
    net::send(socket, bytes, SendFlags::NOSIGNAL)
}

/// Reads what has come. The end of the stream is an error.
#[inline]
pub fn recv(socket: &OwnedFd, room: &mut [u8]) -> Result<usize> {
    match net::recv(socket, room, net::RecvFlags::empty()) {
        Ok((0, _)) => Err(Errno::PIPE),
        Ok((len, _)) => Ok(len),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(errno) => Err(errno),
    }
}

fn info(socket: &OwnedFd) -> Option<tcp_info> {
    // SAFETY: the struct holds only integers.
    unsafe { unix::option(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }
}

/// The whole segments that fit a packet before segmentation offload, in bytes.
pub fn packet_bytes(socket: &OwnedFd) -> usize {
    let segment =
        info(socket).map_or(0, |info| info.tcpi_snd_mss as usize).clamp(1, MOST_PACKET_BYTES);
    MOST_PACKET_BYTES / segment * segment
}

/// How long ago the other kernel last acknowledged anything.
pub fn silence(socket: &OwnedFd) -> Nanos {
    info(socket).map_or(Nanos::MAX, |info| u64::from(info.tcpi_last_ack_recv) * 1_000_000)
}

/// How long `len` more bytes would take to arrive, by the kernel's measure of the path.
pub fn delay(socket: &OwnedFd, len: usize) -> Nanos {
    info(socket).map_or(Nanos::MAX, |info| {
        let in_flight = u64::from(info.tcpi_unacked) * u64::from(info.tcpi_snd_mss);
        let bytes = in_flight + u64::from(info.tcpi_notsent_bytes) + len as u64;
        bytes.saturating_mul(1_000_000_000) / info.tcpi_delivery_rate.max(1)
    })
}

/// What a watched socket is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Listener,
    Call,
    Wire(Rank),
    Tether(Rank),
}

/// An epoll set.
#[derive(Debug)]
pub struct Watcher(OwnedFd);

fn data(socket: &OwnedFd, role: Role) -> epoll::EventData {
    let (kind, Rank(peer)) = match role {
        Role::Listener => (0, Rank(0)),
        Role::Call => (1, Rank(0)),
        Role::Wire(peer) => (2, peer),
        Role::Tether(peer) => (3, peer),
    };
    epoll::EventData::new_u64(u64::from(peer << 2 | kind) << 32 | socket.as_raw_fd() as u64)
}

fn interest(role: Role, wants_room: bool) -> epoll::EventFlags {
    let mut flags = epoll::EventFlags::IN;
    flags.set(epoll::EventFlags::OUT, wants_room);
    // A connection that there is no descriptor for would otherwise end every sleep.
    flags.set(epoll::EventFlags::ET, role == Role::Listener);
    flags
}

impl Watcher {
    pub fn new() -> std::io::Result<Self> {
        epoll::create(epoll::CreateFlags::CLOEXEC).map(Self).doing("making an epoll set")
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn add(&self, socket: &OwnedFd, role: Role, wants_room: bool) -> Result<()> {
        epoll::add(&self.0, socket, data(socket, role), interest(role, wants_room))
    }

    /// Changes what a socket in the set is watched for.
    pub fn change(&self, socket: &OwnedFd, role: Role, wants_room: bool) {
        // It allocates nothing, and so cannot fail.
        let _ = epoll::modify(&self.0, socket, data(socket, role), interest(role, wants_room));
    }

    pub fn remove(&self, socket: &OwnedFd) {
        // It fails only for a socket that is not in the set.
        let _ = epoll::delete(&self.0, socket);
    }

    /// Ends a connection, though a forked child may hold it too.
    pub fn close(&self, socket: &OwnedFd) {
        self.remove(socket);
        let _ = net::shutdown(socket, net::Shutdown::Both);
    }

    /// Adds the sockets that are ready to `ready`.
    pub fn collect(&self, ready: &mut impl Extend<(Role, RawFd)>) {
        let mut room = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.0, &mut room, Some(&Timespec::default())) else {
            return;
        };
        ready.extend(events.iter().map(|event| {
            let packed = { event.data }.u64();
            let peer = Rank((packed >> 34) as u32);
            let roles = [Role::Listener, Role::Call, Role::Wire(peer), Role::Tether(peer)];
            (roles[(packed >> 32) as usize & 3], packed as RawFd)
        }));
    }
}

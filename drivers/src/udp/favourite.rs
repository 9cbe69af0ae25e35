//! A second socket on the same port, connected to the peer that is talked to most.
//!
//! The kernel then skips a route look-up on each side, which is a sixth of a short trip.

use crate::unix::{self, Slot};
use rustix::net::{self, SocketFlags, SocketType, sockopt};
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// Flushes in a row to one address that make it the favourite.
const STREAK: u32 = 256;
/// Lone datagrams in a row after which the socket stops taking batches.
const LONE_STREAK: u32 = 64;
/// A datagram this long is likely one of many.
const LONG_DATAGRAM: usize = 1200;

#[derive(Debug)]
pub struct Favourite {
    socket: Slot,
    pub address: Option<SocketAddr>,
    /// Whether it receives batches whole, which takes the slower system call.
    pub takes_batches: bool,
    lone_streak: u32,
    candidate: Option<(SocketAddr, u32)>,
}

impl Favourite {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            socket: Slot::new()?,
            address: None,
            takes_batches: false,
            lone_streak: 0,
            candidate: None,
        })
    }

    /// Notes a flush to `to`. Returns whether it has earned the place.
    #[inline]
    pub fn is_earned_by(&mut self, to: SocketAddr) -> bool {
        let streak = self.candidate.filter(|it| it.0 == to).map_or(0, |it| it.1) + 1;
        self.candidate = (self.address != Some(to) && streak < STREAK).then_some((to, streak));
        streak == STREAK
    }

    /// Connects to `to` from the port of `main`. What the former favourite's socket held is lost,
    /// as any datagram may be.
    #[cold]
    pub fn connect(&mut self, main: &OwnedFd, to: SocketAddr) -> io::Result<()> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            net::socket_with(sockopt::socket_domain(main)?, SocketType::DGRAM, flags, None)?;
        super::tune(&socket)?;
        let _ = sockopt::set_ipv6_v6only(&socket, false);
        self.dismiss();
        // The port is shared for this moment alone, and only with this user.
        let share = |is_shared| {
            [main, &socket]
                .into_iter()
                .try_for_each(|it| sockopt::set_socket_reuseport(it, is_shared))
        };
        let bound = share(true).and_then(|()| net::bind(&socket, &net::getsockname(main)?));
        share(false).and(bound).and_then(|()| net::connect(&socket, &to))?;
        self.socket.fill(&socket)?;
        (self.address, self.takes_batches) = (Some(to), false);
        Ok(())
    }

    pub fn dismiss(&mut self) {
        if self.address.take().is_some() {
            self.socket.clear();
        }
    }

    /// Notes a receive of `len` bytes, and takes batches while long datagrams come.
    #[inline]
    pub fn note_receive(&mut self, len: usize) {
        self.lone_streak = if len < LONG_DATAGRAM { self.lone_streak.saturating_add(1) } else { 0 };
        if self.lone_streak == if self.takes_batches { LONE_STREAK } else { 0 } {
            let wanted = !self.takes_batches;
            self.takes_batches =
                unix::set_option(&self.socket, libc::SOL_UDP, libc::UDP_GRO, wanted.into()).is_ok()
                    && wanted;
        }
    }
}

impl AsFd for Favourite {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

//! Who is at the other end of a Unix socket, by the kernel's word.

use std::os::fd::{AsFd, AsRawFd};
use std::{fmt, io};

/// The most groups that a process can have.
const MOST_GROUPS: usize = 1 << 16;

/// From asm-generic/socket.h.
const SO_PASSRIGHTS: libc::c_int = 83;

/// A client, as it was when it connected.
pub struct Client {
    pub uid: u32,
    pub pid: i32,
    groups: Vec<u32>,
    /// Whether it is in the node's network namespace, which is what makes a host.
    pub is_on_this_host: bool,
}

/// A socket option that is a row of up to `most` 32-bit words.
fn words(socket: impl AsFd, option: libc::c_int, most: usize) -> io::Result<Vec<u32>> {
    let mut words = vec![0u32; most];
    let mut len = size_of_val(&words[..]) as libc::socklen_t;
    let (fd, into) = (socket.as_fd().as_raw_fd(), words.as_mut_ptr().cast());
    // SAFETY: `len` is the size of `words`.
    if unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, option, into, &mut len) } != 0 {
        return Err(io::Error::last_os_error());
    }
    words.truncate(len as usize / size_of::<u32>());
    words.shrink_to_fit();
    Ok(words)
}

/// The network namespace of a socket, on Linux 5.14 and later. An accepted one has its client's.
pub fn network_of(socket: impl AsFd) -> Option<u64> {
    let [low, high] = words(socket, libc::SO_NETNS_COOKIE, 2).ok()?[..] else { return None };
    Some(u64::from(high) << 32 | u64::from(low))
}

/// Says whether descriptors may be sent to `socket`, or to those that it accepts. Closing one can
/// block for as long as its sender likes, so they are taken only from those who may have a queue.
/// Before Linux 6.16 anybody can send them.
pub fn take_descriptors(socket: impl AsFd, is_allowed: bool) {
    let _ = unisono_drivers::unix::set_option(
        socket,
        libc::SOL_SOCKET,
        SO_PASSRIGHTS,
        is_allowed.into(),
    );
}

impl Client {
    /// The client of an accepted `socket`, whose listener is in `network`.
    pub fn of(socket: impl AsFd, network: Option<u64>) -> io::Result<Self> {
        let [pid, uid, gid] = words(&socket, libc::SO_PEERCRED, 3)?[..] else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let groups = |most| words(&socket, libc::SO_PEERGROUPS, most);
        let mut groups = groups(64).or_else(|_| groups(MOST_GROUPS)).unwrap_or_default();
        groups.push(gid);
        Ok(Self { uid, pid: pid as i32, groups, is_on_this_host: network_of(&socket) == network })
    }

    pub fn is_own_user(&self) -> bool {
        self.uid == rustix::process::geteuid().as_raw()
    }

    /// Whether it is root or the node's own user, either of whom could take over the node anyway.
    pub fn is_operator(&self) -> bool {
        self.uid == 0 || self.is_own_user()
    }

    pub fn is_in_group(&self, gid: u32) -> bool {
        self.groups.contains(&gid)
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} of user {}", self.pid, self.uid)
    }
}

//! Abstract Unix sockets, which leave no file behind, socket options, and sleeping on descriptors.

use crate::{Doing, Nanos};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{DupFlags, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use unisono_uapi::launch::HostId;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn address(name: u64) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("unisono-{name:016x}").as_bytes())
}

/// A non-blocking listener under `name`.
pub fn listen(name: u64, kind: SocketType) -> Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::UNIX, kind, FLAGS, None)?;
    net::bind(&socket, &address(name)?)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

/// A non-blocking connection to this user's listener under `name`.
pub fn connect(name: u64, kind: SocketType) -> Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::UNIX, kind, FLAGS, None)?;
    net::connect(&socket, &address(name)?)?;
    // Anyone can take an abstract name once its owner has gone.
    own_users_process(&socket).ok_or(rustix::io::Errno::CONNREFUSED)?;
    Ok(socket)
}

/// The next non-blocking connection from this user. Other users' connections are closed.
pub fn accept(listener: impl AsFd) -> Result<OwnedFd> {
    loop {
        let socket = net::accept_with(&listener, FLAGS)?;
        if own_users_process(&socket).is_some() {
            return Ok(socket);
        }
    }
}

/// The process at the other end, if it is this user's. It is 0 if outside this PID namespace.
pub fn own_users_process(socket: impl AsFd) -> Option<libc::pid_t> {
    // SAFETY: the struct holds only integers. rustix's wrapper cannot hold a pid of 0.
    let peer: libc::ucred = unsafe { option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED) }?;
    (peer.uid == rustix::process::geteuid().as_raw()).then_some(peer.pid)
}

/// Fills `into` from `address` in the memory of process `pid`, by cross-memory attach.
pub fn read_process(pid: libc::pid_t, address: u64, into: &mut [u8]) -> std::io::Result<()> {
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: into.len() };
    // SAFETY: the kernel writes only to `into`, and checks the remote range.
    match unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) } {
        ..0 => Err(std::io::Error::last_os_error()),
        read if read as usize == into.len() => Ok(()),
        _ => Err(std::io::ErrorKind::UnexpectedEof.into()),
    }
}

/// The host that this thread is on, which is as far as abstract sockets reach.
pub fn this_host() -> std::io::Result<HostId> {
    let machine =
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").doing("reading the boot id")?;
    let network = rustix::fs::stat("/proc/thread-self/ns/net");
    Ok(HostId { machine, network: network.doing("finding the network namespace")?.st_ino })
}

/// A descriptor number that lasts while what it stands for changes, so that sleepers can keep it.
#[derive(Debug)]
pub(crate) struct Slot {
    current: OwnedFd,
    /// Never readable.
    silent: OwnedFd,
}

impl Slot {
    pub fn new() -> std::io::Result<Self> {
        let silent = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?;
        Ok(Self { current: silent.try_clone()?, silent })
    }

    pub fn fill(&mut self, with: impl AsFd) -> Result<()> {
        rustix::io::dup3(with, &mut self.current, DupFlags::CLOEXEC)
    }

    pub fn clear(&mut self) {
        // With both numbers open, it cannot fail.
        let _ = rustix::io::dup3(&self.silent, &mut self.current, DupFlags::CLOEXEC);
    }
}

impl AsFd for Slot {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.current.as_fd()
    }
}

/// `nanos` for a system call.
pub fn timespec(nanos: Nanos) -> Timespec {
    Timespec { tv_sec: (nanos / 1_000_000_000) as _, tv_nsec: (nanos % 1_000_000_000) as _ }
}

/// Sleeps until a descriptor is readable, a signal comes, or `timeout` passes. Returns whether
/// one is readable.
///
/// # Safety
/// The descriptors must stay open throughout.
pub unsafe fn sleep_on(descriptors: &[RawFd], timeout: Option<Nanos>) -> bool {
    /// An endpoint has no more, and so sleeps without allocating.
    const FEW: usize = 16;
    // SAFETY: the caller's promise.
    let watch = |fd| PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd) }, PollFlags::IN);
    let poll = |set: &mut [PollFd<'_>]| {
        rustix::event::poll(set, timeout.map(timespec).as_ref()).is_ok_and(|ready| ready > 0)
    };
    match descriptors.len() {
        len @ 1..=FEW => {
            poll(&mut std::array::from_fn::<_, FEW, _>(|at| watch(descriptors[at % len]))[..len])
        }
        _ => poll(&mut Vec::from_iter(descriptors.iter().copied().map(watch))),
    }
}

/// Sets an integer socket option that rustix has no call for.
pub fn set_option(socket: impl AsFd, level: i32, name: i32, value: i32) -> std::io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes of `value`.
    match unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// Reads a socket option that rustix has no call for. What an older kernel lacks stays zero.
///
/// # Safety
/// Any bytes must be a valid `T`.
pub(crate) unsafe fn option<T>(socket: impl AsFd, level: i32, name: i32) -> Option<T> {
    let mut value = std::mem::MaybeUninit::<T>::zeroed();
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, and the caller vouches for any.
    unsafe {
        (libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut len) == 0)
            .then(|| value.assume_init())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::event::{EventfdFlags, eventfd};

    /// A daemon's module thread sleeps on several descriptors for each job.
    #[test]
    fn the_last_of_any_number_of_descriptors_ends_a_sleep() {
        for count in [1, 16, 17, 200] {
            let bells =
                Vec::from_iter((0..count).map(|_| eventfd(0, EventfdFlags::CLOEXEC).unwrap()));
            let numbers = Vec::from_iter(bells.iter().map(AsRawFd::as_raw_fd));
            // SAFETY: `bells` keeps them open.
            let is_rung = || unsafe { sleep_on(&numbers, Some(0)) };
            assert!(!is_rung());
            rustix::io::write(&bells[count - 1], &1u64.to_ne_bytes()).unwrap();
            assert!(is_rung());
        }
    }
}

//! A rank's connection to its host's agent.

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use unisono_uapi::control::{self, FromRank, ToRank};

#[derive(Debug)]
pub struct Agent {
    /// A blocking stream.
    socket: OwnedFd,
    unread: Vec<u8>,
    read_to: usize,
    is_muted: bool,
    /// The size of the job, once known.
    pub ranks: u32,
}

impl Agent {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, unread: Vec::new(), read_to: 0, is_muted: false, ranks: 0 }
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Sends a message. If the agent is gone, the next read says so.
    pub fn tell(&mut self, message: &FromRank) {
        let bytes = control::encode(message);
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match net::send(&self.socket, rest, SendFlags::NOSIGNAL) {
                Ok(sent) => rest = &rest[sent..],
                Err(Errno::INTR) => {}
                Err(_) => return,
            }
        }
    }

    /// The next message, if one has come.
    pub fn poll(&mut self) -> io::Result<Option<ToRank>> {
        if self.is_muted { Ok(None) } else { self.read(RecvFlags::DONTWAIT) }
    }

    /// Waits for the next message.
    pub fn next(&mut self) -> io::Result<ToRank> {
        self.read(RecvFlags::empty())?.ok_or_else(|| io::ErrorKind::TimedOut.into())
    }

    fn read(&mut self, flags: RecvFlags) -> io::Result<Option<ToRank>> {
        loop {
            if let Some((message, len)) =
                control::decode(&self.unread[self.read_to..]).map_err(io::Error::other)?
            {
                self.read_to += len;
                return Ok(Some(message));
            }
            self.unread.drain(..std::mem::take(&mut self.read_to));
            self.unread.reserve(4096);
            match net::recv(&self.socket, rustix::buffer::spare_capacity(&mut self.unread), flags) {
                Ok((0, _)) => return Err(io::Error::other("its agent has closed the connection")),
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Stops listening. A closed socket is always readable, and would cut every sleep short, so
    /// a descriptor that never is takes over its number.
    pub fn mute(&mut self) {
        self.is_muted = true;
        if let Ok(silent) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) {
            let _ = rustix::io::dup3(silent, &mut self.socket, rustix::io::DupFlags::CLOEXEC);
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        // Closing would not be enough while a forked child has the socket too.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}

//! Control messages, and the descriptors that go with them, over a Unix stream. Both ends use it.
//!
//! No call blocks unless it says so, so a stopped process at the far end holds nobody up.

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::{Serialize, de::DeserializeOwned};
use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;
use std::time::Instant;
use unisono_uapi::control::{self, MAX_MESSAGE_BYTES};

/// The most descriptors that go with a message, and that are kept untaken.
const MOST_FILES: usize = 8;
const READ_BYTES: usize = 16 << 10;

#[derive(Debug)]
struct Unsent {
    bytes: Vec<u8>,
    sent: usize,
    files: Vec<OwnedFd>,
}

/// One end of a control connection.
#[derive(Debug)]
pub struct Line {
    socket: OwnedFd,
    limit: usize,
    unread: Vec<u8>,
    read_to: usize,
    files: Vec<OwnedFd>,
    unsent: VecDeque<Unsent>,
}

impl Line {
    /// A line that takes messages of up to `limit` bytes from `socket`.
    pub fn new(socket: OwnedFd, limit: usize) -> Self {
        let (unread, files, unsent) = Default::default();
        Self { socket, limit, unread, read_to: 0, files, unsent }
    }

    /// A line to the daemon at `path`.
    pub fn to_daemon(path: &Path) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(Self::new(socket, MAX_MESSAGE_BYTES))
    }

    /// Sends `message`, or as much as fits. A broken line is noticed by reading it.
    pub fn send(&mut self, message: &impl Serialize) {
        self.send_encoded(control::encode(message), Vec::new());
    }

    /// Sends encoded messages, and `files` with the first of them.
    pub fn send_encoded(&mut self, bytes: Vec<u8>, files: Vec<OwnedFd>) {
        assert!(files.len() <= MOST_FILES);
        self.unsent.push_back(Unsent { bytes, sent: 0, files });
        self.flush();
    }

    /// Whether the kernel has taken everything.
    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Sends more of what did not fit. Returns whether that was all.
    pub fn flush(&mut self) -> bool {
        while let Some(Unsent { bytes, sent, files }) = self.unsent.front_mut() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
            let borrowed: Vec<_> = files.iter().map(AsFd::as_fd).collect();
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            if !borrowed.is_empty() {
                ancillary.push(SendAncillaryMessage::ScmRights(&borrowed));
            }
            let (rest, flags) = (&bytes[*sent..], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
            match net::sendmsg(&self.socket, &[IoSlice::new(rest)], &mut ancillary, flags) {
                Ok(len) if len == rest.len() => drop(self.unsent.pop_front()),
                Ok(len) => (*sent, *files) = (*sent + len, Vec::new()),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return false,
                Err(_) => {
                    // The far end must not wait for the rest.
                    let _ = net::shutdown(&self.socket, Shutdown::Write);
                    self.unsent.clear();
                }
            }
        }
        true
    }

    /// The next message, if it has come. The end of the stream is [`io::ErrorKind::UnexpectedEof`],
    /// and bad bytes are [`io::ErrorKind::InvalidData`] around a [`control::DecodeError`].
    pub fn poll<M: DeserializeOwned>(&mut self) -> io::Result<Option<M>> {
        loop {
            let decoded = control::decode_within(&self.unread[self.read_to..], self.limit);
            if let Some((message, len)) =
                decoded.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?
            {
                self.read_to += len;
                return Ok(Some(message));
            }
            self.unread.drain(..std::mem::take(&mut self.read_to));
            match self.read() {
                Ok(0) | Err(Errno::CONNRESET) => {
                    return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it has hung up"));
                }
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn read(&mut self) -> rustix::io::Result<usize> {
        let mut chunk = [0; READ_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let (into, flags) =
            (IoSliceMut::new(&mut chunk), RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT);
        let len = net::recvmsg(&self.socket, &mut [into], &mut ancillary, flags)?.bytes;
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.files = files.collect();
            }
        }
        self.unread.extend(&chunk[..len]);
        Ok(len)
    }

    /// The descriptors that came last. Those of a message come no later than it does.
    pub fn take_files(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.files)
    }

    /// Blocks until the next message has come, or `deadline` has passed.
    pub fn wait<M: DeserializeOwned>(&mut self, deadline: Option<Instant>) -> io::Result<M> {
        loop {
            let events = if self.flush() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
            if let Some(message) = self.poll()? {
                return Ok(message);
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "it does not answer"));
            }
            let left = left.and_then(|left| left.try_into().ok());
            match rustix::event::poll(&mut [PollFd::new(&self.socket, events)], left.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Line {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        // Closing would not be enough while a forked child has the socket too.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}

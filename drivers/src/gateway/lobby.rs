//! Connections to a gateway that have yet to say what they are for.

use crate::Nanos;
use crate::tcp::socket::{self, Role, Watcher};
use foldhash::HashMap;
use rustix::io::Errno;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use unisono_uapi::stream::HELLO_BYTES;

const PATIENCE: Nanos = 5_000_000_000;
/// The oldest caller makes way for a further one.
const MOST_CALLERS: usize = 1024;

#[derive(Debug)]
struct Caller {
    socket: OwnedFd,
    since: Nanos,
    hello: [u8; HELLO_BYTES],
    heard: usize,
}

#[derive(Debug)]
pub struct Lobby {
    listener: OwnedFd,
    watcher: Watcher,
    callers: HashMap<RawFd, Caller>,
    /// Callers may wait at the listener that its descriptor will not show again.
    must_accept: bool,
}

impl Lobby {
    pub fn new(listener: OwnedFd) -> io::Result<Self> {
        let watcher = Watcher::new()?;
        watcher.add(&listener, Role::Listener, false)?;
        Ok(Self { listener, watcher, callers: HashMap::default(), must_accept: false })
    }

    pub fn descriptor(&self) -> RawFd {
        self.watcher.descriptor()
    }

    /// Whether [`attend`](Self::attend) may have work that no descriptor shows.
    pub fn is_waiting(&self) -> bool {
        self.must_accept || !self.callers.is_empty()
    }

    /// Returns the connections whose hello has come.
    pub fn attend(&mut self, now: Nanos) -> Vec<(OwnedFd, [u8; HELLO_BYTES])> {
        let (mut ready, mut introduced) = (Vec::new(), Vec::new());
        self.watcher.collect(&mut ready);
        for (role, fd) in ready {
            self.must_accept |= role == Role::Listener;
            introduced.extend(self.listen_to(fd));
        }
        for _ in 0..MOST_CALLERS {
            if !self.must_accept {
                break;
            }
            match rustix::net::accept_with(&self.listener, socket::FLAGS) {
                Ok(socket) => introduced.extend(self.admit(socket, now)),
                Err(Errno::AGAIN) => self.must_accept = false,
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(_) => break,
            }
        }
        self.callers.retain(|_, caller| now < caller.since + PATIENCE);
        introduced
    }

    fn admit(&mut self, socket: OwnedFd, since: Nanos) -> Option<(OwnedFd, [u8; HELLO_BYTES])> {
        if self.callers.len() >= MOST_CALLERS {
            let (&oldest, _) = self.callers.iter().min_by_key(|(_, caller)| caller.since)?;
            self.callers.remove(&oldest);
        }
        self.watcher.add(&socket, Role::Call, false).ok()?;
        let fd = socket.as_raw_fd();
        self.callers.insert(fd, Caller { socket, since, hello: [0; HELLO_BYTES], heard: 0 });
        self.listen_to(fd)
    }

    fn listen_to(&mut self, fd: RawFd) -> Option<(OwnedFd, [u8; HELLO_BYTES])> {
        let caller = self.callers.get_mut(&fd)?;
        let heard = socket::recv(&caller.socket, &mut caller.hello[caller.heard..]);
        caller.heard += heard.unwrap_or(0);
        if heard.is_ok() && caller.heard < HELLO_BYTES {
            return None;
        }
        let Caller { socket, hello, .. } = self.callers.remove(&fd)?;
        self.watcher.remove(&socket);
        heard.is_ok().then_some((socket, hello))
    }
}

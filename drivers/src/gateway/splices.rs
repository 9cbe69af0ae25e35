//! TCP connections that pass through a gateway. Their bytes stay in the kernel, and one is read no
//! faster than its other end is written, so a slow receiver holds up only its own sender.

use crate::tcp::socket;
use crate::{Doing, Nanos};
use rustix::event::{Timespec, epoll};
use rustix::io::{Errno, Result};
use rustix::net::{self, Shutdown, sockopt};
use rustix::pipe::{self, PipeFlags, SpliceFlags};
use slab::Slab;
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;
use unisono_uapi::stream::{THROUGH, VACANT};

/// What one connection passes on in a turn, and so the most that is held for it.
const TURN_BYTES: usize = 256 << 10;
/// A packet's payload takes a slot of the pipe, however short it is.
const PIPE_BYTES: usize = 1 << 20;
const CONNECT_PATIENCE: Nanos = 1_000_000_000;
/// A tether whose next hop has missed two keepalives is ended, for its caller to notice.
const TETHER_PATIENCE: Nanos = 2_500_000_000;
/// When the kernel starts to ask whether an idle connection's machine is still there.
const IDLE: Duration = Duration::from_secs(30);

#[derive(Debug)]
struct End {
    socket: OwnedFd,
    /// What the socket had no room for. Meanwhile the other end is not read.
    unsent: Vec<u8>,
    has_ended: bool,
}

/// What a call is about.
#[derive(Clone, Copy, Debug)]
pub struct Purpose {
    /// Whether the next hop is the rank that was called.
    pub is_callee: bool,
    pub is_tether: bool,
}

#[derive(Debug)]
struct Splice {
    /// The caller's, and the next hop's.
    ends: [End; 2],
    purpose: Purpose,
    /// Until the next hop has accepted, when it was called.
    called_at: Option<Nanos>,
    /// For each end, whether it is listed to be served.
    is_due: [bool; 2],
}

#[derive(Debug)]
pub struct Splices {
    epoll: OwnedFd,
    /// Empty between turns.
    pipe: (OwnedFd, OwnedFd),
    all: Slab<Splice>,
    /// The ends that may have something to read, as a splice's number and 0 or 1.
    due: VecDeque<(usize, usize)>,
    /// The bytes passed on.
    pub bytes: u64,
}

fn or_nothing(result: Result<usize>) -> Result<usize> {
    if matches!(result, Err(Errno::AGAIN | Errno::INTR)) { Ok(0) } else { result }
}

impl End {
    fn new(socket: OwnedFd, unsent: Vec<u8>, is_tether: bool) -> Result<Self> {
        socket::keep_alive(&socket)?;
        if !is_tether {
            sockopt::set_tcp_keepidle(&socket, IDLE)?;
        }
        Ok(Self { socket, unsent, has_ended: false })
    }

    /// Returns whether nothing is left.
    fn resume(&mut self) -> Result<bool> {
        if !self.unsent.is_empty() {
            let sent = or_nothing(socket::send(&self.socket, &self.unsent))?;
            self.unsent = self.unsent.split_off(sent);
        }
        Ok(self.unsent.is_empty())
    }
}

impl Splice {
    /// Passes on one turn of what end `from` has sent. Returns how much that was.
    fn pass(&mut self, from: usize, (out, into): &(OwnedFd, OwnedFd)) -> Result<usize> {
        let [source, target] = self.ends.get_disjoint_mut([from, 1 - from]).expect("they differ");
        if !target.resume()? || source.has_ended {
            return Ok(0);
        }
        let len =
            match pipe::splice(&source.socket, None, into, None, TURN_BYTES, SpliceFlags::NONBLOCK)
            {
                Ok(0) => {
                    source.has_ended = true;
                    net::shutdown(&target.socket, Shutdown::Write)?;
                    return if target.has_ended { Err(Errno::PIPE) } else { Ok(0) };
                }
                Err(Errno::AGAIN | Errno::INTR) => return Ok(0),
                other => other?,
            };
        let sent =
            or_nothing(pipe::splice(out, None, &target.socket, None, len, SpliceFlags::NONBLOCK));
        target.unsent.resize(len - sent.unwrap_or(0), 0);
        if !target.unsent.is_empty() {
            let read = rustix::io::read(out, &mut target.unsent);
            assert_eq!(read, Ok(target.unsent.len()), "one read empties a pipe");
        }
        sent.map(|_| len)
    }

    /// Sends the hello if the next hop has accepted, and tells the caller what only a gateway can
    /// know. Returns whether it has accepted.
    fn connect(&mut self) -> Result<bool> {
        let Purpose { is_callee, is_tether } = self.purpose;
        match self.ends[1].resume() {
            Ok(true) => {
                self.called_at = None;
                self.ends[0].unsent.extend((is_callee && is_tether).then_some(THROUGH));
                Ok(true)
            }
            Err(Errno::CONNREFUSED) if is_callee => {
                socket::send(&self.ends[0].socket, &[VACANT]).and(Err(Errno::CONNREFUSED))
            }
            other => other,
        }
    }

    fn is_overdue(&self, now: Nanos) -> bool {
        match self.called_at {
            Some(called_at) => now > called_at + CONNECT_PATIENCE,
            None => {
                self.purpose.is_tether && socket::silence(&self.ends[1].socket) > TETHER_PATIENCE
            }
        }
    }
}

impl Splices {
    pub fn new() -> std::io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).doing("making an epoll set")?;
        let pipe =
            pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).doing("making a pipe")?;
        // A smaller pipe only makes turns shorter.
        let _ = pipe::fcntl_setpipe_size(&pipe.1, PIPE_BYTES);
        Ok(Self { epoll, pipe, all: Slab::new(), due: VecDeque::new(), bytes: 0 })
    }

    pub fn descriptor(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// Whether there is work that the descriptor does not show.
    pub fn has_backlog(&self) -> bool {
        !self.due.is_empty()
    }

    /// Calls `next` for `caller`, whose `hello` has been read.
    pub fn open(
        &mut self,
        caller: OwnedFd,
        hello: &[u8],
        next: SocketAddr,
        purpose: Purpose,
    ) -> Result<()> {
        let ends = [
            End::new(caller, Vec::new(), purpose.is_tether)?,
            End::new(socket::dial(next)?, hello.into(), purpose.is_tether)?,
        ];
        let (entry, called_at) = (self.all.vacant_entry(), Some(crate::now()));
        let interest = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
        for (end, End { socket, .. }) in ends.iter().enumerate() {
            let data = epoll::EventData::new_u64((entry.key() << 1 | end) as u64);
            epoll::add(&self.epoll, socket, data, interest)?;
        }
        entry.insert(Splice { ends, purpose, called_at, is_due: [false; 2] });
        Ok(())
    }

    fn list(&mut self, number: usize, end: usize) {
        if self.all.get_mut(number).is_some_and(|it| !std::mem::replace(&mut it.is_due[end], true))
        {
            self.due.push_back((number, end));
        }
    }

    fn collect(&mut self) {
        let mut room = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default()))
        else {
            return;
        };
        for event in events {
            let packed = { event.data }.u64() as usize;
            let (number, end) = (packed >> 1, packed & 1);
            self.list(number, end);
            if self.all.get(number).is_some_and(|splice| !splice.ends[end].unsent.is_empty()) {
                self.list(number, 1 - end);
            }
        }
    }

    /// Gives one connection a turn. Returns whether any had one.
    pub fn poll(&mut self) -> bool {
        self.collect();
        let Some((number, end)) = self.due.pop_front() else { return false };
        let Some(splice) = self.all.get_mut(number) else { return true };
        splice.is_due[end] = false;
        let outcome = match splice.called_at {
            Some(_) => splice.connect().map(|is_connected| [is_connected; 2]),
            None => splice.pass(end, &self.pipe).map(|len| {
                self.bytes += len as u64;
                [len > 0, false]
            }),
        };
        match outcome {
            Ok(are_due) => [end, 1 - end].into_iter().zip(are_due).for_each(|(end, is_due)| {
                if is_due {
                    self.list(number, end);
                }
            }),
            Err(_) => self.close(number),
        }
        true
    }

    fn close(&mut self, number: usize) {
        for End { socket, .. } in self.all.remove(number).ends {
            // A child that is just being started may hold it too.
            let _ = epoll::delete(&self.epoll, &socket);
        }
    }

    /// Ends the connections whose next hop does not answer.
    pub fn on_time(&mut self, now: Nanos) {
        let overdue = self.all.iter().filter(|(_, splice)| splice.is_overdue(now));
        Vec::from_iter(overdue.map(|(number, _)| number)).into_iter().for_each(|it| self.close(it));
    }
}

//! Opening connections, from either side. Only a proven peer's gets through.

use super::socket::{self, Role, Watcher};
use crate::Nanos;
use crate::seal::{Identity, Party, Purpose, ReplayWindow};
use foldhash::HashMap;
use rustix::io::Errno;
use rustix::net::{self, sockopt};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use unisono_uapi::packet::HEADER_BYTES;
use unisono_uapi::stream::{FOR_TETHER, HELLO_BYTES, Hello, VACANT};
use unisono_uapi::{Rank, WIRE_VERSION};
use zerocopy::{FromBytes, IntoBytes};

/// A connect that takes longer is given up, so that the next is not slowed by the kernel's backoff.
const CONNECT_PATIENCE: Nanos = 1_000_000_000;
/// How long a caller may take to say who it is.
const STRANGER_PATIENCE: Nanos = 5_000_000_000;
/// Callers that have yet to say who they are. The oldest makes way for a further one.
const MOST_STRANGERS: usize = 256;
/// How often the above, and a listener that lacked a descriptor, are looked at.
const ROUND: Nanos = 100_000_000;

/// What a call is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errand {
    pub peer: Rank,
    pub purpose: u8,
    /// The index of the address dialled, unless the peer called.
    pub way: Option<usize>,
}

/// Why a call came to nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// A host answered, and the endpoint is not there.
    Vacant,
    /// This process lacks a descriptor or memory.
    Exhausted(Errno),
    Other,
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::CONNREFUSED => Self::Vacant,
            Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOSPC => Self::Exhausted(errno),
            _ => Self::Other,
        }
    }
}

/// How a call ended. An open socket is still in the watcher's set.
pub type Outcome = (Errand, Result<OwnedFd, Failure>);

#[derive(Debug)]
struct Call {
    socket: OwnedFd,
    /// Ours, with its hello; or `None` for a stranger's.
    errand: Option<(Errand, Hello)>,
    is_connected: bool,
    since: Nanos,
    heard: [u8; HELLO_BYTES],
    heard_len: usize,
}

#[derive(Debug)]
struct Contact {
    incarnation: u64,
    addresses: Box<[SocketAddr]>,
    /// The addresses are gateways'.
    is_relayed: bool,
    calls_made: u64,
    replays: ReplayWindow,
}

#[derive(Debug)]
pub struct Door {
    listener: OwnedFd,
    pub identity: Identity,
    contacts: Vec<Option<Box<Contact>>>,
    calls: HashMap<RawFd, Call>,
    strangers: usize,
    must_accept: bool,
    next_round: Nanos,
    /// Calls that have ended, for the lane to take.
    pub outcomes: Vec<Outcome>,
    /// Connections turned away.
    pub refused: u64,
}

impl Door {
    pub fn new(
        listener: OwnedFd,
        identity: Identity,
        ranks: usize,
        watcher: &Watcher,
    ) -> std::io::Result<Self> {
        watcher.add(&listener, Role::Listener, false)?;
        Ok(Self {
            listener,
            identity,
            contacts: (0..ranks).map(|_| None).collect(),
            calls: HashMap::default(),
            strangers: 0,
            must_accept: false,
            next_round: 0,
            outcomes: Vec::new(),
            refused: 0,
        })
    }

    pub fn meet(&mut self, peer: Party, addresses: Box<[SocketAddr]>, is_relayed: bool) {
        let (incarnation, replays) = (peer.incarnation, ReplayWindow::default());
        let contact = Contact { incarnation, addresses, is_relayed, calls_made: 0, replays };
        self.contacts[peer.rank.index()] = Some(Box::new(contact));
    }

    pub fn grow(&mut self, ranks: usize) {
        self.contacts.resize_with(ranks, || None);
    }

    pub fn is_relayed(&self, peer: Rank) -> bool {
        self.contacts[peer.index()].as_ref().is_some_and(|contact| contact.is_relayed)
    }

    pub fn forget(&mut self, peer: Rank, watcher: &Watcher) {
        self.contacts[peer.index()] = None;
        let is_for_it =
            |_: &RawFd, call: &mut Call| call.errand.is_some_and(|(it, _)| it.peer == peer);
        self.calls.extract_if(is_for_it).for_each(|(_, call)| watcher.close(&call.socket));
    }

    /// A peer that has been met, and the number of its addresses.
    pub fn contact(&self, rank: Rank) -> Option<(Party, usize)> {
        let contact = self.contacts.get(rank.index())?.as_ref()?;
        Some((Party { rank, incarnation: contact.incarnation }, contact.addresses.len()))
    }

    /// Calls one of a known peer's addresses. An outcome follows.
    pub fn dial(&mut self, peer: Rank, purpose: u8, way: usize, watcher: &Watcher) {
        let Some(contact) = &mut self.contacts[peer.index()] else { return };
        contact.calls_made += 1;
        let hello = Hello {
            version: WIRE_VERSION,
            purpose,
            job: self.identity.job_on_wire(),
            caller: self.identity.own.rank.0.into(),
            callee: peer.0.into(),
            incarnation: contact.incarnation.into(),
            number: contact.calls_made.into(),
        };
        let errand = Errand { peer, purpose, way: Some(way) };
        let dialled = socket::dial(contact.addresses[way]);
        if let Err(errno) =
            dialled.and_then(|socket| self.add(socket, Some((errand, hello)), watcher))
        {
            self.outcomes.push((errand, Err(errno.into())));
        }
    }

    fn add(
        &mut self,
        socket: OwnedFd,
        errand: Option<(Errand, Hello)>,
        watcher: &Watcher,
    ) -> Result<(), Errno> {
        watcher.add(&socket, Role::Call, errand.is_some())?;
        let (fd, is_connected) = (socket.as_raw_fd(), errand.is_none());
        self.strangers += usize::from(errand.is_none());
        let call = Call {
            socket,
            errand,
            is_connected,
            since: crate::now(),
            heard: [0; HELLO_BYTES],
            heard_len: 0,
        };
        self.calls.insert(fd, call);
        // On a short path it is connected, or its hello has come, already.
        self.advance(fd, watcher);
        Ok(())
    }

    pub fn accept_all(&mut self, watcher: &Watcher) {
        for _ in 0..MOST_STRANGERS {
            match net::accept_with(&self.listener, socket::FLAGS) {
                Ok(socket) => {
                    if self.strangers >= MOST_STRANGERS {
                        let strangers = self.calls.iter().filter(|(_, call)| call.errand.is_none());
                        let oldest =
                            strangers.min_by_key(|(_, call)| call.since).map(|(&fd, _)| fd);
                        oldest
                            .into_iter()
                            .for_each(|fd| self.end(fd, Err(Failure::Other), watcher));
                    }
                    let _ = self.add(socket, None, watcher);
                }
                Err(Errno::AGAIN) => return self.must_accept = false,
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(_) => break,
            }
        }
        self.must_accept = true;
    }

    fn end(&mut self, fd: RawFd, result: Result<Errand, Failure>, watcher: &Watcher) {
        let Some(call) = self.calls.remove(&fd) else { return };
        self.strangers -= usize::from(call.errand.is_none());
        match result {
            Ok(errand) => self.outcomes.push((errand, Ok(call.socket))),
            Err(failure) => {
                watcher.close(&call.socket);
                self.refused += u64::from(call.errand.is_none());
                self.outcomes.extend(call.errand.map(|(errand, _)| (errand, Err(failure))));
            }
        }
    }

    /// Takes a call as far as it can go.
    pub fn advance(&mut self, fd: RawFd, watcher: &Watcher) {
        if let Some(result) = self.step(fd, watcher).transpose() {
            self.end(fd, result, watcher);
        }
    }

    fn sealed(
        &self,
        hello: Hello,
        peer: Rank,
        purpose: Purpose,
    ) -> Result<[u8; HELLO_BYTES], Failure> {
        let mut bytes = [0; HELLO_BYTES];
        bytes[..HEADER_BYTES].copy_from_slice(hello.as_bytes());
        let (party, _) = self.contact(peer).ok_or(Failure::Other)?;
        self.identity.seal_to(party, purpose).close(hello.number.get(), &mut bytes);
        Ok(bytes)
    }

    fn verify(
        &self,
        mut bytes: [u8; HELLO_BYTES],
        number: u64,
        peer: Rank,
        purpose: Purpose,
    ) -> Result<(), Failure> {
        let (party, _) = self.contact(peer).ok_or(Failure::Other)?;
        self.identity
            .seal_from(party, purpose)
            .open(number, &mut bytes)
            .map(drop)
            .ok_or(Failure::Other)
    }

    fn step(&mut self, fd: RawFd, watcher: &Watcher) -> Result<Option<Errand>, Failure> {
        let Some(call) = self.calls.get(&fd) else { return Ok(None) };
        if let Some((errand, hello)) = call.errand.filter(|_| !call.is_connected) {
            sockopt::socket_error(&call.socket)??;
            match socket::send(&call.socket, &self.sealed(hello, errand.peer, Purpose::Hello)?) {
                Ok(HELLO_BYTES) => watcher.change(&call.socket, Role::Call, false),
                Err(Errno::AGAIN) => return Ok(None),
                result => return Err(result.err().map_or(Failure::Other, Into::into)),
            }
            // A paused rank cannot answer, and its kernel's acceptance is what a tether is for.
            if errand.purpose == FOR_TETHER {
                return Ok(Some(errand));
            }
            socket::keep_alive(&call.socket)?;
        }
        let Some(call) = self.calls.get_mut(&fd) else { return Ok(None) };
        call.is_connected = true;
        call.heard_len += socket::recv(&call.socket, &mut call.heard[call.heard_len..])?;
        let heard = call.heard;
        match (call.errand, &heard[..call.heard_len]) {
            (Some(_), [VACANT, ..]) => Err(Failure::Vacant),
            (_, partial) if partial.len() < HELLO_BYTES => Ok(None),
            (Some((errand, hello)), _) => {
                sockopt::set_socket_keepalive(&call.socket, false)?;
                self.verify(heard, hello.number.get(), errand.peer, Purpose::Answer)
                    .map(|()| Some(errand))
            }
            (None, _) => self.answer(fd, heard).map(Some),
        }
    }

    fn answer(&mut self, fd: RawFd, heard: [u8; HELLO_BYTES]) -> Result<Errand, Failure> {
        let (hello, _) = Hello::read_from_prefix(&heard).map_err(|_| Failure::Other)?;
        let (own, socket) = (self.identity.own, &self.calls[&fd].socket);
        let called = Party { rank: Rank(hello.callee.get()), incarnation: hello.incarnation.get() };
        if (hello.version, hello.job, called) != (WIRE_VERSION, self.identity.job_on_wire(), own) {
            socket::send(socket, &[VACANT])?;
            return Err(Failure::Other);
        }
        // A caller whose arrival is not yet known here fails too, and calls again.
        let (peer, number) = (Rank(hello.caller.get()), hello.number.get());
        self.verify(heard, number, peer, Purpose::Hello)?;
        let contact = self.contacts[peer.index()].as_mut();
        if !contact.is_some_and(|contact| contact.replays.admit(number))
            || hello.purpose != FOR_TETHER
                && socket::send(socket, &self.sealed(hello, peer, Purpose::Answer)?)? != HELLO_BYTES
        {
            return Err(Failure::Other);
        }
        Ok(Errand { peer, purpose: hello.purpose, way: None })
    }

    /// Ends the calls that have taken too long.
    pub fn on_time(&mut self, now: Nanos, watcher: &Watcher) {
        if now < self.deadline() {
            return;
        }
        self.next_round = now + ROUND;
        let is_overdue = |call: &Call| match call.errand {
            None => now > call.since + STRANGER_PATIENCE,
            Some(_) if call.is_connected => socket::silence(&call.socket) > 2 * CONNECT_PATIENCE,
            Some(_) => now > call.since + CONNECT_PATIENCE,
        };
        let overdue: Vec<_> =
            self.calls.iter().filter(|(_, call)| is_overdue(call)).map(|(&fd, _)| fd).collect();
        for fd in overdue {
            // It may be this side that was away.
            let was_connected = self.calls[&fd].is_connected;
            self.advance(fd, watcher);
            if self.calls.get(&fd).is_some_and(|call| call.is_connected == was_connected) {
                self.end(fd, Err(Failure::Other), watcher);
            }
        }
        if self.must_accept {
            self.accept_all(watcher);
        }
    }

    /// When [`on_time`](Self::on_time) next has something to do.
    pub fn deadline(&self) -> Nanos {
        if self.calls.is_empty() && !self.must_accept { Nanos::MAX } else { self.next_round }
    }
}

/// When each of a peer's addresses may be dialled again.
#[derive(Debug, Default)]
pub struct Redial(Box<[(Nanos, Nanos)]>);

impl Redial {
    const FIRST_PAUSE: Nanos = 1_000_000;

    pub fn new(ways: usize) -> Self {
        Self(vec![(0, Self::FIRST_PAUSE); ways].into())
    }

    /// The ways due by `now`, which count as in use from here on.
    pub fn take_due(&mut self, now: Nanos) -> impl Iterator<Item = usize> {
        let due = self.0.iter_mut().enumerate().filter(move |(_, (at, _))| *at <= now);
        due.map(|(way, (at, _))| {
            *at = Nanos::MAX;
            way
        })
    }

    /// A way is out of use. The pause before its next call doubles up to `longest_pause`.
    pub fn release(&mut self, way: usize, longest_pause: Nanos) {
        let (at, pause) = &mut self.0[way];
        *at = crate::now() + longest_pause.min(*pause);
        *pause = pause.saturating_mul(2);
    }

    /// Makes every way that is out of use due now.
    pub fn hurry(&mut self) {
        self.0
            .iter_mut()
            .filter(|(at, _)| *at != Nanos::MAX)
            .for_each(|way| *way = (0, Self::FIRST_PAUSE));
    }

    pub fn deadline(&self) -> Nanos {
        self.0.iter().map(|(at, _)| *at).min().unwrap_or(Nanos::MAX)
    }
}

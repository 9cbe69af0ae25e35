//! First contact and its end: making, passing and accepting rings and segments.

use super::ring::{Consumer, Geometry, Producer};
use super::socket::{self, Mail};
use super::{Inbound, Outbound, Segment, Shm};
use crate::memory::Mapping;
use crate::{Doing, Loss, Refusal, Sink, unix};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::SocketType;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use unisono_uapi::shm::{LETTER_FILE, LETTER_RING, LETTER_SEGMENT, Letter};
use unisono_uapi::{MAX_RANKS, MOST_MODULES, Rank, WIRE_VERSION};

const NO_DESCRIPTOR: &str = "this process has no file descriptor left: raise `ulimit -n`";
/// Packets read from one socket at a time. More than a socket's queue holds.
const MAIL_BATCH: usize = 4096;

/// A connection's first letter, and what came with it.
#[derive(Debug)]
pub struct Ring {
    letter: Letter,
    file: OwnedFd,
    socket: OwnedFd,
}

/// Which socket an event is about.
#[derive(Clone, Copy)]
pub enum Token {
    Listener,
    Stranger(RawFd),
    Inbound(Rank),
    Outbound(Rank),
}

impl Token {
    fn pack(self) -> u64 {
        match self {
            Self::Listener => 0,
            Self::Stranger(fd) => 1 << 32 | fd as u64,
            Self::Inbound(peer) => 2 << 32 | u64::from(peer.0),
            Self::Outbound(peer) => 3 << 32 | u64::from(peer.0),
        }
    }

    fn unpack(packed: u64) -> Self {
        match packed >> 32 {
            0 => Self::Listener,
            1 => Self::Stranger(packed as RawFd),
            2 => Self::Inbound(Rank(packed as u32)),
            _ => Self::Outbound(Rank(packed as u32)),
        }
    }
}

pub fn watch(set: &OwnedFd, socket: &OwnedFd, token: Token) -> io::Result<()> {
    let data = epoll::EventData::new_u64(token.pack());
    epoll::add(set, socket, data, epoll::EventFlags::IN).doing("watching a socket")
}

pub fn unwatch(set: &OwnedFd, socket: &OwnedFd) {
    // The only failure is a socket that was never added.
    let _ = epoll::delete(set, socket);
}

impl Shm {
    pub(super) fn letter(&self, kind: u8, id: u64, count: u32, bytes: u64) -> Letter {
        let (rank, version) = (self.rank.0.into(), WIRE_VERSION);
        Letter {
            version,
            kind,
            rank,
            incarnation: self.incarnation.into(),
            id: id.into(),
            count: count.into(),
            bytes: bytes.into(),
        }
    }

    /// What a failure to reach `peer` means for the send that needed it.
    fn refusal(&mut self, peer: Rank, error: io::Error) -> Refusal {
        let loss = match Errno::from_io_error(&error) {
            // The latter: this user has as many descriptors in flight as it may have open.
            Some(Errno::AGAIN | Errno::TOOMANYREFS) => {
                self.must_retry = true;
                return Refusal::Full;
            }
            Some(Errno::CONNREFUSED | Errno::PIPE | Errno::CONNRESET) => Loss::Disconnected,
            Some(Errno::MFILE) => Loss::Broken(NO_DESCRIPTOR.into()),
            _ => Loss::Broken(error.to_string()),
        };
        self.losses.push((peer, loss));
        Refusal::Dead
    }

    #[cold]
    pub(super) fn connect(&mut self, peer: Rank) -> Result<(), Refusal> {
        let name = self.peers[peer.index()].name.ok_or(Refusal::Dead)?;
        if self.losses.iter().any(|(lost, _)| *lost == peer) {
            return Err(Refusal::Dead);
        }
        if self.must_retry {
            return Err(Refusal::Full);
        }
        let outbound = self.make_outbound(peer, name).map_err(|error| self.refusal(peer, error))?;
        self.peers[peer.index()].outbound = Some(Box::new(outbound));
        if peer == self.rank {
            // So that the very next poll finds a message to self.
            self.accept_all();
        }
        Ok(())
    }

    fn make_outbound(&self, peer: Rank, name: u64) -> io::Result<Outbound> {
        let geometry = self.geometry;
        let (mapping, file) = Mapping::create("unisono-ring", geometry.total_bytes())?;
        let socket = unix::connect(name, SocketType::SEQPACKET)?;
        let letter =
            self.letter(LETTER_RING, self.job, geometry.cells(), geometry.data_bytes().into());
        socket::send_letter(&socket, &letter, file.as_fd())?;
        watch(&self.epoll, &socket, Token::Outbound(peer))?;
        // SAFETY: the mapping was made for this geometry, and the peer only consumes.
        let ring = unsafe { Producer::new(mapping, geometry) };
        Ok(Outbound { ring, is_blocked: false, socket, shared_segments: Default::default() })
    }

    #[cold]
    pub(super) fn send_segment(&mut self, peer: Rank, segment: &Segment) -> Result<(), Refusal> {
        let letter = self.letter(
            LETTER_SEGMENT,
            segment.id(),
            segment.blocks(),
            segment.block_bytes() as u64,
        );
        self.send_file(peer, letter, segment.file())?;
        self.outbound(peer)?.shared_segments.insert(segment.id());
        Ok(())
    }

    /// The mark in the ring has the peer read the letter before any later frame.
    pub(super) fn send_file(
        &mut self,
        peer: Rank,
        letter: Letter,
        file: BorrowedFd<'_>,
    ) -> Result<(), Refusal> {
        let outbound = self.outbound(peer)?;
        if !outbound.ring.has_cell() {
            outbound.is_blocked = true;
            return Err(Refusal::Full);
        }
        if let Err(errno) = socket::send_letter(&outbound.socket, &letter, file) {
            return Err(self.refusal(peer, errno.into()));
        }
        outbound.ring.push_mark();
        Ok(())
    }

    pub(super) fn serve_sockets(&mut self, sink: &mut impl Sink) {
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((ready, unused)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))
        else {
            return;
        };
        if unused.is_empty() {
            // The listener may be among the events that did not fit.
            self.accept_all();
        }
        for event in ready {
            match Token::unpack({ event.data }.u64()) {
                Token::Listener => self.accept_all(),
                Token::Stranger(fd) => self.greet(fd),
                Token::Inbound(peer) => self.read_inbound_mail(peer, sink),
                Token::Outbound(peer) => self.read_outbound_mail(peer),
            }
        }
    }

    fn accept_all(&mut self) {
        loop {
            match unix::accept(&self.listener) {
                Ok(socket) => {
                    let fd = socket.as_raw_fd();
                    if watch(&self.epoll, &socket, Token::Stranger(fd)).is_ok() {
                        self.strangers.insert(fd, socket);
                        self.greet(fd);
                    }
                }
                Err(Errno::AGAIN) => return,
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(Errno::MFILE) => return self.give_up_on_newcomers(NO_DESCRIPTOR),
                Err(errno) => return self.give_up_on_newcomers(&errno.to_string()),
            }
        }
    }

    /// Somebody's ring cannot be accepted, and there is no telling whose. Failing all who might
    /// have sent it beats waiting for ever for its messages.
    fn give_up_on_newcomers(&mut self, why: &str) {
        unwatch(&self.epoll, &self.listener);
        for (rank, peer) in (0..).zip(&self.peers) {
            if peer.name.is_some() && peer.inbound.is_none() {
                self.losses.push((Rank(rank), Loss::Broken(why.into())));
            }
        }
    }

    /// Reads a new connection's first letter, which says whose it is.
    fn greet(&mut self, fd: RawFd) {
        let Some(mail) = self.strangers.get(&fd).map(socket::read_mail) else { return };
        if matches!(mail, Mail::Nothing | Mail::Doorbell) {
            return;
        }
        let Some(socket) = self.strangers.remove(&fd) else { return };
        unwatch(&self.epoll, &socket);
        let (letter, file) = match mail {
            Mail::Letter(letter, file) => (letter, file),
            Mail::NoDescriptorLeft => return self.give_up_on_newcomers(NO_DESCRIPTOR),
            _ => return,
        };
        let peer = Rank(letter.rank.get());
        if (letter.version, letter.kind, letter.id.get()) == (WIRE_VERSION, LETTER_RING, self.job)
            && peer.0 < MAX_RANKS + MOST_MODULES
        {
            self.unannounced
                .insert((peer, letter.incarnation.get()), Ring { letter, file, socket });
            self.admit(peer);
        }
    }

    pub(crate) fn grow(&mut self, ranks: usize) {
        self.peers.resize_with(ranks, Default::default);
    }

    /// Takes on a peer on this host. An earlier one of its rank must be forgotten.
    pub fn meet(&mut self, peer: Rank, incarnation: u64) {
        self.peers[peer.index()].name = Some(incarnation);
        self.admit(peer);
    }

    /// Makes the ring to `peer` now, if the host has so few ranks that this costs little. It spares
    /// a first message that work.
    pub fn prepare_ring(&mut self, peer: Rank) {
        if self.geometry == super::geometry_for(1) {
            let _ = self.outbound(peer);
        }
    }

    /// Starts to read `peer`'s ring, if both it and the news of that incarnation have come.
    fn admit(&mut self, peer: Rank) {
        let Some(entry) = self.peers.get(peer.index()) else { return };
        let awaited = entry.name.filter(|_| entry.inbound.is_none());
        let ring = awaited.and_then(|incarnation| self.unannounced.remove(&(peer, incarnation)));
        let Some(Ring { letter, file, socket }) = ring else { return };
        match self.make_inbound(peer, &letter, &file, socket) {
            Ok(inbound) => {
                self.peers[peer.index()].inbound = Some(Box::new(inbound));
                self.senders.push(peer);
            }
            Err(error) => self.break_off(peer, error),
        }
    }

    fn make_inbound(
        &self,
        peer: Rank,
        letter: &Letter,
        file: &OwnedFd,
        socket: OwnedFd,
    ) -> io::Result<Inbound> {
        let geometry = Geometry::new(letter.count.get(), letter.bytes.get())
            .filter(|geometry| *geometry == self.geometry)
            .ok_or_else(|| io::Error::other("its ring has other dimensions than this host's"))?;
        let mapping =
            Mapping::adopt(file.as_fd(), geometry.total_bytes()).doing("mapping its ring")?;
        watch(&self.epoll, &socket, Token::Inbound(peer))?;
        // SAFETY: `adopt` checked the size, and a peer's ring is accepted once.
        let ring = unsafe { Consumer::new(mapping, geometry) };
        let pid = unix::own_users_process(&socket).unwrap_or(0);
        Ok(Inbound::new(ring, socket, pid))
    }

    #[cold]
    pub(super) fn read_inbound_mail(&mut self, peer: Rank, sink: &mut impl Sink) {
        for _ in 0..MAIL_BATCH {
            let Some(inbound) = &self.peers[peer.index()].inbound else { return };
            match socket::read_mail(&inbound.socket) {
                Mail::Nothing => return,
                Mail::Doorbell => {}
                Mail::Letter(letter, file) if letter.kind == LETTER_SEGMENT => {
                    let (id, blocks, bytes) =
                        (letter.id.get(), letter.count.get(), letter.bytes.get());
                    match Segment::adopt(peer, id, blocks, bytes, file).doing("mapping its buffers")
                    {
                        Ok(segment) => sink.segment(segment),
                        Err(error) => self.break_off(peer, error),
                    }
                }
                Mail::Letter(letter, file) if letter.kind == LETTER_FILE => {
                    // Without the mapping, the segment is reached by messages.
                    if let Ok(mapping) = Mapping::adopt(file.as_fd(), letter.bytes.get() as usize) {
                        sink.file(letter.id.get(), mapping);
                    }
                }
                Mail::Closed => return self.losses.push((peer, Loss::Disconnected)),
                Mail::NoDescriptorLeft => self.break_off(peer, NO_DESCRIPTOR),
                Mail::Letter(..) | Mail::Malformed => {
                    self.break_off(peer, "it sent a malformed letter")
                }
            }
        }
    }

    fn read_outbound_mail(&mut self, peer: Rank) {
        let Some(outbound) = &self.peers[peer.index()].outbound else { return };
        let mail = std::iter::repeat_with(|| socket::read_mail(&outbound.socket));
        match mail.take(MAIL_BATCH).find(|mail| !matches!(mail, Mail::Doorbell)) {
            None | Some(Mail::Nothing) => {}
            Some(_) => self.losses.push((peer, Loss::Disconnected)),
        }
    }
}

//! The transport between ranks on one host: a ring in a memfd for each direction in use.

mod contact;
mod heap;
mod peer;
pub mod ring;
mod segment;
mod shuttle;
mod socket;
mod trail;

pub use heap::Heap;
pub use segment::{Block, Segment};

use crate::transport::LONGEST_SLEEP;
use crate::{Doing, Loss, Nanos, Refusal, Sink, Transport, unix};
use foldhash::HashMap;
use peer::{Inbound, Outbound, Peer, Taken};
use ring::Geometry;
use rustix::event::epoll;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use unisono_uapi::Rank;
use unisono_uapi::frame::BEGIN_OFFSET;
use unisono_uapi::shm::LETTER_FILE;

/// Frames taken from one peer in a row, so that no peer starves the others.
const LONGEST_RUN: u32 = 64;
/// A sleeper looks again this soon after asking for the doorbell; see `ring::take_flag`.
const FIRST_SLEEP: Nanos = 1_000_000;

/// A listener that exists before the job's ranks know of each other.
#[derive(Debug)]
pub struct Listener {
    socket: OwnedFd,
    incarnation: u64,
}

impl Listener {
    /// Listens under the endpoint's incarnation.
    pub fn bind(incarnation: u64) -> io::Result<Self> {
        let socket = unix::listen(incarnation, rustix::net::SocketType::SEQPACKET);
        socket
            .map(|socket| Self { socket, incarnation })
            .doing("opening the shared-memory listener")
    }
}

/// The shared-memory transport.
#[derive(Debug)]
pub struct Shm {
    peers: Vec<Peer>,
    /// The peers with an inbound ring.
    senders: Vec<Rank>,
    /// Where in `senders` the next poll starts.
    turn: usize,
    /// Frames taken in this turn.
    run: u32,
    geometry: Geometry,
    rank: Rank,
    incarnation: u64,
    job: u64,
    listener: OwnedFd,
    epoll: OwnedFd,
    /// Accepted connections whose first letter has not come yet.
    strangers: HashMap<RawFd, OwnedFd>,
    /// Rings that came before the news of their senders.
    unannounced: HashMap<(Rank, u64), contact::Ring>,
    /// Losses that `attend` has yet to report.
    losses: Vec<(Rank, Loss)>,
    /// A letter found the kernel's queues full, and no descriptor tells when they drain.
    must_retry: bool,
    /// While armed, when the sleep allowed ends.
    armed_until: Option<Nanos>,
}

impl Shm {
    /// The transport of `rank` in a job of `ranks`, with none but itself met yet. All of a host's
    /// ranks must give the same `ranks_on_host`, which sizes the rings.
    pub fn new(
        listener: Listener,
        job: u64,
        rank: Rank,
        ranks: usize,
        ranks_on_host: usize,
    ) -> io::Result<Self> {
        let Listener { socket: listener, incarnation } = listener;
        let own_name = |peer| (peer == rank.index()).then_some(incarnation);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).doing("making an epoll set")?;
        contact::watch(&epoll, &listener, contact::Token::Listener)?;
        Ok(Self {
            peers: (0..ranks)
                .map(|peer| Peer { name: own_name(peer), ..Peer::default() })
                .collect(),
            senders: Vec::new(),
            turn: 0,
            run: 0,
            geometry: geometry_for(ranks_on_host),
            rank,
            job,
            listener,
            incarnation,
            unannounced: HashMap::default(),
            epoll,
            strangers: HashMap::default(),
            losses: Vec::new(),
            must_retry: false,
            armed_until: None,
        })
    }

    /// The next frame from `peer`, which is valid until the transport is next used.
    #[inline(always)]
    fn take(&mut self, peer: Rank, sink: &mut impl Sink) -> Option<*const [u8]> {
        match self.peers[peer.index()].pop() {
            Taken::Nothing => None,
            Taken::Frame(frame) => Some(frame),
            other => self.take_after(other, peer, sink),
        }
    }

    #[cold]
    fn take_after(
        &mut self,
        mut taken: Taken,
        peer: Rank,
        sink: &mut impl Sink,
    ) -> Option<*const [u8]> {
        for _ in 0..self.geometry.cells() {
            match taken {
                Taken::Nothing => return None,
                Taken::Frame(frame) => return Some(frame),
                Taken::Mark => self.read_inbound_mail(peer, sink),
                Taken::Corrupt => break,
            }
            taken = self.peers[peer.index()].pop();
        }
        self.break_off(peer, "its ring holds an impossible frame");
        None
    }

    /// The next frame from anyone. A sender keeps its turn for a run of frames.
    #[inline]
    fn take_any(&mut self, sink: &mut impl Sink) -> Option<(Rank, *const [u8])> {
        for _ in 0..self.senders.len() {
            let (peer, turn) =
                self.senders.get(self.turn).map_or((self.senders[0], 0), |&peer| (peer, self.turn));
            let frame = self.take(peer, sink);
            self.run = if frame.is_some() { (self.run + 1) % LONGEST_RUN } else { 0 };
            self.turn = turn + usize::from(self.run == 0);
            if let Some(frame) = frame {
                return Some((peer, frame));
            }
        }
        None
    }

    /// Stops reading from `peer` at once.
    #[cold]
    fn break_off(&mut self, peer: Rank, why: impl ToString) {
        self.peers[peer.index()].inbound = None;
        self.losses.push((peer, Loss::Broken(why.to_string())));
    }

    #[inline(always)]
    fn outbound(&mut self, peer: Rank) -> Result<&mut Outbound, Refusal> {
        if self.peers[peer.index()].outbound.is_none() {
            self.connect(peer)?;
        }
        self.peers[peer.index()].outbound.as_deref_mut().ok_or(Refusal::Dead)
    }
}

/// Rings shrink as a host's ranks grow, which bounds an all-to-all's memory.
fn geometry_for(ranks_on_host: usize) -> Geometry {
    let data_bytes = ((4 << 20) / ranks_on_host.next_power_of_two()).clamp(32 << 10, 512 << 10);
    Geometry::new(data_bytes as u32 / 512, data_bytes as u64).expect("both are powers of two")
}

impl Transport for Shm {
    #[inline]
    fn frame_limit(&self, _peer: Rank) -> usize {
        self.geometry.frame_limit()
    }

    /// The receiver copies one frame out while the sender copies the next one in. Each frame
    /// also costs a trip between the cores, so small ones do not pay.
    #[inline]
    fn best_frame(&self, _peer: Rank, len: usize) -> usize {
        let payload = if len <= 2 << 20 { 32 << 10 } else { 64 << 10 };
        (payload + BEGIN_OFFSET).min(self.geometry.frame_limit())
    }

    #[inline(always)]
    fn send(
        &mut self,
        peer: Rank,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Refusal> {
        self.outbound(peer)?;
        if self.peers[peer.index()].push(len, fill) { Ok(()) } else { Err(Refusal::Full) }
    }

    #[inline(always)]
    fn poll(&mut self, from: Option<Rank>, sink: &mut impl Sink) -> Option<(Rank, &[u8])> {
        let (peer, frame) = match from {
            Some(peer) => (peer, self.take(peer, sink)?),
            None => self.take_any(sink)?,
        };
        // SAFETY: the result borrows the transport, which so cannot be used meanwhile.
        Some((peer, unsafe { &*frame }))
    }

    fn attend(&mut self, sink: &mut impl Sink) {
        self.must_retry = false;
        self.serve_sockets(sink);
        while !self.losses.is_empty() {
            let (peer, loss) = self.losses.remove(0);
            if self.peers[peer.index()].name.is_some() {
                self.forget(peer, sink);
                sink.lost(peer, loss);
            }
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.epoll.as_raw_fd()]
    }

    fn arm(&mut self) -> Option<Nanos> {
        let mut has_work = !self.losses.is_empty();
        let mut asked_anew = false;
        for peer in &mut self.peers {
            if let Some(inbound) = &mut peer.inbound {
                inbound.report();
                asked_anew |= inbound.ring.request_doorbell(true);
                has_work |= inbound.ring.is_ready();
            }
            if let Some(outbound) = peer.outbound.as_mut().filter(|outbound| outbound.is_blocked) {
                asked_anew |= outbound.ring.request_doorbell(true);
                outbound.is_blocked = !outbound.ring.has_room();
                has_work |= !outbound.is_blocked;
            }
        }
        let sleep = match asked_anew || self.must_retry {
            _ if has_work => 0,
            true => FIRST_SLEEP,
            false => LONGEST_SLEEP,
        };
        self.armed_until = Some(if has_work { Nanos::MAX } else { crate::now() + sleep });
        Some(sleep)
    }

    /// After a sleep that ran out the request stands, so that the next sleep may be long.
    fn disarm(&mut self) {
        if self.armed_until.take().is_some_and(|end| crate::now() < end) {
            for inbound in
                self.senders.iter().filter_map(|peer| self.peers[peer.index()].inbound.as_ref())
            {
                inbound.ring.request_doorbell(false);
            }
        }
    }

    fn forget(&mut self, peer: Rank, sink: &mut impl Sink) {
        // Its last words may be in a ring that is still waiting at the listener.
        self.serve_sockets(sink);
        for _ in 0..self.geometry.cells() {
            let Some(frame) = self.take(peer, sink) else { break };
            // SAFETY: the transport is not used meanwhile.
            sink.frame(peer, unsafe { &*frame });
        }
        let gone = std::mem::take(&mut self.peers[peer.index()]);
        // A forked child may hold the sockets open, and so keep them in the set.
        gone.inbound.inspect(|inbound| contact::unwatch(&self.epoll, &inbound.socket));
        gone.outbound.inspect(|outbound| contact::unwatch(&self.epoll, &outbound.socket));
        self.senders.retain(|&sender| sender != peer);
        self.losses.retain(|(lost, _)| *lost != peer);
    }

    /// A ring's socket tells of death. It is made at the second call, as most waits are short.
    fn watch(&mut self, peer: Rank) {
        let state = &mut self.peers[peer.index()];
        if state.inbound.is_none() && std::mem::replace(&mut state.is_watched, true) {
            let _ = self.outbound(peer);
        }
    }

    #[inline]
    fn shares_memory(&self, _peer: Rank) -> bool {
        true
    }

    #[inline]
    fn share(&mut self, peer: Rank, segment: &Segment) -> Result<(), Refusal> {
        if self.outbound(peer)?.shared_segments.contains(&segment.id()) {
            return Ok(());
        }
        self.send_segment(peer, segment)
    }

    fn pass(
        &mut self,
        peer: Rank,
        id: u64,
        file: BorrowedFd<'_>,
        len: usize,
    ) -> Result<(), Refusal> {
        self.send_file(peer, self.letter(LETTER_FILE, id, 0, len as u64), file)
    }

    fn read(&mut self, peer: Rank, address: u64, into: &mut [u8]) -> io::Result<()> {
        let inbound =
            self.peers[peer.index()].inbound.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        unix::read_process(inbound.pid, address, into)?;
        // Had the peer died or run another program, its pid could name other memory by now.
        if socket::has_hung_up(&inbound.socket) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }

    fn stands_by(&self, peer: Rank) -> bool {
        let inbound = self.peers[peer.index()].inbound.as_ref();
        inbound.is_some_and(|inbound| !inbound.ring.producer_has_left())
    }
}

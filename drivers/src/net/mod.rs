//! The lanes to other hosts as one transport: datagrams for short frames, and TCP for long ones.
//!
//! Each lane keeps its own frames in order. The protocol restores the order between them.

mod detour;
mod link;
mod netlink;
mod port;
mod vigil;

pub use detour::Detour;
pub use link::NetLink;
pub use netlink::{Interface, Netlink, Route};
pub(crate) use port::Map;
pub use port::{Io, Options, Port, Reach, Way};

use crate::reliable::Reliable;
use crate::seal::{Identity, Party};
use crate::tcp::Tcp;
use crate::transport::LONGEST_SLEEP;
use crate::{Flush, Link, Loss, Nanos, Refusal, Sink, Transport};
use foldhash::HashMap;
use std::cell::Cell;
use std::io;
use std::os::fd::RawFd;
use unisono_uapi::Rank;
use unisono_uapi::net::{Driver, LaneReport, NetCard};
pub(crate) use vigil::Standing;
use vigil::{Verdict, Vigil};

/// A message this long arrives sooner by TCP than in datagrams.
pub const STREAM_FROM: usize = 4 << 10;
/// Datagrams get at most twice this far ahead of a parcel, as the receiver must keep them.
const MOST_OVERTAKING_BYTES: usize = 4 << 20;
/// What the receiver needs to keep a frame, beyond its bytes.
const FRAME_KEEPING_BYTES: usize = 64;
const MISMATCH: &str = "it differs from this rank in the driver or seal setting";

#[derive(Debug, Default)]
struct Peer {
    has_datagrams: bool,
    has_streams: bool,
    /// Bytes sent in datagrams since the parcels numbered `mark` and up were taken.
    overtaking: usize,
    mark: u32,
    host: Box<str>,
    /// For each way, its gateways.
    routes: Box<[Vec<String>]>,
}

/// The network transport.
#[derive(Debug)]
pub struct Net {
    datagrams: Reliable<NetLink>,
    streams: Tcp,
    peers: Vec<Peer>,
    rank: Rank,
    own: NetCard,
    /// Whether datagrams may come, which they do through conduits even where this side has only TCP.
    reads_datagrams: bool,
    /// A peer for which a long message found no connection.
    wants_stream: Cell<Option<Rank>>,
    /// Whether the next poll starts with TCP, so that neither lane starves the other.
    is_streams_turn: bool,
    vigils: HashMap<Rank, Vigil>,
    next_round: Nanos,
    host_timeout: Nanos,
    losses: Vec<(Rank, Loss)>,
}

impl Net {
    /// The transport on `port`, in a job of `ranks` of which none is met yet. A peer is lost when
    /// its host has been silent for `host_timeout`.
    pub fn new(
        port: Port,
        identity: Identity,
        ranks: usize,
        host_timeout: Nanos,
    ) -> io::Result<Self> {
        let (own, io) = (port.card.clone(), port.io);
        let (link, listener) = NetLink::new(port, ranks)?;
        let limit = link.largest_datagram();
        Ok(Self {
            rank: identity.own.rank,
            streams: Tcp::new(
                listener,
                identity.clone(),
                ranks,
                own.has_datagrams,
                io != Io::Sockets,
            )?,
            datagrams: Reliable::new(link, identity, ranks, limit),
            peers: (0..ranks).map(|_| Peer::default()).collect(),
            reads_datagrams: own.has_datagrams,
            own,
            wants_stream: Cell::new(None),
            is_streams_turn: false,
            vigils: HashMap::default(),
            next_round: 0,
            host_timeout,
            losses: Vec::new(),
        })
    }

    /// Takes on a peer, or says why it is out of reach. An earlier one of its rank must be forgotten.
    pub fn meet(
        &mut self,
        peer: Party,
        card: &NetCard,
        is_on_this_host: bool,
    ) -> Result<(), String> {
        let has_datagrams = self.own.has_datagrams && card.has_datagrams;
        let has_streams = self.own.has_streams && card.has_streams;
        if card.sealed != self.own.sealed || !(has_datagrams || has_streams) {
            return Err(MISMATCH.into());
        }
        let ways = self.datagrams.link_mut().meet(peer.rank, card, is_on_this_host)?;
        let is_sole_way = self.own.addresses.len() == 1 && card.addresses.len() == 1;
        self.streams.meet(peer, ways.iter().map(|way| way.address).collect(), is_sole_way, false);
        self.datagrams.meet(peer);
        let host = card.host.as_str().into();
        self.peers[peer.rank.index()] =
            Peer { has_datagrams, has_streams, host, ..Peer::default() };
        Ok(())
    }

    /// Makes room for the peers up to `ranks`, which is more than there were.
    pub(crate) fn grow(&mut self, ranks: usize) {
        self.peers.resize_with(ranks, Peer::default);
        self.streams.grow(ranks);
        self.datagrams.grow(ranks);
        self.datagrams.link_mut().grow(ranks);
    }

    pub(crate) fn is_for_neighbours(&self) -> bool {
        self.own.is_for_neighbours
    }

    pub(crate) fn rank(&self) -> Rank {
        self.rank
    }

    pub(crate) fn host_timeout(&self) -> Nanos {
        self.host_timeout
    }

    /// The datagram lane.
    pub fn datagrams(&self) -> &Reliable<NetLink> {
        &self.datagrams
    }

    /// The link under the datagram lane.
    pub fn link_mut(&mut self) -> &mut NetLink {
        self.datagrams.link_mut()
    }

    /// The TCP lane.
    pub fn streams(&self) -> &Tcp {
        &self.streams
    }

    /// The state of the lanes to `peer`.
    pub fn report(&self, peer: Rank) -> LaneReport {
        let link = self.datagrams.link();
        // A peer that is not there is judged by this side's lanes alone.
        let state = &self.peers[peer.index()];
        let has_datagrams = state.has_datagrams || !state.has_streams && self.own.has_datagrams;
        let way = link.way(peer).filter(|_| has_datagrams);
        let driver = match way {
            None => Driver::Tcp,
            Some(_) if link.has_conduit_to(peer) => Driver::Tcp,
            Some(_) if link.bypasses_kernel(peer) => Driver::Xdp,
            Some(_) => Driver::Udp,
        };
        let mut report = self.datagrams.report(peer);
        (report.driver, report.address) = (driver, way.map(|way| way.address.ip()));
        report.gateways = state.routes.get(link.way_index(peer)).cloned().unwrap_or_default();
        self.streams.add_to_report(peer, &mut report);
        report
    }

    /// Whether a frame of `len` bytes goes by TCP.
    #[inline(always)]
    fn is_for_streams(&self, peer: Rank, len: usize) -> bool {
        !self.peers[peer.index()].has_datagrams || len > self.datagrams.frame_limit(peer)
    }

    #[inline(always)]
    fn send_datagram(
        &mut self,
        peer: Rank,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Refusal> {
        if self.may_overtake(peer, len) {
            self.datagrams.send(peer, len, fill)
        } else {
            Err(Refusal::Full)
        }
    }

    /// Whether a datagram may pass the parcels on their way to `peer`.
    #[inline]
    fn may_overtake(&mut self, peer: Rank, len: usize) -> bool {
        let state = &mut self.peers[peer.index()];
        if state.overtaking > MOST_OVERTAKING_BYTES {
            let Some(mark) = self.streams.mark_after(peer, state.mark) else { return false };
            (state.overtaking, state.mark) = (0, mark);
        }
        state.overtaking += len + FRAME_KEEPING_BYTES;
        true
    }

    /// Does for each lane what the other has asked of it.
    #[inline]
    fn exchange(&mut self) {
        if self.wants_stream.get().is_some()
            || !self.datagrams.link().to_tunnel.is_empty()
            || !self.streams.tunnelled.is_empty()
        {
            self.exchange_slowly();
        }
    }

    #[cold]
    fn exchange_slowly(&mut self) {
        if let Some(peer) = self.wants_stream.take() {
            self.streams.connect(peer);
        }
        let link = self.datagrams.link_mut();
        link.to_tunnel.drain(..).for_each(|(peer, bytes)| self.streams.tunnel(peer, &bytes));
        self.streams.flush(Flush::All);
        self.streams.tunnelled.drain(..).for_each(|bytes| link.take_from_tunnel(bytes));
    }

    /// Looks at each peer that this side depends on.
    fn keep_vigil(&mut self, now: Nanos) {
        self.next_round = now + vigil::ROUND;
        for peer in self.datagrams.debtors().chain(self.streams.debtors()) {
            self.vigils.entry(peer).or_insert_with(|| Vigil::new(now));
        }
        self.vigils.retain(|&peer, vigil| {
            let lanes = [self.datagrams.standing(peer), self.streams.standing(peer)];
            let state = &self.peers[peer.index()];
            match vigil.look(
                now,
                lanes,
                self.streams.tether_state(peer),
                &state.host,
                self.host_timeout,
            ) {
                Verdict::Dismiss => return false,
                Verdict::Wait => {}
                Verdict::Probe { knock, ping } => {
                    self.streams.tether(peer, ping);
                    if knock && state.has_datagrams {
                        self.datagrams.knock(peer);
                    }
                }
                Verdict::Lost(loss) => self.losses.push((peer, loss)),
            }
            true
        });
    }
}

impl Transport for Net {
    #[inline]
    fn frame_limit(&self, peer: Rank) -> usize {
        match self.peers[peer.index()].has_streams {
            true => self.streams.frame_limit(peer),
            false => self.datagrams.frame_limit(peer),
        }
    }

    /// Long messages go in datagrams too, until a connection has shown that TCP gets through.
    #[inline]
    fn best_frame(&self, peer: Rank, len: usize) -> usize {
        let state = &self.peers[peer.index()];
        if state.has_streams && (len >= STREAM_FROM || !state.has_datagrams) {
            if !state.has_datagrams || self.streams.is_connected(peer) {
                return self.streams.best_frame(peer, len);
            }
            self.wants_stream.set(Some(peer));
        }
        self.datagrams.frame_limit(peer)
    }

    #[inline]
    fn send(
        &mut self,
        peer: Rank,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Refusal> {
        if self.is_for_streams(peer, len) {
            self.streams.send(peer, len, fill)
        } else {
            self.send_datagram(peer, len, fill)
        }
    }

    #[inline]
    fn send_with_tail(
        &mut self,
        peer: Rank,
        head: usize,
        fill: impl FnOnce(&mut [u8]),
        tail: &[u8],
    ) -> Result<(), Refusal> {
        if self.is_for_streams(peer, head + tail.len()) {
            self.streams.send_with_tail(peer, head, fill, tail)
        } else {
            self.send_datagram(peer, head + tail.len(), crate::transport::join(head, fill, tail))
        }
    }

    #[inline]
    fn flush(&mut self, how: Flush) {
        self.datagrams.flush(how);
        self.streams.flush(how);
        self.exchange();
    }

    #[inline]
    fn is_holding(&self) -> bool {
        self.datagrams.is_holding() || self.streams.is_holding()
    }

    #[inline]
    fn wants_poll(&self) -> bool {
        self.datagrams.wants_poll() || self.streams.wants_poll()
    }

    #[inline]
    fn poll(&mut self, from: Option<Rank>, sink: &mut impl Sink) -> Option<(Rank, &[u8])> {
        if !self.reads_datagrams {
            return self.streams.poll(from, sink);
        }
        if self.streams.is_idle() {
            return self.datagrams.poll(from, sink);
        }
        self.exchange();
        self.is_streams_turn ^= true;
        if self.is_streams_turn {
            self.streams.poll(from, sink).or_else(|| self.datagrams.poll(from, sink))
        } else {
            self.datagrams.poll(from, sink).or_else(|| self.streams.poll(from, sink))
        }
    }

    fn attend(&mut self, sink: &mut impl Sink) {
        self.streams.attend(sink);
        self.exchange();
        self.datagrams.attend(sink);
        let now = crate::now();
        if now >= self.next_round {
            self.keep_vigil(now);
        }
        self.exchange();
        self.losses.append(&mut self.streams.losses);
        while let Some((peer, loss)) = self.losses.pop() {
            self.forget(peer, sink);
            sink.lost(peer, loss);
        }
    }

    fn descriptors(&self) -> Vec<RawFd> {
        [self.datagrams.link().descriptors(), self.streams.descriptors()].concat()
    }

    fn arm(&mut self) -> Option<Nanos> {
        self.exchange();
        let datagrams = self.datagrams.arm();
        self.exchange();
        let is_vigilant = !self.vigils.is_empty() || !self.is_settled();
        let round = is_vigilant.then(|| self.next_round.saturating_sub(crate::now()));
        let conduits = self.datagrams.link().patience();
        let limits = [datagrams, self.streams.arm(), round, conduits, Some(LONGEST_SLEEP)];
        limits.into_iter().flatten().min()
    }

    fn disarm(&mut self) {
        self.datagrams.disarm();
        self.streams.disarm();
    }

    fn is_settled(&self) -> bool {
        self.datagrams.is_settled() && self.streams.is_settled()
    }

    fn forget(&mut self, peer: Rank, sink: &mut impl Sink) {
        self.streams.forget(peer, sink);
        self.exchange();
        self.datagrams.forget(peer, sink);
        self.vigils.remove(&peer);
        self.losses.retain(|(lost, _)| *lost != peer);
        self.peers[peer.index()] = Peer::default();
    }

    fn watch(&mut self, peer: Rank) {
        let state = &self.peers[peer.index()];
        if state.has_datagrams || state.has_streams {
            let now = crate::now();
            self.vigils.entry(peer).or_insert_with(|| Vigil::new(now)).wanted_at = now;
        }
    }
}

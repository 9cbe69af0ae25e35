//! The TCP transport: sealed parcels, striped over a connection for each way to a peer.

mod calls;
pub(crate) mod conduit;
mod door;
mod flow;
mod intake;
pub(crate) mod socket;
mod tether;
mod wire;

pub(crate) use socket::listen;
pub use tether::{Holding, TetherState};

use crate::agenda::{Agenda, Serviced};
use crate::net::Standing;
use crate::pool::{Inbox, Pool};
use crate::seal::{Identity, Party};
use crate::uring::Bell;
use crate::{Flush, Loss, Nanos, Refusal, Sink, Transport};
use door::Door;
use flow::{Flow, LONG_PARCEL};
use foldhash::HashMap;
use socket::{Role, Watcher};
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{OwnedFd, RawFd};
use tether::Tethers;
use unisono_uapi::Rank;
use unisono_uapi::net::LaneReport;
use unisono_uapi::packet::{HEADER_BYTES, RECORD_PREFIX, TAG_BYTES};
use unisono_uapi::stream::{FOR_DATA, MAX_BODY, TUNNELLED, WINDOW};

const PARCEL_OVERHEAD: usize = HEADER_BYTES + RECORD_PREFIX + TAG_BYTES;
/// Beside another lane: empty polls for which a connection is still read after its last use.
const WARMTH: u32 = 1024;

/// The transport.
#[derive(Debug)]
pub struct Tcp {
    /// Before the watcher, whose descriptor it refers to.
    bell: Bell,
    watcher: Watcher,
    door: Door,
    flows: Vec<Option<Box<Flow>>>,
    has_sole_way: Vec<bool>,
    agenda: Agenda,
    flushing: Vec<Rank>,
    tethers: HashMap<Rank, Tethers>,
    /// Sockets that were ready at the last look.
    ready: VecDeque<(Role, RawFd)>,
    /// The connection used last, which a poll reads directly, and for how many more empty polls.
    warm: Option<(Rank, RawFd, u32)>,
    /// Whether polls are shared with a quicker lane, which system calls would slow down.
    is_beside_other_lane: bool,
    polls: u32,
    inbox: Inbox,
    pool: Pool,
    wants_poll: bool,
    /// Parcels have come since the last sleep. One that holds no frame may still have made room.
    has_news: bool,
    /// Datagrams that came through a connection.
    pub(crate) tunnelled: Vec<Vec<u8>>,
    pub(crate) losses: Vec<(Rank, Loss)>,
}

impl Tcp {
    /// The transport on `listener`, in a job of `ranks` of which none is met yet.
    pub(crate) fn new(
        listener: OwnedFd,
        identity: Identity,
        ranks: usize,
        is_beside_other_lane: bool,
        may_use_ring: bool,
    ) -> io::Result<Self> {
        let watcher = Watcher::new()?;
        Ok(Self {
            bell: Bell::new(may_use_ring),
            door: Door::new(listener, identity, ranks, &watcher)?,
            watcher,
            flows: (0..ranks).map(|_| None).collect(),
            has_sole_way: vec![false; ranks],
            agenda: Agenda::new(),
            flushing: Vec::new(),
            tethers: HashMap::default(),
            ready: VecDeque::with_capacity(64),
            warm: None,
            is_beside_other_lane,
            polls: 0,
            inbox: Inbox::default(),
            pool: Pool::new(wire::BUFFER_BYTES),
            wants_poll: false,
            has_news: false,
            tunnelled: Vec::new(),
            losses: Vec::new(),
        })
    }

    /// `is_sole_way` says that neither side could ever have a second way to the other, and
    /// `is_relayed` that the addresses are gateways'.
    pub(crate) fn meet(
        &mut self,
        peer: Party,
        addresses: Box<[SocketAddr]>,
        is_sole_way: bool,
        is_relayed: bool,
    ) {
        self.door.meet(peer, addresses, is_relayed);
        self.has_sole_way[peer.rank.index()] = is_sole_way;
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.door.identity
    }

    pub(crate) fn grow(&mut self, ranks: usize) {
        self.door.grow(ranks);
        self.flows.resize_with(ranks, || None);
        self.has_sole_way.resize(ranks, false);
    }

    /// Connections that were turned away: not from this job, replayed, or too slow to say.
    pub fn refused(&self) -> u64 {
        self.door.refused
    }

    /// Whether no data has been wanted or sent, so that polls have nothing to find.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.agenda.open.is_empty()
    }

    #[inline]
    fn flow(&self, peer: Rank) -> Option<&Flow> {
        self.flows[peer.index()].as_deref()
    }

    #[inline]
    pub(crate) fn is_connected(&self, peer: Rank) -> bool {
        self.flow(peer).is_some_and(|flow| !flow.wires.is_empty())
    }

    fn is_owed_by(&self, peer: Rank) -> bool {
        self.flow(peer).is_some_and(|flow| flow.unacknowledged() > 0)
    }

    pub(crate) fn debtors(&self) -> impl Iterator<Item = Rank> {
        self.agenda.open.iter().copied().filter(|&peer| self.is_owed_by(peer))
    }

    pub(crate) fn standing(&self, peer: Rank) -> Standing {
        self.flow(peer).map_or_else(Standing::default, Flow::standing)
    }

    /// A mark for all that `peer` has been sent so far, once all before `mark` has arrived.
    pub(crate) fn mark_after(&self, peer: Rank, mark: u32) -> Option<u32> {
        self.flow(peer).map_or(Some(mark), |flow| flow.mark_after(mark))
    }

    pub(crate) fn add_to_report(&self, peer: Rank, report: &mut LaneReport) {
        let Some(flow) = self.flow(peer) else { return };
        report.retransmits += flow.retransmits;
        report
            .streams
            .extend(flow.wires.iter().filter_map(|wire| Some((wire.remote?, wire.bytes_sent))));
    }

    /// Makes the flow with `peer` if need be, and lists it as changed.
    #[inline]
    fn touch(&mut self, peer: Rank) -> Option<&mut Flow> {
        let slot = &mut self.flows[peer.index()];
        if slot.is_none() {
            let (party, ways) = self.door.contact(peer)?;
            *slot = Some(Box::new(Flow::new(
                &self.door.identity,
                party,
                ways,
                self.has_sole_way[peer.index()],
            )));
            self.agenda.open.push(peer);
        }
        let flow = slot.as_deref_mut()?;
        self.agenda.list(peer, &mut flow.is_listed);
        Some(flow)
    }

    /// Sends a datagram through a connection, if there is one with room.
    pub(crate) fn tunnel(&mut self, peer: Rank, datagram: &[u8]) {
        if self.is_connected(peer) {
            let _ =
                self.append(peer, TUNNELLED, datagram.len(), |room| room.copy_from_slice(datagram));
        } else {
            self.connect(peer);
        }
    }

    #[inline]
    fn append(
        &mut self,
        peer: Rank,
        flags: u8,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Refusal> {
        self.touch(peer).ok_or(Refusal::Dead)?;
        let flow = self.flows[peer.index()].as_deref_mut().ok_or(Refusal::Dead)?;
        let parcel_len = flow.append(&mut self.pool, flags, len, fill).ok_or(Refusal::Full)?;
        flow.burst.note_new_frame();
        self.agenda.has_new_frames = true;
        if parcel_len >= LONG_PARCEL {
            self.send_parcels(peer);
        }
        Ok(())
    }

    #[inline]
    fn send_parcels(&mut self, peer: Rank) {
        let Some(flow) = self.flows[peer.index()].as_deref_mut() else { return };
        flow.send_parcels(&self.watcher);
        self.wants_poll |= flow.has_unsent();
        if flow.wires.is_empty() {
            self.connect(peer);
            return;
        }
        let fd = flow.latest_wire();
        self.warm = Some((peer, fd, WARMTH));
        if flow.is_filling() && self.inbox.packets() < WINDOW {
            // A caller that only sends must see acknowledgements too.
            self.receive(peer, fd);
            self.wants_poll |= self.inbox.has_frames();
        }
    }

    fn flush_changed(&mut self, how: Flush) {
        // Sending may service and reorder the list.
        let mut peers = std::mem::take(&mut self.flushing);
        peers.clone_from(&self.agenda.changed);
        for &peer in &peers {
            let Some(flow) = self.flows[peer.index()].as_deref_mut() else { continue };
            if flow.burst.judge(how, self.agenda.epoch, crate::now) {
                self.agenda.is_holding = true;
            } else if flow.has_unsent() {
                self.send_parcels(peer);
            }
        }
        self.flushing = peers;
        if !self.agenda.is_holding {
            self.tick(false);
        }
    }

    /// Makes a [round](Agenda::round) of the flows.
    fn tick(&mut self, is_leaving: bool) {
        let now = crate::now();
        self.agenda.round(now, is_leaving, |peer, ack_by| {
            let flow = self.flows[peer.index()].as_deref_mut()?;
            let mut deadline = flow.service(now, ack_by, &self.watcher);
            if std::mem::take(&mut flow.is_broken) {
                self.losses.push((
                    peer,
                    Loss::Broken("its only connection broke with data on the way".into()),
                ));
            }
            if flow.wants_wires() {
                flow.redial
                    .take_due(now)
                    .for_each(|way| self.door.dial(peer, FOR_DATA, way, &self.watcher));
                deadline = deadline.min(flow.redial.deadline());
            }
            flow.is_listed = flow.burst.is_holding;
            Some(Serviced { deadline, is_listed: flow.is_listed })
        });
        self.door.on_time(now, &self.watcher);
        self.take_outcomes();
    }
}

impl Transport for Tcp {
    #[inline]
    fn frame_limit(&self, _peer: Rank) -> usize {
        MAX_BODY - RECORD_PREFIX
    }

    /// The receiver opens one parcel while the sender seals the next. The kernel's work goes by
    /// packets of up to 64 KiB, so a parcel fills whole ones.
    #[inline]
    fn best_frame(&self, peer: Rank, len: usize) -> usize {
        let packet = self
            .flow(peer)
            .and_then(|flow| flow.wires.first())
            .map_or(LONG_PARCEL, |it| it.packet_bytes);
        let packets = match len {
            0 => 1,
            // What is sealed should still be in the cache when the kernel copies it.
            _ if self.door.identity.is_sealed => 2,
            // The receiver copies nothing out until a parcel is whole.
            _ if len <= 512 << 10 => 2,
            _ => 4,
        };
        (packets * packet - PARCEL_OVERHEAD) & !63
    }

    #[inline]
    fn send_with_tail(
        &mut self,
        peer: Rank,
        head: usize,
        fill: impl FnOnce(&mut [u8]),
        tail: &[u8],
    ) -> Result<(), Refusal> {
        let flow = self.touch(peer).ok_or(Refusal::Dead)?;
        if tail.len() < LONG_PARCEL || flow.has_unsent() {
            return self.append(
                peer,
                0,
                head + tail.len(),
                crate::transport::join(head, fill, tail),
            );
        }
        let flow = self.flows[peer.index()].as_deref_mut().ok_or(Refusal::Dead)?;
        flow.append_long(&mut self.pool, head, fill, tail, &self.watcher).ok_or(Refusal::Full)?;
        self.send_parcels(peer);
        Ok(())
    }

    #[inline]
    fn send(
        &mut self,
        peer: Rank,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Refusal> {
        self.append(peer, 0, len, fill)
    }

    #[inline]
    fn flush(&mut self, how: Flush) {
        if self.agenda.begin_flush(how) {
            self.flush_changed(how);
        }
    }

    #[inline]
    fn is_holding(&self) -> bool {
        self.agenda.is_holding
    }

    #[inline]
    fn wants_poll(&self) -> bool {
        self.wants_poll
    }

    #[inline]
    fn poll(&mut self, _from: Option<Rank>, _sink: &mut impl Sink) -> Option<(Rank, &[u8])> {
        self.wants_poll = false;
        let (peer, place) = self.inbox.advance(&mut self.pool).or_else(|| {
            self.refill();
            self.inbox.advance(&mut self.pool)
        })?;
        Some((peer, self.inbox.frame(place)))
    }

    fn attend(&mut self, _sink: &mut impl Sink) {
        self.take_in();
        self.tick(false);
    }

    fn descriptors(&self) -> Vec<RawFd> {
        vec![self.watcher.descriptor()]
    }

    fn arm(&mut self) -> Option<Nanos> {
        self.flush(Flush::All);
        self.tick(true);
        if std::mem::take(&mut self.has_news)
            || self.inbox.has_frames()
            || !self.agenda.changed.is_empty()
            || !self.losses.is_empty()
        {
            return Some(0);
        }
        let deadline = self.agenda.deadline.min(self.door.deadline());
        (deadline != Nanos::MAX).then(|| deadline.saturating_sub(crate::now()))
    }

    fn disarm(&mut self) {}

    fn is_settled(&self) -> bool {
        self.debtors().next().is_none()
    }

    fn forget(&mut self, peer: Rank, sink: &mut impl Sink) {
        // A rank that was killed had no time to wait for acknowledgements.
        self.take_in();
        let wires = self.flow(peer).map(Flow::descriptors).unwrap_or_default();
        for fd in wires {
            (0..2 * WINDOW).take_while(|_| self.receive(peer, fd)).count();
        }
        self.inbox.drain(&mut self.pool, sink);
        let wires = self.flows[peer.index()].take().into_iter().flat_map(|flow| flow.wires);
        wires.for_each(|wire| self.watcher.close(&wire.socket));
        self.tethers.remove(&peer).into_iter().for_each(|it| it.close(&self.watcher));
        self.door.forget(peer, &self.watcher);
        self.agenda.forget(peer);
        self.losses.retain(|(lost, _)| *lost != peer);
        self.warm.take_if(|(warm, ..)| *warm == peer);
    }
}

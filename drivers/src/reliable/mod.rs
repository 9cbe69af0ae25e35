//! Makes a lossy [`Link`] a reliable, ordered and sealed [`Transport`].
//!
//! Frames are packed into numbered segments. Each transmission of a segment is a packet with a
//! fresh number and the latest acknowledgement. All that can wait, reading the clock included,
//! happens after the doorbell or while the link is idle.

mod connection;
pub(crate) mod inflow;
mod outflow;
mod path;

use crate::agenda::{Agenda, Serviced};
use crate::net::Standing;
use crate::pool::{Filled, Inbox, Pool};
use crate::seal::{Identity, Party};
use crate::{Flush, Link, Nanos, Refusal, Sink, Transport};
use connection::Connection;
use inflow::Arrival;
use std::os::fd::RawFd;
use unisono_uapi::net::LaneReport;
use unisono_uapi::packet::*;
use unisono_uapi::{Rank, WIRE_VERSION};
use zerocopy::FromBytes;

/// Packets taken from the link in one poll.
const POLL_BATCH: usize = 64;
/// Full segments that leave without waiting for a flush, so that the receiver can start.
const SEND_BATCH: usize = 16;
/// Polls between readings of the clock.
const POLLS_PER_TICK: u32 = 16;
/// After this long without a tick, acknowledgements may have lain unread.
const AWAY: Nanos = 200_000;

/// What has passed over the network, and what was dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Packets sent, of all kinds.
    pub packets_sent: u64,
    /// Authentic packets received.
    pub packets_received: u64,
    /// Segments sent again.
    pub retransmits: u64,
    /// Dropped: too short, too long, or not in the format.
    pub malformed: u64,
    /// Dropped: for another job or rank, or from a rank that has left.
    pub foreign: u64,
    /// Dropped: the seal or CRC is wrong.
    pub damaged: u64,
    /// Dropped: authentic, but seen before.
    pub replayed: u64,
}

/// One reading of the clock.
struct Tick {
    now: Nanos,
    /// The link was watched since the last tick.
    is_prompt: bool,
    /// Acknowledgements due by then leave now.
    ack_by: Nanos,
}

#[derive(Debug)]
enum Slot {
    /// Not met yet, or forgotten.
    Vacant,
    /// Met, with its incarnation.
    Unused(u64),
    Open(Box<Connection>),
}

/// A transport over the link `L`.
#[derive(Debug)]
pub struct Reliable<L> {
    link: L,
    identity: Identity,
    slots: Vec<Slot>,
    agenda: Agenda,
    inbox: Inbox,
    pool: Pool,
    last_tick: Nanos,
    polls_since_tick: u32,
    is_ack_urgent: bool,
    wants_poll: bool,
    /// Packets have come since the last sleep. One that holds no frame may still have made room.
    has_news: bool,
    counters: Counters,
}

impl<L: Link> Reliable<L> {
    /// A transport for a job of `ranks`, none of them met yet, that takes datagrams of up to `datagram_limit` bytes from `link`.
    pub fn new(link: L, identity: Identity, ranks: usize, datagram_limit: usize) -> Self {
        Self {
            slots: (0..ranks).map(|_| Slot::Vacant).collect(),
            last_tick: link.now(),
            link,
            identity,
            agenda: Agenda::new(),
            inbox: Inbox::default(),
            pool: Pool::new(datagram_limit),
            polls_since_tick: 0,
            is_ack_urgent: false,
            wants_poll: false,
            has_news: false,
            counters: Counters::default(),
        }
    }

    /// Takes on a peer, which the link must know. An earlier one of its rank must be forgotten.
    pub fn meet(&mut self, peer: Party) {
        self.slots[peer.rank.index()] = Slot::Unused(peer.incarnation);
    }

    pub(crate) fn grow(&mut self, ranks: usize) {
        self.slots.resize_with(ranks, || Slot::Vacant);
    }

    /// The link.
    pub fn link(&self) -> &L {
        &self.link
    }

    /// The link, to be changed.
    pub fn link_mut(&mut self) -> &mut L {
        &mut self.link
    }

    /// The counts so far.
    pub fn counters(&self) -> Counters {
        Counters { malformed: self.counters.malformed + self.inbox.malformed, ..self.counters }
    }

    fn connection(&self, peer: Rank) -> Option<&Connection> {
        let Slot::Open(connection) = &self.slots[peer.index()] else { return None };
        Some(connection)
    }

    /// The peers that have yet to acknowledge something.
    pub fn debtors(&self) -> impl Iterator<Item = Rank> {
        self.agenda.open.iter().copied().filter(|&peer| self.is_owed_by(peer))
    }

    pub(crate) fn standing(&self, peer: Rank) -> Standing {
        self.connection(peer).map_or_else(Standing::default, |it| Standing {
            heard: it.packets_received,
            owed: it.outflow.oldest(),
        })
    }

    fn is_owed_by(&self, peer: Rank) -> bool {
        self.connection(peer).is_some_and(|connection| !connection.outflow.is_empty())
    }

    /// The counts for `peer`.
    pub fn report(&self, peer: Rank) -> LaneReport {
        self.connection(peer).map_or_else(LaneReport::default, |connection| LaneReport {
            packets_sent: connection.outflow.packets_sent(),
            packets_received: connection.packets_received,
            retransmits: connection.retransmits,
            round_trip_ns: connection.outflow.round_trip(),
            ..LaneReport::default()
        })
    }

    /// Asks `peer` for a packet, as a sign of life.
    pub fn knock(&mut self, peer: Rank) {
        self.touch(peer);
        if let Slot::Open(connection) = &mut self.slots[peer.index()] {
            connection.send_bare(&mut self.link, ACK_NOW | PROBE, &mut self.counters);
            self.link.flush();
        }
    }

    /// Opens the connection to `peer` if need be, and lists it as changed.
    #[inline]
    fn touch(&mut self, peer: Rank) {
        match self.slots.get_mut(peer.index()) {
            Some(Slot::Open(connection)) => self.agenda.list(peer, &mut connection.is_listed),
            Some(&mut Slot::Unused(incarnation)) => self.open_connection(peer, incarnation),
            _ => {}
        }
    }

    #[cold]
    fn open_connection(&mut self, peer: Rank, incarnation: u64) {
        let connection = Connection::new(
            &self.identity,
            Party { rank: peer, incarnation },
            self.link.datagram_limit(peer),
        );
        self.slots[peer.index()] = Slot::Open(Box::new(connection));
        self.agenda.open.push(peer);
        self.touch(peer);
    }

    /// Makes a [round](Agenda::round) of the connections.
    fn tick(&mut self, is_leaving: bool) {
        let now = self.link.now();
        let is_prompt = now - std::mem::replace(&mut self.last_tick, now) < AWAY;
        let sent_before = self.counters.packets_sent;
        self.agenda.round(now, is_leaving, |peer, ack_by| {
            let Slot::Open(connection) = &mut self.slots[peer.index()] else { return None };
            let tick = Tick { now, is_prompt, ack_by };
            let deadline = connection.service(&mut self.link, &tick, &mut self.counters);
            connection.is_listed = connection.burst.is_holding;
            Some(Serviced { deadline, is_listed: connection.is_listed })
        });
        (self.is_ack_urgent, self.polls_since_tick) = (false, 0);
        if self.counters.packets_sent != sent_before {
            self.link.flush();
        }
    }

    /// Dates what has just left. A caller that only sends must also see acknowledgements, before
    /// its window closes or it takes silence for loss.
    fn after_doorbell(&mut self) {
        let now = self.link.now();
        let is_timer_due = self.agenda.deadline <= now;
        let mut is_filling = false;
        for peer in &self.agenda.changed {
            if let Slot::Open(connection) = &mut self.slots[peer.index()] {
                connection.outflow.stamp(now);
                is_filling |= connection.outflow.is_filling();
            }
        }
        if is_timer_due {
            self.link.attend();
        }
        if is_timer_due || is_filling {
            self.take_in();
        }
        self.tick(false);
    }

    /// Reads ahead for the sake of acknowledgements. Frames wait for the next poll.
    fn take_in(&mut self) {
        (0..POLL_BATCH).take_while(|_| self.inbox.packets() < POLL_BATCH && self.receive()).count();
        self.wants_poll |= self.inbox.has_frames();
    }

    /// Takes one datagram from the link. Returns false if there is none.
    #[inline]
    fn receive(&mut self) -> bool {
        // One copy: the link gets its buffer back at once, and frames come out aligned.
        let copied = self.link.recv(|datagram| {
            let mut bytes = self.pool.take();
            let len = bytes.get_mut(..datagram.len()).map_or(0, |room| {
                room.copy_from_slice(datagram);
                datagram.len()
            });
            Filled { bytes, len }
        });
        let Some(packet) = copied else { return false };
        if let Some(unused) = self.admit(packet) {
            self.pool.give(unused.bytes);
        }
        true
    }

    /// Checks and opens a packet, and acts on it. Returns it unless its frames are wanted.
    #[inline]
    fn admit(&mut self, mut packet: Filled) -> Option<Filled> {
        let header =
            Header::read_from_prefix(&packet.bytes[..packet.len]).map(|(header, _)| header);
        let Some(header) = header.ok().filter(|header| header.version == WIRE_VERSION) else {
            self.counters.malformed += 1;
            return Some(packet);
        };
        let peer = Rank(header.source.get());
        let is_ours = header.job == self.identity.job_on_wire()
            && header.destination.get() == self.identity.own.rank.0;
        if is_ours {
            self.touch(peer);
        }
        let Some(Slot::Open(connection)) = self.slots.get_mut(peer.index()).filter(|_| is_ours)
        else {
            self.counters.foreign += 1;
            return Some(packet);
        };
        let number = header.number.get();
        let Some(body_len) = connection.opener.open(number, &mut packet.bytes[..packet.len]) else {
            self.counters.damaged += 1;
            return Some(packet);
        };
        if !connection.replays.admit(number) {
            self.counters.replayed += 1;
            return Some(packet);
        }
        let sack_bytes = usize::from(header.flags & SACK_MASK) * 8;
        let Some(records_len) = body_len.checked_sub(sack_bytes) else {
            self.counters.malformed += 1;
            return Some(packet);
        };
        self.counters.packets_received += 1;
        connection.packets_received += 1;
        self.link.trust(peer, header.flags & PROBE != 0);
        packet.len = HEADER_BYTES + records_len;
        let (sack, _) = packet.bytes[packet.len..][..sack_bytes].as_chunks();
        connection.outflow.on_ack(&mut self.pool, header.ack.get(), sack);
        self.has_news = true;
        let wants_ack = header.flags & ACK_NOW != 0;
        if records_len == 0 {
            if wants_ack {
                connection.inflow.demand_ack();
                self.is_ack_urgent = true;
            }
            return Some(packet);
        }
        let arrival = connection.inflow.on_segment(header.segment.get(), packet, wants_ack);
        self.is_ack_urgent |= connection.inflow.is_ack_urgent();
        let mut next = match arrival {
            Arrival::InOrder(packet) => Some(packet),
            Arrival::Early => None,
            Arrival::Useless(packet) => return Some(packet),
        };
        while let Some(packet) = next {
            self.inbox.push(peer, packet);
            next = connection.inflow.next_in_order();
        }
        None
    }

    /// Receives until there is a frame to deliver, or no datagram.
    #[inline]
    fn refill(&mut self) {
        for _ in 0..POLL_BATCH {
            let has_come = self.receive();
            self.polls_since_tick += 1;
            if self.is_ack_urgent
                || self.polls_since_tick >= POLLS_PER_TICK && !self.inbox.has_frames()
                || !has_come && !self.agenda.changed.is_empty()
            {
                self.tick(false);
            }
            if !has_come || self.inbox.has_frames() {
                return;
            }
        }
    }
}

impl<L: Link> Transport for Reliable<L> {
    fn now(&self) -> Nanos {
        self.link.now()
    }

    #[inline]
    fn frame_limit(&self, peer: Rank) -> usize {
        connection::segment_limit(self.link.datagram_limit(peer)) - RECORD_PREFIX
    }

    #[inline]
    fn send(
        &mut self,
        peer: Rank,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Refusal> {
        self.touch(peer);
        let Slot::Open(connection) = &mut self.slots[peer.index()] else {
            return Err(Refusal::Dead);
        };
        if !connection.outflow.append(&mut self.pool, connection.segment_limit, len, fill) {
            return Err(Refusal::Full);
        }
        connection.burst.note_new_frame();
        self.agenda.has_new_frames = true;
        // In a burst of short frames, the last segment has only just been begun.
        let keep = usize::from(connection.burst.is_holding);
        if connection.outflow.unsent() > SEND_BATCH
            && connection.send_new(&mut self.link, keep, &mut self.counters)
        {
            self.link.flush();
            self.after_doorbell();
        }
        Ok(())
    }

    #[inline]
    fn flush(&mut self, how: Flush) {
        if !self.agenda.begin_flush(how) {
            return;
        }
        let mut has_sent = false;
        for peer in &self.agenda.changed {
            let Slot::Open(connection) = &mut self.slots[peer.index()] else { continue };
            let is_holding = connection.burst.judge(how, self.agenda.epoch, || self.link.now());
            self.agenda.is_holding |= is_holding;
            has_sent |= !is_holding && connection.send_new(&mut self.link, 0, &mut self.counters);
            let may_wait = if is_holding { SEND_BATCH } else { 0 };
            self.wants_poll |= connection.outflow.unsent() > may_wait;
        }
        if has_sent {
            self.link.flush();
            self.after_doorbell();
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
        self.link.attend();
        self.take_in();
        self.tick(false);
    }

    fn descriptors(&self) -> Vec<RawFd> {
        self.link.descriptors()
    }

    fn arm(&mut self) -> Option<Nanos> {
        self.flush(Flush::All);
        if std::mem::take(&mut self.has_news)
            || self.inbox.has_frames()
            || self.receive()
            || !self.link.arm()
        {
            return Some(0);
        }
        self.tick(true);
        (self.agenda.deadline != Nanos::MAX)
            .then(|| self.agenda.deadline.saturating_sub(self.last_tick))
    }

    fn disarm(&mut self) {
        // A packet would have ended the sleep, so nothing has lain unread.
        self.last_tick = self.link.now();
    }

    fn is_settled(&self) -> bool {
        self.debtors().next().is_none()
    }

    fn forget(&mut self, peer: Rank, sink: &mut impl Sink) {
        // A rank that was killed had no time to wait for acknowledgements.
        self.link.attend();
        (0..4 * WINDOW).take_while(|_| self.receive()).count();
        self.inbox.drain(&mut self.pool, sink);
        self.slots[peer.index()] = Slot::Vacant;
        self.agenda.forget(peer);
    }
}

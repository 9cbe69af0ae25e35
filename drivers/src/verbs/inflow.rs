//! From completions and rings to frames. Nothing that a peer sends is trusted.

use super::Verbs;
use super::contact::Stage;
use super::ibv::sys::{IBV_WC_SUCCESS, ibv_wc};
use super::outflow::Packet;
use super::port::RECEIVE;
use super::rail::{Step, Work};
use crate::{Flush, Sink};
use std::mem::MaybeUninit;
use std::ptr::{NonNull, slice_from_raw_parts};
use unisono_uapi::Rank;
use unisono_uapi::packet::split_record;
use unisono_uapi::verbs::*;
use zerocopy::FromBytes;

const COMPLETIONS_PER_POLL: usize = 16;
/// Rings are looked at first, but for one packet in this many, so that they starve nothing.
const RING_TURNS: u32 = 8;

#[derive(Debug, Default)]
pub struct Inflow {
    /// Packets of frames consumed, which is also the sequence number of the next.
    pub consumed: u16,
    /// That count, as the peer last heard it.
    reported: u16,
    /// Short packets that have come by send since the sleep with this number.
    pub streak: (u32, u64),
    /// How the peer broke the protocol. Nothing more is taken from it.
    pub fault: Option<&'static str>,
    /// Whether anything has come since the caller last had the peer watched.
    pub is_heard: bool,
    /// Whether anything has come at all.
    pub has_begun: bool,
}

impl Inflow {
    /// The credit for a packet that is leaving.
    #[inline(always)]
    pub fn report(&mut self) -> u16 {
        self.reported = self.consumed;
        self.consumed
    }
}

/// A packet in a receive buffer.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    peer: Rank,
    port: u8,
    rail: u8,
    buffer: u16,
    trailer: Trailer,
}

/// The packet whose frames are being yielded.
#[derive(Debug)]
pub struct Current {
    peer: Rank,
    /// The records that are left.
    records: NonNull<[u8]>,
    /// `None` if it lies in a ring.
    arrival: Option<Arrival>,
}

// SAFETY: it points into memory that the transport owns.
unsafe impl Send for Current {}

/// Where to look for a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Everywhere,
    /// Among those already taken from the device, and in this peer's ring.
    Arrived(Rank),
}

impl Verbs {
    /// Takes a batch of a port's completions. Returns how many there were.
    #[inline(always)]
    fn reap_port(&mut self, port: usize) -> usize {
        let mut room = [const { MaybeUninit::uninit() }; COMPLETIONS_PER_POLL];
        let Ok(completions) = self.ports[port].queues.poll(&mut room) else {
            self.ports[port].failure.get_or_insert_with(|| "polling for completions failed".into());
            return 0;
        };
        completions.iter().for_each(|completion| self.on_completion(port, completion));
        completions.len()
    }

    pub(super) fn reap_all_of(&mut self, port: usize) {
        while self.reap_port(port) == COMPLETIONS_PER_POLL {}
    }

    /// Takes a batch of completions from each port in use, and posts what they made room for.
    #[inline(always)]
    pub(super) fn reap(&mut self) {
        let mut count = 0;
        for port in 0..self.ports.len() {
            if !self.ports[port].owners.is_empty() {
                count += self.reap_port(port);
            }
        }
        if count > 0 && !self.unposted.is_empty() {
            self.post_waiting(Flush::UnlessBurst);
        }
    }

    #[inline]
    fn on_completion(&mut self, port: usize, completion: &ibv_wc) {
        self.has_news = true;
        // Of a failed one, only the id, the status and the queue pair count: ibv_poll_cq(3).
        let mut owner = self.ports[port].owners.get(&completion.qp_num).copied();
        if completion.status != IBV_WC_SUCCESS
            && let Some((peer, index)) = owner.take()
            && let Some(rail) = self.peers[peer.index()].rail(index)
            && rail.failure.is_none()
        {
            // The first is the cause. The queue pair is now in error, and flushes the rest.
            let library = self.ports[port].found.device.library;
            rail.failure = Some(library.status_text(completion.status));
            self.troubled.push(peer);
        }
        match (completion.wr_id & RECEIVE != 0, owner) {
            (true, Some((peer, rail))) => self.on_packet(peer, port, rail, completion),
            (true, None) => self.ports[port].recycle(completion.wr_id as u16),
            (false, Some((peer, rail))) => self.on_done(peer, port, rail, completion.wr_id),
            (false, None) => {}
        }
    }

    #[inline(always)]
    fn on_packet(&mut self, peer: Rank, port: usize, rail: usize, completion: &ibv_wc) {
        let (buffer, len) = (completion.wr_id as u16, completion.byte_len as usize);
        // SAFETY: the device has filled the buffer, and leaves it alone until it is recycled.
        let bytes = unsafe {
            std::slice::from_raw_parts(self.ports[port].start_of(buffer), len.min(PACKET_BYTES))
        };
        match (Trailer::read_from_suffix(bytes), &mut self.peers[peer.index()].connection) {
            (Ok((body, trailer)), Some(connection)) if body.len() == trailer.len.get().into() => {
                connection.outflow.take_credit(trailer.consumed.get());
                connection.inflow.has_begun = true;
                if trailer.content != Content::Credit as u8 {
                    let (port, rail) = (port as u8, rail as u8);
                    return self.arrivals.push_back(Arrival { peer, port, rail, buffer, trailer });
                }
            }
            _ => self.refuse(peer, "it sent a packet that is cut short"),
        }
        self.ports[port].recycle(buffer);
    }

    /// Retires the requests up to `id`.
    fn on_done(&mut self, peer: Rank, port: usize, index: usize, id: u64) {
        while let Some(connection) = &mut self.peers[peer.index()].connection
            && let Some(rail) = &mut connection.rails[index]
        {
            match rail.retire(id) {
                None if rail.backlog.is_empty() && connection.fetches.is_empty() => return,
                None => return self.advance_loans(peer),
                Some(Work::Packet { buffer: None, .. }) => {}
                Some(Work::Packet { buffer: Some(buffer), has_frames }) => {
                    connection.outflow.buffers_held -= u16::from(has_frames);
                    self.ports[port].give_back(buffer);
                }
                Some(Work::Probe) => {
                    rail.step = Step::Proven;
                    if connection.stage == Stage::Opening && rail.failure.is_none() {
                        (connection.stage, connection.lead) = (Stage::Open, index);
                    }
                }
                Some(work) => self.on_loan_work(peer, index, work, true),
            }
        }
    }

    #[cold]
    fn refuse(&mut self, peer: Rank, fault: &'static str) {
        if let Some(connection) = &mut self.peers[peer.index()].connection
            && connection.inflow.fault.is_none()
        {
            connection.inflow.fault = Some(fault);
            self.troubled.push(peer);
        }
    }

    /// The next frame. It is valid until the next call, or until its peer is forgotten.
    #[inline(always)]
    pub(super) fn next_frame(&mut self) -> Option<(Rank, *const [u8])> {
        self.next_frame_in(Scope::Everywhere)
    }

    /// Yields all that has come from `peer`, whose rails are closed, and what came before it.
    pub(super) fn drain(&mut self, peer: Rank, sink: &mut impl Sink) {
        while let Some((peer, frame)) = self.next_frame_in(Scope::Arrived(peer)) {
            // SAFETY: it is used before the next call.
            sink.frame(peer, unsafe { &*frame });
        }
    }

    #[inline(always)]
    fn next_frame_in(&mut self, scope: Scope) -> Option<(Rank, *const [u8])> {
        loop {
            if let Some(current) = &mut self.current {
                // SAFETY: the peer has no credit for this memory until the packet is released.
                let records = unsafe { current.records.as_ref() };
                if let Some((frame, rest)) = split_record(records) {
                    current.records = rest.into();
                    return Some((current.peer, frame));
                }
                self.release(records.is_empty());
            }
            self.current = Some(self.next_packet(scope)?);
        }
    }

    /// Whether a poll would yield something without asking the device.
    pub(super) fn has_packets(&mut self) -> bool {
        if self.current.as_ref().is_some_and(|it| it.records.is_empty()) {
            self.release(true);
        }
        self.current.is_some()
            || !self.arrivals.is_empty()
            || self.rings.peers().any(|peer| self.peek_ring(peer).is_some())
    }

    /// Ends the current packet, and gives its room back.
    #[inline]
    fn release(&mut self, is_well_formed: bool) {
        let Some(Current { peer, arrival, .. }) = self.current.take() else { return };
        let Some(connection) = &mut self.peers[peer.index()].connection else { return };
        let inflow = &mut connection.inflow;
        match arrival {
            Some(arrival) => self.ports[usize::from(arrival.port)].recycle(arrival.buffer),
            None => self.rings.clear(peer, inflow.consumed),
        }
        (inflow.consumed, inflow.is_heard) = (inflow.consumed.wrapping_add(1), true);
        // Any packet that waits will carry the credit.
        if inflow.consumed.wrapping_sub(inflow.reported) >= WINDOW / 2
            && connection.outflow.backlog() == 0
        {
            self.send_control(peer, Packet::Control(Content::Credit));
        }
        if !is_well_formed {
            self.refuse(peer, "it sent a frame that overruns its packet");
        } else if let Some(Arrival { rail, trailer, .. }) = arrival
            && usize::from(trailer.len.get()) <= SLOT_BYTES - TRAILER_BYTES
        {
            self.count_towards_ring(peer, rail.into());
        }
    }

    #[inline(always)]
    fn next_packet(&mut self, scope: Scope) -> Option<Current> {
        loop {
            if !self.arrivals.is_empty() {
                match self.take_arrival() {
                    None => continue,
                    packet => return packet,
                }
            }
            if let Scope::Arrived(peer) = scope {
                return self.take_from_ring(peer);
            }
            if self.rings.is_any_open() {
                self.ring_turns = self.ring_turns.wrapping_add(1);
                if !self.ring_turns.is_multiple_of(RING_TURNS)
                    && let packet @ Some(_) = self.take_from_any_ring()
                {
                    return packet;
                }
            }
            self.reap();
            if self.arrivals.is_empty() {
                return self.take_from_any_ring();
            }
        }
    }

    /// Works on the oldest arrival. Returns it if it has frames, or a packet that is due before it.
    #[inline(always)]
    fn take_arrival(&mut self) -> Option<Current> {
        let arrival = *self.arrivals.front()?;
        let Arrival { peer, port, buffer, trailer, .. } = arrival;
        let inflow = self.peers[peer.index()].connection.as_ref().map(|it| &it.inflow);
        let passed = |it: &Inflow| it.consumed.wrapping_sub(trailer.sequence.get()).cast_signed();
        let passed_by = inflow.filter(|it| it.fault.is_none()).map(passed);
        let start = self.ports[usize::from(port)].start_of(buffer);
        let body = slice_from_raw_parts(start, trailer.len.get().into());
        let has_frames = trailer.content == Content::Frames as u8;
        if has_frames && passed_by == Some(0) {
            self.arrivals.pop_front();
            let records = NonNull::new(body.cast_mut())?;
            return Some(Current { peer, records, arrival: Some(arrival) });
        } else if !has_frames && passed_by >= Some(0) {
            // Having no number of its own, it may have been passed by packets in the ring.
            // SAFETY: the buffer has not been recycled, and `on_packet` checked the length.
            if let Err(fault) = self.on_control(peer, trailer.content(), unsafe { &*body }) {
                self.refuse(peer, fault);
            }
        } else if let packet @ Some(_) = self.take_from_ring(peer) {
            // A receive completes only after the writes before it have been placed.
            return packet;
        } else {
            self.refuse(peer, "it sent packets out of order");
        }
        self.arrivals.pop_front();
        self.ports[usize::from(port)].recycle(buffer);
        None
    }

    /// The trailer and the end of the body of the next packet from `peer`, if its ring has that.
    #[inline(always)]
    fn peek_ring(&self, peer: Rank) -> Option<(Trailer, *mut u8)> {
        let inflow = &self.peers[peer.index()].connection.as_ref()?.inflow;
        self.rings.peek(peer, inflow.consumed).filter(|_| inflow.fault.is_none())
    }

    #[inline(always)]
    fn take_from_ring(&mut self, peer: Rank) -> Option<Current> {
        let (trailer, end) = self.peek_ring(peer)?;
        let connection = self.peers[peer.index()].connection.as_mut()?;
        let len = usize::from(trailer.len.get());
        if trailer.content != Content::Frames as u8
            || trailer.sequence.get() != connection.inflow.consumed
            || len > SLOT_BYTES - TRAILER_BYTES
            || !len.is_multiple_of(8)
        {
            self.refuse(peer, "it wrote a misplaced packet into its ring");
            return None;
        }
        connection.outflow.take_credit(trailer.consumed.get());
        let records = NonNull::slice_from_raw_parts(NonNull::new(end.wrapping_sub(len))?, len);
        Some(Current { peer, records, arrival: None })
    }

    #[inline(always)]
    fn take_from_any_ring(&mut self) -> Option<Current> {
        (0..self.rings.open_count()).find_map(|_| {
            let peer = self.rings.next_in_turn();
            self.take_from_ring(peer)
        })
    }
}

//! From frames to work requests: packets, their credit, and the choice of a send or a ring's slot.

use super::Verbs;
use super::contact::Connection;
use super::ibv::sys::*;
use super::port::Port;
use super::rail::{Chain, DEPTH, Work};
use crate::burst::Burst;
use crate::pool::write_record;
use crate::{Flush, Refusal};
use std::collections::VecDeque;
use unisono_uapi::Rank;
use unisono_uapi::packet::record_bytes;
use unisono_uapi::verbs::*;
use zerocopy::IntoBytes;

pub const BODY_BYTES: usize = PACKET_BYTES - TRAILER_BYTES;
/// With so little room or credit left, a caller that only sends should poll for more.
const RUNNING_LOW: usize = DEPTH / 3;

/// A packet that has not been posted.
#[derive(Clone, Copy, Debug)]
pub enum Packet {
    Frames { buffer: u16, len: u16 },
    Control(Content),
    OpenRing(RingAddress),
}

#[derive(Debug, Default)]
pub struct Outflow {
    /// Further frames join the last.
    waiting: VecDeque<Packet>,
    /// Packets of frames: those begun, those posted, and those that the peer has consumed.
    begun: u16,
    pub posted: u16,
    consumed: u16,
    pub buffers_held: u16,
    /// The peer's ring, while it is open.
    pub ring: Option<RingAddress>,
    burst: Burst,
    is_listed: bool,
}

impl Outflow {
    /// Takes the peer's count of consumed packets. One from a ring may be older than the last.
    #[inline(always)]
    pub fn take_credit(&mut self, consumed: u16) {
        if consumed.wrapping_sub(self.consumed) <= self.posted.wrapping_sub(self.consumed) {
            self.consumed = consumed;
        }
    }

    #[inline(always)]
    fn credit(&self) -> usize {
        usize::from(WINDOW - self.begun.wrapping_sub(self.consumed))
    }

    pub fn has_frames(&self) -> bool {
        self.begun != self.posted
    }

    pub fn backlog(&self) -> usize {
        self.waiting.len()
    }

    pub fn discard(&mut self, port: &mut Port) {
        for packet in self.waiting.drain(..) {
            if let Packet::Frames { buffer, .. } = packet {
                port.give_back(buffer);
            }
        }
    }

    #[inline(always)]
    fn append(
        &mut self,
        port: &mut Port,
        frame_len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Refusal> {
        let bytes = record_bytes(frame_len);
        assert!(bytes <= BODY_BYTES, "a frame is over the transport's limit");
        if !matches!(self.waiting.back(), Some(Packet::Frames { len, .. }) if usize::from(*len) + bytes <= BODY_BYTES)
        {
            let buffer = (self.credit() > 0).then(|| port.take_for_frames(self.buffers_held > 0));
            let buffer = buffer.flatten().ok_or(Refusal::Full)?;
            self.waiting.push_back(Packet::Frames { buffer, len: 0 });
            self.begun = self.begun.wrapping_add(1);
            self.buffers_held += 1;
        }
        if let Some(Packet::Frames { buffer, len }) = self.waiting.back_mut() {
            let start = port.start_of(*buffer).wrapping_add(usize::from(*len));
            // SAFETY: the buffer is this packet's until it is posted, and has that room.
            write_record(unsafe { std::slice::from_raw_parts_mut(start, bytes) }, frame_len, fill);
            *len += bytes as u16;
        }
        self.burst.note_new_frame();
        Ok(())
    }
}

impl Connection {
    /// Posts the waiting packets that there is room for, but for the last `kept`. Returns whether
    /// the rail still works.
    #[inline(always)]
    fn post_packets(&mut self, ports: &mut [Port], chain: &mut Chain, kept: usize) -> bool {
        let Self { rails, outflow, inflow, .. } = self;
        let Some(rail) = &mut rails[self.lead] else { return true };
        let port = &mut ports[rail.port];
        // Inline bytes are read during the post, so these buffers are free only after it.
        let (mut copied, mut copied_count) = ([0; DEPTH], 0);
        for _ in 0..rail.room().min(outflow.waiting.len().saturating_sub(kept)) {
            let packet = outflow.waiting[0];
            let (content, buffer, len) = match packet {
                Packet::Frames { buffer, len } => (Content::Frames, Some(buffer), len.into()),
                Packet::Control(content) => (content, port.take_for_control(), 0),
                Packet::OpenRing(_) => {
                    (Content::OpenRing, port.take_for_control(), size_of::<RingAddress>())
                }
            };
            let Some(buffer) = buffer else { break };
            outflow.waiting.pop_front();
            let (has_frames, sequence) = (content == Content::Frames, outflow.posted);
            let trailer = Trailer {
                sequence: sequence.into(),
                consumed: inflow.report().into(),
                len: (len as u16).into(),
                reserved: 0,
                content: content as u8,
            };
            let total = len + TRAILER_BYTES;
            // SAFETY: the buffer is this packet's, and a body leaves room for the trailer.
            let bytes = unsafe { std::slice::from_raw_parts_mut(port.start_of(buffer), total) };
            bytes[len..].copy_from_slice(trailer.as_bytes());
            if let Packet::OpenRing(ring) = packet {
                bytes[..len].copy_from_slice(ring.as_bytes());
            }
            let mut request = ibv_send_wr { opcode: IBV_WR_SEND, ..Default::default() };
            if let Some(ring) = outflow.ring.filter(|_| has_frames && total <= SLOT_BYTES) {
                let end = (usize::from(sequence % WINDOW) + 1) * SLOT_BYTES;
                request.opcode = IBV_WR_RDMA_WRITE;
                request.remote_addr = ring.address.get().wrapping_add((end - total) as u64);
                request.rkey = ring.key.get();
                chain.counters.ring_writes += 1;
            }
            let is_inline = total <= rail.pair.inline_bytes;
            if is_inline {
                request.send_flags = IBV_SEND_INLINE;
                copied[copied_count] = buffer;
                copied_count += 1;
            }
            outflow.posted = sequence.wrapping_add(has_frames.into());
            outflow.buffers_held -= u16::from(has_frames && is_inline);
            let work = Work::Packet { buffer: (!is_inline).then_some(buffer), has_frames };
            rail.stage(chain, work, request, port.span_of(buffer, total));
        }
        // SAFETY: each buffer stays its request's until that is done with it.
        let is_sound = unsafe { rail.post(chain) };
        chain.counters.inline += copied_count as u64;
        copied[..copied_count].iter().for_each(|&buffer| port.give_back(buffer));
        is_sound
    }
}

impl Verbs {
    /// Adds a frame to the packets for `peer`, whose connection is open.
    #[inline(always)]
    pub(super) fn append(
        &mut self,
        peer: Rank,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Refusal> {
        let connection = self.peers[peer.index()].connection.as_mut().ok_or(Refusal::Dead)?;
        let rail = connection.rails[connection.lead].as_ref().ok_or(Refusal::Dead)?;
        if !std::mem::replace(&mut connection.outflow.is_listed, true) {
            self.unposted.push(peer);
        }
        let result = connection.outflow.append(&mut self.ports[rail.port], len, fill);
        self.wants_poll |=
            result.is_err() || rail.room().min(connection.outflow.credit()) <= RUNNING_LOW;
        result
    }

    /// Sends a packet that has no frames, behind those that wait.
    pub(super) fn send_control(&mut self, peer: Rank, packet: Packet) {
        let Some(connection) = &mut self.peers[peer.index()].connection else { return };
        connection.outflow.waiting.push_back(packet);
        if !std::mem::replace(&mut connection.outflow.is_listed, true) {
            self.unposted.push(peer);
        }
        self.post_waiting(Flush::UnlessBurst);
    }

    /// Posts for every peer that has packets waiting.
    pub(super) fn post_waiting(&mut self, how: Flush) {
        self.unposted.retain(|&peer| {
            let Some(connection) = self.peers[peer.index()].open() else {
                // Credit can be due before the first probe is answered.
                return true;
            };
            let outflow = &mut connection.outflow;
            let is_held = outflow.burst.judge(how, self.epoch, crate::now)
                && matches!(outflow.waiting.back(), Some(Packet::Frames { .. }));
            if !connection.post_packets(&mut self.ports, &mut self.chain, is_held.into()) {
                self.troubled.push(peer);
            }
            let outflow = &mut connection.outflow;
            if !is_held && outflow.burst.is_under_way() {
                outflow.burst.note_sent(crate::now());
            }
            outflow.is_listed = !outflow.waiting.is_empty();
            outflow.is_listed
        });
    }
}

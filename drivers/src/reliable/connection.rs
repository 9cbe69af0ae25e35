//! Both halves of the exchange with one peer, and the packets that join them.

use super::Counters;
use super::inflow::Inflow;
use super::outflow::{Outflow, Transmit};
use super::path::ACK_DELAY;
use crate::burst::Burst;
use crate::seal::{Identity, Party, Purpose, ReplayWindow, Seal};
use crate::{Link, Nanos};
use unisono_uapi::packet::{HEADER_BYTES, Header, OVERHEAD_BYTES};
use unisono_uapi::{Rank, WIRE_VERSION};
use zerocopy::{FromZeros, IntoBytes};

/// Writes packets to one peer.
#[derive(Debug)]
struct Packer {
    peer: Rank,
    template: Header,
    seal: Seal,
}

impl Packer {
    #[inline]
    fn send(&self, link: &mut impl Link, inflow: &mut Inflow, (number, what): (u64, Transmit<'_>)) {
        let (ack, sack, words) = inflow.take_ack();
        let header = Header {
            flags: words as u8 | what.flags,
            number: number.into(),
            segment: what.segment.into(),
            ack: ack.into(),
            ..self.template
        };
        let sack_at = HEADER_BYTES + what.records.len();
        link.send(self.peer, sack_at + words * 8 + self.seal.trailer_bytes(), |packet| {
            packet[..HEADER_BYTES].copy_from_slice(header.as_bytes());
            if !what.records.is_empty() {
                packet[HEADER_BYTES..sack_at].copy_from_slice(what.records);
            }
            for (room, word) in packet[sack_at..].chunks_exact_mut(8).zip(&sack[..words]) {
                room.copy_from_slice(&word.to_le_bytes());
            }
            self.seal.close(number, packet);
        });
    }
}

#[derive(Debug)]
pub struct Connection {
    pub outflow: Outflow,
    pub inflow: Inflow,
    pub opener: Seal,
    pub replays: ReplayWindow,
    /// The most bytes of records in a segment.
    pub segment_limit: usize,
    /// Whether it is on the transport's list of connections to service.
    pub is_listed: bool,
    pub burst: Burst,
    pub packets_received: u64,
    pub retransmits: u64,
    packer: Packer,
}

pub fn segment_limit(datagram_limit: usize) -> usize {
    (datagram_limit - OVERHEAD_BYTES) & !7
}

impl Connection {
    pub fn new(identity: &Identity, party: Party, datagram_limit: usize) -> Self {
        let peer = party.rank;
        let template = Header {
            version: WIRE_VERSION,
            job: identity.job_on_wire(),
            source: identity.own.rank.0.into(),
            destination: peer.0.into(),
            ..Header::new_zeroed()
        };
        Self {
            outflow: Outflow::default(),
            inflow: Inflow::default(),
            opener: identity.seal_from(party, Purpose::Packet),
            replays: ReplayWindow::default(),
            segment_limit: segment_limit(datagram_limit),
            is_listed: false,
            packets_received: 0,
            retransmits: 0,
            packer: Packer { peer, template, seal: identity.seal_to(party, Purpose::Packet) },
            burst: Burst::default(),
        }
    }

    /// Sends a packet with no frames. `flags` may ask for one in return.
    pub fn send_bare(&mut self, link: &mut impl Link, flags: u8, counters: &mut Counters) {
        let bare = Transmit { segment: 0, records: &[], flags };
        self.packer.send(link, &mut self.inflow, (self.outflow.take_number(), bare));
        counters.packets_sent += 1;
    }

    /// Sends the new segments that the window allows. Returns whether there were any.
    #[inline]
    pub fn send_new(&mut self, link: &mut impl Link, keep: usize, counters: &mut Counters) -> bool {
        let before = counters.packets_sent;
        while let Some(transmit) = self.outflow.next_new(keep) {
            self.packer.send(link, &mut self.inflow, transmit);
            counters.packets_sent += 1;
        }
        counters.packets_sent != before
    }

    /// Repairs losses, and sends what the window has opened for and acknowledgements due by
    /// `ack_by`. Returns when it next needs to be called.
    #[inline]
    pub fn service(
        &mut self,
        link: &mut impl Link,
        clock: &super::Tick,
        counters: &mut Counters,
    ) -> Nanos {
        let now = clock.now;
        self.outflow.stamp(now);
        self.outflow.on_time(now, clock.is_prompt);
        if self.outflow.timeouts > 0 && self.outflow.has_losses() {
            link.doubt(self.packer.peer, self.outflow.timeouts);
        }
        while let Some(transmit) = self.outflow.next_repair(now) {
            self.packer.send(link, &mut self.inflow, transmit);
            counters.packets_sent += 1;
            counters.retransmits += 1;
            self.retransmits += 1;
        }
        if !self.burst.is_holding {
            self.send_new(link, 0, counters);
        }
        self.outflow.stamp(now);
        if self.inflow.ack_deadline(now, ACK_DELAY) <= clock.ack_by {
            self.send_bare(link, 0, counters);
        }
        self.burst.note_sent(now);
        self.outflow.deadline().min(self.inflow.ack_deadline(now, ACK_DELAY))
    }
}

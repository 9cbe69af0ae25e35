//! Both halves of the exchange with one peer, and the packets that join them.

use super::inflow::Inflow;
use super::outflow::{Outflow, Transmit};
use super::{Counters, Identity};
use crate::seal::{Party, ReplayWindow, Seal};
use crate::{Link, Nanos};
use unisono_uapi::packet::{ACK_NOW, HEADER_BYTES, Header, OVERHEAD_BYTES};
use unisono_uapi::{Rank, WIRE_VERSION};
use zerocopy::{FromZeros, IntoBytes};

/// Sends in a row that leave one by one before the next counts as part of a burst.
const BURST_AFTER_SENDS: u32 = 3;
/// The longest pause between the sends of a burst: about what a packet costs to send.
const BURST_GAP: Nanos = 2_000;
/// Even within a burst, everything leaves this often.
const LONGEST_HOLD: Nanos = 20_000;
/// Timeouts in a row after which the link should look the route up again.
const DOUBT_AFTER_TIMEOUTS: u32 = 8;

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
            flags: words as u8 | if what.wants_ack { ACK_NOW } else { 0 },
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

/// Tells a burst of sends from a lone one.
#[derive(Debug, Default)]
struct Burst {
    /// The transport's count of waits when `sends` was last right.
    epoch: u64,
    sends: u32,
    last_at: Nanos,
    held_since: Nanos,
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
    /// Whether the unsent segments wait for the rest of a burst.
    pub is_holding: bool,
    has_new_frames: bool,
    packer: Packer,
    burst: Burst,
}

pub fn segment_limit(datagram_limit: usize) -> usize {
    (datagram_limit - OVERHEAD_BYTES) & !7
}

impl Connection {
    pub fn new(identity: &Identity, peer: Rank, datagram_limit: usize) -> Self {
        let party = |rank: Rank| Party { rank, incarnation: identity.incarnations[rank.index()] };
        let seal =
            |from, to| Seal::derive(&identity.key, party(from), party(to), 0, identity.is_sealed);
        let template = Header {
            version: WIRE_VERSION,
            job: identity.job_on_wire(),
            source: identity.rank.0.into(),
            destination: peer.0.into(),
            ..Header::new_zeroed()
        };
        Self {
            outflow: Outflow::default(),
            inflow: Inflow::default(),
            opener: seal(peer, identity.rank),
            replays: ReplayWindow::default(),
            segment_limit: segment_limit(datagram_limit),
            is_listed: false,
            is_holding: false,
            has_new_frames: false,
            packer: Packer { peer, template, seal: seal(identity.rank, peer) },
            burst: Burst::default(),
        }
    }

    #[inline]
    pub fn note_new_frame(&mut self) {
        self.has_new_frames = true;
    }

    /// Decides whether the frames just taken belong to a burst. The clock is read only once the
    /// count suggests so, which keeps it off a lone send's path.
    #[inline]
    pub fn judge_burst(&mut self, link: &impl Link, epoch: u64) {
        if !std::mem::take(&mut self.has_new_frames) {
            return;
        }
        let burst = &mut self.burst;
        burst.sends = if burst.epoch == epoch { burst.sends.saturating_add(1) } else { 1 };
        burst.epoch = epoch;
        self.is_holding = burst.sends > BURST_AFTER_SENDS && {
            let now = link.now();
            if !self.is_holding {
                burst.held_since = now;
            }
            now - std::mem::replace(&mut burst.last_at, now) < BURST_GAP
                && now - burst.held_since < LONGEST_HOLD
        };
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
        if self.outflow.timeouts >= DOUBT_AFTER_TIMEOUTS && self.outflow.has_losses() {
            link.doubt(self.packer.peer);
        }
        while let Some(transmit) = self.outflow.next_repair(now) {
            self.packer.send(link, &mut self.inflow, transmit);
            counters.packets_sent += 1;
            counters.retransmits += 1;
        }
        if !self.is_holding {
            self.send_new(link, 0, counters);
        }
        self.outflow.stamp(now);
        if self.inflow.ack_deadline(now) <= clock.ack_by {
            let bare = Transmit { segment: 0, records: &[], wants_ack: false };
            self.packer.send(link, &mut self.inflow, (self.outflow.take_number(), bare));
            counters.packets_sent += 1;
        }
        // Time spent sending is no pause in a burst.
        self.burst.last_at = now;
        self.outflow.deadline().min(self.inflow.ack_deadline(now))
    }
}

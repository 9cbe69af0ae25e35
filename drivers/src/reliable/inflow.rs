//! The receiving half of a connection: it restores order and decides when to acknowledge.

use crate::Nanos;
use crate::pool::Filled;
use std::collections::VecDeque;
use unisono_uapi::packet::{SACK_WORDS, WINDOW};

/// Segments after which an acknowledgement leaves without waiting for a packet to ride on.
pub const ACK_EVERY: u32 = 16;

/// What became of a segment.
pub enum Arrival {
    /// It is next, and the caller delivers it.
    InOrder(Filled),
    /// It is kept until those before it have come.
    Early,
    /// It came before, or lies outside the window.
    Useless(Filled),
}

#[derive(Debug, Default)]
pub struct Inflow {
    /// The first segment that has not arrived.
    expected: u32,
    /// Segments that came early, from `expected` on.
    early: VecDeque<Option<Filled>>,
    unacked: u32,
    is_ack_urgent: bool,
    ack_deadline: Option<Nanos>,
}

impl Inflow {
    #[inline]
    pub fn on_segment(&mut self, segment: u32, packet: Filled, wants_ack: bool) -> Arrival {
        let index = segment.wrapping_sub(self.expected) as usize;
        self.unacked += 1;
        self.is_ack_urgent |=
            wants_ack || index != 0 || !self.early.is_empty() || self.unacked >= ACK_EVERY;
        if index == 0 {
            self.early.pop_front();
            self.expected = self.expected.wrapping_add(1);
            return Arrival::InOrder(packet);
        }
        if index >= WINDOW || self.early.get(index).is_some_and(Option::is_some) {
            return Arrival::Useless(packet);
        }
        if self.early.len() <= index {
            self.early.resize_with(index + 1, || None);
        }
        self.early[index] = Some(packet);
        Arrival::Early
    }

    /// An early segment whose turn has come.
    #[inline]
    pub fn next_in_order(&mut self) -> Option<Filled> {
        let packet = self.early.front_mut()?.take()?;
        self.early.pop_front();
        self.expected = self.expected.wrapping_add(1);
        Some(packet)
    }

    /// The acknowledgement for a packet about to leave, and the number of selective words in it.
    #[inline]
    pub fn take_ack(&mut self) -> (u32, [u64; SACK_WORDS], usize) {
        (self.unacked, self.is_ack_urgent, self.ack_deadline) = (0, false, None);
        let mut sack = [0; SACK_WORDS];
        for (index, packet) in self.early.iter().enumerate() {
            sack[index / 64] |= u64::from(packet.is_some()) << (index % 64);
        }
        (self.expected, sack, self.early.len().div_ceil(64))
    }

    /// Owes an acknowledgement at once, though no segment has come.
    pub fn demand_ack(&mut self) {
        self.unacked += 1;
        self.is_ack_urgent = true;
    }

    #[inline]
    pub fn is_ack_urgent(&self) -> bool {
        self.is_ack_urgent
    }

    /// When an acknowledgement must leave alone. The delay starts at the first call that owes one.
    #[inline]
    pub fn ack_deadline(&mut self, now: Nanos, delay: Nanos) -> Nanos {
        match self.unacked {
            0 => Nanos::MAX,
            _ if self.is_ack_urgent => now,
            _ => *self.ack_deadline.get_or_insert(now + delay),
        }
    }
}

//! The sending half of a connection: segments are kept, and sent again, until acknowledged.

use super::inflow::ACK_EVERY;
use super::path::{Congestion, RoundTrip};
use crate::Nanos;
use crate::pool::{Filled, Pool};
use std::collections::VecDeque;
use unisono_uapi::packet::{ACK_NOW, PROBE, WINDOW, record_bytes};

/// A packet is lost once one sent this many later has arrived.
const REORDERING_PACKETS: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Unsent,
    InFlight,
    Lost,
    /// Acknowledged selectively.
    Arrived,
}

#[derive(Debug)]
struct Segment {
    records: Filled,
    state: State,
    /// The packet that carried it last.
    number: u64,
    sent_at: Nanos,
    was_resent: bool,
}

/// A segment to put on the wire.
pub struct Transmit<'a> {
    pub segment: u32,
    pub records: &'a [u8],
    pub flags: u8,
}

#[derive(Debug, Default)]
pub struct Outflow {
    /// Every unacknowledged segment, from number `first` on.
    segments: VecDeque<Segment>,
    first: u32,
    /// How many of them have been sent at least once.
    sent: usize,
    /// How many of the last sent have no time yet. The clock is read after the doorbell.
    unstamped: usize,
    in_flight: usize,
    lost: usize,
    next_number: u64,
    /// The latest packet known to have arrived.
    newest_arrived: Option<u64>,
    /// The latest packet that carried a segment again.
    last_repair: Option<u64>,
    /// Some segment in flight may have been overtaken.
    has_gap: bool,
    /// When the segment just acknowledged was sent.
    pending_sample: Option<Nanos>,
    last_sent_at: Nanos,
    gap_deadline: Option<Nanos>,
    /// Timeouts since the last acknowledgement.
    pub timeouts: u32,
    may_probe: bool,
    round_trip: RoundTrip,
    congestion: Congestion,
}

impl Outflow {
    /// Has `fill` write a frame into the last unsent segment, or a new one of up to `limit` bytes.
    #[inline]
    pub fn append(
        &mut self,
        pool: &mut Pool,
        limit: usize,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let needed = record_bytes(len);
        assert!(needed <= limit);
        let is_full = self.segments.len() == WINDOW;
        match self.segments.back_mut() {
            Some(last) if last.state == State::Unsent && last.records.len + needed <= limit => {
                last.records.append_record(len, fill);
            }
            _ if is_full => return false,
            _ => {
                let mut records = Filled { bytes: pool.take(), len: 0 };
                records.append_record(len, fill);
                let state = State::Unsent;
                self.segments.push_back(Segment {
                    records,
                    state,
                    number: 0,
                    sent_at: 0,
                    was_resent: false,
                });
            }
        }
        true
    }

    #[inline]
    pub fn take_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number - 1
    }

    /// The oldest segment not yet acknowledged.
    pub fn oldest(&self) -> Option<u32> {
        (!self.is_empty()).then_some(self.first)
    }

    pub fn packets_sent(&self) -> u64 {
        self.next_number
    }

    pub fn round_trip(&self) -> Nanos {
        self.round_trip.smoothed
    }

    #[inline]
    pub fn unsent(&self) -> usize {
        self.segments.len() - self.sent
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    #[inline]
    pub fn has_losses(&self) -> bool {
        self.lost > 0
    }

    /// Whether it is time to look for acknowledgements, lest the window close.
    #[inline]
    pub fn is_filling(&self) -> bool {
        self.in_flight * 2 >= self.congestion.window().min(32)
    }

    /// The next segment not yet sent that the window allows, leaving the last `keep`.
    #[inline]
    pub fn next_new(&mut self, keep: usize) -> Option<(u64, Transmit<'_>)> {
        if self.unsent() <= keep || self.lost > 0 || self.in_flight >= self.congestion.window() {
            return None;
        }
        self.sent += 1;
        self.unstamped += 1;
        Some(self.launch(self.sent - 1))
    }

    /// The oldest lost segment, if the window allows it.
    #[inline]
    pub fn next_repair(&mut self, now: Nanos) -> Option<(u64, Transmit<'_>)> {
        if self.lost == 0 || (self.in_flight >= self.congestion.window() && !self.may_probe) {
            return None;
        }
        let index = self.segments.iter().position(|segment| segment.state == State::Lost)?;
        self.lost -= 1;
        self.may_probe = false;
        self.last_repair = Some(self.next_number);
        self.last_sent_at = now;
        self.segments[index].sent_at = now;
        self.segments[index].was_resent = true;
        Some(self.launch(index))
    }

    #[inline]
    fn launch(&mut self, index: usize) -> (u64, Transmit<'_>) {
        let number = self.take_number();
        self.in_flight += 1;
        // A wide window is acknowledged often anyway, and asking would cut its batches ever smaller.
        let window = self.congestion.window();
        let is_stuck = self.in_flight >= window && window < 2 * ACK_EVERY as usize;
        let segment = &mut self.segments[index];
        (segment.state, segment.number) = (State::InFlight, number);
        let transmit = Transmit {
            segment: self.first.wrapping_add(index as u32),
            records: &segment.records.bytes[..segment.records.len],
            flags: match segment.was_resent || is_stuck {
                true if self.timeouts > 0 => ACK_NOW | PROBE,
                true => ACK_NOW,
                false => 0,
            },
        };
        (number, transmit)
    }

    /// Dates the segments just sent.
    #[inline]
    pub fn stamp(&mut self, now: Nanos) {
        for index in self.sent - std::mem::take(&mut self.unstamped)..self.sent {
            self.segments[index].sent_at = now;
            self.last_sent_at = now;
        }
    }

    /// Takes in an acknowledgement. One for segments never sent is ignored.
    #[inline]
    pub fn on_ack(&mut self, pool: &mut Pool, ack: u32, sack: &[[u8; 8]]) {
        let count = ack.wrapping_sub(self.first) as usize;
        debug_assert_eq!(self.unstamped, 0);
        if count > self.sent {
            return;
        }
        for _ in 0..count {
            self.on_arrived(0);
            if let Some(segment) = self.segments.pop_front() {
                pool.give(segment.records.bytes);
            }
        }
        self.first = ack;
        self.sent -= count;
        for (word, bytes) in sack.iter().enumerate() {
            let bits = u64::from_le_bytes(*bytes);
            // Bit 0 would have moved `ack` on. Honouring it could leave nothing to time out.
            for index in (word * 64).max(1)..(word * 64 + 64).min(self.sent) {
                if bits >> (index % 64) & 1 == 1 {
                    self.on_arrived(index);
                    self.has_gap = true;
                }
            }
        }
    }

    #[inline]
    fn on_arrived(&mut self, index: usize) {
        let segment = &mut self.segments[index];
        match std::mem::replace(&mut segment.state, State::Arrived) {
            State::InFlight => self.in_flight -= 1,
            State::Lost => self.lost -= 1,
            State::Unsent | State::Arrived => return,
        }
        self.timeouts = 0;
        self.congestion.on_acked(segment.number);
        self.newest_arrived = self.newest_arrived.max(Some(segment.number));
        // Any segment sent before the last repair may owe its acknowledgement to that repair, and
        // would time the timeout, not the path.
        self.pending_sample = (Some(segment.number) > self.last_repair).then_some(segment.sent_at);
        self.has_gap |= segment.was_resent;
    }

    /// Finds what is lost by `now`. `is_prompt` says that acknowledgements were read as they came,
    /// and so time the path and not the program.
    #[inline]
    pub fn on_time(&mut self, now: Nanos, is_prompt: bool) {
        if let Some(sent_at) = self.pending_sample.take().filter(|_| is_prompt) {
            self.round_trip.sample(now.saturating_sub(sent_at).max(1));
        }
        if std::mem::take(&mut self.has_gap) || self.gap_deadline.is_some_and(|due| due <= now) {
            self.find_overtaken(now);
        }
        if self.probe_deadline().is_some_and(|due| due <= now) {
            self.probe();
        }
    }

    #[cold]
    fn find_overtaken(&mut self, now: Nanos) {
        self.gap_deadline = None;
        let Some(newest) = self.newest_arrived else { return };
        for segment in self.segments.range_mut(..self.sent) {
            if segment.state != State::InFlight || segment.number > newest {
                continue;
            }
            let due = segment.sent_at + self.round_trip.reordering_allowance();
            if segment.number + REORDERING_PACKETS <= newest || due <= now {
                segment.state = State::Lost;
                self.in_flight -= 1;
                self.lost += 1;
                self.congestion.on_lost(segment.number, self.next_number);
            } else {
                self.gap_deadline = Some(self.gap_deadline.map_or(due, |other| other.min(due)));
            }
        }
    }

    /// Silence may mean a busy peer, so a timeout resends one segment and leaves the window be.
    /// It is the newest: had the rest merely been slow, its acknowledgement condemns none.
    #[cold]
    fn probe(&mut self) {
        self.timeouts = self.timeouts.saturating_add(1);
        self.may_probe = true;
        let mut sent = self.segments.range_mut(..self.sent);
        if self.lost == 0
            && let Some(newest) = sent.rfind(|segment| segment.state == State::InFlight)
        {
            newest.state = State::Lost;
            self.in_flight -= 1;
            self.lost += 1;
        }
    }

    #[inline]
    fn probe_deadline(&self) -> Option<Nanos> {
        (self.in_flight > 0).then(|| self.last_sent_at + self.round_trip.timeout(self.timeouts))
    }

    /// When [`on_time`](Self::on_time) next has something to do.
    #[inline]
    pub fn deadline(&self) -> Nanos {
        self.probe_deadline().unwrap_or(Nanos::MAX).min(self.gap_deadline.unwrap_or(Nanos::MAX))
    }
}

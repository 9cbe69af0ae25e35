//! Tells a burst of sends, which is coalesced, from a lone one, which is never held back.

use crate::{Flush, Nanos};

/// Sends in a row that leave one by one before the next counts as part of a burst.
const BURST_AFTER_SENDS: u32 = 3;
/// The longest pause between the sends of a burst: about what a packet costs to send.
const BURST_GAP: Nanos = 2_000;
/// Even within a burst, everything leaves this often.
const LONGEST_HOLD: Nanos = 20_000;

#[derive(Debug, Default)]
pub struct Burst {
    /// Whether the unsent frames wait for the rest of a burst.
    pub is_holding: bool,
    has_new_frames: bool,
    /// The transport's count of waits when `sends` was last right.
    epoch: u64,
    sends: u32,
    last_at: Nanos,
    held_since: Nanos,
}

impl Burst {
    #[inline]
    pub fn note_new_frame(&mut self) {
        self.has_new_frames = true;
    }

    /// Whether so many sends have come in a row that the next is judged by the clock.
    #[inline]
    pub fn is_under_way(&self) -> bool {
        self.sends > BURST_AFTER_SENDS
    }

    /// Time spent sending is no pause in a burst.
    #[inline]
    pub fn note_sent(&mut self, now: Nanos) {
        self.last_at = now;
    }

    /// Decides at a flush whether to hold the frames taken so far. The clock is read only once the
    /// count suggests so, which keeps it off a lone send's path.
    #[inline]
    pub fn judge(&mut self, how: Flush, epoch: u64, clock: impl FnOnce() -> Nanos) -> bool {
        if std::mem::take(&mut self.has_new_frames) {
            self.sends = if self.epoch == epoch { self.sends.saturating_add(1) } else { 1 };
            self.epoch = epoch;
            self.is_holding = self.sends > BURST_AFTER_SENDS && {
                let now = clock();
                if !self.is_holding {
                    self.held_since = now;
                }
                now - std::mem::replace(&mut self.last_at, now) < BURST_GAP
                    && now - self.held_since < LONGEST_HOLD
            };
        }
        self.is_holding &= how == Flush::UnlessBurst;
        self.is_holding
    }
}

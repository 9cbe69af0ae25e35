//! What a sender has learnt about the way to a peer: its round trip and its capacity.

use crate::Nanos;
use unisono_uapi::packet::WINDOW;

/// How long a receiver waits for a packet of its own to carry an acknowledgement.
pub const ACK_DELAY: Nanos = 50_000;
const FIRST_TIMEOUT: Nanos = 2_000_000;
const SHORTEST_TIMEOUT: Nanos = 200_000;
const LONGEST_BACKOFF: Nanos = 250_000_000;
const LONGEST_TIMEOUT: Nanos = 1_000_000_000;
const FIRST_WINDOW: usize = 32;
const SMALLEST_WINDOW: usize = 4;

/// The round trip, smoothed as in RFC 6298.
#[derive(Debug, Default)]
pub struct RoundTrip {
    /// 0 before the first sample.
    pub smoothed: Nanos,
    variation: Nanos,
}

impl RoundTrip {
    #[inline]
    pub fn sample(&mut self, took: Nanos) {
        if self.smoothed == 0 {
            (self.smoothed, self.variation) = (took, took / 2);
        } else {
            self.variation = (3 * self.variation + self.smoothed.abs_diff(took)) / 4;
            self.smoothed = (7 * self.smoothed + took) / 8;
        }
    }

    /// How long to wait for an acknowledgement after `timeouts` waits in vain.
    #[inline]
    pub fn timeout(&self, timeouts: u32) -> Nanos {
        let first = match self.smoothed {
            0 => FIRST_TIMEOUT,
            smoothed => (smoothed + 4 * self.variation + ACK_DELAY).max(SHORTEST_TIMEOUT),
        };
        (first << timeouts.min(12)).min(first.clamp(LONGEST_BACKOFF, LONGEST_TIMEOUT))
    }

    /// How long an overtaken packet may still be on its way.
    pub fn reordering_allowance(&self) -> Nanos {
        if self.smoothed == 0 { FIRST_TIMEOUT } else { self.smoothed + self.smoothed / 4 }
    }
}

/// A congestion window in packets: slow start, then additive increase and halving.
#[derive(Debug)]
pub struct Congestion {
    window: usize,
    threshold: usize,
    acked_since_growth: usize,
    /// Losses of packets before this number belong to an episode already paid for.
    episode_end: u64,
}

impl Default for Congestion {
    fn default() -> Self {
        Self { window: FIRST_WINDOW, threshold: WINDOW, acked_since_growth: 0, episode_end: 0 }
    }
}

impl Congestion {
    #[inline]
    pub fn window(&self) -> usize {
        self.window
    }

    #[inline]
    pub fn on_acked(&mut self, number: u64) {
        if self.window == WINDOW || number < self.episode_end {
            return;
        }
        self.acked_since_growth += 1;
        if self.window < self.threshold || self.acked_since_growth >= self.window {
            self.window += 1;
            self.acked_since_growth = 0;
        }
    }

    pub fn on_lost(&mut self, number: u64, next_number: u64) {
        if number >= self.episode_end {
            self.episode_end = next_number;
            self.window = (self.window / 2).max(SMALLEST_WINDOW);
            self.threshold = self.window;
        }
    }
}

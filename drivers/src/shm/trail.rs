//! How a consumer follows a one-way stream, on processors that gain by [scrubbing](scrub).
//!
//! A consumer that has caught up polls the lines that its producer is about to write, which undoes
//! that gain. So it may *trail*: when it finds the ring empty, it looks away for some microseconds.
//! That only helps a producer that is held back by the ring, and delays the messages of any other.
//! Trailing is therefore tried for three laps of the ring, and kept only if the stream gets faster.
//!
//! [scrub]: crate::memory::scrub

use crate::Nanos;
use crate::memory::{SHORT_BYTES, should_scrub};

/// A trailing consumer looks away for as long as so many frames take, within these bounds.
const FRAMES_PER_ABSENCE: Nanos = 64;
const SHORTEST_ABSENCE: Nanos = 8_000;
const LONGEST_ABSENCE: Nanos = 32_000;
/// An absence that gathered fewer frames means that the stream has ended.
const FEWEST_GATHERED: u32 = 4;
/// A stream has so many frames for each that goes the other way.
const ONE_WAY_RATIO: u32 = 16;
/// Frames further apart than this are not held back by the ring.
const SLOWEST_FRAME: Nanos = 1_500;
/// The laps between trials grow fourfold after each that fails, within these bounds.
const FEWEST_LAPS_APART: u32 = 2;
const MOST_LAPS_APART: u32 = 1 << 14;
/// A success is tried anew after so many laps, as the stream may have sped up by itself.
const LONGEST_TRAIL: u32 = 256;
/// A frame counts as at least a cell's share of a lap.
const BYTES_PER_CELL: usize = 512;

#[derive(Debug)]
pub struct Trail {
    /// Frames of this length or more are scrubbed.
    pub scrubs_from: usize,
    lap_bytes: isize,
    left_in_lap: isize,
    frames: u32,
    /// When the lap began, and the counts of frames taken and sent then.
    lap_start: (Nanos, u32, u32),
    /// While trailing, the time that 1,024 frames took without.
    before: Option<Nanos>,
    laps: u32,
    laps_apart: u32,
    absence: Nanos,
    frames_at_absence: u32,
}

impl Trail {
    pub fn new(lap_bytes: u32) -> Self {
        let lap_bytes = if should_scrub() { lap_bytes as isize } else { isize::MAX };
        Self::with_laps_of(lap_bytes)
    }

    fn with_laps_of(lap_bytes: isize) -> Self {
        Self {
            scrubs_from: if lap_bytes == isize::MAX { usize::MAX } else { SHORT_BYTES },
            lap_bytes,
            left_in_lap: lap_bytes,
            frames: 0,
            lap_start: (0, 0, 0),
            before: None,
            laps: 0,
            laps_apart: FEWEST_LAPS_APART,
            absence: 0,
            frames_at_absence: 0,
        }
    }

    /// Counts a frame, and returns whether it is time to [end the lap](Self::end_lap).
    #[inline(always)]
    pub fn count(&mut self, len: usize) -> bool {
        self.frames = self.frames.wrapping_add(1);
        self.left_in_lap -= len.max(BYTES_PER_CELL) as isize;
        self.left_in_lap < 0
    }

    /// `sent` counts the frames that have gone the other way.
    #[cold]
    pub fn end_lap(&mut self, now: Nanos, sent: u32) {
        let (began, taken_before, sent_before) =
            std::mem::replace(&mut self.lap_start, (now, self.frames, sent));
        let frames = self.frames.wrapping_sub(taken_before).max(1);
        let is_one_way = sent.wrapping_sub(sent_before) <= frames / ONE_WAY_RATIO;
        let took = (now - began).saturating_mul(1024) / Nanos::from(frames);
        self.absence = (took / 1024 * FRAMES_PER_ABSENCE).clamp(SHORTEST_ABSENCE, LONGEST_ABSENCE);
        self.scrubs_from = if is_one_way { 0 } else { SHORT_BYTES };
        (self.left_in_lap, self.laps) = (self.lap_bytes, self.laps.saturating_add(1));
        match self.before {
            None if is_one_way && took < 1024 * SLOWEST_FRAME && self.laps >= self.laps_apart => {
                (self.before, self.laps) = (Some(took), 0);
                self.laps_apart = (4 * self.laps_apart).min(MOST_LAPS_APART);
                self.frames_at_absence = self.frames.wrapping_sub(FEWEST_GATHERED);
            }
            // The first laps only prepare the lines for the next.
            Some(before) if self.laps > 2 => {
                let is_faster = took < before - before / 5;
                if is_faster {
                    self.laps_apart = FEWEST_LAPS_APART;
                }
                if !is_faster || self.laps > LONGEST_TRAIL {
                    self.stop();
                }
            }
            _ => {}
        }
    }

    fn stop(&mut self) {
        (self.before, self.laps) = (None, 0);
    }

    #[inline(always)]
    pub fn is_trailing(&self) -> bool {
        self.before.is_some()
    }

    /// How long a trailing consumer that has found the ring empty is to look away.
    pub fn begin_absence(&mut self) -> Nanos {
        let gathered = self.frames.wrapping_sub(self.frames_at_absence);
        self.frames_at_absence = self.frames;
        if gathered < FEWEST_GATHERED {
            self.stop();
        }
        if self.is_trailing() { self.absence } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of a million frames, in percent, that are taken while trailing.
    fn trailed(plain_ns: Nanos, trailing_ns: Nanos, is_answered: bool) -> u32 {
        let (mut trail, mut now, mut trailed) = (Trail::with_laps_of(512 << 10), 0, 0);
        for frame in 0..1_000_000 {
            now += if trail.is_trailing() { trailing_ns } else { plain_ns };
            trailed += u32::from(trail.is_trailing());
            if trail.count(24) {
                trail.end_lap(now, if is_answered { frame } else { 0 });
            }
        }
        trailed.div_ceil(10_000)
    }

    #[test]
    fn only_a_one_way_stream_that_gains_by_it_is_trailed() {
        assert!(trailed(100, 30, false) >= 98);
        assert!(trailed(500, 500, false) <= 3, "a paced stream is only tried");
        assert_eq!(trailed(2_000, 30, false), 0);
        assert_eq!(trailed(100, 30, true), 0);
    }

    #[test]
    fn trailing_ends_with_an_absence_that_gathers_little() {
        let mut trail = Trail::with_laps_of(512 << 10);
        for now in (0..).step_by(50).take(3_000) {
            if trail.count(24) {
                trail.end_lap(now, 0);
            }
        }
        assert_eq!(trail.begin_absence(), SHORTEST_ABSENCE);
        trail.count(24);
        assert!(trail.begin_absence() == 0 && !trail.is_trailing());
    }
}

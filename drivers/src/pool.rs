//! Buffers of records, reused so that the steady state allocates nothing.

use crate::AlignedBytes;
use std::collections::VecDeque;
use std::ops::Range;
use unisono_uapi::Rank;
use unisono_uapi::packet::{HEADER_BYTES, RECORD_PREFIX, record_bytes, split_record};

/// Spare buffers past this total are freed.
const MOST_SPARE_BYTES: usize = 20 << 20;

/// Has `fill` write a frame of `len` bytes as the record that is all of `room`.
#[inline(always)]
pub fn write_record(room: &mut [u8], len: usize, fill: impl FnOnce(&mut [u8])) {
    let (prefix, frame) = room.split_at_mut(RECORD_PREFIX);
    prefix.copy_from_slice(&(len as u64).to_le_bytes());
    // Stale padding would show one peer a few bytes meant for another.
    if let Some(last_word) = frame.last_chunk_mut() {
        *last_word = [0; 8];
    }
    fill(&mut frame[..len]);
}

/// A buffer and how much of it is in use.
#[derive(Debug, Default)]
pub struct Filled {
    pub bytes: AlignedBytes,
    pub len: usize,
}

impl Filled {
    /// Has `fill` write a frame of `len` bytes as a further record.
    #[inline]
    pub fn append_record(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        write_record(&mut self.bytes[self.len..][..record_bytes(len)], len, fill);
        self.len += record_bytes(len);
    }
}

#[derive(Debug)]
pub struct Pool {
    buffer_bytes: usize,
    spare: Vec<AlignedBytes>,
}

impl Pool {
    pub fn new(buffer_bytes: usize) -> Self {
        Self {
            buffer_bytes,
            spare: Vec::with_capacity((MOST_SPARE_BYTES / buffer_bytes).min(1024)),
        }
    }

    #[inline]
    pub fn take(&mut self) -> AlignedBytes {
        self.spare.pop().unwrap_or_else(|| AlignedBytes::zeroed(self.buffer_bytes))
    }

    #[inline]
    pub fn give(&mut self, buffer: AlignedBytes) {
        if self.spare.len() < self.spare.capacity() {
            self.spare.push(buffer);
        }
    }
}

/// An opened packet whose frames from `at` on are still to be yielded.
#[derive(Debug)]
struct Undelivered {
    peer: Rank,
    packet: Filled,
    at: usize,
}

/// Opened packets, in the order in which their frames are due.
#[derive(Debug, Default)]
pub struct Inbox {
    packets: VecDeque<Undelivered>,
    /// Packets whose records overran them.
    pub malformed: u64,
}

impl Inbox {
    #[inline]
    pub fn push(&mut self, peer: Rank, packet: Filled) {
        self.packets.push_back(Undelivered { peer, packet, at: HEADER_BYTES });
    }

    #[inline]
    pub fn packets(&self) -> usize {
        self.packets.len()
    }

    #[inline]
    pub fn has_frames(&self) -> bool {
        self.packets.back().is_some_and(|last| last.at < last.packet.len)
    }

    /// Moves on to the next frame, and returns its sender and its [place](Self::frame).
    #[inline(always)]
    pub fn advance(&mut self, pool: &mut Pool) -> Option<(Rank, Range<usize>)> {
        loop {
            let Undelivered { peer, packet, at } = self.packets.front_mut()?;
            if let Some((frame, rest)) = split_record(&packet.bytes[*at..packet.len]) {
                let start = std::mem::replace(at, packet.len - rest.len()) + RECORD_PREFIX;
                return Some((*peer, start..start + frame.len()));
            }
            self.malformed += u64::from(*at < packet.len);
            pool.give(self.packets.pop_front()?.packet.bytes);
        }
    }

    /// The frame that [`advance`](Self::advance) has just placed.
    #[inline(always)]
    pub fn frame(&self, place: Range<usize>) -> &[u8] {
        &self.packets[0].packet.bytes[place]
    }

    pub fn drain(&mut self, pool: &mut Pool, sink: &mut impl crate::Sink) {
        while let Some((peer, place)) = self.advance(pool) {
            sink.frame(peer, self.frame(place));
        }
    }
}

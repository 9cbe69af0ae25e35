//! The floor on one host: a payload written in shared memory, a flag, and the payload read in place.
//!
//! It uses the caches as well as the library does. A reply goes where its request lay, and a stream
//! is scrubbed and trailed on the processors that gain by that.

use super::work::{Pair, read, write};
use anyhow::Result;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use unisono::{Endpoint, Rank, Tag};
use unisono_drivers::memory::{Mapping, Memory, scrub, should_scrub};
use unisono_drivers::now;

const TAG: Tag = Tag(2);
const CELLS: usize = 1024;
const INLINE_BYTES: usize = 56;
const CELLS_AT: usize = 4096;
const DATA_AT: usize = CELLS_AT + CELLS * 64;
const LEAST_DATA: usize = 512 << 10;
const SCRUBBED_PIECE: usize = 32 << 10;
const ABSENCE_NS: u64 = 16_000;
const PROBE_ROUND_TRIPS: usize = 1000;

/// Memory that ranks 0 and 1 both map: a half for each to write.
pub struct Board {
    memory: Mapping,
    half: usize,
    side: usize,
    sent: u32,
    received: u32,
    /// The other side's count of messages received, when last read.
    seen: u32,
    is_streaming: bool,
    scrubs: bool,
}

impl Board {
    /// A board for messages of up to `largest` bytes, if both ranks run on one machine and have a
    /// CPU each. Polling without one would only measure the scheduler.
    pub fn share(endpoint: &Endpoint, largest: usize) -> Result<Option<Self>> {
        let half = DATA_AT + (2 * largest.next_multiple_of(4096)).max(LEAST_DATA);
        let side = endpoint.rank().index();
        let other = Rank(1 - side as u32);
        let allowed = rustix::thread::sched_getaffinity(None)?;
        let only_cpu = (0..rustix::thread::CpuSet::MAX_CPU)
            .find(|&cpu| allowed.is_set(cpu))
            .filter(|_| allowed.count() == 1);
        let (own, file) = Mapping::create("unisono-bench", 2 * half)?;
        let token = u32::from_le_bytes(unisono_drivers::random()?);
        own.word(64).store(token, Release);
        let ours = [
            std::process::id(),
            file.as_raw_fd() as u32,
            token,
            only_cpu.map_or(u32::MAX, |cpu| cpu as u32),
        ];
        let mut theirs = ours;
        endpoint.send(other, TAG, &ours)?;
        endpoint.recv(other, TAG, &mut theirs)?;
        let open_theirs = || {
            let path = format!("/proc/{}/fd/{}", theirs[0], theirs[1]);
            // On another machine that path, if it exists, is somebody else's.
            std::fs::read_link(&path)
                .ok()
                .filter(|name| name.to_string_lossy().contains("unisono-bench"))?;
            let file = std::fs::File::options().read(true).write(true).open(path).ok()?;
            Mapping::adopt(file.as_fd(), 2 * half)
                .ok()
                .filter(|memory| memory.word(64).load(Acquire) == theirs[2])
        };
        let has_own_cpu = ours[3] == u32::MAX || ours[3] != theirs[3];
        let memory = if side == 0 { Some(own) } else { open_theirs() }.filter(|_| has_own_cpu);
        let mut they_have_it = [0u8];
        endpoint.send(other, TAG, &[u8::from(memory.is_some())])?;
        endpoint.recv(other, TAG, &mut they_have_it)?;
        Ok(memory.filter(|_| they_have_it == [1]).map(|memory| Self {
            memory,
            half,
            side,
            sent: 0,
            received: 0,
            seen: 0,
            is_streaming: false,
            scrubs: should_scrub(),
        }))
    }

    /// The median time in which a cache line passes from one rank to the other.
    pub fn line_ns(&mut self) -> f64 {
        let mut batches = [0; 5].map(|_| {
            let start = now();
            for _ in 0..PROBE_ROUND_TRIPS / 5 {
                if self.side == 1 {
                    let _ = self.pop(0, 0);
                }
                self.push(0, |_| ());
                if self.side == 0 {
                    let _ = self.pop(0, 0);
                }
            }
            now() - start
        });
        batches.sort_unstable();
        batches[2] as f64 / (2 * PROBE_ROUND_TRIPS / 5) as f64
    }

    /// How many messages of `size` fit at once, as a power of two.
    #[inline(always)]
    fn depth(size: usize) -> usize {
        (LEAST_DATA >> size.next_power_of_two().trailing_zeros()).clamp(2, CELLS)
    }

    /// The flag and the payload of `side`'s message number `count`.
    #[inline(always)]
    fn place(&self, side: usize, count: u32, size: usize) -> (usize, usize) {
        let cell = side * self.half + CELLS_AT + count as usize % CELLS * 64;
        let slot = count as usize & (Self::depth(size) - 1);
        (
            cell,
            if size <= INLINE_BYTES {
                cell + 8
            } else if self.is_streaming {
                DATA_AT + slot * size.next_multiple_of(64)
            } else {
                DATA_AT
            },
        )
    }

    #[inline(always)]
    fn push(&mut self, size: usize, fill: impl FnOnce(&mut [u8])) {
        while self.sent.wrapping_sub(self.seen) as usize >= Self::depth(size) {
            // Pairs with the store in `report`.
            self.seen = self.memory.word((1 - self.side) * self.half).load(Acquire);
            std::hint::spin_loop();
        }
        let (cell, payload) = self.place(self.side, self.sent, size);
        // SAFETY: `share` sized the half for this, and the other side has read the slot.
        unsafe { self.memory.write(payload, size, fill) };
        self.sent = self.sent.wrapping_add(1);
        // Pairs with the load in `pop`.
        self.memory.word(cell).store(self.sent, Release);
        if self.is_streaming && (INLINE_BYTES + 1..=4096).contains(&size) {
            let (_, next) = self.place(self.side, self.sent, size);
            (next..next + size).step_by(64).for_each(|line| self.memory.claim(line));
        }
    }

    #[inline(always)]
    fn pop(&mut self, size: usize, round: usize) -> Result<()> {
        let (cell, payload) = self.place(1 - self.side, self.received, size);
        self.received = self.received.wrapping_add(1);
        let has_come = || self.memory.word(cell).load(Acquire) == self.received;
        let trails = self.is_streaming && self.scrubs;
        if trails && size <= 4096 && !has_come() {
            let until = now() + ABSENCE_NS;
            while now() < until {}
        }
        while !has_come() {
            std::hint::spin_loop();
        }
        if size > INLINE_BYTES && !self.is_streaming {
            self.memory.claim_short(payload, size);
        }
        for at in (payload..payload + size).step_by(SCRUBBED_PIECE) {
            let len = SCRUBBED_PIECE.min(payload + size - at);
            // SAFETY: as in `push`; the other side waits for a report before it writes here.
            unsafe {
                self.memory.read(at, len, |piece| read(piece, round))?;
                if trails || self.scrubs && size > SCRUBBED_PIECE {
                    scrub(self.memory.base().add(at), len);
                }
            }
        }
        if trails {
            self.memory.word(cell + 4).store(0, Relaxed);
        }
        if !self.is_streaming || (self.received as usize).is_multiple_of(Self::depth(size) / 2) {
            self.report();
        }
        Ok(())
    }

    #[inline(always)]
    fn report(&self) {
        self.memory.word(self.side * self.half).store(self.received, Release);
    }
}

impl Pair for Board {
    fn is_first(&self) -> bool {
        self.side == 0
    }

    #[inline(always)]
    fn send(&mut self, size: usize, round: usize) -> Result<()> {
        self.push(size, |payload| write(payload, round));
        Ok(())
    }

    #[inline(always)]
    fn recv(&mut self, size: usize, round: usize) -> Result<()> {
        self.pop(size, round)
    }

    fn stream(&mut self, size: usize, count: usize) -> Result<()> {
        self.is_streaming = true;
        let result = match self.is_first() {
            true => (0..count).try_for_each(|round| self.send(size, round)),
            false => (0..count).try_for_each(|round| self.recv(size, round)),
        };
        self.is_streaming = false;
        self.report();
        result
    }
}

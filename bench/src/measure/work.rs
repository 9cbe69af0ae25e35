//! The timed loops, written once for every way of moving a message. `mpi.c` mirrors them.

use crate::task::{PACE_NS, Task, Work};
use anyhow::{Result, bail, ensure};
use unisono_drivers::{Nanos, now};

/// A way to move messages between ranks 0 and 1.
pub trait Pair {
    fn is_first(&self) -> bool;

    /// Writes message number `round` with [`write()`], and sends it.
    fn send(&mut self, size: usize, round: usize) -> Result<()>;

    /// Receives message number `round`, and reads it with [`read`].
    fn recv(&mut self, size: usize, round: usize) -> Result<()>;

    /// Sends messages 0 to `count`, or receives them on the second rank.
    #[inline(always)]
    fn stream(&mut self, size: usize, count: usize) -> Result<()> {
        if self.is_first() {
            (0..count).try_for_each(|round| self.send(size, round))
        } else {
            (0..count).try_for_each(|round| self.recv(size, round))
        }
    }
}

/// A payload of a few words is written and read as words, as a program would. The wide masked
/// moves of `memset` and `memchr` would cost more there than sending it.
#[inline(always)]
fn as_few_words(start: *mut u8, len: usize) -> Option<impl Iterator<Item = *mut u64>> {
    let start = start.cast::<u64>();
    (len <= 32 && len.is_multiple_of(8) && start.is_aligned())
        .then(|| (0..len / 8).map(move |i| start.wrapping_add(i)))
}

#[inline(always)]
fn pattern(round: usize) -> u64 {
    u64::from_ne_bytes([round as u8; 8])
}

/// Writes every byte of a payload.
#[inline(always)]
pub fn write(payload: &mut [u8], round: usize) {
    match as_few_words(payload.as_mut_ptr(), payload.len()) {
        // SAFETY: the words are the slice's.
        Some(words) => words.for_each(|word| unsafe { word.write_volatile(pattern(round)) }),
        None => payload.fill(round as u8),
    }
}

/// Reads every byte of a payload, and checks that none is left from the message before.
#[inline(always)]
pub fn read(payload: &[u8], round: usize) -> Result<()> {
    if let Some(mut words) = as_few_words(payload.as_ptr().cast_mut(), payload.len()) {
        // SAFETY: the words are the slice's.
        let is_whole = words.all(|word| unsafe { word.read_volatile() } == pattern(round));
        ensure!(is_whole, "a payload arrived damaged");
        return Ok(());
    }
    let stale = (round as u8).wrapping_sub(1);
    // SAFETY: the range is the slice's. It is libc's routine so that the C program reads alike.
    let found = unsafe { libc::memchr(payload.as_ptr().cast(), stale.into(), payload.len()) };
    ensure!(
        found.is_null() && payload.last().is_none_or(|&last| last == round as u8),
        "a payload arrived damaged"
    );
    Ok(())
}

/// Times `task` after a warm-up. Only the first rank's result means anything.
pub fn time(pair: &mut impl Pair, Task { case, count }: Task) -> Result<Vec<f32>> {
    match case.work {
        Work::First => lone_round_trips(pair, case.size, 1, 0),
        Work::Paced => lone_round_trips(pair, case.size, count, PACE_NS),
        work if work.is_like_latency() || work == Work::Handover => {
            round_trips(pair, case.size, count / 4 + 1)?;
            round_trips(pair, case.size, count)
        }
        work if work.is_stream() => {
            stream(pair, case.size, (count / 4 + 1).next_multiple_of(work.window()))?;
            stream(pair, case.size, count).map(|mean| vec![mean])
        }
        _ => bail!("{} is not timed on a pair", case.work),
    }
}

fn echo(pair: &mut impl Pair, size: usize, count: usize) -> Result<Vec<f32>> {
    for round in 0..count {
        pair.recv(size, 2 * round)?;
        pair.send(size, 2 * round + 1)?;
    }
    Ok(Vec::new())
}

/// The clock is read while the message is on its way, so that reading it costs nothing.
fn round_trips(pair: &mut impl Pair, size: usize, count: usize) -> Result<Vec<f32>> {
    if !pair.is_first() {
        return echo(pair, size, count + 1);
    }
    let mut stamps = vec![1; count + 1];
    for (round, stamp) in stamps.iter_mut().enumerate() {
        pair.send(size, 2 * round)?;
        *stamp = now();
        pair.recv(size, 2 * round + 1)?;
    }
    Ok(one_way_times(&stamps))
}

/// The times of messages, from the clock's reading at each round trip.
pub fn one_way_times(stamps: &[Nanos]) -> Vec<f32> {
    stamps.windows(2).map(|pair| (pair[1] - pair[0]) as f32 / 2.0).collect()
}

/// The mean time of `count` rounds, after a warm-up.
#[inline(always)]
pub fn mean(count: usize, mut round: impl FnMut(usize) -> Result<()>) -> Result<Vec<f32>> {
    (0..count / 4 + 1).try_for_each(&mut round)?;
    let start = now();
    (0..count).try_for_each(round)?;
    Ok(vec![(now() - start) as f32 / count as f32])
}

/// The first rank computes between messages, and the second waits in a receive.
fn lone_round_trips(
    pair: &mut impl Pair,
    size: usize,
    count: usize,
    pause_ns: u64,
) -> Result<Vec<f32>> {
    if !pair.is_first() {
        return echo(pair, size, count);
    }
    let mut times = Vec::with_capacity(count);
    for round in 0..count {
        let due = now() + pause_ns;
        while now() < due {}
        let start = now();
        pair.send(size, 2 * round)?;
        pair.recv(size, 2 * round + 1)?;
        times.push((now() - start) as f32 / 2.0);
    }
    Ok(times)
}

fn stream(pair: &mut impl Pair, size: usize, count: usize) -> Result<f32> {
    let start = now();
    pair.stream(size, count)?;
    if pair.is_first() { pair.recv(0, 0) } else { pair.send(0, 0) }?;
    Ok((now() - start) as f32 / count as f32)
}

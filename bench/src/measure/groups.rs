//! The timed loops of group operations, on any number of ranks. `groups.c` mirrors them.

use super::bare_shm::Board;
use super::work::{read, write};
use crate::task::{Sample, Task, Work};
use anyhow::{Result, bail, ensure};
use std::hint::black_box;
use std::ops::Range;
use std::time::{Duration, Instant};
use unisono::group::{Call, Metronome, Op, Pace, Pipeline, Speeches, packed};
use unisono::{Endpoint, Group, Rank};
use unisono_drivers::now;
use zerocopy::IntoBytes;

const PAGE_DOUBLES: usize = 512;

/// Takes a sample of each task, and tells `on_progress` how many are done.
pub fn measure(
    endpoint: &Endpoint,
    tasks: &[Task],
    mut on_progress: impl FnMut(usize),
) -> Result<Vec<Sample>> {
    let group = endpoint.world();
    // Further ranks would share the cores with the two that time a cache line.
    let mut board = if group.size() == 2 { Board::share(endpoint, 0)? } else { None };
    let mut line_ns = || group.barrier().map(|()| board.as_mut().map_or(0.0, Board::line_ns));
    line_ns()?;
    let longest =
        tasks.iter().map(|task| task.case.size / 8 * group.size() as usize).max().unwrap_or(0);
    let mut memory = [(); 2].map(|()| vec![1.0f64; longest + PAGE_DOUBLES]);
    let [input, output] = memory.each_mut().map(|it| {
        let skip = it.as_ptr().align_offset(8 * PAGE_DOUBLES);
        &mut it[skip..]
    });
    let mut samples = Vec::new();
    for (done, &Task { case, count }) in tasks.iter().enumerate() {
        on_progress(done);
        let (before, len) = (line_ns()?, case.size / 8);
        let spans = packed(vec![len; group.size() as usize]);
        let mut rounds = Rounds { group: &group, work: case.work, len, spans, input, output };
        rounds.time(count / 4 + 1)?;
        let times_ns = rounds.time(count)?;
        samples.push(Sample { case, is_floor: false, line_ns: [before, line_ns()?], times_ns });
    }
    Ok(samples)
}

struct Rounds<'a> {
    group: &'a Group<'a>,
    work: Work,
    /// The doubles in a part, and where each member's lies among all.
    len: usize,
    spans: Vec<Range<usize>>,
    input: &'a mut [f64],
    output: &'a mut [f64],
}

/// Bytes that make a sane double, which differs from the round before.
#[inline(always)]
fn addend(round: usize) -> usize {
    0x3f + round % 2
}

#[inline(always)]
fn read_sums(sums: &[f64], round: usize, members: u32) -> Result<()> {
    let Some(last) = sums.last() else { return Ok(()) };
    if sums.len() > 4 {
        // SAFETY: the range is the slice's. It is libc's routine so that the C program reads alike.
        black_box(unsafe { libc::memchr(sums.as_ptr().cast(), 1, size_of_val(sums)) });
    }
    let each = f64::from_ne_bytes([addend(round) as u8; 8]);
    ensure!((last / each - f64::from(members)).abs() < 0.5, "a sum is wrong");
    Ok(())
}

impl Rounds<'_> {
    /// The mean time of an operation, from one barrier to the next.
    fn mean(
        group: &Group<'_>,
        count: usize,
        round: impl FnMut(usize) -> Result<()>,
    ) -> Result<Vec<f32>> {
        group.barrier()?;
        let start = now();
        (0..count).try_for_each(round)?;
        group.barrier()?;
        Ok(vec![(now() - start) as f32 / count as f32])
    }

    fn time(&mut self, count: usize) -> Result<Vec<f32>> {
        let (group, len) = (self.group, self.len);
        match self.work {
            Work::Barrier => Self::mean(group, count, |_| Ok(group.barrier()?)),
            Work::Elect => Self::mean(group, count / 8 + 1, |round| {
                Ok(group.elect(Some(round as u64)).map(drop)?)
            }),
            Work::Skew => {
                let mut metronome = Metronome::new(group)?;
                (0..count)
                    .map(|_| {
                        Ok(metronome.start().and_then(|()| metronome.skew())?.as_nanos() as f32)
                    })
                    .collect()
            }
            Work::Speak => {
                let (mut heard, message) = (Speeches::default(), self.input[..len].as_mut_bytes());
                Self::mean(group, count, |round| {
                    let speaks = (group.rank().index() + round).is_multiple_of(2);
                    group.speak(
                        speaks.then(|| write(message, round)).map(|()| &*message),
                        &mut heard,
                    )?;
                    heard.iter().try_for_each(|(_, message)| read(message, round))
                })
            }
            Work::Step => {
                let owners: Vec<_> = (0..group.size()).map(Rank).collect();
                let mut pipeline = Pipeline::new(group, &owners, Pace::Barrier)?;
                Self::mean(group, count, |round| {
                    pipeline.step(|_, _, output| output.resize(8 * len, round as u8))?;
                    pipeline.outputs().iter().try_for_each(|output| read(output, round))
                })
            }
            work if work <= Work::Scan && work != Work::Broadcast || work == Work::Deadline => {
                let deadline = Instant::now() + Duration::from_secs(600);
                Self::mean(group, count, |round| self.reduce(round, deadline))
            }
            _ => Self::mean(group, count, |round| self.pass(round)),
        }
    }

    #[inline(always)]
    fn reduce(&mut self, round: usize, deadline: Instant) -> Result<()> {
        let (group, size) = (self.group, self.group.size());
        let parts = if self.work == Work::ReduceScatter { size as usize } else { 1 };
        let (input, output) = (&mut self.input[..parts * self.len], &mut self.output[..self.len]);
        write(input.as_mut_bytes(), addend(round));
        match self.work {
            Work::Allreduce => group.allreduce(Op::Sum, input, output)?,
            Work::Deadline => group.run_until(Call::allreduce(Op::Sum, input, output), deadline)?,
            Work::ReduceScatter => group.reduce_scatter(Op::Sum, input, output)?,
            Work::Scan => {
                group.scan(Op::Sum, input, output)?;
                return read_sums(output, round, group.rank().0 + 1);
            }
            _ => {
                let root = Rank(round as u32 % size);
                group.reduce(root, Op::Sum, input, output)?;
                if group.rank() != root {
                    return Ok(());
                }
            }
        }
        read_sums(output, round, size)
    }

    #[inline(always)]
    fn pass(&mut self, round: usize) -> Result<()> {
        let (group, spans, part) = (self.group, &self.spans, self.len);
        let (root, whole) = (Rank(round as u32 % group.size()), part * group.size() as usize);
        let at_root = |len| if group.rank() == root { len } else { 0 };
        let (sent, received) = match self.work {
            Work::Broadcast => {
                write(self.output[..at_root(part)].as_mut_bytes(), round);
                group.broadcast(root, &mut self.output[..part])?;
                return read(self.output[..part - at_root(part)].as_bytes(), round);
            }
            Work::Gather | Work::Gatherv => (part, at_root(whole)),
            Work::Scatter | Work::Scatterv => (at_root(whole), part),
            Work::Allgather | Work::Allgatherv => (part, whole),
            _ => (whole, whole),
        };
        let (input, output) = (&mut self.input[..sent], &mut self.output[..received]);
        write(input.as_mut_bytes(), round);
        match self.work {
            Work::Gather => group.gather(root, input, output),
            Work::Gatherv => group.gather_varying(root, input, output, spans),
            Work::Scatter => group.scatter(root, input, output),
            Work::Scatterv => group.scatter_varying(root, input, spans, output),
            Work::Allgather => group.allgather(input, output),
            Work::Allgatherv => group.allgather_varying(input, output, spans),
            Work::AllToAll => group.all_to_all(input, output),
            Work::AllToAllv => group.all_to_all_varying(input, spans, output, spans),
            work => bail!("{work} is not a group's work"),
        }?;
        read(output.as_bytes(), round)
    }
}

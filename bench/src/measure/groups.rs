//! The timed loops of group operations, on any number of ranks. `groups.c` mirrors them.

use super::awaited::block_on;
use super::bare_shm::Board;
use super::library::TAG;
use super::work::{read, write};
use crate::task::{Interface, Sample, Task, Work};
use anyhow::{Result, ensure};
use std::hint::black_box;
use std::ops::Range;
use std::time::{Duration, Instant};
use unisono::group::{Call, Metronome, Op, Pace, Pipeline, Speeches, packed};
use unisono::{Any, Endpoint, Group, Rank};
use unisono_drivers::now;
use zerocopy::IntoBytes;

const PAGE_DOUBLES: usize = 512;

/// Takes a sample of each task, and tells `on_progress` how many are done.
pub fn measure(
    endpoint: &Endpoint,
    interface: Interface,
    tasks: &[Task],
    mut on_progress: impl FnMut(usize),
) -> Result<Vec<Sample>> {
    let (rank, ranks) = (endpoint.rank(), endpoint.size());
    let mut board = if rank.0 < 2 { Board::share(endpoint, 0)? } else { None };
    let mut line_ns =
        || endpoint.world().barrier().map(|()| board.as_mut().map_or(0.0, Board::line_ns));
    line_ns()?;
    let longest = tasks.iter().map(|task| task.case.size / 8 * ranks as usize).max().unwrap_or(0);
    let mut memory = [(); 2].map(|()| vec![1.0f64; longest + 2 * PAGE_DOUBLES]);
    let mut samples = Vec::new();
    for (done, &Task { case, count }) in tasks.iter().enumerate() {
        on_progress(done);
        let [input, output] = memory.each_mut().map(|it| {
            let skip = it.as_ptr().align_offset(8 * PAGE_DOUBLES) + case.offset / 8;
            &mut it[skip..]
        });
        let (before, len) = (line_ns()?, case.size / 8);
        let spans = packed(vec![len; ranks as usize]);
        let mut rounds = Rounds { rank, ranks, work: case.work, len, spans, input, output };
        let mut time = |count| match interface {
            Interface::Async => block_on(rounds.time_futures(endpoint, count)),
            _ => rounds.time(&endpoint.world(), count),
        };
        time(count / 4 + 1)?;
        let times_ns = time(count)?;
        let line_ns = [before, line_ns()?];
        samples.push(Sample { case, is_floor: false, line_ns, times_ns });
    }
    Ok(samples)
}

struct Rounds<'a> {
    rank: Rank,
    ranks: u32,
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

    async fn time_futures(&mut self, endpoint: &Endpoint, count: usize) -> Result<Vec<f32>> {
        let group = endpoint.world();
        group.run_async(Call::barrier()).await?;
        let start = now();
        for round in 0..count {
            if self.work != Work::Incast {
                group.run_async(self.call(round)).await?;
                self.check(round)?;
            } else if self.rank != Rank(0) {
                endpoint.send_async(0, TAG, self.written(self.len, self.rank.index())).await?;
            } else {
                for _ in 1..self.ranks {
                    let status = endpoint.recv_async(Any, TAG, self.output).await?;
                    read(self.output[..self.len].as_bytes(), status.source.index())?;
                }
            }
        }
        group.run_async(Call::barrier()).await?;
        Ok(vec![(now() - start) as f32 / count as f32])
    }

    fn time(&mut self, group: &Group<'_>, count: usize) -> Result<Vec<f32>> {
        let (endpoint, len) = (group.endpoint(), self.len);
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
            Work::Incast if self.rank != Rank(0) => Self::mean(group, count, |_| {
                Ok(endpoint.send(0, TAG, self.written(len, self.rank.index()))?)
            }),
            Work::Incast => Self::mean(group, count, |_| {
                (1..self.ranks).try_for_each(|_| {
                    let status = endpoint.recv(Any, TAG, self.output)?;
                    read(self.output[..len].as_bytes(), status.source.index())
                })
            }),
            Work::Everyone => Self::mean(group, count, |round| self.everyone(endpoint, round)),
            Work::Deadline => {
                let deadline = Instant::now() + Duration::from_secs(600);
                Self::mean(group, count, |round| {
                    group.run_until(self.call(round), deadline)?;
                    self.check(round)
                })
            }
            _ => Self::mean(group, count, |round| {
                group.run(self.call(round))?;
                self.check(round)
            }),
        }
    }

    /// The first `len` doubles of the input, written for `round`.
    #[inline(always)]
    fn written(&mut self, len: usize, round: usize) -> &[f64] {
        write(self.input[..len].as_mut_bytes(), round);
        &self.input[..len]
    }

    fn everyone(&mut self, endpoint: &Endpoint, round: usize) -> Result<()> {
        let (own, ranks, len) = (self.rank.0, self.ranks, self.len);
        let whole = len * (ranks as usize - 1);
        self.written(whole, round);
        endpoint.scope(|scope| {
            let mut rooms = &mut self.output[..whole];
            for step in 1..ranks {
                let room = rooms.split_off_mut(..len).expect("each peer has a part");
                scope.irecv((own + ranks - step) % ranks, TAG, room)?;
            }
            for step in 1..ranks {
                let part = &self.input[(step as usize - 1) * len..][..len];
                scope.isend((own + step) % ranks, TAG, part)?;
            }
            Ok(())
        })?;
        read(self.output[..whole].as_bytes(), round)
    }

    #[inline(always)]
    fn root(&self, round: usize) -> Rank {
        Rank(round as u32 % self.ranks)
    }

    /// How many doubles this member gives to a collective, and how many it gets.
    #[inline(always)]
    fn lengths(&self, round: usize) -> (usize, usize) {
        let (part, whole) = (self.len, self.len * self.ranks as usize);
        let at_root = |len| if self.rank == self.root(round) { len } else { 0 };
        match self.work {
            Work::Broadcast => (at_root(part), part - at_root(part)),
            Work::Reduce => (part, at_root(part)),
            Work::ReduceScatter => (whole, part),
            Work::Gather | Work::Gatherv => (part, at_root(whole)),
            Work::Scatter | Work::Scatterv => (at_root(whole), part),
            Work::Allgather | Work::Allgatherv => (part, whole),
            Work::AllToAll | Work::AllToAllv => (whole, whole),
            _ => (part, part),
        }
    }

    #[inline(always)]
    fn is_sum(&self) -> bool {
        (Work::Reduce..=Work::Scan).contains(&self.work) || self.work == Work::Deadline
    }

    /// Writes the input of a collective, and returns its call.
    #[inline(always)]
    fn call(&mut self, round: usize) -> Call<'_> {
        let (root, (given, got)) = (self.root(round), self.lengths(round));
        if self.work == Work::Broadcast {
            write(self.output[..given].as_mut_bytes(), round);
            return Call::broadcast(root, &mut self.output[..self.len]);
        }
        self.written(given, if self.is_sum() { addend(round) } else { round });
        let (input, output, spans) = (&self.input[..given], &mut self.output[..got], &self.spans);
        match self.work {
            Work::Barrier => Call::barrier(),
            Work::Reduce => Call::reduce(root, Op::Sum, input, output),
            Work::ReduceScatter => Call::reduce_scatter(Op::Sum, input, output),
            Work::Scan => Call::scan(Op::Sum, input, output),
            Work::Gather => Call::gather(root, input, output),
            Work::Gatherv => Call::gather_varying(root, input, output, spans),
            Work::Scatter => Call::scatter(root, input, output),
            Work::Scatterv => Call::scatter_varying(root, input, spans, output),
            Work::Allgather => Call::allgather(input, output),
            Work::Allgatherv => Call::allgather_varying(input, output, spans),
            Work::AllToAll => Call::all_to_all(input, output),
            Work::AllToAllv => Call::all_to_all_varying(input, spans, output, spans),
            _ => Call::allreduce(Op::Sum, input, output),
        }
    }

    #[inline(always)]
    fn check(&self, round: usize) -> Result<()> {
        let output = &self.output[..self.lengths(round).1];
        match self.work {
            Work::Scan => read_sums(output, round, self.rank.0 + 1),
            _ if self.is_sum() => read_sums(output, round, self.ranks),
            _ => read(output.as_bytes(), round),
        }
    }
}

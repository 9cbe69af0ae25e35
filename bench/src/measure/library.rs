//! The work, done through Unisono's public interface.

use super::work::{self, Pair, read, write};
use crate::task::{Task, WINDOW, Work};
use anyhow::Result;
use unisono::{Endpoint, Rank, Tag};

const TAG: Tag = Tag(1);
const BULK_TAG: Tag = Tag(2);
/// Where bulk lies in a buffer whose start short messages use.
const BULK_AT: usize = 4096;
const MATCHING_TAGS: u64 = 1000;

/// Blocking calls on ordinary memory.
struct Blocking<'a> {
    endpoint: &'a Endpoint,
    other: Rank,
    outgoing: &'a mut [u8],
    incoming: &'a mut [u8],
}

impl Pair for Blocking<'_> {
    fn is_first(&self) -> bool {
        self.other == Rank(1)
    }

    #[inline(always)]
    fn send(&mut self, size: usize, round: usize) -> Result<()> {
        write(&mut self.outgoing[..size], round);
        Ok(self.endpoint.send(self.other, TAG, &self.outgoing[..size])?)
    }

    #[inline(always)]
    fn recv(&mut self, size: usize, round: usize) -> Result<()> {
        self.endpoint.recv(self.other, TAG, &mut self.incoming[..size])?;
        read(&self.incoming[..size], round)
    }
}

/// Streams by non-blocking calls.
struct Windowed<'a>(Blocking<'a>);

impl Pair for Windowed<'_> {
    fn is_first(&self) -> bool {
        self.0.is_first()
    }

    fn send(&mut self, size: usize, round: usize) -> Result<()> {
        self.0.send(size, round)
    }

    fn recv(&mut self, size: usize, round: usize) -> Result<()> {
        self.0.recv(size, round)
    }

    fn stream(&mut self, size: usize, count: usize) -> Result<()> {
        let is_first = self.is_first();
        let Blocking { endpoint, other, outgoing, incoming } = &mut self.0;
        let stride = size.max(1);
        for first in (0..count).step_by(WINDOW) {
            endpoint.scope(|scope| {
                let buffers = if is_first { &mut **outgoing } else { &mut **incoming };
                for (round, buffer) in (first..first + WINDOW).zip(buffers.chunks_mut(stride)) {
                    if is_first {
                        write(&mut buffer[..size], round);
                        scope.isend(*other, TAG, &buffer[..size])?;
                    } else {
                        scope.irecv(*other, TAG, &mut buffer[..size])?;
                    }
                }
                Ok(())
            })?;
            if !is_first {
                let mut payloads = (first..first + WINDOW).zip(incoming.chunks(stride));
                payloads.try_for_each(|(round, buffer)| read(&buffer[..size], round))?;
            }
        }
        Ok(())
    }
}

/// Borrows a buffer and hands it over; the receiver gives it back.
struct Handover<'a>(&'a Endpoint, Rank);

impl Pair for Handover<'_> {
    fn is_first(&self) -> bool {
        self.1 == Rank(1)
    }

    fn send(&mut self, size: usize, _round: usize) -> Result<()> {
        self.0
            .send_buffer(self.1, TAG, self.0.alloc::<u8>(size)?)
            .map_err(|failed| failed.error.into())
    }

    fn recv(&mut self, size: usize, _round: usize) -> Result<()> {
        let (_, buffer) = self.0.recv_buffer::<u8>(self.1, TAG)?;
        anyhow::ensure!(buffer.len() == size, "a buffer arrived with another length");
        Ok(())
    }
}

fn echo_until_told(short: &mut Blocking<'_>) -> Result<bool> {
    let mut round = 0;
    loop {
        match short.endpoint.recv(short.other, TAG, short.incoming)?.bytes {
            8 => short.send(8, round)?,
            len => return Ok(len == 1),
        }
        round += 1;
    }
}

fn time_until(
    short: &mut Blocking<'_>,
    times: &mut Vec<f32>,
    count: usize,
    is_done: impl Fn() -> bool,
) -> Result<bool> {
    for round in 0.. {
        let start = unisono_drivers::now();
        short.send(8, round).and_then(|()| short.recv(8, round))?;
        times.push((unisono_drivers::now() - start) as f32 / 2.0);
        if is_done() {
            break;
        }
    }
    short.send(usize::from(times.len() >= count), 0).map(|()| times.len() >= count)
}

/// Short round trips while `size` bytes go the same way. An empty message ends a transfer, and one
/// of a single byte the last.
fn beside_bulk(pair: &mut Blocking<'_>, size: usize, count: usize) -> Result<Vec<f32>> {
    let Blocking { endpoint, other, .. } = *pair;
    let (outgoing, bulk_out) = pair.outgoing.split_at_mut(BULK_AT);
    let (incoming, bulk_in) = pair.incoming.split_at_mut(BULK_AT);
    let mut short = Blocking { endpoint, other, outgoing, incoming };
    let (mut times, mut is_last) = (Vec::with_capacity(count), false);
    while !is_last {
        is_last = endpoint.scope(|scope| {
            if !short.is_first() {
                scope.irecv(other, BULK_TAG, &mut bulk_in[..size])?;
                return Ok(echo_until_told(&mut short));
            }
            let bulk = scope.isend(other, BULK_TAG, &bulk_out[..size])?;
            Ok(time_until(&mut short, &mut times, count, || endpoint.test(&bulk)))
        })??;
        if short.is_first() { short.recv(0, 0) } else { short.send(0, 0) }?;
    }
    times.truncate(count);
    Ok(times)
}

/// The mean time to send to self, match one of `posted` receives, and post it again.
fn matching(endpoint: &Endpoint, posted: usize, count: usize) -> Result<Vec<f32>> {
    let rank = endpoint.rank();
    let post =
        |index: usize, buffer| endpoint.irecv(rank, MATCHING_TAGS + index as u64, buffer).map(Some);
    let mut requests: Vec<_> =
        (0..posted.max(1)).map(|index| post(index, vec![0u64])).collect::<Result<_, _>>()?;
    let (mut state, mut start) = (1u64, 0);
    for round in 0..2 * count {
        if round == count {
            start = unisono_drivers::now();
        }
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        let index = (((state >> 32) * requests.len() as u64) >> 32) as usize;
        endpoint.send(rank, MATCHING_TAGS + index as u64, &[state])?;
        let (_, buffer) = endpoint.wait(requests[index].take().expect("each is posted again"))?;
        anyhow::ensure!(buffer[0] == state, "a message matched the wrong receive");
        requests[index] = post(index, buffer)?;
    }
    Ok(vec![(unisono_drivers::now() - start) as f32 / count as f32])
}

/// Page-aligned and already touched, as in the C program.
struct Memory(Vec<u8>);

impl Memory {
    fn new(len: usize) -> Self {
        Self(vec![1; len + 4096])
    }

    fn bytes(&mut self) -> &mut [u8] {
        let skip = self.0.as_ptr().align_offset(4096);
        &mut self.0[skip..]
    }
}

/// A rank's ordinary buffers.
pub struct Buffers([Memory; 2]);

impl Buffers {
    pub fn for_tasks(tasks: &[Task]) -> Self {
        let need = |Task { case, .. }: &Task| match case.work {
            Work::Window => case.size.max(1) * WINDOW,
            Work::Handover | Work::Matching => 0,
            _ => case.size + BULK_AT,
        };
        let len = tasks.iter().map(need).max().unwrap_or(0);
        Self([Memory::new(len), Memory::new(len)])
    }

    pub fn time(&mut self, endpoint: &Endpoint, task: Task) -> Result<Vec<f32>> {
        let other = Rank(1 - endpoint.rank().0);
        let [outgoing, incoming] = self.0.each_mut().map(Memory::bytes);
        let mut blocking = Blocking { endpoint, other, outgoing, incoming };
        match task.case.work {
            work if work.is_one_sided() => super::segments::time(endpoint, task, blocking.outgoing),
            Work::Window => work::time(&mut Windowed(blocking), task),
            Work::Handover => work::time(&mut Handover(endpoint, other), task),
            Work::Beside => {
                beside_bulk(&mut blocking, task.case.size, task.count / 4 + 1)?;
                beside_bulk(&mut blocking, task.case.size, task.count)
            }
            Work::Matching if blocking.is_first() => matching(endpoint, task.case.size, task.count),
            Work::Matching => Ok(Vec::new()),
            _ => work::time(&mut blocking, task),
        }
    }
}

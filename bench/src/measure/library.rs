//! The work, done through Unisono's public interface.

use super::work::{self, Pair, read, write};
use super::{awaited, queues, segments};
use crate::task::{Case, Interface, Task, Work};
use anyhow::Result;
use unisono::mailbox::{Address, Bytes, Mailbox};
use unisono::{Any, Endpoint, Rank, SharedEndpoint, Tag};

pub const TAG: Tag = Tag(1);
const BULK_TAG: Tag = Tag(2);
/// Where bulk lies in a buffer whose start short messages use.
const BULK_AT: usize = 4096;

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

/// Round trips by the calls of the [`Work`] with this number.
struct Varied<'a, const WORK: u8>(Blocking<'a>);

impl<const WORK: u8> Pair for Varied<'_, WORK> {
    fn is_first(&self) -> bool {
        self.0.is_first()
    }

    #[inline(always)]
    fn send(&mut self, size: usize, round: usize) -> Result<()> {
        if WORK != Work::Synchronous as u8 {
            return self.0.send(size, round);
        }
        write(&mut self.0.outgoing[..size], round);
        Ok(self.0.endpoint.ssend(self.0.other, TAG, &self.0.outgoing[..size])?)
    }

    #[inline(always)]
    fn recv(&mut self, size: usize, round: usize) -> Result<()> {
        let Blocking { endpoint, other, incoming, .. } = &mut self.0;
        if WORK == Work::Wildcard as u8 {
            endpoint.recv(Any, Any, &mut incoming[..size])?;
            return read(&incoming[..size], round);
        }
        let size =
            if WORK == Work::Probe as u8 { endpoint.probe(*other, TAG)?.bytes } else { size };
        self.0.recv(size, round)
    }
}

/// Blocking calls on a shared endpoint, with the outgoing and the incoming buffer.
struct Locking<'a>(&'a SharedEndpoint, &'a mut [u8], &'a mut [u8]);

impl Pair for Locking<'_> {
    fn is_first(&self) -> bool {
        self.0.rank() == Rank(0)
    }

    #[inline(always)]
    fn send(&mut self, size: usize, round: usize) -> Result<()> {
        write(&mut self.1[..size], round);
        Ok(self.0.send(1 - self.0.rank().0, TAG, &self.1[..size])?)
    }

    #[inline(always)]
    fn recv(&mut self, size: usize, round: usize) -> Result<()> {
        self.0.recv(1 - self.0.rank().0, TAG, &mut self.2[..size])?;
        read(&self.2[..size], round)
    }
}

/// A mailbox of this rank, and the address of the other's.
pub fn mailboxes(endpoint: &Endpoint) -> Result<(Mailbox<&Endpoint>, Address<&Endpoint>)> {
    let own = Mailbox::create(endpoint, &endpoint.rank().to_string())?;
    super::meet(endpoint)?;
    let theirs = Address::find(endpoint, &(1 - endpoint.rank().0).to_string())?;
    super::meet(endpoint).map(|()| (own, theirs))
}

struct Posting<'a>(Blocking<'a>, (Mailbox<&'a Endpoint>, Address<&'a Endpoint>));

impl Pair for Posting<'_> {
    fn is_first(&self) -> bool {
        self.0.is_first()
    }

    #[inline(always)]
    fn send(&mut self, size: usize, round: usize) -> Result<()> {
        write(&mut self.0.outgoing[..size], round);
        Ok(self.1.1.post(&Bytes(&self.0.outgoing[..size]))?)
    }

    #[inline(always)]
    fn recv(&mut self, _: usize, round: usize) -> Result<()> {
        read(self.1.0.recv()?.read()?, round)
    }
}

/// Streams by non-blocking calls, so many at a time.
struct Windowed<'a>(Blocking<'a>, usize);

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
        let (stride, window) = (size.max(1), self.1);
        for first in (0..count).step_by(window) {
            endpoint.scope(|scope| {
                let buffers = if is_first { &mut **outgoing } else { &mut **incoming };
                for (round, buffer) in (first..first + window).zip(buffers.chunks_mut(stride)) {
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
                let mut payloads = (first..first + window).zip(incoming.chunks(stride));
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

fn exchanges(pair: Blocking<'_>, size: usize, count: usize) -> Result<Vec<f32>> {
    let Blocking { endpoint, other, outgoing, incoming } = pair;
    let (outgoing, incoming) = (&mut outgoing[..size], &mut incoming[..size]);
    work::mean(count, |round| {
        write(outgoing, round);
        endpoint.scope(|scope| {
            scope.irecv(other, TAG, incoming)?;
            scope.isend(other, TAG, outgoing).map(drop)
        })?;
        read(incoming, round)
    })
}

/// The mean time of a message, while `number` threads of each rank make round trips.
fn threads(endpoint: &SharedEndpoint, number: usize, count: usize) -> Result<Vec<f32>> {
    let start = unisono_drivers::now();
    std::thread::scope(|scope| {
        let talk = |tag| move || unisono::future::block_on(awaited::talk(endpoint, tag, count));
        let talkers: Vec<_> = (0..number as u64).map(|tag| scope.spawn(talk(tag))).collect();
        talkers.into_iter().try_for_each(|talker| talker.join().expect("it does not panic"))
    })?;
    Ok(vec![(unisono_drivers::now() - start) as f32 / (2 * number * count) as f32])
}

/// Page-aligned and already touched, as in the C program.
struct Memory(Vec<u8>);

impl Memory {
    fn new(len: usize) -> Self {
        Self(vec![1; len + 2 * 4096])
    }

    fn bytes(&mut self, offset: usize) -> &mut [u8] {
        let skip = self.0.as_ptr().align_offset(4096) + offset;
        &mut self.0[skip..]
    }
}

/// A rank's ordinary buffers.
pub struct Buffers([Memory; 2]);

impl Buffers {
    pub fn for_tasks(tasks: &[Task]) -> Self {
        let need = |Task { case, .. }: &Task| match case.work {
            Work::Handover => 0,
            work => case.size.max(1) * work.window() + BULK_AT,
        };
        let len = tasks.iter().map(need).max().unwrap_or(0);
        Self([Memory::new(len), Memory::new(len)])
    }

    pub fn time(
        &mut self,
        endpoint: &mut Endpoint,
        interface: Interface,
        task: Task,
    ) -> Result<Vec<f32>> {
        let Task { case: Case { work, size, offset }, count } = task;
        let other = Rank(1 - endpoint.rank().0);
        let [outgoing, incoming] = self.0.each_mut().map(|memory| memory.bytes(offset));
        match (interface, work) {
            (Interface::Async, Work::Locked | Work::Threads) => {
                return endpoint.share(|it| awaited::time_shared(it, task, outgoing, incoming));
            }
            (Interface::Async, _) => return awaited::time(endpoint, task, outgoing, incoming),
            (_, Work::Threads) => return endpoint.share(|it| threads(it, size.max(1), count)),
            (_, Work::Locked) => {
                return endpoint.share(|it| work::time(&mut Locking(it, outgoing, incoming), task));
            }
            _ => {}
        }
        let endpoint = &*endpoint;
        let mut pair = Blocking { endpoint, other, outgoing, incoming };
        match work {
            work if work.is_one_sided() => segments::time(endpoint, task, pair.outgoing),
            Work::Window | Work::Flood => work::time(&mut Windowed(pair, work.window()), task),
            Work::Wildcard => work::time(&mut Varied::<{ Work::Wildcard as u8 }>(pair), task),
            Work::Synchronous => work::time(&mut Varied::<{ Work::Synchronous as u8 }>(pair), task),
            Work::Probe => work::time(&mut Varied::<{ Work::Probe as u8 }>(pair), task),
            Work::Mail => work::time(&mut Posting(pair, mailboxes(endpoint)?), task),
            Work::Exchange => exchanges(pair, size, count),
            Work::Handover => work::time(&mut Handover(endpoint, other), task),
            Work::Beside => {
                beside_bulk(&mut pair, size, count / 4 + 1)?;
                beside_bulk(&mut pair, size, count)
            }
            Work::Matching | Work::Unexpected if !pair.is_first() => Ok(Vec::new()),
            Work::Matching => queues::matching(endpoint, size.max(1), count),
            Work::Unexpected => queues::unexpected(endpoint, size.max(1), count),
            _ => work::time(&mut pair, task),
        }
    }
}

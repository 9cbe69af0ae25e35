//! Work on the second rank's segment, while that rank waits. `segments.c` mirrors it.

use super::work::{read, write};
use crate::task::{Task, Work};
use anyhow::{Result, ensure};
use unisono::segment::Segment;
use unisono::{Endpoint, Rank};
use unisono_drivers::now;

/// The round whose bytes the segment holds for a get.
const HELD: usize = 7;

fn rounds(segment: &Segment<'_>, work: Work, bytes: &mut [u8], count: usize) -> Result<f32> {
    let start = now();
    for round in 0..count {
        match work {
            Work::Get => {
                bytes.last_mut().into_iter().for_each(|last| *last = 0);
                segment.get(0, bytes)?;
                read(bytes, HELD)?;
            }
            Work::FetchAdd => _ = segment.fetch_add(0, 1u64)?,
            _ => {
                write(bytes, round);
                segment.put(0, bytes)?;
                if work == Work::Put {
                    segment.flush()?;
                }
            }
        }
    }
    segment.flush()?;
    Ok((now() - start) as f32 / count as f32)
}

/// The mean time of an access, after a warm-up. Only the first rank has one.
pub fn time(
    endpoint: &Endpoint,
    Task { case, count }: Task,
    buffer: &mut [u8],
) -> Result<Vec<f32>> {
    let pair = endpoint.world().subset(0, &[Rank(0), Rank(1)])?;
    let (size, warm) = (if case.work == Work::FetchAdd { 8 } else { case.size }, count / 4 + 1);
    let (segments, bytes) = (pair.segments(size)?, &mut buffer[..size]);
    write(bytes, if case.work == Work::Get { HELD } else { 0 });
    segments.own().put(0, bytes)?;
    pair.barrier()?;
    let mut times = Vec::new();
    if pair.rank() == Rank(0) {
        rounds(&segments[1], case.work, bytes, warm)?;
        times.push(rounds(&segments[1], case.work, bytes, count)?);
    }
    pair.barrier()?;
    if pair.rank() == Rank(1) && case.work == Work::FetchAdd {
        ensure!(segments[1].load::<u64>(0)? == (warm + count) as u64, "an addition was lost");
    } else if pair.rank() == Rank(1) && case.work != Work::Get {
        segments[1].get(0, bytes)?;
        read(bytes, count - 1)?;
    }
    Ok(times)
}

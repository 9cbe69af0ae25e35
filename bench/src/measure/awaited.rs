//! The work of a pair through futures, on tokio.

use super::library::{TAG, mailboxes};
use super::work::{one_way_times, read, write};
use crate::task::{Task, Work};
use anyhow::{Result, bail, ensure};
use unisono::mailbox::Bytes;
use unisono::{Any, Endpoint, SharedEndpoint};
use unisono_drivers::now;

pub fn block_on<R>(work: impl Future<Output = Result<R>>) -> Result<R> {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(work)
}

/// Makes `count` round trips of 8 bytes with the other rank's talker of that tag.
pub async fn talk(endpoint: &SharedEndpoint, tag: u64, count: usize) -> Result<()> {
    let (other, mut heard) = (1 - endpoint.rank().0, [0]);
    for round in 0..count as u64 {
        if other == 1 {
            endpoint.send_async(other, tag, &[round]).await?;
        }
        endpoint.recv_async(other, tag, &mut heard).await?;
        if other == 0 {
            endpoint.send_async(other, tag, &[round]).await?;
        }
        ensure!(heard == [round], "a payload arrived damaged");
    }
    Ok(())
}

async fn tasks(endpoint: &SharedEndpoint, number: usize, count: usize) -> Result<Vec<f32>> {
    let (start, mut talkers) = (now(), tokio::task::JoinSet::new());
    for tag in 0..number as u64 {
        let endpoint = endpoint.clone();
        talkers.spawn(async move { talk(&endpoint, tag, count).await });
    }
    talkers.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok(vec![(now() - start) as f32 / (2 * number * count) as f32])
}

async fn round_trips(
    is_first: bool,
    count: usize,
    mut send: impl AsyncFnMut(usize) -> Result<()>,
    mut recv: impl AsyncFnMut(usize) -> Result<()>,
) -> Result<Vec<f32>> {
    let warm = count / 4 + 1;
    let mut stamps = vec![1; warm + count + 1];
    for (round, stamp) in stamps.iter_mut().enumerate() {
        if is_first {
            send(2 * round).await?;
            *stamp = now();
        }
        recv(2 * round + usize::from(is_first)).await?;
        if !is_first {
            send(2 * round + 1).await?;
        }
    }
    Ok(one_way_times(&stamps[warm..]))
}

/// The mean time of the `count` messages of a `batch`, after a shorter one.
async fn mean(count: usize, mut batch: impl AsyncFnMut(usize) -> Result<()>) -> Result<Vec<f32>> {
    batch(count / 4 + 1).await?;
    let start = now();
    batch(count).await.map(|()| vec![(now() - start) as f32 / count as f32])
}

/// The work that needs a shared endpoint.
pub fn time_shared(
    endpoint: &SharedEndpoint,
    Task { case, count }: Task,
    outgoing: &mut [u8],
    incoming: &mut [u8],
) -> Result<Vec<f32>> {
    if case.work == Work::Threads {
        return block_on(tasks(endpoint, case.size.max(1), count));
    }
    let other = 1 - endpoint.rank().0;
    let send = async |round| {
        write(&mut outgoing[..case.size], round);
        Ok(endpoint.send_async(other, TAG, &outgoing[..case.size]).await?)
    };
    let recv = async |round| {
        endpoint.recv_async(other, TAG, incoming).await?;
        read(&incoming[..case.size], round)
    };
    block_on(round_trips(other == 1, count, send, recv))
}

pub fn time(
    endpoint: &Endpoint,
    Task { case, count }: Task,
    outgoing: &mut [u8],
    incoming: &mut [u8],
) -> Result<Vec<f32>> {
    let (outgoing, incoming) = (&mut outgoing[..case.size], &mut incoming[..case.size]);
    let other = 1 - endpoint.rank().0;
    if case.work == Work::Mail {
        let (mut own, theirs) = mailboxes(endpoint)?;
        let post = async |round| {
            write(outgoing, round);
            Ok(theirs.post_async(&Bytes(&*outgoing)).await?)
        };
        let recv = async |round| read(own.recv_async().await?.read()?, round);
        return block_on(round_trips(other == 1, count, post, recv));
    }
    let mut send = async |round| {
        write(outgoing, round);
        Ok(endpoint.send_async(other, TAG, outgoing).await?)
    };
    let mut recv = async |round| {
        match case.work {
            Work::Wildcard => endpoint.recv_async(Any, Any, incoming).await?,
            Work::Probe => {
                let size = endpoint.probe_async(other, TAG).await?.bytes;
                endpoint.recv_async(other, TAG, &mut incoming[..size]).await?
            }
            _ => endpoint.recv_async(other, TAG, incoming).await?,
        };
        read(incoming, round)
    };
    match case.work {
        work if work.is_like_latency() => block_on(round_trips(other == 1, count, send, recv)),
        Work::Exchange => block_on(mean(count, async |count| {
            for round in 0..count {
                tokio::try_join!(biased; send(round), recv(round))?;
            }
            Ok(())
        })),
        Work::Stream => block_on(mean(count, async |count| {
            for round in 0..count {
                if other == 1 { send(round).await } else { recv(round).await }?;
            }
            super::meet(endpoint)
        })),
        work => bail!("{work} is not timed through futures"),
    }
}

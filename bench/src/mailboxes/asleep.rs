//! The work of ranks that sleep in tokio whenever they wait. The job runs with `spin-us = 0`.

use super::awake::{Shared, Way, round_trip, way};
use super::contest::*;
use anyhow::Result;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net as unix;
use std::time::Duration;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use unisono::Driver;
use unisono::future::Poller;
use unisono_drivers::now;

/// Each kind of work, the pause before each round trip, and their number.
const PACES: [(&str, Duration, u64); 2] =
    [("latency", Duration::ZERO, 100), ("latency after a pause", Duration::from_micros(300), 30)];

macro_rules! sockets {
    ($($stream:ty),*) => {$(
        way!($stream, |it, payload| it.write_all(payload).await, |room, round| {
            it.read_exact(room).await?;
            check(room, round)
        });
    )*};
}

sockets!(TcpStream, UnixStream);

fn tcp(stage: &Stage) -> Result<TcpStream> {
    let listener = (!stage.is_first).then(|| std::net::TcpListener::bind((stage.listen, 0)));
    let stream = match listener.transpose()? {
        Some(listener) => {
            stage.trade(listener.local_addr()?.port().into())?;
            listener.accept()?.0
        }
        None => std::net::TcpStream::connect((stage.listen, stage.trade(0)? as u16))?,
    };
    stream.set_nodelay(true).and_then(|()| stream.set_nonblocking(true))?;
    Ok(TcpStream::from_std(stream)?)
}

fn unix(stage: &Stage) -> Result<UnixStream> {
    let address = |name| unix::SocketAddr::from_abstract_name(format!("unisono-bench-{name:x}"));
    let stream = if stage.is_first {
        unix::UnixStream::connect_addr(&address(stage.trade(0)?)?)?
    } else {
        let name = fastrand::u64(..);
        let listener = unix::UnixListener::bind_addr(&address(name)?)?;
        stage.trade(name)?;
        listener.accept()?.0
    };
    stream.set_nonblocking(true)?;
    Ok(UnixStream::from_std(stream)?)
}

/// Half the median round trip.
async fn latency(
    stage: &Stage,
    size: usize,
    pace: (Duration, u64),
    mut way: impl Way,
) -> Result<f64> {
    let (mut room, mut times) = (vec![0; size], Vec::new());
    for round in 0..pace.1 {
        if stage.is_first && !pace.0.is_zero() {
            std::thread::sleep(pace.0);
        }
        let start = now();
        round_trip(stage, &mut way, &mut room, round).await?;
        times.push((now() - start) as f64 / 2.0);
    }
    Ok(median(times))
}

fn on_tokio(work: impl Future<Output = Result<f64>>) -> Result<f64> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(work)
}

pub fn futures(stage: &Stage, size: usize) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (work, pause, count) in PACES {
        let pace = (pause, count);
        let by_tcp = || on_tokio(async { latency(stage, size, pace, tcp(stage)?).await });
        let by_unix = || on_tokio(async { latency(stage, size, pace, unix(stage)?).await });
        let by_keeper = || on_tokio(latency(stage, size, pace, Shared(stage)));
        let by_poller = || {
            on_tokio(async {
                let poller = Poller::new(stage.endpoint.clone())?;
                // SAFETY: it owns its descriptor.
                let descriptor =
                    unsafe { AsyncFd::register(poller.as_fd().try_clone_to_owned()?) }?;
                let readable =
                    || async { descriptor.readable().await.map(|mut it| it.clear_ready()) };
                tokio::select! {
                    biased;
                    figure = latency(stage, size, pace, Shared(stage)) => figure,
                    error = poller.drive(readable) => Err(error.into()),
                }
            })
        };
        let contenders: [Contender; _] = [
            ("tokio, Unix socket", &by_unix),
            ("tokio, TCP", &by_tcp),
            ("futures, woken by tokio", &by_poller),
            ("futures, woken by the keeper", &by_keeper),
        ];
        let first = usize::from(stage.driver != Driver::Shm);
        rows.extend(stage.contest(work, size, &contenders[first..])?);
    }
    Ok(rows)
}

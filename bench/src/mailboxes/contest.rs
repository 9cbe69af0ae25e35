//! Contenders that take turns, and how they compare.
//!
//! The time that a cache line takes between two cores can jump within seconds. So turns are short,
//! and each is compared only with the baseline's turn of the same round.

use super::Options;
use crate::report::{show_time, table};
use anyhow::{Result, ensure};
use std::net::IpAddr;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use unisono::{Driver, Endpoint, Rank, SharedEndpoint, Tag};
use unisono_drivers::now;

pub const TAG: Tag = Tag(1);
const STAGE_TAG: Tag = Tag(2);

/// A name, and what takes one turn on either rank and returns its figure in nanoseconds.
pub type Contender<'a> = (&'a str, &'a dyn Fn() -> Result<f64>);

/// One rank's side of the job.
pub struct Stage {
    pub endpoint: SharedEndpoint,
    pub other: Rank,
    pub is_first: bool,
    pub driver: Driver,
    /// Where the second rank's sockets listen.
    pub listen: IpAddr,
    rounds: u32,
}

#[derive(serde::Serialize)]
pub struct Row {
    work: String,
    size: usize,
    driver: String,
    contender: String,
    p50_ns: f64,
    /// The medians, over the rounds, of this against the first contender.
    ratio: f64,
    extra_ns: f64,
}

pub fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

pub fn patience() -> Instant {
    Instant::now() + Duration::from_secs(60)
}

/// The executor that only spins. It also runs the blocking contenders, which never return to it.
#[inline(always)]
pub fn spin<F: Future>(future: F) -> F::Output {
    let mut future = std::pin::pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::hint::spin_loop(),
        }
    }
}

/// The mean time of a `step`, after a quarter as many to warm up.
#[inline(always)]
pub async fn mean_ns(count: u64, mut step: impl AsyncFnMut(u64) -> Result<()>) -> Result<f64> {
    let mut start = now();
    for round in 0..count / 4 + count {
        if round == count / 4 {
            start = now();
        }
        step(round).await?;
    }
    Ok((now() - start) as f64 / count as f64)
}

/// Writes all of a payload.
#[inline(always)]
pub fn write(payload: &mut [u8], round: u64) {
    payload.as_chunks_mut().0.fill(round.to_le_bytes());
}

/// Reads all of a payload.
#[inline(always)]
pub fn check(payload: &[u8], round: u64) -> Result<()> {
    let words = payload.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
    ensure!(words.fold(0, |wrong, word| wrong | word ^ round) == 0, "a payload arrived changed");
    Ok(())
}

impl Stage {
    pub fn new(endpoint: Endpoint, listen: IpAddr, options: &Options) -> Result<Self> {
        let other = Rank(1 - endpoint.rank().0);
        let (driver, is_first) = (endpoint.driver(other)?, other == Rank(1));
        let (endpoint, rounds) = (endpoint.into_shared(), options.rounds);
        Ok(Self { endpoint, other, is_first, driver, listen, rounds })
    }

    /// Gives the other rank `word`, and returns that rank's.
    pub fn trade(&self, word: u64) -> Result<u64> {
        let mut theirs = [0];
        self.endpoint.with(|endpoint| {
            endpoint.send(self.other, STAGE_TAG, &[word])?;
            endpoint.recv(self.other, STAGE_TAG, &mut theirs)
        })?;
        Ok(theirs[0])
    }

    /// How many round trips of `size` bytes take a few milliseconds.
    pub fn round_trips(&self, size: usize) -> u64 {
        let guess_ns = if self.driver == Driver::Shm { 400 + size / 8 } else { 4000 + size / 2 };
        (2_000_000 / guess_ns).max(8) as u64
    }

    /// The first contender is the baseline.
    pub fn contest(&self, work: &str, size: usize, contenders: &[Contender]) -> Result<Vec<Row>> {
        let mut figures = vec![Vec::new(); contenders.len()];
        for round in 0..self.rounds as usize {
            for turn in (0..contenders.len()).map(|turn| (turn + round) % contenders.len()) {
                self.trade(0)?;
                figures[turn].push(contenders[turn].1()?);
            }
        }
        let row = |((name, _), own): (&Contender, &Vec<f64>)| {
            let against = |how: fn(f64, f64) -> f64| {
                median(own.iter().zip(&figures[0]).map(|(&own, &base)| how(own, base)).collect())
            };
            Row {
                work: work.into(),
                size,
                driver: self.driver.to_string(),
                contender: (*name).into(),
                p50_ns: median(own.clone()),
                ratio: against(|own, base| own / base),
                extra_ns: against(|own, base| own - base),
            }
        };
        Ok(contenders.iter().zip(&figures).map(row).collect())
    }

    pub fn show(&self, rows: &[Row], is_json: bool) -> Result<()> {
        if !self.is_first {
            return Ok(());
        } else if is_json {
            for row in rows {
                println!("{}", serde_json::to_string(row)?);
            }
            return Ok(());
        }
        let header = [&format!("Over {}", self.driver), "Bytes", "By", "Time", "Ratio", "More"];
        let cells = |row: &Row| {
            let (time, ratio) = (show_time(row.p50_ns), format!("{:.2}", row.ratio));
            let more = format!("{:+.0} ns", row.extra_ns);
            vec![row.work.clone(), row.size.to_string(), row.contender.clone(), time, ratio, more]
        };
        println!("{}\n", table(header.map(Into::into).into(), rows.iter().map(cells)));
        Ok(())
    }
}

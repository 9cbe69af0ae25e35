//! What is measured, and the raw result. `mpi.c` reads and writes the same forms.

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// The largest message measured.
const LARGEST_SIZE: u64 = 8 << 30;
/// Non-blocking operations in flight in [`Work::Window`].
pub const WINDOW: usize = 64;
/// The time between messages in [`Work::Paced`].
pub const PACE_NS: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[value(rename_all = "lower")]
pub enum Work {
    /// Half of a round trip, back to back
    Latency,
    /// Half of the first round trip after start-up
    First,
    /// Half of a round trip, one a millisecond
    Paced,
    /// Half of an 8-byte round trip, while messages of SIZE go to the same rank
    Beside,
    /// Blocking sends in one direction
    Stream,
    /// Non-blocking sends and receives in one direction, 64 at a time
    Window,
    /// Half of a round trip of library buffers, whose payload is not touched
    Handover,
    /// A message to self that matches one of SIZE posted receives, picked at random
    Matching,
    /// A whole job that trades one message, from the command to its exit
    Startup,
    /// A put into a segment or window, and a flush. This and the next two are whole round trips
    Put,
    /// A get from one
    Get,
    /// An atomic addition to a 64-bit number in one, which fetches that
    FetchAdd,
    /// Puts back to back, with one flush after the last
    Puts,
    /// In MPI, half of a round trip of every other 8 bytes of a buffer
    Column,
    /// In MPI, half of a round trip of every other 256 bytes of a buffer
    Strided,
    /// In MPI, `latency` under MPI_THREAD_MULTIPLE
    Locked,
    /// In MPI, one message of 8-byte round trips that SIZE threads of each rank make at once
    Threads,
    /// Half of a round trip through mpi4py
    Python,
    /// A barrier. This and the rest are a group's, with SIZE in each part and the root going round
    Barrier,
    Broadcast,
    /// A sum of doubles, as are the other reductions
    Reduce,
    Allreduce,
    ReduceScatter,
    Scan,
    Gather,
    Scatter,
    Allgather,
    AllToAll,
    Gatherv,
    Scatterv,
    Allgatherv,
    AllToAllv,
    /// An allreduce with a deadline
    Deadline,
    /// An ordered broadcast in which every other member speaks
    Speak,
    /// A step of a pipeline with a stage on each member
    Step,
    /// An election
    Elect,
    /// Not a time taken: how far apart the members' aligned starts are
    Skew,
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl Work {
    pub fn is_groups(self) -> bool {
        self >= Self::Barrier
    }

    /// Whether it is a group's work for which MPI has a call.
    pub fn is_collective(self) -> bool {
        (Self::Barrier..Self::Deadline).contains(&self)
    }

    /// Whether each message is timed, which gives percentiles.
    pub fn is_round_trip(self) -> bool {
        matches!(self, Self::Latency | Self::First | Self::Paced | Self::Beside | Self::Handover)
            || self.is_mpi_only() && self != Self::Threads
    }

    pub fn is_one_sided(self) -> bool {
        (Self::Put..=Self::Puts).contains(&self)
    }

    pub fn is_mpi_only(self) -> bool {
        matches!(self, Self::Column | Self::Strided | Self::Locked | Self::Threads | Self::Python)
    }
}

/// One kind of work at one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Case {
    pub work: Work,
    pub size: usize,
}

impl Case {
    /// The group's `works`, or all, at `sizes`, or the `usual` ones.
    pub fn of_groups(works: &[Work], sizes: &[usize], usual: &[usize]) -> Result<Vec<Self>> {
        anyhow::ensure!(
            works.iter().all(|work| work.is_groups()),
            "a run is of a group's work or a pair's, not both"
        );
        let sizes = if sizes.is_empty() { usual } else { sizes };
        anyhow::ensure!(
            sizes.iter().all(|size| size.is_multiple_of(8)),
            "a group's sizes are multiples of 8"
        );
        let is_wanted =
            |work: &&Work| work.is_groups() && (works.is_empty() || works.contains(work));
        let cases_of = |&work| {
            let has_size = !matches!(work, Work::Barrier | Work::Elect | Work::Skew);
            (if has_size { sizes } else { &[0] }).iter().map(move |&size| Self { work, size })
        };
        Ok(Work::value_variants().iter().filter(is_wanted).flat_map(cases_of).collect())
    }

    /// A sample takes some milliseconds, as the floor can change within a second.
    pub fn task(self, is_networked: bool, ranks: u32) -> Task {
        let (most, bytes) = if is_networked { (2_000, 4 << 20) } else { (20_000, 64 << 20) };
        let by_size = |most: usize| (bytes / self.size.max(1)).clamp(3, most);
        let count = match self.work {
            Work::First | Work::Startup => 1,
            Work::Beside => 200,
            Work::Paced => 250,
            Work::Latency | Work::Locked | Work::Python => by_size(most),
            Work::Column | Work::Strided => (by_size(most) / 4).max(3),
            Work::Threads => 200,
            Work::Put | Work::Get | Work::FetchAdd | Work::Puts if !is_networked => {
                by_size(10 * most)
            }
            Work::Stream => by_size(10 * most),
            Work::Window => by_size(10 * most).next_multiple_of(WINDOW),
            Work::Handover if is_networked => by_size(most),
            Work::Handover => most,
            Work::Matching => (20_000_000 / self.size.max(1)).clamp(100, 20_000),
            // With more ranks than two, they may take turns on the cores.
            _ if ranks > 2 => (by_size(most / 4) / ranks as usize).max(2),
            _ => by_size(most),
        };
        Task { case: self, count }
    }
}

/// One sample to take, written `work:size:count`.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub case: Case,
    pub count: usize,
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.case.work, self.case.size, self.count)
    }
}

impl FromStr for Task {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let [work, size, count] =
            text.split(':').collect::<Vec<_>>().try_into().ok().context("not work:size:count")?;
        let work = Work::from_str(work, true).map_err(anyhow::Error::msg)?;
        Ok(Self { case: Case { work, size: size.parse()? }, count: count.parse()? })
    }
}

/// One timed run of a task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    #[serde(flatten)]
    pub case: Case,
    /// Whether it ran on the bare device, with no library.
    #[serde(default)]
    pub is_floor: bool,
    /// A cache line's hand-over just before and just after, or 0 if the ranks share no memory.
    pub line_ns: [f64; 2],
    /// The time of each message, or their mean.
    pub times_ns: Vec<f32>,
}

/// A size such as `8`, `4K` or `64MiB`, in powers of 1024.
pub fn parse_size(text: &str) -> Result<usize> {
    let size = parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim())
        .context("not a size such as 8, 4K or 64M")?;
    anyhow::ensure!(
        size <= LARGEST_SIZE,
        "the largest size is {}",
        show_size(LARGEST_SIZE as usize)
    );
    Ok(size as usize)
}

pub fn show_size(size: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let exact = units.iter().find(|(shift, _)| size > 0 && size.is_multiple_of(1 << shift));
    exact.map_or(format!("{size} B"), |(shift, unit)| format!("{} {unit}", size >> shift))
}

//! What is measured, and the raw result. `mpi.c` reads and writes the same forms.

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// The largest message measured.
const LARGEST_SIZE: u64 = 8 << 30;
/// Non-blocking operations in flight in [`Work::Window`].
const WINDOW: usize = 64;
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
    /// The same, 640 at a time
    Flood,
    /// `latency`, received from any source with any tag
    Wildcard,
    /// `latency` by synchronous sends
    Synchronous,
    /// `latency`, with a probe before each receive
    Probe,
    /// `latency` by posts to mailboxes; in MPI, `wildcard`
    Mail,
    /// Both ranks start a receive and a send, and wait for the two
    Exchange,
    /// Half of a round trip of library buffers, whose payload is not touched
    Handover,
    /// A message to self that matches one of SIZE posted receives, picked at random
    Matching,
    /// A receive of one of SIZE queued messages to self, picked at random
    Unexpected,
    /// A whole job that trades one message, from the command to its exit
    Startup,
    /// The whole halo-exchange example, on a plate of SIZE by SIZE cells
    Halo,
    /// The whole request-reply example
    Service,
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
    /// `latency` on a shared endpoint, or under MPI_THREAD_MULTIPLE
    Locked,
    /// One message of 8-byte round trips that SIZE threads or tasks of each rank make at once
    Threads,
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
    /// Every other rank sends the first a message, which it receives from any source
    Incast,
    /// Every rank starts a receive from and a send to every other, and waits for all
    Everyone,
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
        matches!(self, Self::First | Self::Paced | Self::Beside | Self::Handover)
            || self.is_like_latency()
            || self.is_mpi_only()
    }

    /// Whether it is [`Work::Latency`], perhaps by other calls.
    pub fn is_like_latency(self) -> bool {
        matches!(self, Self::Latency | Self::Locked)
            || (Self::Wildcard..=Self::Mail).contains(&self)
    }

    pub fn is_example(self) -> bool {
        matches!(self, Self::Halo | Self::Service)
    }

    pub fn is_stream(self) -> bool {
        (Self::Stream..=Self::Flood).contains(&self)
    }

    pub fn is_one_sided(self) -> bool {
        (Self::Put..=Self::Puts).contains(&self)
    }

    pub fn is_mpi_only(self) -> bool {
        matches!(self, Self::Column | Self::Strided)
    }

    /// What its SIZE counts, unless that is the bytes of a message.
    pub fn counts(self) -> Option<&'static str> {
        match self {
            Self::Matching => Some("posted"),
            Self::Unexpected => Some("queued"),
            Self::Threads => Some("threads"),
            Self::Halo => Some("cells wide"),
            _ => None,
        }
    }

    /// How many of a stream's messages are in flight at once.
    pub fn window(self) -> usize {
        match self {
            Self::Window => WINDOW,
            Self::Flood => 10 * WINDOW,
            _ => 1,
        }
    }
}

/// What a program calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Interface {
    /// The crate's blocking calls and requests
    Rust,
    /// Its futures, on tokio
    Async,
    /// MPI, from C
    Mpi,
    /// MPI, from Python
    Mpi4py,
}

impl Interface {
    pub fn does(self, work: Work) -> bool {
        use Work::*;
        let is_everywhere = matches!(work, Latency | Stream | Wildcard | Probe | Exchange)
            || (Barrier..=AllToAllv).contains(&work);
        is_everywhere
            || match self {
                Self::Rust => !work.is_mpi_only(),
                Self::Async => matches!(work, Mail | Locked | Threads | Incast),
                Self::Mpi => work != Handover && work < Deadline,
                Self::Mpi4py => matches!(work, Window | Synchronous | Put | Get),
            }
    }
}

/// One kind of work at one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Case {
    pub work: Work,
    pub size: usize,
    /// How far past the start of a page the buffers lie.
    #[serde(default)]
    pub offset: usize,
}

impl Case {
    pub fn new(work: Work, size: usize) -> Self {
        Self { work, size, offset: 0 }
    }

    /// Its work and its size, in words.
    pub fn label(self) -> [String; 2] {
        let size = match self.work.counts() {
            Some(things) => format!("{} {things}", self.size),
            None if self.offset > 0 => format!("{} at +{}", show_size(self.size), self.offset),
            None => show_size(self.size),
        };
        [self.work.to_string(), size]
    }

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
            (if has_size { sizes } else { &[0] }).iter().map(move |&size| Self::new(work, size))
        };
        Ok(Work::value_variants().iter().filter(is_wanted).flat_map(cases_of).collect())
    }

    /// A sample takes some milliseconds, as the floor can change within a second.
    pub fn task(self, is_networked: bool, ranks: u32) -> Task {
        let (most, bytes) = if is_networked { (2_000, 4 << 20) } else { (20_000, 64 << 20) };
        let by_size = |most: usize| (bytes / self.size.max(1)).clamp(3, most);
        let count = match self.work {
            Work::First | Work::Startup => 1,
            // Long enough that the messages outweigh a peer's start.
            Work::Halo if ranks == 2 && !is_networked => 400_000,
            Work::Service if ranks == 2 && !is_networked => 2_000_000,
            Work::Halo | Work::Service => 160_000 / ranks as usize,
            Work::Beside => 200,
            Work::Paced => 250,
            work if work.is_like_latency() => by_size(most),
            Work::Column | Work::Strided => (by_size(most) / 4).max(3),
            Work::Threads => most / 2 / self.size.max(1) + 1,
            Work::Put | Work::Get | Work::FetchAdd | Work::Puts if !is_networked => {
                by_size(10 * most)
            }
            work if work.is_stream() => by_size(10 * most).next_multiple_of(work.window()),
            Work::Handover if is_networked => by_size(most),
            Work::Handover => most,
            Work::Matching | Work::Unexpected => (20_000_000 / self.size.max(1)).clamp(100, 20_000),
            // With more ranks than two, they may take turns on the cores.
            _ if ranks > 2 => (by_size(most / 4) / ranks as usize).max(2),
            _ => by_size(most),
        };
        Task { case: self, count }
    }
}

/// One sample to take, written `work:size:offset:count`.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub case: Case,
    pub count: usize,
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Case { work, size, offset } = self.case;
        write!(f, "{work}:{size}:{offset}:{}", self.count)
    }
}

impl FromStr for Task {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let fields = text.split(':').collect::<Vec<_>>().try_into().ok();
        let [work, size, offset, count] = fields.context("not work:size:offset:count")?;
        let work = Work::from_str(work, true).map_err(anyhow::Error::msg)?;
        let case = Case { work, size: size.parse()?, offset: offset.parse()? };
        anyhow::ensure!(case.offset < 64, "an offset lies within a cache line");
        Ok(Self { case, count: count.parse()? })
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

//! `compare`: the same work on Unisono and on each peer, taking turns.

mod contenders;
mod gateway;
mod mpi_only;

pub use contenders::UNISONO;
pub use mpi_only::UNISONO_MPI;

use crate::report::{self, Output};
use crate::summary::{self, Entry};
use crate::task::{Case, Sample, Task, Work, parse_size};
use anyhow::{Context, Result, bail, ensure};
use contenders::{Contender, Stage};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const WITH_HOSTS: &str = include_str!("../../../scripts/with-hosts");
/// Set by that script, among its hosts.
const RSH_VARIABLE: &str = "UNISONO_TEST_RSH";
/// Samples of each case in one run of a contender.
const REPEATS: usize = 3;
const RUN_TIMEOUT_S: &str = "300";

#[derive(clap::Args)]
pub struct Options {
    /// Measure across a veth pair between two test hosts; AF_XDP needs root
    #[arg(long)]
    net: bool,
    /// Put a bridge between the hosts that drops this share of packets; needs nft
    #[arg(long, requires = "net", value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(..=20))]
    loss: Option<u8>,
    /// Put a gateway between the hosts; the peers' packets are routed by its kernel
    #[arg(long, requires = "net", conflicts_with_all = ["loss", "group"])]
    gateway: bool,
    /// Measure group operations, on this many ranks; with --net each is on a host of its own
    #[arg(long, value_name = "RANKS", value_parser = clap::value_parser!(u32).range(2..=99))]
    group: Option<u32>,
    /// The kinds of work [default: all]
    #[arg(long, value_delimiter = ',')]
    work: Vec<Work>,
    /// The sizes, such as 8,4K,1M [default: a range for each kind of work]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    size: Vec<usize>,
    /// How many turns each library takes
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// Leave out the peers whose names contain none of these
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    only: Vec<String>,
    #[command(flatten)]
    output: Output,
}

impl Options {
    fn is_bridged(&self) -> bool {
        self.loss.is_some() || self.ranks() > 2
    }

    fn layout(&self) -> String {
        match self.gateway {
            true => gateway::LAYOUT.into(),
            false if self.is_bridged() => self.ranks().to_string(),
            false => "pair".into(),
        }
    }

    fn ranks(&self) -> u32 {
        self.group.unwrap_or(2)
    }

    fn cases(&self) -> Result<Vec<Case>> {
        const K: usize = 1 << 10;
        const M: usize = 1 << 20;
        if self.group.is_some() || self.work.iter().any(|work| work.is_groups()) {
            let mut cases =
                Case::of_groups(&self.work, &self.size, &[8, 256, 8 * K, 256 * K, 16 * M])?;
            cases.retain(|case| case.work.is_collective());
            return Ok(cases);
        }
        let usual_sizes = |work| match (work, self.net) {
            (Work::Latency, false) => {
                &[8, 64, 256, K, 4 * K, 16 * K, 64 * K, 256 * K, M, 4 * M, 16 * M, 64 * M][..]
            }
            (Work::Latency, true) => {
                &[8, 64, 256, K, 4 * K, 16 * K, 64 * K, 256 * K, M, 4 * M, 16 * M, 64 * M]
            }
            (Work::Stream, _) => &[8, K, 64 * K, M],
            (Work::First | Work::Paced | Work::Window, _) => &[8],
            (Work::Beside, _) => &[16 * M],
            (Work::Startup, _) => &[0],
            (Work::Column | Work::Strided, _) => &[K, 64 * K, M],
            (Work::Locked | Work::Python, _) => &[8],
            (Work::Put | Work::Get, _) => &[8, K, 64 * K, M, 16 * M],
            (Work::Puts | Work::FetchAdd, _) => &[8],
            (Work::Threads, _) => &[2, 4],
            (Work::Handover, false) => &[4 * K, 64 * M],
            (Work::Matching, false) => &[1, 10_000],
            _ => &[],
        };
        let works = if self.work.is_empty() {
            <Work as clap::ValueEnum>::value_variants()
        } else {
            &self.work
        };
        let cases_of = |&work: &Work| {
            let is_chosen = !self.size.is_empty()
                && (!self.work.is_empty() || matches!(work, Work::Latency | Work::Stream));
            let sizes = if is_chosen {
                &self.size
            } else if self.size.is_empty() {
                usual_sizes(work)
            } else {
                &[]
            };
            sizes.iter().map(move |&size| Case { work, size })
        };
        Ok(works.iter().filter(|work| !work.is_groups()).flat_map(cases_of).collect())
    }
}

pub fn compare(options: &Options) -> Result<()> {
    let rsh = std::env::var(RSH_VARIABLE).ok().filter(|_| options.net);
    if options.net && rsh.is_none() {
        let mut again = Command::new("bash");
        again
            .args(["-c", WITH_HOSTS, "with-hosts"])
            .arg(options.layout())
            .arg(std::env::current_exe()?)
            .args(std::env::args_os().skip(1));
        return Err(again.exec()).context("starting bash to make the test hosts");
    }
    options.loss.map(drop_on_bridge).transpose()?;
    let allowed = rustix::thread::sched_getaffinity(None)?;
    let mut cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let cpus = cpus.next().zip(cpus.next()).context("a comparison needs two CPUs")?.into();
    let stage = Stage { cpus, ranks: options.ranks(), rsh, scratch: tempfile::tempdir()? };
    let mut contenders = contenders::find(&stage, |bin, error| {
        eprintln!("skipping the MPI in {}: {error:#}", bin.display())
    })?;
    if options.gateway {
        gateway::reroute(&stage, &mut contenders)?;
    }
    let is_wanted = |name: &str| {
        options.only.iter().any(|part| name.to_lowercase().contains(&part.to_lowercase()))
    };
    contenders.retain(|it| options.only.is_empty() || it.name == UNISONO || is_wanted(&it.name));
    if options.only.is_empty() && contenders.iter().all(|it| it.name.starts_with(UNISONO)) {
        eprintln!("found no MPI to compare with: scripts/peers installs some");
    }
    let tasks = crate::schedule(&options.cases()?, REPEATS, options.net, options.ranks());
    ensure!(!tasks.is_empty(), "that leaves nothing to measure");

    let progress = report::Progress::new(options.rounds as usize * contenders.len());
    let mut entries = Vec::new();
    let mut failed = Vec::new();
    for round in 0..options.rounds as usize {
        for (turn, contender) in contenders.iter().enumerate() {
            progress.show(
                round * contenders.len() + turn,
                format!("round {} of {}: {}", round + 1, options.rounds, contender.name),
            );
            if failed.contains(&turn) {
                continue;
            }
            match run(contender, &tasks, options.net && contender.name != gateway::DIRECT) {
                // The variants' floors are other devices'.
                Ok(found) => {
                    entries.extend(found.into_iter().filter(|it| turn == 0 || !it.sample.is_floor))
                }
                Err(error) if turn == 0 => return Err(error.context(UNISONO)),
                Err(error) => {
                    progress.warn(format!("leaving out {}: {error:#}", contender.name));
                    failed.push(turn);
                }
            }
        }
    }
    drop(progress);
    let place = match (options.net, options.loss) {
        (_, Some(percent)) => format!("across a bridge that drops {percent}% of packets"),
        (true, None) if options.gateway => {
            "through a gateway and two veth pairs, which are no physical NICs".into()
        }
        (true, None) if options.is_bridged() => {
            "across a bridge of veth pairs, which are no physical NICs".into()
        }
        (true, None) => "across a veth pair, which is no physical NIC".into(),
        (false, None) => "on one host".into(),
    };
    let place = options.group.map_or(place.clone(), |ranks| format!("among {ranks} ranks {place}"));
    options.output.show_comparison(&summary::summarize(entries), &place)
}

fn drop_on_bridge(percent: u8) -> Result<()> {
    let rule = format!("meta l4proto {{ tcp, udp }} numgen random mod 100 < {percent} drop");
    let table = format!(
        "table bridge loss {{ chain forward {{ type filter hook forward priority 0; {rule}; }}; }}"
    );
    let status = Command::new("ip").args(["netns", "exec", "switch", "nft", &table]).status()?;
    ensure!(status.success(), "nft could not make the bridge drop packets");
    Ok(())
}

/// Packets through the test host's interface so far.
fn packets_on_link() -> Result<usize> {
    Ok(std::fs::read_to_string("/sys/class/net/eth0/statistics/tx_packets")?.trim().parse()?)
}

/// What `unisono-bench samples` and the C program print, a line each.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Line {
    #[serde(flatten)]
    pub sample: Sample,
    #[serde(default)]
    pub driver: Option<String>,
}

/// Runs a contender's job, and returns what it printed.
fn launch(contender: &Contender, tasks: &[&Task]) -> Result<Vec<u8>> {
    let output = Command::new("timeout")
        .args(["--foreground", "--kill-after=5", RUN_TIMEOUT_S])
        .args(&contender.words)
        .args(tasks.iter().map(ToString::to_string))
        .envs(contender.environment.clone())
        .stdin(Stdio::null())
        .output()
        .context("running `timeout`")?;
    ensure!(
        output.status.success(),
        "{}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(output.stdout)
}

fn run(contender: &Contender, tasks: &[Task], is_networked: bool) -> Result<Vec<Entry>> {
    let tasks = tasks.iter().filter(|task| (contender.does)(task.case.work));
    let (startups, tasks): (Vec<_>, Vec<_>) =
        tasks.partition(|task| task.case.work == Work::Startup);
    let time_startup = |task: &Task| {
        // The queue of the job before stays busy for a while.
        std::thread::sleep(Duration::from_millis(100));
        let start = Instant::now();
        launch(contender, &[task])?;
        let times_ns = vec![start.elapsed().as_nanos() as f32];
        let sample = Sample { case: task.case, is_floor: false, line_ns: [0.0; 2], times_ns };
        Ok(Entry { library: contender.name.clone(), driver: None, sample })
    };
    let mut entries = startups.into_iter().map(time_startup).collect::<Result<Vec<_>>>()?;
    if !tasks.is_empty() {
        entries.extend(take_samples(contender, &tasks, is_networked)?);
    }
    Ok(entries)
}

fn take_samples(contender: &Contender, tasks: &[&Task], is_networked: bool) -> Result<Vec<Entry>> {
    let packets_before = is_networked.then(packets_on_link).transpose()?;
    let printed = launch(contender, tasks)?;
    if let Some(before) = packets_before {
        let round_trips: usize = tasks
            .iter()
            .filter(|task| {
                task.case.work.is_round_trip()
                    || matches!(
                        task.case.work,
                        Work::Barrier | Work::Allreduce | Work::Put | Work::Get
                    )
            })
            .map(|task| task.count)
            .sum();
        let bytes: usize = tasks
            .iter()
            .filter(|task| {
                !matches!(task.case.work, Work::Matching | Work::Beside | Work::Get)
                    && !task.case.work.is_groups()
            })
            .map(|task| task.count * task.case.size)
            .sum();
        // With segmentation offload one counted packet holds up to 64 KiB.
        let (packets, least) = (packets_on_link()? - before, round_trips.max(bytes >> 16));
        if packets < least {
            bail!("it sent {packets} packets where {least} were due, so it did not use the link");
        }
    }
    let lines = printed.split(|&byte| byte == b'\n').filter(|line| line.starts_with(b"{"));
    let entry = |line| {
        serde_json::from_slice(line).map(|Line { sample, driver }| Entry {
            library: contender.name.clone(),
            driver,
            sample,
        })
    };
    lines.map(entry).collect::<Result<_, _>>().context("reading its samples")
}

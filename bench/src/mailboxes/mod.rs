//! `mailboxes`: posts beside tagged sends, futures beside blocking calls and tokio's sockets, and
//! requests beside ZeroMQ's. It starts its own jobs, in which the contenders take turns.

mod asleep;
mod awake;
mod contest;
mod zeromq;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use contest::Stage;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::process::Command;

const WITH_HOSTS: &str = include_str!("../../../scripts/with-hosts");
/// Set by that script, among its hosts.
const RSH_VARIABLE: &str = "UNISONO_TEST_RSH";
/// The address that it gives the second host.
const SECOND_HOST: &str = "198.18.0.2";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Work {
    /// A post beside a tagged send
    Post,
    /// Futures that spin, beside blocking calls
    Spinning,
    /// Futures that sleep, beside tokio's sockets
    Asleep,
    /// Request and reply, beside ZeroMQ's
    Request,
}

#[derive(clap::Args)]
pub struct Options {
    /// Measure across a veth pair between two test hosts; AF_XDP needs root
    #[arg(long)]
    net: bool,
    /// The kinds of work [default: all]
    #[arg(long, value_delimiter = ',')]
    work: Vec<Work>,
    /// The sizes, such as 8,4K,1M; the least is 8
    #[arg(long, value_delimiter = ',', value_parser = crate::task::parse_size, default_value = "8,1K,64K")]
    size: Vec<usize>,
    /// How many turns each contender takes
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// Print a JSON object a line, in place of the table
    #[arg(long)]
    json: bool,
    /// Run as a rank, with this work, and with the second rank's sockets at `listen`
    #[arg(long, hide = true, requires = "listen")]
    part: Option<Work>,
    #[arg(long, hide = true)]
    listen: Option<IpAddr>,
}

pub fn show(options: &Options) -> Result<()> {
    ensure!(options.size.iter().all(|&size| size >= 8), "the least size is 8");
    if let Some((work, listen)) = options.part.zip(options.listen) {
        return take_part(work, listen, options);
    }
    ensure!(
        std::env::var_os("UNISONO_RANK").is_none(),
        "`mailboxes` starts its own ranks: leave out `unisono run`"
    );
    let (bench, arguments) = (std::env::current_exe()?, || std::env::args_os().skip(1));
    let rsh = std::env::var(RSH_VARIABLE).ok().filter(|_| options.net);
    if options.net && rsh.is_none() {
        let mut again = Command::new("bash");
        again.args(["-c", WITH_HOSTS, "with-hosts", "pair"]).arg(bench).args(arguments());
        return Err(again.exec()).context("starting bash to make the test hosts");
    }
    let works = if options.work.is_empty() { Work::value_variants() } else { &options.work };
    for work in works.iter().filter_map(ValueEnum::to_possible_value) {
        let mut job = Command::new(bench.with_file_name("unisono"));
        job.args(["run", "-q", "-n", "2"]);
        job.args(rsh.iter().flat_map(|rsh| ["--hosts", "h1,h2", "--rsh", rsh]));
        job.args(two_cpus()?.iter().flat_map(|cpus| ["--bind", cpus]));
        if work.get_name() == "asleep" {
            job.args(["--spin-us", "0"]);
        }
        let listen = if options.net { SECOND_HOST } else { "127.0.0.1" };
        job.arg(&bench).args(arguments()).args(["--part", work.get_name(), "--listen", listen]);
        let status = job.status().context("starting `unisono`: build the whole workspace")?;
        ensure!(status.success(), "the job for {} ended with {status}", work.get_name());
    }
    Ok(())
}

fn two_cpus() -> Result<Option<String>> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    let mut cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    Ok(cpus.next().zip(cpus.next()).map(|(first, second)| format!("{first},{second}")))
}

fn take_part(work: Work, listen: IpAddr, options: &Options) -> Result<()> {
    let stage = Stage::new(unisono::init()?, listen, options)?;
    let zeromq =
        (work == Work::Request).then(|| zeromq::Peer::build(&stage)).transpose()?.flatten();
    let mut rows = Vec::new();
    for &size in &options.size {
        rows.extend(match work {
            Work::Post => awake::posts(&stage, size)?,
            Work::Spinning => awake::futures(&stage, size)?,
            Work::Asleep => asleep::futures(&stage, size)?,
            Work::Request => awake::requests(&stage, size, zeromq.as_ref())?,
        });
    }
    stage.show(&rows, options.json)
}

//! `compare`: the same work on Unisono and on each peer, taking turns.

mod cases;
mod contenders;
mod gateway;
mod jobs;
mod mpi_only;
mod ranking;
mod sweep;

pub use contenders::{UNISONO, is_rival};
pub use jobs::Line;

use crate::report::{self, Output};
use crate::summary::{self, Entry, Group};
use crate::task::{Case, Interface, Work, parse_size};
use anyhow::{Context, Result, ensure};
use contenders::{Contender, Stage};
use std::os::unix::process::CommandExt;
use std::process::Command;
use unisono::Driver;

const WITH_HOSTS: &str = include_str!("../../../scripts/with-hosts");
/// Set by that script, among its hosts.
const RSH_VARIABLE: &str = "UNISONO_TEST_RSH";
/// Samples of each case in one run of a contender.
const REPEATS: usize = 3;
/// Unisono's other settings across a link: each one's name, and its flags.
const VARIANTS: [(&str, &str); 3] = [
    ("seal off", "--seal off"),
    ("udp", "--driver udp"),
    ("tcp, seal off", "--driver tcp --seal off"),
];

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
    /// The interfaces to call [default: rust,mpi; in a sweep, all]
    #[arg(long, value_delimiter = ',')]
    interface: Vec<Interface>,
    /// Draw sizes, offsets and ranks for all the work, and sort the rows by their gain
    #[arg(long, conflicts_with_all = ["loss", "gateway", "group", "size", "plot"])]
    sweep: bool,
    /// What a sweep draws from
    #[arg(long, default_value_t = 1, requires = "sweep")]
    seed: u64,
    /// The drivers that a sweep covers; xdp needs root
    #[arg(long, value_delimiter = ',', default_value = "shm,xdp,udp,tcp", requires = "sweep", value_parser = parse_driver)]
    driver: Vec<Driver>,
    /// The ranks of one stage of a sweep
    #[arg(long, hide = true, requires = "sweep")]
    stage: Option<u32>,
    /// How many turns each library takes [default: 5; in a sweep, 3]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: Option<u32>,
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
        self.stage.or(self.group).unwrap_or(2)
    }

    fn rounds(&self) -> usize {
        self.rounds.unwrap_or(if self.sweep { 3 } else { 5 }) as usize
    }

    fn is_wanted(&self, contender: &Contender) -> bool {
        let is_called = |interface| match self.interface.is_empty() {
            true => self.sweep || matches!(interface, Interface::Rust | Interface::Mpi),
            false => self.interface.contains(&interface),
        };
        let name = contender.name.to_lowercase();
        let is_named = |part: &String| name.contains(&part.to_lowercase());
        match contender.interface {
            // It also measures the floor.
            _ if contender.name == UNISONO => true,
            interface if contender.is_ours() => is_called(interface),
            Interface::Mpi4py if !is_called(Interface::Mpi4py) => false,
            _ => self.only.is_empty() || self.only.iter().any(is_named),
        }
    }

    fn place(&self) -> String {
        let place = match (self.net, self.loss) {
            (_, Some(percent)) => format!("across a bridge that drops {percent}% of packets"),
            (true, None) if self.gateway => {
                "through a gateway and two veth pairs, which are no physical NICs".into()
            }
            (true, None) if self.is_bridged() => {
                "across a bridge of veth pairs, which are no physical NICs".into()
            }
            (true, None) => "across a veth pair, which is no physical NIC".into(),
            (false, None) => "on one host".into(),
        };
        self.group.map_or(place.clone(), |ranks| format!("among {ranks} ranks {place}"))
    }
}

fn parse_driver(text: &str) -> Result<Driver> {
    let drivers = [Driver::Shm, Driver::Xdp, Driver::Udp, Driver::Tcp];
    let named = drivers.into_iter().find(|driver| text.eq_ignore_ascii_case(&driver.to_string()));
    named.context("test hosts have shm, xdp, udp and tcp")
}

/// The contenders, and the samples that they have given.
struct Contest {
    stage: Stage,
    contenders: Vec<Contender>,
    entries: Vec<Entry>,
}

impl Contest {
    fn new(options: &Options, rsh: Option<String>) -> Result<Self> {
        let allowed = rustix::thread::sched_getaffinity(None)?;
        let mut cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let cpus = cpus.next().zip(cpus.next()).context("a comparison needs two CPUs")?.into();
        let stage = Stage { cpus, ranks: options.ranks(), rsh, scratch: tempfile::tempdir()? };
        let mut contenders = contenders::find(&stage, |bin, error| {
            eprintln!("skipping the MPI in {}: {error:#}", bin.display())
        })?;
        contenders.retain(|contender| options.is_wanted(contender));
        if options.only.is_empty() && contenders.iter().all(Contender::is_ours) {
            eprintln!("found no MPI to compare with: scripts/peers installs some");
        }
        if options.gateway {
            gateway::reroute(&stage, &mut contenders)?;
        } else if options.net && options.sweep {
            let ours: Vec<_> = contenders.extract_if(.., |it| it.is_ours()).collect();
            let drivers = options.driver.iter().filter(|&&driver| driver != Driver::Shm);
            let on = |driver: &Driver| {
                let (name, flags) = (driver.to_string(), format!("--driver {driver}"));
                // The default is AF_XDP with TCP for bulk, and the rows name the driver that it got.
                let flags = if *driver == Driver::Xdp { String::new() } else { flags };
                ours.iter().map(move |own| own.with_flags(&name, &flags))
            };
            contenders.splice(0..0, drivers.flat_map(on));
        } else if options.net {
            let variants = VARIANTS.map(|(name, flags)| contenders[0].with_flags(name, flags));
            let is_named = |it: &Contender| options.only.iter().any(|part| it.name.contains(part));
            let wanted = variants.into_iter().filter(|it| options.only.is_empty() || is_named(it));
            contenders.splice(1..1, wanted);
        }
        // The variants' floors would be other devices'.
        contenders[0].program.push("--floor".into());
        let has_examples = contenders[0].examples.is_some();
        if !has_examples
            && (options.work.is_empty() || options.work.iter().any(|it| it.is_example()))
        {
            eprintln!("the Rust examples are left out: `cargo build --examples` builds them");
        }
        Ok(Self { stage, contenders, entries: Vec::new() })
    }

    /// Gives each contender `rounds` turns. A peer that fails is left out from then on.
    fn play(&mut self, cases: &[Case], repeats: usize, rounds: usize) -> Result<()> {
        let is_networked = self.stage.rsh.is_some();
        let tasks = crate::schedule(cases, repeats, is_networked, self.stage.ranks);
        let progress = report::Progress::new(rounds * self.contenders.len());
        for round in 1..=rounds {
            let mut turn = 0;
            while let Some(contender) = self.contenders.get(turn) {
                progress.advance(format!("round {round} of {rounds}: {}", contender.name));
                match jobs::run(
                    contender,
                    &tasks,
                    is_networked && contender.name != gateway::DIRECT,
                ) {
                    Ok(found) => {
                        self.entries.extend(found);
                        turn += 1;
                    }
                    Err(error) if contender.is_ours() => {
                        return Err(error.context(contender.name.clone()));
                    }
                    Err(error) => {
                        progress.warn(format!("leaving out {}: {error:#}", contender.name));
                        self.contenders.remove(turn);
                    }
                }
            }
        }
        Ok(())
    }

    fn groups(&self) -> Vec<Group> {
        summary::summarize(&self.entries)
    }
}

pub fn compare(options: &Options) -> Result<()> {
    if options.sweep && options.stage.is_none() {
        ensure!(!options.net, "a sweep covers the link by itself: --driver narrows it");
        return sweep::sweep(options);
    }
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
    let mut contest = Contest::new(options, rsh)?;
    if options.sweep {
        return sweep::stage(options, contest);
    }
    let cases = cases::chosen(options)?;
    ensure!(!cases.is_empty(), "that leaves nothing to measure");
    contest.play(&cases, REPEATS, options.rounds())?;
    options.output.show_comparison(&contest.groups(), &options.place())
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
